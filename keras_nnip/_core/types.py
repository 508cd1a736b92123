"""Names for the types that many modules share."""

from typing import TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

# The fits run eagerly, where NumPy and TensorFlow each read the other's arrays.
Array: TypeAlias = np.ndarray | tf.Tensor
Distribution: TypeAlias = tfp.distributions.Distribution
