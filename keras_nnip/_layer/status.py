"""Whether a head's error bars belong to the network's present weights."""

import functools
import operator
from collections.abc import MutableMapping, Sequence
from enum import IntEnum

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._core.layout import Blocks
from keras_nnip._format.blocks import BLOCKS
from keras_nnip._format.stamp import Stamp, hash_of_bounds, probe_inputs
from keras_nnip._gp.problem import Setup
from keras_nnip._graph.reading import NetworkView
from keras_nnip._inference import diagnostics
from keras_nnip._layer import fingerprint
from keras_nnip._layer.state import LazyBlocks, Snapshot, State, Vectors
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._warnings import warn

_REMEDY = (
    "Call keras_nnip.calibrate(model, x, y), or pass callbacks=[UncertaintyCallback()] to fit."
)
_UNSCORED = (
    "evaluate had no error bars to score, so our metrics are NaN, and a loss that reads them is "
    "the training loss, with a variance of 1."
)


class Status(IntEnum):
    """Whether a call of a head has error bars, or why not. `_PROBLEMS` explains each."""

    READY = 0
    UNCALIBRATED = 1
    STALE = 2
    TRAINING = 3
    IN_FIT = 4  # inside a step of `fit` or `evaluate`, whose loss takes a constant variance
    MISREAD = 5
    LEFT_TRAINING = 6


_PROBLEMS = {
    Status.UNCALIBRATED: "The head is not calibrated, so it has no error bars yet. That is also so "
    f"in a file from ModelCheckpoint, which is written before calibration. {_REMEDY}",
    Status.STALE: "The error bars are stale: the network's weights, layers or vocabularies, "
    "or the head's kernel or bounds, differ from those that the head was calibrated with, which "
    f"also ends any guarantee. {_REMEDY}",
    Status.TRAINING: "With training=True there are no error bars, and only `log_prob` and "
    "losses.GaussianNLL work, with a variance of 1. Call the model with training=False, after "
    "keras_nnip.calibrate(model, x, y).",
    Status.MISREAD: "Keras has read this frame by position, and its columns are not those of the "
    "training rows in their order. Call keras_nnip.predict(model, x), which goes by their names.",
    Status.LEFT_TRAINING: "Keras ran a PyTorch module as in training, with any dropout on and "
    "running statistics moving, so the error bars do not fit this output. Call "
    "model(x, training=False), or keras_nnip.predict(model, x).",
}


def warn_of_training_loss() -> None:
    warn(
        "With training=True this loss has a variance of 1, which suits training. To score a model, "
        "call it with training=False."
    )


def require_ready(status: Status) -> None:
    """Raises unless the head has error bars.

    A trace only warns of what a later calibration would cure, and until then its graph gives NaN.
    """
    if not (problem := _PROBLEMS.get(status)):
        return
    if tf.executing_eagerly() or status not in (Status.UNCALIBRATED, Status.STALE):
        raise RuntimeError(problem)
    warn(
        f"{problem} Until then, this traced function gives NaN for them. A training loop must pass "
        "training=True."
    )


