"""A second GP, of which only means are used. It gives `predictive()` its own centre.

A mean costs one product with a vector, so it affords more points than the variance does. Its
kernel is a Matérn-3/2. A regression adds a term for each column on its own, as ramps between the
column's quantiles, which follow steps and seasons that are too fine for the points.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg
from scipy.linalg import lapack

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.distances import distances, farthest, squared_distance_matrix
from keras_nnip._core.layout import MAX_AXES, Entry, Layout
from keras_nnip._core.linalg import squared_norm

_JITTER = 1e-8
_FLOAT32_STEP = 1.2e-7
# The squared distance to a place that holds no point.
_VACANT = 1e12
_MOST_WEIGHTS = 2**18
_MOST_RAMPS = 256
_STRIP = 128  # rows, whose kernel values stay in the cache over their several passes
ROOT_THREE = 3**0.5


def point_count(layout: Layout) -> int:
    """Fewer than were asked for where many outputs make the weights large."""
    return min(layout.smoother_points, max(_MOST_WEIGHTS // layout.outputs, 8))


def ramp_count(layout: Layout) -> int:
    """Wide inputs are read along directions, which are no columns."""
    return min(point_count(layout) // 3, _MOST_RAMPS) if 0 < layout.coordinates <= MAX_AXES else 0


def _matern(scaled: Any, exp: Callable[[Any], Any] = tf.exp) -> Any:
    """Matérn-3/2: `(1 + √3 r) exp(-√3 r)`, from `√3 r`."""
    return (1 + scaled) * exp(-scaled)


@lru_cache(maxsize=2)
def _whitening(points: bytes, count: int) -> np.ndarray:
    """`L⁻ᵀ`, for `K_zz = L Lᵀ`. It is remembered, since an `update` seldom brings a new point."""
    rows = np.frombuffer(points).reshape(count, -1)
    gram = _matern(ROOT_THREE * distances(rows, rows), np.exp) + _JITTER * np.eye(count)
    return lapack.dtrtri(linalg.cholesky(gram))[0]


class Ramps(NamedTuple):
    """Each rises by `height` from one quantile of a column to the next. All zeros give zeros."""

    slopes: tf.Tensor  # [E, R]
    offsets: tf.Tensor  # [R]
    height: tf.Tensor  # []

    def __call__(self, embedded: tf.Tensor) -> tf.Tensor:
        return self.height * tf.clip_by_value(
            matmul(embedded, self.slopes) + self.offsets, -0.5, 0.5
        )


class Smoother(NamedTuple):
    """Its basis has `F` functions: the ramps, and then the kernel at each place for a point."""

    transform: tf.Tensor  # [E, E], from the first GP's coordinates
    points: tf.Tensor  # [M, E]
    vacant: tf.Tensor  # [M], 1 at the last places, which are kept for later rows
    radius: tf.Tensor  # [], how far ordinary rows lie from their nearest point
    inverse_norm: tf.Tensor  # [], one over the rows' root mean square norm
    ramps: Ramps | None = None

    @classmethod
    def entries(cls, layout: Layout, ramps: int = 0) -> "Smoother":
        m, e = point_count(layout), layout.coordinates
        parts = (
            Entry("ramps.slopes", e, ramps),
            Entry("ramps.offsets", ramps),
            Entry("ramps.height"),
        )
        return cls(
            transform=Entry("smoother.transform", e, e),
            points=Entry("smoother.points", m, e),
            vacant=Entry("smoother.vacant", m),
            radius=Entry("smoother.radius"),
            inverse_norm=Entry("smoother.unit"),
            ramps=Ramps(*parts) if ramps else None,
        )

    @property
    def ramp_count(self) -> int:
        return 0 if self.ramps is None else self.ramps.offsets.shape[0]

    def __call__(self, embedded: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The means `[N, T]`, and each row's distance `[N, 1]` to its nearest point."""
        rows = matmul(embedded, self.transform)
        squares = squared_distance_matrix(rows, self.points, 3, _VACANT * self.vacant[:, None])
        # The floor keeps the gradient finite on top of a point.
        scaled = tf.sqrt(tf.maximum(squares, 1e-30))
        means = matmul(_matern(scaled), weights[self.ramp_count :])
        if self.ramps is not None:
            means += matmul(self.ramps(embedded), weights[: self.ramp_count])
        return means, tf.reduce_min(scaled, 1, keepdims=True) / ROOT_THREE

    def beyond(self, nearest: tf.Tensor) -> tf.Tensor:
        """How much farther that is than for ordinary rows, in the rows' typical norms."""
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
        return self._replace(
            points=tf.constant(padded(points, capacity)), vacant=tf.constant(vacant)
        )

    def extended(self, embedded: np.ndarray) -> "Smoother":
        """With points on the rows that lie beyond the ordinary ones, in half the vacant places."""
        free = int(np.sum(self.vacant))
        rows = embedded @ np.asarray(self.transform)
        return self.holding(farthest(rows, self.used, (free + 1) // 2, float(self.radius)))

    def features(self, embedded: np.ndarray) -> np.ndarray:
        """The ramps, and `k_z L⁻ᵀ`. Points that are added later leave these columns alone."""
        points, rows = self.used, embedded @ np.asarray(self.transform)
        kernel = np.empty((len(rows), len(points)))
        for strip in (slice(start, start + _STRIP) for start in range(0, len(rows), _STRIP)):
            kernel[strip] = _matern(ROOT_THREE * distances(rows[strip], points), np.exp)
        whitened = kernel @ _whitening(points.tobytes(), len(points))
        if self.ramps is None:
            return whitened
        slopes, offsets, height = map(np.asarray, self.ramps)
        return np.c_[height * np.clip(embedded @ slopes + offsets, -0.5, 0.5), whitened]

    def weights(self, coefficients: np.ndarray) -> np.ndarray:
        """`[F, T]`: those of the basis, from those of the `features`."""
        points, ramps = self.used, self.ramp_count
        on_points = _whitening(points.tobytes(), len(points)) @ coefficients[ramps:]
        return padded(np.r_[coefficients[:ramps], on_points], ramps + len(self.vacant))


def padded(matrix: np.ndarray, rows: int) -> np.ndarray:
    return np.pad(matrix, [(0, rows - len(matrix)), (0, 0)])
