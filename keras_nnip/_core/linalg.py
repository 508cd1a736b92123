"""Small pieces of linear algebra."""

from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.types import Array

_GRAM_BLOCK = 256
Arrays = TypeVar("Arrays", bound=tuple)


def squared_norm(rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(rows), -1, keepdims=True)


def add_diagonal(matrix: tf.Tensor, diagonal: tf.Tensor | float) -> tf.Tensor:
    return tf.linalg.set_diag(matrix, tf.linalg.diag_part(matrix) + diagonal)


def gram_matrix(features: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """`Φᵀ diag(w) Φ`. TensorFlow has no symmetric product, so it takes the lower blocks alone."""
    width = features.shape[1]
    count = 1 if (features.shape[0] or 0) < width else max(round(width / _GRAM_BLOCK), 1)
    blocks = tf.split(features, [len(part) for part in np.array_split(range(width), count)], 1)
    lower = [
        [tf.matmul(weighted, right, transpose_a=True) for right in blocks[: i + 1]]
        for i, weighted in enumerate(weights * block for block in blocks)
    ]
    upper = [[tf.transpose(row[i]) for row in lower[i + 1 :]] for i in range(count)]
    return tf.concat([tf.concat(a + b, 1) for a, b in zip(lower, upper, strict=True)], 0)


def whitener(matrix: tf.Tensor) -> tf.Tensor:
    """`W` with `W Wᵀ = matrix⁻¹`, from one Cholesky factor."""
    factor = tf.linalg.LinearOperatorLowerTriangular(tf.linalg.cholesky(matrix))
    return tf.transpose(factor.solve(tf.eye(tf.shape(matrix)[0], dtype=matrix.dtype)))


def pad_to(tensor: tf.Tensor, *shape: int) -> tf.Tensor:
    """Fills up with zeros, since the layer's weights have fixed shapes."""
    return tf.pad(tensor, [(0, want - has) for want, has in zip(shape, tensor.shape, strict=True)])


def cast(structure: Any, dtype: tf.DType) -> Any:
    """The same nested structure, with each array as a tensor of that dtype. None stays None."""
    return tf.nest.map_structure(
        lambda leaf: (
            None if leaf is None else tf.cast(tf.convert_to_tensor(leaf, None, dtype), dtype)
        ),
        structure,
    )


def leading_axes(rows: Array, start: Array) -> tf.Tensor:
    """About the top right singular vectors, by subspace iteration from the columns of `start`."""
    for _ in range(RECIPE.common.rounds):
        start = tf.linalg.qr(tf.matmul(rows, tf.matmul(rows, start), transpose_a=True)).q
    return start


def column_spreads(centred: np.ndarray) -> np.ndarray:
    """Each column's sd, or its largest value over the recipe's reach if that is more.

    By its sd alone, a rare one-hot column would put its rows far from all others.
    """
    return np.maximum(centred.std(0), np.abs(centred).max(0) / RECIPE.first_gp.column_reach)


def with_columns(whole: Arrays, part: Arrays, columns: np.ndarray) -> Arrays:
    """The named tuple `whole`, with those `columns` of each array replaced by `part`'s."""
    arrays = [np.array(array) for array in whole]
    for array, own in zip(arrays, part, strict=True):
        array[..., columns] = own
    return type(whole)(*arrays)
