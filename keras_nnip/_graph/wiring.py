"""Finds the read-out, the units and the kernel's inputs behind the tensor that a head is given."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_nnip import _private
from keras_nnip._core.devices import on_cpu
from keras_nnip._gp.categories import Slot
from keras_nnip._graph import categories, sources
from keras_nnip._graph.stage import Stage
from keras_nnip._graph.subgraph import Subgraph, inputs_of
from keras_nnip._private import Node

# In format 1 a head knew only Keras' own activations, and added a read-out after any other.
ADOPT_BY_NAME = "by name"


@dataclass(frozen=True, eq=False)
class Wiring:
    output: keras.KerasTensor  # what the network returns without the head
    units: keras.KerasTensor
    logits: keras.KerasTensor  # the input of a closing softmax or sigmoid, else `output`
    graph: Subgraph  # from the kernel's inputs to `output`
    slots: list[Slot]
    tables: list[layers.Embedding]  # each slot's
    raw: bool
    adopts: bool
    linear: bool  # whether the output could be logits
    link: str | None  # the likelihood that a closing softmax or sigmoid stands for
    link_binds: bool  # Keras' own softmax or sigmoid, which a regression loss cannot overrule
    fused: Any  # the read-out, if the logits are no tensor of the graph
    relu_slope: float | None
    tempered: bool = False  # whether the logits are other than the read-out's product
    before_relu: Sequence[Node] = ()  # the affine layers after the hidden Dense
    distorted_by: str | None = None  # a layer that changes the probabilities of `link`

    @property
    def tensors(self) -> list[keras.KerasTensor]:
        return [self.output, self.units, self.logits, *self.graph.sources]

    @cached_property
    def upstream(self) -> list[Any]:
        """All the layers and ops that lead to the output, in order."""
        return [node.operation for node in Subgraph.behind(self.output, masks=False).nodes]

    @property
    def input_width(self) -> int:
        return int(sources.width_of(self.graph.sources, len(self.output.shape) - 1))

    @property
    def identity(self) -> tuple[int, int, set[int]]:
        """The same for two walks of one network, as when a Sequential is rebuilt."""
        return self.input_width, self.units.shape[-1], set(map(id, self.graph.weights))

    def run(self, inputs: tf.Tensor) -> list[tf.Tensor]:
        """The values of `tensors` for the kernel's inputs `[N, d]`."""
        leading = len(self.output.shape) - 1
        shapes = [source.shape[leading:] for source in self.graph.sources]
        parts = tf.split(inputs, [int(np.prod(shape)) for shape in shapes], 1)
        values = [
            tf.reshape(tf.cast(part, _float(source)), [-1, *(leading - 1) * [1], *shape])
            for part, source, shape in zip(parts, self.graph.sources, shapes, strict=True)
        ]
        return self.graph.run(values, self.tensors, training=False)

    def fused_logits(self, units: tf.Tensor, probs: tf.Tensor) -> tf.Tensor:
        """Worked out again where the read-out is a plain product, since `probs` saturate.

        The product is the network's, so it is rounded as the network's is, also to TF32. More exact
        logits could have another arg-max than the network's output.
        """
        layer = self.fused
        if self.tempered or type(layer) not in sources.READOUTS:
            return _inverse(self.link, tf.cast(probs, tf.float32))
        if layer.quantization_mode:
            logits = tf.cast(_private.without_activation(layer)(units), tf.float32)
            return tf.nn.log_softmax(logits) if self.link == "categorical" else logits
        units = tf.cast(units, layer.variable_dtype)
        kernel = tf.cast(tf.convert_to_tensor(layer.kernel), units.dtype)
        if isinstance(layer, sources.CONVOLUTIONS):
            logits = layer.convolution_op(units, kernel)
        else:
            logits = keras.ops.matmul(units, kernel)
        logits = logits + layer.bias if layer.use_bias else logits
        flattened = len(self.units.shape) > len(self.output.shape)
        return tf.reshape(logits, [-1, logits.shape[-1]]) if flattened else logits

    @on_cpu
    def relu_weights(self) -> tf.Tensor:
        """`[H, d + 1]`, read off the affine layers before the ReLU so that they are folded in.

        On a GPU, those layers' products would round the weights to TF32.
        """
        layer = self.graph.nodes[0].operation
        if type(layer) is layers.Dense and not layer.quantization_mode:
            kernel = tf.cast(tf.convert_to_tensor(layer.kernel), layer.variable_dtype)
            rows = tf.concat([kernel, tf.zeros_like(kernel[:1])], 0)
            rows = rows + layer.bias if layer.use_bias else rows
        else:
            # Its `kernel` may hold integer codes, so ask it for the images of a basis and of 0.
            width = self.graph.sources[0].shape[-1]
            rows = _private.without_activation(layer)(tf.eye(width + 1, width))
        for node in self.before_relu:
            shaped = tf.reshape(rows, [len(rows), *(len(self.output.shape) - 2) * [1], -1])
            rows = tf.reshape(node.operation(shaped), rows.shape)
        rows = tf.cast(rows, tf.float64)
        return tf.transpose(tf.concat([rows[:-1] - rows[-1:], rows[-1:]], 0))


