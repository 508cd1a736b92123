"""Yes or no, for each output on its own: `p = sigmoid(logit)`."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows
from keras_nnip._likelihoods import labels
from keras_nnip._likelihoods.classifier import Classifier
from keras_nnip._core.types import Distribution
from keras_nnip._likelihoods.protocol import Bounds


class Bernoulli(Classifier):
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
