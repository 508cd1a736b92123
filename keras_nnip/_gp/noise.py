"""Noise that varies from row to row: a ridge Gamma regression of squared errors, with a log link.

`NoiseShape` regresses them on the GP's features. `OtherColumns` regresses them on a network's other
columns, such as quantiles or a variance. The form of those is not known, so each is tried as it is
and less the prediction. The ones that best rank the errors get a piecewise linear function each.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import stats

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.devices import on_cpu
from keras_nnip._core.linalg import cast, gram_matrix, squared_norm
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Query, Rows, weighted_mean
from keras_nnip._gp.posterior import Coordinates
from keras_nnip._gp.sparse import Solver

# The factor never falls below this, so that a region wrongly taken for quiet does bounded harm.
FLOOR = 0.03
KEPT = 2
LEVELS = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99])


class NoiseShape(NamedTuple):
    """A factor on the variance, about 1 on average. All zeros give the constant 1."""

    basis_weights: tf.Tensor  # [B, K]
    unit_weights: tf.Tensor  # [H, K]
    bias: tf.Tensor  # [K]
    least: tf.Tensor  # [K], the range of the log factor on the training rows
    most: tf.Tensor  # [K]

    def factor(self, at: Coordinates, units: tf.Tensor) -> tf.Tensor:
        log = matmul(at.basis, self.basis_weights) * tf.math.rsqrt(at.prior)
        log += matmul(units, self.unit_weights) + self.bias
        return FLOOR + (1 - FLOOR) * tf.exp(tf.clip_by_value(log, self.least, self.most))


def gamma_regression(
    features: tf.Tensor, squares: tf.Tensor, weight: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Fits `log E[squares] = features @ slopes + intercept`, for centred features.

    It takes steps of Fisher scoring, each with the ridge of greatest evidence. The Fisher weights
    of a log-link Gamma model are constant, so one eigendecomposition serves all the steps.
    """
    values, vectors = Solver(gram_matrix(features, weight)).spectrum
    values = values[:, 0]
    rotated = features @ vectors
    common, step_size = RECIPE.common, RECIPE.first_gp.noise_step_size
    ridges = tf.constant(np.maximum(np.c_[list(common.ridges)], common.usual_ridge))
    shrinkage = 1 / (values + ridges)  # [R, F]
    complexity = tf.reduce_sum(tf.math.log1p(values / ridges), 1, keepdims=True)
    slopes = tf.zeros([len(values), squares.shape[1]], tf.float64)
    intercept = tf.zeros_like(squares[0])
    for _ in range(common.reweighting_steps):
        log = rotated @ slopes + intercept
        response = log + tf.minimum(squares * tf.exp(-log), common.outlying_sds**2) - 1
        centre = weighted_mean(response, weight)
        cross = tf.matmul(rotated, weight * response, transpose_a=True)
        total = tf.reduce_sum(weight * tf.square(response - centre), 0)
        residual = tf.maximum(total - shrinkage @ tf.square(cross), 1e-12)
        cost = tf.reduce_sum(weight) * tf.math.log(residual) + complexity  # [R, K]
        best = tf.transpose(tf.gather(shrinkage, tf.argmin(cost, 0)))
        slopes += step_size * (best * cross - slopes)
        intercept += step_size * (centre - intercept)
    return vectors @ slopes, intercept


def _standardiser(block: tf.Tensor, weight: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    centre = weighted_mean(block, weight)
    spread = tf.sqrt(weighted_mean(squared_norm(block - centre), weight))
    return centre, 1 / tf.maximum(spread, 1e-6)


def _unit_sketch(width: int, most: int) -> tf.Tensor:
    if width <= most:
        return tf.eye(width, dtype=tf.float64)
    return tf.random.stateless_normal([width, most], (0, 1), dtype=tf.float64)


@on_cpu
def fit_noise_shape(
    at: Coordinates,
    rotation: tf.Tensor,
    units: tf.Tensor,
    squares: tf.Tensor,
    weight: tf.Tensor,
) -> NoiseShape:
    """Regresses `squares` on the GP's smoothest features and on the units."""
    count = RECIPE.first_gp.noise_features
    sketch = _unit_sketch(units.shape[1], count)
    smooth = at.points[:, -count:] * tf.math.rsqrt(at.prior)
    sketched = units @ sketch
    (centre_a, scale_a), (centre_b, scale_b) = (
        _standardiser(b, weight) for b in (smooth, sketched)
    )
    features = tf.concat([(smooth - centre_a) * scale_a, (sketched - centre_b) * scale_b], 1)
    relative = tf.math.divide_no_nan(squares, weighted_mean(squares, weight))
    slopes, intercept = gamma_regression(features, relative, weight)
    log = features @ slopes + intercept
    on_points, on_units = slopes[: len(centre_a)] * scale_a, slopes[len(centre_a) :] * scale_b
    offset = centre_a[None] @ on_points + centre_b[None] @ on_units
    return NoiseShape(
        basis_weights=rotation[:, -count:] @ on_points,
        unit_weights=sketch @ on_units,
        bias=intercept - offset[0],
        least=tf.reduce_min(log, 0),
        most=tf.reduce_max(log, 0),
    )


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
        """Fits it to the training rows' squared errors, where its exponential has a mean of 1."""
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
