"""One of several classes: `p = softmax(logits)`."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows
from keras_nnip._likelihoods import labels
from keras_nnip._likelihoods.classifier import Classifier, odds_against, of_class
from keras_nnip._core.types import Distribution
from keras_nnip._likelihoods.protocol import Bounds


class Categorical(Classifier):
    """Targets are class numbers `[N, 1]`, or probabilities `[N, K]`."""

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
