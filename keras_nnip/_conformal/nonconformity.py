"""How badly an outcome fits its predictive distribution, on scales that do not saturate."""

from typing import Any

import tensorflow as tf

from keras_nnip._core.distributions import align

SIDES = ("both", "upper", "lower")


def class_logits(logits: tf.Tensor) -> tf.Tensor:
    """One sigmoid's logit as those of two classes."""
    return tf.concat([tf.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


def odds_against(logits: tf.Tensor) -> tf.Tensor:
    """`log((1 - p) / p)` of each class. It still orders the rows whose `p` rounds to 1."""
    shifted = logits - tf.reduce_max(logits, -1, keepdims=True)
    top = tf.cast(shifted >= 0, logits.dtype)
    lesser = tf.exp(shifted) * (1 - top)
    tops, rest = (tf.reduce_sum(each, -1, keepdims=True) for each in (top, lesser))
    return tf.math.log(tf.maximum((tops - top) + (rest - lesser), 1e-37)) - shifted


def of_class(values: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """`values[..., class]`, or 0 where there is no such class, as at padding."""
    chosen = tf.cast(classes, tf.int32)[..., None] == tf.range(values.shape[-1])
    return tf.reduce_sum(tf.where(chosen, values, tf.zeros_like(values)), -1)


def spread_scores(predictive: Any, y: tf.Tensor) -> list[tf.Tensor]:
    """The normal scores of `P(Y < y)` and `P(Y ≤ y)`, but at random within the mass of an edge.

    Rows on it are nearly always covered. Counted so, they would let all the others fall short.
    """
    below, up_to = predictive._scores(y)
    low, high = (tf.math.erfc(-z / 2**0.5) / 2 for z in (below, up_to))
    place = tf.random.stateless_uniform(tf.shape(below), (0, 0), dtype=below.dtype)
    # Small batches must not all get the same few numbers.
    place = (place + 1e3 * predictive.loc / predictive.scale % 1) % 1
    spread = tf.clip_by_value(tf.math.ndtri(low + place * (high - low)), below, up_to)
    on_edge = predictive._on_edge(align(y, predictive.loc)) & tf.math.is_finite(spread)
    return [tf.where(on_edge, spread, z) for z in (below, up_to)]


def score_of_sum(total: Any, y: tf.Tensor) -> tf.Tensor:
    """`[N, 1]`: the error of the plain sum of the float64 targets `y`, in sds."""
    error = tf.reduce_sum(y, 1, keepdims=True) - tf.cast(total.loc, tf.float64)
    return tf.cast(error, total.dtype) / total.scale


def side_scores(below: tf.Tensor, up_to: tf.Tensor) -> tf.Tensor:
    """`[..., SIDES]`: the least `t` for which the quantiles at `Φ(±t)` hold the outcome.

    It takes the normal scores of `P(Y < y)` and `P(Y ≤ y)`.
    """
    return tf.stack([tf.nn.relu(tf.maximum(below, -up_to)), below, -up_to], -1)


def factor_needed(predictive: Any, y: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
    """The least factor on the scale for which the quantiles at `Φ(±z)` hold the outcome."""
    unit = predictive.copy(loc=tf.zeros_like(y), scale=tf.ones_like(y))._latent
    below, up_to = predictive._scores(y)
    return tf.maximum(unit(below) / unit(z), unit(up_to) / unit(-z))
