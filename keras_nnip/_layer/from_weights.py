"""Calibration with no data, which only the method "weights" allows."""

import threading
from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._conformal import guarantees
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._inference import diagnostics, steps
from keras_nnip._layer.state import Vectors, commit
from keras_nnip._layer.status import Freshness, Status

_CALIBRATING = threading.RLock()


def calibration(
    freshness: Freshness, model: keras.Layer, setup: Setup
) -> tuple[Vectors, list[str]]:
    """The state and the warnings of a calibration with no data, for `commit`."""
    freshness.traces.clear()
    state = freshness.state
    with _private.uncast_weights():
        network = freshness.view.within(model, setup)._replace(unchecked_parameters=0)
        sample = steps.stand_in_sample(network, setup.layout.inputs)
        problem = Problem(setup, network, sample)
        blocks = steps.fit_from_weights(problem)
        notes = diagnostics.summarise(problem, blocks)
        ended = guarantees.ending(state.blocks(), "calibrate") if state.setup else []
        return freshness.stamped(model, setup, blocks, notes), [*notes["warnings"], *ended]


def refreshed(freshness: Freshness, models: Sequence[keras.Layer], setup: Setup) -> Status:
    """The status, once a "weights" head that has seen no rows has caught up with the network."""
    status = freshness.status(models)
    if status == Status.READY or setup.method != "weights" or freshness.state.stamp().rows:
        return status
    with _CALIBRATING, tf.init_scope():
        if freshness.status(models) != Status.READY:  # Another thread may have done it.
            vectors, warnings = calibration(freshness, models[-1], setup)
            commit({freshness.state: vectors}, warnings)
        return freshness.status(models)
