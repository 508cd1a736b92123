"""Finds the read-out, the units and the kernel's inputs behind the tensor that a head is given."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import activations, layers

from keras_nnip import _private
from keras_nnip._graph import categories, sources
from keras_nnip._graph.subgraph import Subgraph, inputs_of, unnest
from keras_nnip._math.categories import Slot
from keras_nnip._private import Node

_PASS_THROUGH = (*sources.ACTIVATIONS, *sources.AFFINE, *sources.NORMALISATIONS)
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_SQUASHES = {activations.softmax: "categorical", activations.sigmoid: "bernoulli"}


def _inner(layer: Any) -> Any:
    return layer.layer if isinstance(layer, layers.TimeDistributed) else layer


def _activation(layer: Any) -> Any:
    """A layer's activation function, the layer itself if it is one, or None."""
    layer = _inner(layer)
    function = getattr(
        layer, "activation", layer if isinstance(layer, sources.ACTIVATIONS) else None
    )
    if isinstance(function, layers.Softmax) and function.axis == -1:
        return activations.softmax
    return None if function is activations.linear else function


class Stage(NamedTuple):
    """A layer, and the activations, dropout and normalisation that follow it."""

    output: keras.KerasTensor
    node: Node | None
    after: list[Node]

    @classmethod
    def ending_at(cls, output: keras.KerasTensor, open_nested: bool) -> "Stage":
        after: list[Node] = []
        node = _private.producer(output)
        while node is not None and isinstance(_inner(node.operation), _PASS_THROUGH):
            after.insert(0, node)
            node = _private.producer(inputs_of(node)[0])
        start = inputs_of(after[0])[0] if after else output
        opened = unnest(start) if open_nested else start
        if opened is start:
            return cls(output, node, after)
        return cls.ending_at(Subgraph([start], after).run([opened], [output])[0], open_nested)

    @property
    def layer(self) -> Any:
        return None if self.node is None else _inner(self.node.operation)

    @property
    def activated(self) -> list[Node]:
        return [node for node in [self.node, *self.after] if node and _activation(node.operation)]

    @property
    def squash(self) -> str | None:
        """The likelihood that a closing softmax or sigmoid stands for."""
        if not self.activated or any(
            isinstance(node.operation, layers.Rescaling) for node in self.after[-1:]
        ):
            return None
        return _SQUASHES.get(_activation(self.activated[-1].operation))

    def describe(self) -> str:
        if self.node is None:
            return "the model's input"
        return f"layer {self.node.operation.name!r} ({type(self.node.operation).__name__})"


