"""`joint`."""

import math
from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._data.batches import Batches
from keras_nnip._data.models import batch_size_for, ready_heads
from keras_nnip._data.reader import read_outputs
from keras_nnip._layer.checks import require_memory
from keras_nnip._layer.engine import Engine, Reading
from keras_nnip._math.joint import joint_factor

_COPIES_HELD = 6


def _check_size(rows: int, engine: Engine) -> None:
    matrices = engine.outputs if engine.likelihood() == "gaussian" else 1
    needed = _COPIES_HELD * 8 * matrices * rows**2
    require_memory(needed, f"The joint distribution of {rows:,} rows", "Pass fewer rows.")


def _distribution(engine: Engine, readings: list[Reading], centre_on_gp: bool) -> Any:
    likelihood = engine.likelihood()
    if centre_on_gp and (likelihood != "gaussian" or not engine.state.summary().rows):
        raise ValueError(
            'mean="gp" needs a regression head calibrated on data. Use mean="network".'
        )
    columns = zip(
        *((r.inputs, r.units, tf.reshape(r.mean, [-1, engine.outputs])) for r in readings),
        strict=True,
    )
    inputs, units, mean = (tf.cast(tf.concat(column, 0), tf.float64) for column in columns)
    model, family = engine.state.model(likelihood, tf.float64), engine.recipe(likelihood).family
    shift, factor = joint_factor(
        model, family, inputs, units, mean[:, : len(model.scaling.cap)], centre_on_gp
    )
    if not tf.reduce_all(tf.math.is_finite(factor)):
        raise ValueError("Some rows of x have NaN or infinity, which would spoil all. Drop them.")
    dtype, loc = readings[0].mean.dtype, tf.transpose(mean) + shift
    if engine.outputs == 1:
        loc, factor = loc[0], factor[0]
    scale = tf.linalg.LinearOperatorLowerTriangular(tf.cast(factor, dtype), is_non_singular=True)
    return tfp.distributions.MultivariateNormalLinearOperator(tf.cast(loc, dtype), scale)


def joint(model: keras.Model, x: Any, *, mean: str = "network") -> Any:
    """A multivariate Normal over the function's values, without noise, at all `N` rows of `x`.

    Its event shape is `[N]`. With `K` outputs it has the batch shape `[K]`. Time steps and pixels
    count as rows. A model with several heads gives a dict, by the heads' names.

    Args:
        model: A calibrated model.
        x: Rows, in any form that `fit` takes.
        mean: With "network" the variances are `epistemic_variance()`. "gp" centres on the GP's own
            mean, which learns from `update`, and drops the term for the distance between the two.

    >>> joint(calibrated_model, x[:10]).sample(3, seed=(0, 0)).shape
    TensorShape([3, 10])
    """
    if mean not in ("network", "gp"):
        raise ValueError(f'`mean` must be "network" or "gp". Got {mean!r}.')
    readings: dict[Any, list[Reading]] = {head: [] for head in ready_heads(model)}
    batches = Batches((x, None, None), batch_size_for(model, None), None, once=True)
    for head in readings:
        positions = math.prod(size or 1 for size in head._engine.wiring.output.shape[1:-1])
        _check_size(positions * (batches.rows or 0), head._engine)
    for inputs, _, _ in batches:
        for _, head, reading in read_outputs(model, inputs)[1]:
            readings[head].append(reading)
            _check_size(sum(len(r.inputs) for r in readings[head]), head._engine)
    if not all(readings.values()):
        raise ValueError("x has no rows. Pass at least one.")
    found = {h.name: _distribution(h._engine, r, mean == "gp") for h, r in readings.items()}
    return found if len(found) > 1 else found.popitem()[1]
