"""Finds the ids behind the Embedding vectors that the kernel reads."""

import keras
from keras import layers

from keras_nnip import _private
from keras_nnip._gp.categories import Slot, vocabulary_size
from keras_nnip._graph.nesting import unnest_plain_calls
from keras_nnip._graph.sources import IN_ORDER, width_of
from keras_nnip._graph.subgraph import Subgraph, inputs_of
from keras_nnip._private import Node


def _maker(tensor: keras.KerasTensor) -> Node | None:
    node = _private.producer(unnest_plain_calls(tensor))
    return _maker(inputs_of(node)[0]) if node and isinstance(node.operation, IN_ORDER) else node


def _embedding_behind(source: keras.KerasTensor) -> Node | None:
    # Opening a nested model calls its layers again, so those with no Embedding stay shut.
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
    """The graph with the ids before its other sources, and each id's slot and Embedding."""
    found = [(i, node) for i, s in enumerate(graph.sources) if (node := _embedding_behind(s))]
    ids = [inputs_of(node)[0] for _, node in found]
    slots: list[Slot] = []
    tables = []
    for place, node in found:
        table, first = node.operation, vocabulary_size(slots)
        vocabulary = range(first, first + table.input_dim)
        strays = _out_of_vocabulary(inputs_of(node)[0])
        start, stop = (int(width_of([*ids, *graph.sources[:i]], 1)) for i in (place, place + 1))
        for column in range(start, stop, table.output_dim):
            slots.append(Slot(vocabulary, strays, slice(column, column + table.output_dim)))
            tables.append(table)
    return Subgraph([*ids, *graph.sources], graph.nodes), slots, tables
