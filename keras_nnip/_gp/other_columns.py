"""What a network's other columns, such as quantiles or a variance, say of the size of its errors.

Their form is not known: a variance, its logarithm, a quantile, or a step from the last one. So each
is tried as it is and less the prediction. Those that best rank the errors are kept, and the log
variance is a sum of piecewise linear functions of them.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import stats

from keras_nnip._core.devices import on_cpu
from keras_nnip._core.linalg import cast
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Query, Rows, weighted_mean
from keras_nnip._gp.noise import gamma_regression

KEPT = 2
LEVELS = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])


class OtherColumns(NamedTuple):
    """A term in the log variance. All zeros give 0."""

    columns: tf.Tensor  # [K, KEPT], places among the others
    relative: tf.Tensor  # [K, KEPT], 1 where the prediction is subtracted
    knots: tf.Tensor  # [K, KEPT, LEVELS]
    rises: tf.Tensor  # [K, KEPT, LEVELS - 1]
    level: tf.Tensor  # [K]

    def _values(self, rows: Query | Rows) -> tf.Tensor:
        """The columns that were kept for each output, `[N, K, KEPT]`."""
        picked = tf.gather(rows.others, tf.cast(self.columns, tf.int32), axis=1)
        return picked - self.relative * rows.mean[:, :, None]

    def _ramps(self, rows: Query | Rows) -> tf.Tensor:
        widths = tf.maximum(self.knots[..., 1:] - self.knots[..., :-1], 1e-30)
        return tf.clip_by_value(
            (self._values(rows)[..., None] - self.knots[..., :-1]) / widths, 0, 1
        )

    def __call__(self, rows: Query | Rows) -> tf.Tensor:
        return tf.reduce_sum(self._ramps(rows) * self.rises, [2, 3]) + self.level

    @classmethod
    @on_cpu
    def of(cls, rows: Rows, squares: tf.Tensor, weight: tf.Tensor) -> "OtherColumns":
        """Fits it to the training rows' squared errors. Its exponential has a mean of 1 on those."""
        others, mean, errors = (
            np.asarray(v)[-RECIPE.rows.judged :] for v in (rows.others, rows.mean, squares)
        )
        best = []
        for own, error in zip(mean.T, errors.T, strict=True):
            ranks = stats.rankdata(np.c_[error, others, others - own[:, None]], axis=0)
            ranks -= ranks.mean(0)
            best.append(np.argsort(-np.abs(ranks[:, 0] @ ranks[:, 1:]), kind="stable")[:KEPT])
        relative, columns = np.divmod(best, others.shape[1])
        found = cast(cls(columns, relative, None, None, None), tf.float64)
        knots = np.moveaxis(np.quantile(found._values(rows), LEVELS, 0), 0, 2)
        found = found._replace(knots=tf.constant(knots))
        ramps, rises = found._ramps(rows).numpy(), []
        for own, square in zip(ramps.swapaxes(0, 1), tf.unstack(squares, axis=1), strict=True):
            features = own.reshape(rows.size, -1)
            features = features - weighted_mean(features, weight)
            share = square[:, None] / weighted_mean(square[:, None], weight)
            rises.append(gamma_regression(features, share, weight)[0].numpy().reshape(KEPT, -1))
        found = found._replace(rises=tf.constant(np.array(rises)), level=0.0)
        return found._replace(level=-tf.math.log(weighted_mean(tf.exp(found(rows)), weight)))
