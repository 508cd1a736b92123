"""The `predictive()` of a count with an offset. Its mean `μ` is in proportion to the exposure.

Its variance is about `φ μ + α μ² + v`: a Poisson's, a spread of the rate, and the GP's own. The
median of its root is then solved for, so that the mean is `μ` however rare the count is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import optimize

from keras_nnip._core.devices import on_cpu
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rounding import TINY
from keras_nnip._core.rows import Rows
from keras_nnip._gp.process import Moments
from keras_nnip._likelihoods.johnson_su import COUNT_OFFSET, WarpedCount, warp

_NEWTON_STEPS = 6
# The chances of at least so many are worked out one by one. Larger counts are summed on a grid.
_SMALL_COUNTS = np.arange(1.0, 4)
_SCORES = np.linspace(-4.5, 7.5, 25)
_MASSES = np.exp(-(_SCORES**2) / 2) / np.sum(np.exp(-(_SCORES**2) / 2))
# A rate that is unsure around 0 cannot be below it, so its mean is about 0.4 sd.
_FOLDED = 0.8


def _upper_tail(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """`1 - Φ(z)` to within 0.3%, in ops that every export has (Börjesson and Sundberg, 1979); φ."""
    density = tf.exp(-tf.square(z) / 2) / (2 * np.pi) ** 0.5
    tail = density / (0.661 * tf.abs(z) + 0.339 * tf.sqrt(tf.square(z) + 5.51))
    return tf.where(z > 0, tail, 1 - tail), density


def median_root(mean: tf.Tensor, scale: tf.Tensor, tail: tf.Tensor, skew: tf.Tensor) -> tf.Tensor:
    """The `loc` at which a `WarpedCount` has this `mean`, by Newton's method on its logarithm."""
    mean, scale, tail, skew = (value[..., None] for value in (mean, scale, tail, skew))
    starts, scores, masses = (
        tf.constant(value, mean.dtype)
        for value in (np.sqrt(_SMALL_COUNTS - COUNT_OFFSET), _SCORES, _MASSES)
    )
    spread, rest, loc = warp(scores, scale, tail, skew), 1 - tf.square(skew), tf.sqrt(mean)
    for _ in range(_NEWTON_STEPS):
        loc = tf.stop_gradient(loc)  # At the solution, the last step's gradient is the whole.
        shifted = tail * (starts - loc) / scale + skew
        slope = tf.sqrt(tf.square(shifted) + rest)
        # The logarithm of `(shifted + slope) / (1 + skew)`, in the form that does not cancel.
        side = tf.where(shifted > 0, tf.ones_like(slope), -tf.ones_like(slope))
        z = side * tf.math.log((tf.abs(shifted) + slope) / (1 + side * skew)) / tail
        chances, density = _upper_tail(z)
        roots = tf.nn.relu(loc + spread)
        beyond = tf.nn.relu(tf.square(roots) - float(_SMALL_COUNTS[-1] + COUNT_OFFSET))
        found, rise = (
            tf.reduce_sum(small, -1, True) + tf.reduce_sum(masses * large, -1, True) + 1e-15
            for small, large in (
                (chances, beyond),
                (density / (scale * slope), 2 * roots * tf.sign(beyond)),
            )
        )
        step, most = tf.math.log(mean / found) * found / rise, scale * slope[..., :1] * 2
        loc += tf.maximum(tf.minimum(step, most), -most)
    return loc[..., 0]


class CountTerms(NamedTuple):
    """What the rows' parameters are made of, each `[N, K]`."""

    network: tf.Tensor
    normal: Moments
    process_offset: tf.Tensor  # how far the first GP would move the prediction
    correction: tf.Tensor  # and the smoother
    revisited: tf.Tensor  # near 1 where `update`'s rows have come to a far place


