"""A head's part of a `.keras` or `.weights.h5` file: a JSON header, and the schema's arrays."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from keras_nnip._core.layout import Layout
from keras_nnip._gp.problem import Setup
from keras_nnip._graph.reading import NetworkView
from keras_nnip._inference import migration
from keras_nnip._inference.schema import BLOCKS, FORMAT_VERSION, saved_entries
from keras_nnip._layer import settings
from keras_nnip._layer.choices import METHODS, Choices
from keras_nnip._layer.state import State, Vectors, packed, versioned
from keras_nnip._likelihoods import LIKELIHOODS

# What the header of each format holds, and what the notes of a calibrated head do.
_FORMAT_1_HEADER = {
    "layout": dict,
    "method": str,
    "likelihood": str | None,
    "kernel": dict,
    "num_points": int,
    "noise": str | float,
}
_HEADER = _FORMAT_1_HEADER | {"bounds": list | None, "notes": dict}
_NOTES = {
    "rows": int,
    "distinct_rows": int,
    "validation_rows": int,
    "explained": float,
    "usual_novelty": float,
    "warnings": list,
    "hints": list,
}
_LATER_SIZES = ("variances", "smoother_points", "others", "offsets")  # than format 1
_FORMAT_2_PREDICTIVE_ROWS = 20  # the fewest that it fitted the block "predictive" to


def write(store: Any, state: State, choices: dict[str, Any]) -> None:
    now = state.now()  # Another thread may change the head meanwhile.
    layout, arrays = (now.setup or next(iter(state.setups.values()))).layout, now.arrays()
    header = {
        "format": FORMAT_VERSION,
        "layout": layout._asdict(),
        "blocks": sorted(_blocks_of(arrays)),
        "notes": now.notes() if now.setup else {},
        **choices,
    }
    store["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    for name, value in arrays.items():
        store[name] = value


def _blocks_of(arrays: Mapping[str, Any]) -> set[str]:
    return {name.split(".")[0] for name in arrays}


def _damaged(how: str) -> ValueError:
    return ValueError(
        f"The file's SparseGPHead is damaged: {how}. The head keeps the calibration that it had, "
        "but Keras may have loaded the network's weights. Load another copy of the file; or build "
        "the same model, and call its load_weights(path, skip_mismatch=True) and then "
        "keras_nnip.calibrate."
    )


def _check_fields(found: Mapping[str, Any], kinds: Mapping[str, Any]) -> None:
    for name, kind in kinds.items():
        if name not in found or not isinstance(found[name], kind):
            raise _damaged(f"its header has no valid {name!r}")


def _header(store: Any) -> dict[str, Any]:
    if not (names := list(store.keys())):
        raise ValueError(
            "This file has no SparseGPHead state. Load it into the model without the head, "
            "then call keras_nnip.attach and keras_nnip.calibrate."
        )
    try:
        header = dict(
            json.loads(np.asarray(store["header"] if "header" in names else []).tobytes())
        )
    except (TypeError, ValueError):
        raise _damaged("its header is missing or unreadable") from None
    _check_fields(header, {"format": int})
    if header["format"] < 1:
        raise _damaged("its header has no valid 'format'")
    migration.check_format(header["format"])
    _check_fields(header, _FORMAT_1_HEADER if header["format"] == 1 else _HEADER)
    if header["format"] < 3:
        header["smoother_points"] = migration.earlier_smoother_points(header["num_points"])
    _check_fields(header, {"smoother_points": int})
    _check_fields({"blocks": []} | header, {"blocks": list})
    valid = {
        "layout": {*header["layout"], *_LATER_SIZES} == set(Layout._fields),
        "smoother_points": header["smoother_points"] > 0,
        "num_points": header["num_points"] == header["layout"].get("points"),
        "method": header["method"] in METHODS,
        "kernel": {"class_name", "config"} <= header["kernel"].keys(),
        "blocks": all(block in list(BLOCKS) for block in header.get("blocks", ())),
    }
    if invalid := [name for name in valid if not valid[name]]:
        raise _damaged(f"its header has no valid {invalid[0]!r}")
    return header


def _check_layout(saved: Mapping[str, Any], layout: Layout, old: bool) -> None:
    # Format 1's `outputs` were the GP's, and the read-out's own weights check the network's.
    names = saved.keys() - ({"outputs", "variances"} if old else {"variances"})
    if any(saved[name] != getattr(layout, name) for name in names):
        raise ValueError(
            f"The file's SparseGPHead belongs to a network with {saved['inputs']} inputs and "
            f"{saved['units']} units, and this one differs in those or in its outputs. Build the "
            "model as it was saved."
        )


def _saved_setup(number: Any, setups: Mapping[str, Setup]) -> Setup:
    if np.ndim(number) or number not in range(1, len(LIKELIHOODS) + 1):
        raise _damaged("the array that names its likelihood is missing or invalid")
    name = list(LIKELIHOODS)[int(number) - 1]
    if name not in setups:
        raise ValueError(
            f"The file holds a SparseGPHead with likelihood={name!r}, which this one cannot have. "
            "Build the model as it was saved."
        )
    return setups[name]


def _check_names(found: Mapping[str, Any], expected: set[str]) -> None:
    """An array that was read as zeros could leave a guarantee that does not hold."""
    if unknown := sorted(found.keys() - expected):
        raise _damaged(f"it has unknown blocks or arrays, {unknown[:5]}")
    if missing := sorted(expected - found.keys()):
        raise _damaged(f"it lacks the arrays {missing[:5]}")


def _check_values(arrays: Mapping[str, np.ndarray], setup: Setup) -> None:
    entries = {name: e for block in BLOCKS for name, e in saved_entries(block, setup).items()}
    for name, value in arrays.items():
        if value.shape != entries[name].shape:
            raise _damaged(f"{name!r} has shape {value.shape}, not {entries[name].shape}")
        if value.dtype.kind != "f" or not np.isfinite(value).all():
            raise _damaged(f"{name!r} holds something other than finite numbers")


def _implied_blocks(arrays: Mapping[str, Any], header: dict[str, Any], setup: Setup) -> list[str]:
    """Those that a calibration like this one must have made, whether or not the file lists them."""
    blocks, notes = ["stamp", "process"], header["notes"]
    if np.any(arrays.get("stamp.rows", 0)):
        blocks += ["statistics"]
    # A regression's guarantee is on the scale of `predictive()`. Format 1 did not fit that.
    regression = setup.layout.full and "noise_sd" in notes and np.any(arrays.get("stamp.ordered"))
    fitted = (
        "blocks" not in header
        and regression
        and notes["distinct_rows"] >= _FORMAT_2_PREDICTIVE_ROWS
    )
    return blocks + ["predictive", "gram"] * bool(fitted or "predictive.weights" in arrays)


def _expected_names(arrays: Mapping[str, Any], header: dict[str, Any], setup: Setup) -> set[str]:
    """A block is saved whole or not at all."""
    implied = _implied_blocks(arrays, header, setup)
    blocks = [*_blocks_of(arrays), *header.get("blocks", ()), *implied]
    names = {name for block in BLOCKS if block in blocks for name in saved_entries(block, setup)}
    # The earliest files of format 2 have no hash of the vocabularies.
    return names if "blocks" in header or "stamp.lookups" in arrays else names - {"stamp.lookups"}


def read(
    store: Any, given: Choices, view: NetworkView
) -> tuple[Choices, dict[str, Setup], Vectors]:
    """The head as it was saved. It raises unless the file is whole, and suits this head."""
    header = _header(store)
    choices, notes, old = given.with_saved(header), header.get("notes", {}), header["format"] == 1
    setups = choices.setups(view.wiring, view.outputs, header["layout"]["route"])
    setup = next(iter(setups.values()))
    _check_layout(header["layout"], setup.layout, old)
    arrays = {name: np.asarray(store[name][()]) for name in set(store.keys()) - {"header"}}
    # Of an uncalibrated head, format 1 wrote zeros, and later formats write only the header.
    if old and np.any(arrays.get("likelihood", 1)):
        setup = _saved_setup(arrays.get("likelihood"), setups)
        _check_names(arrays, migration.format_1_names(setup))
        arrays, notes = migration.from_format_1(arrays, setup)
    elif not old and (arrays or notes):
        setup = _saved_setup(arrays.get("stamp.likelihood"), setups)
        _check_fields(notes, _NOTES)
        if header["format"] == 2:
            arrays = migration.from_format_2(arrays, setup)
        if header["format"] <= 3:
            arrays, notes = migration.from_format_3(arrays, notes, setup)
        _check_names(arrays, _expected_names(arrays, header, setup))
    else:
        arrays = {}
    if arrays and header["format"] < 3:
        saved = replace(choices, bounds=header.get("bounds")).checked()
        bounds = saved.setups(view.wiring, view.outputs)[setup.likelihood.name].bounds
        arrays["stamp.bounds"] = np.array(settings.of_bounds(bounds), float)
    _check_values(arrays, setup)
    named: dict[str, dict[str, np.ndarray]] = {block: {} for block in BLOCKS}
    for name, value in arrays.items():
        block, entry = name.split(".", 1)
        named[block][entry] = value
    vectors = packed(setups, setup, named, notes)
    # A file's own version is kept, so that saving and loading changes no weight.
    return choices, setups, vectors if "stamp.version" in arrays else versioned(vectors, setup)
