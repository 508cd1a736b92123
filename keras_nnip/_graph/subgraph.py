"""Walks and replays part of a Keras graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras

from keras_nnip import _private
from keras_nnip._private import Node


def _tensors_in(structure: Any) -> list[keras.KerasTensor]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)]


def masks_of(node: Node) -> dict[str, Any]:
    """The symbolic masks that a node was given by keyword, as in `attention_mask=`."""
    kwargs = _private.arguments(node)[1].items()
    return {name: value for name, value in kwargs if name.endswith("mask") and _tensors_in(value)}


def inputs_of(node: Node, masks: bool = False) -> list[keras.KerasTensor]:
    args, kwargs = _private.arguments(node)
    left_out = {} if masks else masks_of(node)
    return _tensors_in((args, {name: kwargs[name] for name in kwargs if name not in left_out}))


@dataclass(frozen=True, eq=False)
class Subgraph:
    """Layers held without Keras tracking them, so that their weights are not counted twice."""

    sources: list[keras.KerasTensor]
    nodes: list[Node]  # in an order that can be run

    @classmethod
    def behind(
        cls,
        output: keras.KerasTensor | Sequence[keras.KerasTensor],
        crosses: Callable[[Node], bool] = lambda node: True,
        masks: bool = True,
    ) -> "Subgraph":
        """All that leads to `output`, as far back as `crosses` allows.

        The kernel reads no masks. Without `masks` they are not followed, and `run` leaves them out.
        """
        sources, nodes, seen = [], [], set()
        pending: list[Any] = _tensors_in(output)[::-1]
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
                    pending += [node, *reversed(inputs_of(node, masks))]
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
        stand_ins: Mapping[int, Any] | None = None,
    ) -> list[Any]:
        """The `wanted` tensors' values, given those of the sources.

        With no `training` each layer takes its default, which for augmentation is True.
        `stand_ins` are run in place of the operations that have those ids.
        """
        known = {id(source): value for source, value in zip(self.sources, values, strict=True)}
        symbolic = bool(_tensors_in(values))

        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, keras.KerasTensor):
                return leaf
            return known.get(id(leaf), leaf if symbolic else None)

        for node in self.nodes:
            args, kwargs = keras.tree.map_structure(fill, _private.arguments(node))
            for name in masks_of(node):
                if all(leaf is None for leaf in keras.tree.flatten(kwargs[name])):
                    del kwargs[name]
            if training is not None and _heeds_training(node.operation):
                kwargs["training"] = training
            operation = (stand_ins or {}).get(id(node.operation), node.operation)
            results = keras.tree.flatten(operation(*args, **kwargs))
            known.update(zip(map(id, node.outputs), results, strict=True))
        return [known[id(tensor)] for tensor in wanted]


def _heeds_training(operation: Any) -> bool:
    """Keras hands `training` on to the layers inside one whose own `call` does not take it."""
    inside = _private.all_layers(operation)
    return any("training" in inspect.signature(layer.call).parameters for layer in inside)


def always_training(output: keras.KerasTensor) -> list[str]:
    """The names of the layers behind `output` that were called with `training=True`."""
    nodes = Subgraph.behind(output).nodes
    return [node.operation.name for node in nodes if _private.arguments(node)[1].get("training")]
