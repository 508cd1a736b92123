"""The data sets and generators that `fit` takes, each of which is gone through in its own way."""

import itertools
import pickle
import random
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from shutil import rmtree
from typing import Any, TypeGuard

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import Nested, T, backend
from keras_nnip._data.rounds import Rounds, first_rows

# When `fit` carries a stream on across epochs, calibration reads a random sample of its batches:
# as many as both these limits allow, and at least one epoch's worth.
_MOST_BATCHES = 2048
_MOST_BYTES = 2**28


def batch_bytes(batch: object) -> int:
    sizes = (
        getattr(getattr(leaf, "numpy", lambda x=leaf: x)(), "nbytes", 8)
        for leaf in keras.tree.flatten(batch)
    )
    return max(sum(sizes), 1)


def batches_to_keep(epoch: int, batch: object) -> int:
    return max(epoch, min(_MOST_BATCHES, _MOST_BYTES // batch_bytes(batch)))


class Spool:
    """Keeps the first `limit` batches, or with `epoch` a bounded and uniform sample of them.

    If the batches go round again, that sample is of their first pass.
    """

    def __init__(self, limit: int | None = None, epoch: int | None = None) -> None:
        self._folder = Path(tempfile.mkdtemp())
        weakref.finalize(self, rmtree, self._folder, ignore_errors=True)
        self._limit, self._epoch, self._room = limit, epoch, limit
        self._offered, self._kept, self._random = 0, 0, random.Random(0)
        self._rounds = Rounds()
        # Keras prefetches from another thread.
        self._lock = threading.Lock()

    def record(self, batch: T) -> T:
        """Offers a batch to be kept, and hands it back."""
        readable = backend.readable(batch)
        with self._lock:
            if self._offered == self._limit:
                return batch
            if self._epoch and not self._offered:
                self._room = batches_to_keep(self._epoch, readable)
            self._offered += 1
            start, full = self._rounds.rows, self._kept == self._room
            if self._epoch:
                self._rounds.add(readable)
            if full and self._rounds.length(lag=0.1):
                return batch
            # Reservoir sampling: once it is full, a new batch may take an old one's place.
            place = self._random.randrange(self._offered) if full else self._kept
            if self._room is None or place < self._room:
                (self._folder / str(place)).write_bytes(pickle.dumps((start, readable)))
                self._kept = max(self._kept, place + 1)
        return batch

    def __iter__(self) -> Iterator[object]:
        with self._lock:
            end = self._rounds.length()
        for place in range(self._kept):
            with self._lock:
                data = (self._folder / str(place)).read_bytes()
            start, batch = pickle.loads(data)
            if end is None or start < end:
                yield batch if end is None else first_rows(batch, end - start)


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