class Counts(NamedTuple):
    """Each `[K]`. All zeros give about a Poisson around the network's prediction."""

    bias: tf.Tensor  # on the log mean
    process_weight: tf.Tensor  # of the GP's correction to it
    smoother_weight: tf.Tensor  # and of the smoother's
    log_usual: tf.Tensor  # the factor on the GP's variance at ordinary rows
    log_dispersion: tf.Tensor  # φ
    log_spread: tf.Tensor  # α, over its usual size
    tail: tf.Tensor
    skew: tf.Tensor
    follows: tf.Tensor  # 1 if the smoother gives the mean at revisited places, and `v` knows it

    def mean_and_variance(self, terms: CountTerms) -> tuple[tf.Tensor, tf.Tensor]:
        """The count's mean `μ`, and the variance `v` of that mean's own error."""
        network, normal = tf.nn.relu(terms.network), terms.normal
        change = self.process_weight * (1 - normal.excess_share) * terms.process_offset
        change += self.smoother_weight * terms.correction
        rate = network * tf.exp(tf.tanh(change / (network + 1e-15)))
        rate += self.follows * terms.revisited * (tf.nn.relu(network + terms.correction) - rate)
        # What the mean has taken of the gap to the smoother is no longer in doubt.
        taken = tf.square(normal.offset) - tf.square(normal.offset - (rate - network))
        far = normal.excess + normal.unknown
        usual = normal.epistemic - far - self.follows * taken
        variance = tf.exp(self.log_usual) * tf.nn.relu(usual) + far
        folded = tf.sqrt(tf.square(rate) + _FOLDED**2 * variance + TINY)
        return tf.exp(self.bias) * (rate + folded) / 2, variance

    def parameters(self, terms: CountTerms) -> dict[str, tf.Tensor]:
        """The arguments of `WarpedCount`, but for the bounds."""
        mean, variance = self.mean_and_variance(terms)
        # A Poisson's root has an sd of 1/2, and less where counts are rare.
        own = tf.exp(self.log_dispersion) * (mean + 0.2) / (mean + 0.5)
        extra = 0.05 * tf.exp(self.log_spread) * mean + variance / mean
        # The root of a rate that spreads widely is skewed, and a Poisson's is not.
        share = extra / (own + extra)
        tail = 0.05 + 0.5 * tf.sigmoid(self.tail - 1.5) * share
        scale, skew = tf.sqrt(own + extra) / 2, 0.97 * tf.tanh(self.skew + share)
        possible = tf.cast(mean > 1e-12, mean.dtype)
        return {
            "loc": possible * median_root(tf.maximum(mean, 1e-12), scale, tail, skew),
            "scale": possible * scale + 1e-6,
            "tail": tail,
            "skew": skew,
        }


_MATRIX = tf.TensorSpec([None, None], tf.float64)
_TERMS = CountTerms(_MATRIX, Moments._make(len(Moments._fields) * [_MATRIX]), *3 * [_MATRIX])


@tf.function(input_signature=[*4 * [_MATRIX], _TERMS], autograph=False)
def _nll(
    values: tf.Tensor, bounds: tf.Tensor, target: tf.Tensor, weight: tf.Tensor, terms: CountTerms
) -> list[tf.Tensor]:
    """The negative log likelihood, and its gradient in the `values`, which are `Counts`' fields."""
    with tf.GradientTape() as tape:
        tape.watch(values)
        found = Counts._make(tf.unstack(values, len(Counts._fields))).parameters(terms)
        dist = WarpedCount(**found, low=bounds[0], high=bounds[1])
        total = -tf.reduce_sum(weight * dist.log_prob(target))
    return [total, tape.gradient(total, values)]


@on_cpu
def fit_counts(
    rows: Rows, terms: CountTerms, bounds: np.ndarray, prior: Counts, prior_sds: Sequence[float]
) -> Counts:
    """The most probable `Counts`, under a Normal prior. A field whose sd is 0 stays as it is."""
    centre, sds = np.array(prior), np.array(prior_sds)[:, None]
    given = bounds, rows.target, rows.relative_weight() * rows.presence, terms

    def cost(at: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = _nll(centre + sds * at.reshape(centre.shape), *given)
        return float(total) + at @ at / 2, np.nan_to_num(np.ravel(sds * gradient)) + at

    most = RECIPE.common.outlying_sds
    limits, options = centre.size * [(-most, most)], {"maxfun": RECIPE.common.search_steps}
    best = optimize.minimize(
        cost, np.zeros(centre.size), jac=True, bounds=limits, tol=1e-6, options=options
    )
    return Counts._make(tf.unstack(centre + sds * best.x.reshape(centre.shape)))
