"""The GP side of a built head: it links the wiring and the state to the mathematics."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._graph.subgraph import always_training
from keras_nnip._graph.wiring import Wiring
from keras_nnip._layer import freshness, options
from keras_nnip._layer.choices import Choices
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.freshness import Status
from keras_nnip._layer.likelihood import LossKind
from keras_nnip._layer.report import grave_warnings
from keras_nnip._layer.state import State
from keras_nnip._math import fit
from keras_nnip._math.features import UNIT_SHARE, Network
from keras_nnip._math.layout import Calibration
from keras_nnip._math.linalg import product_for_this_machine
from keras_nnip._math.rows import Sample
from keras_nnip._math.summary import summarise

_FLOAT32_TOLERANCE = 1e-3
_REFRESHING = threading.RLock()


class Reading(NamedTuple):
    """One call of a head. Positions in time or space are rows of `inputs` and `units`."""

    output: tf.Tensor  # [..., K], what the network returns
    mean: tf.Tensor  # [..., K], the same or its logits, in float32 at least
    inputs: tf.Tensor  # [N, d]
    units: tf.Tensor  # [N, H]
    mask: tf.Tensor | None  # [...], False at padding


def _widened(tensor: Any) -> tf.Tensor:
    tensor = keras.ops.convert_to_tensor(tensor, sparse=False)
    return (
        tf.convert_to_tensor(tensor) if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)
    )


def _flattened(value: tf.Tensor, row_shape: tuple[int, ...]) -> tf.Tensor:
    # A recurrent or pooling network takes any length, which the kernel does not.
    if row_shape and not value.shape[-len(row_shape) :].is_compatible_with(row_shape):
        raise ValueError(
            f"The head was built for rows of shape {row_shape}, and got a batch of shape "
            f"{value.shape}. Pass that size, or put None in keras.Input for a size that varies."
        )
    return tf.reshape(value, [-1, int(np.prod(row_shape))])


def _spread_like(part: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    """A scalar, or `[N, 1]` or `[N, K]`, in the shape and dtype of `mean`."""
    if part.shape.rank and mean.shape.rank != 2:
        part = tf.reshape(part, tf.concat([tf.shape(mean)[:-1], [part.shape[-1]]], 0))
    part = tf.cast(part, mean.dtype)
    return part if part.shape[-1:] == mean.shape[-1:] else part + tf.zeros_like(mean)


def _trained_weights(model: keras.Layer) -> list[keras.Variable]:
    """A frozen base was trained elsewhere, but a model frozen whole was trained on these rows."""
    return model.trainable_weights or freshness.network_weights(model)


def _size(weights: Sequence[keras.Variable]) -> int:
    return sum({id(w): int(np.prod(w.shape)) for w in weights}.values())


class Engine:
    def __init__(self, choices: Choices, wiring: Wiring, state: State, readout: Any) -> None:
        self.choices, self.wiring, self.state, self.readout = choices, wiring, state, readout
        self.outputs: int = readout.units if readout else wiring.output.shape[-1]
        self.unit_share = UNIT_SHARE
        # Compiled functions of the models around this head, which should die with it.
        self.compiled: dict[Any, Any] = {}

    def recipe(self, likelihood: str) -> fit.Recipe:
        choices = self.choices
        assert choices.kernel is not None and choices.num_points is not None
        family, points = choices.kernel._family(), choices.num_points
        return fit.Recipe(
            choices.method, likelihood, family, points, choices.noise, self.unit_share
        )

    def likelihood(self, models: Sequence[keras.Model] = ()) -> str:
        known = self.choices.likelihood or self.state.likelihood
        losses = [getattr(model, "loss", None) for model in models if not known]
        return known or next(
            filter(None, (LossKind.of(loss).likelihood for loss in losses)), "gaussian"
        )

    def output(self, taps: Sequence[tf.Tensor]) -> tf.Tensor:
        return self.readout(taps[0]) if self.readout else taps[0]

    def read(self, taps: Sequence[tf.Tensor]) -> Reading:
        _, units, logits, *sources = taps[: len(self.wiring.taps)]
        mask = _private.mask_of(taps[-1 if len(taps) > len(self.wiring.taps) else 0])
        mean = output = self.output(taps)
        if self.wiring.squash and self.choices.likelihood != "gaussian":
            mean = self.wiring.fused_logits(units, output) if self.wiring.fused else logits
        leading, mean = len(self.wiring.output.shape) - 1, _widened(mean)
        columns = [
            _flattened(tf.cast(_widened(value), mean.dtype), source.shape[leading:])
            for value, source in zip(sources, self.wiring.graph.sources, strict=True)
        ]
        units = tf.reshape(_widened(units), [-1, self.state.layout.units])
        return Reading(output, mean, tf.concat(columns, 1), units, mask)

    def network(self, model: keras.Layer) -> Network:
        def run(inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            reading = self.read(self.wiring.run(inputs))
            mean = tf.reshape(reading.mean, [-1, self.outputs])
            return tf.cast(reading.units, tf.float64), tf.cast(mean, tf.float64)

        slope = self.wiring.relu_slope
        relu = None if slope is None else (self.wiring.relu_weights(), slope)
        parameters = _size([*_trained_weights(model), *self._visible_weights()])
        trained = set(map(id, _trained_weights(model)))
        slots = [
            slot._replace(learnt=any(id(w) in trained for w in table.weights))
            for slot, table in zip(self.wiring.slots, self.wiring.tables, strict=True)
        ]
        return Network(run, self.wiring.raw, parameters, relu, slots)

    def _visible_weights(self) -> list[keras.Variable]:
        return [*self.wiring.graph.weights, *(self.readout.weights if self.readout else [])]

    def unchecked_parameters(self, model: keras.Layer, likelihood: str) -> int:
        """How many trained weights shape the features that the GP takes on trust."""
        if likelihood != "gaussian" or (self.wiring.raw and self.choices.method == "full"):
            return 0
        visible = set(map(id, self._visible_weights())) if self.choices.method == "full" else set()
        return _size([w for w in _trained_weights(model) if id(w) not in visible])

    def status(self, models: Sequence[keras.Layer]) -> tf.Tensor:
        calibrated = self.state.value("likelihood") > 0
        return freshness.status_of(calibrated, self.state.value("checksum"), models)

    def present_status(self, models: Sequence[keras.Layer]) -> int:
        """The status now, even while tracing. A "weights" head with no data keeps itself ready."""
        with tf.init_scope(), _private.uncast_weights():
            status = int(self.status(models))
            needs_no_data = self.choices.method == "weights" and not self.state.value(
                "summary.rows"
            )
            if status == Status.READY or not needs_no_data:
                return status
            with _REFRESHING:
                if int(self.status(models)) != Status.READY:
                    self.calibrate_from_weights(models[-1], self.likelihood(models))
            return Status.READY

    def calibrate_from_weights(self, model: keras.Layer, likelihood: str) -> None:
        recipe, network = self.recipe(likelihood), self.network(model)
        rows = fit.stand_in_rows(recipe, network, self.state.layout.inputs)
        fitted, statistics = fit.fit_from_weights(recipe, network, rows)
        summary = summarise(recipe, fitted, Sample(rows, 0), None)
        checksum = freshness.checksum(freshness.network_weights(model))
        calibration = Calibration(fitted, statistics, summary)
        self.state.assign(self.state.values_for(calibration, likelihood, checksum))
        for message in grave_warnings(summary, "weights"):
            freshness.warn(message)

    @property
    def float32_suffices(self) -> bool:
        """Whether calibration showed that it does. A user's kernel has no guard against TF32."""
        with tf.init_scope():
            error = float(self.state.value("summary.float32_error"))
        built_in = self.recipe("gaussian").family.profile is not None
        return built_in and 0 < error < _FLOAT32_TOLERANCE

    def _spread(self, reading: Reading, likelihood: str) -> list[tf.Tensor]:
        """Epistemic variance, noise variance, novelty and temperature."""
        chosen, family = options.current(), self.recipe(likelihood).family
        dtype = chosen.dtype or (reading.mean.dtype if self.float32_suffices else tf.float64)
        product = (
            (chosen.product or product_for_this_machine()) if dtype == tf.float32 else tf.matmul
        )
        model = (self.state.frozen_model if chosen.frozen else self.state.model)(likelihood, dtype)
        mean = tf.reshape(reading.mean, [-1, self.outputs])[:, : model.scaling.cap.shape[0]]
        inputs, units, mean = (tf.cast(t, dtype) for t in (reading.inputs, reading.units, mean))
        moments = model.moments(family, inputs, units, mean, product)
        flat = [moments.epistemic, moments.noise, moments.novelty, model.scaling.temperature]
        return [_spread_like(part, reading.mean) for part in flat]

    def _status_of_call(self, training: bool, callers: _private.Callers) -> Any:
        """A number if it is known by now, else a tensor that the graph works out as it runs."""
        models, methods = callers.models, callers.methods if training else callers.own_methods
        if callers.building or ("train_step" in methods and models[0].trainable_weights):
            return Status.IN_FIT
        if training and options.current().reading:
            names = ", ".join(map(repr, always_training(self.wiring.output))) or "a layer"
            raise ValueError(
                f"The model calls {names} with training=True, as for MC dropout, so it has no one "
                "prediction to put error bars on. Build it without that, and load the weights."
            )
        if training or options.current().reading:
            return Status.TRAINING
        if options.current().frozen:
            return Status.READY
        return self.present_status(models) if tf.executing_eagerly() else self.status(models)

    def distribution(
        self, reading: Reading, training: bool, callers: _private.Callers
    ) -> PredictiveNormal:
        models, methods = callers.models, callers.methods
        likelihood, zeros = self.likelihood(models), tf.zeros_like(reading.mean)
        status = self._status_of_call(training, callers)
        known, testing = isinstance(status, int), "test_step" in methods
        spread = constant = [zeros, zeros + 1, zeros, zeros + 1]
        if not known or status in (Status.READY, Status.STALE):
            spread = self._spread(reading, likelihood)
        if not known or testing:
            # One graph serves `fit`'s validation, and `evaluate` before and after calibration.
            usable = status == Status.READY if testing else self.state.value("likelihood") > 0
            spread = [tf.where(usable, a, b) for a, b in zip(spread, constant, strict=True)]
        epistemic, noise, novelty, temperature = spread
        output, code = tf.cast(reading.output, zeros.dtype), tf.convert_to_tensor(status + 0)
        dist = PredictiveNormal(
            reading.mean, output, epistemic, noise, novelty, temperature, code, likelihood
        )
        if testing and ("fit" in methods or "evaluate" not in methods):
            dist._status_now = lambda: Status.IN_FIT
        else:
            dist._status_now = (lambda: status) if known else (lambda: self.present_status(models))
        _private.copy_annotations(reading.output, dist, logits=reading.output.dtype == zeros.dtype)
        return dist
