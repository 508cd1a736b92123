"""What our loss and metrics score: errors and their sds, as native tensors.

Where JAX and PyTorch need a head's plain output, a tag on it leads back to the error bars.
"""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._core.distributions import align
from keras_nnip._core.types import Distribution
from keras_nnip._graph.reading import Signals
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.evaluation import Evaluation
from keras_nnip._layer.status import Freshness, Status
from keras_nnip._private import Phase


class PlainCall:
    """A call of a head that returns no distribution."""

    def __init__(self, freshness: Freshness, signals: Signals) -> None:
        self.freshness, self.signals = freshness, signals
        self._stddev: object = None

    def output(self) -> object:
        """The network's output, tagged with this call."""
        # A copy, since a tensor that held itself would keep its memory until a garbage collection.
        output = keras.ops.copy(self.freshness.view.picked(self.signals.output))
        return _private.tagged(output, self)

    @staticmethod
    def behind(output: object) -> "PlainCall | None":
        return _private.tag_of(output)

    def stddev(self, model: keras.Model, like: Any) -> object:
        """The sd as a native tensor shaped `like` that, inside a step of the model's `evaluate`.

        It is NaN without error bars. A compiled step looks the state up each time that it runs.
        """
        freshness = self.freshness

        def function(signals: Signals) -> tf.Tensor:
            if (snapshot := freshness.evaluated(model)) is None or snapshot.setup is None:
                return tf.fill(like.shape, math.nan)
            reading = freshness.view.read(signals, snapshot.setup.likelihood)
            call = Evaluation(
                freshness, snapshot.setup, reading, [], status=Status.READY, snapshot=snapshot
            )
            return PredictiveNormal._of(call).stddev()

        if self._stddev is None:
            freshness.note_scoring([model])
            self._stddev = backend.from_step(function, like, self.signals)
        return self._stddev


def _mean_and_sd(dist: Distribution, for_loss: bool) -> tuple[tf.Tensor, tf.Tensor]:
    if not isinstance(dist, PredictiveNormal):
        return dist.mean(), dist.stddev()
    if for_loss:
        scored = dist._as_loss()
        return scored.loc, scored.scale
    dist._source.status_when_asked()  # This tells `evaluate` that its step reads error bars.
    normal = dist._unchecked_part("normal")
    return dist.loc, dist._if_ready(dist._whole(tf.sqrt(normal["epistemic"] + normal["noise"])))


def errors(y_true: object, y_pred: object, for_loss: bool) -> tuple[Any, Any, Any]:
    """The errors, their sds, and whether each target is known. If it is NaN, its error is 0.

    While a head has no error bars, a metric's sd is NaN, and a loss trains on an sd of 1. The sd is
    None for a plain tensor outside Keras' steps.
    """
    target, mean, sd = _compared(y_true, y_pred, for_loss)
    if tuple(target.shape[-1:]) == (2,) and tuple(mean.shape[-1:]) == (1,):
        raise ValueError(
            "These targets are 2 wide, and the output is 1 wide. For censored ones, train with "
            "losses.CensoredNLL, and score with keras_nnip.audit."
        )
    known = ops.logical_not(ops.isnan(target))
    return ops.where(known, target - mean, 0.0), sd, known


def _compared(y_true: object, y_pred: object, for_loss: bool) -> tuple[Any, Any, Any]:
    """The targets, the means and the sds, from a distribution or from a plain output."""
    if hasattr(y_pred, "stddev"):
        mean, sd = _mean_and_sd(y_pred, for_loss)
        target, mean, sd = map(backend.from_tf, (align(backend.readable(y_true), mean), mean, sd))
        if isinstance(y_pred, PredictiveNormal) and (output := y_pred._followed) is not None:
            mean = mean + (output - ops.stop_gradient(output))  # for the native gradient
        return target, mean, sd
    mean = ops.convert_to_tensor(y_pred)
    mean = mean if ops.dtype(mean) == "float64" else ops.cast(mean, "float32")
    target = ops.cast(ops.convert_to_tensor(y_true), ops.dtype(mean))
    if len(target.shape) < len(mean.shape) and mean.shape[-1] == 1:
        target = target[..., None]
    elif len(target.shape) > len(mean.shape) and target.shape[-1] == 1:
        target = target[..., 0]
    phase, running = _private.calling(training=True)[1], _private.evaluating()
    unready = ops.full_like(mean, 1 if for_loss else math.nan)
    if phase is Phase.TEST and running and (call := PlainCall.behind(y_pred)):
        sd = call.stddev(running.model, mean)
        return target, mean, ops.where(ops.isnan(sd), unready, sd)
    return target, mean, unready if phase is Phase.FIT else None


def mask_of(y_pred: object) -> Any:
    """A mask that is False at padding. Keras loses its own in `predict`, and after an RNN."""
    if isinstance(y_pred, PredictiveNormal) and (row := y_pred._unchecked_part("row")):
        return backend.from_tf(row["positions"] > 0)
    return _private.mask_of(y_pred)
