"""`surface`."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_nnip._api.calibrate import report
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip.plots._arguments import (
    by_names,
    check_choice,
    class_labels,
    columns,
    plot_ranges,
    shaped,
)
from keras_nnip.plots._drawing import INK, axes_or_new, column_names, name_axes
from keras_nnip.plots._predictions import checked_predict, classifies, to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SURFACE_STEPS = 100


def surface(
    model: keras.Model,
    x: Any,
    y: Any = None,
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
    check_choice("show", show, (None, "probability", "novelty"))
    x, y = by_names(model, x, y)
    rows = columns(model, x, 2, "surface")
    ranges = plot_ranges(rows, limits)
    mesh = np.meshgrid(*(_cell_centres(*pair) for pair in ranges))
    dist = checked_predict(model, np.stack(mesh, -1).reshape(-1, 2).astype("float32"))
    if show == "probability" and not classifies(dist):
        raise ValueError('A regression has no probability to show. Pass show="novelty".')
    colours = None if y is None else _point_colours(dist, y, len(rows))
    if show != "novelty" and classifies(dist):
        values, label, style = _probability_map(dist)
        ax = _draw_map(axes_or_new(ax), ranges, values, label, style)
    else:
        ax = _draw_novelty(axes_or_new(ax), ranges, mesh, dist, report(model).usual_novelty)
    fill: dict[str, Any] = {"color": INK} if y is None else {"c": colours, "cmap": "coolwarm"}
    ax.scatter(rows[:, 0], rows[:, 1], s=14, edgecolors="white", linewidths=0.4, zorder=3, **fill)
    ax.set(xlim=ranges[0], ylim=ranges[1])
    name_axes(ax, *column_names(x, 2))
    return ax


def _cell_centres(low: float, high: float) -> np.ndarray:
    return low + (high - low) * (np.arange(_SURFACE_STEPS) + 0.5) / _SURFACE_STEPS


def _point_colours(dist: PredictiveNormal, y: Any, rows: int) -> np.ndarray:
    outputs = dist.shape[-1]
    if dist._likelihood.name == "categorical":
        return class_labels(y, (rows,), outputs)
    if classifies(dist) and outputs == 1:
        return class_labels(y, (rows,), 2)
    return shaped(y, (rows, outputs))[:, 0]


def _probability_map(dist: PredictiveNormal) -> tuple[np.ndarray, str, dict[str, Any]]:
    probs = to_numpy(dist.probs())
    if dist._likelihood.name == "bernoulli" and probs.shape[-1] > 1:
        raise ValueError('Several labels have no one probability to show. Pass show="novelty".')
    if probs.shape[-1] <= 2:
        return probs[:, -1], "Probability of class 1", {"cmap": "coolwarm", "vmin": 0, "vmax": 1}
    style = {"cmap": "viridis", "vmin": 1 / probs.shape[-1], "vmax": 1}
    return probs.max(-1), "Probability of the likeliest class", style


def _draw_map(
    ax: "Axes", ranges: np.ndarray, values: np.ndarray, label: str, style: dict[str, Any]
) -> "Axes":
    picture = values.reshape(_SURFACE_STEPS, _SURFACE_STEPS)
    extent: Any = tuple(ranges.ravel())
    image = ax.imshow(picture, origin="lower", extent=extent, aspect="auto", **style)
    ax.figure.colorbar(image, ax=ax, label=label)
    return ax


def _draw_novelty(
    ax: "Axes", ranges: np.ndarray, mesh: Any, dist: PredictiveNormal, usual: float
) -> "Axes":
    # Rounding can leave a novelty of 0, which a log scale cannot show.
    novelty = np.maximum(to_numpy(dist.novelty())[:, 0], max(usual / 100, 1e-12))
    _draw_map(ax, ranges, novelty, "Novelty", {"cmap": "magma", "norm": "log"})
    if novelty.min() < usual < novelty.max():
        ax.contour(*mesh, novelty.reshape(mesh[0].shape), [usual], colors="white", linewidths=1)
    return ax
