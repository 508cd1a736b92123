"""The data sets and generators that `fit` takes, each of which is gone through in its own way."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._data.spool import Spool

# PyTorch's and Grain's, by name, since neither need be installed.
_OTHER_KINDS = {"DataLoader", "MapDataset", "IterDataset"}


def is_generator(data: Any) -> bool:
    return isinstance(data, Iterator)


def is_stream(data: Any) -> bool:
    kinds = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.PyDataset, Spool)
    if isinstance(data, kinds) or is_generator(data):
        return True
    return any(kind.__name__ in _OTHER_KINDS for kind in type(data).__mro__)


def length_of(stream: Any) -> tuple[int | None, bool]:
    """Its batches, if their number is known, and whether it is known never to end."""
    if isinstance(stream, tf.data.Dataset):
        length = int(stream.cardinality())
        return length if length >= 0 else None, length == tf.data.INFINITE_CARDINALITY
    if isinstance(stream, keras.utils.PyDataset):
        return stream.num_batches, stream.num_batches is None
    if any(kind.__name__ == "MapDataset" for kind in type(stream).__mro__):
        endless = len(stream) == sys.maxsize
        return None if endless else len(stream), endless
    return None, False


def _epoch(data: keras.utils.PyDataset) -> Iterator[Any]:
    data.on_epoch_begin()
    try:
        length = data.num_batches
        yield from map(data.__getitem__, itertools.count() if length is None else range(length))
    finally:
        data.on_epoch_end()


def one_pass(stream: Any) -> Iterator[Any]:
    return backend.batches(_epoch(stream) if isinstance(stream, keras.utils.PyDataset) else stream)


def peek(stream: Any) -> tuple[Any, Any]:
    """The stream, still whole, and its first batch; or None for one of TensorFlow's own."""
    if isinstance(stream, tf.data.Dataset | tf.distribute.DistributedDataset):
        return stream, None
    if not is_generator(stream):
        return stream, next(one_pass(stream), None)
    first = list(itertools.islice(stream, 1))
    return itertools.chain(first, stream), next(iter(first), None)


def has_shuffling_stage(stream: Any) -> bool:
    kinds = (type(stage).__name__ for stage in _private.stages(stream))
    return any("Shuffle" in kind or "RandomSampler" in kind for kind in kinds)
