"""Group labels as numbers that a head can store."""

from typing import Any

import numpy as np
import tensorflow as tf

# A prime that a float64 holds. Integers' keys lie below it, and strings' are negative.
KEY_LIMIT = 2**52 - 47


def _as_tensor(groups: Any) -> tf.Tensor:
    if tf.is_symbolic_tensor(groups):
        if not groups.dtype.is_floating:
            return groups
    else:
        labels = np.asarray(groups)
        if labels.dtype.kind in "OUST":
            labels = np.asarray(groups, object)
            if all(isinstance(label, str | bytes) for label in labels.flat):
                return tf.constant(labels, tf.string)
            labels = np.array(labels.tolist())
        whole = labels.dtype.kind == "f" and np.all(
            np.isfinite(labels) & (labels == labels.round())
        )
        if whole or labels.dtype.kind in "iub":
            return tf.constant(labels.astype(np.int64))
    raise ValueError(
        "`groups` must be all integers or all strings, with none missing. Put a continuous value "
        "into bins, and give the missing ones a label."
    )


def group_keys(groups: Any) -> tf.Tensor:
    """A float64 for each label, which is the same in every process."""
    labels = _as_tensor(groups)
    if labels.shape.rank == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype == tf.string:
        return -1 - tf.cast(tf.strings.to_hash_bucket_fast(labels, KEY_LIMIT), tf.float64)
    return tf.cast(tf.cast(labels, tf.int64) % KEY_LIMIT, tf.float64)


def wrong_count(shape: Any, rows: int | None) -> ValueError:
    each = "each row" if rows is None else f"each of the {rows:,} rows"
    return ValueError(f"`groups` must have one label for {each}. Got shape {tuple(shape)}.")


def keys_for_rows(groups: Any, like: tf.Tensor) -> tf.Tensor | None:
    """Keys that broadcast against `like`, whose first axis has the rows."""
    if groups is None:
        return None
    keys, rank = group_keys(groups), like.shape.rank
    if keys.shape.rank == 0 and rank <= 1:
        return keys
    if not rank or not keys.shape.is_compatible_with(like.shape[:1]):
        raise wrong_count(keys.shape, like.shape[0] if rank else 1)
    return tf.reshape(keys, [tf.shape(like)[0], *(rank - 1) * [1]])
