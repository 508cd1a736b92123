"""What the likelihoods of class labels share."""

from abc import abstractmethod

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.rows import Rows
from keras_nnip._likelihoods.protocol import Likelihood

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
