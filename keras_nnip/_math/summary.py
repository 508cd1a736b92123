"""The figures that tell a user how a calibration went."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._math.fit import Recipe
from keras_nnip._math.linalg import product_for_this_machine
from keras_nnip._math.model import Model, Moments
from keras_nnip._math.posterior import unexplained
from keras_nnip._math.rows import Rows, Sample, weighted_mean
from keras_nnip._math.temperature import negative_log_likelihood, temper

_Z95_SQUARED = 1.959964**2
_ROWS = 1024


class Summary(NamedTuple):
    """Validation figures are 0 where there are no such rows: a NaN would upset weight checks."""

    noise_sd: tf.Tensor  # [K]
    rows: tf.Tensor
    distinct_rows: tf.Tensor  # at calibration; estimated, if there are more than the sample holds
    validation_rows: tf.Tensor
    validation_refused: tf.Tensor  # 1 if those that were given were training rows
    unchecked_parameters: tf.Tensor  # fitted to the targets in ways the GP cannot see past
    misfit: tf.Tensor  # the network's squared error over the target's variance; the worst output's
    explained: tf.Tensor
    usual_novelty: tf.Tensor
    float32_error: tf.Tensor  # the largest relative one in the GP's sd
    nll: tf.Tensor
    coverage: tf.Tensor
    baseline_nll: tf.Tensor
    baseline_coverage: tf.Tensor


def _average(values: tf.Tensor, rows: Rows) -> tf.Tensor:
    return tf.reduce_mean(weighted_mean(tf.cast(values, tf.float64), rows.weight))


def _gaussian_scores(rows: Rows, variance: tf.Tensor) -> list[tf.Tensor]:
    ratio = tf.square(rows.target - rows.mean) / variance
    nll = (tf.math.log(2 * np.pi * variance) + ratio) / 2
    return [_average(nll, rows), _average(ratio <= _Z95_SQUARED, rows)]


def _scores(recipe: Recipe, model: Model, rows: Rows, moments: Moments) -> list[tf.Tensor]:
    """NLL and coverage: ours, then a constant variance's or the plain probabilities'."""
    if recipe.regression:
        constant = weighted_mean(tf.square(rows.target - rows.mean), rows.weight) + 1e-100
        ours = _gaussian_scores(rows, moments.epistemic + moments.noise)
        return ours + _gaussian_scores(rows, constant)
    tempered = temper(rows.mean, moments.epistemic, model.scaling.temperature)
    categorical = recipe.likelihood == "categorical"
    ours, plain = (
        _average(negative_log_likelihood(logits, rows.target, categorical), rows)
        for logits in (tempered, rows.mean)
    )
    return [ours, 0.0, plain, 0.0]


def _misfit(model: Model, rows: Rows) -> tf.Tensor:
    errors = (rows.target - rows.mean) / model.features.target_scale
    return tf.reduce_max(weighted_mean(tf.square(errors), rows.weight))


def _float32_error(recipe: Recipe, model: Model, rows: Rows, exact: Moments) -> float:
    """`k - Q` cancels: by little on noisy data, and by much where the GP is very sure."""
    model, rows = tf.nest.map_structure(
        lambda t: t if t is None else tf.cast(t, tf.float32), (model, rows)
    )
    product = product_for_this_machine()
    rough = model.moments(recipe.family, rows.inputs, rows.units, rows.mean[:, :1], product)
    ratio = tf.math.divide_no_nan(tf.cast(rough.function, tf.float64), exact.function)
    return float(np.nan_to_num(np.max(np.abs(np.sqrt(ratio) - 1)), nan=1, posinf=1))


def summarise(
    recipe: Recipe,
    model: Model,
    sample: Sample,
    validation: Sample | None,
    unchecked: int = 0,
    refused: bool = False,
) -> Summary:
    # The sample's last rows are the least likely to have been chosen as points.
    rows = sample.rows.part(-_ROWS, sample.rows.size).in_float64()
    at, _ = model.locate(recipe.family, rows.inputs, rows.units)
    held_out = rows if validation is None else validation.rows.in_float64()
    moments = model.moments_of(recipe.family, rows)
    unseen = moments if validation is None else model.moments_of(recipe.family, held_out)
    novelty = model.left_out(recipe.family, rows)[1] if validation is None else unseen.novelty
    figures = [
        tf.sqrt(tf.reduce_mean(moments.noise, 0)),
        sample.seen,
        sample.distinct,
        0 if validation is None else validation.seen,
        float(refused),
        unchecked,
        _misfit(model, rows) if recipe.regression else 0,
        1 - tf.reduce_mean(unexplained(at) / at.prior),
        np.quantile(novelty, 0.95),
        _float32_error(recipe, model, rows, moments),
        *([0.0] * 4 if validation is None else _scores(recipe, model, held_out, unseen)),
    ]
    return Summary(*(tf.convert_to_tensor(figure, tf.float64) for figure in figures))
