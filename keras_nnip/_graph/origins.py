"""Traces the kernel's inputs back to the user's, so that findings come in the user's terms."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_nnip import _private
from keras_nnip._backend import Nested
from keras_nnip._core.names import columns_of, is_frame
from keras_nnip._graph.nesting import call_arguments
from keras_nnip._graph.sources import AFFINE, IN_ORDER, width_of
from keras_nnip._graph.subgraph import Subgraph, inputs_of, model_inputs, output_place
from keras_nnip._graph.wiring import Wiring
from keras_nnip._private import Node

_ENCODERS = (
    layers.CategoryEncoding,
    layers.Discretization,
    layers.Hashing,
    layers.IntegerLookup,
    layers.StringLookup,
)
# Maps the id of each input of a nested model to the tensor that it was given, and that one's scope.
Scope = Mapping[int, tuple[keras.KerasTensor, "Scope"]]


class Origin(NamedTuple):
    """Where some consecutive columns of the kernel's inputs come from."""

    width: int
    leaves: tuple[int, ...]  # what they are computed from, as places in `keras.tree.flatten(x)`
    aligned: bool  # each number of the one leaf has its own columns, equally many and in order
    steps: tuple[keras.Operation, ...] = ()  # those on the way that do more than reshape

    @property
    def learnt(self) -> bool:
        """Whether weights or a vocabulary, perhaps from the training rows, mix the leaves."""
        inside = [layer for step in self.steps for layer in _private.all_layers(step)]
        fitted = any(
            hasattr(layer, "get_vocabulary") or (layer.weights and not isinstance(layer, AFFINE))
            for layer in inside
        )
        return not self.aligned and (fitted or not self.steps)


def _is_elementwise(node: Node) -> bool:
    given, layer = inputs_of(node), node.operation
    if len(given) != 1 or len(node.outputs) != 1:
        return False
    if isinstance(layer, _ENCODERS):
        return layer.output_mode in ("int", "one_hot") or given[0].shape[1:] in ((), (1,))
    if isinstance(layer, (*AFFINE, *IN_ORDER, layers.Embedding)):
        return True
    return given[0].shape == node.outputs[0].shape and not getattr(layer, "weights", None)


def _joins_in_order(node: Node, leading: int) -> bool:
    if type(node.operation).__name__ != "Concatenate":  # the layer, or the op
        return False
    shape = node.outputs[0].shape
    axis = node.operation.axis % len(shape)
    return axis >= leading and math.prod(shape[leading:axis]) == 1


class _Tracer(NamedTuple):
    """Follows a tensor back to the model's inputs, also through nested models."""

    places: Mapping[int, int]  # from the id of each model input to its place among x's leaves
    leading: int  # the axes of rows and positions

    def _behind(
        self, tensor: keras.KerasTensor, scope: Scope
    ) -> tuple[set[int], list[keras.Operation]]:
        graph = Subgraph.behind(tensor, masks=False)
        leaves, steps = set[int](), [node.operation for node in graph.nodes]
        for source in graph.sources:
            if id(source) in scope:
                more, earlier = self._behind(*scope[id(source)])
                leaves, steps = leaves | more, earlier + steps
            else:
                leaves.add(self.places[id(source)])
        return leaves, steps

    def __call__(self, tensor: keras.KerasTensor, scope: Scope) -> list[Origin]:
        node, width = _private.producer(tensor), int(width_of([tensor], self.leading))
        if id(tensor) in scope:
            return self(*scope[id(tensor)])
        if node is None:
            return [Origin(width, (self.places[id(tensor)],), True)]
        layer, given = node.operation, inputs_of(node)
        graph = _private.functional_of(layer) if isinstance(layer, keras.Model) else None
        if graph and len(given) == len(graph.inputs) and not _private.has_own_call(layer):
            outside = _private.flat_inputs(graph, call_arguments(node)[0])
            inner = {id(i): (o, scope) for i, o in zip(graph.inputs, outside, strict=True)}
            return self(graph.outputs[output_place(tensor, node)], inner)
        if _joins_in_order(node, self.leading):
            return [origin for part in given for origin in self(part, scope)]
        size = width_of(given[:1], self.leading) if given else math.inf
        same_rows = given and given[0].shape[: self.leading] == tensor.shape[: self.leading]
        if same_rows and width % size == 0 and _is_elementwise(node):
            step = () if isinstance(layer, IN_ORDER) else (layer,)
            return [
                origin._replace(width=origin.width * int(width // size), steps=origin.steps + step)
                for origin in self(given[0], scope)
            ]
        leaves, steps = self._behind(tensor, scope)
        return [Origin(width, tuple(sorted(leaves)), False, tuple(steps))]


def input_places(model: keras.Model, x: object) -> list[tuple[keras.KerasTensor, int]]:
    """Each of the model's inputs, with the place of the leaf of `x` that it takes."""
    graph = _private.functional_of(model)
    if graph is None or _private.has_own_call(model):
        return []
    leaves = [np.zeros(0) for _ in keras.tree.flatten(x)]
    marked = keras.tree.pack_sequence_as(x, leaves)
    taken = _private.flat_inputs(graph, marked) if len(leaves) > 1 else leaves
    places = {id(leaf): place for place, leaf in enumerate(leaves)}
    return [(tensor, places[id(leaf)]) for tensor, leaf in zip(graph.inputs, taken, strict=True)]


def input_numbers(model: keras.Model, x: object) -> list[int]:
    """For each leaf of `x`, the number of the input that takes it; or else its own place."""
    numbers = list(range(len(keras.tree.flatten(x))))
    if 1 < len(numbers) == len(model_inputs(model)):
        for number, (_, place) in enumerate(input_places(model, x)):
            numbers[place] = number
    return numbers


def frame_columns(model: keras.Model, x: object) -> dict[int, list[Hashable]]:
    """The column names of each of x's frames, by the number of the input that takes it.

    A model for sequences of any length gives none, since its columns are only positions.
    """
    leaves = keras.tree.flatten(x)
    if not any(map(is_frame, leaves)):
        return {}
    if any(None in t.shape[1:] for t in model_inputs(model)):
        return {}
    pairs = zip(input_numbers(model, x), leaves, strict=True)
    return {number: columns_of(leaf) for number, leaf in pairs if is_frame(leaf)}


def origins_of(
    model: keras.Model, wiring: Wiring, x: Nested[tf.Tensor], inputs: np.ndarray
) -> list[Origin]:
    """The origins of the kernel's `inputs`, in order, which the model computed from batch `x`."""
    places = {id(tensor): place for tensor, place in input_places(model, x)}
    sources, leaves = wiring.graph.sources, keras.tree.flatten(x)
    starts = (start for source in sources for start in Subgraph.behind(source).sources)
    if all(id(start) in places for start in starts):
        trace = _Tracer(places, wiring.leading)
        return [origin for source in sources for origin in trace(source, {})]
    # A subclass's own code leads to the head, so only the values can tell what it does.
    first = np.ravel(leaves[0]) if len(leaves) == 1 and leaves[0].dtype.is_numeric else np.zeros(0)
    same = first.size == inputs.size and np.allclose(first, inputs.ravel(), equal_nan=True)
    return [Origin(inputs.shape[1], tuple(range(len(leaves))), same)]


def spans(origins: list[Origin]) -> list[tuple[Origin, slice]]:
    stops = np.cumsum([origin.width for origin in origins]).tolist()
    return [(o, slice(stop - o.width, stop)) for o, stop in zip(origins, stops, strict=True)]
