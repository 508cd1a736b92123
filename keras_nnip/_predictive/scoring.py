"""How well a regression's distribution foretold some rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rounding import rounding_error
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._core.types import Array
from keras_nnip._likelihoods.johnson_su import Warped

Z95 = 1.959964
_QUANTILES_AT_ONCE = 2**21
_DRAWS = 256  # different ones; one from further out in a heavy tail would be a wild value


class Quadrature(NamedTuple):
    """A rule for integrals over the probability `p = Φ(z)`."""

    scores: np.ndarray  # z
    masses: np.ndarray


_GRID = np.linspace(-4.5, 4.5, 91)
EVEN_IN_P = Quadrature(special.ndtri((np.arange(64) + 0.5) / 64), np.full(64, 1 / 64))
EVEN_IN_Z = Quadrature(_GRID, special.softmax(-(_GRID**2) / 2))
_FEW = np.arange(-3.25, 3.5, 0.5)
_COARSE = Quadrature(_FEW, special.softmax(-(_FEW**2) / 2))


class Scores(NamedTuple):
    nll: float
    coverage: float  # of the 95% interval
    crps: float


def normal_scores(rows: Rows, variance: tf.Tensor) -> Scores:
    sd = np.sqrt(variance)
    z = np.asarray(rows.target - rows.mean) / sd
    log_density = -(z**2 + np.log(2 * np.pi)) / 2
    each = sd * (z * special.erf(z / 2**0.5) + 2 * np.exp(log_density) - np.pi**-0.5)
    return Scores(*map(rows.average, (np.log(sd) - log_density, np.abs(z) <= Z95, each)))


def share_inside(below: Array, up_to: Array, level: float) -> np.ndarray:
    """How much of each target lies in the central interval, from its two normal scores.

    A target on a point mass is spread evenly over that mass, or a right interval would look wide.
    """
    below, up_to = special.ndtr(np.asarray(below, float)), special.ndtr(np.asarray(up_to, float))
    low, high, mass = (1 - level) / 2, (1 + level) / 2, up_to - below
    overlap = np.clip(up_to, low, high) - np.clip(below, low, high)
    return np.where(
        mass > 1e-12, overlap / np.maximum(mass, 1e-12), (low <= up_to) & (up_to <= high)
    )


def drawn(dist: Warped, floor: Array, keys: Array) -> np.ndarray:
    """A draw from `dist` above each floor. The rows' keys decide it, whatever their order."""
    above = special.log_ndtr(-np.asarray(dist._scores(floor)[1], float))
    shares = (np.asarray(keys)[:, None] % _DRAWS + 0.5) / _DRAWS
    values = np.asarray(
        dist._at_score(tf.constant(-special.ndtri_exp(above + np.log(shares)), dist.dtype))
    )
    return np.where(np.isfinite(values) & (values > floor), values, floor)


def with_draws(rows: Rows, dist: Warped) -> Rows:
    """Censored targets become draws, which vary as true ones do if `dist` is right."""
    if not rows.censored.any():
        return rows
    target = np.where(rows.censored, drawn(dist, rows.floor, rows.key), rows.target)
    return rows._replace(target=tf.constant(target), worth=None)


