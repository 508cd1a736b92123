"""The sparse GP of which only means are used. It gives `predictive()` its own centre.

A mean costs one product with a vector, so it affords more points than the variance does. Its
kernel is a Matérn-3/2. A regression adds a term for each column on its own, as ramps between the
column's quantiles, which follow steps and seasons that are too fine for the points.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.blends import with_far_rows
from keras_nnip._core.distances import squared_distance_matrix
from keras_nnip._core.layout import MAX_AXES, Layout
from keras_nnip._core.linalg import pad_to, squared_norm
from keras_nnip._core.rows import Rows
from keras_nnip._gp.inducing import at_points
from keras_nnip._gp.kernels import PLAIN_MATERN, three_halves
from keras_nnip._gp.sparse import SparseGP

_JITTER = 1e-8
_FLOAT32_STEP = 1.2e-7
# The squared distance to a place that holds no point.
_VACANT = 1e12
_MOST_WEIGHTS = 2**18
_MOST_RAMPS = 256


def point_count(layout: Layout) -> int:
    """How many points the smoother has room for. Many outputs get fewer, to bound the weights."""
    return min(layout.smoother_points, max(_MOST_WEIGHTS // layout.outputs, 8))


def ramp_count(layout: Layout) -> int:
    """How many ramps it has room for. Wide inputs get none, since they are read along axes."""
    return min(point_count(layout) // 3, _MOST_RAMPS) if 0 < layout.coordinates <= MAX_AXES else 0


@lru_cache(maxsize=2)
def _gp_at(points: bytes, count: int) -> SparseGP:
    """The GP on these points. It is cached, since an `update` seldom brings a new one."""
    rows = np.frombuffer(points).reshape(count, -1)
    return SparseGP(PLAIN_MATERN, at_points(PLAIN_MATERN, 1.0, rows, _JITTER))


class Ramps(NamedTuple):
    """Each rises by `height` from one quantile of a column to the next. All zeros give zeros."""

    slopes: tf.Tensor  # [E, R]
    offsets: tf.Tensor  # [R]
    height: tf.Tensor  # []

    def __call__(self, embedded: tf.Tensor) -> tf.Tensor:
        rises = tf.nn.bias_add(matmul(embedded, self.slopes), self.offsets)  # which fuse
        return self.height * tf.clip_by_value(rises, -0.5, 0.5)


class Smoother(NamedTuple):
    """Its basis has `F` functions: the ramps, and then the kernel at each place for a point."""

    transform: tf.Tensor  # [E, E], from the first GP's coordinates
    points: tf.Tensor  # [M, E]
    vacant: tf.Tensor  # [M], 1 at the last places, which are kept for later rows
    radius: tf.Tensor  # [], how far ordinary rows lie from their nearest point
    inverse_norm: tf.Tensor  # [], one over the rows' root mean square norm
    ramps: Ramps | None = None

    @property
    def ramp_count(self) -> int:
        return 0 if self.ramps is None else self.ramps.offsets.shape[0]

    def __call__(self, embedded: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The means `[N, T]`, and each row's distance `[N, 1]` to its nearest point."""
        rows = matmul(embedded, self.transform)
        squares = squared_distance_matrix(rows, self.points, 3, _VACANT * self.vacant[:, None])
        # The floor keeps the gradient finite on top of a point.
        scaled = tf.sqrt(tf.maximum(squares, 1e-30))
        means = matmul(three_halves(scaled), weights[self.ramp_count :])
        if self.ramps is not None:
            means += matmul(self.ramps(embedded), weights[: self.ramp_count])
        return means, tf.reduce_min(scaled, 1, keepdims=True) / 3**0.5

    def beyond(self, nearest: tf.Tensor) -> tf.Tensor:
        """How much farther from a point each row is than ordinary rows, in their typical norms."""
        return tf.nn.relu(nearest - self.radius) * self.inverse_norm

    def rounding(self) -> np.ndarray:
        """`[F, 1]`: about the most that float32 does to each function of the basis."""
        sizes = [1 + squared_norm(self.points)]
        if self.ramps is not None:
            sizes.insert(0, self.ramps.height * tf.norm(self.ramps.slopes, axis=0)[:, None])
        return _FLOAT32_STEP * np.concatenate(sizes)

    @property
    def used(self) -> np.ndarray:
        return np.asarray(self.points)[np.asarray(self.vacant) == 0]

    def holding(self, points: np.ndarray) -> "Smoother":
        capacity = len(self.vacant)
        vacant = (np.arange(capacity) >= len(points)).astype(float)
        points = pad_to(tf.constant(points), capacity, points.shape[1])
        return self._replace(points=points, vacant=tf.constant(vacant))

    def extended(self, embedded: tf.Tensor, rows: Rows) -> "Smoother":
        """Adds points beside the rows that lie far out, in up to half of the vacant places."""
        at, count = np.asarray(embedded @ self.transform), (int(np.sum(self.vacant)) + 1) // 2
        return self.holding(
            with_far_rows(self.used, rows, at, count, "smoother", float(self.radius))
        )

    def in_use(self, many_rows: bool = False) -> "Basis":
        points, ramps = self.used, None
        gp, places = _gp_at(points.tobytes(), len(points)), self.ramp_count + np.arange(len(points))
        if self.ramps is not None and (count := np.any(self.ramps.slopes, 0).sum()):
            slopes, offsets, height = self.ramps
            ramps, places = Ramps(slopes[:, :count], offsets[:count], height), np.r_[:count, places]
        return Basis(self, gp.for_many_rows() if many_rows else gp, ramps, places)


class Basis(NamedTuple):
    """The functions of a smoother that are in use, which are all that its fits need."""

    smoother: Smoother
    gp: SparseGP
    ramps: Ramps | None
    places: np.ndarray  # among all `F`

    def design(self, embedded: tf.Tensor) -> tf.Tensor:
        linear = None if self.ramps is None else self.ramps(embedded)
        return self.gp.design(embedded @ self.smoother.transform, linear)

    def without_ramps(self) -> "Basis":
        flat = self.smoother.ramps and Ramps._make(map(tf.zeros_like, self.smoother.ramps))
        places = self.places[self.places >= self.smoother.ramp_count]
        return Basis(self.smoother._replace(ramps=flat), self.gp, None, places)

    def usual_rounding(self) -> np.ndarray:
        """`Smoother.rounding` at an ordinary row, which most points are too far from to matter."""
        points, sizes = self.gp.inducing.points, self.smoother.rounding()[self.places]
        sizes[-len(points) :] *= np.sqrt(squared_norm(self.gp.basis(points)) / len(points))
        return sizes

    def placed(self, matrix: tf.Tensor) -> tf.Tensor:
        """The matrix with a row for each of the `F` functions, of zeros for those not in use."""
        size = self.smoother.ramp_count + len(self.smoother.vacant)
        return tf.scatter_nd(self.places[:, None], matrix, [size, matrix.shape[1]])

    def placed_gram(self, gram: tf.Tensor) -> tf.Tensor:
        return self.placed(tf.transpose(self.placed(gram)))

    def weights(self, coefficients: tf.Tensor) -> tf.Tensor:
        """`[F, T]`, from the coefficients of the whitened features."""
        return self.placed(self.gp.weights(coefficients))

    def coefficients(self, weights: tf.Tensor) -> tf.Tensor:
        """The inverse of `weights`."""
        whitening = self.gp.inducing.whitening
        linear, points = tf.split(tf.gather(weights, self.places), [-1, len(whitening)])
        return tf.concat([linear, tf.linalg.triangular_solve(whitening, points, lower=False)], 0)
