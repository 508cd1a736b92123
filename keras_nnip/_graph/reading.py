"""Turns the tensors that a head is called on into what the mathematics reads."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import STATE_PREFIX, Native, backend
from keras_nnip._core.rows import Query, without_offsets
from keras_nnip._gp.problem import Network, Setup
from keras_nnip._graph.sources import are_raw, width_of
from keras_nnip._graph.wiring import Wiring
from keras_nnip._likelihoods.protocol import Likelihood


class Signals(NamedTuple):
    """All that the network computes for a head. The rest is TensorFlow's work on any backend."""

    output: Native  # with all its columns
    logits: Native | None  # those of a closing softmax or sigmoid, if there is one
    units: list[list[Native]]
    sources: list[Native]  # the kernel's inputs
    offsets: list[Native]  # the rest, the shift and the factor, if there are offsets
    mask: Native | None
    shift: Native | None  # the offset that is added to a classifier's logits, if there is one


class Reading(NamedTuple):
    """One call of a head."""

    output: tf.Tensor  # [..., K], what the network returns
    mean: tf.Tensor  # [..., K], the same or its logits, in float32 at least
    mask: tf.Tensor | None  # [...], False at padding
    query: Callable[[], Query]  # each position in time or space is a row
    signals: Signals | None = None

    def counted(self) -> tf.Tensor:
        """`[..., 1]`: 1, or 0 at padding."""
        ones = tf.ones_like(self.mean[..., :1])
        if self.mask is None:
            return ones
        missing = self.mean.shape.rank - self.mask.shape.rank
        return ones * tf.cast(self.mask, ones.dtype)[(..., *missing * [None])]

    def positions(self) -> tf.Tensor:
        """`[..., 1]`: how many of its row's positions count, or 0 at padding."""
        counted = self.counted()
        return counted * tf.reduce_sum(counted, range(1, counted.shape.rank), keepdims=True)


def network_weights(model: keras.Layer) -> list[keras.Variable]:
    weights = (w for w in model.weights if not w.name.startswith(STATE_PREFIX))
    return [w for w in weights if not _private.is_recurrent_state(w)]


def _widened(tensor: tf.Tensor | tf.SparseTensor) -> tf.Tensor:
    if isinstance(tensor, tf.Tensor) and tensor.dtype in (tf.float32, tf.float64):
        return tensor
    if isinstance(tensor, tf.SparseTensor):
        tensor = tf.ensure_shape(tf.sparse.to_dense(tensor), tensor.shape)
    tensor = tf.convert_to_tensor(tensor)
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _flattened(value: tf.Tensor, row_shape: tuple[int, ...]) -> tf.Tensor:
    # A recurrent or pooling network takes any length, which the kernel does not.
    if row_shape and not value.shape[-len(row_shape) :].is_compatible_with(row_shape):
        raise ValueError(
            f"The head was built for rows of shape {row_shape}, and got a batch of shape "
            f"{value.shape}. Pass that size, or put None in keras.Input for a size that varies."
        )
    flat = len(row_shape) == 1 and value.shape.rank == 2 and value.shape[1] is not None
    return value if flat else tf.reshape(value, [-1, int(np.prod(row_shape))])


def _joined(parts: Iterable[tf.Tensor]) -> tf.Tensor:
    first, *rest = parts
    return tf.concat([first, *rest], 1) if rest else first


def _trained_weights(model: keras.Layer) -> list[keras.Variable]:
    """The weights fitted to these rows: the trainable ones, or all if the model is frozen."""
    return model.trainable_weights or network_weights(model)


def _parameter_count(weights: Sequence[keras.Variable]) -> int:
    return sum({id(w): int(np.prod(w.shape)) for w in weights}.values())


