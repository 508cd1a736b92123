"""Pools samples and statistics across the workers of a `MultiWorkerMirroredStrategy`."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import T
from keras_nnip._core.rows import each_column
from keras_nnip._core.sample import Sample, Sampler, Tally
from keras_nnip._core.types import Array
from keras_nnip._data.models import heads_of
from keras_nnip._layer.state import State, Vectors, commit
from keras_nnip._warnings import warn

_FAILED = -1


class _OutOfStepError(RuntimeError):
    """An error that every worker knows of already."""


class Workers:
    """With one process, every method hands back what it was given."""

    def __init__(self, model: keras.Model) -> None:
        self._strategy: tf.distribute.Strategy = getattr(model, "distribute_strategy", None)
        self._several = isinstance(self._strategy, tf.distribute.MultiWorkerMirroredStrategy)

    def _gather(self, tensor: tf.Tensor) -> tf.Tensor:
        # Only one of a worker's replicas contributes the tensor.
        local = iter([tensor])
        spread = self._strategy.experimental_distribute_values_from_function(
            lambda _: tf.identity(next(local, tensor[:0]))
        )
        return self._strategy.gather(spread, 0)

    def _vote(self, value: int) -> set[int]:
        """All the workers' values."""
        if not self._several:
            return {value}
        return set(self._gather(tf.constant([value], tf.int64)).numpy().tolist())

    def meet(self, place: str) -> None:
        """Comes before every exchange, so that a worker which has failed can say so instead."""
        votes = self._vote(zlib.crc32(place.encode()))
        if _FAILED in votes:
            raise _OutOfStepError("Calibration failed on another worker. Its log has the cause.")
        if len(votes) > 1:
            raise _OutOfStepError(
                "The workers were called differently. Give each the same arguments, with its own "
                "shard of the rows."
            )

    def _combined(self, structure: T, place: str, combine: Callable[[tf.Tensor], Array]) -> T:
        """Stacks the workers' versions of each tensor, which have one shape, and combines them."""
        if not self._several:
            return structure

        def combined(value: Array | None) -> Array | None:
            if value is None:
                return None
            tensor = tf.convert_to_tensor(value)[None]
            # An empty tensor cannot be gathered.
            return combine(tensor if 0 in tensor.shape else self._gather(tensor))

        self.meet(place)
        return tf.nest.map_structure(combined, structure)

    def total(self, structure: T) -> T:
        return self._combined(structure, "total", lambda stacked: tf.reduce_sum(stacked, 0))

    def first(self, structure: T) -> T:
        """The first worker's version: other processors may round, and so pivot, differently."""
        return self._combined(structure, "first", lambda stacked: stacked[0])

    def concatenated(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """All workers' rows. The tensors must be equally long, and the first must have columns."""
        if not self._several:
            return tensors
        self.meet(f"rows {[tensor.shape[1:] for tensor in tensors]}")
        first = self._gather(tensors[0])
        return [first] + [
            tf.zeros([len(first), *t.shape[1:]], t.dtype) if 0 in t.shape[1:] else self._gather(t)
            for t in tensors[1:]
        ]

    def pooled(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All workers' rows, and which of them are this one's."""
        mark = np.float64(np.random.default_rng().random())
        found, marks = self.concatenated([tf.constant(rows), tf.fill([len(rows)], mark)])
        return np.asarray(found), np.equal(marks, mark)

    def sample(self, sampler: Sampler) -> Sample:
        if not self._several:
            return sampler.sample()
        pooled = iter(self.concatenated([column for column in sampler.rows if column is not None]))
        rows = each_column(lambda _: next(pooled), sampler.rows)
        key, copies, weight = self.concatenated(list(map(tf.constant, sampler.tally[:3])))
        own = np.int64(sampler.seen), np.float64(sampler.tally.reach)
        seen, reach = self._combined(own, "tally", np.asarray)
        tally = Tally.of(key.numpy(), copies.numpy(), weight.numpy(), float(np.min(reach)))
        totals, missing = map(np.asarray, self.total((sampler.totals, sampler.missing)))
        return Sampler(rows, int(np.sum(seen)), tally, totals, missing).thinned().sample()

    def commit(self, results: dict[State, Vectors], warnings: list[str]) -> None:
        """Changes all workers' heads alike. A warning that is made an error stops them all."""
        for message in warnings:
            warn(message)
        commit(dict(zip(results, self.first(list(results.values())), strict=True)))


@contextmanager
def together(model: keras.Model) -> Iterator[Workers]:
    """The scope of a whole call that changes heads. Such calls from several threads take turns.

    If it fails on one worker it fails on all, and none waits.
    """
    workers = Workers(model)
    try:
        with ExitStack() as turn:
            for state in filter(None, (head._state for head in heads_of(model))):
                turn.enter_context(state.changing)
            yield workers
    except _OutOfStepError:
        raise
    except Exception:
        workers._vote(_FAILED)
        raise
    workers.meet("end")
