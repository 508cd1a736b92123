"""What a model with a head returns."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._layer.freshness import Status, complain
from keras_nnip._math.temperature import temper

_PER_ROW = ("loc", "network_output", "epistemic", "noise", "novel_share", "temperature")


def align(value: Any, like: tf.Tensor) -> tf.Tensor:
    """Targets `(N,)` against a prediction `(N, 1)` would broadcast to `(N, N)`."""
    value = tf.cast(tf.convert_to_tensor(value, dtype_hint=like.dtype), like.dtype)
    lacks_last_axis = like.shape[-1] == 1 and value.shape.rank == like.shape.rank - 1
    return value[..., None] if lacks_last_axis else value


class PredictiveNormal(tfp.distributions.Normal):
    """A Normal over a new target, or over a classifier's logits, of batch shape `(..., units)`.

    Wherever a tensor is wanted it acts as the network's own output.

    >>> dist = calibrated_model(x)
    >>> low, high = dist.quantile(0.025), dist.quantile(0.975)
    >>> bool(tf.reduce_all(dist.epistemic_variance() <= dist.variance()))
    True
    """

    # Keeps Keras from converting the distribution before a loss sees it.
    is_tensor_like = True

    def __init__(
        self,
        loc: tf.Tensor,
        network_output: tf.Tensor,
        epistemic: tf.Tensor,
        noise: tf.Tensor,
        novel_share: tf.Tensor,
        temperature: tf.Tensor,
        status: tf.Tensor,
        likelihood: str,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "PredictiveNormal",
    ) -> None:
        parameters = {
            key: value for key, value in locals().items() if key not in ("self", "__class__")
        }
        self._network_output, self._epistemic, self._noise = network_output, epistemic, noise
        self._novel_share, self._temperature = novel_share, temperature
        self._status, self._likelihood = status, likelihood
        # The head sets this, to tell the status while a graph is being traced.
        self._status_now: Callable[[], int] | None = None
        # While an entry point is reading: gives the head that made this, and its `Reading`.
        self._origin: Callable[[], Any] | None = None
        super().__init__(loc, tf.sqrt(epistemic + noise), validate_args, allow_nan_stats, name)
        self._parameters = parameters

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        properties = {name: tfp.util.ParameterProperties() for name in _PER_ROW}
        return properties | {"status": tfp.util.ParameterProperties(event_ndims=None)}

    def _current_status(self) -> int:
        if self._status_now:
            return self._status_now()
        return int(self._status) if hasattr(self._status, "numpy") else Status.READY

    def _checked(self, value: tf.Tensor) -> tf.Tensor:
        # A graph only warns: XLA drops asserts, and the graph may run after calibration.
        complain(self._current_status(), [Status.UNCALIBRATED] if tf.executing_eagerly() else [])
        return value

    @property
    def scale(self) -> tf.Tensor:
        """The standard deviation."""
        return self._checked(self._scale)

    def epistemic_variance(self) -> tf.Tensor:
        """The part of the variance that comes from not knowing the function."""
        return self._checked(self._epistemic)

    def noise_variance(self) -> tf.Tensor:
        """The part that more data would not remove. It is 0 for a classifier."""
        return self._checked(self._noise)

    def novelty(self) -> tf.Tensor:
        """The share of the prior variance that the training rows leave here, from 0 to 1."""
        return self._checked(self._novel_share)

    def probs(self) -> tf.Tensor:
        """A classifier's calibrated probabilities. They keep the arg-max of `mean()`."""
        if self._likelihood == "gaussian":
            raise ValueError(
                "probs() is for classifiers, and this head's likelihood is 'gaussian'. Compile "
                "with a cross-entropy loss or pass `likelihood` to the head, and then calibrate."
            )
        logits = temper(self.loc, self.epistemic_variance(), self._temperature)
        return tf.nn.softmax(logits) if self._likelihood == "categorical" else tf.sigmoid(logits)

    def _batch_shape(self) -> tf.TensorShape:
        return self.loc.shape

    def _batch_shape_tensor(self, **_: Any) -> tf.Tensor:
        return tf.shape(self.loc)

    def _mean(self) -> tf.Tensor:
        return self.loc

    def _mode(self) -> tf.Tensor:
        return self.loc

    def _variance(self) -> tf.Tensor:
        return self._checked(self._epistemic + self._noise)

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return super()._log_prob(align(x, self.loc))

    def _z(self, x: tf.Tensor, scale: tf.Tensor | None = None) -> tf.Tensor:
        return super()._z(align(x, self.loc), scale)

    @property
    def shape(self) -> tf.TensorShape:
        return self.loc.shape

    @property
    def ndim(self) -> int:
        return self.loc.shape.rank

    def numpy(self) -> np.ndarray:
        """The network's own output."""
        return self._network_output.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.cast(self._network_output, dtype or self.dtype)

    def __len__(self) -> int:
        return len(self.loc)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __float__(self) -> float:
        return self.numpy().item()

    def __getitem__(self, index: Any) -> "PredictiveNormal":
        part = self._like({name: self._parameters[name][index] for name in _PER_ROW})
        part._status_now = self._status_now
        return part

    def _like(self, tensors: dict[str, tf.Tensor]) -> "PredictiveNormal":
        return PredictiveNormal(**tensors, status=self._status, likelihood=self._likelihood)


def concatenate(parts: Sequence[PredictiveNormal]) -> PredictiveNormal:
    if len(parts) == 1:
        return parts[0]
    return parts[0]._like(
        {name: tf.concat([p._parameters[name] for p in parts], 0) for name in _PER_ROW}
    )


def _on_output(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: PredictiveNormal, *others: Any) -> Any:
        operands = [self._network_output, *others]
        return function(*(operands[::-1] if reflected else operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(PredictiveNormal, f"__r{_name}__", _on_output(getattr(operator, _name), reflected=True))
    setattr(PredictiveNormal, f"__{_name}__", _on_output(getattr(operator, _name)))
for _name in ("neg", "abs", "lt", "le", "gt", "ge"):
    setattr(PredictiveNormal, f"__{_name}__", _on_output(getattr(operator, _name)))
