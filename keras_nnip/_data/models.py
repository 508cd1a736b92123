"""Finds a model's heads, and keeps what has been compiled for it."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_nnip import _private
from keras_nnip._backend import Nested, T
from keras_nnip._graph.subgraph import model_inputs
from keras_nnip._layer.checks import require_keras3
from keras_nnip._layer.head import SparseGPHead

_TABLE_BATCH = 2048
KERAS_BATCH = 32
HEAD_SUFFIX = "_gp"
# The keys and positions that lead to one leaf of a nested structure.
Path = tuple[str | int, ...]


def require_model(model: object) -> None:
    require_keras3(model)
    if not isinstance(model, keras.Model):
        raise TypeError(
            f"`model` must be a keras.Model. Got {type(model).__name__}. A PyTorch or Flax module "
            "goes inside one, in a TorchModuleWrapper or FlaxLayer with a Dense layer after it."
        )


def heads_of(model: keras.Model) -> list[SparseGPHead]:
    require_model(model)
    heads = [layer for layer in _private.all_layers(model) if isinstance(layer, SparseGPHead)]
    if not heads:
        raise ValueError(
            "This model has no SparseGPHead. Add one as its last layer, or use the model that "
            "keras_nnip.attach(model) returns."
        )
    return heads


def ready_heads(model: keras.Model) -> list[SparseGPHead]:
    heads = heads_of(model)
    for head in heads:
        head._require_ready(_private.all_models(model))
    return heads


def by_head(results: Mapping[str, object]) -> Any:
    """One head's result as it is, and several in a dict by the heads' names."""
    return results if len(results) > 1 else next(iter(results.values()))


def paths_of(outputs: object) -> list[Path]:
    """The path to each leaf, in Keras' order. Keras 3.6 lacks `flatten_with_path`."""

    def walk(node: Nested[int], path: Path) -> Iterator[tuple[int, Path]]:
        if isinstance(node, int):
            yield node, path
            return
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from walk(child, (*path, key))

    places = keras.tree.pack_sequence_as(outputs, list(range(len(keras.tree.flatten(outputs)))))
    return [path for _, path in sorted(walk(places, ()))]


def for_output(model: keras.Model, outputs: object, place: int, given: object, shared: bool) -> Any:
    """One output's share of targets, weights or losses, in any form that Keras takes them.

    With `shared`, a single value that is `given` serves every output.
    """
    path = paths_of(outputs)[place]
    names = list(getattr(model, "output_names", None) or [])[place : place + 1]
    leaves, count = keras.tree.flatten(given), len(keras.tree.flatten(outputs))
    if isinstance(given, Mapping):
        for key in [*path[:1], *names, *(name.removesuffix(HEAD_SUFFIX) for name in names)]:
            if key in given and not keras.tree.is_nested(given[key]):
                return given[key]
    if len(leaves) == count and (count == 1 or not isinstance(given, Mapping) or len(path) > 1):
        return leaves[place]
    return given if shared and not keras.tree.is_nested(given) else None


def distinct(names: Sequence[str]) -> list[str]:
    """Keras names all the outputs of a nested model alike. Those get their place as a suffix."""
    return [name + f"_{place}" * (names.count(name) > 1) for place, name in enumerate(names)]


def row_shapes(model: keras.Model) -> list[tuple[int | None, ...]]:
    return [tuple(tensor.shape[1:]) for tensor in model_inputs(model)]


def batch_size_for(model: keras.Model, given: int | None, at_least: bool = False) -> int:
    """A dense network on a table takes large batches. Others might run out of memory."""
    inputs = model_inputs(model)
    if inputs and inputs[0].shape[0] is not None:
        return inputs[0].shape[0]
    views = [head._view for head in heads_of(model)]
    table = inputs and all(len(t.shape) <= 2 for t in inputs) and all(v.wiring.raw for v in views)
    if given is not None and given < 1:
        raise ValueError(f"`batch_size` must be positive. Got {given}.")
    if table and (given is None or at_least):
        return max(given or 0, _TABLE_BATCH)
    return given or KERAS_BATCH


def forget_traces(model: keras.Model) -> None:
    """Drops the kept traces, which hold whatever of a layer is no weight, as from `adapt`."""
    for head in heads_of(model):
        head._functions.clear()


def kept(model: keras.Model, purpose: Hashable, make: Callable[[], T]) -> T:
    """Caches `make()`, such as a compiled function, until the model or its precision changes."""
    heads = heads_of(model)
    # The key has these objects' ids. They are kept with the result, so that no id is used again.
    objects = [getattr(model, "loss", None), *model.weights, *_private.adapted_parts(model)]
    scalers = (a for a in _private.all_layers(model) if isinstance(a, keras.layers.Normalization))
    objects += [getattr(layer, "mean", None) for layer in scalers]
    states = [head._state for head in heads if head._state]
    setups = ((s.setup, s.stamp().float32_suffices, *s.stamp().settings) for s in states)
    key = (purpose, bool(model.jit_compile), *map(id, objects), *setups)
    cache = heads[0]._functions.setdefault(model, {})
    if key not in cache:
        cache[key] = make(), objects
    return cache[key][0]
