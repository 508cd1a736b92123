"""`joint`: one Normal over many rows together."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._core.distributions import has_arrays, take
from keras_nnip._core.linalg import cast
from keras_nnip._core.rows import Query, each_column
from keras_nnip._data.calls import call
from keras_nnip._data.models import by_head, ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.reader import readings
from keras_nnip._gp.joint import correlations, joint_factor, shared_factor
from keras_nnip._inference import offsets
from keras_nnip._layer.checks import require_memory
from keras_nnip._layer.head import SparseGPHead

_COPIES_HELD = 6


def _triangular(factor: tf.Tensor) -> tf.linalg.LinearOperator:
    return tf.linalg.LinearOperatorLowerTriangular(factor, is_non_singular=True)


class JointNormal(tfp.distributions.MultivariateNormalLinearOperator):
    """A Normal whose event is the rows. It also takes targets as `fit` does, rows first."""

    def __getitem__(self, index: object) -> "JointNormal":
        if not has_arrays(index):
            return super().__getitem__(index)
        factor = take(self.scale.to_dense(), index, 2)
        return JointNormal(take(self.loc, index, 1), _triangular(factor))

    def _events(self, y: tf.Tensor) -> tf.Tensor:
        """`y` with the rows on its last axis, whichever way round it came."""
        y, (*outputs, rows) = tf.cast(y, self.dtype), self.loc.shape
        width, last = math.prod(outputs), y.shape[-1:]
        if y.shape == [rows, rows] == [width, rows] and rows > 1:
            raise ValueError(
                f"With {rows} rows and as many outputs, these targets could be either way round. "
                "Give them a first axis: y.T[None] if they are as `fit` takes them, and y[None] "
                "if they are (outputs, rows), like a sample."
            )
        fits = y.shape.num_elements() == rows * width and (width == 1 or last == [width])
        if fits and last != [rows]:
            return tf.reshape(tf.transpose(tf.reshape(y, [rows, width])), self.loc.shape)
        if y.shape.rank and not last.is_compatible_with([rows]):
            raise ValueError(
                f"The joint distribution is over {rows:,} rows of {width:,} outputs, which targets "
                f"of shape {y.shape} do not fit. Pass those of the rows that `joint` was given."
            )
        return y

    def _log_prob(self, y: tf.Tensor, **kwargs: object) -> tf.Tensor:
        return super()._log_prob(self._events(y), **kwargs)

    def _prob(self, y: tf.Tensor, **kwargs: object) -> tf.Tensor:
        return tf.exp(self._log_prob(y, **kwargs))


def _check_size(rows: int, head: SparseGPHead) -> None:
    needed = _COPIES_HELD * 8 * head._setup().layout.variances * rows**2
    require_memory(needed, f"The joint distribution of {rows:,} rows", "Pass fewer rows.")


def _distribution(
    head: SparseGPHead, queries: list[Query], centre_on_gp: bool, noise: bool
) -> JointNormal:
    setup = head._setup()
    if centre_on_gp and (setup.likelihood.takes_logits or not head._state.stamp().rows):
        raise ValueError(
            'mean="gp" needs a regression head calibrated on data. Use mean="network".'
        )
    rows = each_column(lambda *parts: tf.cast(tf.concat(parts, 0), tf.float64), *queries)
    if not all(tf.reduce_all(tf.math.is_finite(c)) for c in rows if c is not None):
        raise ValueError("Some rows of x have NaN or infinity, which would spoil all. Drop them.")
    blocks = head._state.blocks()
    answers = offsets.answers(setup, blocks, rows)
    correlation = correlations(blocks["process"], setup.family, rows)
    loc, shared = rows.mean, answers.normal.disagreement
    if centre_on_gp:
        loc, shared = rows.mean + answers.normal.offset, tf.zeros_like(shared)
        if setup.layout.full and np.any(blocks["predictive"].split.factor):
            # What wild targets add to the mean is in doubt as a whole.
            centre = setup.likelihood.predictive(**answers.parameters).mean()
            loc, shared = centre, centre - loc
    dtype, loc = queries[0].mean.dtype, tf.transpose(loc)
    one = 0 if setup.layout.outputs == 1 else slice(None)
    if setup.likelihood.takes_logits:
        sds, factor = cast(shared_factor(correlation(0), answers.normal.epistemic), dtype)
        parts = tf.linalg.LinearOperatorDiag(sds[one]), _triangular(factor)
        scale = tf.linalg.LinearOperatorComposition(parts, is_non_singular=True, is_square=True)
    else:
        factor = joint_factor(correlation, rows, answers.normal, shared, noise)
        scale = _triangular(tf.cast(factor[one], dtype))
    return JointNormal(tf.cast(loc[one], dtype), scale)


def joint(model: keras.Model, x: Any, *, mean: str = "network", noise: bool = False) -> Any:
    """A multivariate Normal over the function's values at all `N` rows of `x`.

    Its event shape is `[N]`. With `K` outputs it has the batch shape `[K]`, so it treats the
    outputs as independent: `dist.multivariate()` and `dist.total()` do not. Time steps and pixels
    count as rows. A model with several heads gives a dict, by the heads' names. Given TensorFlow's
    tensors, it has a gradient in `x`. Its `log_prob` takes samples, or targets as `fit` does.

    Args:
        model: A calibrated model.
        x: Rows, in any form that `fit` takes.
        mean: With "network" the variances are `epistemic_variance()`. "gp" centres on the mean of
            `predictive()`, which learns from `update`, and drops the distance between the two.
        noise: With True it is over new targets, as for a total across rows. Each row's noise is
            taken as independent of the others'.

    >>> joint(calibrated_model, x[:10]).sample(3, seed=(0, 0)).shape
    TensorShape([3, 10])
    """
    if mean not in ("network", "gp"):
        raise ValueError(f'`mean` must be "network" or "gp". Got {mean!r}.')
    queries: dict[SparseGPHead, list[Query]] = {head: [] for head in ready_heads(model)}
    batches = new_rows(model, (x, None, None), labelled=False)
    for head in queries:
        positions = math.prod(size or 1 for size in head._view.wiring.output.shape[1:-1])
        _check_size(positions * (batches.rows or 0), head)
    for inputs, _, _ in batches:
        for _, head, reading in readings(model, call(model, inputs)):
            queries[head].append(reading.query())
            _check_size(sum(len(query.mean) for query in queries[head]), head)
    if not all(queries.values()):
        raise ValueError("x has no rows. Pass at least one.")
    return by_head({h.name: _distribution(h, q, mean == "gp", noise) for h, q in queries.items()})
