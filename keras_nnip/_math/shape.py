"""Fits the shift, scale, tail and skew of `warped.py` by penalised likelihood, all outputs at once.

Each target counts as an interval. That covers counts and bounds, and keeps a value that many rows
share from drawing the scale to 0. An output's coefficients are those of the shift's features, those
of the log scale's, and then a further shift in units of the scale, the tail and the skew.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

MOST_TAIL = 1.3
_MOST_SKEW = 0.97
_STEPS = 40
_SETTLED = 0.02  # nats, over all rows
# The prior is a Student's t, so that rows which plainly disagree with it overrule it.
_PRIOR_DEGREES = 10.0


class Intervals(NamedTuple):
    """Where the targets lie, less the centre, and what may explain their spread."""

    low: np.ndarray  # [K, N], -inf where the target is on the lower bound
    high: np.ndarray  # [K, N]
    weight: np.ndarray  # [N]
    shifts: np.ndarray  # [K, N, P], the features of the shift
    scales: np.ndarray  # [K, N, Q], and those of the log scale


def tail_and_skew(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From the last two coefficients. Zeros give a mild tail and no skew."""
    tail = 0.02 + (MOST_TAIL - 0.02) * special.expit(coefficients[:, -2] - 1)
    return tail, _MOST_SKEW * np.tanh(coefficients[:, -1])


def likelihood(rows: Intervals, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's negative log likelihood `[K, N]`, and its gradient `[K, N, P + Q + 3]`."""
    first = rows.shifts.shape[2]
    shift = (rows.shifts @ coefficients[:, :first, None])[..., 0]
    scale = np.exp(np.clip(rows.scales @ coefficients[:, first:-3, None], -30, 30))[..., 0]
    tail, skew = (value[:, None] for value in tail_and_skew(coefficients))
    ends, rest = np.stack([rows.low, rows.high]), 1 - skew**2
    finite = np.isfinite(ends)
    standard = (np.where(finite, ends, 0) - shift) / scale
    u = standard - coefficients[:, -3, None]
    w = tail * u + skew
    z, slope = (np.arcsinh(w / np.sqrt(rest)) - np.arctanh(skew)) / tail, np.sqrt(w**2 + rest)
    scores = np.where(finite, z, ends)
    # In the lower tail, the difference of two probabilities does not cancel.
    less, more = special.log_ndtr(np.where(scores[0] > -scores[1], -scores[::-1], scores))
    log_mass = more + np.log(-np.expm1(np.minimum(less - more, -1e-300)))
    by_z = np.exp(np.minimum(-(scores**2) / 2 - log_mass, 200)) / np.sqrt(2 * np.pi)
    by_z[1] *= -1
    by_shift, by_scale, *by_rest = (
        np.sum(by_z * change, 0)[..., None]
        for change in (
            -1 / (slope * scale),
            -standard / slope,
            -1 / slope,
            (u / slope - z) / tail * (tail - 0.02) * (MOST_TAIL - tail) / (MOST_TAIL - 0.02),
            ((rest + w * skew) / slope - 1) / (rest * tail) * (_MOST_SKEW - skew**2 / _MOST_SKEW),
        )
    )
    return -log_mass, np.concatenate([by_shift * rows.shifts, by_scale * rows.scales, *by_rest], 2)


def fit_shape(
    rows: Intervals, start: np.ndarray, prior: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """Coefficients `[K, P + Q + 3]`, by Newton's method on the gradients' outer product."""
    root = np.sqrt(rows.weight)[:, None]

    def examine(at: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The cost, the step, and the gain that the step promises."""
        costs, gradients = likelihood(rows, at)
        away = precision * (at - prior) ** 2 / _PRIOR_DEGREES
        cost = costs @ rows.weight + _PRIOR_DEGREES / 2 * np.log1p(away).sum(1)
        stiffness = precision / (1 + away)
        slope = rows.weight @ gradients + stiffness * (at - prior)
        gradients = np.clip(gradients, -1e4, 1e4) * root
        curvature = gradients.swapaxes(1, 2) @ gradients + stiffness[:, None] * np.eye(at.shape[1])
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        return (
            cost,
            step / np.maximum(np.abs(step).max(1, keepdims=True), 1),
            np.sum(step * slope, 1),
        )

    best, size = start, np.ones(len(start))
    cost, step, gain = examine(best)
    for _ in range(_STEPS):
        if np.all(gain * size < _SETTLED):
            break
        trial = best - size[:, None] * step
        trial_cost, trial_step, trial_gain = examine(trial)
        better = trial_cost < cost
        best, step = np.where(better[:, None], [trial, trial_step], [best, step])
        cost, gain = np.where(better, [trial_cost, trial_gain], [cost, gain])
        size = np.where(better, np.minimum(1.5 * size, 4), size / 3)
    return best
