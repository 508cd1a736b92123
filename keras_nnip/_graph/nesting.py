"""Spells a model out layer by layer, so that a head can reach inside it, and checks the result."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from keras_nnip import _private
from keras_nnip._backend import Native, Nested
from keras_nnip._graph import probe
from keras_nnip._graph.subgraph import Subgraph, inputs_of, output_place
from keras_nnip._private import Node


@keras.saving.register_keras_serializable("keras_nnip")
class WithMask(keras.layers.Layer):
    """Does to an input what `model(inputs, mask=mask)` does."""

    def __init__(self, **kwargs: object) -> None:
        super().__init__(**{"autocast": False, **kwargs})

    def call(self, inputs: list[Native]) -> Native:
        return keras.ops.copy(inputs[0])  # a new tensor, so that the input keeps its own mask

    def compute_mask(self, inputs: list[Native], previous_mask: object) -> Native:
        return inputs[1]

    def compute_output_spec(self, inputs: list[keras.KerasTensor]) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)


def _conformed(
    given: list[keras.KerasTensor], graph: keras.Model, cast: bool
) -> list[keras.KerasTensor]:
    """Adds or drops a last axis of size 1, and casts, as a model does to suit its own inputs."""
    conformed = []
    for tensor, wanted in zip(given, graph.inputs, strict=True):
        if tensor is not None and len(tensor.shape) != len(wanted.shape):
            longer = len(tensor.shape) > len(wanted.shape)
            tensor = (keras.ops.squeeze if longer else keras.ops.expand_dims)(tensor, -1)
        if tensor is not None and cast and tensor.dtype != wanted.dtype:
            tensor = keras.ops.cast(tensor, wanted.dtype)
        conformed.append(tensor)
    return conformed


def call_arguments(node: Node) -> tuple[Any, dict[str, Any]]:
    """A nested model's inputs, and its other arguments by name."""
    args, kwargs = _private.arguments(node)
    names = list(inspect.signature(node.operation.call).parameters)
    named = dict(zip(names, args, strict=False)) | kwargs
    return named.pop(names[0]), named


def _from_graph(node: Node, place: int, cast: bool) -> keras.KerasTensor:
    """The nested model's output at `place`, rebuilt by calling its layers one by one."""
    graph = _private.functional_of(node.operation)
    assert graph is not None
    inputs, named = call_arguments(node)
    given = _conformed(_private.flat_inputs(graph, inputs), graph, cast)
    for i, mask in enumerate(keras.tree.flatten(named.get("mask"))):
        given[i] = given[i] if mask is None else WithMask()([given[i], mask])
    output = graph.outputs[place]
    inside = Subgraph(graph.inputs, Subgraph.behind(output).nodes)
    return inside.run(given, [output], named.get("training"))[0]


def traced_call(model: keras.Model, inputs: Nested[keras.KerasTensor], **named: object) -> Any:
    """The symbolic outputs of a subclass's own `call`. None if it has none that can be traced."""
    graph = _private.functional_of(model)
    if graph is None or not _private.has_own_call(model):
        return None
    if "training" in inspect.signature(model.call).parameters:
        # A default of False would be recorded, and turn dropout off for good.
        named.setdefault("training", None)
    twin = _private.taking_symbols(model, lambda given: _conformed(given, graph, cast=False))
    try:
        outputs = twin.call(inputs, **named)
    except Exception:  # The user's code may need real tensors, and fail in any way.
        return None
    for output in keras.tree.flatten(outputs):
        if not isinstance(output, keras.KerasTensor):
            return None
        # A variable that is only an op's argument would be neither trained nor saved.
        leaves = keras.tree.flatten([_private.arguments(n) for n in Subgraph.behind(output).nodes])
        if any(isinstance(leaf, keras.Variable) for leaf in leaves):
            return None
    return outputs


def _spellings(tensor: keras.KerasTensor, node: Node) -> Iterator[keras.KerasTensor]:
    """Ways to rebuild a nested model's output from its layers, the likeliest to be right first."""
    inputs, named = call_arguments(node)
    traced = traced_call(node.operation, inputs, **named)
    if traced is not None:
        yield keras.tree.flatten(traced)[output_place(tensor, node)]
    # Most layers cast for themselves, and a needless cast would hide what comes before it.
    for cast in (False, True):
        # The graph alone may not take or return what a subclass's `call` does.
        with contextlib.suppress(ValueError, TypeError, IndexError):
            yield _from_graph(node, output_place(tensor, node), cast)


def _difference(original: keras.KerasTensor, rebuilt: keras.KerasTensor) -> float:
    inputs = Subgraph.behind(original).sources
    try:
        pair = [keras.Model(inputs, tensor, name="probe") for tensor in (original, rebuilt)]
    except ValueError:  # Keras will raise the same error for the user's own model.
        return 0.0
    return probe.difference(pair[0], pair[1], inputs)


def changed_predictions(model: keras.Model, gap: float) -> ValueError:
    by = f" by up to {gap:.3g}" if gap < float("inf") else ""
    return ValueError(
        f"A head would change the predictions of {model.name!r} ({type(model).__name__}){by}, "
        "since that model does more than run its layers. Write its own `call` with layers and "
        "keras.ops alone, or put SparseGPHead(hidden=last_layer) inside the model."
    )


def unnest(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """If a nested model with a graph made the tensor, rebuilds it as a plain layer's output."""
    node = _private.producer(tensor)
    if node is None or _private.functional_of(node.operation) is None:
        return tensor
    if call_arguments(node)[1].get("training"):
        return tensor
    gap = float("inf")
    for opened in _spellings(tensor, node):
        gap = min(gap, _difference(tensor, opened))
        if not gap:
            return unnest(opened)
    raise changed_predictions(node.operation, gap)


def with_distinct_names(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """Renames layers that share a name, as those of networks built apart do. Keras refuses them."""
    graph = Subgraph.behind(tensor)
    operations = {id(node.operation): node.operation for node in graph.nodes}
    taken, twins = {source.name for source in graph.sources}, {}
    for place, (key, operation) in enumerate(operations.items()):
        if operation.name in taken:
            twins[key] = _private.renamed(operation, f"{operation.name}_member_{place}")
        taken.add(operation.name)
    return graph.run(graph.sources, [tensor], stand_ins=twins)[0] if twins else tensor


def unnest_plain_calls(tensor: keras.KerasTensor) -> keras.KerasTensor:
    """As `unnest`, but unchecked: for finding ids, on which no prediction depends.

    Saved heads hold the ids that this finds, so it must open no more kinds of call than it does.
    """
    node = _private.producer(tensor)
    graph = node and _private.functional_of(node.operation)
    if node is None or graph is None:
        return tensor
    (inputs, named), given = call_arguments(node), inputs_of(node)
    same_ranks = [len(t.shape) for t in given] == [len(t.shape) for t in graph.inputs]
    if named.get("training") is not None or not same_ranks:
        return tensor
    fills_list = isinstance(inputs, Mapping) and not isinstance(
        _private.input_structure(graph), Mapping
    )
    if fills_list and len(given) > 1 and sorted(inputs) != [t.name for t in graph.inputs]:
        return tensor
    return unnest_plain_calls(_from_graph(node, output_place(tensor, node), cast=False))
