"""A head's part of a `.keras` or `.weights.h5` file: a JSON header, and the blocks' arrays.

A file is migrated first, and then checked as one of today's.
"""

import json
from collections.abc import Mapping, MutableMapping
from types import UnionType

import numpy as np

from keras_nnip._core.layout import Layout
from keras_nnip._format import migrations
from keras_nnip._format.blocks import BLOCKS
from keras_nnip._format.migrations import Arrays, Header
from keras_nnip._format.packing import blocks_in, saved_entries
from keras_nnip._format.released import FORMAT_VERSION
from keras_nnip._gp.problem import METHODS, Setup
from keras_nnip._likelihoods import LIKELIHOODS

# The fields that a header must have, and those that a calibrated head's notes must have.
_HEADER: dict[str, type | UnionType] = {
    "layout": dict,
    "blocks": list,
    "notes": dict,
    "method": str,
    "likelihood": str | None,
    "kernel": dict,
    "num_points": int,
    "smoother_points": int,
    "noise": str | float,
    "bounds": list | None,
    "censored": bool,
}
_NOTES = {
    "rows": int,
    "distinct_rows": int,
    "validation_rows": int,
    "explained": float,
    "usual_novelty": float,
    "warnings": list,
    "hints": list,
}
_UNREADABLE = (AttributeError, LookupError, TypeError)  # how a damaged file fails in a migration


def write(
    store: MutableMapping[str, np.ndarray], layout: Layout, arrays: Arrays, described: Header
) -> None:
    """`described` has the notes and the head's choices."""
    blocks = sorted(blocks_in(arrays))
    header = {"format": FORMAT_VERSION, "layout": layout._asdict(), "blocks": blocks, **described}
    store["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    for name, value in arrays.items():
        store[name] = value


def _damaged(how: str) -> ValueError:
    return ValueError(
        f"The file's SparseGPHead is damaged: {how}. The head keeps the calibration that it had, "
        "but Keras may have loaded the network's weights. Load another copy of the file; or build "
        "the same model, and call its load_weights(path, skip_mismatch=True) and then "
        "keras_nnip.calibrate."
    )


def _check_fields(found: Mapping[str, object], kinds: Mapping[str, type | UnionType]) -> None:
    for name, kind in kinds.items():
        if name not in found or not isinstance(found[name], kind):
            raise _damaged(f"its header has no valid {name!r}")


def read_header(store: Mapping[str, np.ndarray]) -> Header:
    if not (names := list(store.keys())):
        raise ValueError(
            "This file has no SparseGPHead state. Load it into the model without the head, "
            "then call keras_nnip.attach and keras_nnip.calibrate."
        )
    try:
        text = np.asarray(store["header"] if "header" in names else []).tobytes()
        header = dict(json.loads(text))
    except (TypeError, ValueError):
        raise _damaged("its header is missing or unreadable") from None
    _check_fields(header, {"format": int})
    if header["format"] < 1:
        raise _damaged("its header has no valid 'format'")
    try:
        header = migrations.of_header(header)
    except _UNREADABLE as error:
        raise _damaged(f"its header is not one of its format ({error})") from None
    _check_fields(header, _HEADER)
    valid = {
        "layout": {"route", "inputs", "units"} <= header["layout"].keys() <= set(Layout._fields),
        "smoother_points": header["smoother_points"] > 0,
        "num_points": header["num_points"] == header["layout"].get("points"),
        "method": header["method"] in METHODS,
        "kernel": {"class_name", "config"} <= header["kernel"].keys(),
        "blocks": all(block in BLOCKS for block in header["blocks"]),
    }
    if invalid := [name for name in valid if not valid[name]]:
        raise _damaged(f"its header has no valid {invalid[0]!r}")
    return header


def _check_layout(saved: Mapping[str, object], layout: Layout) -> None:
    if any(saved[name] != getattr(layout, name) for name in saved.keys() - {"variances"}):
        raise ValueError(
            f"The file's SparseGPHead belongs to a network with {saved['inputs']} inputs and "
            f"{saved['units']} units, and this one differs in those or in its outputs. Build the "
            "model as it was saved."
        )


def _saved_setup(number: np.ndarray | int, setups: Mapping[str, Setup]) -> Setup:
    if np.ndim(number) or number not in range(1, len(LIKELIHOODS) + 1):
        raise _damaged("the array that names its likelihood is missing or invalid")
    name = list(LIKELIHOODS)[int(number) - 1]
    if name not in setups:
        raise ValueError(
            f"The file holds a SparseGPHead with likelihood={name!r}, which this one cannot have. "
            "Build the model as it was saved."
        )
    return setups[name]


def _check_arrays(arrays: Arrays, listed: list[str], setup: Setup) -> None:
    """Raises unless each block is whole or absent. Reading a part as 0 could void a guarantee."""
    blocks = {"stamp", "probe", "process", *listed, *blocks_in(arrays)}
    blocks |= {"statistics"} if np.any(arrays.get("stamp.rows", 0)) else set()
    blocks |= {"gram"} if "predictive" in blocks else set()
    entries = saved_entries(setup, blocks.intersection(BLOCKS))
    if unknown := sorted(arrays.keys() - entries.keys()):
        raise _damaged(f"it has unknown blocks or arrays, {unknown[:5]}")
    if missing := sorted(entries.keys() - arrays.keys()):
        raise _damaged(f"it lacks the arrays {missing[:5]}")
    for name, value in arrays.items():
        if value.shape != entries[name].shape:
            raise _damaged(f"{name!r} has shape {value.shape}, not {entries[name].shape}")
        if value.dtype.kind != "f" or not np.isfinite(value).all():
            raise _damaged(f"{name!r} holds something other than finite numbers")


def read(
    store: Mapping[str, np.ndarray], header: Header, setups: Mapping[str, Setup]
) -> tuple[Setup, Arrays, Header]:
    """The setup, the arrays and the notes. Raises if the file is damaged or suits no setup."""
    setup = next(iter(setups.values()))
    _check_layout(header["layout"], setup.layout)
    arrays = {name: np.asarray(store[name][()]) for name in set(store.keys()) - {"header"}}
    if (number := migrations.likelihood_number(arrays, header)) is None:
        return setup, {}, {}
    setup = _saved_setup(number, setups)
    try:
        arrays, header = migrations.of_arrays(arrays, header, setup)
    except (*_UNREADABLE, ValueError) as error:
        raise _damaged(f"an array of its format is missing or misshapen ({error})") from None
    _check_fields(header["notes"], _NOTES)
    _check_arrays(arrays, header["blocks"], setup)
    return setup, arrays, header["notes"]
