"""The centre, scale and shape of a real or counted target's `predictive()`, row by row.

With `f` the network's output, and `μ_y` and `μ_r` the smoother's means of the targets and of the
network's residuals, the centre is `c = a + μ_y + β (f + μ_r - μ_y) + b μ_r`. Ordinary rows, rows
whose input was seen, new categories and places that `update` added each have their own scale and
shape. Beyond the data the scale grows, the tails grow heavier, and the centre returns to `f`.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_nnip._core.graphs import if_any
from keras_nnip._core.rounding import TINY
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.extrapolation import Widening
from keras_nnip._gp.posterior import MIN_VARIANCE
from keras_nnip._gp.process import Moments
from keras_nnip._likelihoods.johnson_su import count_to_root, latent_variance
from keras_nnip._predictive.edges import Edges
from keras_nnip._predictive.scale_model import ScaleModel, Shape
from keras_nnip._predictive.smoother import Smoother
from keras_nnip._predictive.split import Split
from keras_nnip._predictive.tails import Tails

# The tail far from the data. It is heavy, since the size of the error is itself unknown there.
_FAR_TAIL = 0.9
_ABSURD_SDS = 100.0


def latent(values: tf.Tensor, counts: bool) -> tf.Tensor:
    """Targets or predictions on the scale of `Warped`'s latent `W`: for counts, their roots."""
    return count_to_root(tf.nn.relu(values)) if counts else values


