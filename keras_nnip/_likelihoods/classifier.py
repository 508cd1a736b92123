"""The likelihoods of class labels: yes or no for each output, and one of several classes."""

from abc import abstractmethod

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.rows import Rows
from keras_nnip._core.types import Distribution
from keras_nnip._likelihoods import labels
from keras_nnip._likelihoods.protocol import Bounds, Likelihood

_LEAST_PROBABILITY = 1e-9


def odds_against(logits: tf.Tensor) -> tf.Tensor:
    """`log((1 - p) / p)` of each class. It still orders the rows whose `p` rounds to 1."""
    shifted = logits - tf.reduce_max(logits, -1, keepdims=True)
    top = tf.cast(shifted >= 0, logits.dtype)
    lesser = tf.exp(shifted) * (1 - top)
    tops, rest = (tf.reduce_sum(each, -1, keepdims=True) for each in (top, lesser))
    return tf.math.log(tf.maximum((tops - top) + (rest - lesser), 1e-37)) - shifted


def of_class(values: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """`values[..., class]`, or 0 where there is no such class, as at padding."""
    chosen = tf.cast(classes, tf.int32)[..., None] == tf.range(values.shape[-1])
    return tf.reduce_sum(tf.where(chosen, values, tf.zeros_like(values)), -1)


class Classifier(Likelihood):
    exclusive: bool  # whether the outputs' probabilities sum to 1
    takes_logits = True

    @abstractmethod
    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        """The inverse link."""

    @abstractmethod
    def log_odds(self, logits: tf.Tensor) -> tf.Tensor:
        """`log(p / (1 - p))` of each output."""

    def link(self, probs: np.ndarray) -> np.ndarray:
        """Finite logits, also of 0 and 1."""
        probs = np.clip(probs, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return np.log(probs) if self.exclusive else special.logit(probs)

    def loss_and_gradient(
        self, logits: np.ndarray, labels: np.ndarray, weight: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The weighted sum of `negative_log_likelihood`, for the fits' many small steps."""
        if self.exclusive:
            logs = special.log_softmax(logits, 1)
            return -np.vdot(weight * labels, logs), weight * (np.exp(logs) - labels)
        loss = np.sum(weight * (np.logaddexp(0, logits) - labels * logits))
        return loss, weight * (special.expit(logits) - labels)

    @abstractmethod
    def negative_log_likelihood(self, logits: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """`[N, 1]`."""

    @abstractmethod
    def memberships(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a row and a class that it has, as two arrays of indices."""

    def require(self, target: tf.Tensor, valid: tf.Tensor, wanted: str) -> None:
        if not tf.reduce_all(valid):
            raise ValueError(
                f"The targets of a {self.name!r} likelihood must be {wanted}, and these, which run "
                f"from {np.nanmin(target):g} to {np.nanmax(target):g}, are not. Correct them, or "
                'pass likelihood="gaussian" for regression. To leave out a label, make it NaN, '
                "give its row a `sample_weight` of 0, or compile with a Keras loss that has "
                "`ignore_class`."
            )

    def regressed(self, rows: Rows) -> Rows:
        """A classifier's variance depends on neither its labels nor its logits."""
        return rows.unlabelled()._replace(mean=rows.mean[:, :1])

    def multi_label(self, outputs: int) -> bool:
        return not self.exclusive and outputs > 1


class Bernoulli(Classifier):
    """Yes or no, for each output on its own: `p = sigmoid(logit)`."""

    name = "bernoulli"
    exclusive = False

    def check_targets(self, target: tf.Tensor, outputs: int, bounds: Bounds) -> None:
        self.require(target, ~((target < 0) | (target > 1)), "values from 0 to 1")

    def memberships(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Rows with no label make one more class. Without labels, the network's own stand in."""
        present = np.asarray(rows.target > 0.5 if rows.target.shape[1] else rows.mean > 0)
        row, label = np.nonzero(np.c_[present, ~present.any(1)])
        return row, label

    def negative_log_likelihood(self, logits: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        """A missing label counts as the mean of its row's others."""
        each = np.asarray(tf.nn.sigmoid_cross_entropy_with_logits(target, logits))
        known = np.maximum(np.mean(~np.isnan(target), 1, keepdims=True), 1e-9)
        return np.nansum(each, 1, keepdims=True) / known

    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(logits)

    def log_odds(self, logits: tf.Tensor) -> tf.Tensor:
        return logits

    def predictive(self, **parameters: tf.Tensor) -> Distribution:
        return labels.Bernoulli(**parameters)


class Categorical(Classifier):
    """`p = softmax(logits)`. Targets are class numbers `[N, 1]`, or probabilities `[N, K]`."""

    name = "categorical"
    exclusive = True

    def check_width(self, width: int, outputs: int, advice: str = ".") -> None:
        super().check_width(outputs if width == 1 else width, outputs, advice)

    def check_targets(self, target: tf.Tensor, outputs: int, bounds: Bounds) -> None:
        if target.shape[1] == outputs:
            valid = (target >= 0) & (tf.abs(tf.reduce_sum(target, 1, keepdims=True) - 1) < 1e-2)
            self.require(target, valid, "one-hot rows, or probabilities that sum to 1")
        else:
            valid = (target >= 0) & (target < outputs) & (target == tf.round(target))
            self.require(target, valid, f"class numbers from 0 to {outputs - 1}")

    def memberships(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Without labels, the network's own classes stand in."""
        scores = np.asarray(rows.target if rows.target.shape[1] else rows.mean)
        classes = scores.argmax(1) if scores.shape[1] > 1 else scores[:, 0].astype(int)
        return np.arange(rows.size), classes

    def negative_log_likelihood(self, logits: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
        if target.shape[1] == logits.shape[1]:
            return -tf.reduce_sum(target * tf.nn.log_softmax(logits), 1, keepdims=True)
        # TensorFlow's own sparse loss has no GPU kernel in float64.
        return -of_class(tf.nn.log_softmax(logits), target[:, 0])[:, None]

    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.softmax(logits)

    def log_odds(self, logits: tf.Tensor) -> tf.Tensor:
        return -odds_against(logits)

    def predictive(self, **parameters: tf.Tensor) -> Distribution:
        return labels.Categorical(**parameters)
