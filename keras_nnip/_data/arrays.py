"""Checks and converts data that is held whole: arrays, tensors, frames and lists."""

from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._data.frames import as_targets, is_pandas
from keras_nnip._warnings import warn


def _is_plain_list(value: Any) -> bool:
    """Whether it holds numbers or strings, rather than an array for each input or output."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if np.isscalar(value):
            return True
    return False


def _with_strings_as_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_strings_as_tensors(each) for key, each in value.items()}
    if _is_plain_list(value):
        return (
            tf.constant(value) if isinstance(keras.tree.flatten(value)[0], str | bytes) else value
        )
    if isinstance(value, list | tuple):
        return type(value)(map(_with_strings_as_tensors, value))
    is_text = isinstance(value, np.ndarray) and value.dtype.kind in "US"
    return tf.constant(value) if is_text else value


def inputs_and_rows(x: Any) -> tuple[Any, int]:
    if isinstance(x, str) or getattr(x, "ndim", None) == 0:
        raise TypeError("x must hold rows, and this is a single value. Pass [x] for one row.")
    x = _with_strings_as_tensors(x)
    leaves = keras.tree.flatten(x)
    if not leaves:
        raise ValueError(f"x is an empty {type(x).__name__}, so there are no rows. Pass some.")
    if not getattr(leaves[0], "shape", ()):
        raise TypeError(
            "x must be an array, a data frame, a dict or list of them, a tf.data.Dataset, a "
            f"PyDataset, a DataLoader or a generator. Got {type(x).__name__}; try np.asarray(x)."
        )
    return x, int(leaves[0].shape[0])


def check_batch_axis(model: keras.Model, x: Any) -> None:
    """A lone row would pass for so many rows of one value, and Keras would blame a layer."""
    shapes = [tuple(tensor.shape[1:]) for tensor in getattr(model, "inputs", None) or []]
    given = tuple(getattr(x, "shape", ()))
    # Keras adds a last axis of 1 by itself, so some such shapes are batches after all.
    if given and shapes == [given] and given[-1] > 1:
        raise ValueError(
            f"x has shape {given}, which is that of one row. Pass a batch of one, as in "
            "x[None] or frame.iloc[[0]]."
        )


def per_row(value: Any, rows: int, name: str, class_counts: Collection[int] = ()) -> Any:
    """Targets or weights, with lists as arrays."""
    if isinstance(value, dict):
        return {key: per_row(each, rows, name, class_counts) for key, each in value.items()}
    if _is_plain_list(value) and (len(value) == rows or np.isscalar(value[0])):
        value = np.asarray(value)
    elif isinstance(value, list | tuple):
        return type(value)(per_row(each, rows, name, class_counts) for each in value)
    if value is None:
        return None
    if not getattr(value, "shape", ()) or value.shape[0] != rows:
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise ValueError(f"`{name}` must have an entry for each of x's {rows:,} rows. Got {found}.")
    value = as_targets(value, name, class_counts) if is_pandas(value) else value
    first = np.asarray(value)[:1].flat if isinstance(value, np.ndarray) or is_pandas(value) else ()
    if any(isinstance(each, str | bytes) for each in first):
        raise TypeError(
            f"`{name}` holds strings. Pass the numbers that the network was trained on."
        )
    return value


def column_names(x: Any) -> list[str] | None:
    """Those of a data frame, or of several in Keras' order."""
    frames = [leaf for leaf in keras.tree.flatten(x) if hasattr(leaf, "columns")]
    return [str(name) for frame in frames for name in frame.columns] or None


def check_columns(found: Sequence[str] | None, known: Sequence[str] | None) -> None:
    if found and known and len(found) < len(known) and set(found) < set(known):
        missing = [name for name in known if name not in found]
        raise ValueError(f"The frame lacks the training rows' columns {missing[:5]}. Add them.")
    if found and known and set(found) > set(known):
        extra = [name for name in found if name not in known]
        raise ValueError(f"The training rows lacked the frame's columns {extra[:5]}. Drop them.")
    pairs = zip(found or (), known or (), strict=False)
    moved = [new for new, old in pairs if new != old and new in (known or ())]
    if moved:
        warn(
            f"The columns {moved[:5]} are not where they were in the training rows, and Keras "
            "reads a frame by position. Put them in that order, as in x[x_train.columns]."
        )
