"""Runs a model over batches, and yields what each of its heads sees."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import Nested
from keras_nnip._core.rows import Rows, count_numbers, row_keys
from keras_nnip._data.batches import Batch
from keras_nnip._data.calls import TooGeneralError, compiled
from keras_nnip._data.models import for_output, heads_of, kept
from keras_nnip._gp.problem import Setup
from keras_nnip._graph.losses import (
    CENSORED_FORM,
    LossFunction,
    LossKind,
    check_flags,
    check_loss,
    decide,
    ignored_classes,
)
from keras_nnip._graph.reading import Reading
from keras_nnip._graph.subgraph import Subgraph
from keras_nnip._layer.distribution import PredictiveNormal, concatenate, evaluation_of
from keras_nnip._layer.evaluation import Evaluation
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.status import Status

_CHUNK = 4096


def readings(model: keras.Model, outputs: object) -> list[tuple[int, SparseGPHead, Reading]]:
    """For each head, its place among the model's outputs, and its reading."""
    found = []
    calls = dict(enumerate(map(evaluation_of, keras.tree.flatten(outputs))))
    for head in heads_of(model):
        own = [(i, call) for i, call in calls.items() if call and call.freshness is head._freshness]
        if any(call.training for _, call in own) or (not own and _random_layers(head)):
            names = _random_layers(head)
            raise ValueError(
                f"The model calls {names or 'a layer'} with training=True, as for MC dropout, so "
                "it has no one prediction to put error bars on. Build it without that, and load "
                "the weights."
            )
        if len(own) != 1:
            raise ValueError(
                f"The result of {head.name!r} must be exactly one of the model's outputs, as it "
                "is. Move the head to the end, after any activation or Rescaling."
            )
        found.append((own[0][0], head, own[0][1].reading))
    return sorted(found, key=lambda each: each[0])


def _random_layers(head: SparseGPHead) -> str:
    """The names of the layers before the head that were called with `training=True`."""
    nodes = Subgraph.behind(head._view.wiring.output).nodes if head._view else []
    random = (node for node in nodes if _private.arguments(node)[1].get("training"))
    return ", ".join(repr(node.operation.name) for node in random)


