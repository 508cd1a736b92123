"""Pictures of a calibrated model's error bars. They need Matplotlib, from the extra `plots`.

Each function draws on `ax`, or on a new figure, and returns the Axes.
"""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from scipy import special

from keras_nnip._entry.calibrate import report
from keras_nnip._entry.predict import predict
from keras_nnip._layer.distribution import PredictiveNormal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["band", "rejection", "reliability", "surface"]

_MARGIN = 0.25
_BAND_STEPS = 400
_SURFACE_STEPS = 100
_LEVELS = np.linspace(0, 1, 21)
_BINS = 10
# The last few rows kept give an error that is mostly chance.
_MOST_REJECTED = 0.9
_BLUE, _ORANGE, _INK = "#1f5fa8", "#f0a04b", "#222222"
_REFERENCE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1}


def band(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    limits: tuple[float, float] | None = None,
    level: float = 0.95,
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
        ax: Where to draw.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(8, "relu")])
    >>> model.add(SparseGPHead(num_points=16))
    >>> _ = calibrate(model, x[:, :1], y)
    >>> plots.band(model, x[:, :1], y, limits=(-4, 4)).get_xlim() == (-4, 4)
    True
    """
    if not 0 < level < 1:
        raise ValueError(f"`level` must be between 0 and 1, such as 0.95. Got {level!r}.")
    rows = _columns(model, x, 1, "band")
    targets = None if y is None else _shaped(y, (len(rows), 1))
    grid = np.linspace(*_ranges(rows, limits)[0], _BAND_STEPS)
    dist = _predict(model, grid[:, None].astype("float32"))
    if _classifies(dist) or dist.shape[1:] != (1,):
        raise ValueError("band needs a regression with one output. Try plots.reliability.")
    ax, mean = _axes(ax), _values(dist.mean())[:, 0]
    for variance, colour, label in [
        (dist.variance(), _ORANGE, "with noise"),
        (dist.epistemic_variance(), _BLUE, "epistemic"),
    ]:
        half = _half_width(level) * np.sqrt(_values(variance)[:, 0])
        style: dict[str, Any] = {"color": _tint(colour), "linewidth": 0}
        ax.fill_between(grid, mean - half, mean + half, label=f"{100 * level:g}% {label}", **style)
    ax.plot(grid, mean, color=_BLUE, label="mean")
    if targets is not None:
        ax.scatter(rows, targets, s=7, color=_INK, linewidths=0, zorder=3, label="data")
    ax.set_xlim(grid[0], grid[-1])
    _name_axes(ax, *_names(x, 1), *_names(y, 1))
    ax.legend(frameon=False)
    return ax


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
    _check_choice("show", show, (None, "probability", "novelty"))
    rows = _columns(model, x, 2, "surface")
    ranges = _ranges(rows, limits)
    mesh = np.meshgrid(*(_cell_centres(*pair) for pair in ranges))
    dist = _predict(model, np.stack(mesh, -1).reshape(-1, 2).astype("float32"))
    if show == "probability" and not _classifies(dist):
        raise ValueError('A regression has no probability to show. Pass show="novelty".')
    colours = None if y is None else _point_colours(dist, y, len(rows))
    if show != "novelty" and _classifies(dist):
        values, label, style = _probability_map(dist)
        ax = _draw_map(_axes(ax), ranges, values, label, style)
    else:
        ax = _draw_novelty(_axes(ax), ranges, mesh, dist, report(model).usual_novelty)
    fill: dict[str, Any] = {"color": _INK} if y is None else {"c": colours, "cmap": "coolwarm"}
    ax.scatter(*rows.T, s=14, edgecolors="white", linewidths=0.4, zorder=3, **fill)
    ax.set(xlim=ranges[0], ylim=ranges[1])
    _name_axes(ax, *_names(x, 2))
    return ax


def reliability(model: keras.Model, x: Any, y: Any, *, ax: "Axes | None" = None) -> "Axes":
    """What the model promised against what happened. On the diagonal the two agree.

    For regression that is each central interval's level against the share of targets inside. For
    a classifier it is the probability of the likeliest class (of a 1, if Bernoulli) against how
    often it came true, in up to ten bins with equally many rows.

    Args:
        model: A calibrated model.
        x: Rows that it was not trained on, in any form that `predict` takes.
        y: Their targets, or their labels, sparse or one-hot.
        ax: Where to draw.

    >>> plots.reliability(calibrated_model, x, y).get_xlabel()
    'Level of the interval'
    """
    dist = _predict(model, x)
    if _classifies(dist):
        promised, happened = _binned(*_forecasts(dist, y))
        labels = "Predicted probability", "Observed frequency"
    else:
        z = np.abs(_residuals(dist, y)) / _values(dist.stddev())
        promised, happened = _LEVELS, np.array([np.mean(z <= _half_width(p)) for p in _LEVELS])
        labels = "Level of the interval", "Share of targets inside"
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], **_REFERENCE)
    ax.plot(promised, happened, marker="o", markersize=4)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def rejection(
    model: keras.Model, x: Any, y: Any, *, by: str = "uncertainty", ax: "Axes | None" = None
) -> "Axes":
    """The error on the rows kept, as up to 90% are rejected, the most doubtful first.

    The error is the RMSE or the error rate. Rejecting at random would follow the dashed line.

    Args:
        model: A calibrated model.
        x: Rows that it was not trained on, in any form that `predict` takes.
        y: Their targets, or their labels, sparse or one-hot.
        by: "uncertainty" (the variance, or a classifier's chance of being wrong) or "novelty".
        ax: Where to draw.

    >>> plots.rejection(calibrated_model, x, y, by="novelty").get_ylabel()
    'RMSE of the rows kept'
    """
    _check_choice("by", by, ("uncertainty", "novelty"))
    dist = _predict(model, x)
    loss, doubt = _loss_and_doubt(dist, y)
    if by == "novelty":
        doubt = _values(dist.novelty()).mean(-1)
    rejected, error = _mean_of_kept(loss.ravel(), doubt.ravel())
    error, name = (error, "Error rate") if _classifies(dist) else (np.sqrt(error), "RMSE")
    ax = _axes(ax)
    ax.axhline(error[0], **_REFERENCE)
    ax.plot(rejected, error, label=f"by {by}")
    ax.set(xlabel="Share of rows rejected", ylabel=f"{name} of the rows kept")
    ax.legend(frameon=False)
    return ax


def _check_choice(name: str, value: Any, allowed: tuple[str | None, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"`{name}` must be one of {allowed}. Got {value!r}.")


def _predict(model: keras.Model, x: Any) -> PredictiveNormal:
    dist = predict(model, x)
    if not isinstance(dist, PredictiveNormal):
        raise ValueError(
            "A plot needs a model whose only output is a SparseGPHead's. Make one for the output "
            "that you want: keras.Model(model.input, head.output)."
        )
    if not len(dist):
        raise ValueError("x has no rows. Pass at least one.")
    if not np.isfinite(_values(dist.mean()) + _values(dist.variance())).all():
        raise ValueError(
            "Some predictions are not finite. Drop the rows of x with NaN or infinity."
        )
    return dist


def _classifies(dist: PredictiveNormal) -> bool:
    return dist._likelihood != "gaussian"


def _values(tensor: Any) -> np.ndarray:
    return np.asarray(tensor, np.float64)


def _half_width(level: float) -> float:
    return special.ndtri((1 + level) / 2)


def _numbers(name: str, given: Any) -> np.ndarray:
    try:
        values = _values(given)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers. Convert or encode it.") from error
    if not np.isfinite(values).all():
        raise ValueError(f"{name} is missing, or has NaN or infinity. Pass finite numbers only.")
    return values


def _columns(model: keras.Model, x: Any, count: int, plot: str) -> np.ndarray:
    rows = _numbers("x", x)
    rows = rows[:, None] if rows.ndim == 1 else rows
    taken = getattr(model, "input_shape", (None, count))
    if rows.shape[1:] != (count,) or not len(rows) or (tuple(taken)[1:] or (1,)) != (count,):
        raise ValueError(
            f"{plot} needs a model and an x of shape (rows, {count}). The model takes {taken}, and "
            f"x is {rows.shape}. plots.reliability and plots.rejection take any inputs."
        )
    return rows


def _ranges(rows: np.ndarray, limits: Any) -> np.ndarray:
    """Each column's low and high end, `[columns, 2]`."""
    if limits is None:
        low, high = rows.min(0), rows.max(0)
        margin = np.where(high > low, _MARGIN * (high - low), 1)
        return np.stack([low - margin, high + margin], 1)
    ranges = np.atleast_2d(_numbers("`limits`", limits))
    if ranges.shape != (rows.shape[1], 2) or (ranges[:, 0] >= ranges[:, 1]).any():
        raise ValueError(f"`limits` must be a pair (low, high) for each input. Got {limits!r}.")
    return ranges


def _shaped(y: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`y` in `shape`, give or take a last axis of one, which must not broadcast."""
    values = _numbers("y", y)
    if values.shape != shape and shape != (*values.shape, 1) and values.shape != (*shape, 1):
        raise ValueError(f"y has shape {values.shape}. Pass the targets of x's rows, as {shape}.")
    return values.reshape(shape)


def _residuals(dist: PredictiveNormal, y: Any) -> np.ndarray:
    return _shaped(y, tuple(dist.shape)) - _values(dist.mean())


def _labels(y: Any, shape: tuple[int, ...], classes: int) -> np.ndarray:
    """Class numbers in `shape`, from sparse or one-hot labels."""
    values = _numbers("y", y)
    labels = values.argmax(-1) if values.shape == (*shape, classes) else _shaped(values, shape)
    if not np.isin(labels, np.arange(classes)).all():
        raise ValueError(f"y must be one-hot, or whole numbers from 0 to {classes - 1}. Encode it.")
    return labels


def _forecasts(dist: PredictiveNormal, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities of some events, and whether each happened, both `[..., events]`."""
    probs = _values(dist.probs())
    if dist._likelihood == "categorical":
        right = probs.argmax(-1) == _labels(y, probs.shape[:-1], probs.shape[-1])
        return probs.max(-1, keepdims=True), right[..., None]
    shape = probs.shape[:-1] if probs.shape[-1] == 1 else probs.shape
    return probs, _labels(y, shape, 2).reshape(probs.shape) == 1


def _binned(probs: np.ndarray, happened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Equal probabilities share a bin, or the rows' order would show in the picture.
    edges = np.quantile(probs, np.arange(1, _BINS) / _BINS)
    bins = np.unique(np.searchsorted(edges, probs.ravel()), return_inverse=True)[1]
    counts = np.bincount(bins)
    return np.bincount(bins, probs.ravel()) / counts, np.bincount(bins, happened.ravel()) / counts


def _loss_and_doubt(dist: PredictiveNormal, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """Each row's squared error or share of wrong labels, and what the model expects it to be."""
    if not _classifies(dist):
        return np.square(_residuals(dist, y)).mean(-1), _values(dist.variance()).mean(-1)
    probs, happened = _forecasts(dist, y)
    guess = (probs > 0.5) | (dist._likelihood == "categorical")
    return (guess != happened).mean(-1), np.where(guess, 1 - probs, probs).mean(-1)


def _mean_of_kept(loss: np.ndarray, doubt: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shares rejected, rising from 0, and the mean loss of the rest at each."""
    # Rows of equal doubt share their loss, as if they were rejected in a random order.
    _, group, counts = np.unique(doubt, return_inverse=True, return_counts=True)
    ordered = np.repeat(np.bincount(group, loss) / counts, counts)
    means = (np.cumsum(ordered) / np.arange(1, len(loss) + 1))[::-1]
    rejected = np.arange(len(loss)) / len(loss)
    shown = rejected <= _MOST_REJECTED
    return rejected[shown], means[shown]


def _cell_centres(low: float, high: float) -> np.ndarray:
    return low + (high - low) * (np.arange(_SURFACE_STEPS) + 0.5) / _SURFACE_STEPS


def _point_colours(dist: PredictiveNormal, y: Any, rows: int) -> np.ndarray:
    outputs = dist.shape[-1]
    if dist._likelihood == "categorical":
        return _labels(y, (rows,), outputs)
    if _classifies(dist) and outputs == 1:
        return _labels(y, (rows,), 2)
    return _shaped(y, (rows, outputs))[:, 0]


def _probability_map(dist: PredictiveNormal) -> tuple[np.ndarray, str, dict[str, Any]]:
    probs = _values(dist.probs())
    if dist._likelihood == "bernoulli" and probs.shape[-1] > 1:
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
    novelty = np.maximum(_values(dist.novelty())[:, 0], max(usual / 100, 1e-12))
    _draw_map(ax, ranges, novelty, "Novelty", {"cmap": "magma", "norm": "log"})
    if novelty.min() < usual < novelty.max():
        ax.contour(*mesh, novelty.reshape(mesh[0].shape), [usual], colors="white", linewidths=1)
    return ax


def _axes(ax: "Axes | None") -> "Axes":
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


def _tint(colour: str) -> tuple[float, ...]:
    """Paler but opaque, so that one band over another keeps its own colour."""
    return tuple(0.6 + 0.4 * channel / 255 for channel in bytes.fromhex(colour[1:]))


def _names(data: Any, count: int) -> list[Any]:
    """The column names of a pandas DataFrame or Series."""
    if not hasattr(data, "iloc"):
        return [None] * count
    return list(data.columns) if data.ndim == 2 else [data.name]


def _name_axes(ax: "Axes", across: Any, up: Any) -> None:
    for set_label, name in ((ax.set_xlabel, across), (ax.set_ylabel, up)):
        if name is not None:
            set_label(str(name), parse_math=False, usetex=False)
