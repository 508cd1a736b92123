"""The centre, scale and shape of a real or counted target's `predictive()`, row by row.

With `f` the network's output, and `μ_y` and `μ_r` the smoother's means of the targets and of the
network's residuals, the centre is `c = μ_y + β (f + μ_r - μ_y) + b μ_r`. The log scale is a spline
of `c`, plus a linear term in four covariates that foretell a large error. Beyond the data the
scale grows, the tails grow heavier, and the centre returns to `f`.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_nnip._core.layout import Entry, Layout
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.posterior import MIN_VARIANCE
from keras_nnip._gp.process import Features, Moments
from keras_nnip._predictive.johnson_su import count_to_root
from keras_nnip._predictive.smoother import Smoother, point_count

KNOTS, COVARIATES = 6, 4
_TINY = 1e-30
# The tail far from the data. It is heavy, since the size of the error is itself unknown there.
_FAR_TAIL = 0.9


def normal_parameters(
    rows: Query | Rows, moments: Moments, counts: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """The Normal's mean and sd; for counts, on the scale of their roots."""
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
    distance: tf.Tensor  # [N, 1], beyond the ordinary rows
    revisited: tf.Tensor  # [N, 1], near 1 where later rows have come to a far place


class ScaleModel(NamedTuple):
    knots: tf.Tensor  # [K, KNOTS], values of c
    shifts: tf.Tensor  # [K, KNOTS], what is added to c there
    log_scales: tf.Tensor  # [K, KNOTS]
    slopes: tf.Tensor  # [K, COVARIATES]
    least: tf.Tensor  # [K, COVARIATES], the range in which the slopes were fitted
    most: tf.Tensor  # [K, COVARIATES]
    offset: tf.Tensor  # [K], a further shift, in units of the scale
    tail: tf.Tensor  # [K]
    skew: tf.Tensor  # [K]

    def spline_basis(self, centre: tf.Tensor) -> tf.Tensor:
        """`[N, K, KNOTS]`: the weights of linear interpolation, constant beyond the ends."""
        widths = tf.maximum(self.knots[:, 1:] - self.knots[:, :-1], 1e-9)
        ramps = tf.clip_by_value((centre[:, :, None] - self.knots[:, :-1]) / widths, 0, 1)
        edge = tf.zeros_like(ramps[:, :, :1])
        return tf.concat([edge + 1, ramps], 2) - tf.concat([ramps, edge], 2)

    def __call__(self, centre: tf.Tensor, covariates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The median and the scale of ordinary rows."""
        spline_basis = self.spline_basis(centre)
        covariates = tf.minimum(tf.maximum(covariates, self.least), self.most)
        spline = tf.reduce_sum(spline_basis * self.log_scales, 2)
        scale = tf.exp(spline + tf.reduce_sum(covariates * self.slopes, 2))
        return centre + tf.reduce_sum(spline_basis * self.shifts, 2) + self.offset * scale, scale


class LocationScale(NamedTuple):
    """All zeros give the Normal."""

    smoother: Smoother
    target_mean: tf.Tensor  # [K]
    target_sd: tf.Tensor  # [K]
    usual_error: tf.Tensor  # [K], μ_y's mean absolute one
    network_weight: tf.Tensor  # [K], β
    weights: tf.Tensor  # [M, 3K + 1]: of c - βf, μ_r - μ_y, the local error, and `revisited`
    scale_model: ScaleModel
    far: tf.Tensor  # [3], the far scale's factors: on the distance, excess sd and disagreement
    gram: tf.Tensor  # [M, M], for `update`
    ridge: tf.Tensor  # [K], μ_y's

    @classmethod
    def entries(cls, layout: Layout) -> "LocationScale":
        m, k = point_count(layout), layout.outputs
        scale_model = ScaleModel(
            knots=Entry("spread.knots", k, KNOTS),
            shifts=Entry("spread.shifts", k, KNOTS),
            log_scales=Entry("spread.log_scales", k, KNOTS),
            slopes=Entry("spread.slopes", k, COVARIATES),
            least=Entry("spread.least", k, COVARIATES),
            most=Entry("spread.most", k, COVARIATES),
            offset=Entry("spread.offset", k),
            tail=Entry("spread.tail", k),
            skew=Entry("spread.skew", k),
        )
        return cls(
            smoother=Smoother.entries(layout),
            target_mean=Entry("origin", k),
            target_sd=Entry("unit", k),
            usual_error=Entry("usual_error", k),
            network_weight=Entry("lean", k),
            weights=Entry("weights", m, 3 * k + 1),
            scale_model=scale_model,
            far=Entry("far", 3),
            gram=Entry("gram", m, m),
            ridge=Entry("ridge", k),
        )

    def standardise(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.target_mean) * self._inverse_sd

    @property
    def _inverse_sd(self) -> tf.Tensor:
        """It is 0 where the block is absent."""
        return tf.sign(self.target_sd) / tf.maximum(self.target_sd, _TINY)

    def rounding(self) -> tf.Tensor:
        """`[K]`: a bound on what float32 does to the centre, in the units of `W`."""
        return self.target_sd * self.smoother.rounding(self.weights[:, : len(self.target_sd)])

    def terms(self, embedded: tf.Tensor, mean: tf.Tensor) -> Terms:
        means, distance = self.smoother(embedded, self.weights)
        centre, apart, local, revisited = tf.split(means, [*3 * [mean.shape[1]], 1], 1)
        network = self.standardise(mean)
        centre += self.network_weight * network
        return Terms(network, centre, apart + network, local, distance, revisited)

    def covariates(self, terms: Terms, sd: tf.Tensor, moments: Moments) -> tf.Tensor:
        """`[N, K, 4]`: the logs of the Normal's sd and noise, the disagreement and local error."""
        sizes = [
            sd,
            tf.sqrt(moments.noise + _TINY),
            tf.abs(terms.disagreement) + self.usual_error / 5,
        ]
        return tf.stack([*(tf.math.log(size + _TINY) for size in sizes), terms.local_error], 2)

    def parameters(
        self, features: Features, rows: Query | Rows, moments: Moments, counts: bool
    ) -> dict[str, tf.Tensor]:
        """The arguments of `Warped`, but for the bounds."""
        mean, sd = normal_parameters(rows, moments, counts)
        terms = self.terms(features.embed(rows.inputs), mean)
        median, near = self.scale_model(terms.centre, self.covariates(terms, sd, moments))
        # This turns a part of the Normal's variance into standardised units, also for counts.
        normal = tf.square(sd * self._inverse_sd) / (moments.variance + _TINY)
        remote = normal * moments.excess * tf.square(self.far[1])
        remote += moments.excess_share * tf.square(self.far[2] * terms.disagreement)
        remote *= tf.square(tf.clip_by_value(1 - terms.revisited, 0, 1))
        far = (
            tf.square(self.far[0] * terms.distance)
            + moments.excess_share * remote
            + normal * moments.unknown
        )
        share, tail = far / (far + tf.square(near)), self.scale_model.tail
        change = (median - terms.network) / (1 + tf.square(terms.distance))
        scale = tf.maximum(near + tf.sqrt(far + _TINY), MIN_VARIANCE**0.5)
        return {
            "loc": mean + self.target_sd * change,
            "scale": self.target_sd * scale + (1 - tf.sign(self.target_sd)) * sd,
            "tail": tail + share * (_FAR_TAIL - tf.minimum(tail, _FAR_TAIL)),
            "skew": self.scale_model.skew * (1 - share),
        }
