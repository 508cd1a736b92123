"""Runs a model over batches and yields what each of its heads sees, as checked `Rows`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._data.batches import Batch
from keras_nnip._data.models import Compiled, TooGeneralError, heads_of, kept, paths_of
from keras_nnip._graph.losses import LossKind, check_loss, decide
from keras_nnip._graph.reading import Reading
from keras_nnip._graph.subgraph import always_training
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._likelihoods.protocol import Setup

_CHUNK = 4096
HEAD_SUFFIX = "_gp"


def read_outputs(model: keras.Model, x: Any) -> tuple[Any, list[tuple[int, SparseGPHead, Reading]]]:
    """The model's outputs, and for each head its place among them and its reading."""
    outputs = model(x, training=False)
    found: list[Any] = []
    for place, output in enumerate(keras.tree.flatten(outputs)):
        source = output._source if isinstance(output, PredictiveNormal) else None
        if source and source.training:
            names = ", ".join(map(repr, always_training(source.head._view.wiring.output)))
            raise ValueError(
                f"The model calls {names or 'a layer'} with training=True, as for MC dropout, so "
                "it has no one prediction to put error bars on. Build it without that, and load "
                "the weights."
            )
        if source and source.head:
            found.append((place, source.head, source.reading))
    for head in heads_of(model):
        if sum(head is other for _, other, _ in found) != 1:
            raise ValueError(
                f"The result of {head.name!r} must be exactly one of the model's outputs, as it "
                "is. Move the head to the end, after any activation or Rescaling."
            )
    return outputs, found


def _for_output(model: keras.Model, outputs: Any, place: int, given: Any, shared: bool) -> Any:
    """One output's share of targets, weights or losses, in any form that Keras takes them."""
    path = paths_of(outputs)[place]
    names = list(getattr(model, "output_names", None) or [])[place : place + 1]
    leaves, count = keras.tree.flatten(given), len(keras.tree.flatten(outputs))
    if isinstance(given, Mapping):
        for key in [*path[:1], *names, *(name.removesuffix(HEAD_SUFFIX) for name in names)]:
            if key in given and not keras.tree.is_nested(given[key]):
                return given[key]
    if len(leaves) == count and (count == 1 or not isinstance(given, Mapping) or len(path) > 1):
        return leaves[place]
    return given if shared and not keras.tree.is_nested(given) else None


def _column_block(value: tf.Tensor, mean: tf.Tensor, name: str) -> tf.Tensor:
    """`value` as `[N, width]`, with one row for each of the mean's."""
    value = value.to_tensor() if isinstance(value, tf.RaggedTensor) else value
    if value.shape.rank == mean.shape.rank - 1:
        value = value[..., None]
    if value.shape.rank != mean.shape.rank or not value.shape[:-1].is_compatible_with(
        mean.shape[:-1]
    ):
        raise ValueError(
            f"The {name} has shape {value.shape}, which does not fit the model's output, "
            f"{mean.shape}. Reshape it."
        )
    if value.shape[-1] is None:
        raise TooGeneralError(f"The {name}'s last axis is ragged. Give every row as many values.")
    return tf.reshape(tf.cast(value, mean.dtype), [-1, value.shape[-1]])


def _weights(weight: Any, mask: Any, mean: tf.Tensor) -> tf.Tensor:
    result = tf.ones_like(mean[..., :1])
    for factor in (weight, mask):
        if factor is not None:
            missing = mean.shape.rank - factor.shape.rank
            result *= tf.cast(factor, mean.dtype)[(..., *missing * [None])]
    if result.shape[-1] != 1:
        raise ValueError("`sample_weight` must have one value a row, not one for each output.")
    return tf.reshape(result, [-1, 1])


class Labelled(NamedTuple):
    """One head on one batch. Positions in time or space are rows, padding among them."""

    head: SparseGPHead
    reading: Reading
    loss: LossKind
    setup: Setup  # what a calibration would use, if the targets were not whole numbers
    rows: Rows  # with no columns of targets if there are none, and weight 0 at padding


