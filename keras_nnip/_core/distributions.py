"""What all the distributions that we return share: targets as `fit` takes them, and array indices.

TFP broadcasts instead. Targets `(N,)` against a batch `(N, 1)` then give `N × N` scores, quietly.
"""

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_nnip._core.types import Distribution


def without_spare_axis(value: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Drops a last axis of 1, if the rest is the shape of `like`. Any other column is a grid."""
    rest = value.shape[:-1]
    if not like.shape.rank or value.shape[-1:] != [1] or not rest.is_compatible_with(like.shape):
        return value
    if all(size in (None, wanted) for size, wanted in zip(rest, like.shape, strict=True)):
        return value[..., 0]
    # Only the running graph can tell, and its ranks are fixed, so a spare axis goes in front.
    shape = tf.shape(value)
    spare = tf.reduce_all(shape[:-1] == tf.shape(like))
    return tf.reshape(value, tf.where(spare, tf.roll(shape, 1, 0), shape))


def align(value: ArrayLike | tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The value in the dtype of `like`, with a last axis of 1 added or dropped to match it."""
    value = tf.cast(tf.convert_to_tensor(value, dtype_hint=like.dtype), like.dtype)
    rank = like.shape.rank
    if not rank:
        return value
    if like.shape[-1] != 1:
        return without_spare_axis(value, like)
    # `(N, 1)` against `dist[None]`, of shape `(1, N, 1)`, lacks the first axis and not the last.
    lacks_first_axis = rank > 2 and value.shape[-1:] == [1] and like.shape[-2] != 1
    return value[..., None] if value.shape.rank == rank - 1 and not lacks_first_axis else value


def has_arrays(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(p, list | range) or len(getattr(p, "shape", ())) for p in parts)


def take(value: tf.Tensor, index: object, event_rank: int = 0) -> tf.Tensor:
    """`value[index]` as NumPy reads it, on all but the last `event_rank` axes."""
    if not has_arrays(index) and not event_rank:
        return value[index]
    rank = value.shape.rank - event_rank
    batch, parts = value.shape[:rank], index if isinstance(index, tuple) else (index,)
    if batch.is_fully_defined() and not any(map(tf.is_symbolic_tensor, parts)):
        known = tuple(np.asarray(part) if tf.is_tensor(part) else part for part in parts)
        places = np.arange(batch.num_elements()).reshape(batch)[known]
        return tf.gather(tf.reshape(value, [batch.num_elements(), *value.shape[rank:]]), places)
    # In a graph that leaves sizes open, an array picks along its own axis.
    (axis, *more) = (axis for axis, part in enumerate(parts) if has_arrays(part))
    if more or not all(isinstance(part, slice) for part in parts[:axis]):
        raise ValueError(
            "Inside a tf.function, an index may have one array, with only slices before it. "
            "Index in two steps."
        )
    picks = tf.convert_to_tensor(parts[axis])
    picks = tf.where(picks)[:, 0] if picks.dtype == tf.bool else tf.cast(picks, tf.int64)
    value = value[(*parts[:axis], slice(None), *parts[axis + 1 :])]
    size = tf.shape(value, tf.int64)[axis]
    return tf.gather(value, tf.where(picks < 0, picks + size, picks), axis=axis)


class TakesArrayIndices:
    """For a TFP distribution, whose own indices are only integers and slices."""

    def __getitem__(self: Distribution, index: object) -> Distribution:
        if not has_arrays(index):
            return super().__getitem__(index)  # type: ignore[misc]
        picked = {}
        for name, properties in self.parameter_properties().items():
            if (value := self.parameters.get(name)) is not None:
                value = tf.convert_to_tensor(value)
                event = value.shape[value.shape.rank - properties.event_ndims :]
                whole = tf.broadcast_to(value, tf.concat([self.batch_shape_tensor(), event], 0))
                whole.set_shape(self.batch_shape + event)
                picked[name] = take(whole, index, event.rank)
        return type(self)(**self.parameters | picked)
