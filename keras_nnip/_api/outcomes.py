"""One pass that measures each row against its distribution, for `conformalize` and `track`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._conformal.groups import KEY_LIMIT, group_keys, require_distinct, wrong_count
from keras_nnip._core.rows import Rows, each_column
from keras_nnip._data.batches import Batches
from keras_nnip._data.reader import Chunk, Reader, checked
from keras_nnip._data.workers import Workers
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._warnings import warn

_CHUNK_NUMBERS = 2**17


class Grouping(NamedTuple):
    """The rows' groups, which are known before any row is read."""

    keys: np.ndarray  # each of this worker's rows'
    known: np.ndarray  # ascending: all workers' different ones

    @classmethod
    def of(cls, groups: Any, rows: int | None, workers: Workers) -> "Grouping | None":
        keys = np.zeros(0) if groups is None else group_keys(groups).numpy()
        if groups is not None:
            if keys.ndim != 1 or rows not in (None, len(keys)):
                raise wrong_count(keys.shape, rows)
            require_distinct(groups, keys)
        workers.meet(f"groups {groups is None}")
        # Gathering takes no empty tensor.
        (known,) = workers.concatenated([tf.constant(np.append(np.unique(keys), KEY_LIMIT))])
        return None if groups is None else cls(keys, np.unique(known)[:-1])


def slim(rows: Rows) -> Rows:
    """What `outcomes` checks. Of the wide columns, it needs only whether they are finite."""
    sums = each_column(lambda column: tf.reduce_sum(0 * column, 1, keepdims=True), rows.query)
    return rows._replace(**sums._asdict())


def outcomes(
    model: keras.Model,
    batches: Batches,
    lengths: Mapping[str, int],
    measure: Callable[..., Any],
) -> Iterator[tuple[SparseGPHead, Chunk]]:
    """Checked, in the data's order, and without the entries of weight 0.

    `measure` gives `slim` rows and a dict of tensors. A chunk's values are that dict, as arrays.
    `lengths` are those of the arguments that have an entry for each row, by name.
    """
    reader, weights = Reader.of(model, measure), dict[SparseGPHead, set[float]]()
    read = 0
    for chunks in reader.chunks(batches, most_numbers=_CHUNK_NUMBERS):
        read = chunks[0].rows_read
        for name in (name for name, length in lengths.items() if length < read):
            raise wrong_count([lengths[name]], None, name)
        for head, chunk in zip(reader.heads, chunks, strict=True):
            rows, values = chunk.values
            weight, used = checked(rows, head._setup()).weight.numpy(), np.flatnonzero(rows.weight)
            if len(used):
                weights.setdefault(head, set()).update((weight.min(), weight.max()))
                values = {name: np.asarray(value)[used] for name, value in values.items()}
                yield head, chunk._replace(values=values, row=chunk.row[used])
    if not weights or len(weights) < len(reader.heads):
        raise ValueError(
            "There are no rows: the data is empty or used up, or all of it is masked or has weight "
            "0. Pass data that has rows."
        )
    for name in (name for name, length in lengths.items() if length != read):
        if batches.rows is None:
            raise wrong_count([lengths[name]], read, name)
    if any(len(each) > 1 for each in weights.values()):
        warn(
            "The data has unequal sample weights, but here every row counts once, unless its "
            "weight is 0. For rows that will come in another mix, `conformalize` takes `weights`."
        )
