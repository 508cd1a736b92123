"""The scale and the shape of one population of rows.

The log scale is a spline of the centre `c`, plus a linear term in covariates that foretell a large
error.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

KNOTS, COVARIATES = 6, 4
# In the target's sds. Where all targets lie on bounds or edges, nothing else limits the scale.
MOST_SCALE = 100.0


class Shape(NamedTuple):
    """The parameters of `W`, in standardised units."""

    median: tf.Tensor
    scale: tf.Tensor
    tail: tf.Tensor
    skew: tf.Tensor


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
    most_scale: tf.Tensor  # [K]; 0 for no limit

    def wider(self, logs: np.ndarray) -> "ScaleModel":
        """The model with `logs` `[K]` added to its log scale."""
        return self._replace(log_scales=self.log_scales + np.asarray(logs)[:, None])

    def stretch(self, move: np.ndarray) -> tf.Tensor:
        """The factor `[K]` on the scale that keeps a skew's steep side covered after a move."""
        along = move * self.skew
        return tf.maximum(1 + tf.maximum(along * self.tail, along), 0.5)

    def moved(self, move: np.ndarray) -> "ScaleModel":
        """The model with its median higher by `move` `[K]` scales."""
        stretch = self.stretch(move)
        return self.wider(np.log(stretch))._replace(offset=(self.offset + move) / stretch)

    @property
    def present(self) -> tf.Tensor:
        """1 for each output whose model was fitted, which gives it a tail above 0, and else 0."""
        return tf.sign(self.tail)

    def spline_basis(self, centre: tf.Tensor) -> tf.Tensor:
        """`[N, K, KNOTS]`: the weights of linear interpolation, constant beyond the ends."""
        widths = tf.maximum(self.knots[:, 1:] - self.knots[:, :-1], 1e-9)
        ramps = tf.clip_by_value((centre[:, :, None] - self.knots[:, :-1]) / widths, 0, 1)
        edge = tf.zeros_like(ramps[:, :, :1])
        return tf.concat([edge + 1, ramps], 2) - tf.concat([ramps, edge], 2)

    def __call__(self, centre: tf.Tensor, covariates: tf.Tensor) -> Shape:
        """`log scale = spline(c) + slopes·covariates`; `median = c + shift(c) + offset scale`."""
        spline_basis = self.spline_basis(centre)
        covariates = tf.minimum(tf.maximum(covariates, self.least), self.most)
        spline = tf.reduce_sum(spline_basis * self.log_scales, 2)
        scale = tf.exp(spline + tf.reduce_sum(covariates * self.slopes, 2))
        scale = tf.where(self.most_scale > 0, tf.minimum(scale, self.most_scale), scale)
        median = centre + tf.reduce_sum(spline_basis * self.shifts, 2) + self.offset * scale
        return Shape(median, scale, self.tail, self.skew)
