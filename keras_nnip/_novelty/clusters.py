"""Clusters of known rows: how near a row is to them, and whether they agree on its class."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.blends import BLENDED_ROWS, blends
from keras_nnip._core.distances import distances, nearest_rows
from keras_nnip._core.linalg import pad_to
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._gp.inducing import at_points
from keras_nnip._gp.kernels import PLAIN_MATERN, matern32
from keras_nnip._gp.sparse import Solver, SparseGP, Sums

# Added to `1 - cos`. It keeps rounding errors and the gradient small on top of a centre.
_FLOOR = 1e-4
_EMPTY_GAP = 1e12


class Directions(NamedTuple):
    """Rows as unit vectors, and their lengths."""

    inputs: tf.Tensor  # [N, D], the direction of the kernel's inputs
    units: tf.Tensor  # [N, U], that of the hidden units
    size: tf.Tensor  # [N, 1], the log of the inputs' length

    @classmethod
    def split(cls, side_by_side: np.ndarray, width: int) -> "Directions":
        """Undoes `np.hstack`, for inputs that are `width` wide."""
        return cls(*map(tf.constant, np.split(side_by_side, [width, -1], 1)))


def _means(
    rows: np.ndarray, counts: np.ndarray, cluster: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the count of each cluster that has rows."""
    cluster = np.unique(cluster, return_inverse=True)[1]
    members = sparse.csr_array((counts, (cluster, np.arange(len(rows)))))
    totals = members.sum(1)
    return members @ rows / totals[:, None], totals


def k_means(rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` centres and their counts, by Lloyd's steps from the first of the rows."""
    rough, centres, counts = rows.astype("float32"), rows[:count], np.ones(len(rows))
    totals = counts
    for _ in range(RECIPE.novelty.lloyd_steps if len(rows) > count else 0):
        at = centres.astype("float32")
        nearest = np.argmax(rough @ at.T - np.sum(at**2, 1) / 2, 1)
        centres, totals = _means(rows, counts, nearest)
    return centres, totals


def summarised(
    rows: Rows, directions: np.ndarray, count: int, reach: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`k_means`, with a blend in place of each centre that would show its few rows."""
    centres, counts = k_means(directions, count)
    if len(few := np.flatnonzero(counts < BLENDED_ROWS)):
        members = nearest_rows(centres[few], directions, 1, among=False)[:, 0]
        centres = np.array(centres)
        centres[few] = blends(rows, directions, members, "centres", reach)
    return centres, counts


def merged(centres: np.ndarray, counts: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `most` centres. The closest merge first, so a lone row far from all stays one."""
    if len(centres) <= most:
        return centres, counts
    tree = hierarchy.ward(distance.squareform(distances(centres, centres), checks=False))
    return _means(centres, counts, hierarchy.fcluster(tree, most, "maxclust"))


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


class Centres(NamedTuple):
    """The `Directions` of each cluster of rows, transposed."""

    inputs: tf.Tensor  # [D, C], columns of length 1
    units: tf.Tensor  # [U, C]
    size: tf.Tensor  # [1, C]
    counts: tf.Tensor  # [C], of rows; 0 at a slot with no centre

    @classmethod
    def of(cls, means: np.ndarray, counts: np.ndarray, width: int, slots: int) -> "Centres":
        """From means of `Directions` laid side by side, whose inputs are `width` wide."""
        spare = (0, slots - len(counts))
        *directions, size = np.split(np.pad(means.T, [(0, 0), spare]), [width, -1])
        directions = [d / np.maximum(np.linalg.norm(d, axis=0), 1e-12) for d in directions]
        return cls(*map(tf.constant, (*directions, size, np.pad(counts, spare))))

    def plus(self, new: tuple[np.ndarray, np.ndarray]) -> "Centres":
        """With `new` means and their counts, merged so that the number of slots stays the same."""
        used, slots = np.asarray(self.counts) > 0, len(self.counts)
        old = np.vstack(self[:3]).T[used], np.asarray(self.counts)[used]
        means, counts = map(np.concatenate, zip(old, new, strict=True))
        return Centres.of(*merged(means, counts, slots), len(self.inputs), slots)

    def gaps(self, directions: Directions) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Half the squared distances `[N, C]`: of the inputs, of the units, and of all."""
        used = tf.minimum(self.counts, 1)
        inputs = _gaps(matmul(directions.inputs, self.inputs), used)
        units = _gaps(matmul(directions.units, self.units), used)
        return inputs, units, inputs + units + tf.square(directions.size - self.size) / 2


def nearest(gaps: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_min(gaps, 1, keepdims=True))


def without_own_row(gaps: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """The mean of `n` rows is `n / (n - 1)` times as far from one of them once that has left."""
    own = tf.one_hot(tf.argmin(gaps, 1), gaps.shape[1], on_value=True, off_value=False)
    return tf.where(
        own, gaps * tf.square(tf.maximum(counts, 1) / tf.maximum(counts - 1, 1e-6)), gaps
    )


def class_means(gaps: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """`μ`, `[N, classes]`: a GP's mean on one-hot labels, small between classes and far away."""
    return matmul(matern32(gaps, 1.0), weights)


def fit_class_weights(centres: Centres, inputs: np.ndarray, classes: sparse.csr_array) -> tf.Tensor:
    """The weights of `class_means`, with the centres as the GP's points."""
    if not classes.nnz:
        return tf.zeros([len(centres.counts), classes.shape[1]], tf.float64)
    points = centres.inputs.numpy()[:, centres.counts.numpy() > 0]
    gp = SparseGP(PLAIN_MATERN, at_points(PLAIN_MATERN, 1.0, points.T)).for_many_rows()
    design = gp.design(tf.constant(inputs))
    sums = gp.finished(Sums.of(design, classes.toarray(), tf.ones_like(design[:, :1])))
    weights = gp.weights(
        Solver(sums.gram).solve(sums.cross, np.array([RECIPE.novelty.class_ridge]))
    )
    return pad_to(weights, len(centres.counts), classes.shape[1])
