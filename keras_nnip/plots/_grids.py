"""`band` and `surface`, which draw the model over a grid of its one or two inputs."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from keras_nnip._api.calibrate import report
from keras_nnip._core import names
from keras_nnip._data import frames
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip.plots import _arguments as checked
from keras_nnip.plots._arguments import classifies, to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAND_STEPS, _SURFACE_STEPS = 400, 100
_MARGIN = 0.25
_INK, _BLUE, _ORANGE = "#222222", "#1f5fa8", "#f0a04b"


def band(
    model: keras.Model,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    limits: tuple[float, float] | None = None,
    level: float = 0.95,
    predictive: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean and two intervals of a regression with one input and one output.

    The inner interval is for the function (the epistemic part), and the outer adds the noise.

    Args:
        model: A calibrated model.
        x: Rows, `[N]` or `[N, 1]`.
        y: Their targets, to draw the rows as points.
        limits: The range to draw. With None it is that of `x`, with a margin.
        level: The probability that each interval holds.
        predictive: Draw `interval(level)` and the mean of `predictive()` instead of the Normal's
            intervals, beside the network's own prediction.
        ax: Where to draw.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(8, "relu")])
    >>> model.add(SparseGPHead(num_points=16))
    >>> _ = calibrate(model, x[:, :1], y)
    >>> plots.band(model, x[:, :1], y, limits=(-4, 4)).get_xlim() == (-4, 4)
    True
    """
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95. Got {level!r}.")
    inputs, targets = checked.by_names(model, x, y)
    rows = _rows(model, inputs, 1, "band")
    points = None if y is None else checked.shaped(targets, (len(rows), 1))
    low, high = _ranges(rows, limits)[0]
    grid = np.linspace(low, high, _BAND_STEPS)
    dist = checked.distribution(model, grid[:, None].astype("float32"))
    if classifies(dist) or dist.shape[1:] != (1,):
        raise ValueError("band needs a regression with one output. Try plots.reliability.")
    ax, mean = checked.axes(ax), to_numpy(dist.mean())[:, 0]

    def fill(ends: np.ndarray, colour: str, label: str) -> None:
        # The tint is paler but opaque, so that one band over another keeps its own colour.
        red, green, blue = (0.6 + 0.4 * channel / 255 for channel in bytes.fromhex(colour[1:]))
        label = f"{100 * level:g}% {label}"
        ax.fill_between(grid, *ends, color=(red, green, blue), linewidth=0, label=label)

    if predictive:
        fill(to_numpy(dist.interval(level))[..., 0], _ORANGE, "interval")
        centre = to_numpy(dist.predictive().mean())[:, 0]
        ax.plot(grid, centre, color=_BLUE, label="predictive mean")
        ax.plot(grid, mean, color=_BLUE, linestyle="--", linewidth=1, label="network")
    else:
        z = np.c_[[-1, 1]] * special.ndtri((1 + level) / 2)
        fill(mean + z * np.sqrt(to_numpy(dist.variance())[:, 0]), _ORANGE, "with noise")
        fill(mean + z * np.sqrt(to_numpy(dist.epistemic_variance())[:, 0]), _BLUE, "epistemic")
        ax.plot(grid, mean, color=_BLUE, label="mean")
    if points is not None:
        ax.scatter(rows, points, s=7, color=_INK, linewidths=0, zorder=3, label="data")
    ax.set_xlim(low, high)
    _name_axes(ax, inputs, y)
    ax.legend(frameon=False)
    return ax


