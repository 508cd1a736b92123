"""The fitted GP, and all that is computed from it at prediction time."""

from typing import NamedTuple

import tensorflow as tf

from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.linalg import squared_norm
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.categories import Categories, OneHot
from keras_nnip._gp.extrapolation import Extrapolation
from keras_nnip._gp.inducing import Inducing
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._gp.known_inputs import KnownInputs
from keras_nnip._gp.metric import Metric
from keras_nnip._gp.noise import NoiseShape, OtherColumns
from keras_nnip._gp.posterior import (
    Coordinates,
    Hyperparameters,
    Posterior,
    condition,
    points_solver,
    shared_ridge,
    unexplained,
)
from keras_nnip._gp.sparse import SparseGP, Sums, left_out


class Features(NamedTuple):
    """How a row becomes features and a target. Fixed before the statistics are summed."""

    metric: Metric | None  # None reads the inputs as they are
    inducing: Inducing
    unit_centre: tf.Tensor  # [H], or [0] where the units are already in `inducing`
    unit_scale: tf.Tensor  # [H + 1]; the last is for a constant, which only older files use
    target_centre: tf.Tensor  # [K]
    target_scale: tf.Tensor  # [K]
    weight_scale: tf.Tensor  # []
    categories: Categories | None = None
    one_hot: OneHot | None = None

    def embed(self, inputs: tf.Tensor) -> tf.Tensor:
        if self.categories is not None:
            inputs = inputs[:, self.categories.offsets.shape[0] :]
        return inputs if self.metric is None else self.metric(inputs)

    def units(self, units: tf.Tensor) -> tf.Tensor:
        """The hidden units as features `u`, whose term in the prior is `u·u'`."""
        if not self.unit_centre.shape[0]:
            # Not an empty matrix: oneDNN aborts the process on a fused product with one.
            return tf.zeros_like(units[:, :1])
        return (
            tf.concat([units - self.unit_centre, tf.ones_like(units[:, :1])], 1) * self.unit_scale
        )

    def standardise(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.target_centre) / self.target_scale

    def gp(self, family: KernelFamily) -> SparseGP:
        return SparseGP(family, self.inducing)

    def statistics(self, rows: Rows, family: KernelFamily) -> Sums:
        """The sums over these rows, which are all that the posterior needs of them."""
        rows = rows.in_float64()
        design = self.gp(family).design(self.embed(rows.inputs), self.units(rows.units))
        targets = self.standardise(rows.target) if rows.target.shape[1] else 0 * rows.weight
        sums = Sums.of(design, targets, rows.weight * self.weight_scale)
        if self.categories is None:
            return sums
        return sums._replace(categories=self.categories.counts(rows.inputs))


class Scaling(NamedTuple):
    """How the posterior variance `v` becomes error bars, in standardised units.

    Rows like the training rows have a `v` of up to `cap`, and their residuals set its factor,
    `within_cap`. They say nothing about any excess over the cap, whose factor is `beyond_cap`.
    """

    noise: tf.Tensor  # [K]
    within_cap: tf.Tensor  # [K]
    beyond_cap: tf.Tensor  # [K]
    cap: tf.Tensor  # [K]
    unknown: tf.Tensor  # [], the factor on the variance that is due to unseen categories
    trust: tf.Tensor  # [], how far the GP's mean relies on the units
    disagreement: tf.Tensor  # [], 1 to add (GP mean - network mean)², else 0
    temperature: tf.Tensor  # [], a classifier's α


class Moments(NamedTuple):
    """What the first GP says of rows, in the target's units. `[N, K]`; the last three `[N, 1]`."""

    function: tf.Tensor  # the GP's scaled variance
    excess: tf.Tensor  # the part of it that ordinary rows do not have
    unknown: tf.Tensor  # and the part that is due to unseen categories
    excess_share: tf.Tensor  # the share of the posterior variance that is above the cap
    usual_share: tf.Tensor  # the rest of it, over the cap
    offset: tf.Tensor  # the GP's mean less the network's
    disagreement: tf.Tensor  # the part of that which counts as the network's error
    epistemic: tf.Tensor
    noise: tf.Tensor
    novelty: tf.Tensor  # the posterior variance over the prior's
    temperature: tf.Tensor  # a classifier's α
    repeated: tf.Tensor  # 1 where the input is among `KnownInputs`

    @property
    def variance(self) -> tf.Tensor:
        return self.epistemic + self.noise