@dataclass(frozen=True, eq=False)
class Wiring:
    output: keras.KerasTensor  # what the network returns without the head
    units: keras.KerasTensor
    logits: keras.KerasTensor  # the input of a closing Activation layer, else `output`
    graph: Subgraph  # from the kernel's inputs to `output`
    slots: list[Slot]
    tables: list[layers.Embedding]  # each slot's
    raw: bool
    adopts: bool
    linear: bool  # whether the output could be logits
    squash: str | None
    fused: Any  # the read-out, if the softmax or sigmoid is part of it
    relu_slope: float | None

    @property
    def taps(self) -> list[keras.KerasTensor]:
        return [self.output, self.units, self.logits, *self.graph.sources]

    @property
    def input_width(self) -> int:
        return int(sources.width_of(self.graph.sources, len(self.output.shape) - 1))

    @property
    def identity(self) -> tuple[int, int, set[int]]:
        """The same for two walks of one network, as when a Sequential is rebuilt."""
        return self.input_width, self.units.shape[-1], set(map(id, self.graph.weights))

    def run(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        """The values of `taps` for the kernel's inputs `[N, d]`."""
        leading = len(self.output.shape) - 1
        shapes = [source.shape[leading:] for source in self.graph.sources]
        parts = tf.split(inputs, [int(np.prod(shape)) for shape in shapes], 1)
        values = [
            tf.reshape(tf.cast(part, _float(source)), [-1, *(leading - 1) * [1], *shape])
            for part, source, shape in zip(parts, self.graph.sources, shapes, strict=True)
        ]
        return self.graph.run(values, self.taps, training=False)

    def fused_logits(self, units: tf.Tensor, probs: tf.Tensor) -> tf.Tensor:
        """Worked out again where the read-out is a plain product, since `probs` saturate."""
        layer = self.fused
        if type(layer) not in (layers.Dense, *_CONVOLUTIONS) or layer.quantization_mode:
            probs = tf.cast(probs, tf.float32)
            log = tf.math.log(tf.maximum(probs, 1e-37))
            if self.squash == "categorical":
                return log
            return log - tf.math.log(tf.maximum(1 - probs, 1e-8))
        units = tf.cast(units, layer.variable_dtype)
        kernel = tf.convert_to_tensor(layer.kernel)
        if isinstance(layer, _CONVOLUTIONS):
            logits = layer.convolution_op(units, kernel)
        else:
            logits = keras.ops.matmul(units, kernel)
        return logits + layer.bias if layer.use_bias else logits

    def relu_weights(self) -> tf.Tensor:
        """`[H, d + 1]`, read off the affine layers before the ReLU so that they are folded in."""
        dense, *rest = self.graph.nodes
        kernel, layer = tf.convert_to_tensor(dense.operation.kernel), dense.operation
        rows = tf.concat([kernel, tf.zeros_like(kernel[:1])], 0)
        rows = rows + layer.bias if layer.use_bias else rows
        for node in [] if _activation(layer) else rest:
            if _activation(node.operation):
                break
            shaped = tf.reshape(rows, [len(rows), *(len(self.output.shape) - 2) * [1], -1])
            rows = tf.reshape(node.operation(shaped), rows.shape)
        rows = tf.cast(rows, tf.float64)
        return tf.transpose(tf.concat([rows[:-1] - rows[-1:], rows[-1:]], 0))


def _float(tensor: keras.KerasTensor) -> str:
    return tensor.dtype if "float" in tensor.dtype else "float32"


def _relu_slope(stage: Stage) -> float | None:
    """The negative slope, if the stage is affine layers and then one (leaky) ReLU."""
    if stage.node is None or len(stage.activated) != 1 or stage.layer is not stage.node.operation:
        return None
    nodes = [stage.node, *stage.after]
    if not all(
        isinstance(n.operation, sources.AFFINE) for n in nodes[1 : nodes.index(stage.activated[0])]
    ):
        return None
    function = _activation(stage.activated[0].operation)
    plain = (
        isinstance(function, layers.ReLU) and function.max_value is None and not function.threshold
    )
    if plain or isinstance(function, layers.LeakyReLU):
        return float(function.negative_slope)
    return {activations.relu: 0.0, activations.leaky_relu: 0.2}.get(function)


def _is_readout(stage: Stage) -> bool:
    if stage.node is None or not isinstance(stage.layer, (layers.Dense, *_CONVOLUTIONS)):
        return False
    keeps_positions = inputs_of(stage.node)[0].shape[:-1] == stage.output.shape[:-1]
    return keeps_positions and getattr(stage.layer, "data_format", None) != "channels_first"


def _adopts_unasked(stage: Stage, likelihood: str | None) -> bool:
    if not stage.activated or stage.squash == "categorical" or stage.output.shape[-1] == 1:
        return True
    return stage.squash == "bernoulli" and likelihood == "bernoulli"


def _check_readout(stage: Stage, must_adopt: bool) -> None:
    if must_adopt and not _is_readout(stage):
        raise ValueError(
            f"No Dense read-out found: the output comes from {stage.describe()}. End the model "
            "in a Dense layer, or a channels-last convolution that keeps the image size; only "
            "activations, dropout, normalisation and Rescaling may follow it. Or add a new "
            "read-out with SparseGPHead(units) and train that. A nested model must be called with "
            "its inputs in the form that it was built with, and no `training`."
        )
    if not must_adopt and not _is_readout(stage):
        raise ValueError(
            f"SparseGPHead found no Dense layer before it, only {stage.describe()}. Put a Dense "
            "layer there, or give the head `units` to add a read-out to that layer's outputs."
        )


def wire(
    given: keras.KerasTensor, method: str, likelihood: str | None, adopt: bool | None
) -> Wiring:
    """`adopt` says whether the last layer is the read-out; with None its activation decides."""
    stage = Stage.ending_at(given, open_nested=adopt is not False or method != "full")
    if adopt is not False:
        _check_readout(stage, must_adopt=bool(adopt))
    elif stage.node is None:
        _check_readout(stage, must_adopt=False)
    adopts = _adopts_unasked(stage, likelihood) if adopt is None else adopt
    output = stage.output
    units = inputs_of(stage.node)[0] if adopts else output
    squash = stage.squash if adopts else None
    separate = squash is not None and stage.activated[-1] is not stage.node
    hidden = Stage.ending_at(units, open_nested=False)
    slots: list[Slot] = []
    tables: list[layers.Embedding] = []
    if method == "full":
        graph = sources.reach_back(output, units)
        if len(output.shape) == 2:
            graph, slots, tables = categories.with_ids(graph)
    elif isinstance(hidden.layer, layers.Dense):
        start = inputs_of(hidden.node)[0]
        graph = Subgraph.behind(output, lambda node: all(t is not start for t in node.outputs))
    else:
        raise ValueError(
            f'method="{method}" needs a hidden Dense layer, but the units come from '
            f'{hidden.describe()}. Use method="full".'
        )
    return Wiring(
        output=output,
        units=units,
        logits=inputs_of(stage.activated[-1])[0] if separate else output,
        graph=graph,
        slots=slots,
        tables=tables,
        raw=sources.are_raw(graph.sources),
        adopts=adopts,
        linear=not (adopts and stage.activated),
        squash=squash,
        fused=stage.layer if squash and not separate else None,
        relu_slope=None if method == "full" else _relu_slope(hidden),
    )


def is_linear_readout(output: keras.KerasTensor) -> bool:
    return not Stage.ending_at(output, open_nested=True).activated
