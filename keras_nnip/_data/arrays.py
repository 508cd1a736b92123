"""Checks and converts data that is held whole: arrays, tensors and lists."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._data.frames import is_text
from keras_nnip._data.models import row_shapes


def is_plain_list(value: object) -> bool:
    """Whether it holds numbers or strings, rather than an array for each input or output."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if np.isscalar(value):
            return True
    return False


def _with_strings_as_tensors(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_strings_as_tensors(each) for key, each in value.items()}
    if is_plain_list(value):
        strings = isinstance(keras.tree.flatten(value)[0], str | bytes)
    elif isinstance(value, list | tuple):
        return type(value)(map(_with_strings_as_tensors, value))
    else:
        strings = isinstance(value, np.ndarray) and value.dtype.kind in "US"
    return tf.constant(value) if strings else value


def inputs_and_rows(x: object) -> tuple[object, int]:
    if isinstance(x, str) or getattr(x, "ndim", None) == 0:
        raise TypeError("x must hold rows, and this is a single value. Pass [x] for one row.")
    x = _with_strings_as_tensors(x)
    leaves = keras.tree.flatten(x)
    if not leaves:
        raise ValueError(f"x is an empty {type(x).__name__}, so there are no rows. Pass some.")
    if not getattr(leaves[0], "shape", ()):
        raise TypeError(
            "x must be an array, a data frame, a dict or list of them, a tf.data.Dataset, a "
            f"PyDataset, a DataLoader or a generator. Got {type(x).__name__}; try np.asarray(x), "
            "or collect() for a lazy frame."
        )
    return x, int(leaves[0].shape[0])


def check_batch_axis(model: keras.Model, x: object) -> None:
    """Refuses a lone row, which would pass for many rows of one value and fail in some layer."""
    given = tuple(getattr(x, "shape", ()))
    # Keras adds a last axis of 1 by itself, so some such shapes are batches after all.
    if given and row_shapes(model) == [given] and given[-1] > 1:
        raise ValueError(
            f"x has shape {given}, which is that of one row. Pass a batch of one, as in "
            "x[None] or frame.iloc[[0]]."
        )


def per_row(value: Any, rows: int, name: str) -> Any:
    """Checks that targets or weights have an entry for each row, and turns lists into arrays."""
    if isinstance(value, dict):
        return {key: per_row(each, rows, name) for key, each in value.items()}
    if is_plain_list(value) and (len(value) == rows or np.isscalar(value[0])):
        value = np.asarray(value)
    elif isinstance(value, list | tuple):
        return type(value)(per_row(each, rows, name) for each in value)
    if value is None:
        return None
    if not getattr(value, "shape", ()) or value.shape[0] != rows:
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise ValueError(f"`{name}` must have an entry for each of x's {rows:,} rows. Got {found}.")
    if isinstance(value, np.ndarray) and is_text(value):
        raise TypeError(
            f"`{name}` holds strings. Pass the numbers that the network was trained on."
        )
    return value
