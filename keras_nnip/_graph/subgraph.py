"""Walks and replays part of a Keras graph."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import keras

from keras_nnip import _private
from keras_nnip._backend import Native
from keras_nnip._private import Node


def _tensors_in(structure: object) -> list[keras.KerasTensor]:
    return [leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, keras.KerasTensor)]


def masks_of(node: Node) -> dict[str, keras.KerasTensor]:
    """The symbolic masks that a node was given by keyword, as in `attention_mask=`."""
    kwargs = _private.arguments(node)[1].items()
    return {name: value for name, value in kwargs if name.endswith("mask") and _tensors_in(value)}


def inputs_of(node: Node, masks: bool = False) -> list[keras.KerasTensor]:
    args, kwargs = _private.arguments(node)
    left_out = {} if masks else masks_of(node)
    return _tensors_in((args, {name: kwargs[name] for name in kwargs if name not in left_out}))


def output_place(tensor: keras.KerasTensor, node: Node) -> int:
    return list(map(id, node.outputs)).index(id(tensor))


def model_inputs(model: keras.Model) -> list[keras.KerasTensor]:
    """The model's symbolic inputs. A subclassed model has none."""
    return getattr(model, "inputs", None) or []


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
        pending: list[keras.KerasTensor | Node] = _tensors_in(output)[::-1]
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

    @classmethod
    def through(
        cls, nodes: Iterable[Node], output: keras.KerasTensor | Sequence[keras.KerasTensor]
    ) -> "Subgraph":
        """All that leads to `output` through these `nodes` alone, without masks."""
        return cls.behind(output, set(nodes).__contains__, masks=False)

    def nodes_after(self, starts: Iterable[keras.KerasTensor]) -> list[Node]:
        """The nodes that depend on any of the `starts`, less those that make one."""
        reached, found = set(map(id, starts)), []
        for node in self.nodes:
            made = set(map(id, node.outputs))
            if reached.isdisjoint(made) and not reached.isdisjoint(map(id, inputs_of(node))):
                reached |= made
                found.append(node)
        return found

    @property
    def weights(self) -> list[keras.Variable]:
        return [w for node in self.nodes for w in getattr(node.operation, "weights", [])]

    def run(
        self,
        values: Sequence[Native],
        wanted: Sequence[keras.KerasTensor],
        training: bool | None = None,
        stand_ins: Mapping[int, keras.Operation] | None = None,
    ) -> list[Native]:
        """The `wanted` tensors' values, given those of the sources.

        With no `training` each layer takes its default, which for augmentation is True.
        `stand_ins` are run in place of the operations that have those ids.
        """
        known = {id(source): value for source, value in zip(self.sources, values, strict=True)}
        symbolic = bool(_tensors_in(values))

        def fill(leaf: object) -> object:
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


def _heeds_training(operation: keras.Operation) -> bool:
    """Whether it or a layer inside it takes `training`. Keras hands that on to inner layers."""
    inside = _private.all_layers(operation)
    return any("training" in inspect.signature(layer.call).parameters for layer in inside)
