"""The space in which the base kernel measures distance.

It stretches the directions that the network's output depends on, by the mean outer product of the
network's gradient. That hands the GP what the network learnt about which inputs matter, at the
price of a few numbers fitted to the targets where a hidden layer has thousands. An isotropic part
keeps the GP aware of the directions that the network ignores.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.arithmetic import matmul
from keras_nnip._core.devices import on_cpu
from keras_nnip._core.layout import MAX_AXES
from keras_nnip._core.linalg import add_diagonal, column_spreads, leading_axes, squared_norm
from keras_nnip._core.recipe import RECIPE

_ROUNDING = 1e-6


class Metric(NamedTuple):
    """`x → diag(stretch) axesᵀ ((x - centre) scale)`.

    Wide inputs keep `MAX_AXES` directions, and the length of the rest as one more coordinate.
    """

    centre: tf.Tensor  # [d]
    scale: tf.Tensor  # [d]
    axes: tf.Tensor  # [d, R], orthonormal
    stretch: tf.Tensor  # [E]

    def __call__(self, inputs: tf.Tensor) -> tf.Tensor:
        standard = (inputs - self.centre) * self.scale
        along = matmul(standard, self.axes)
        if self.stretch.shape[0] > self.axes.shape[1]:
            rest = tf.maximum(squared_norm(standard) - squared_norm(along), 1e-30)
            along = tf.concat([along, tf.sqrt(rest)], 1)
        return along * self.stretch


def _column_units(inputs: tf.Tensor, influence: tf.Tensor | None) -> tf.Tensor:
    """What to divide each column by. A change of a column's unit leaves the quotient as it was.

    `influence` is how far a change of 1 in each column moves the hidden units. It is None for a
    layer's outputs, which share one unit.
    """
    values = inputs.numpy()
    centred, varies = values - values.mean(0), np.ptp(values, axis=0) > 0
    sd = np.where(varies, centred.std(0), 0)
    if influence is None:
        return tf.constant(np.full_like(sd, np.sqrt(np.mean(sd**2)) or 1))
    moved = sd * influence.numpy()
    with np.errstate(divide="ignore", invalid="ignore"):
        per_move = np.nan_to_num(1 / influence.numpy(), posinf=0)
    if len(sd) > MAX_AXES:
        # A pixel that is hardly ever on should not count as much as one that varies.
        units = np.maximum(sd, np.sqrt(np.mean(moved**2)) * per_move)
    else:
        units = column_spreads(centred)
        # A constant column has no sd. It gets its own size, or the change in it that would move
        # the network as much as the others do, whichever is less.
        felt, size = moved.max() / 2 * per_move, np.abs(values[0])
        # A size too small for the network's arithmetic to notice counts as 0.
        known = np.stack([size * (size > _ROUNDING * np.where(felt > 0, felt, 1)), felt])
        units = np.where(varies, units, np.where(known > 0, known, np.inf).min(0))
    return tf.constant(np.where((units > 0) & (units < np.inf), units, 1))


def _second_moment(rows: tf.Tensor) -> tf.Tensor:
    return tf.matmul(rows, rows, transpose_a=True) / len(rows)


@on_cpu
def fit_metric(
    inputs: tf.Tensor, gradients: tf.Tensor, isotropy: float, influence: tf.Tensor | None
) -> Metric:
    """The metric `(1 - isotropy) E[g gᵀ] + isotropy I`, for the network's gradients `g`.

    Each term is scaled so that it gives the rows a mean squared norm of 1.
    """
    width, centre = inputs.shape[1], tf.reduce_mean(inputs, 0)
    narrow, scale = width <= MAX_AXES, 1 / _column_units(inputs, influence)
    standard, gradients = (inputs - centre) * scale, gradients / scale
    if narrow:
        span = tf.eye(width, dtype=inputs.dtype)
    else:
        start = tf.random.stateless_normal([width, MAX_AXES // 2], (0, 0), dtype=inputs.dtype)
        leading = [leading_axes(rows, start) for rows in (gradients, standard)]
        span = tf.linalg.qr(tf.concat(leading, 1)).q
    sensitivity = _second_moment(gradients @ span)
    size = tf.reduce_sum(sensitivity * _second_moment(standard @ span))
    if size <= 0:
        isotropy = 1.0
    even = isotropy / tf.maximum(tf.reduce_mean(squared_norm(standard)), 1e-2)
    metric = add_diagonal((1 - isotropy) * tf.math.divide_no_nan(sensitivity, size), even)
    if narrow:
        # The network learnt nothing of a constant column, such as an unseen category's one-hot.
        is_constant = np.ptp(inputs, axis=0) == 0
        metric = add_diagonal(metric, RECIPE.first_gp.constant_stretch**2 * is_constant)
    squares, directions = tf.linalg.eigh(metric)
    squares = tf.maximum(squares if narrow else tf.concat([squares, [even]], 0), even)
    return Metric(centre, scale, span @ directions, tf.sqrt(squares))
