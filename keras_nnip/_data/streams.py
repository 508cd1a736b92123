"""The data sets and generators that `fit` takes, each of which is gone through in its own way."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import Nested, backend
from keras_nnip._data.spool import Spool


def _is_named(data: object, *kinds: str) -> bool:
    """PyTorch's and Grain's classes are told by their names, since neither need be installed."""
    return any(kind.__name__ in kinds for kind in type(data).__mro__)


def is_generator(data: object) -> bool:
    return isinstance(data, Iterator)


def is_stream(data: object) -> TypeGuard[Iterable]:
    kinds = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.PyDataset, Spool)
    others = ("DataLoader", "MapDataset", "IterDataset")
    return isinstance(data, kinds) or is_generator(data) or _is_named(data, *others)


def length_of(stream: Any) -> tuple[int | None, bool]:
    """The number of batches, if that is known, and whether the stream is known never to end."""
    if isinstance(stream, tf.data.Dataset):
        length = int(stream.cardinality())
        return length if length >= 0 else None, length == tf.data.INFINITE_CARDINALITY
    if isinstance(stream, keras.utils.PyDataset):
        return stream.num_batches, stream.num_batches is None
    if _is_named(stream, "MapDataset"):
        endless = len(stream) == sys.maxsize
        return None if endless else len(stream), endless
    return None, False


def _epoch(data: keras.utils.PyDataset) -> Iterator[object]:
    data.on_epoch_begin()
    try:
        length = data.num_batches
        yield from map(data.__getitem__, itertools.count() if length is None else range(length))
    finally:
        data.on_epoch_end()


def one_pass(stream: Iterable) -> Iterator[Nested[tf.Tensor]]:
    return backend.batches(_epoch(stream) if isinstance(stream, keras.utils.PyDataset) else stream)


def peek(stream: Iterable) -> tuple[Iterable, object]:
    """The stream, still whole, and its first batch. That is None for TensorFlow's data sets."""
    if isinstance(stream, tf.data.Dataset | tf.distribute.DistributedDataset):
        return stream, None
    if not is_generator(stream):
        return stream, next(one_pass(stream), None)
    first = list(itertools.islice(stream, 1))
    return itertools.chain(first, stream), next(iter(first), None)


def has_shuffling_stage(stream: Iterable) -> bool:
    kinds = (type(stage).__name__ for stage in _private.stages(stream))
    return any("Shuffle" in kind or "RandomSampler" in kind for kind in kinds)
