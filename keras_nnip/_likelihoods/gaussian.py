"""Real targets: `y = f(x) + ε`."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.rounding import outer_bounds
from keras_nnip._core.types import Distribution
from keras_nnip._likelihoods.johnson_su import Warped
from keras_nnip._likelihoods.protocol import Bounds, Likelihood


class Gaussian(Likelihood):
    name = "gaussian"
    takes_logits = False

    def check_width(self, width: int, outputs: int, advice: str = "") -> None:
        advice = f", as in SparseGPHead({width})." + (width < outputs) * (
            " If the outputs are quantiles, or a mean and a variance, name the median's or "
            "the mean's column, as in attach(network, columns=0)."
        )
        advice += (width == 1) * ' For class numbers and logits, pass likelihood="categorical".'
        advice += ((width, outputs) == (2, 1)) * " For a value and a flag, pass censored=True."
        super().check_width(width, outputs, advice)

    def check_targets(self, target: tf.Tensor, outputs: int, bounds: Bounds) -> None:
        values = np.asarray(target)
        low, high = outer_bounds(np.array(bounds), tf.float64).astype(values.dtype)
        outside = values[(values < low) | (values > high)]
        if len(outside):
            raise ValueError(
                f"Some targets, such as {outside[0]!s}, lie outside the head's `bounds`. "
                "Correct them, or widen the bounds, which are in the units of the network's output."
            )

    def predictive(self, **parameters: tf.Tensor) -> Distribution:
        return Warped(**parameters)
