"""Everything that `fit` takes, as batches that can be gone through more than once."""

import itertools
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private

Batch = tuple[Any, Any, Any]


class Spool:
    """Keeps a generator's batches in a nameless temporary file, since it runs only once."""

    def __init__(self, limit: int | None) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the spool)
        weakref.finalize(self, self._file.close)
        self._limit, self._recorded = limit, 0
        # Keras prefetches from another thread.
        self._lock = threading.Lock()

    def record(self, batch: Any) -> Any:
        with self._lock:
            if self._limit is None or self._recorded < self._limit:
                self._file.seek(0, 2)
                pickle.dump(batch, self._file)
                self._recorded += 1
        return batch

    def __iter__(self) -> Iterator[Any]:
        position = 0
        for _ in range(self._recorded):
            with self._lock:
                self._file.seek(position)
                batch, position = pickle.load(self._file), self._file.tell()
            yield batch


def is_generator(data: Any) -> bool:
    return isinstance(data, Iterator)


def _is_stream(data: Any) -> bool:
    kinds = (tf.data.Dataset, tf.distribute.DistributedDataset, keras.utils.PyDataset, Spool)
    return isinstance(data, kinds) or is_generator(data) or type(data).__name__ == "DataLoader"


def _as_tensor(leaf: Any) -> Any:
    return leaf if leaf is None or tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)


class Batches:
    """Yields `(x, y, sample_weight)` as tensors. `steps` ends a data set of unknown length."""

    def __init__(self, data: Batch, batch_size: int, steps: int | None, once: bool = False) -> None:
        x, y, weight = data
        if _is_stream(x) and (y is not None or weight is not None):
            raise ValueError(
                "With a data set or a generator, targets and weights come in its batches."
            )
        self._data, self._batch_size, self._steps = data, batch_size, steps
        self.weighted = False  # known once the batches have been gone through
        self.rows = None if _is_stream(x) else self._rows()
        self.count = self._count(x)
        if is_generator(x) and not once:
            spool = Spool(None)
            for batch in itertools.islice(x, steps):
                spool.record(batch)
            self._data = (spool, None, None)

    def _count(self, x: Any) -> int | None:
        if isinstance(x, tf.data.Dataset):
            length, endless = int(x.cardinality()), x.cardinality() == tf.data.INFINITE_CARDINALITY
        elif isinstance(x, keras.utils.PyDataset):
            length, endless = x.num_batches, x.num_batches is None
        elif self.rows is None:
            return self._steps
        else:
            return -(-self.rows // self._batch_size)
        if endless and self._steps is None:
            raise ValueError("This data set never ends. Pass `steps`, or leave out its `repeat()`.")
        return self._steps if endless or length < 0 else length

    def _rows(self) -> int:
        first = keras.tree.flatten(self._data[0])[0]
        if not getattr(first, "shape", ()):
            raise TypeError(
                "x must be an array, a data frame, a dict or list of them, a tf.data.Dataset, a "
                f"PyDataset or a generator. Got {type(self._data[0]).__name__}; try np.asarray(x)."
            )
        return int(first.shape[0])

    def _raw(self) -> Iterable[Any]:
        x = self._data[0]
        if isinstance(x, keras.utils.PyDataset):
            return map(x.__getitem__, itertools.count())
        if isinstance(x, tf.distribute.DistributedDataset):
            local = tf.distribute.get_strategy().experimental_local_results
            return (part for batch in x for part in local(batch))
        if _is_stream(x):
            return x
        if any(isinstance(leaf, tf.RaggedTensor) for leaf in keras.tree.flatten(self._data)):
            packed = keras.utils.pack_x_y_sample_weight(*self._data)
            return tf.data.Dataset.from_tensor_slices(packed).batch(self._batch_size)
        return _private.numpy_batches(*self._data, self._batch_size) if self.count else []

    def __iter__(self) -> Iterator[Batch]:
        for batch in itertools.islice(self._raw(), self.count):
            batch = keras.utils.unpack_x_y_sample_weight(batch)
            self.weighted |= batch[2] is not None
            yield keras.tree.map_structure(_as_tensor, batch)
