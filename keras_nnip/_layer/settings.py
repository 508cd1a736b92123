"""Hashes of what changes an answer and is no weight: layers' settings, constants, and bounds.

They must come out the same after a save, in a model that is built again, and in a later Keras.
"""

import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import keras
import numpy as np

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._format.stamp import Stamp
from keras_nnip._graph.sources import is_stock
from keras_nnip._graph.wiring import Wiring

# The attributes of Keras' layers that count. They are named, so that a dropout rate does not.
_NAMES = {
    *("scale", "offset", "input_mean", "input_variance", "invert", "epsilon"),
    *("activation", "recurrent_activation", "negative_slope", "max_value", "threshold", "alpha"),
    *("strides", "dilation_rate", "padding", "pool_size", "keepdims", "cropping", "dims", "size"),
    *("height", "width", "interpolation", "crop_to_aspect_ratio", "pad_to_aspect_ratio"),
    *("go_backwards", "merge_mode", "mask_value", "mask_zero", "output_mode", "salt"),
}


def _plain(value: Any) -> bytes | None:
    """None for what is off, as a setting that a later Keras adds will be, or is no constant."""
    if callable(value):
        # A file keeps only a function's name, which may be another for one of Keras' own.
        name = getattr(value, "__name__", "linear")
        value = getattr(getattr(keras.activations, name, None), "__name__", name)
    if isinstance(value, str):
        return None if value == "linear" else value.encode()
    # Keras 3.6's weights are no `keras.Variable`.
    if value is not None and value is not False and not hasattr(value, "assign"):
        with suppress(TypeError, ValueError):
            return np.asarray(backend.readable(value), np.float32).tobytes()
    return None


def _is_augmentation(layer: keras.Layer) -> bool:
    return "preprocessing" in type(layer).__module__ and "seed" in vars(layer)


def _described(operations: Iterable[Any]) -> Iterator[bytes]:
    """Each of these operations that has a setting."""
    for operation in operations:
        if not isinstance(operation, keras.Layer):
            named = [("", constant) for constant in _private.constants_of(operation)]
        elif is_stock(operation) and not _is_augmentation(operation):
            named = [
                (name, getattr(operation, name)) for name in sorted(_NAMES & {*vars(operation)})
            ]
        else:
            continue
        found = [name.encode() + data for name, v in named if (data := _plain(v)) is not None]
        # A global pooling has no setting but its kind.
        if found or "keepdims" in dict(named):
            yield type(operation).__name__.encode() + b"".join(found)


def _hash(described: Iterable[bytes]) -> int:
    """Never 0, which stands for settings that are not known."""
    return 1 + zlib.crc32(b"".join(described))


def of_layers(model: keras.Layer, wiring: Wiring) -> list[int]:
    """The hash of the graph behind the head; and the number and the hash of the rest.

    The rest may come first, as in a nested or subclassed model, or may have no part in the answer.
    """
    behind = [inner for outer in wiring.upstream for inner in _private.all_operations(outer)]
    known = set(map(id, behind))
    rest = sorted(_described(op for op in _private.all_operations(model) if id(op) not in known))
    return [_hash(_described(behind)), len(rest), _hash(rest)]


def layers_agree(stamp: Stamp, model: keras.Layer, wiring: Wiring) -> Any:
    """A bool, or a tensor for a stamp of tensors."""
    (behind, count, rest), stored = of_layers(model, wiring), stamp.settings
    # With another number of lookups it is a cut or an extension, such as one that takes ids.
    unknown = (stored[0] == 0) | (stamp.lookups[0] != len(_private.adapted_parts(model)))
    return unknown | ((stored[0] == behind) & ((stored[1] != count) | (stored[2] == rest)))
