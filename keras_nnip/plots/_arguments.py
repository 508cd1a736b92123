"""Checks a plot's arguments, and turns them into arrays, a distribution and Axes."""

from typing import TYPE_CHECKING

import keras
import numpy as np

from keras_nnip._api.predict import predict
from keras_nnip._backend import backend
from keras_nnip._core.names import is_frame
from keras_nnip._data import frames
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import ready_heads
from keras_nnip._data.naming import Names, require_plain_rows
from keras_nnip._data.new_rows import check_guessed_classes
from keras_nnip._data.streams import is_stream
from keras_nnip._layer.distribution import PredictiveNormal

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def choice(name: str, value: object, allowed: tuple[str | None, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {allowed}. Got {value!r}.")


def by_names(model: keras.Model, x: object, y: object) -> tuple[object, object]:
    """`x` with a frame's columns in calibration's order, and `y` as `calibrate` would read it."""
    ready_heads(model)
    require_plain_rows(x, y)
    known = Names.of(model)
    if is_frame(x) and frames.input_columns(model, x) is None:
        x = frames.reordered(x, known.orders(model, x)[0])
    y = known.as_targets(model, y)
    if known.guessed and not is_stream(x):
        check_guessed_classes(model, Batches(model, (x, y, None), names=known))
    return x, y


def distribution(model: keras.Model, x: object) -> PredictiveNormal:
    dist = predict(model, x)
    if not isinstance(dist, PredictiveNormal):
        raise ValueError(
            "A plot needs a model whose only output is a SparseGPHead's. Make one for the output "
            "that you want: keras.Model(model.input, head.output)."
        )
    if not len(dist):
        raise ValueError("x has no rows. Pass at least one.")
    if not np.isfinite(to_numpy(dist.mean()) + to_numpy(dist.variance())).all():
        raise ValueError(
            "Some predictions are not finite. Drop the rows of x with NaN or infinity."
        )
    return dist


def classifies(dist: PredictiveNormal) -> bool:
    return dist._likelihood.takes_logits


def to_numpy(tensor: object) -> np.ndarray:
    return np.asarray(tensor, np.float64)


def numbers(name: str, given: object) -> np.ndarray:
    try:
        values = np.asarray(backend.readable(given), np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers. Convert or encode it.") from error
    if not np.isfinite(values).all():
        raise ValueError(f"{name} is missing, or has NaN or infinity. Pass finite numbers only.")
    return values


def shaped(y: object, shape: tuple[int, ...]) -> np.ndarray:
    """`y` in `shape`. Its own may differ only by a last axis of 1, so that nothing broadcasts."""
    values = numbers("y", y)
    if values.shape != shape and shape != (*values.shape, 1) and values.shape != (*shape, 1):
        raise ValueError(f"y has shape {values.shape}. Pass the targets of x's rows, as {shape}.")
    return values.reshape(shape)


def class_labels(y: object, shape: tuple[int, ...], classes: int) -> np.ndarray:
    """Class numbers in `shape`, from sparse or one-hot labels."""
    values = numbers("y", y)
    labels = values.argmax(-1) if values.shape == (*shape, classes) else shaped(values, shape)
    if not np.isin(labels, np.arange(classes)).all():
        raise ValueError(f"y must be one-hot, or whole numbers from 0 to {classes - 1}. Encode it.")
    return labels


def axes(ax: "Axes | None") -> "Axes":
    """The user's Axes, or those of a new figure, for which Matplotlib is first imported."""
    if ax is not None:
        if not hasattr(ax, "fill_between"):
            raise TypeError(f"`ax` must be one Matplotlib Axes, or None. Got {type(ax).__name__}.")
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            'keras_nnip.plots needs Matplotlib. In the checkout, run: pip install ".[plots]"'
        ) from error
    return pyplot.subplots(layout="constrained")[1]
