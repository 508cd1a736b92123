"""Keeps a generator's batches on disk, since it runs only once."""

import pickle
import random
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from shutil import rmtree

import keras

from keras_nnip._backend import T, backend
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