class GaussianProcess(NamedTuple):
    """`f ~ GP(0, s² (k₀ + u·u'))`, given the training rows, and its variance's factors."""

    features: Features
    hyperparameters: Hyperparameters
    posterior: Posterior
    noise_shape: NoiseShape
    scaling: Scaling
    extrapolation: Extrapolation | None = None  # for regression under "full"
    known_inputs: KnownInputs | None = None  # the same
    other_columns: OtherColumns | None = None

    def updated(self, statistics: Sums, rows: Rows) -> "GaussianProcess":
        """The GP given new statistics. The new `rows` and their categories are no longer far."""
        whitening, far = self.features.inducing.whitening, self.extrapolation
        solver = points_solver(statistics, whitening.shape[1])
        one_hot = self.features.one_hot
        return self._replace(
            features=self.features._replace(one_hot=one_hot and one_hot.having_seen(rows.inputs)),
            posterior=condition(whitening, statistics, solver, self.hyperparameters.ridge),
            extrapolation=far and far.with_rows(self.features.embed(rows.inputs).numpy(), rows),
        )

    def for_method(self, method: str) -> "GaussianProcess":
        """The method "weights" is `k - Q` alone, without the posterior's own term."""
        if method != "weights":
            return self
        remaining = tf.zeros_like(self.posterior.remaining)
        return self._replace(posterior=self.posterior._replace(remaining=remaining))

    def locate(
        self, family: KernelFamily, embedded: tf.Tensor, units: tf.Tensor
    ) -> tuple[Coordinates, tf.Tensor]:
        """The rows' coordinates, and their units' features."""
        gp, units = self.features.gp(family), self.features.units(units)
        return self.posterior.locate(gp.basis(embedded), units, gp.prior(embedded)), units

    def moments(self, family: KernelFamily, rows: Query | Rows) -> Moments:
        """Turns the posterior variance `v` into error bars. In units of the target's variance,

            epistemic = within_cap g min(v, cap) + beyond_cap (v - cap)₊ + unseen + d²
            noise     = σ² g

        `g` is how the noise varies, `unseen` is for new categories, and `d` is the GP's mean less
        the network's. These are the Normal's moments only where a head has no `Split`.
        """
        features, scaling = self.features, self.scaling
        scale, embedded = features.target_scale, features.embed(rows.inputs)
        at, units = self.locate(family, embedded, rows.units)
        variance, novelty, mean_margin = self._variance(at, units)
        noise_factor, repeated = self._noise_factor(at, units, rows)
        usual = tf.minimum(variance, scaling.cap)
        excess = scaling.beyond_cap * (variance - usual)
        excess_share = (variance - usual) / tf.maximum(variance, 1e-20)
        # Classes share one variance, so a classifier's GP has one output.
        network = rows.mean[:, : scaling.cap.shape[0]] - features.target_centre
        offset = self.posterior.mean(at, scaling.trust) * scale - network
        disagreement, between_clusters = scaling.disagreement * offset, 0.0
        if self.extrapolation is not None:
            # `update` lowers the excess share around its rows, so this term fades there too.
            beyond, between_clusters = self.extrapolation.variances(embedded)
            excess += excess_share * beyond
            disagreement = self.extrapolation.discounted(disagreement, scale)
        if mean_margin is not None:
            margin = scaling.disagreement * scale * mean_margin
            disagreement = tf.nn.relu(tf.abs(disagreement) + margin)
        unseen = tf.zeros_like(variance)
        for kind in (features.categories, features.one_hot):
            if kind is not None:
                share = kind.unknown_share(rows.inputs)
                unseen += scaling.unknown * share
                novelty += tf.reduce_max(share, 1, keepdims=True)
        near = scaling.within_cap * noise_factor * usual + between_clusters
        near, excess, unseen = (part * tf.square(scale) for part in (near, excess, unseen))
        function = near + excess + unseen
        return Moments(
            function=function,
            excess=excess,
            unknown=unseen,
            excess_share=excess_share,
            usual_share=usual / tf.maximum(scaling.cap, 1e-20),
            offset=offset,
            disagreement=disagreement,
            epistemic=function + tf.square(disagreement),
            noise=scaling.noise * noise_factor * tf.square(scale),
            novelty=tf.minimum(novelty, 1),
            temperature=scaling.temperature + tf.zeros_like(novelty),
            repeated=repeated,
        )

    def _variance(
        self, at: Coordinates, units: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """The posterior variance `v`; `v` over the prior's; and the mean's allowance for rounding.

        Only compensated arithmetic makes such an allowance, and it moves `v` by one too.
        """
        variance, sign = self.posterior.variance(at), Arithmetic.current().margin
        margins = self.posterior.rounding(at, self.scaling.trust) if sign else None
        if margins and sign < 0:
            variance = tf.nn.relu(variance - margins[0])
        variance, shared = variance[:, :-1], variance[:, -1:]
        if margins and sign > 0:
            variance += margins[0]
        novelty = shared / (at.prior + squared_norm(units))
        return variance * self.hyperparameters.signal, novelty, margins and sign * margins[1]

    def _noise_factor(
        self, at: Coordinates, units: tf.Tensor, rows: Query | Rows
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`g`, the noise's variance at each row over its mean; and 1 where the input is known."""
        factor, repeated = self.noise_shape.factor(at, units), tf.zeros_like(at.prior)
        if self.other_columns is not None and rows.others is not None:
            factor *= tf.exp(self.other_columns(rows))
        if self.known_inputs is not None:
            repeated = self.known_inputs(rows.inputs)
            factor *= tf.exp(repeated * self.known_inputs.log_factor)
        return factor, repeated

    def left_out(self, family: KernelFamily, rows: Rows) -> tuple[tf.Tensor, tf.Tensor]:
        """For each training row: its unscaled variance and its novelty, had it not been seen."""
        at, units = self.locate(family, self.features.embed(rows.inputs), rows.units)
        spread = self.posterior.variance(at)[:, -1:] - unexplained(at)
        ridge = shared_ridge(self.hyperparameters.ridge)
        leverage = rows.weight * self.features.weight_scale * spread / ridge
        prior = at.prior + squared_norm(units)
        variance = tf.minimum(unexplained(at) + left_out(spread, leverage), prior)
        return variance, variance / prior