def read_labelled(model: keras.Model, x: Any, y: Any, weight: Any) -> list[Labelled]:
    """Each head with its share of the targets and weights. It runs eagerly or in a graph."""
    outputs, found = read_outputs(model, x)
    results = []
    for place, head, reading in found:
        view, given, previous = head._view, head._choices.likelihood, head._state.setup
        loss = _for_output(model, outputs, place, getattr(model, "loss", None), shared=True)
        loss = LossKind.of(loss, view.outputs if view.wiring.linear else None)
        likelihood = decide(
            given, view.wiring, loss, previous.likelihood.name if previous else None
        )
        check_loss(likelihood, given is not None, view.wiring, loss)
        reading = view.read(reading.tensors, likelihood)
        weights = _weights(
            _for_output(model, outputs, place, weight, True), reading.mask, reading.mean
        )
        target = _for_output(model, outputs, place, y, shared=len(found) == 1)
        target = weights[:, :0] if target is None else _column_block(target, reading.mean, "target")
        if target.shape[1]:
            likelihood.check_width(target.shape[1], view.outputs)
            if loss.ignore_class is not None:
                weights *= tf.cast(target != loss.ignore_class, weights.dtype)
        query = reading.query()
        rows = Rows(*query, target, weights, row_keys(query.inputs, target, view.wiring.raw))
        results.append(Labelled(head, reading, loss, head._state.setups[likelihood.name], rows))
    return results


def checked(rows: Rows, setup: Setup) -> Rows:
    """Without those of weight 0. It raises on what no calibration can use."""
    weight = rows.weight.numpy()
    if not np.all((weight >= 0) & np.isfinite(weight)):
        raise ValueError("`sample_weight` has negative, NaN or infinite values. Remove them.")
    if not weight.all():
        rows = rows.take(np.flatnonzero(weight))
    for name, tensors in {
        "target": [rows.target],
        "input or the network's output": rows[:3],
    }.items():
        if not all(np.isfinite(tensor).all() for tensor in tensors):
            raise ValueError(
                f"Some rows have NaN or infinity in the {name}. A row counts only when it is "
                "whole, so drop those rows, fill them in, or wait for their values. If the "
                "network was trained on them, train it again."
            )
    if rows.target.shape[1]:
        setup.likelihood.check_targets(setup, rows.target)
    return rows


class Reader:
    """`heads`, `losses` and `setups` are known once the first batch has been read."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._compiled = Compiled(self._read, model)
        self.heads: list[SparseGPHead] = []
        self.losses: list[LossKind] = []
        self.setups: list[Setup] = []

    @classmethod
    def of(cls, model: keras.Model) -> "Reader":
        """One that has been traced already, if there is one."""
        return kept(model, "read", lambda: cls(model))

    def _read(self, x: Any, y: Any, weight: Any) -> list[Rows]:
        found = read_labelled(self._model, x, y, weight)
        self.heads, _, self.losses, self.setups, rows = map(list, zip(*found, strict=True))
        return rows

    def batch(self, batch: Batch) -> list[Rows]:
        """Each head's rows, unchecked."""
        return self._compiled(*batch)

    def _checked(self, parts: list[list[Rows]]) -> list[Rows]:
        return list(map(checked, map(Rows.concat, zip(*parts, strict=True)), self.setups))

    def chunks(self, batches: Iterable[Batch]) -> Iterator[list[Rows]]:
        """Some thousand rows at a time for each head, less those that are masked or weigh 0."""
        parts, size = [], 0
        for batch in batches:
            parts.append(self.batch(batch))
            size += max(rows.size for rows in parts[-1])
            if size >= _CHUNK:
                yield self._checked(parts)
                parts, size = [], 0
        if parts:
            yield self._checked(parts)
