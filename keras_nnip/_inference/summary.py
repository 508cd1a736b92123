"""The figures that tell a user how a calibration went."""

from functools import partial

import numpy as np
import tensorflow as tf

from keras_nnip._inference import novelty
from keras_nnip._inference.advice import Notes, with_advice
from keras_nnip._likelihoods.protocol import Blocks, Problem, Setup
from keras_nnip._math.linalg import product_for_this_machine
from keras_nnip._math.posterior import unexplained
from keras_nnip._math.process import GaussianProcess, Moments
from keras_nnip._math.rows import Rows, weighted_mean

_ROWS = 1024
_LEAST_ROWS = 30


def _mismatch(rows: Rows) -> Notes:
    """Signs that the targets are not what the network predicts, each from one output."""
    if rows.size < _LEAST_ROWS:
        return {}
    varies = np.ptp(rows.target, axis=0) > 0
    y, f, weight = (
        np.asarray(rows.target)[:, varies],
        np.asarray(rows.mean)[:, varies],
        np.ravel(rows.weight),
    )
    average = partial(np.average, axis=0, weights=weight)
    spread, bias = np.sqrt(average((y - average(y)) ** 2)), average(y - f)
    above, below = average(y > f), average(y < f)
    # Skew alone puts most targets on one side, and a precise network may be off by a hair.
    biased = np.abs(bias) > np.maximum(0.5 * np.sqrt(average((y - f) ** 2)), 0.2 * spread)
    covariance, variance = average((y - average(y)) * f), average((f - average(f)) ** 2) + 1e-300
    slope, correlation = covariance / variance, covariance / (spread * np.sqrt(variance))
    rate = average(np.exp(np.minimum(f, 100)))
    signs = {
        "one_sided": np.where(above > below, above, -below)[
            biased & (np.maximum(above, below) > 0.8)
        ],
        "log_rate": rate[
            (np.abs(rate - average(y)) < 0.2 * average(y)) & (y.min(0) >= 0) & (bias > 0.3 * spread)
        ],
        "slope": slope[(correlation > 0.85) & ((slope > 1.9) | (slope < 0.55))],
    }
    return {name: float(values[0]) for name, values in signs.items() if len(values)}


def _float32_error(setup: Setup, process: GaussianProcess, rows: Rows, exact: Moments) -> float:
    """`k - Q` cancels: by little on noisy data, and by much where the GP is very sure."""
    process, rows = tf.nest.map_structure(
        lambda t: t if t is None else tf.cast(t, tf.float32), (process, rows)
    )
    rough = process.moments(setup.family, rows, product_for_this_machine())
    ratio = tf.math.divide_no_nan(tf.cast(rough.function, tf.float64), exact.function)
    return float(np.nan_to_num(np.max(np.abs(np.sqrt(ratio) - 1)), nan=1, posinf=1))


def summarise(problem: Problem, blocks: Blocks, extra: Notes | None = None) -> Notes:
    setup, process = problem.setup, blocks["process"]
    # The sample's last rows are the least likely to have been chosen as points.
    rows = problem.rows.part(-_ROWS, problem.rows.size)
    at, _ = process.locate(setup.family, rows.inputs, rows.units)
    moments, findings = (
        process.moments(setup.family, rows),
        setup.likelihood.diagnose(problem, blocks),
    )
    figures = {
        "rows": problem.training.seen,
        "distinct_rows": problem.training.distinct,
        "validation_rows": 0 if problem.validation is None else problem.validation.seen,
        "explained": float(1 - tf.reduce_mean(unexplained(at) / at.prior)),
        "usual_novelty": blocks["reference"].usual_novelty,
        "float32_error": _float32_error(setup, process, rows, moments),
    }
    if not setup.likelihood.classifies:
        errors = tf.square((rows.target - rows.mean) / process.features.target_scale)
        figures |= {
            "noise_sd": tf.sqrt(tf.reduce_mean(moments.noise, 0)).numpy().tolist(),
            "misfit": float(tf.reduce_max(weighted_mean(errors, rows.weight))),
            **(_mismatch(rows) if problem.training.seen else {}),
            "unchecked_parameters": problem.network.unchecked_parameters,
        }
    notes = with_advice(setup, {**figures, **findings.figures, **problem.notes, **(extra or {})})
    notes["warnings"] += [*findings.warnings, *novelty.warnings(problem)]
    notes["hints"] += findings.hints
    return notes
