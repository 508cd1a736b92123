"""How near a row's directions are to centres of known rows, and whether those agree on a class."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import linalg, sparse

from keras_nnip._math.centres import k_means, merged
from keras_nnip._math.directions import Place
from keras_nnip._math.kernels import matern32
from keras_nnip._math.linalg import Product

# Under `1 - cos`, it keeps float32's rounding and the gradient small on top of a centre.
_FLOOR = 1e-4
_JITTER = 1e-6
_EMPTY_GAP = 1e12


def _gaps(cosines: tf.Tensor, used: tf.Tensor) -> tf.Tensor:
    """`1 - cos`, and far more than any real gap at a slot with no centre."""
    return tf.maximum(1 - cosines, 0) + (_FLOOR + _EMPTY_GAP * (1 - used))


def soft_nearest(gaps: tf.Tensor) -> tf.Tensor:
    """`(Σ r⁻¹²)^(-1/12)` for `r² = gaps`: the least `r`, and less where several are as near."""
    least = tf.reduce_min(gaps, 1, keepdims=True)
    squares = tf.square(least / gaps)
    return tf.sqrt(least) * tf.reduce_sum(squares * tf.square(squares), 1, keepdims=True) ** (
        -1 / 12
    )


def _kernel(gaps: tf.Tensor) -> tf.Tensor:
    return matern32(gaps, tf.ones([], gaps.dtype))


class Centres(NamedTuple):
    """The `Place` of each cluster of rows, transposed."""

    inputs: tf.Tensor  # [D, C], columns of length 1
    units: tf.Tensor  # [U, C]
    size: tf.Tensor  # [1, C]
    counts: tf.Tensor  # [C], of rows; 0 at a slot with no centre

    @classmethod
    def of(cls, means: np.ndarray, counts: np.ndarray, width: int, slots: int) -> "Centres":
        """From means of places side by side, whose inputs are `width` wide."""
        spare = (0, slots - len(counts))
        *directions, size = np.split(np.pad(means.T, [(0, 0), spare]), [width, -1])
        directions = [d / np.maximum(np.linalg.norm(d, axis=0), 1e-12) for d in directions]
        return cls(*map(tf.constant, (*directions, size, np.pad(counts, spare))))

    def plus(self, rows: np.ndarray, steps: int) -> "Centres":
        """With more rows, in as many slots."""
        used, slots = np.asarray(self.counts) > 0, len(self.counts)
        old = np.vstack(self[:3]).T[used], np.asarray(self.counts)[used]
        means, counts = map(np.concatenate, zip(old, k_means(rows, 4 * slots, steps), strict=True))
        return Centres.of(*merged(means, counts, slots), len(self.inputs), slots)

    def gaps(self, place: Place, product: Product) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Half the squared distances `[N, C]`: in either direction, and in the whole place."""
        used = tf.minimum(self.counts, 1)
        inputs = _gaps(product(place.inputs, self.inputs), used)
        units = _gaps(product(place.units, self.units), used)
        return inputs, units, inputs + units + tf.square(place.size - self.size) / 2


def nearest(gaps: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_min(gaps, 1, keepdims=True))


def without_own_row(gaps: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """The mean of `n` rows is `n / (n - 1)` times as far from one of them once that has left."""
    own = tf.one_hot(tf.argmin(gaps, 1), gaps.shape[1], on_value=True, off_value=False)
    return tf.where(
        own, gaps * tf.square(tf.maximum(counts, 1) / tf.maximum(counts - 1, 1e-6)), gaps
    )


def class_means(gaps: tf.Tensor, weights: tf.Tensor, product: Product) -> tf.Tensor:
    """`μ`, `[N, classes]`: a GP's mean on one-hot labels, which falls between classes and afar."""
    return product(_kernel(gaps), weights)


def fit_class_weights(
    centres: Centres, inputs: np.ndarray, classes: sparse.csr_array, ridge: float
) -> tf.Tensor:
    """`(K_zx K_xz + ρ K_zz)⁻¹ K_zx Y`, so that `μ = k_z(x) @ weights` is a sparse GP's mean."""
    if not classes.nnz:
        return tf.zeros([len(centres.counts), classes.shape[1]], tf.float64)
    points = centres.inputs.numpy()[:, centres.counts.numpy() > 0]
    cosines = np.vstack([points.T, inputs]).astype("float32") @ points.astype("float32")
    # Float32 is twice as fast, and the ridge outweighs its rounding.
    values = _kernel(_gaps(tf.constant(cosines), tf.ones([]))).numpy().astype("float64")
    prior, cross = np.split(values, [points.shape[1]])
    system = cross.T @ cross + ridge * prior
    system[np.diag_indices_from(system)] *= 1 + _JITTER
    weights = linalg.cho_solve(linalg.cho_factor(system), (classes.T @ cross).T)
    return tf.constant(np.pad(weights, [(0, len(centres.counts) - len(weights)), (0, 0)]))