class Freshness:
    """Stamps a calibration, and later compares the stamp with the models around the head.

    It never changes the head.
    """

    def __init__(self, view: NetworkView, state: State, traces: MutableMapping) -> None:
        self.view, self.state = view, state
        self.traces = traces  # of the models around the head, which a calibration outdates
        self._probed: tuple[object, bool] = (None, False)  # what was last probed, and the verdict
        # The test function of each model whose loss or metrics read the variance.
        self._scoring: dict[int, object] = {}
        # How each model's latest `evaluate` found the head. JAX then empties all variables.
        self._evaluated: dict[int, tuple[Status, Snapshot]] = {}

    def stamped(
        self, model: keras.Layer, setup: Setup, blocks: Blocks, notes: diagnostics.Notes
    ) -> Vectors:
        """The state of a new calibration, which replaces every block."""
        inputs = probe_inputs(setup.layout.inputs)
        stamp = Stamp(
            likelihood=list(LIKELIHOODS).index(setup.likelihood.name) + 1,
            checksum=fingerprint.checksum(model),
            ordered=1,
            float32_error=notes["float32_error"],
            rows=notes["rows"],
            probe=fingerprint.probe(self.view, setup, inputs),
            precise=fingerprint.is_precise(self.view),
            lookups=np.array(fingerprint.lookups(model)),
            settings=np.array(fingerprint.settings(model, self.view.wiring)),
            bounds=hash_of_bounds(setup.bounds),
            glance=fingerprint.glance(model),
        )
        saved = {name: blocks.get(name) for name in BLOCKS}
        return self.state.packed(setup, saved | {"stamp": stamp, "probe": inputs}, notes)

    def status(self, models: Sequence[keras.Layer]) -> Status:
        """READY if one of `models` is the one that the head was calibrated in, unchanged."""
        if not tf.executing_eagerly():
            with tf.init_scope():
                return self.status(models)
        stamp, setup, vectors = self.state.now()
        if setup is None:
            return Status.UNCALIBRATED
        if stamp.bounds != hash_of_bounds(setup.bounds):
            return Status.STALE
        if not any(
            fingerprint.matches(stamp, model)
            and fingerprint.settings_agree(stamp, model, self.view.wiring)
            for model in models[::-1]
        ):
            return Status.STALE
        key = (
            np.append(stamp.probe, stamp.checksum).tobytes(),
            fingerprint.probed_attributes(self.view),
        )
        if self._probed[0] != key:
            found = fingerprint.probe(self.view, setup, LazyBlocks(setup, vectors)["probe"])
            precise = bool(stamp.precise) and fingerprint.is_precise(self.view)
            self._probed = key, fingerprint.probes_agree(stamp.probe, found, precise)
        return Status.READY if self._probed[1] else Status.STALE

    def status_in_graph(
        self, models: Sequence[keras.Layer], stamp: Stamp, thorough: bool
    ) -> tf.Tensor:
        """`status` for a running graph, which has read `stamp`. `thorough` hashes all weights."""
        traced = self.state.stamp()

        def same_weights(model: keras.Layer) -> tf.Tensor:
            if traced.glance and not thorough:
                return fingerprint.glance(model) == stamp.glance
            found = fingerprint.checksum(model, tf.cast(stamp.ordered, tf.int64))
            return found == tf.cast(stamp.checksum, tf.int64)

        # A Sequential and its own graph have the same weights.
        distinct = {tuple(map(id, model.weights)): model for model in models}.values()
        agree = (
            same_weights(m) & fingerprint.settings_agree(stamp, m, self.view.wiring)
            for m in distinct
        )
        fresh = functools.reduce(operator.or_, agree)
        fresh &= stamp.bounds == hash_of_bounds(next(iter(self.state.setups.values())).bounds)
        # A graph sees neither the vocabularies nor the probe, so it keeps the trace's verdict.
        with tf.init_scope():
            otherwise_stale = self.status(models) == Status.STALE and any(
                fingerprint.checksum(m, int(traced.ordered)) == traced.checksum for m in distinct
            )
        if otherwise_stale:
            fresh &= stamp.version != traced.version
        known = tf.where(fresh, int(Status.READY), int(Status.STALE))
        return tf.where(stamp.likelihood > 0, known, int(Status.UNCALIBRATED))

    def note_scoring(self, models: Sequence[keras.Layer]) -> Status:
        """Notes that these models' test steps read error bars, for `check_evaluation`."""
        self._scoring |= {id(model): getattr(model, "test_function", None) for model in models}
        return Status.IN_FIT

    def evaluated(self, model: keras.Model) -> Snapshot | None:
        """The state for the model's running `evaluate`, unless it has no error bars to score."""
        status, snapshot = self._evaluated.get(id(model), (None, None))
        if status is None:
            warn(
                f"{_UNSCORED} This model's `metrics` or `reset_metrics` does not call Keras' own. "
                "Have it do so, or score keras_nnip.predict(model, x)."
            )
        return snapshot if status == Status.READY else None

    def check_evaluation(self) -> None:
        """Warns if `evaluate` has no error bars to score. Its graph, traced by `fit`, cannot."""
        if backend.is_compiling() or not (running := _private.evaluating()) or running.in_step:
            return
        model = running.model
        if running.starts:
            self._evaluated[id(model)] = self.status(_private.all_models(model)), self.state.now()
        status = self._evaluated.get(id(model), [Status.READY])[0]
        scores = self._scoring.get(id(model), ()) is model.test_function
        if scores and status != Status.READY and not running.in_fit:
            warn(f"{_UNSCORED} {_PROBLEMS[status]}")
