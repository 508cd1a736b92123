"""`band`."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_nnip.plots._arguments import by_names, columns, plot_ranges, shaped
from keras_nnip.plots._drawing import INK, axes_or_new, column_names, name_axes
from keras_nnip.plots._predictions import checked_predict, classifies, half_width, to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BAND_STEPS = 400
_BLUE, _ORANGE = "#1f5fa8", "#f0a04b"


def band(
    model: keras.Model,
    x: Any,
    y: Any = None,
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
    x, targets = by_names(model, x, y)
    rows = columns(model, x, 1, "band")
    targets = None if y is None else shaped(targets, (len(rows), 1))
    low, high = plot_ranges(rows, limits)[0]
    grid = np.linspace(low, high, _BAND_STEPS)
    dist = checked_predict(model, grid[:, None].astype("float32"))
    if classifies(dist) or dist.shape[1:] != (1,):
        raise ValueError("band needs a regression with one output. Try plots.reliability.")
    ax, mean = axes_or_new(ax), to_numpy(dist.mean())[:, 0]
    bands: list[Any]
    if predictive:
        bands = [([to_numpy(end)[:, 0] for end in dist.interval(level)], _ORANGE, "interval")]
    else:
        parts = [
            (dist.variance(), _ORANGE, "with noise"),
            (dist.epistemic_variance(), _BLUE, "epistemic"),
        ]
        sides = np.c_[[-1, 1]] * half_width(level)
        bands = [(mean + sides * np.sqrt(to_numpy(v)[:, 0]), *rest) for v, *rest in parts]
    for (lower, upper), colour, label in bands:
        style: dict[str, Any] = {"color": _tint(colour), "linewidth": 0}
        ax.fill_between(grid, lower, upper, label=f"{100 * level:g}% {label}", **style)
    if predictive:
        ax.plot(
            grid, to_numpy(dist.predictive().mean())[:, 0], color=_BLUE, label="predictive mean"
        )
        ax.plot(grid, mean, color=_BLUE, linestyle="--", linewidth=1, label="network")
    else:
        ax.plot(grid, mean, color=_BLUE, label="mean")
    if targets is not None:
        ax.scatter(rows, targets, s=7, color=INK, linewidths=0, zorder=3, label="data")
    ax.set_xlim(low, high)
    name_axes(ax, *column_names(x, 1), *column_names(y, 1))
    ax.legend(frameon=False)
    return ax


def _tint(colour: str) -> tuple[float, ...]:
    """Paler but opaque, so that one band over another keeps its own colour."""
    return tuple(0.6 + 0.4 * channel / 255 for channel in bytes.fromhex(colour[1:]))
