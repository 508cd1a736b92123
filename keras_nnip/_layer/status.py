"""Whether a head's error bars belong to the network's present weights."""

from collections.abc import MutableMapping, Sequence
from enum import IntEnum
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._core.layout import Blocks
from keras_nnip._gp.problem import Setup
from keras_nnip._graph.reading import NetworkView
from keras_nnip._inference import diagnostics
from keras_nnip._inference.schema import BLOCKS, Stamp
from keras_nnip._layer import fingerprint, settings
from keras_nnip._layer.state import Snapshot, State, Vectors
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._warnings import warn

_REMEDY = (
    "Call keras_nnip.calibrate(model, x, y), or pass callbacks=[UncertaintyCallback()] to fit."
)


class Status(IntEnum):
    READY = 0
    UNCALIBRATED = 1
    STALE = 2
    TRAINING = 3
    IN_FIT = 4  # the constant variance is what is wanted here


_PROBLEMS = {
    Status.UNCALIBRATED: f"The head is not calibrated, so it has no error bars yet. {_REMEDY}",
    Status.STALE: "The error bars are stale: the network's weights, layers or vocabularies, "
    "or the head's kernel or bounds, differ from those that the head was calibrated with, which "
    f"also ends any guarantee. {_REMEDY}",
    Status.TRAINING: "With training=True the variance is the constant 1, not an error bar. "
    "Call the model with training=False, after keras_nnip.calibrate(model, x, y).",
}


def complain(status: int, fatal: Sequence[Status] = ()) -> None:
    if problem := _PROBLEMS.get(Status(status)):
        if status in fatal:
            raise RuntimeError(problem)
        warn(problem)


class Freshness:
    """Stamps a calibration, and later compares the stamp with the models around the head.

    It never changes the head.
    """

    def __init__(self, view: NetworkView, state: State, traces: MutableMapping) -> None:
        self.view, self.state = view, state
        self.traces = traces  # of the models around the head, which a calibration outdates
        self._probed: tuple[Any, bool] = (None, False)
        # The test function of each model whose loss or metrics read the variance.
        self._scoring: dict[int, Any] = {}
        # How each model's latest `evaluate` found the head. JAX then empties all variables.
        self._evaluated: dict[int, tuple[Status, Snapshot]] = {}

    def stamped(
        self, model: keras.Layer, setup: Setup, blocks: Blocks, notes: diagnostics.Notes
    ) -> Vectors:
        """The state of a new calibration, which replaces every block."""
        stamp = Stamp(
            likelihood=list(LIKELIHOODS).index(setup.likelihood.name) + 1,
            checksum=fingerprint.checksum(model),
            ordered=1,
            float32_error=notes["float32_error"],
            rows=notes["rows"],
            probe=fingerprint.probe(self.view, setup),
            precise=fingerprint.is_precise(self.view),
            lookups=np.array(fingerprint.lookups(model)),
            settings=np.array(settings.of_layers(model, self.view.wiring)),
            bounds=settings.of_bounds(setup.bounds),
        )
        saved = {name: blocks.get(name) for name in BLOCKS}
        return self.state.packed(setup, saved | {"stamp": stamp}, notes)

    def status(self, models: Sequence[keras.Layer]) -> Status:
        """Ready if any of `models` is the one that it was calibrated in, unchanged."""
        if not tf.executing_eagerly():
            with tf.init_scope():
                return self.status(models)
        stamp, setup, _ = self.state.now()
        if setup is None:
            return Status.UNCALIBRATED
        if stamp.bounds != settings.of_bounds(setup.bounds):
            return Status.STALE
        if not any(
            fingerprint.matches(stamp, model)
            and settings.layers_agree(stamp, model, self.view.wiring)
            for model in models[::-1]
        ):
            return Status.STALE
        key = (
            np.append(stamp.probe, stamp.checksum).tobytes(),
            fingerprint.probed_attributes(self.view),
        )
        if self._probed[0] != key:
            found = fingerprint.probe(self.view, setup)
            precise = bool(stamp.precise) and fingerprint.is_precise(self.view)
            self._probed = key, fingerprint.probes_agree(stamp.probe, found, precise)
        return Status.READY if self._probed[1] else Status.STALE

    def status_in_graph(self, models: Sequence[keras.Layer]) -> tf.Tensor:
        """The same as a graph runs, without the probe. It holds the settings of its trace."""
        stamp = self.state.stamp_in_graph()
        stored, ordered = (tf.cast(number, tf.int64) for number in (stamp.checksum, stamp.ordered))
        fresh = tf.reduce_any(
            [
                (fingerprint.checksum(model, ordered) == stored)
                & settings.layers_agree(stamp, model, self.view.wiring)
                for model in models
            ]
        )
        fresh &= stamp.bounds == settings.of_bounds(next(iter(self.state.setups.values())).bounds)
        known = tf.where(fresh, int(Status.READY), int(Status.STALE))
        return tf.where(stamp.likelihood > 0, known, int(Status.UNCALIBRATED))

    def note_scoring(self, models: Sequence[keras.Layer]) -> Status:
        self._scoring |= {id(model): getattr(model, "test_function", None) for model in models}
        return Status.IN_FIT

    def evaluated(self, model: keras.Model) -> Snapshot | None:
        """The state for the model's running `evaluate`, unless it has no error bars to score."""
        status, snapshot = self._evaluated.get(id(model), (None, None))
        if status is None:
            warn(
                "evaluate used a variance of 1, since this model's `metrics` or `reset_metrics` "
                "does not call Keras' own. Have it do so, or score keras_nnip.predict(model, x)."
            )
        return snapshot if status == Status.READY else None

    def check_evaluation(self) -> None:
        """`evaluate` reuses the graph that `fit` traced, so the graph itself cannot warn."""
        if backend.is_compiling() or not (running := _private.evaluating()) or running.in_step:
            return
        model = running.model
        if running.starts:
            self._evaluated[id(model)] = self.status(_private.all_models(model)), self.state.now()
        status = self._evaluated.get(id(model), [Status.READY])[0]
        scores = self._scoring.get(id(model), ()) is model.test_function
        if scores and status != Status.READY and not running.in_fit:
            warn(
                "evaluate used a variance of 1, so the losses and metrics that read the error bars "
                f"mean nothing. {_PROBLEMS[status]}"
            )
