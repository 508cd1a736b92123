"""The logits of `predictive()`, and the variance of their error.

    z = offset + (a · logits + b · μ + c · log μ + g + bias) / √(1 + far)

The smoother gives `μ`, its mean of the one-hot labels, and `g`, the logits of a GP classifier. The
bias gives the classes their rates, whatever `class_weight` did to the network's. `far` is the part
of the first GP's variance that no ordinary row has. It draws `z` towards even odds, and not towards
the rates, since a rare class's rate is itself a confident answer.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.process import Features, Moments
from keras_nnip._likelihoods.classifier import Classifier
from keras_nnip._predictive.smoother import Smoother

# The probit approximation: a variance `V` of the logits divides them by `sqrt(1 + πV/8)`.
PROBIT = np.pi / 8
_LEAST_SHARE = 0.02
# A calibrated probability near 0 can seldom be many times too low (Markov's inequality).
_MOST_EXTREME_DOUBT = 3.0
# Logits this far below the top, as under a mask, have little say in the level of a row's logits.
_LOGIT_RANGE = 10.0


def temper(logits: tf.Tensor, variance: tf.Tensor, temperature: tf.Tensor | float) -> tf.Tensor:
    """The logits, drawn towards 0 where the first GP's variance is large."""
    return logits * tf.math.rsqrt(temperature + PROBIT * variance)


def without_offset(rows: Query | Rows) -> tf.Tensor:
    return rows.mean if rows.shift is None else rows.mean - rows.shift


def log_ratio(change: tf.Tensor, rates: tf.Tensor, exclusive: bool) -> tf.Tensor:
    """How far a change in the classes' shares moves their logits."""

    def log(share: tf.Tensor) -> tf.Tensor:
        share = tf.clip_by_value(share, 0, 1)
        against = 0 if exclusive else tf.math.log(1 - share + _LEAST_SHARE)
        return tf.math.log(share + _LEAST_SHARE) - against

    return log(rates + change) - log(rates)


class ClassMeans(NamedTuple):
    smoother: Smoother
    weights: tf.Tensor  # [M, K], of μ less the rates
    rates: tf.Tensor  # [K], μ far from the data
    latent: tf.Tensor | None  # [M, K], of g, which a head with many classes lacks

    def __call__(
        self, features: Features, rows: Query | Rows, exclusive: bool
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """`μ`, `log μ` and `g`, each 0 far from the data; and the factor that has faded them."""
        weights = self.weights if self.latent is None else tf.concat([self.weights, self.latent], 1)
        means, nearest = self.smoother(features.embed(rows.inputs), weights)
        fading = 1 + tf.square(self.smoother.beyond(nearest))
        means /= fading
        share, latent = (means, 0 * means) if self.latent is None else tf.split(means, 2, 1)
        return [share, log_ratio(share, self.rates, exclusive), latent], fading


class Doubt(NamedTuple):
    """The variance of a class's log odds about the truth: `level + growth (odds - middle)²`."""

    level: tf.Tensor  # [K], at a row whose first GP has the variance `usual`
    growth: tf.Tensor  # [K]
    middle: tf.Tensor  # [K]
    usual: tf.Tensor  # []

    def __call__(self, log_odds: tf.Tensor, variance: tf.Tensor) -> tf.Tensor:
        extreme = tf.minimum(self.growth * tf.square(log_odds - self.middle), _MOST_EXTREME_DOUBT)
        return (self.level + extreme) * tf.sqrt(variance / tf.maximum(self.usual, 1e-30) + 1e-12)


class Logits(NamedTuple):
    """All zeros give the tempered logits, and leave the first GP's moments as they are."""

    means: ClassMeans | None
    factors: tf.Tensor  # [3]: log a, b and c
    bias: tf.Tensor  # [K]
    doubt: Doubt

    def __call__(
        self, features: Features, rows: Query | Rows, gp: Moments, likelihood: Classifier
    ) -> tuple[tf.Tensor, Moments]:
        """`z`; and the moments of the network's logits, whose `function` is the doubt."""
        # Without a doubt, the whole variance tempers the network's whole logits.
        fitted, fading = tf.sign(self.doubt.usual), 1.0
        offset = 0.0 if rows.shift is None else fitted * rows.shift
        own = temper(rows.mean - offset, (1 - fitted) * gp.epistemic, gp.temperature)
        logits = tf.exp(self.factors[0]) * own + self.bias
        if self.means is not None:
            (share, log, latent), fading = self.means(features, rows, likelihood.exclusive)
            logits += self.factors[1] * share + self.factors[2] * log + latent
        logits = temper(logits, fitted * gp.excess, 1.0)
        doubt = fading * self.doubt(likelihood.log_odds(logits), gp.epistemic)
        logits += offset
        error = _squared_error(logits - rows.mean, logits, doubt, likelihood.exclusive)
        return logits, gp._replace(
            function=tf.where(fitted > 0, doubt, gp.function),
            epistemic=tf.where(fitted > 0, error, gp.epistemic),
            temperature=(1 - fitted) * gp.temperature,
        )


def centred(gap: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """The gap, less the part that all of a row's classes share, which a softmax ignores."""
    return gap - tf.reduce_sum(tf.nn.softmax(logits / _LOGIT_RANGE) * gap, 1, keepdims=True)


def _squared_error(
    gap: tf.Tensor, logits: tf.Tensor, doubt: tf.Tensor, exclusive: bool
) -> tf.Tensor:
    """The squared error of the network's logits: their `gap` to ours, and the doubt of ours."""
    if not exclusive:
        return tf.square(gap) + doubt
    return tf.square(centred(gap, logits)) + doubt * (1 - 1 / gap.shape[1]) ** 2
