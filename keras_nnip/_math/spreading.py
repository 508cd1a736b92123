"""Fits a `Spread`: the spline and the slopes of the scale, and the shape."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._math.recipe import Recipe
from keras_nnip._math.refinement import KNOTS, SIGNS, Spread
from keras_nnip._math.shape import Intervals, fit_shape, tail_and_skew

_MOST_TARGETS, _LEAST_ROWS = 2**15, 200
_LEVEL = KNOTS  # the place of the log scale's intercept among the coefficients
_MOST_OPTIMISM = 0.5


class Targets(NamedTuple):
    """Each `[N, K]`, in standardised units."""

    low: np.ndarray  # the ends of the interval that a target stands for
    middle: np.ndarray
    high: np.ndarray
    weight: np.ndarray  # [N, 1]
    width: np.ndarray  # [K], half that of a usual count's interval; 0 for real targets


class Fitted(NamedTuple):
    spread: Spread
    coefficients: np.ndarray  # [K, P]
    usual_error: np.ndarray  # [K], the mean absolute one of the rows


def rows_to_fit(outputs: int) -> int:
    """Fewer for many outputs, which bounds the time and the memory."""
    return max(_MOST_TARGETS // outputs, _LEAST_ROWS)


def knots_for(centres: np.ndarray) -> np.ndarray:
    """Mostly quantiles, but kept apart where many rows share a value."""
    quantiles = np.quantile(centres, np.linspace(0.02, 0.98, KNOTS), 0)
    return (0.8 * quantiles + 0.2 * np.linspace(quantiles[0], quantiles[-1], KNOTS)).T


def _blurred(targets: Targets, blur: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Wider intervals, but none crosses a bound that some target is on, or its mass would leak."""
    on_low, on_high = np.isinf(targets.low), np.isinf(targets.high)
    floor = np.max(targets.high, 0, where=on_low, initial=-np.inf)
    ceiling = np.min(targets.low, 0, where=on_high, initial=np.inf)
    low, high = np.maximum(targets.low - blur, floor), np.minimum(targets.high + blur, ceiling)
    on_bound = on_low | on_high
    return np.where(on_bound, targets.low, low), np.where(on_bound, targets.high, high)


def _precisions(recipe: Recipe, counts: bool) -> np.ndarray:
    each = [recipe.shift_prior, recipe.level_prior, recipe.scale_prior, recipe.level_prior]
    return np.repeat(
        [*each, recipe.count_shape_prior if counts else recipe.shape_prior],
        [KNOTS, 1, KNOTS + SIGNS, 1, 2],
    )


def fit_spread(
    recipe: Recipe,
    centre: np.ndarray,
    signs: np.ndarray,
    targets: Targets,
    knots: np.ndarray,
    unit: np.ndarray,
    optimism: float,
    before: Fitted | None = None,
) -> Fitted:
    """To training rows, or to validation rows with the training rows' fit, `before`, as the prior.

    The scale is then widened by `exp(optimism)`, for what the centre has gained from these rows.
    """
    weight = targets.weight[:, 0]
    usual = (np.average(np.abs(targets.middle - centre), 0, weight) + targets.width) / unit + 1e-3
    blur = (targets.width == 0) * recipe.resolution * usual * unit
    low, high = ((end - centre) / unit for end in _blurred(targets, blur))
    least, most, middling = signs.min(0), signs.max(0), signs.mean(0)
    spread = Spread(*len(Spread._fields) * [None])._replace(knots=tf.constant(knots))
    hats = spread.hats(tf.constant(centre)).numpy()
    scales = np.concatenate([np.ones_like(hats[..., :1]), hats, signs - middling], 2)
    # Where mass lies on a bound, the median may have to leave the targets' mean far behind.
    hats = hats * (np.any(np.isinf(low) | np.isinf(high), 0) | (targets.width > 0))[:, None]
    rows = Intervals(
        low.T,
        high.T,
        weight,
        *(np.ascontiguousarray(v.swapaxes(0, 1)) for v in (hats, scales)),
    )

    precision = _precisions(recipe, bool(targets.width.any())) * (
        1 if before else recipe.training_prior_share
    )
    prior = before.coefficients if before else np.zeros((len(knots), len(precision)))
    start = prior.copy()
    start[:, _LEVEL] += np.log(usual / (before.usual_error if before else 1))
    found = fit_shape(rows, start, prior, precision)
    found[:, _LEVEL] += min(optimism, _MOST_OPTIMISM)

    shifts, level, log_scales, slopes, _ = np.split(found, np.cumsum([KNOTS, 1, KNOTS, SIGNS]), 1)
    level = level + np.log(unit)[:, None] - np.sum(slopes * middling, 1, keepdims=True)
    spread = Spread(
        knots,
        shifts * unit[:, None],
        level + log_scales,
        slopes,
        least,
        most,
        found[:, -3],
        *tail_and_skew(found),
    )
    return Fitted(spread, found, usual)