def normal_parameters(
    rows: Query | Rows, moments: Moments, counts: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The network's mean and the first GP's sd; for counts, on the scale of their roots."""
    sd = tf.sqrt(moments.variance)
    if not counts:
        return rows.mean, sd
    rate = tf.nn.relu(rows.mean)
    return count_to_root(rate), sd / (count_to_root(rate + sd) + count_to_root(rate))


class Terms(NamedTuple):
    """What the rows' parameters are made of, each `[N, K]` in standardised units."""

    network: tf.Tensor  # f
    centre: tf.Tensor  # c
    disagreement: tf.Tensor  # f + μ_r - μ_y
    local_error: tf.Tensor  # the log of μ_y's error nearby, less its mean
    unmeasured: tf.Tensor  # the centre's further sd, where no row had an exact target
    nearest: tf.Tensor  # [N, 1], the distance to the smoother's nearest point
    revisited: tf.Tensor  # [N, 1], near 1 where later rows have come to a far place

    @property
    def is_later(self) -> tf.Tensor:
        """`[N, 1]`: `revisited`, as 0 or 1 except on the border of such a place."""
        return tf.clip_by_value(2 * self.revisited - 0.5, 0, 1)


class LocationScale(NamedTuple):
    """The block "predictive" of a regression. All zeros give the first GP's Normal."""

    smoother: Smoother
    target_mean: tf.Tensor  # [K]
    target_sd: tf.Tensor  # [K]
    usual_error: tf.Tensor  # [K], μ_y's mean absolute one
    network_weight: tf.Tensor  # [K], β
    intercept: tf.Tensor  # [K], a; 0 unless the validation rows have another level
    weights: tf.Tensor  # [F, 4K + 1]: of c - a - βf, μ_r - μ_y, local_error, unmeasured, revisited
    scale_model: ScaleModel
    far: tf.Tensor  # [3], the far scale's factors: on the distance, excess sd and disagreement
    ridge: tf.Tensor  # [K], μ_y's
    edges: Edges
    widening: Widening
    repeated: ScaleModel  # for known inputs
    new_ids: ScaleModel  # for new categories
    new_id_radius: tf.Tensor  # [], how much farther than others those rows ordinarily lie
    later: ScaleModel  # for revisited places, whose rows say nothing of the others' scale
    later_rows: tf.Tensor  # [], that it has been fitted to
    tails: Tails
    split: Split
    evidence: tf.Tensor  # [2, K], for `update`: the penalised squared residual, and the rows in it

    def standardise(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.target_mean) * self._inverse_sd

    @property
    def _inverse_sd(self) -> tf.Tensor:
        """One over the targets' sd, or 0 where the block is absent."""
        return tf.sign(self.target_sd) / tf.maximum(self.target_sd, TINY)

    def rounding(self) -> tf.Tensor:
        """`[K]`: a bound on what float32 does to the centre, in the units of `W`."""
        terms = self.smoother.rounding() * self.weights[:, : len(self.target_sd)]
        return self.target_sd * tf.norm(terms, axis=0)

    def believed_mean(self, mean: tf.Tensor, moments: Moments, counts: bool) -> tf.Tensor:
        """The network's prediction, or the targets' mean where that is absurd for a new category.

        Keras' `Normalization` divides a column that was never set by 1e-7.
        """
        absurd = tf.abs(self.standardise(latent(mean, counts))) > _ABSURD_SDS
        usual = tf.square(self.target_mean) if counts else self.target_mean
        return tf.where(absurd & (moments.unknown > 0), usual, mean)

    def terms(self, embedded: tf.Tensor, mean: tf.Tensor) -> Terms:
        """Runs the smoother at some rows, where the network predicts `mean`."""
        means, nearest = self.smoother(embedded, self.weights)
        centre, apart, local, unmeasured, revisited = tf.split(means, [*4 * [mean.shape[1]], 1], 1)
        network = self.standardise(mean)
        centre += self.network_weight * network + self.intercept
        # `revisited` reaches further than the points do, most of all once their places are used up.
        outside = tf.nn.relu(nearest / (1.5 * self.smoother.radius + TINY) - 1)
        revisited *= tf.nn.relu(1 - tf.sign(self.split.factor[0]) * outside)
        return Terms(
            network, centre, apart + network, local, tf.nn.relu(unmeasured), nearest, revisited
        )

    def correction(self, terms: Terms) -> tf.Tensor:
        """`c - f`, in the target's units. It fades beyond the data."""
        distance = self.smoother.beyond(terms.nearest)
        return self.target_sd * (terms.centre - terms.network) / (1 + tf.square(distance))

    def covariates(self, terms: Terms, sd: tf.Tensor, moments: Moments) -> tf.Tensor:
        """What may foretell a large error, `[N, K, 4]`.

        They are the logs of the first GP's sd, of its noise sd, of how far the network and the
        smoother disagree, and of the smoother's error nearby.
        """
        sizes = [
            sd,
            tf.sqrt(moments.noise + TINY),
            tf.abs(terms.disagreement) + self.usual_error / 5,
        ]
        return tf.stack([*(tf.math.log(size + TINY) for size in sizes), terms.local_error], 2)

    def _by_population(
        self, terms: Terms, covariates: tf.Tensor, moments: Moments, is_new: tf.Tensor
    ) -> tuple[Shape, Shape]:
        """Two shapes for each row: one as if its category were known, and the real one."""

        def with_own(shape: Shape, model: ScaleModel, member: tf.Tensor) -> Shape:
            def chosen() -> Shape:
                pairs = zip(model(terms.centre, covariates), shape, strict=True)
                return Shape._make(member * own + (1 - member) * other for own, other in pairs)

            zeros = tf.zeros_like(terms.centre)
            return if_any(model.tail, chosen, lambda: Shape._make(v + zeros for v in shape))

        known = self.scale_model(terms.centre, covariates)
        known = with_own(known, self.later, self.later.present * terms.is_later)
        known = with_own(known, self.repeated, self.repeated.present * moments.repeated)
        return known, with_own(known, self.new_ids, is_new)

    def _remote_variance(self, terms: Terms, sd: tf.Tensor, gp: Moments) -> tf.Tensor:
        """The standardised variance where the first GP is unsure: in gaps and new categories."""
        # This turns a part of the GP's variance into standardised units, also for counts.
        standard = tf.square(sd * self._inverse_sd) / (gp.variance + TINY)
        remote = standard * gp.excess * tf.square(self.far[1])
        remote += gp.excess_share * tf.square(self.far[2] * terms.disagreement)
        unvisited = tf.clip_by_value(1 - terms.revisited, 0, 1)
        return remote * gp.excess_share * tf.square(unvisited) + standard * gp.unknown

    def shape(
        self, terms: Terms, rows: Query | Rows, moments: Moments, counts: bool
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        """The first four arguments of `Warped`, and the share of its variance that is near.

            loc   = f + (median - f) / (1 + distance²)
            scale = near + √far

        `median` and `near` are those of ordinary rows. `distance` is how much farther a row
        lies from the data than they do, and `far` is the variance that no error has tested.
        """
        mean, sd = normal_parameters(rows, moments, counts)
        is_new = self.new_ids.present * tf.sign(moments.unknown)
        covariates = self.covariates(terms, sd, moments)
        known, (median, near, tail, skew) = self._by_population(terms, covariates, moments, is_new)
        distance = self.smoother.beyond(terms.nearest - is_new * self.new_id_radius)
        correction = (median - terms.network) / (1 + tf.square(distance))

        # Where new categories have a scale of their own, their errors show all of this already.
        far = (1 - is_new) * self._remote_variance(terms, sd, moments)
        # Later rows have shown the network's error, so what fades of their correction is a doubt.
        faded = tf.sign(self.later_rows) * (median - terms.network - correction)
        far += tf.square(self.far[0] * distance) + tf.square(self.far[0] * faded)
        # Where no target was exact, the network may as well be right as the centre.
        unmeasured_share = terms.unmeasured / (terms.unmeasured + near + TINY)
        far += tf.square(terms.unmeasured) + tf.square(unmeasured_share * correction)
        near = tf.sqrt(tf.square(near) + (1 - is_new) * tf.square(self.widening(terms.nearest)))

        scale = tf.maximum(near + tf.sqrt(far + TINY), MIN_VARIANCE**0.5)
        far_share = far / (far + tf.square(near))
        tail += far_share * (_FAR_TAIL - tf.minimum(tail, _FAR_TAIL))
        skew *= 1 - far_share
        near_variance = latent_variance(known.scale, known.tail, known.skew)
        near_share = tf.minimum(near_variance / latent_variance(scale, tail, skew), 1)
        # An absent block has a `target_sd` of 0, and leaves the first GP's sd.
        scale = self.target_sd * scale + (1 - tf.sign(self.target_sd)) * sd
        loc = mean + self.target_sd * correction
        return {"loc": loc, "scale": scale, "tail": tail, "skew": skew}, near_share
