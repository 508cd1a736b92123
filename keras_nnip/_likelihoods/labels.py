"""A classifier's predictive distributions: TFP's, which here take labels as `fit` does."""

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike

from keras_nnip._core.distributions import TakesArrayIndices, align, without_spare_axis


class _TakesLabels(TakesArrayIndices):
    """TFP would convert an array to its own integer dtype, and so cut soft labels down to 0."""

    def log_prob(self, value: ArrayLike, name: str = "log_prob", **kwargs: object) -> tf.Tensor:
        labels = tf.convert_to_tensor(value)
        labels = labels if labels.dtype.is_floating else tf.cast(labels, tf.int32)
        return super().log_prob(labels, name, **kwargs)  # type: ignore[misc]

    def prob(self, value: ArrayLike, name: str = "prob", **kwargs: object) -> tf.Tensor:
        return tf.exp(self.log_prob(value, name, **kwargs))


class Bernoulli(_TakesLabels, tfp.distributions.Bernoulli):
    def _log_prob(self, labels: tf.Tensor) -> tf.Tensor:
        return super()._log_prob(align(labels, self.logits_parameter()))

    def _cdf(self, labels: tf.Tensor) -> tf.Tensor:
        return super()._cdf(align(labels, self.logits_parameter()))


class Categorical(_TakesLabels, tfp.distributions.Categorical):
    """Labels are class numbers, with or without a last axis of 1; or one-hot; or probabilities."""

    def _numbers(self, labels: tf.Tensor) -> tf.Tensor:
        return without_spare_axis(labels, self.logits_parameter()[..., 0])

    def _are_shares(self, labels: tf.Tensor) -> bool:
        shape = self.logits_parameter().shape
        # For one row, `prob(range(classes))` has that shape too.
        if shape.rank < 2 or not labels.shape.is_compatible_with(shape):
            return False
        if shape[-2] not in (1, shape[-1]) and (shape[-2] or not labels.shape[-2]):
            return True
        # So has a `sample` of as many rows as there are classes.
        known = tf.get_static_value(labels)
        if known is None:
            return labels.dtype.is_floating
        return np.allclose(known.sum(-1), 1, atol=1e-2)

    def _log_prob(self, labels: tf.Tensor) -> tf.Tensor:
        if not self._are_shares(labels):
            return super()._log_prob(self._numbers(labels))
        logs = tf.nn.log_softmax(self.logits_parameter())
        return tf.reduce_sum(tf.math.multiply_no_nan(logs, tf.cast(labels, logs.dtype)), -1)

    def _cdf(self, labels: tf.Tensor) -> tf.Tensor:
        numbers = tf.argmax(labels, -1) if self._are_shares(labels) else self._numbers(labels)
        return super()._cdf(numbers)
