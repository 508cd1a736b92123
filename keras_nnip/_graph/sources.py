"""Chooses the tensors that the base kernel reads.

Hidden layers were trained on the targets, so a GP on their outputs takes the network's memory of
the training rows for skill. The kernel therefore reads from as far back as distances make sense.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import keras
from keras import layers

from keras_nnip import _private
from keras_nnip._gp.categories import Slot, vocabulary_size
from keras_nnip._graph import probe
from keras_nnip._graph.nesting import unnest_plain_calls
from keras_nnip._graph.subgraph import Subgraph, inputs_of, masks_of
from keras_nnip._private import Node

# Up to this many numbers a row, even a sequence or an image is read whole.
_SMALL = 256
_WIDEST = 8192
# These layers take names, however those are stored, and distances between names mean nothing.
_LOOKUPS = (
    layers.CategoryEncoding,
    layers.Discretization,
    layers.Embedding,
    layers.HashedCrossing,
    layers.Hashing,
    layers.IntegerLookup,
    layers.StringLookup,
    layers.TextVectorization,
)
ACTIVATIONS = (
    layers.Activation,
    layers.ELU,
    layers.LeakyReLU,
    layers.PReLU,
    layers.ReLU,
    layers.Softmax,
)
AFFINE = (
    layers.AlphaDropout,
    layers.ActivityRegularization,
    layers.BatchNormalization,
    layers.Dropout,
    layers.GaussianDropout,
    layers.GaussianNoise,
    layers.Identity,
    layers.Normalization,
    layers.Rescaling,
)
NORMALISATIONS = (layers.GroupNormalization, layers.LayerNormalization, layers.UnitNormalization)
# These layers change neither the numbers nor their order, outside training.
IN_ORDER = (layers.Dropout, layers.Flatten, layers.Reshape)
CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
READOUTS = (layers.Dense, *CONVOLUTIONS)
_PER_POSITION = (*ACTIVATIONS, *AFFINE, layers.LayerNormalization, layers.Add, layers.Dense)
_PER_STEP = (*_PER_POSITION, layers.Bidirectional, layers.RNN, layers.TimeDistributed)


def is_stock(layer: keras.Operation) -> bool:
    """Whether the layer has the `call` of one of Keras' own classes, whose effect we know."""
    return type(layer).call.__module__.startswith("keras.")


def _needs_its_mask(node: Node) -> bool:
    """Whether the node fails without its mask. The kernel's graph is replayed without masks."""
    if not masks_of(node) or is_stock(node.operation):
        return False
    alone = Subgraph(inputs_of(node), [node])
    run = partial(alone.run, wanted=node.outputs, training=False)
    return all(probe.on(run, make) is None for make in probe.batches(alone.sources))


def _is_numeric(node: Node) -> bool:
    inside = _private.all_layers(node.operation)
    if _private.fills_nan(node.operation) or any(isinstance(layer, _LOOKUPS) for layer in inside):
        return False
    floats = all("float" in tensor.dtype and len(tensor.shape) > 1 for tensor in inputs_of(node))
    return floats and not _needs_its_mask(node)


def _is_rowwise(node: Node) -> bool:
    leading = node.outputs[0].shape[:-1]
    if not _is_numeric(node) or any(t.shape[:-1] != leading for t in inputs_of(node)):
        return False
    return len(leading) == 1 or isinstance(node.operation, _PER_POSITION)


def _rearranges_embeddings(node: Node | None) -> bool:
    if node is None or not isinstance(node.operation, (*IN_ORDER, layers.Concatenate)):
        return False
    return any(
        isinstance(getattr(before, "operation", None), layers.Embedding)
        or _rearranges_embeddings(before)
        for before in map(_private.producer, inputs_of(node))
    )


def width_of(tensors: list[keras.KerasTensor], leading: int) -> float:
    """How many numbers a row has in all; infinite if that varies."""
    return sum(math.prod(size or math.inf for size in t.shape[leading:]) for t in tensors)


def back_to(ends: Sequence[keras.KerasTensor], starts: Sequence[keras.KerasTensor]) -> Subgraph:
    """The graph from the `starts` to the `ends`. Whatever else it needs is one of its sources."""
    return Subgraph.through(Subgraph.behind(ends, masks=False).nodes_after(starts), ends)


