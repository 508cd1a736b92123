"""Finds the read-out, the units and the kernel's inputs behind the tensor that a head is given."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from keras_nnip import _private
from keras_nnip._backend import Native, Nested, backend
from keras_nnip._core.devices import on_cpu
from keras_nnip._format.migrations import ADOPT_BY_NAME
from keras_nnip._gp.categories import Slot
from keras_nnip._graph import sources
from keras_nnip._graph.offsets import LogitShift, Offsets
from keras_nnip._graph.stage import Stage, before_link
from keras_nnip._graph.subgraph import Subgraph, inputs_of
from keras_nnip._graph.tail import Tail, Term
from keras_nnip._private import Node


@dataclass(frozen=True, eq=False)
class Wiring:
    output: keras.KerasTensor  # what the network returns without the head
    units: list[Term]
    logits: keras.KerasTensor  # the input of a closing softmax or sigmoid, else `output`
    graph: Subgraph  # from the kernel's inputs to `output`, or to where it meets the offsets
    slots: list[Slot]
    tables: list[layers.Embedding]  # the layer of each slot
    raw: bool  # whether the kernel's inputs have passed through no weights
    adopts: bool  # whether `output` is the prediction, so that the head adds no read-out
    linear: bool  # whether the output could be logits
    link: str | None  # the likelihood that a closing softmax or sigmoid stands for
    link_binds: bool  # Keras' own softmax or sigmoid, which a regression loss cannot overrule
    fused: keras.Layer  # the read-out, if the logits exist only inside it; else None
    relu_slope: float | None
    tempered: bool  # whether the logits are other than the read-out's product
    before_relu: Sequence[Node]  # the affine layers after the hidden Dense
    distorted_by: str | None  # a layer that changes the probabilities of `link`
    offsets: Offsets | None
    columns: tuple[int, ...] | None  # the predictions among the output's columns
    logit_shift: LogitShift | None

    @property
    def tensors(self) -> list[keras.KerasTensor]:
        """All that a head reads."""
        return keras.tree.flatten(self.arranged)

    @property
    def arranged(self) -> list[Nested[keras.KerasTensor]]:
        meeting = self.offsets.graph.sources if self.offsets else []
        return [self.output, self.units, self.logits, self.graph.sources, meeting]

    @property
    def outputs(self) -> int:
        return len(self.columns) if self.columns else self.output.shape[-1]

    @property
    def leading(self) -> int:
        """How many of the output's axes count rows and positions."""
        return len(self.output.shape) - 1

    @property
    def source_shapes(self) -> list[tuple[int, ...]]:
        """The shape of each of the kernel's inputs at one row or position."""
        return [source.shape[self.leading :] for source in self.graph.sources]

    @property
    def other_columns(self) -> list[int]:
        return sorted(set(range(self.output.shape[-1])) - set(self.columns)) if self.columns else []

    @property
    def unit_count(self) -> int:
        return sum(term[0].shape[-1] for term in self.units)

    @cached_property
    def upstream(self) -> list[keras.Operation]:
        """All the layers and ops that lead to the output, in order."""
        return [node.operation for node in Subgraph.behind(self.output, masks=False).nodes]

    @property
    def input_width(self) -> int:
        return int(sources.width_of(self.graph.sources, self.leading))

    @property
    def identity(self) -> tuple[int, int, set[int]]:
        """A value that two walks of one network share, as when a Sequential is rebuilt."""
        return self.input_width, self.unit_count, set(map(id, self.graph.weights))

    @property
    def offset_columns(self) -> np.ndarray | None:
        """`[d]`: which of the kernel's inputs are read only by the logits' offset."""
        shift, widths = self.logit_shift, list(map(math.prod, self.source_shapes))
        return np.repeat(shift.only, widths) if shift else None

    def as_sources(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        """The kernel's inputs `[N, d]`, in the shapes and dtypes of the graph's sources."""
        shapes = self.source_shapes
        dtypes = [t.dtype if "float" in t.dtype else "float32" for t in self.graph.sources]
        parts = tf.split(inputs, list(map(math.prod, shapes)), 1)
        return [
            tf.reshape(tf.cast(part, dtype), [-1, *(self.leading - 1) * [1], *shape])
            for part, dtype, shape in zip(parts, dtypes, shapes, strict=True)
        ]

    def run(self, values: list[Native]) -> list[Native]:
        """The values of `tensors`, given those of the kernel's inputs. Any offsets are neutral."""
        if self.offsets is None:
            return self.graph.run(values, self.tensors, training=False)
        units, trained = keras.tree.flatten(self.units), self.offsets.trained
        found = self.graph.run(values, [*units, *trained], training=False)
        meeting = self.offsets.neutral(found[len(units) :])
        output, logits = self.offsets.graph.run(meeting, [self.output, self.logits], training=False)
        return [output, *found[: len(units)], logits, *values, *meeting]

    def fused_logits(self, units: Native, probs: Native) -> Native:
        """The logits behind `probs`. Those saturate, so a plain read-out's product is redone.

        The product is the network's, so it is rounded as the network's is, also to TF32. More exact
        logits could have another arg-max than the network's output.
        """
        layer = self.fused
        if self.tempered or type(layer) not in sources.READOUTS:
            probs = ops.cast(probs, "float32")
            log = ops.log(ops.maximum(probs, 1e-37))
            odds = self.link != "categorical"
            return log - ops.log(ops.maximum(1 - probs, 1e-8)) if odds else log
        if layer.quantization_mode:
            logits = ops.cast(_private.without_activation(layer)(units), "float32")
            return ops.log_softmax(logits) if self.link == "categorical" else logits
        units = ops.cast(units, layer.variable_dtype)
        kernel = ops.cast(ops.convert_to_tensor(layer.kernel), layer.variable_dtype)
        if isinstance(layer, sources.CONVOLUTIONS):
            logits = layer.convolution_op(units, kernel)
        else:
            logits = ops.matmul(units, kernel)
        logits = logits + layer.bias if layer.use_bias else logits
        flattened = len(self.units[0][0].shape) > len(self.output.shape)
        return ops.reshape(logits, [-1, logits.shape[-1]]) if flattened else logits

    @on_cpu
    def relu_weights(self) -> tf.Tensor:
        """The hidden layer's weights and bias `[H, d + 1]`, with later affine layers folded in.

        This runs on the CPU, since a GPU's products would round the weights to TF32.
        """
        layer = self.graph.nodes[0].operation
        if type(layer) is layers.Dense and not layer.quantization_mode:
            kernel = tf.convert_to_tensor(backend.to_tf(layer.kernel))
            kernel = tf.cast(kernel, layer.variable_dtype)
            rows = tf.concat([kernel, tf.zeros_like(kernel[:1])], 0)
            rows = rows + backend.to_tf(layer.bias) if layer.use_bias else rows
        else:
            # Its `kernel` may hold integer codes, so ask it for the images of a basis and of 0.
            width = self.graph.sources[0].shape[-1]
            rows = backend.run(_private.without_activation(layer), tf.eye(width + 1, width))
        for node in self.before_relu:
            shaped = tf.reshape(rows, [len(rows), *(self.leading - 1) * [1], -1])
            rows = tf.reshape(backend.run(node.operation, shaped), rows.shape)
        rows = tf.cast(rows, tf.float64)
        return tf.transpose(tf.concat([rows[:-1] - rows[-1:], rows[-1:]], 0))


def _adopts_unasked(stage: Stage, likelihood: str | None, by_name: bool) -> bool:
    """Whether the stage looks like a prediction, and not like a hidden layer."""
    if not stage.activated or stage.output.shape[-1] == 1:
        return True
    link = stage.link_by_name if by_name else stage.link
    if link == "categorical" or link == likelihood == "bernoulli":
        return True
    return not by_name and (stage.linear or stage.has_softmax)


def _hidden_stage(units: list[Term], method: str) -> Stage:
    hidden = Stage.ending_at(units[0][0], open_nested=False)
    several = len(keras.tree.flatten(units)) > 1
    if several or not isinstance(hidden.layer, layers.Dense):
        raise ValueError(
            f'method="{method}" needs a hidden Dense layer, but the units come from '
            f'{"several layers" if several else hidden.describe()}. Use method="full".'
        )
    return hidden


def wire(
    given: keras.KerasTensor,
    method: str,
    likelihood: str | None,
    adopt: bool | str | None,
    columns: tuple[int, ...] | None = None,
) -> Wiring:
    """`adopt` says whether `given` is the prediction. With None, the last activation decides."""
    stage = Stage.ending_at(given, open_nested=adopt is not False or method != "full")
    if adopt is not True and not stage.is_readout and (adopt is not False or stage.node is None):
        raise ValueError(
            f"SparseGPHead found no Dense layer before it, only {stage.describe()}. Put a Dense "
            "layer there, or give the head `units` to add a read-out to that layer's outputs. If "
            "that is the prediction of a trained model already, use keras_nnip.attach."
        )
    if not isinstance(adopt, bool):
        adopt = _adopts_unasked(stage, likelihood, by_name=adopt == ADOPT_BY_NAME)
    units, offsets, link = list[Term]([(stage.output,)]), None, None
    if adopt:
        tail = Tail.ending_at(stage.output)
        link = stage.link
        if not stage.is_readout:
            tail.check()
            stage = Stage.ending_at(tail.output, open_nested=False)
            link = stage.link if stage.activated else tail.link
        # The mask of a read-out's softmax is no offset.
        offsets = None if stage.is_readout else Offsets.of(tail)
        units = (offsets and tail.units(offsets.trained)) or []
        if not units:
            units, offsets = tail.units([tail.output]) or [(tail.output,)], None
    output = stage.output
    closing = stage.logits_enter if link else None
    # The logits are a tensor of the graph only if the link is a step apart from the read-out.
    separate = closing is not None and closing is not stage.node
    logits = inputs_of(closing)[0] if separate else output
    if logits.shape != output.shape:  # a 1 × 1 image, flattened after its activation
        logits, separate, closing = output, False, None
    slots, tables = list[Slot](), list[layers.Embedding]()
    ends = offsets.trained if offsets else [output]
    hidden = None if method == "full" else _hidden_stage(units, method)
    if hidden is None:
        last = sources.back_to(ends, keras.tree.flatten(units))
        may_hold_offset = offsets.may_hold_one if offsets else lambda _: False
        graph = sources.reach_back(output, last, ends, may_hold_offset)
        if len(output.shape) == 2:
            graph, slots, tables = sources.with_ids(graph)
    else:
        graph = sources.back_to(ends, inputs_of(hidden.node)[:1])
    shift = None
    if link and tail.untrained and (before := before_link(output, link)) is not None:
        shift = LogitShift.of(before, graph)
    return Wiring(
        output=output,
        units=units,
        logits=logits,
        graph=graph,
        slots=slots,
        tables=tables,
        raw=sources.are_raw(graph.sources),
        adopts=adopt,
        linear=not adopt or (stage.linear and not link),
        link=link,
        link_binds=bool(link and stage.link_by_name),
        fused=stage.layer if link and not separate else None,
        relu_slope=hidden.relu_slope if hidden else None,
        tempered=closing is None or not stage.is_readout,
        before_relu=hidden.before_relu if hidden else (),
        distorted_by=stage.distorted_by if link else None,
        offsets=offsets,
        columns=columns,
        logit_shift=shift,
    )
