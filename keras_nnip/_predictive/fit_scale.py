"""Fits a `ScaleModel` by penalised likelihood, for all outputs at once.

Each target counts as an interval. That covers counts and bounds, and keeps a value that many rows
share from drawing the scale to 0. An output's coefficients are those of the shift's features, those
of the log scale's, and then a further shift in units of the scale, the tail and the skew.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.devices import on_cpu
from keras_nnip._core.recipe import RECIPE
from keras_nnip._predictive.scale_model import COVARIATES, KNOTS, MOST_SCALE, ScaleModel
from keras_nnip._predictive.scoring import share_inside
from keras_nnip._predictive.table import Errors, Targets

_LEAST_TAIL, MOST_TAIL = 0.02, 2.0
_MILD_TAIL = -1.56  # the logit of a tail of 0.36
_MOST_SKEW = 0.995
_LEVEL = KNOTS  # the place of the log scale's intercept among the coefficients


class Intervals(NamedTuple):
    """Where the targets lie, less the centre, and what may explain their spread."""

    low: np.ndarray  # [K, N], -inf where the target is on the lower bound
    high: np.ndarray  # [K, N]
    weight: np.ndarray  # [N]
    shifts: np.ndarray  # [K, N, P], the features of the shift
    scales: np.ndarray  # [K, N, Q], and those of the log scale

    def of(self, outputs: np.ndarray) -> "Intervals":
        if len(outputs) == len(self.low):
            return self
        low, high, shifts, scales = (part[outputs] for part in (*self[:2], *self[3:]))
        return Intervals(low, high, self.weight, shifts, scales)


def tail_and_skew(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tail and the skew, from the last two coefficients. Zeros give a mild tail, no skew."""
    tail = _LEAST_TAIL + (MOST_TAIL - _LEAST_TAIL) * special.expit(coefficients[:, -2] + _MILD_TAIL)
    return tail, _MOST_SKEW * np.tanh(coefficients[:, -1])


def _normal_scores(rows: Intervals, coefficients: np.ndarray) -> list[np.ndarray]:
    """The normal scores `[2, K, N]` of the intervals' ends, and what their gradient needs."""
    first = rows.shifts.shape[2]
    shift = (rows.shifts @ coefficients[:, :first, None])[..., 0]
    scale = np.exp(np.clip(rows.scales @ coefficients[:, first:-3, None], -30, 30))[..., 0]
    tail, skew = (value[:, None] for value in tail_and_skew(coefficients))
    ends = np.stack([rows.low, rows.high])
    finite = np.isfinite(ends)
    standard = (np.where(finite, ends, 0) - shift) / scale
    u = standard - coefficients[:, -3, None]
    z = (np.arcsinh((tail * u + skew) / np.sqrt(1 - skew**2)) - np.arctanh(skew)) / tail
    return [np.where(finite, z, ends), z, u, standard, scale, tail, skew]


