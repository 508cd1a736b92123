"""Special functions that LiteRT or ONNX lacks, from ops that both have. Errors are near 1e-7."""

import tensorflow as tf

# Formula 7.1.26 of Abramowitz and Stegun (1964).
_RATE = 0.3275911
_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _erfc(x: tf.Tensor) -> tf.Tensor:
    t, series = 1 / (1 + _RATE * tf.abs(x)), 0.0
    for coefficient in _COEFFICIENTS:
        series = t * (series + coefficient)
    tail = series * tf.exp(-tf.square(x))
    return tf.where(x < 0, 2 - tail, tail)


def _asinh(x: tf.Tensor) -> tf.Tensor:
    size = tf.math.log(tf.abs(x) + tf.sqrt(tf.square(x) + 1))
    return tf.where(x < 0, -size, size)


# By TensorFlow's names for the ops.
FROM_BASIC_OPS = {
    "Erf": lambda x: 1 - _erfc(x),
    "Erfc": _erfc,
    "Expm1": lambda x: tf.exp(x) - 1,
    "Softsign": lambda x: x / (1 + tf.abs(x)),
    "Asinh": _asinh,
    "Atanh": lambda x: tf.math.log((1 + x) / (1 - x)) / 2,
}
