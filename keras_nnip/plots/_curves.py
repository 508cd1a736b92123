"""`reliability` and `rejection`, which score the error bars on held-out rows."""

from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._monitoring.outcomes import CURVE_BINS
from keras_nnip._predictive.scoring import share_inside
from keras_nnip.plots import _arguments as checked
from keras_nnip.plots._arguments import class_labels, classifies, shaped, to_numpy

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LEVELS = np.linspace(0, 1, 21)
_MOST_REJECTED = 0.9  # The error of the last few rows is mostly chance.
_REFERENCE: dict[str, Any] = {"color": "0.6", "linestyle": "--", "linewidth": 1}


def reliability(
    model: keras.Model, x: object, y: object, *, predictive: bool = False, ax: "Axes | None" = None
) -> "Axes":
    """What the model promised against what happened. On the diagonal the two agree.

    For regression that is each central interval's level against the share of targets inside. For
    a classifier it is the probability of the likeliest class (of a 1, if Bernoulli) against how
    often it came true, in up to ten bins with equally many rows.

    Args:
        model: A calibrated model.
        x: Rows that it was not trained on, in any form that `predict` takes.
        y: Their targets, or their labels, sparse or one-hot.
        predictive: Judge `predictive()` instead of a regression's Normal. A target on a point
            mass, such as a bound or a count, is spread evenly over that mass.
        ax: Where to draw.

    >>> plots.reliability(calibrated_model, x, y).get_xlabel()
    'Level of the interval'
    """
    x, y = checked.by_names(model, x, y)
    dist = checked.distribution(model, x)
    if classifies(dist):
        promised, happened = _binned(*_forecasts(dist, y, predictive))
        labels = "Predicted probability", "Observed frequency"
    else:
        if predictive:
            scores = dist.predictive()._scores(shaped(y, tuple(dist.shape)))
        else:
            scores = 2 * [_residuals(dist, y) / to_numpy(dist.stddev())]
        promised = _LEVELS
        happened = np.array([share_inside(scores[0], scores[1], p).mean() for p in _LEVELS])
        labels = "Level of the interval", "Share of targets inside"
    ax = checked.axes(ax)
    ax.plot([0, 1], [0, 1], **_REFERENCE)
    ax.plot(promised, happened, marker="o", markersize=4)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def rejection(
    model: keras.Model, x: object, y: object, *, by: str = "uncertainty", ax: "Axes | None" = None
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
    checked.choice("by", by, ("uncertainty", "novelty"))
    x, y = checked.by_names(model, x, y)
    dist = checked.distribution(model, x)
    loss, doubt = _loss_and_doubt(dist, y)
    if by == "novelty":
        doubt = to_numpy(dist.novelty()).mean(-1)
    rejected, error = _mean_of_kept(loss.ravel(), doubt.ravel())
    error, name = (error, "Error rate") if classifies(dist) else (np.sqrt(error), "RMSE")
    ax = checked.axes(ax)
    ax.axhline(error[0], **_REFERENCE)
    ax.plot(rejected, error, label=f"by {by}")
    ax.set(xlabel="Share of rows rejected", ylabel=f"{name} of the rows kept")
    ax.legend(frameon=False)
    return ax


def _residuals(dist: PredictiveNormal, y: object) -> np.ndarray:
    return shaped(y, tuple(dist.shape)) - to_numpy(dist.mean())


def _forecasts(
    dist: PredictiveNormal, y: object, predictive: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities of some events, and whether each happened, both `[..., events]`."""
    probs = to_numpy(dist.predictive().probs_parameter() if predictive else dist.probs())
    if dist._likelihood.name == "categorical":
        right = probs.argmax(-1) == class_labels(y, probs.shape[:-1], probs.shape[-1])
        return probs.max(-1, keepdims=True), right[..., None]
    shape = probs.shape[:-1] if probs.shape[-1] == 1 else probs.shape
    return probs, class_labels(y, shape, 2).reshape(probs.shape) == 1


def _binned(probs: np.ndarray, happened: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean probability and the observed frequency in bins of about equally many rows."""
    # Equal probabilities share a bin, or the rows' order would show in the picture.
    edges = np.quantile(probs, np.arange(1, CURVE_BINS) / CURVE_BINS)
    bins = np.unique(np.searchsorted(edges, probs.ravel()), return_inverse=True)[1]
    counts = np.bincount(bins)
    return np.bincount(bins, probs.ravel()) / counts, np.bincount(bins, happened.ravel()) / counts


def _loss_and_doubt(dist: PredictiveNormal, y: object) -> tuple[np.ndarray, np.ndarray]:
    """Each row's squared error or share of wrong labels, and what the model expects it to be."""
    if not classifies(dist):
        return np.square(_residuals(dist, y)).mean(-1), to_numpy(dist.variance()).mean(-1)
    probs, happened = _forecasts(dist, y)
    guess = (probs > 0.5) | (dist._likelihood.name == "categorical")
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
