"""The observation model: what a target may be, and its distribution given some parameters."""

from abc import ABC, abstractmethod

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows
from keras_nnip._core.types import Distribution

# The least and the greatest target of each output, infinite where there is no bound.
Bounds = tuple[tuple[float, ...], tuple[float, ...]]


class Likelihood(ABC):
    name: str
    takes_logits: bool  # whether `mean()` is the network's logits, rather than its output
    counts = False  # whether its targets are whole numbers from 0 up

    def check_width(self, width: int, outputs: int, advice: str = ".") -> None:
        """Raises unless targets that are `width` wide suit the head's outputs."""
        if width != outputs:
            raise ValueError(
                f"The target has {width} values a row, but the head has {outputs} outputs. "
                f"Reshape y, or give the model a read-out that is {width} wide{advice}"
            )

    @abstractmethod
    def check_targets(self, target: tf.Tensor, outputs: int, bounds: Bounds) -> None:
        """Raises unless the finite values `[N, width]` are of this kind."""

    def support(self, bounds: Bounds) -> np.ndarray:
        """The least and the greatest target that are possible within a head's bounds."""
        return np.array(bounds)

    @abstractmethod
    def predictive(self, **parameters: tf.Tensor) -> Distribution:
        """The TFP distribution of the target, from parameters that all have one shape."""

    def regressed(self, rows: Rows) -> Rows:
        """The rows with only those targets that the first GP regresses on."""
        return rows

    def multi_label(self, outputs: int) -> bool:
        """Whether a row may be in several classes, or in none."""
        return False
