"""A head's part of a `.keras` or `.weights.h5` file: a JSON header, and the schema's arrays."""

import json
from typing import Any

import numpy as np

from keras_nnip._core.layout import Layout
from keras_nnip._inference import migration
from keras_nnip._inference.schema import FORMAT_VERSION
from keras_nnip._layer.state import State
from keras_nnip._likelihoods import LIKELIHOODS


def write(store: Any, state: State, choices: dict[str, Any]) -> None:
    layout = (state.setup or next(iter(state.setups.values()))).layout
    notes = state.notes() if state.setup else {}
    header = {"format": FORMAT_VERSION, "layout": layout._asdict(), "notes": notes, **choices}
    store["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    for name, value in state.arrays().items():
        store[name] = value


def read_header(store: Any) -> dict[str, Any]:
    if "header" not in store.keys():  # noqa: SIM118 (a Keras store is no dict)
        raise ValueError(
            "This file has no SparseGPHead state. Load it into the model without the head, "
            "then call keras_nnip.attach and keras_nnip.calibrate."
        )
    header = json.loads(np.asarray(store["header"]).tobytes())
    migration.check_format(header["format"])
    return header


def check_layout(header: dict[str, Any], layout: Layout) -> None:
    saved = header["layout"]
    # Format 1's `outputs` were the GP's, and the read-out's own weights check the network's.
    if any(saved[n] != getattr(layout, n) for n in saved.keys() - {"outputs", "variances"}):
        raise ValueError(
            f"The file's SparseGPHead belongs to a network with {saved['inputs']} inputs and "
            f"{saved['units']} units, which this one is not. Build the model as it was saved."
        )


def read(store: Any, header: dict[str, Any], state: State) -> None:
    arrays = {name: np.asarray(store[name][()]) for name in set(store.keys()) - {"header"}}
    number = int(arrays.get("likelihood" if header["format"] == 1 else "stamp.likelihood", 0))
    if not number:
        state.restore(next(iter(state.setups.values())), {}, {})
        return
    name = list(LIKELIHOODS)[number - 1]
    if name not in state.setups:
        raise ValueError(
            f"The file holds a SparseGPHead with likelihood={name!r}, which this one cannot have. "
            "Build the model as it was saved."
        )
    setup, notes = state.setups[name], header.get("notes", {})
    if header["format"] == 1:
        arrays, notes = migration.from_format_1(arrays, setup)
    state.restore(setup, arrays, notes)
