"""Checks what the user passed, and turns it into arrays."""

from typing import Any

import keras
import numpy as np

from keras_nnip._backend import backend
from keras_nnip._core.names import is_frame
from keras_nnip._data import frames
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import ready_heads
from keras_nnip._data.naming import Names, require_plain_rows
from keras_nnip._data.new_rows import check_guessed_classes
from keras_nnip._data.streams import is_stream

_MARGIN = 0.25


def check_choice(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {allowed}. Got {value!r}.")


def by_names(model: keras.Model, x: Any, y: Any) -> tuple[Any, Any]:
    """With a frame's columns in calibration's order, and with y as `calibrate` would read it."""
    ready_heads(model)
    require_plain_rows(x, y)
    known = Names.of(model)
    if is_frame(x) and frames.input_columns(model, x) is None:
        x = frames.reordered(x, known.orders(model, x)[0])
    y = known.as_targets(model, y)
    if known.guessed and not is_stream(x):
        check_guessed_classes(model, Batches(model, (x, y, None), names=known))
    return x, y


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        values = np.asarray(backend.readable(given), np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers. Convert or encode it.") from error
    if not np.isfinite(values).all():
        raise ValueError(f"{name} is missing, or has NaN or infinity. Pass finite numbers only.")
    return values


def columns(model: keras.Model, x: Any, count: int, plot: str) -> np.ndarray:
    rows = _numbers("x", x)
    rows = rows[:, None] if rows.ndim == 1 else rows
    taken = getattr(model, "input_shape", (None, count))
    if rows.shape[1:] != (count,) or not len(rows) or (tuple(taken)[1:] or (1,)) != (count,):
        raise ValueError(
            f"{plot} needs a model and an x of shape (rows, {count}). The model takes {taken}, and "
            f"x is {rows.shape}. plots.reliability and plots.rejection take any inputs."
        )
    return rows


def plot_ranges(rows: np.ndarray, limits: Any) -> np.ndarray:
    """Each column's low and high end, `[columns, 2]`."""
    if limits is None:
        low, high = rows.min(0), rows.max(0)
        margin = np.where(high > low, _MARGIN * (high - low), 1)
        return np.stack([low - margin, high + margin], 1)
    ranges = np.atleast_2d(_numbers("`limits`", limits))
    if ranges.shape != (rows.shape[1], 2) or (ranges[:, 0] >= ranges[:, 1]).any():
        raise ValueError(f"`limits` must be a pair (low, high) for each input. Got {limits!r}.")
    return ranges


def shaped(y: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`y` in `shape`, give or take a last axis of one, which must not broadcast."""
    values = _numbers("y", y)
    if values.shape != shape and shape != (*values.shape, 1) and values.shape != (*shape, 1):
        raise ValueError(f"y has shape {values.shape}. Pass the targets of x's rows, as {shape}.")
    return values.reshape(shape)


def class_labels(y: Any, shape: tuple[int, ...], classes: int) -> np.ndarray:
    """Class numbers in `shape`, from sparse or one-hot labels."""
    values = _numbers("y", y)
    labels = values.argmax(-1) if values.shape == (*shape, classes) else shaped(values, shape)
    if not np.isin(labels, np.arange(classes)).all():
        raise ValueError(f"y must be one-hot, or whole numbers from 0 to {classes - 1}. Encode it.")
    return labels
