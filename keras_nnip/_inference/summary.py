"""The figures that tell a user how a calibration went, and what they mean in plain words."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._likelihoods.protocol import Blocks, Problem, Setup
from keras_nnip._math.linalg import product_for_this_machine
from keras_nnip._math.posterior import unexplained
from keras_nnip._math.process import GaussianProcess, Moments
from keras_nnip._math.rows import Rows, weighted_mean

Notes = dict[str, Any]  # saved as JSON

_ROWS = 1024
_USEFUL_SHARE = 0.5
_FEW_ROWS = 50
_FEW_VALIDATION_ROWS = 30
# Weights can hide about their number's share of the noise. At this share, coverage nears 90%.
_SAFE_WEIGHTS_A_ROW = 0.25


def _float32_error(setup: Setup, process: GaussianProcess, rows: Rows, exact: Moments) -> float:
    """`k - Q` cancels: by little on noisy data, and by much where the GP is very sure."""
    process, rows = tf.nest.map_structure(
        lambda t: t if t is None else tf.cast(t, tf.float32), (process, rows)
    )
    rough = process.moments(setup.family, rows, product_for_this_machine())
    ratio = tf.math.divide_no_nan(tf.cast(rough.function, tf.float64), exact.function)
    return float(np.nan_to_num(np.max(np.abs(np.sqrt(ratio) - 1)), nan=1, posinf=1))


def summarise(problem: Problem, blocks: Blocks) -> Notes:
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
            "unchecked_parameters": problem.network.unchecked_parameters,
        }
    notes = with_advice(setup, {**figures, **findings.figures, **problem.notes})
    notes["warnings"] += findings.warnings
    notes["hints"] += findings.hints
    return notes


def with_advice(setup: Setup, figures: Notes) -> Notes:
    """Adds `warnings`, which calibration raises since nobody may read the report, and `hints`."""
    return figures | {"warnings": _warnings(setup, figures), "hints": _hints(figures)}


def _warnings(setup: Setup, figures: Notes) -> list[str]:
    found, full = [], setup.layout.full
    if not full and figures["explained"] < _USEFUL_SHARE:
        found += [
            f"The units explain only {figures['explained']:.1%} of the prior variance, so method="
            f'"{setup.method}" is no better than a constant variance here. Use method="full".'
        ]
    if not figures["rows"]:
        found += [
            "With no data, the error bars show only where the units leave gaps: their size is a "
            "guess, and they have no fitted noise. Call keras_nnip.calibrate(model, x, y)."
        ]
    if figures.get("all_copies"):
        found += [
            "Most of the validation rows are training rows, which would make the error bars too "
            "narrow, so none was used. Pass rows that the network was not trained on."
        ]
    held_out, rows = figures["validation_rows"], figures["distinct_rows"]
    # The other methods count the last two layers too, whose fit the leverage partly corrects.
    safe, unchecked = (
        rows * (_SAFE_WEIGHTS_A_ROW if full else 1),
        figures.get("unchecked_parameters", 0),
    )
    if unchecked > safe > 0 and held_out < _FEW_VALIDATION_ROWS:
        found += [
            f"The error bars may be too narrow: {int(unchecked):,} weights "
            f"that the head cannot see past could have memorised much of the {rows:,} training "
            f"rows. Pass at least {_FEW_VALIDATION_ROWS} other rows as validation_data (or use "
            "validation_split in fit)."
        ]
    if "coverage" in figures and figures["coverage"] < 0.93 - 2 * math.sqrt(0.05 / held_out):
        found += [
            f"The 95% intervals hold only {figures['coverage']:.0%} of the validation rows: "
            "they are too narrow. Pass more validation rows, or look for outliers."
        ]
    return found


def _hints(figures: Notes) -> list[str]:
    found, held_out = [], figures["validation_rows"]
    if 0 < figures["distinct_rows"] < _FEW_ROWS:
        found += [f"{figures['distinct_rows']} different rows are too few to calibrate well on."]
    if figures.get("misfit", 0) > 10:
        found += [
            "The network predicts these targets far worse than their mean would. Check that they "
            "are in the units that it was trained on."
        ]
    if held_out and figures["nll"] > figures["baseline_nll"] + 0.03 + 1 / math.sqrt(held_out):
        found += [
            "On the validation rows the error bars score worse than the baseline. Look for "
            "outliers, or for a difference between those rows and the training rows."
        ]
    return found
