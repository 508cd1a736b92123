"""What our loss and metrics score: errors and their sds, as native tensors."""

from typing import Any

from keras import ops

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._core.distributions import align
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.plain import PlainCall
from keras_nnip._private import Phase


def _of_distribution(y_true: Any, dist: Any) -> tuple[Any, Any]:
    mean = dist.mean()
    target, centre, sd = map(
        backend.from_tf, (align(backend.readable(y_true), mean), mean, dist.stddev())
    )
    if isinstance(dist, PredictiveNormal) and (output := dist._followed) is not None:
        centre = centre + (output - ops.stop_gradient(output))
    return target - centre, sd


def errors(y_true: Any, y_pred: Any) -> tuple[Any, Any]:
    """The sd is 1 inside `fit`, and None for a plain tensor anywhere else."""
    if hasattr(y_pred, "stddev"):
        return _of_distribution(y_true, y_pred)
    mean = ops.convert_to_tensor(y_pred)
    mean = mean if ops.dtype(mean) == "float64" else ops.cast(mean, "float32")
    target = ops.cast(ops.convert_to_tensor(y_true), ops.dtype(mean))
    if len(target.shape) < len(mean.shape) and mean.shape[-1] == 1:
        target = target[..., None]
    elif len(target.shape) > len(mean.shape) and target.shape[-1] == 1:
        target = target[..., 0]
    phase, running = _private.calling(training=True)[1], _private.evaluating()
    if phase is Phase.TEST and running and (call := PlainCall.behind(y_pred)):
        return target - mean, call.stddev(running.model, mean)
    return target - mean, ops.ones_like(mean) if phase is Phase.FIT else None
