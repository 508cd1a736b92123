"""Counts, with a network that outputs their mean. They may vary more, or less, than a Poisson's."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._gp.problem import Setup
from keras_nnip._likelihoods.gaussian import Gaussian
from keras_nnip._predictive.johnson_su import WarpedCount


class Poisson(Gaussian):
    name = "poisson"
    counts = True

    def check_targets(self, setup: Setup, target: tf.Tensor) -> None:
        values = np.asarray(target)
        wrong = values[(values < 0) | (values != values.round())]
        if len(wrong):
            raise ValueError(
                'The targets of a "poisson" likelihood must be counts: whole numbers from 0 up. '
                f"Some, such as {float(wrong[0]):g}, are not. Correct them, or pass "
                'likelihood="gaussian", with bounds=(0, None) if they cannot be negative.'
            )
        super().check_targets(setup, target)

    def bounds(self, setup: Setup) -> np.ndarray:
        low, high = super().bounds(setup)
        return np.stack([np.ceil(np.maximum(low, 0)), np.floor(high)])

    def predictive(self, **parameters: tf.Tensor) -> Any:
        return WarpedCount(**parameters)
