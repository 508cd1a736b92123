"""Walks and replays part of a Keras graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_nnip import _private
from keras_nnip._private import Node


def inputs_of(node: Node) -> list[keras.KerasTensor]:
    leaves = keras.tree.flatten(_private.arguments(node))
    return [leaf for leaf in leaves if isinstance(leaf, keras.KerasTensor)]


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Layers held without Keras tracking them, so that their weights are not counted twice."""

    sources: list[keras.KerasTensor]
    nodes: list[Node]  # in an order that can be run

    @classmethod
    def behind(cls, output: keras.KerasTensor, crosses: Callable[[Node], bool]) -> "Subgraph":
        """All that leads to `output`, as far back as `crosses` allows."""
        sources, nodes, seen = [], [], set()
        pending: list[Any] = [output]
        while pending:
            item = pending.pop()
            if not isinstance(item, keras.KerasTensor):
                nodes.append(item)
                continue
            node = _private.producer(item)
            crossed = node is not None and crosses(node)
            if id(node if crossed else item) not in seen:
                seen.add(id(node if crossed else item))
                if crossed:
                    pending += [node, *reversed(inputs_of(node))]
                else:
                    sources.append(item)
        return cls(sources, nodes)

    @property
    def weights(self) -> list[keras.Variable]:
        return [w for node in self.nodes for w in getattr(node.operation, "weights", [])]

    def run(
        self,
        values: Sequence[Any],
        wanted: Sequence[keras.KerasTensor],
        training: bool | None = None,
    ) -> list[Any]:
        """The `wanted` tensors' values, given those of the sources.

        With no `training` each layer takes its default, which for augmentation is True.
        """
        known = {id(source): value for source, value in zip(self.sources, values, strict=True)}

        def fill(leaf: Any) -> Any:
            return known[id(leaf)] if isinstance(leaf, keras.KerasTensor) else leaf

        for node in self.nodes:
            args, kwargs = keras.tree.map_structure(fill, _private.arguments(node))
            parameters = inspect.signature(node.operation.call).parameters
            if training is not None and "training" in parameters:
                kwargs["training"] = training
            results = keras.tree.flatten(node.operation(*args, **kwargs))
            known.update(zip(map(id, node.outputs), results, strict=True))
        return [known[id(tensor)] for tensor in wanted]


def always_training(output: keras.KerasTensor) -> list[str]:
    """The names of the layers behind `output` that were called with `training=True`."""
    nodes = Subgraph.behind(output, lambda node: True).nodes
    return [node.operation.name for node in nodes if _private.arguments(node)[1].get("training")]


def unnest(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """The same tensor as the output of a plain layer, if a nested model with a graph made it."""
    node = _private.producer(tensor)
    graph = node and _private.functional_of(node.operation)
    if node is None or graph is None:
        return tensor
    (args, kwargs), given = _private.arguments(node), inputs_of(node)
    # Spelt out layer by layer, the model would lose its `training`, or the reshaping of its inputs.
    same_ranks = [len(t.shape) for t in given] == [len(t.shape) for t in graph.inputs]
    if kwargs.get("training") is not None or not same_ranks:
        return tensor
    # Keras versions differ on whether a dict fills a list of inputs by name or alphabetically.
    passed = args[0] if args else kwargs["inputs"]
    fills_list = isinstance(passed, Mapping) and not isinstance(
        _private.input_structure(graph), Mapping
    )
    if fills_list and len(given) > 1 and sorted(passed) != [t.name for t in graph.inputs]:
        return tensor
    output = graph.outputs[[id(output) for output in node.outputs].index(id(tensor))]
    inside = Subgraph(graph.inputs, Subgraph.behind(output, lambda node: True).nodes)
    return unnest(inside.run(given, [output])[0])
