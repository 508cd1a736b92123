"""Counts, with a network that outputs their mean. They may vary more, or less, than a Poisson's."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.types import Distribution
from keras_nnip._likelihoods.gaussian import Gaussian
from keras_nnip._likelihoods.johnson_su import WarpedCount
from keras_nnip._likelihoods.protocol import Bounds


class Poisson(Gaussian):
    name = "poisson"
    counts = True

    def check_targets(self, target: tf.Tensor, outputs: int, bounds: Bounds) -> None:
        values = np.asarray(target)
        wrong = values[(values < 0) | (np.abs(values - values.round()) > 0)]
        if len(wrong):
            raise ValueError(
                'The targets of a "poisson" likelihood must be counts: whole numbers from 0 up. '
                f"Some, such as {float(wrong[0]):g}, are not. Correct them, or pass "
                'likelihood="gaussian", with bounds=(0, None) if they cannot be negative.'
            )
        super().check_targets(target, outputs, bounds)

    def support(self, bounds: Bounds) -> np.ndarray:
        low, high = np.array(bounds)
        return np.stack([np.ceil(np.maximum(low, 0)), np.floor(high)])

    def predictive(self, **parameters: tf.Tensor) -> Distribution:
        return WarpedCount(**parameters)