def _gaps(dist: Warped, values: np.ndarray, rule: Quadrature) -> Iterator[tuple[np.ndarray, ...]]:
    """For a few nodes at a time: the scores, masses, and a `Warped`'s quantiles less `values`."""
    step = max(1, _QUANTILES_AT_ONCE // values.size)
    for part in (slice(start, start + step) for start in range(0, len(rule.scores), step)):
        z = rule.scores[part, None, None]
        yield (
            z,
            rule.masses[part],
            np.asarray(dist._at_score(tf.constant(z, dist.dtype)), float) - values,
        )


def crps(dist: Warped, target: np.ndarray, rule: Quadrature) -> np.ndarray:
    """`2 ∫ (1[y < q(p)] - p) (q(p) - y) dp`, with `q` the quantile function of a `Warped`."""
    total = np.zeros(target.shape)
    for z, masses, gap in _gaps(dist, target, rule):
        total += 2 * np.tensordot(masses, ((gap > 0) - special.ndtr(z)) * gap, 1)
    return total


def expected_errors(dist: Warped, prediction: np.ndarray) -> np.ndarray:
    """`[2, N, K]`: the squared and the absolute error of a prediction, under a `Warped`."""
    total = np.zeros((2, *prediction.shape))
    for _, masses, gap in _gaps(dist, prediction, _COARSE):
        total += np.tensordot(masses, gap**2, 1), np.tensordot(masses, np.abs(gap), 1)
    return total


def error_factors(dist: Warped, rows: Rows) -> list[float]:
    """The network's mean squared and absolute errors, over those that a `Warped` expects.

    A few rows far from the data expect huge errors, so no row counts for more than a usual one.
    """
    errors, factors = np.abs(rows.target - rows.mean), []
    pairs = zip((errors**2, errors), expected_errors(dist, rows.mean.numpy()) + 1e-300, strict=True)
    for found, expected in pairs:
        usual = np.minimum(expected, np.quantile(expected, RECIPE.shares.ordinary, axis=0))
        factors.append(rows.average(found * (usual / expected)) / rows.average(usual))
    return factors


def scores(dist: Warped, rows: Rows) -> Scores:
    y = dist._target(rows.target)
    below, up_to = dist._scores(y)
    each = -dist.log_prob(y), share_inside(below, up_to, 0.95), crps(dist, y.numpy(), EVEN_IN_P)
    return Scores(*map(rows.average, each))


def validation_figures(rows: Rows, variance: tf.Tensor, predictive: Warped) -> dict[str, object]:
    """The `Scores` of the Normal, a constant variance and `predictive`; and its `error_factors`."""
    rows = with_draws(rows, predictive)
    constant = weighted_mean(tf.square(rows.target - rows.mean), rows.target_weight) + 1e-100
    by_prefix = {
        "": normal_scores(rows, variance),
        "baseline_": normal_scores(rows, constant),
        "predictive_": scores(predictive, rows),
    }
    return {
        prefix + name: float(value)
        for prefix, values in by_prefix.items()
        for name, value in zip(Scores._fields, values, strict=True)
    } | {"error_factors": error_factors(predictive, rows)}


def with_wild_coverage(
    figures: Callable[[Rows], dict[str, object]], rows: Rows, wild: Rows | None
) -> dict[str, object]:
    """The `figures` of the rows. Wild ones count in the coverages, but would rule the rest."""
    if wild is None:
        return figures(rows)
    wild = wild._replace(target=wild.closest(wild.mean), worth=0 * wild.weight + 1).in_float64()
    pooled = figures(Rows.concat([rows, wild]))
    return figures(rows) | {name: value for name, value in pooled.items() if "coverage" in name}


def resolution_figures(rows: Rows) -> dict[str, object]:
    """Describes an output whose errors are lost in the rounding of its targets, if one is."""
    size = np.median(np.abs(rows.target), 0)
    errors = np.sqrt(np.mean(np.square(rows.target - rows.mean, dtype=float), 0))
    lost = size[errors < RECIPE.advice.resolved_errors * rounding_error(tf.constant(size)).numpy()]
    if not len(lost):
        return {}
    found = {"size": float(lost[0]), "step": float(np.spacing(lost[0])), "dtype": size.dtype.name}
    return {"unresolved": found}


def mismatch_figures(rows: Rows) -> dict[str, float]:
    """Signs that the targets are not what the network predicts, each from one output."""
    if rows.size < RECIPE.rows.fair:
        return {}
    recipe, varies = RECIPE.advice, np.ptp(rows.target, axis=0) > 0
    y, f = np.asarray(rows.target)[:, varies], np.asarray(rows.mean)[:, varies]
    average = partial(np.average, axis=0, weights=np.ravel(rows.weight))
    sd, rmse = np.sqrt(average((y - average(y)) ** 2)), np.sqrt(average((y - f) ** 2))
    bias, above, below = average(y - f), average(y > f), average(y < f)
    # Skew alone puts most targets on one side, and a precise network may be off by a hair.
    biased = np.abs(bias) > np.maximum(recipe.large_bias[0] * rmse, recipe.large_bias[1] * sd)
    one_sided = biased & (np.maximum(above, below) > RECIPE.shares.bulk)
    rate = average(np.exp(np.minimum(f, 100)))
    is_rate = (np.abs(rate - average(y)) < recipe.log_rate[0] * average(y)) & (y.min(0) >= 0)
    covariance, variance = average((y - average(y)) * f), average((f - average(f)) ** 2) + 1e-300
    slope, correlation = covariance / variance, covariance / (sd * np.sqrt(variance))
    odd_slope = (slope < recipe.usual_slopes[0]) | (slope > recipe.usual_slopes[1])
    signs = {
        "one_sided": np.where(above > below, above, -below)[one_sided],
        "log_rate": rate[is_rate & (bias > recipe.log_rate[1] * sd)],
        "slope": slope[odd_slope & (correlation > recipe.clear_correlation)],
    }
    return {name: float(values[0]) for name, values in signs.items() if len(values)}
