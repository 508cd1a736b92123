"""One pass that measures each row against its distribution, for `conformalize` and `track`."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import Compiled, kept
from keras_nnip._data.reader import checked, read_labelled
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.evaluation import Arithmetic
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._warnings import warn

# From a head, its distribution `[N, K]`, its rows and any further tensors: named `[N, ...]`.
Measure = Callable[..., dict[str, tf.Tensor]]

_CHUNK_NUMBERS = 2**17


class Outcomes(NamedTuple):
    """Of one head. Each position in a sequence has an entry, but padding has none."""

    row: np.ndarray  # [N], ascending: the entry's row, counted from the start of the data
    values: dict[str, np.ndarray]
    rows_read: int  # so far, with those that have no entry


class _Pass:
    def __init__(self, model: keras.Model, measure: Measure) -> None:
        self._model, self._measure = model, measure
        self.compiled = Compiled(self._read, model)
        self.heads: list[SparseGPHead] = []

    def _read(self, x: Any, y: Any, weight: Any, *more: tf.Tensor) -> list[Any]:
        found, results = read_labelled(self._model, x, y, weight), []
        self.heads = [labelled.head for labelled in found]
        for head, reading, _, _, rows in found:
            flat = reading._replace(mean=rows.mean, output=rows.mean, mask=None)
            dist: PredictiveNormal = head._distribution(
                flat, head._setup(), [self._model], arithmetic=Arithmetic()
            )
            # Of the wide columns, the checks need only whether they are finite.
            sums = [tf.reduce_sum(0 * column, 1, keepdims=True) for column in rows[:3]]
            values = self._measure(head, dist, rows, *more)
            results.append((tf.shape(reading.mean)[0], Rows._make([*sums, *rows[3:]]), values))
        return results


def _joined(head: SparseGPHead, parts: list[Any], start: int) -> tuple[Outcomes, np.ndarray]:
    """With the weights of its entries."""
    sizes = [(int(count), len(rows.key)) for count, rows, _ in parts]
    positions = np.concatenate([np.full(count, size // max(count, 1)) for count, size in sizes])
    rows, values = tf.nest.map_structure(
        lambda *each: np.concatenate(each), *(part[1:] for part in parts)
    )
    checked(Rows(*map(tf.convert_to_tensor, rows)), head._setup())
    used = np.flatnonzero(rows.weight)
    row = start + np.repeat(np.arange(len(positions)), positions)[used]
    values = {name: value[used] for name, value in values.items()}
    return Outcomes(row, values, start + len(positions)), rows.weight[used]


def _chunks(reader: _Pass, batches: Batches, more: tuple[Any, ...]) -> Iterator[list[Any]]:
    parts, size = [], 0
    for batch in batches:
        parts.append(tf.nest.map_structure(np.asarray, reader.compiled(*batch, *more)))
        size += sum(array.size for array in tf.nest.flatten(parts[-1]))
        if size >= _CHUNK_NUMBERS:
            yield parts
            parts, size = [], 0
    if parts:
        yield parts


def outcomes(
    model: keras.Model, batches: Batches, measure: Measure, *more: tf.Tensor
) -> Iterator[tuple[SparseGPHead, Outcomes]]:
    """Checked, in the data's order, and many batches at a time. Rows of weight 0 are left out."""
    reader = kept(model, measure, lambda: _Pass(model, measure))
    start, weights = 0, dict[SparseGPHead, set[float]]()
    for parts in _chunks(reader, batches, more):
        for head, own in zip(reader.heads, zip(*parts, strict=True), strict=True):
            found, weight = _joined(head, list(own), start)
            if len(weight):
                weights.setdefault(head, set()).update((weight.min(), weight.max()))
                yield head, found
        start = found.rows_read
    if not weights or len(weights) < len(reader.heads):
        raise ValueError(
            "There are no rows: the data is empty or used up, or all of it is masked or has weight "
            "0. Pass data that has rows."
        )
    if any(len(each) > 1 for each in weights.values()):
        warn(
            "The data has unequal sample weights, but here every row counts once, unless its "
            "weight is 0. The level is a share of rows, and not of weight."
        )
