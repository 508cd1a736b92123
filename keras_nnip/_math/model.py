"""The fitted GP, and all that is computed from it at prediction time."""

from typing import NamedTuple

import tensorflow as tf

from keras_nnip._math.categories import Categories
from keras_nnip._math.embedding import Embedding
from keras_nnip._math.evidence import Hyperparameters
from keras_nnip._math.inducing import Inducing
from keras_nnip._math.kernels import KernelFamily, diagonal
from keras_nnip._math.linalg import Product, squared_norm
from keras_nnip._math.noise import NoiseShape
from keras_nnip._math.posterior import Coordinates, Posterior, shared_ridge, unexplained
from keras_nnip._math.rows import Rows
from keras_nnip._math.statistics import Statistics


class Features(NamedTuple):
    """How a row becomes features and a target. Fixed before the statistics are summed."""

    embedding: Embedding | None  # None reads the inputs as they are
    inducing: Inducing
    unit_centre: tf.Tensor  # [H], or [0] where the units are already in `inducing`
    unit_scale: tf.Tensor  # [H + 1]; the last is the constant feature
    target_centre: tf.Tensor  # [K]
    target_scale: tf.Tensor  # [K]
    weight_scale: tf.Tensor  # []
    categories: Categories | None = None

    def embed(self, inputs: tf.Tensor, product: Product = tf.matmul) -> tf.Tensor:
        if self.categories is not None:
            inputs = inputs[:, self.categories.offsets.shape[0] :]
        return inputs if self.embedding is None else self.embedding(inputs, product)

    def units(self, units: tf.Tensor) -> tf.Tensor:
        """`u`, with `u·u'` the units' term of the prior."""
        if not self.unit_centre.shape[0]:
            # Not an empty matrix: oneDNN aborts the process on a fused product with one.
            return tf.zeros_like(units[:, :1])
        return (
            tf.concat([units - self.unit_centre, tf.ones_like(units[:, :1])], 1) * self.unit_scale
        )

    def standardise(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.target_centre) / self.target_scale

    def statistics(self, family: KernelFamily, rows: Rows) -> Statistics:
        rows = rows.in_float64()
        points = self.inducing.features(family, self.embed(rows.inputs))
        features = tf.concat([points, self.units(rows.units)], 1)
        targets = self.standardise(rows.target) if rows.target.shape[1] else 0 * rows.weight
        sums = Statistics.of(features, targets, rows.weight * self.weight_scale)
        if self.categories is None:
            return sums
        return sums._replace(categories=self.categories.counts(rows.inputs))


class Scaling(NamedTuple):
    """How the posterior variance `v` becomes error bars, in standardised units.

    `v` up to `cap` is what rows like the training rows have. Their residuals set its factor `near`,
    but say nothing about the excess, which has its own factor `far`.
    """

    noise: tf.Tensor  # [K]
    near: tf.Tensor  # [K]
    far: tf.Tensor  # [K]
    cap: tf.Tensor  # [K]
    unknown: tf.Tensor  # [], the factor on the share that hangs on unseen categories
    trust: tf.Tensor  # [], how far the GP's mean relies on the units
    disagreement: tf.Tensor  # [], 1 to add (GP mean - network mean)², else 0
    temperature: tf.Tensor  # [], a classifier's α

    def apply(self, variance: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        usual = tf.minimum(variance, self.cap)
        return self.near * shape * usual + self.far * (variance - usual)


class Moments(NamedTuple):
    """In the target's own units, each `[N, K]` but for `novelty`, `[N, 1]`."""

    function: tf.Tensor  # the GP's scaled variance
    offset: tf.Tensor  # the GP's mean less the network's
    epistemic: tf.Tensor
    noise: tf.Tensor
    novelty: tf.Tensor


class Model(NamedTuple):
    features: Features
    hyperparameters: Hyperparameters
    posterior: Posterior
    noise_shape: NoiseShape
    scaling: Scaling

    def locate(
        self,
        family: KernelFamily,
        inputs: tf.Tensor,
        units: tf.Tensor,
        product: Product = tf.matmul,
    ) -> tuple[Coordinates, tf.Tensor]:
        """The rows' coordinates, and their units' features."""
        inducing, embedded = self.features.inducing, self.features.embed(inputs, product)
        basis, units = inducing.basis(family, embedded, product), self.features.units(units)
        prior = diagonal(family.at(inducing.length), embedded)
        return self.posterior.locate(basis, units, prior, product), units

    def moments(
        self,
        family: KernelFamily,
        inputs: tf.Tensor,
        units: tf.Tensor,
        mean: tf.Tensor,
        product: Product = tf.matmul,
    ) -> Moments:
        at, units = self.locate(family, inputs, units, product)
        variance = self.posterior.variance(at, product)
        shape = self.noise_shape.factor(at, units, product)
        scale = self.features.target_scale
        function = self.scaling.apply(self.hyperparameters.signal * variance[:, :-1], shape)
        novelty = variance[:, -1:] / (at.prior + squared_norm(units))
        if self.features.categories is not None:
            unknown = self.features.categories.unknown_share(inputs)
            function += self.scaling.unknown * unknown
            novelty += tf.reduce_max(unknown, 1, keepdims=True)
        function *= tf.square(scale)
        gp_mean = self.posterior.mean(at, self.scaling.trust, product)
        offset = gp_mean * scale - (mean - self.features.target_centre)
        return Moments(
            function=function,
            offset=offset,
            epistemic=function + tf.square(self.scaling.disagreement * offset),
            noise=self.scaling.noise * shape * tf.square(scale),
            novelty=tf.minimum(novelty, 1),
        )

    def left_out(self, family: KernelFamily, rows: Rows) -> tuple[tf.Tensor, tf.Tensor]:
        """For each training row: its unscaled variance and its novelty, had it not been seen."""
        at, units = self.locate(family, rows.inputs, rows.units)
        spread = self.posterior.variance(at)[:, -1:] - unexplained(at)
        ridge = shared_ridge(self.hyperparameters.ridge)
        leverage = rows.weight * self.features.weight_scale * spread / ridge
        prior = at.prior + squared_norm(units)
        variance = tf.minimum(unexplained(at) + spread / tf.maximum(1 - leverage, 1e-9), prior)
        return variance, variance / prior

    def moments_of(self, family: KernelFamily, rows: Rows) -> Moments:
        return self.moments(family, rows.inputs, rows.units, rows.mean[:, : len(self.scaling.cap)])