def surface(
    model: keras.Model,
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    show: str | None = None,
    limits: tuple[tuple[float, float], tuple[float, float]] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A map of probability or novelty over two inputs.

    The probability is that of class 1 or, with more than two classes, of the likeliest. Novelty
    has a log scale, and a white contour at `report(model).usual_novelty`.

    Args:
        model: A calibrated model.
        x: Rows, `[N, 2]`, which are drawn as points.
        y: Their labels or targets, to colour the points.
        show: "probability" or "novelty". With None, the first for a classifier.
        limits: The range of each input. With None they are those of `x`, with a margin.
        ax: Where to draw.

    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(8, "relu")])
    >>> model.add(SparseGPHead(num_points=16))
    >>> _ = calibrate(model, x[:, :2], y)
    >>> plots.surface(model, x[:, :2], show="novelty").images[0].get_array().shape
    (100, 100)
    """
    checked.choice("show", show, (None, "probability", "novelty"))
    inputs, targets = checked.by_names(model, x, y)
    rows = _rows(model, inputs, 2, "surface")
    ranges, cells = _ranges(rows, limits), np.arange(_SURFACE_STEPS) + 0.5
    mesh = np.meshgrid(*(low + (high - low) * cells / _SURFACE_STEPS for low, high in ranges))
    dist = checked.distribution(model, np.stack(mesh, -1).reshape(-1, 2).astype("float32"))
    if show == "probability" and not classifies(dist):
        raise ValueError('A regression has no probability to show. Pass show="novelty".')
    fill: dict[str, Any] = {"color": _INK}
    if y is not None:
        fill = {"c": _point_colours(dist, targets, len(rows)), "cmap": "coolwarm"}
    if show != "novelty" and classifies(dist):
        usual, (values, label, style) = None, _probability_map(dist)
    else:
        usual, label = report(model).usual_novelty, "Novelty"
        # Rounding can leave a novelty of 0, which a log scale cannot show.
        values = np.maximum(to_numpy(dist.novelty())[:, 0], max(usual / 100, 1e-12))
        style = {"cmap": "magma", "norm": "log"}
    ax, picture = checked.axes(ax), values.reshape(mesh[0].shape)
    image = ax.imshow(picture, origin="lower", extent=tuple(ranges.flat), aspect="auto", **style)
    ax.figure.colorbar(image, ax=ax, label=label)
    if usual is not None and picture.min() < usual < picture.max():
        ax.contour(*mesh, picture, [usual], colors="white", linewidths=1)
    ax.scatter(rows[:, 0], rows[:, 1], s=14, edgecolors="white", linewidths=0.4, zorder=3, **fill)
    ax.set(xlim=ranges[0], ylim=ranges[1])
    _name_axes(ax, inputs)
    return ax


def _rows(model: keras.Model, x: object, count: int, plot: str) -> np.ndarray:
    """`x` as `[N, count]`. It raises unless `x` and the model both have so many columns."""
    rows = checked.numbers("x", x)
    rows = rows[:, None] if rows.ndim == 1 else rows
    taken = getattr(model, "input_shape", (None, count))
    if rows.shape[1:] != (count,) or not len(rows) or (tuple(taken)[1:] or (1,)) != (count,):
        raise ValueError(
            f"{plot} needs a model and an x of shape (rows, {count}). The model takes {taken}, and "
            f"x is {rows.shape}. plots.reliability and plots.rejection take any inputs."
        )
    return rows


def _ranges(rows: np.ndarray, limits: object) -> np.ndarray:
    """`[columns, 2]`: the low and the high end of each column's axis."""
    if limits is None:
        low, high = rows.min(0), rows.max(0)
        margin = np.where(high > low, _MARGIN * (high - low), 1)
        return np.stack([low - margin, high + margin], 1)
    ranges = np.atleast_2d(checked.numbers("`limits`", limits))
    if ranges.shape != (rows.shape[1], 2) or (ranges[:, 0] >= ranges[:, 1]).any():
        raise ValueError(f"`limits` must be a pair (low, high) for each input. Got {limits!r}.")
    return ranges


def _name_axes(ax: "Axes", *data: object) -> None:
    """Labels the axes with the names of these frames' columns, or of these series."""
    found: list[object] = []
    for each in data:
        name = getattr(frames.as_series(each), "name", None) or None
        found += names.columns_of(each) if names.is_frame(each) else [name]
    for axis, name in zip((ax.xaxis, ax.yaxis), found, strict=False):
        if name is not None:
            axis.set_label_text(str(name), parse_math=False, usetex=False)


def _point_colours(dist: PredictiveNormal, y: object, rows: int) -> np.ndarray:
    outputs = dist.shape[-1]
    if dist._likelihood.name == "categorical":
        return checked.class_labels(y, (rows,), outputs)
    if classifies(dist) and outputs == 1:
        return checked.class_labels(y, (rows,), 2)
    return checked.shaped(y, (rows, outputs))[:, 0]


def _probability_map(dist: PredictiveNormal) -> tuple[np.ndarray, str, dict[str, Any]]:
    """The values to draw, their label, and the arguments that give `imshow` their colours."""
    probs = to_numpy(dist.probs())
    if dist._likelihood.name == "bernoulli" and probs.shape[-1] > 1:
        raise ValueError('Several labels have no one probability to show. Pass show="novelty".')
    if probs.shape[-1] <= 2:
        return probs[:, -1], "Probability of class 1", {"cmap": "coolwarm", "vmin": 0, "vmax": 1}
    style = {"cmap": "viridis", "vmin": 1 / probs.shape[-1], "vmax": 1}
    return probs.max(-1), "Probability of the likeliest class", style
