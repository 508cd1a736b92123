"""Reads files of earlier formats."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_nnip._conformal.thresholds import UNUSED
from keras_nnip._core.layout import Entry
from keras_nnip._core.recipe import AdviceRecipe
from keras_nnip._gp.problem import Setup
from keras_nnip._inference import diagnostics
from keras_nnip._inference.schema import BLOCKS, FORMAT_VERSION, saved_entries
from keras_nnip._predictive.smoother import ramp_count

# Format 1's names, by how format 2's start. The first match counts.
_FORMAT_1_PREFIXES = {
    "stamp.rows": "summary.rows",
    "stamp.float32_error": "summary.float32_error",
    "stamp.": "",
    "process.metric.": "model.features.embedding.",
    "process.signal": "model.hyperparameters.signal",
    "process.ridge": "model.hyperparameters.ridge",
    "process.scaling.within_cap": "model.scaling.near",
    "process.scaling.beyond_cap": "model.scaling.far",
    "process.scaling.": "model.scaling.",
    "process.posterior.": "model.posterior.",
    "process.noise_shape.": "model.noise_shape.",
    "process.": "model.features.",
    "statistics.": "statistics.",
}
_NEW_IN_FORMAT_2 = (
    "stamp.ordered",
    "stamp.probe",
    "stamp.lookups",
    "stamp.version",
    "process.caution.",
)
# They are read as zeros, which leave every answer as it was.
_NEW_IN_FORMAT_3 = (
    "stamp.precise",
    "stamp.settings",
    "stamp.bounds",
    "process.known.",
    "process.widening.",
    *(
        f"predictive.{name}"
        for name in (
            "ramps.",
            "recent",
            "edges.",
            "widening.",
            "repeated.",
            "new_id",
            "spread.most_",
        )
    ),
)
_NEW_IN_FORMAT_4 = (
    "stamp.glance",
    *(
        f"{block}.{name}"
        for block in ("tracking", "tracked_groups")
        for name in ("lengths", "margins.")
    ),
)
_GRAM, _FORMAT_2_GRAM = "gram.smoother", "predictive.gram"
_FORMAT_1_FIGURES = (
    *("rows", "distinct_rows", "validation_rows", "validation_refused", "unchecked_parameters"),
    *("explained", "usual_novelty", "misfit", "noise_sd", "float32_error"),
    *("nll", "baseline_nll", "coverage", "baseline_coverage"),
)


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This SparseGPHead was saved in format {version}, and this keras_nnip reads formats "
            f"up to {FORMAT_VERSION}. Upgrade keras_nnip."
        )


def earlier_smoother_points(points: int) -> int:
    """Formats 1 and 2 did not save this."""
    return max(points, min(3 * points, 768))


def _format_1_name(name: str) -> str:
    prefix = next(filter(name.startswith, _FORMAT_1_PREFIXES))
    return _FORMAT_1_PREFIXES[prefix] + name.removeprefix(prefix)


def _format_1_entries(setup: Setup) -> dict[str, Entry]:
    blocks = (saved_entries(block, setup) for block in ("stamp", "process", "statistics"))
    return {
        n: e
        for block in blocks
        for n, e in block.items()
        if not n.startswith(_NEW_IN_FORMAT_2 + _NEW_IN_FORMAT_3 + _NEW_IN_FORMAT_4)
    }


def format_1_names(setup: Setup) -> set[str]:
    """All the arrays that format 1 wrote."""
    figures = {f"summary.{name}" for name in _FORMAT_1_FIGURES}
    return figures | set(map(_format_1_name, _format_1_entries(setup)))


def _format_1_notes(arrays: Mapping[str, np.ndarray], setup: Setup) -> dict[str, Any]:
    old = {name.removeprefix("summary."): value.tolist() for name, value in arrays.items()}
    kept = ["explained", "usual_novelty", "misfit", "unchecked_parameters"]
    if setup.likelihood.name == "gaussian":  # its only kind of regression
        kept += ["noise_sd", *bool(old["validation_rows"]) * ["coverage", "baseline_coverage"]]
    kept += bool(old["validation_rows"]) * ["nll", "baseline_nll"]
    figures = {name: old[name] for name in kept}
    figures |= {name: int(old[name]) for name in ("rows", "distinct_rows", "validation_rows")}
    return diagnostics.with_advice(
        AdviceRecipe(), setup, figures | {"all_copies": bool(old["validation_refused"])}
    )


def from_format_1(
    arrays: Mapping[str, np.ndarray], setup: Setup
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and notes of today's format. The optional blocks stay absent."""
    new = {}
    for name, entry in _format_1_entries(setup).items():
        value = arrays[_format_1_name(name)]
        # Logits that were laid out as a regression's outputs have columns to spare.
        new[name] = value[..., : entry.shape[-1]] if entry.shape else value
    figures = {name: value for name, value in arrays.items() if name.startswith("summary.")}
    return new, _format_1_notes(figures, setup)


def _format_2_room(setup: Setup) -> int:
    outputs = setup.layout.outputs
    return 36864 + 32 * (
        1 + max(outputs, 2) if setup.likelihood.takes_logits else 3 * (outputs + 1)
    )


def _with_zeros(
    arrays: Mapping[str, np.ndarray], setup: Setup, prefixes: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """For the new arrays of the blocks that are there. What a damaged file lacks stays missing."""
    new = dict(arrays)
    for block in {name.split(".")[0] for name in arrays} & BLOCKS.keys():
        entries = saved_entries(block, setup).items()
        new |= {name: np.zeros(e.shape) for name, e in entries if name.startswith(prefixes)}
    return new


def from_format_2(arrays: Mapping[str, np.ndarray], setup: Setup) -> dict[str, np.ndarray]:
    """The arrays of format 3."""
    new = _with_zeros(arrays, setup, _NEW_IN_FORMAT_3)
    before = ramp_count(setup.layout), 0
    if np.ndim(new.get("predictive.weights", 0)) == 2:
        new["predictive.weights"] = np.pad(new["predictive.weights"], [before, (0, 0)])
    # Thresholds that no cell reaches, and a factor of 1 for the sum.
    room = saved_entries("conformal", setup)["conformal.thresholds.keys"].size
    for name in new.keys() & {"conformal.thresholds.keys", "conformal.thresholds.scores"}:
        if new[name].shape == (_format_2_room(setup),):
            new[name] = np.pad(new[name], (0, room - len(new[name])), constant_values=UNUSED)
    if np.ndim(new.get("tracking.log_factors", 0)) == 1:
        new["tracking.log_factors"] = np.append(new["tracking.log_factors"], 0.0)
    if _FORMAT_2_GRAM in new:
        new[_GRAM] = np.pad(new.pop(_FORMAT_2_GRAM), before)
    return new


def from_format_3(
    arrays: Mapping[str, np.ndarray], notes: dict[str, Any], setup: Setup
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays and notes of format 4."""
    # Of an Arrow table, it kept the columns' printed values in place of their names.
    if any(name.startswith("[\n") for name in notes.get("columns") or ()):
        notes = notes | {"columns": None}
    return _with_zeros(arrays, setup, _NEW_IN_FORMAT_4), notes
