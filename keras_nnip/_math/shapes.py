"""Lines targets up with predictions."""

from typing import Any

import tensorflow as tf


def align(value: Any, like: tf.Tensor) -> tf.Tensor:
    """Targets `(N,)` against a prediction `(N, 1)` would broadcast to `(N, N)`."""
    value = tf.cast(tf.convert_to_tensor(value, dtype_hint=like.dtype), like.dtype)
    rank = like.shape.rank
    # Under leading axes of size 1, as in `dist[None]`, `(N, 1)` has its last axis already.
    lacks_last_axis = rank and like.shape[-1] == 1 and value.shape.rank == rank - 1
    if lacks_last_axis and rank > 1 and value.shape[-1] == 1 and like.shape[-2] != 1:
        lacks_last_axis = rank == 2
    return value[..., None] if lacks_last_axis else value
