"""One pass that measures each row against its distribution, for `conformalize` and `track`."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_nnip._conformal.fit import Values, entries_at
from keras_nnip._conformal.groups import KEY_LIMIT, group_keys, require_distinct, wrong_count
from keras_nnip._core.rows import Rows, each_column
from keras_nnip._data.batches import Batches
from keras_nnip._data.reader import Labelled, Reader, checked
from keras_nnip._data.workers import Workers
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._warnings import warn

_CHUNK_NUMBERS = 2**17
Measure: TypeAlias = Callable[[Labelled], dict[str, tf.Tensor]]


class Grouping(NamedTuple):
    """The rows' groups, which are known before any row is read."""

    keys: np.ndarray  # the key of each of this worker's rows
    known: np.ndarray  # the different keys of all workers, ascending

    @classmethod
    def of(cls, groups: ArrayLike | None, rows: int | None, workers: Workers) -> "Grouping | None":
        keys = np.zeros(0) if groups is None else group_keys(groups).numpy()
        if groups is not None:
            if keys.ndim != 1 or rows not in (None, len(keys)):
                raise wrong_count(keys.shape, rows)
            require_distinct(groups, keys)
        workers.meet(f"groups {groups is None}")
        # Gathering takes no empty tensor.
        (known,) = workers.concatenated([tf.constant(np.append(np.unique(keys), KEY_LIMIT))])
        return None if groups is None else cls(keys, np.unique(known)[:-1])


@functools.cache  # A `Reader` is kept for each function, so this must be the same each time.
def _with_rows(measure: Measure) -> Callable[[Labelled], tuple[Rows, dict[str, tf.Tensor]]]:
    """Adds the rows, for `checked`. A wide column shrinks to 0, or to NaN if it is not finite."""

    def both(labelled: Labelled) -> tuple[Rows, dict[str, tf.Tensor]]:
        rows = labelled.rows
        sums = each_column(lambda column: tf.reduce_sum(0 * column, 1, keepdims=True), rows.query)
        return rows._replace(**sums._asdict()), measure(labelled)

    return both


def outcomes(
    model: keras.Model,
    batches: Batches,
    measure: Measure,
    grouping: Grouping | None = None,
    weights: np.ndarray | None = None,
) -> Iterator[tuple[SparseGPHead, np.ndarray, Values]]:
    """Yields a head, each entry's row, and what `measure` found, for each chunk of the data.

    It checks the rows, and leaves out those of sample weight 0. It raises unless the user's
    `grouping` and `weights` have one value for each row.
    """
    given = {"groups": grouping.keys if grouping else None, "weights": weights}
    lengths = {name: len(each) for name, each in given.items() if each is not None}
    reader, read = Reader.of(model, _with_rows(measure)), 0
    sample_weights: dict[SparseGPHead, set[float]] = {}
    for chunks in reader.chunks(batches, most_numbers=_CHUNK_NUMBERS):
        read = chunks[0].rows_read
        for name, length in lengths.items():
            if length < read:
                raise wrong_count([length], None, name)
        for head, chunk in zip(reader.heads, chunks, strict=True):
            rows, values = chunk.values
            weight, used = checked(rows, head._setup()).weight.numpy(), np.flatnonzero(rows.weight)
            if len(used):
                sample_weights.setdefault(head, set()).update((weight.min(), weight.max()))
                yield head, chunk.row[used], entries_at(values, used)
    if not sample_weights or len(sample_weights) < len(reader.heads):
        raise ValueError(
            "There are no rows: the data is empty or used up, or all of it is masked or has weight "
            "0. Pass data that has rows."
        )
    for name, length in lengths.items():
        if length != read and batches.rows is None:
            raise wrong_count([length], read, name)
    if any(len(each) > 1 for each in sample_weights.values()):
        warn(
            "The data has unequal sample weights, but here every row counts once, unless its "
            "weight is 0. For rows that will come in another mix, `conformalize` takes `weights`."
        )