def _inverse(link: str | None, probs: tf.Tensor) -> tf.Tensor:
    log = tf.math.log(tf.maximum(probs, 1e-37))
    return log if link == "categorical" else log - tf.math.log(tf.maximum(1 - probs, 1e-8))


def _float(tensor: keras.KerasTensor) -> str:
    return tensor.dtype if "float" in tensor.dtype else "float32"


def _adopts_unasked(stage: Stage, likelihood: str | None, by_name: bool) -> bool:
    if not stage.activated or stage.output.shape[-1] == 1:
        return True
    link = stage.link_by_name if by_name else stage.link
    if link == "categorical" or link == likelihood == "bernoulli":
        return True
    return not by_name and (stage.linear or stage.has_softmax)


def _check_readout(stage: Stage, must_adopt: bool) -> None:
    if must_adopt and not stage.is_readout:
        raise ValueError(
            f"No Dense read-out found: the output comes from {stage.describe()}. End the model "
            "in a Dense layer, or a channels-last convolution that keeps the image size; only "
            "activations, dropout, normalisation and Rescaling may follow it. Or add a new "
            "read-out with SparseGPHead(units) and train that. A nested model must not be called "
            "with training=True."
        )
    if not must_adopt and not stage.is_readout:
        raise ValueError(
            f"SparseGPHead found no Dense layer before it, only {stage.describe()}. Put a Dense "
            "layer there, or give the head `units` to add a read-out to that layer's outputs."
        )


def wire(
    given: keras.KerasTensor, method: str, likelihood: str | None, adopt: bool | str | None
) -> Wiring:
    """`adopt` says whether the last layer is the read-out; with None its activation decides."""
    stage = Stage.ending_at(given, open_nested=adopt is not False or method != "full")
    if adopt is not False or stage.node is None:
        _check_readout(stage, must_adopt=adopt is True)
    if not isinstance(adopt, bool):
        adopt = _adopts_unasked(stage, likelihood, by_name=adopt == ADOPT_BY_NAME)
    output = stage.output
    units = inputs_of(stage.node)[0] if adopt else output
    link = stage.link if adopt else None
    closing = stage.logits_enter if link else None
    separate = closing is not None and closing is not stage.node
    logits = inputs_of(closing)[0] if separate else output
    if logits.shape != output.shape:  # a 1 × 1 image, flattened after its activation
        logits, separate, closing = output, False, None
    slots: list[Slot] = []
    tables: list[layers.Embedding] = []
    hidden = None if method == "full" else Stage.ending_at(units, open_nested=False)
    if hidden is None:
        graph = sources.reach_back(output, units)
        if len(output.shape) == 2:
            graph, slots, tables = categories.with_ids(graph)
    elif isinstance(hidden.layer, layers.Dense):
        graph = sources.back_to(output, inputs_of(hidden.node)[0])
    else:
        raise ValueError(
            f'method="{method}" needs a hidden Dense layer, but the units come from '
            f'{hidden.describe()}. Use method="full".'
        )
    return Wiring(
        output=output,
        units=units,
        logits=logits,
        graph=graph,
        slots=slots,
        tables=tables,
        raw=sources.are_raw(graph.sources),
        adopts=adopt,
        linear=not adopt or stage.linear,
        link=link,
        link_binds=bool(link and stage.link_by_name),
        fused=stage.layer if link and not separate else None,
        relu_slope=hidden.relu_slope if hidden else None,
        tempered=closing is None,
        before_relu=hidden.before_relu if hidden else (),
        distorted_by=stage.distorted_by if link else None,
    )
