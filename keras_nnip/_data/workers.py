"""Pools samples and statistics across the workers of a `MultiWorkerMirroredStrategy`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from keras_nnip._math.rows import Rows, Sample


class Workers:
    """With one process, every method hands back what it was given."""

    def __init__(self, model: keras.Model) -> None:
        self._strategy = model.distribute_strategy
        self._several = isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy)

    def _gather(self, tensor: tf.Tensor) -> tf.Tensor:
        # Each worker speaks once, however many replicas it has.
        local = iter([tensor])
        spread = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.identity(next(local, tensor[:0]))
        )
        return self._strategy.gather(spread, 0)

    def _each(self, structure: Any, combine: Any) -> Any:
        def pooled(tensor: Any) -> Any:
            absent = tensor is None or 0 in tensor.shape
            return tensor if absent else combine(self._gather(tensor[None]))

        return tf.nest.map_structure(pooled, structure) if self._several else structure

    def total(self, structure: Any) -> Any:
        return self._each(structure, lambda stacked: tf.reduce_sum(stacked, 0))

    def first(self, structure: Any) -> Any:
        """The first worker's version: other processors may round, and so pivot, differently."""
        return self._each(structure, lambda stacked: stacked[0])

    def sample(self, sample: Sample) -> Sample:
        if not self._several:
            return sample
        keys = self._gather(sample.rows.key)
        columns = [
            self._gather(column) if column.shape[1] else tf.zeros([len(keys), 0], column.dtype)
            for column in sample.rows[:-1]
        ]
        seen = int(self.total(tf.constant(sample.seen, tf.int64)))
        return Sample.of([Rows._make([*columns, keys])], seen)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Fails on all workers if it fails on one, which the others would wait for for ever."""
        try:
            yield
        except Exception:
            self.total(tf.ones([]))
            raise
        if self.total(tf.zeros([])):
            raise RuntimeError("Calibration failed on another worker. Its log has the cause.")
