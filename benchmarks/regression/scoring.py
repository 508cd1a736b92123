"""Scores a forecast of a split's test rows, whatever its shape."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from benchmarks.regression.data import Split
from keras_nnip._predictive.scoring import share_inside

# The CRPS is twice the mean pinball loss over these levels, for every method alike.
GRID = (np.arange(200) + 0.5) / 200
INTERVALS = (0.5, 0.9, 0.95)
LEVELS = np.r_[GRID, [(1 + side * level) / 2 for level in INTERVALS for side in (-1, 1)]]


class Forecast(NamedTuple):
    """In standardised units."""

    mean: np.ndarray  # [N, 1]
    quantiles: np.ndarray  # [N, len(LEVELS)]
    log_prob: np.ndarray  # [N, 1], of the test targets; NaN for a method with no density
    inside: list[np.ndarray] | None = None  # each row's share in each interval, if targets may tie


def normal(split: Split, mean: Any, variance: Any) -> Forecast:
    dist = stats.norm(np.asarray(mean, float), np.sqrt(np.asarray(variance, float)))
    return Forecast(dist.mean(), dist.ppf(LEVELS), dist.logpdf(split.test[1]))


def of_distribution(split: Split, dist: Any) -> Forecast:
    """From a `Warped` of batch shape `[N, 1]`. A point mass cannot be compared with a density."""
    quantiles = dist.quantile(LEVELS[:, None, None].astype("float32")).numpy()[..., 0].T
    below, up_to = dist._scores(split.test[1])
    log_prob = np.where(below < up_to, np.nan, dist.log_prob(split.test[1]))
    inside = [share_inside(below, up_to, level) for level in INTERVALS]
    return Forecast(dist.mean().numpy(), quantiles, log_prob, inside)


def score(split: Split, forecast: Forecast) -> dict[str, float]:
    """In the target's own units. Coverage is in per cent."""
    y, unit = split.test[1].astype(float), split.target_sd
    errors = y - forecast.quantiles[:, : len(GRID)]
    ends = forecast.quantiles[:, len(GRID) :]
    low, high = ends[:, ::2], ends[:, 1::2]
    outside = np.maximum(low - y, 0) + np.maximum(y - high, 0)
    interval_scores = np.mean(high - low + 2 * outside / (1 - np.array(INTERVALS)), 0)
    inside = forecast.inside or (outside == 0).T
    return {
        "crps": 2 * unit * np.mean(np.maximum(GRID * errors, (GRID - 1) * errors)),
        "interval": unit * interval_scores[INTERVALS.index(0.9)],
        "nll": np.log(unit) - np.mean(forecast.log_prob, dtype=float),
        "rmse": unit * np.sqrt(np.mean((y - forecast.mean) ** 2)),
        **{
            f"{level:.0%}": 100 * np.mean(inside[i], dtype=float)
            for i, level in enumerate(INTERVALS)
        },
    }
