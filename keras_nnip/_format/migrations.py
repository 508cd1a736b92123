"""Brings a file of an earlier format up to today's, one format at a time."""

from typing import Any

import numpy as np

from keras_nnip._conformal.thresholds import UNUSED
from keras_nnip._format.packing import blocks_in, saved_entries
from keras_nnip._format.released import FORMAT_VERSION, arrays_of
from keras_nnip._format.stamp import hash_of_bounds, probe_inputs
from keras_nnip._gp.problem import Setup
from keras_nnip._inference import diagnostics
from keras_nnip._predictive.smoother import ramp_count

Header = dict[str, Any]
# Arrays by their names. During a migration, None stands for an array that a later format added.
# It then becomes zeros, which change no answer.
Arrays = dict[str, Any]

# Format 1 knew only Keras' own softmax and sigmoid, and added a read-out after any other.
ADOPT_BY_NAME = "by name"
# From the start of a name in format 2 to its start in format 1. The first match counts.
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
_FORMAT_1_FIGURES = (
    *("distinct_rows", "validation_rows", "validation_refused", "unchecked_parameters"),
    *("explained", "usual_novelty", "misfit", "noise_sd"),
    *("nll", "baseline_nll", "coverage", "baseline_coverage"),
)
_FORMAT_2_PREDICTIVE_ROWS = 20  # the fewest rows to which format 2 fitted the block "predictive"


def of_config(config: Header) -> Header:
    """Adds to a layer's config, or a file's header, the fields that later formats have added."""
    version, config = config["format"], dict(config)
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This SparseGPHead was saved in format {version}, and this keras_nnip reads formats "
            f"up to {FORMAT_VERSION}. Upgrade keras_nnip."
        )
    if version < 2:
        config["bounds"] = None
        config["adopt"] = ADOPT_BY_NAME if config.get("adopt") is None else config["adopt"]
    if version < 3:
        points = config["num_points"]
        config["smoother_points"] = points and max(points, min(3 * points, 768))
    if version < 4:
        config["censored"] = False
    return config


def of_header(header: Header) -> Header:
    if header["format"] < 2:
        # Its `outputs` counted the GP's, not the network's, which the read-out's weights check.
        layout = {name: size for name, size in header["layout"].items() if name != "outputs"}
        header = header | {"layout": layout, "notes": {}}
    return of_config({"blocks": []} | header if header["format"] < 3 else header)


def likelihood_number(arrays: Arrays, header: Header) -> np.ndarray | int | None:
    """-1 if missing. None for an uncalibrated head, which has arrays only in format 1."""
    if header["format"] < 2:
        return number if np.any(number := arrays.get("likelihood", -1)) else None
    return arrays.get("stamp.likelihood", -1) if arrays or header["notes"] else None


def _format_1_notes(old: dict[str, float], setup: Setup) -> Header:
    kept = ["explained", "usual_novelty", "misfit", "unchecked_parameters"]
    if setup.likelihood.name == "gaussian":  # its only kind of regression
        kept += ["noise_sd", *bool(old["validation_rows"]) * ["coverage", "baseline_coverage"]]
    kept += bool(old["validation_rows"]) * ["nll", "baseline_nll"]
    figures = {name: old[name] for name in kept}
    figures |= {name: int(old[name]) for name in ("rows", "distinct_rows", "validation_rows")}
    return diagnostics.with_advice(setup, figures | {"all_copies": bool(old["validation_refused"])})


def _to_format_2(arrays: Arrays, header: Header, setup: Setup) -> None:
    figures = {name: arrays.pop(f"summary.{name}").tolist() for name in _FORMAT_1_FIGURES}
    header["notes"] = _format_1_notes(figures | {"rows": arrays["summary.rows"]}, setup)
    entries = saved_entries(setup)
    for name in arrays_of(1) & entries.keys():
        prefix = next(filter(name.startswith, _FORMAT_1_PREFIXES))
        value = arrays.pop(_FORMAT_1_PREFIXES[prefix] + name.removeprefix(prefix))
        # Logits that were laid out as a regression's outputs have columns to spare.
        arrays[name] = value[..., : entries[name].shape[-1]] if entries[name].shape else value


