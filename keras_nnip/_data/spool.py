"""Keeps a generator's batches on disk, since it runs only once."""

import pickle
import random
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from shutil import rmtree
from typing import Any

import keras

from keras_nnip._backend import backend
from keras_nnip._data.rounds import Rounds, first_rows

# Of a stream that `fit` carries on across epochs, calibration reads one epoch's worth of batches
# at random, or more up to both of these.
_MOST_BATCHES = 2048
_MOST_BYTES = 2**28


def batch_bytes(batch: Any) -> int:
    sizes = (
        getattr(getattr(leaf, "numpy", lambda x=leaf: x)(), "nbytes", 8)
        for leaf in keras.tree.flatten(batch)
    )
    return max(sum(sizes), 1)


def batches_to_keep(epoch: int, batch: Any) -> int:
    return max(epoch, min(_MOST_BATCHES, _MOST_BYTES // batch_bytes(batch)))


class Spool:
    """All of the first `limit` batches; or given `epoch`, a bounded and uniform sample of them.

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

    def record(self, batch: Any) -> Any:
        self._record(backend.readable(batch))
        return batch

    def _record(self, batch: Any) -> None:
        with self._lock:
            if self._offered == self._limit:
                return
            if self._epoch and not self._offered:
                self._room = batches_to_keep(self._epoch, batch)
            self._offered += 1
            start = self._rounds.rows
            if self._epoch:
                self._rounds.add(batch)
            if self._kept == self._room and self._rounds.length(lag=0.1):
                return
            # Reservoir sampling: once it is full, a new batch may take an old one's place.
            place = (
                self._random.randrange(self._offered) if self._kept == self._room else self._kept
            )
            if self._room is None or place < self._room:
                (self._folder / str(place)).write_bytes(pickle.dumps((start, batch)))
                self._kept = max(self._kept, place + 1)

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            end = self._rounds.length()
        for place in range(self._kept):
            with self._lock:
                data = (self._folder / str(place)).read_bytes()
            start, batch = pickle.loads(data)
            if end is None or start < end:
                yield batch if end is None else first_rows(batch, end - start)