def interval_nll(rows: Intervals, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's negative log likelihood `[K, N]`, and its gradient `[K, N, P + Q + 3]`."""
    scores, z, u, standard, scale, tail, skew = _normal_scores(rows, coefficients)
    w, rest = tail * u + skew, 1 - skew**2
    slope = np.sqrt(w**2 + rest)
    # In the lower tail, the difference of two probabilities does not cancel.
    less, more = special.log_ndtr(np.where(scores[0] > -scores[1], -scores[::-1], scores))
    log_mass = more + np.log(-np.expm1(np.minimum(less - more, -1e-300)))
    by_z = np.exp(np.minimum(-(scores**2) / 2 - log_mass, 200)) / np.sqrt(2 * np.pi)
    by_z[1] *= -1
    by_tail = (tail - _LEAST_TAIL) * (MOST_TAIL - tail) / (MOST_TAIL - _LEAST_TAIL)
    by_skew = _MOST_SKEW - skew**2 / _MOST_SKEW
    # How `z` changes with the shift, the log scale, the offset, the tail and the skew.
    changes = (
        -1 / (slope * scale),
        -standard / slope,
        -1 / slope,
        (u / slope - z) / tail * by_tail,
        ((rest + w * skew) / slope - 1) / (rest * tail) * by_skew,
    )
    by_shift, by_scale, *by_rest = (np.sum(by_z * change, 0)[..., None] for change in changes)
    return -log_mass, np.concatenate([by_shift * rows.shifts, by_scale * rows.scales, *by_rest], 2)


def fit_shape(
    rows: Intervals, start: np.ndarray, prior: np.ndarray, precision: np.ndarray, settled: float = 1
) -> np.ndarray:
    """The most probable coefficients `[K, P + Q + 3]`, under a `prior` of this `precision`.

    The prior is a Student's t, so that rows which plainly disagree overrule it. The fit takes
    Newton steps, with the gradients' outer product for the curvature. `settled` scales the gain
    below which it stops.
    """
    root, degrees = np.sqrt(rows.weight)[:, None], RECIPE.scale.prior_degrees

    def examine(at: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cost, the step, and the gain that the step promises."""
        costs, gradients = interval_nll(rows.of(outputs), at)
        away = precision * (at - prior[outputs]) ** 2 / degrees
        cost = costs @ rows.weight + degrees / 2 * np.log1p(away).sum(1)
        stiffness = precision / (1 + away)
        slope = rows.weight @ gradients + stiffness * (at - prior[outputs])
        gradients = np.clip(gradients, -1e4, 1e4) * root
        curvature = gradients.swapaxes(1, 2) @ gradients + stiffness[:, None] * np.eye(at.shape[1])
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        bounded = step / np.maximum(np.abs(step).max(1, keepdims=True), 1)
        return cost, bounded, np.sum(step * slope, 1)

    best, size = start.copy(), np.ones(len(start))
    cost, step, gain = examine(best, np.arange(len(best)))
    for _ in range(RECIPE.scale.steps):
        if not len(active := np.flatnonzero(gain * size >= settled * RECIPE.scale.settled)):
            break
        trial = best[active] - size[active, None] * step[active]
        found = examine(trial, active)
        better = found[0] < cost[active]
        for kept, tried in zip((best, cost, step, gain), (trial, *found), strict=True):
            kept[active[better]] = tried[better]
        size[active] = np.where(better, np.minimum(1.5 * size[active], 4), size[active] / 3)
    return best


def _covering(rows: Intervals, coefficients: np.ndarray, errors: float) -> np.ndarray:
    """The least change `[K]` in the log scale that brings the coverage within standard `errors`.

    The likelihood alone misses the level where targets have a shape that ours cannot, as a spike.
    """
    weight = rows.weight * (np.isfinite(rows.low) | np.isfinite(rows.high)) + 1e-12
    level, total = RECIPE.scale.kept_level, weight.sum(1)
    slack = errors * np.sqrt(level * (1 - level) * np.sum(weight**2, 1)) / total
    change = np.zeros(len(coefficients))

    def coverage(change: np.ndarray) -> np.ndarray:
        changed = coefficients + change[:, None] * np.eye(coefficients.shape[1])[_LEVEL]
        below, up_to = _normal_scores(rows, changed)[0]
        return np.sum(share_inside(below, up_to, level) * weight, 1) / total

    found = coverage(change)
    # Too little is the worse fault, and rows that count for little do not narrow it.
    above = np.maximum(slack, errors * np.sqrt(level * (1 - level) / total))
    wanted = np.clip(found, level - slack / 2, level + above)
    if np.all(wanted == found):
        return change
    for step in 0.5 ** np.arange(1, 11):  # on the steep side of a skew, a hair matters
        change += step * np.sign(wanted - coverage(change))
    # Where targets tie, coverage moves in jumps, and the scale must not jump it below its level.
    return change * (wanted != found) * (coverage(change) >= np.minimum(found, level - 2 * slack))


def knots_for(centres: np.ndarray) -> np.ndarray:
    """Quantiles of the centres, moved apart a little in case many rows share a value."""
    last, spread = RECIPE.shares.ordinary, RECIPE.scale.even_knots
    quantiles = np.quantile(centres, np.linspace(1 - last, last, KNOTS), 0)
    even = np.linspace(quantiles[0], quantiles[-1], KNOTS)
    return ((1 - spread) * quantiles + spread * even).T


def _blurred(targets: Targets, blur: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The intervals widened by `blur`. None crosses a bound, whose mass it would then share."""
    on_low, on_high = np.isinf(targets.low), np.isinf(targets.high)
    floor = np.max(targets.high, 0, where=on_low, initial=-np.inf)
    ceiling = np.min(targets.low, 0, where=on_high, initial=np.inf)
    low, high = np.maximum(targets.low - blur, floor), np.minimum(targets.high + blur, ceiling)
    on_bound = on_low | on_high
    return np.where(on_bound, targets.low, low), np.where(on_bound, targets.high, high)


def _precisions(counts: bool) -> np.ndarray:
    """The prior precision of each coefficient. A count's few values tell less of its shape."""
    level, slope = RECIPE.scale.level_prior, RECIPE.scale.slope_prior
    shape = slope if counts else RECIPE.scale.shape_prior
    return np.repeat([level, slope, level, shape], [KNOTS + 1, KNOTS + COVARIATES, 1, 2])


def flat_model(knots: np.ndarray, scale: np.ndarray) -> ScaleModel:
    """The prior of a first fit: one `scale` `[K]`, a mild tail and no skew."""
    zeros, slopes = np.zeros(len(knots)), np.zeros((len(knots), COVARIATES))
    shape = *tail_and_skew(slopes), zeros + MOST_SCALE
    log_scales = np.log(scale)[:, None] + 0 * knots
    return ScaleModel(knots, 0 * knots, log_scales, slopes, slopes, slopes, zeros, *shape)


def _coefficients(model: ScaleModel, unit: np.ndarray, average: np.ndarray) -> np.ndarray:
    """A model as coefficients, for errors in this `unit` and covariates less their `average`."""
    level = np.sum(model.slopes * average, 1) - np.log(unit)
    tail = special.logit((model.tail - _LEAST_TAIL) / (MOST_TAIL - _LEAST_TAIL)) - _MILD_TAIL
    shape = np.clip(np.c_[tail, np.arctanh(model.skew / _MOST_SKEW)], -10, 10)
    return np.c_[
        model.shifts / unit[:, None], level, model.log_scales, model.slopes, model.offset, shape
    ]


def _model(
    coefficients: np.ndarray, before: ScaleModel, unit: np.ndarray, average: np.ndarray
) -> ScaleModel:
    """The inverse of `_coefficients`. The knots and the limits are those of the model `before`."""
    ends = np.cumsum([KNOTS, 1, KNOTS, COVARIATES])
    shifts, level, log_scales, slopes, rest = np.split(coefficients, ends, 1)
    level = level + np.log(unit)[:, None] - np.sum(slopes * average, 1, keepdims=True)
    tail, skew = tail_and_skew(coefficients)
    return before._replace(
        shifts=shifts * unit[:, None],
        log_scales=level + log_scales,
        slopes=slopes,
        offset=rest[:, 0],
        tail=tail,
        skew=skew,
    )


@on_cpu
def fit_scale(
    errors: Errors,
    before: ScaleModel,
    optimism: np.ndarray | float = 0.0,
    prior_share: float = 1.0,
    settled: float = 1.0,
    slack: float = 1.0,
) -> ScaleModel:
    """Fits the scale and the shape to a table of errors, with the model `before` as the prior.

    The scale is then widened by `exp(optimism)`, for what the centre has gained from these rows.
    The last three arguments are factors on the recipe's priors, its `settled`, and `kept_errors`.
    """
    (centre, covariates, targets), before = errors, ScaleModel._make(map(np.asarray, before))
    weight = targets.weight[:, 0]
    given = before(tf.constant(centre), tf.constant(covariates))[1].numpy()
    unit = np.exp(np.average(np.log(given), 0, weight))
    usual = np.average(np.abs(targets.middle - centre), 0, weight) + targets.width + 1e-3 * unit
    blur = (targets.width == 0) * RECIPE.scale.resolution * usual
    low, high = ((end - centre) / unit for end in targets.in_ranges(*_blurred(targets, blur)))
    spline = before.spline_basis(tf.constant(centre)).numpy()
    average = np.average(covariates, 0, weight)
    scales = np.concatenate([np.ones_like(spline[..., :1]), spline, covariates - average], 2)
    # Only counts, bounded and censored targets get a shift: their median may be far from the mean.
    limited = np.any(np.isinf(low) ^ np.isinf(high), 0) | (targets.width > 0) | before.shifts.any(1)
    features = (np.ascontiguousarray(v.swapaxes(0, 1)) for v in (spline * limited[:, None], scales))
    rows = Intervals(low.T, high.T, weight, *features)

    prior = _coefficients(before, unit, average)
    start, precision = prior.copy(), prior_share * _precisions(bool(targets.width.any()))
    share = weight.sum() / (weight.sum() + precision[_LEVEL])
    start[:, _LEVEL] += share * np.log(usual / np.average(given, 0, weight))
    found = fit_shape(rows, start, prior, precision, settled)
    low, high = (((end - centre) / unit).T for end in targets.in_ranges(targets.low, targets.high))
    kept_errors = slack * RECIPE.scale.kept_errors
    found[:, _LEVEL] += optimism + _covering(rows._replace(low=low, high=high), found, kept_errors)

    # A row that hardly counts does not say how far the slopes hold.
    counted = covariates[weight > np.median(weight) / 100]
    model = _model(found, before, unit, average)._replace(least=counted.min(0), most=counted.max(0))
    return ScaleModel._make(map(tf.constant, model))