def _to_format_3(arrays: Arrays, header: Header, setup: Setup) -> None:
    notes, outputs = header["notes"], setup.layout.outputs
    if not header["blocks"]:
        arrays.setdefault("stamp.lookups", None)  # The earliest files of format 2 lack it.
        # A regression's guarantee is on the scale of `predictive()`, so that must not be missing.
        fitted = setup.layout.full and "noise_sd" in notes and np.any(arrays["stamp.ordered"])
        if fitted and notes["distinct_rows"] >= _FORMAT_2_PREDICTIVE_ROWS:
            header["blocks"] = ["predictive"]
    arrays["stamp.bounds"] = np.float64(hash_of_bounds(setup.bounds) if header["bounds"] else 0)
    if "predictive.weights" in arrays:
        ramps = ramp_count(setup.layout), 0
        arrays["predictive.weights"] = np.pad(arrays["predictive.weights"], [ramps, (0, 0)])
        arrays["gram.smoother"] = np.pad(arrays.pop("predictive.gram"), ramps)
    # Format 3 has room for more thresholds, and a tracked factor, here 1, for the outputs' sum.
    slots = 1 + max(outputs, 2) if setup.likelihood.takes_logits else 3 * (outputs + 1)
    room = 36864 + 32 * slots  # format 2's
    more = saved_entries(setup)["conformal.thresholds.keys"].size - room
    for name in arrays.keys() & {"conformal.thresholds.keys", "conformal.thresholds.scores"}:
        arrays[name] = np.pad(arrays[name], (0, more), constant_values=UNUSED)
    if "tracking.log_factors" in arrays:
        arrays["tracking.log_factors"] = np.append(arrays["tracking.log_factors"], 0.0)


def _to_format_4(arrays: Arrays, header: Header, setup: Setup) -> None:
    # Of an Arrow table, format 3 kept the columns' printed values in place of their names.
    if any(name.startswith("[\n") for name in header["notes"].get("columns") or ()):
        header["notes"] = header["notes"] | {"columns": None}
    arrays["probe.inputs"] = probe_inputs(setup.layout.inputs)
    if "gram.smoother" in arrays:
        del arrays["predictive.scores"]  # The notes have them.
        # No output was unmeasured anywhere.
        places = setup.layout.outputs * [-1]
        arrays["predictive.weights"] = np.insert(arrays["predictive.weights"], places, 0, 1)
        # Only heads with ids had a scale for new categories.
        for name in arrays_of(3):
            if name.startswith("predictive.new_ids."):
                arrays.setdefault(name, None)
        # Format 3 kept the last rows from `update` apart, not yet added to the sums.
        if (recent := arrays.pop("predictive.recent")) is not None:
            arrays["gram.smoother"] = arrays["gram.smoother"] + recent.T @ recent
    # The units' features now come before the points'.
    for name, axes in {"statistics.gram": (0, 1), "statistics.cross": (0,)}.items():
        if name in arrays:
            arrays[name] = np.roll(arrays[name], setup.layout.features[1], axes)


def of_arrays(arrays: Arrays, header: Header, setup: Setup) -> tuple[Arrays, Header]:
    """Runs the steps. An array that a damaged file lacks stays missing, or makes a step raise."""
    arrays, header, entries = dict(arrays), dict(header), saved_entries(setup)
    steps = {2: _to_format_2, 3: _to_format_3, 4: _to_format_4}
    for version in range(header["format"] + 1, FORMAT_VERSION + 1):
        steps[version](arrays, header, setup)
        blocks, added = blocks_in(arrays), arrays_of(version) - arrays_of(version - 1)
        arrays = {name: None for name in added if blocks_in([name]) <= blocks} | arrays
    zeros = {name: np.zeros(e.shape) for name, e in entries.items() if arrays.get(name, 0) is None}
    return {name: value for name, value in arrays.items() if value is not None} | zeros, header