def _target_columns(value: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    """`value` as `[N, width]` in float64, with one row for each of the mean's."""
    value = value.to_tensor() if isinstance(value, tf.RaggedTensor) else value
    if value.shape.rank == mean.shape.rank - 1:
        value = value[..., None]
    same_rank = value.shape.rank == mean.shape.rank
    if not same_rank or not value.shape[:-1].is_compatible_with(mean.shape[:-1]):
        raise ValueError(
            f"The target has shape {value.shape}, which does not fit the model's output, "
            f"{mean.shape}. Reshape it."
        )
    if value.shape[-1] is None:
        raise TooGeneralError("The target's last axis is ragged. Give every row as many values.")
    return tf.reshape(tf.cast(value, tf.float64), [-1, value.shape[-1]])


def _weights(weight: tf.Tensor | None, reading: Reading) -> tf.Tensor:
    result = reading.counted()
    if weight is not None:
        missing = result.shape.rank - weight.shape.rank
        result *= tf.cast(weight, result.dtype)[(..., *missing * [None])]
    if result.shape[-1] != 1:
        raise ValueError("`sample_weight` must have one value a row, not one for each output.")
    return tf.reshape(result, [-1, 1])


def _values_and_floors(given: tf.Tensor, censored: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Targets and floors for `Rows`. A bad flag gives a floor of inf, which `checked` refuses."""
    floor = tf.fill(tf.shape(given), np.float64(np.nan))
    if censored:
        if given.shape[1] != 2:
            raise ValueError(f"{CENSORED_FORM} Got a last axis of {given.shape[1]}.")
        given, flag = tf.split(given, 2, 1)
        floor = tf.where(flag == 1, floor[:, :1], tf.where(flag == 0, given, np.float64(np.inf)))
    return given, tf.where(tf.math.is_nan(given), np.float64(-np.inf), floor)


class Labelled(NamedTuple):
    """What one head sees of one batch. Each position in time or space is a row, even padding."""

    head: SparseGPHead
    reading: Reading
    loss: LossFunction | str | None  # the compiled one
    setup: Setup  # the one that a calibration would use, unless the targets turn out to be counts
    rows: Rows  # with no columns of targets if there are none, and weight 0 at padding
    given: tf.Tensor  # the targets in float64, before they were rounded to the rows' dtype

    def distribution(self) -> PredictiveNormal:
        """The distribution `[N, K]` at the rows. The head must be ready."""
        return distribution_of(self.head, self.rows)


def distribution_of(head: SparseGPHead, rows: Rows) -> PredictiveNormal:
    reading = Reading(rows.mean, rows.mean, None, lambda: rows.query)
    call = Evaluation(head._freshness, head._setup(), reading, [], status=Status.READY)
    return PredictiveNormal._of(call)


def loss_kind(head: SparseGPHead, loss: LossFunction | str | None) -> LossKind:
    return LossKind.of(loss, head._view.outputs if head._view.wiring.linear else None)


def read_labelled(model: keras.Model, outputs: object, y: object, weight: object) -> list[Labelled]:
    """Each head with its share of the targets and weights. It runs eagerly or in a graph."""
    found, results = readings(model, outputs), []
    for place, head, reading in found:
        view, chosen, last = head._view, head._choices.likelihood, head._state.setup
        compiled_loss = for_output(model, outputs, place, getattr(model, "loss", None), True)
        loss = loss_kind(head, compiled_loss)
        likelihood = decide(chosen, view.wiring, loss, last.likelihood.name if last else None)
        check_loss(likelihood, chosen is not None, view.wiring, loss)
        assert reading.signals is not None
        reading = view.read(reading.signals, likelihood)
        weights = _weights(for_output(model, outputs, place, weight, True), reading)
        target = for_output(model, outputs, place, y, shared=len(found) == 1)
        if target is None:
            exact = tf.cast(weights[:, :0], tf.float64)
        else:
            exact = _target_columns(target, reading.mean)
        stated, floor = tf.cast(exact, weights.dtype), None
        if stated.shape[1] and not likelihood.takes_logits:
            exact, floor = _values_and_floors(exact, head._choices.censored)
            floor = tf.ensure_shape(tf.cast(floor, weights.dtype), [None, exact.shape[1]])
        target = tf.cast(exact, weights.dtype)
        if target.shape[1]:
            likelihood.check_width(target.shape[1], view.outputs)
            for label in ignored_classes(compiled_loss, likelihood, view.outputs):
                weights *= tf.cast(target != label, weights.dtype) if target.shape[1] == 1 else 1
        query = reading.query()
        # Rows that differ only in their offsets are no copies of each other.
        known = [] if query.offsets is None else tf.split(query.offsets, 3, 1)[1:]
        key = row_keys(query.inputs, tf.concat([stated, *known], 1), view.wiring.raw)
        rows = Rows(target=target, weight=weights, key=key, floor=floor, **query._asdict())
        setup = head._state.setups[likelihood.name]
        results.append(Labelled(head, reading, compiled_loss, setup, rows, exact))
    return results


def checked(rows: Rows, setup: Setup) -> Rows:
    """The rows less those of weight 0. It raises on values that no calibration can use."""
    weight = rows.weight.numpy()
    if not np.all((weight >= 0) & np.isfinite(weight)):
        raise ValueError("`sample_weight` has negative, NaN or infinite values. Remove them.")
    if not weight.all():
        rows = rows.take(np.flatnonzero(weight))
    if not all(tf.reduce_all(tf.math.is_finite(part)) for part in rows.query if part is not None):
        raise ValueError(
            "Some rows have NaN or infinity in the input or the network's output. Drop those rows, "
            "or fill them in. If the network was trained on them, train it again."
        )
    if np.isinf(rows.target).any():
        raise ValueError(
            "Some rows have infinity in the target. Correct them, or put NaN where it is not known."
        )
    check_flags(rows.floor is None or ~np.isposinf(rows.floor))
    if (known := rows.informative()).target.shape[1]:
        setup.check_targets(known.target)
    return rows


def _rows(labelled: Labelled) -> Rows:
    return labelled.rows


class Chunk(NamedTuple):
    """What was measured of one head over some batches. Each position has an entry."""

    values: Any  # a structure of tensors `[N, ...]` and distributions
    row: np.ndarray  # [N], ascending: the entry's row, counted from the start of the data
    rows_read: int  # so far
    first: tuple[Nested[tf.Tensor], Any]  # the first of these batches' inputs, and its values


class Reader:
    """Runs `measure(labelled)` for each head in a graph. By default that gives the `Rows`.

    `heads`, `losses` and `setups` are known once the first batch has been read.
    """

    def __init__(self, model: keras.Model, measure: Callable[[Labelled], object]) -> None:
        self._model, self._measure = model, measure
        self._compiled = compiled(model, self._read)
        self.heads: list[SparseGPHead] = []
        self.losses: list[LossFunction | str | None] = []
        self.setups: list[Setup] = []

    @classmethod
    def of(cls, model: keras.Model, measure: Callable[[Labelled], object] = _rows) -> "Reader":
        """The model's reader for this `measure`. It is kept, so that it is traced only once."""
        return kept(model, measure, lambda: cls(model, measure))

    def _read(self, outputs: object, y: object, weight: object) -> list[tuple[object, tf.Tensor]]:
        """For each head, what was measured, and the numbers of rows and of positions in a row."""
        found = read_labelled(self._model, outputs, y, weight)
        self.heads, _, self.losses, self.setups, *_ = map(list, zip(*found, strict=True))
        shapes = (tf.shape(each.reading.mean) for each in found)
        sizes = (tf.stack([shape[0], tf.reduce_prod(shape[1:-1])]) for shape in shapes)
        return list(zip((self._measure(each) for each in found), sizes, strict=True))

    def batch(self, batch: Batch) -> list[Any]:
        return [values for values, _ in self._compiled(*batch)]

    def chunks(
        self, batches: Iterable[Batch], most_numbers: int | None = None
    ) -> Iterator[list[Chunk]]:
        """Yields a chunk for each head, every few thousand entries or at `most_numbers`."""
        start, remaining = 0, iter(batches)
        for first in remaining:
            parts, entries, numbers = [], 0, 0
            for batch in itertools.chain([first], remaining):
                parts.append(self._compiled(*batch))
                entries += max(int(np.prod(size)) for _, size in parts[-1])
                if most_numbers:
                    numbers += count_numbers(parts[-1])
                if entries >= _CHUNK or (most_numbers and numbers >= most_numbers):
                    break
            chunks = [_joined(own, start, first[0]) for own in zip(*parts, strict=True)]
            start = chunks[0].rows_read
            yield chunks


def _joined(
    parts: Sequence[tuple[object, tf.Tensor]], start: int, first_inputs: Nested[tf.Tensor]
) -> Chunk:
    values, sizes = zip(*parts, strict=True)
    rows, positions = np.transpose([np.asarray(size) for size in sizes])
    row = start + np.repeat(np.arange(rows.sum()), np.repeat(positions, rows))
    joined = tf.nest.map_structure(concatenate, *values)
    return Chunk(joined, row, start + int(rows.sum()), (first_inputs, values[0]))
