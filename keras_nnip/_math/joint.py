"""The function's covariance across rows."""

import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._math.kernels import KernelFamily
from keras_nnip._math.linalg import add_diagonal
from keras_nnip._math.model import Model

# Repeated rows make the covariance singular.
_JITTER = 1e-10


def joint_factor(
    model: Model,
    family: KernelFamily,
    inputs: tf.Tensor,
    units: tf.Tensor,
    mean: tf.Tensor,
    centre_on_gp: bool,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The shift `[K, N]` from the network's mean, and the covariance's Cholesky factor."""
    features, moments = model.features, model.moments(family, inputs, units, mean)
    kernel = family.at(features.inducing.length)
    prior = tfp.experimental.linalg.LinearOperatorPSDKernel(kernel, features.embed(inputs))
    covariance = model.posterior.covariance(model.locate(family, inputs, units)[0], prior)
    covariance = add_diagonal(covariance, _JITTER * prior.diag_part())
    # Each row's noise shape and scale are split over the two sides.
    sides = tf.sqrt(tf.transpose(moments.function) / tf.linalg.diag_part(covariance))[..., None]
    covariance = sides * covariance * tf.linalg.matrix_transpose(sides)
    offset = tf.transpose(moments.offset)
    if not centre_on_gp:
        column = model.scaling.disagreement * offset[..., None]
        covariance += column * tf.linalg.matrix_transpose(column)
    covariance = add_diagonal(covariance, _JITTER * tf.linalg.diag_part(covariance))
    return (offset if centre_on_gp else 0 * offset), tf.linalg.cholesky(covariance)