@dataclass(eq=False)
class NetworkView:
    """The network from the kernel's inputs to the output, with the read-out that a head added."""

    wiring: Wiring
    readout: keras.layers.Dense | None

    @property
    def outputs(self) -> int:
        return self.readout.units if self.readout else self.wiring.outputs

    def output(self, tensors: Sequence[Native]) -> Native:
        """What the network returns, from the native tensors that the head is called on."""
        return self.picked(self._whole(tensors))

    def picked(self, whole: Native) -> Native:
        columns = self.wiring.columns
        return keras.ops.take(whole, np.array(columns), axis=-1) if columns else whole

    def _whole(self, tensors: Sequence[Native]) -> Native:
        return self.readout(tensors[0]) if self.readout else tensors[0]

    def signals(self, tensors: Sequence[Native]) -> Signals:
        """All that the network computes for the head, from the native tensors it is called on."""
        wiring, count = self.wiring, len(self.wiring.tensors)
        _, units, logits, sources, meeting = keras.tree.pack_sequence_as(
            wiring.arranged, list(tensors[:count])
        )
        mask = _private.mask_of(tensors[-1 if len(tensors) > count else 0])
        whole = self._whole(tensors)
        if wiring.fused:
            with _private.uncast_weights():
                logits = wiring.fused_logits(units[0][0], whole)
        offsets = wiring.offsets.parts(meeting, whole) if wiring.offsets else []
        shift = offsets[1] if offsets and not wiring.link else None
        if wiring.logit_shift:
            shift = wiring.logit_shift(sources, logits)
        return Signals(whole, logits if wiring.link else None, units, sources, offsets, mask, shift)

    def read(self, signals: Signals, likelihood: Likelihood) -> Reading:
        """The mean is the logits if the network ends in the likelihood's link, else the output."""
        wiring, (whole, logits, units, sources, offsets, mask, shift) = self.wiring, signals
        mean = logits if wiring.link == likelihood.name else whole
        unpicked = _widened(mean)
        output, mean = self._picked(whole), self._picked(unpicked)

        def rows(value: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
            value = _flattened(_widened(value), shape)
            return value if value.dtype == mean.dtype else tf.cast(value, mean.dtype)

        def query() -> Query:
            inputs = _joined(map(rows, sources, wiring.source_shapes))
            products = (
                reduce(operator.mul, (rows(value, term[0].shape[-1:]) for value in values))
                for values, term in zip(units, wiring.units, strict=True)
            )
            found = Query(inputs, _joined(products), rows(mean, (self.outputs,)))
            if likelihood.takes_logits and shift is not None:
                return found._replace(shift=rows(self._picked(shift), (self.outputs,)))
            if likelihood.takes_logits:
                return found
            rest = unpicked
            if offsets:
                rest = offsets[0]
                picked = (rows(self._picked(part), (self.outputs,)) for part in offsets)
                found = found._replace(offsets=_joined(picked))
            if others := wiring.other_columns:
                gathered = tf.gather(rest, others, axis=-1)
                found = found._replace(others=rows(gathered, (len(others),)))
            return found

        return Reading(output, mean, mask, query, signals)

    def _picked(self, value: tf.Tensor) -> tf.Tensor:
        columns = self.wiring.columns
        return tf.gather(value, columns, axis=-1) if columns else value

    def run(self, inputs: tf.Tensor, likelihood: Likelihood) -> tuple[tf.Tensor, tf.Tensor]:
        """The units and the mean without offsets, in float64, from the kernel's inputs `[N, d]`."""
        sources = self.wiring.as_sources(inputs)
        signals = backend.run(lambda values: self.signals(self.wiring.run(values)), sources)
        query = without_offsets(self.read(signals, likelihood).query())
        return tf.cast(query.units, tf.float64), tf.cast(query.mean, tf.float64)

    def within(self, model: keras.Layer, setup: Setup) -> Network:
        """What calibration needs to know of this network, as a part of `model`."""
        wiring, trained, full = self.wiring, _trained_weights(model), setup.layout.full
        visible = [*wiring.graph.weights, *(self.readout.weights if self.readout else [])]
        trained_ids, checked = set(map(id, trained)), set(map(id, visible if full else []))
        slots = [
            slot._replace(
                learnt=any(id(w) in trained_ids for w in table.weights),
                vectors=partial(backend.run, table),
            )
            for slot, table in zip(wiring.slots, wiring.tables, strict=True)
        ]
        relu = None if wiring.relu_slope is None else (wiring.relu_weights(), wiring.relu_slope)
        unchecked = [] if wiring.raw and full else [w for w in trained if id(w) not in checked]
        raw_sources = [source for source in wiring.graph.sources if are_raw([source])]
        # The kernel may read the user's own columns beside a layer's outputs. Ids do not count.
        has_columns = wiring.raw or width_of(raw_sources, wiring.leading) > len(slots)
        return Network(
            partial(self.run, likelihood=setup.likelihood),
            wiring.raw,
            _parameter_count([*trained, *visible]),
            relu,
            slots,
            _parameter_count(unchecked),
            has_columns,
            bool(wiring.offsets and wiring.offsets.rectified),
            wiring.offset_columns if setup.likelihood.takes_logits else None,
        )
