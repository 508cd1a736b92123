"""What lies between a network's last trained layers and its output, and the units that feed it.

One rule serves every network. Walk back from the output through all that has no trained matrix:
activations, sums, products and slices. The layers at which that walk ends are the read-outs, and
what they read are the units.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import keras
import numpy as np
from keras import layers, ops

from keras_nnip import _private
from keras_nnip._backend import Native
from keras_nnip._graph import probe
from keras_nnip._graph.nesting import unnest, with_distinct_names
from keras_nnip._graph.sources import READOUTS
from keras_nnip._graph.stage import has_no_matrix, inner_layer, keeps_positions
from keras_nnip._graph.subgraph import Subgraph, inputs_of
from keras_nnip._private import Node

# A run of units: one tensor, or two whose elementwise product is meant.
Term = tuple[keras.KerasTensor, ...]

_ROWS, _SOME = 16, slice(4, 12)


def _is_trained(node: Node) -> bool:
    """Whether it has trained weights. Those of a Normalization saw no targets, so do not count."""
    inside = _private.all_layers(node.operation)
    scalers = (layer for layer in inside if isinstance(layer, layers.Normalization))
    adapted = {id(weight) for layer in scalers for weight in layer.weights}
    return any(id(weight) not in adapted for weight in getattr(node.operation, "weights", []))


@dataclass(frozen=True, eq=False)
class Tail:
    output: keras.KerasTensor
    graph: Subgraph  # from the read-outs' results, and from any untrained terms, to `output`
    trained: frozenset[int]  # the ids of all tensors that depend on a trained weight

    @classmethod
    def ending_at(cls, output: keras.KerasTensor) -> "Tail":
        """The walk opens any nested model that it ends at, so `Tail.output` may be a new tensor."""
        trained: set[int] = set()

        def follows_training(node: Node) -> bool:
            return any(id(tensor) in trained for tensor in inputs_of(node))

        for node in Subgraph.behind(output, masks=False).nodes:
            if follows_training(node) or _is_trained(node):
                trained.update(map(id, node.outputs))
        width = output.shape[-1]
        graph = Subgraph.behind(
            output, lambda node: follows_training(node) and has_no_matrix(node, width), masks=False
        )
        opened = [unnest(source) if id(source) in trained else source for source in graph.sources]
        if all(new is old for new, old in zip(opened, graph.sources, strict=True)):
            return cls(output, graph, frozenset(trained))
        return cls.ending_at(with_distinct_names(graph.run(opened, [output])[0]))

    @property
    def untrained(self) -> list[keras.KerasTensor]:
        return [source for source in self.graph.sources if id(source) not in self.trained]

    @property
    def _readouts(self) -> list[keras.Operation | None]:
        """The layer behind each source, or None for an untrained one."""
        return [
            inner_layer(_private.producer(source)) if id(source) in self.trained else None
            for source in self.graph.sources
        ]

    def units(self, ends: Sequence[keras.KerasTensor]) -> list[Term] | None:
        """The units behind the `ends`. None if some have other positions than the output."""
        found = list(map(self._units, ends))
        if any(terms is None for terms in found):
            return None
        distinct = {tuple(map(id, term)): term for terms in found for term in terms or ()}
        return list(distinct.values())

    def _fits(self, tensor: keras.KerasTensor) -> bool:
        """Whether the tensor has a vector of known size for each row or position of the output."""
        sized = len(tensor.shape) > 1 and tensor.shape[-1] is not None
        return sized and keeps_positions(tensor.shape, self.output.shape)

    def _units(self, tensor: keras.KerasTensor) -> list[Term] | None:
        """The units behind one tensor of the tail. None if they do not fit the output's rows."""
        node, by_row = _private.producer(tensor), len(self.output.shape) == 2
        itself: list[Term] | None = [(tensor,)] if self._fits(tensor) else None
        if id(tensor) not in self.trained:
            # It is no unit, but the kernel has to be able to read it.
            return [] if itself or (by_row and None not in tensor.shape[1:]) else None
        given, layer = inputs_of(node), inner_layer(node)
        if any(tensor is source for source in self.graph.sources):
            reads = len(given) == 1 and self._fits(given[0]) and itself
            if reads and (isinstance(layer, READOUTS) or (by_row and _is_readout_like(node))):
                return [(given[0],)]
            return itself
        if self._multiplies_vectors(node):
            return [tuple(given)]
        # The kernel's inputs are replayed one position at a time, which a Reshape cannot do.
        behind = None if not by_row and isinstance(layer, layers.Reshape) else self.units(given)
        return itself if behind is None else behind

    def _multiplies_vectors(self, node: Node) -> bool:
        """Whether the node is a dot product of two trained vectors, or the first step of one."""
        given = inputs_of(node)
        if len(given) != 2 or not all(id(t) in self.trained and self._fits(t) for t in given):
            return False
        (width, other), result = (t.shape[-1] for t in given), node.outputs[0].shape
        narrows = len(result) < len(given[0].shape) or (result[-1] or width) < width
        multiplies = type(node.operation).__name__ == "Multiply"  # the layer, or the op
        return width == other > self.output.shape[-1] and (narrows or multiplies)

    @cached_property
    def _probed(self) -> list[np.ndarray] | None:
        """The output for made-up products of the read-outs: for all rows, and for `_SOME` alone.

        No weight of a read-out is used, since a model that is being loaded has none yet.
        """
        rng, sources, values = np.random.default_rng(0), self.graph.sources, []
        for source in sources:
            value = rng.normal(size=[_ROWS, *(size or 3 for size in source.shape[1:])])
            value[1::2] *= 30
            values.append(value)

        def run(rows: slice) -> Native:
            activated = []
            for layer, value, source in zip(self._readouts, values, sources, strict=True):
                product = ops.convert_to_tensor(value[rows], source.dtype)
                activated.append(getattr(layer, "activation", ops.copy)(product))
            return self.graph.run(activated, [self.output], False)[0]

        found = probe.quietly(lambda: [run(slice(None)), run(_SOME)])
        return found and [each.astype(float) for each in found]

    @property
    def link(self) -> str | None:
        """The likelihood whose probabilities the output holds, whatever the weights are."""
        if self._probed is None:
            return None
        values = self._probed[0]
        if not (np.all((values >= 0) & (values <= 1 + 1e-2)) and np.ptp(values) > 1e-2):
            return None
        exclusive = values.shape[-1] > 1 and np.allclose(values.sum(-1), 1, atol=2e-2)
        return "categorical" if exclusive else "bernoulli"

    def check(self) -> None:
        """Raises unless a head can give this output error bars."""
        readouts = list(filter(None, self._readouts))
        if not readouts:
            raise ValueError(
                "The output depends on no trained layer, so it has no error to estimate. Leave it "
                "out of `outputs`, or add a read-out with SparseGPHead(units) and train that."
            )
        for layer in readouts:
            if isinstance(layer, keras.Model):
                raise ValueError(
                    f"The output comes from the model {layer.name!r}, whose layers cannot be seen. "
                    "Make it a Functional or Sequential model, and do not call it with "
                    "training=True. Or put SparseGPHead(hidden=last_layer) inside it."
                )
            first = getattr(layer, "data_format", None) == "channels_first"
            if first and len(self.output.shape) > 2:
                raise ValueError(
                    f"{layer.name!r} puts its channels first, and a head reads them from the last "
                    'axis. Build the network with data_format="channels_last".'
                )
        if self._probed is not None:
            whole, some = self._probed
            same = len(whole) == _ROWS and whole[_SOME].shape == some.shape
            if not same or not np.allclose(whole[_SOME], some, 1e-2, 1e-4, equal_nan=True):
                raise ValueError(
                    "The network's last steps mix the rows of a batch, so a row has no prediction "
                    "of its own. End the model before them."
                )


def _is_readout_like(node: Node) -> bool:
    """Whether the node maps one vector to a shorter one, as a user's own read-out layer would."""
    given = inputs_of(node)[0]
    narrows = node.outputs[0].shape[-1] < given.shape[-1]
    return narrows and "float" in given.dtype and not isinstance(node.operation, layers.RNN)
