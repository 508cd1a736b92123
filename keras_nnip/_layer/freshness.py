"""Whether a head's error bars belong to the network's present weights."""

import sys
import warnings
from collections.abc import Sequence
from enum import IntEnum

import keras
import tensorflow as tf

from keras_nnip import _private

STATE_PREFIX = "nnip_"
_ORDERED_ENTRIES = 1024
_REMEDY = (
    "Call keras_nnip.calibrate(model, x, y), or pass callbacks=[UncertaintyCallback()] to fit."
)


class Status(IntEnum):
    READY = 0
    UNCALIBRATED = 1
    STALE = 2
    TRAINING = 3
    IN_FIT = 4  # the constant variance is what is wanted here


_PROBLEMS = {
    Status.UNCALIBRATED: f"The head is not calibrated, so it has no error bars yet. {_REMEDY}",
    Status.STALE: "The error bars are stale: the network's weights have changed since the head "
    f"was calibrated. {_REMEDY}",
    Status.TRAINING: "With training=True the variance is the constant 1, not an error bar. "
    "Call the model with training=False, after keras_nnip.calibrate(model, x, y).",
}


def warn(message: str) -> None:
    """Warns at the first line outside the libraries, so that each such line is told once."""
    packages = ("keras", "keras_nnip", "tensorflow", "tensorflow_probability", "decorator")
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in packages:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)


def complain(status: int, fatal: Sequence[Status] = ()) -> None:
    if status in fatal:
        raise RuntimeError(_PROBLEMS[Status(status)])
    if status in _PROBLEMS:
        warn(_PROBLEMS[Status(status)])


def require_ready(status: int) -> None:
    complain(status, fatal=list(_PROBLEMS))


def _checksum(variable: keras.Variable) -> tf.Tensor:
    """Integer sums are exact, so the result is the same on every device."""
    bits = tf.bitcast(tf.cast(variable.value, tf.float32), tf.int32)
    # A plain sum misses swapped rows and columns, and pairs of flipped signs.
    row_sums = tf.reshape(tf.reduce_sum(bits, list(range(1, variable.ndim))), [-1])
    entries = tf.cast(tf.concat([tf.reshape(bits, [-1])[:_ORDERED_ENTRIES], row_sums], 0), tf.int64)
    return tf.reduce_sum(entries * tf.range(1, entries.shape[0] + 1, dtype=tf.int64))


def network_weights(model: keras.Layer) -> list[keras.Variable]:
    weights = (w for w in model.weights if not w.name.startswith(STATE_PREFIX))
    return [w for w in weights if not _private.is_recurrent_state(w)]


def checksum(weights: Sequence[keras.Variable]) -> tf.Tensor:
    """A fingerprint of the weights, whatever their order, that a float64 holds exactly."""
    total = sum((_checksum(w) for w in weights), tf.zeros([], tf.int64))
    return tf.cast(total % 2**52, tf.float64)


def status_of(calibrated: tf.Tensor, stored: tf.Tensor, models: Sequence[keras.Layer]) -> tf.Tensor:
    """Ready if any of the models around the head is the one it was calibrated in, unchanged."""
    distinct = {frozenset(map(id, ws)): ws for ws in map(network_weights, models)}
    fresh = tf.reduce_any([checksum(weights) == stored for weights in distinct.values()])
    known = tf.where(fresh, int(Status.READY), int(Status.STALE))
    return tf.where(calibrated, known, int(Status.UNCALIBRATED))