def reach_back(
    output: keras.KerasTensor,
    last: Subgraph,
    ends: Sequence[keras.KerasTensor],
    may_hold_offset: Callable[[keras.KerasTensor], bool],
) -> Subgraph:
    """The subgraph from the kernel's inputs to the `ends`, of which `last` is a part.

    A slice or a difference that keeps an offset from the network keeps it from the kernel too.
    """
    leading, required = len(output.shape) - 1, set(last.nodes)

    def hides_offset(node: Node) -> bool:
        joins = type(node.operation).__name__ == "Concatenate"  # the layer, or the op
        plain = not joins and not getattr(node.operation, "weights", None)
        return plain and any(map(may_hold_offset, inputs_of(node)))

    def may_cross(rule: Callable[[Node], bool], node: Node) -> bool:
        return node in required or (rule(node) and not hides_offset(node))

    # Each rule for which nodes to cross has a limit on the width of the inputs that it reaches.
    options: list[tuple[Callable[[Node], bool], int]] = [(_is_rowwise, _WIDEST)]
    if leading == 1 and output.shape[0] is None:
        options[:0] = [
            (_is_numeric, _SMALL),
            (lambda node: _is_rowwise(node) or _rearranges_embeddings(node), _WIDEST),
        ]
    for rule, limit in options:
        graph = Subgraph.behind(ends, partial(may_cross, rule), masks=False)
        if width_of(graph.sources, leading) <= limit:
            return graph
    return last


def _maker(tensor: keras.KerasTensor) -> Node | None:
    """The node that computed the tensor's numbers, looking through reshapes and nested models."""
    node = _private.producer(unnest_plain_calls(tensor))
    return _maker(inputs_of(node)[0]) if node and isinstance(node.operation, IN_ORDER) else node


def _embedding_behind(source: keras.KerasTensor) -> Node | None:
    # Opening a nested model calls its layers again, so one with no Embedding is left shut.
    behind = Subgraph.behind(source).nodes
    inside = (layer for node in behind for layer in _private.all_layers(node.operation))
    node = _maker(source) if any(isinstance(layer, layers.Embedding) for layer in inside) else None
    return node if node and isinstance(node.operation, layers.Embedding) else None


def _out_of_vocabulary(ids: keras.KerasTensor) -> range:
    lookup = getattr(_maker(ids), "operation", None)
    if not isinstance(lookup, layers.IntegerLookup | layers.StringLookup):
        return range(0)
    first = int(lookup.mask_token is not None)
    return range(first, first + lookup.num_oov_indices)


def with_ids(graph: Subgraph) -> tuple[Subgraph, list[Slot], list[layers.Embedding]]:
    """Adds the ids behind any Embedding vectors as first sources, each with its slot and layer."""
    found = [(i, node) for i, s in enumerate(graph.sources) if (node := _embedding_behind(s))]
    ids = [inputs_of(node)[0] for _, node in found]
    slots, tables = list[Slot](), []
    for place, node in found:
        table, first = node.operation, vocabulary_size(slots)
        vocabulary = range(first, first + table.input_dim)
        strays = _out_of_vocabulary(inputs_of(node)[0])
        start, stop = (int(width_of([*ids, *graph.sources[:i]], 1)) for i in (place, place + 1))
        for column in range(start, stop, table.output_dim):
            slots.append(Slot(vocabulary, strays, slice(column, column + table.output_dim)))
            tables.append(table)
    return Subgraph([*ids, *graph.sources], graph.nodes), slots, tables


def are_raw(sources: list[keras.KerasTensor]) -> bool:
    """Whether none of the tensors has passed through a layer that has weights."""
    return not any(Subgraph.behind(source, masks=False).weights for source in sources)


def lost_mask_carrier(output: keras.KerasTensor) -> list[keras.KerasTensor]:
    """The earlier tensor that has `output`'s mask, if a layer between them has dropped it.

    Keras 3.16's recurrent layers do, as do Lambda layers and ops, and the padding would then count
    as rows.
    """
    tensor, after_readout = output, True
    while _private.mask_of(tensor) is None:
        node = _private.producer(tensor)
        if node is None or getattr(node.operation, "go_backwards", False):
            return []
        layer, before = node.operation, inputs_of(node)[0]
        after_readout &= before.shape == tensor.shape and not isinstance(
            layer, (*READOUTS, keras.Model)
        )
        if not after_readout and not isinstance(layer, _PER_STEP):
            return []
        tensor = before
    fits = tuple(_private.mask_of(tensor).shape) == output.shape[:-1]
    return [tensor] if fits and tensor is not output else []
