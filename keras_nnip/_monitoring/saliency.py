"""Carries blame back through layers that mix the user's inputs: convolutions, pooling, text."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import backend
from keras_nnip._data.calls import Compiled, call
from keras_nnip._data.models import kept
from keras_nnip._data.reader import readings
from keras_nnip._graph.origins import input_places
from keras_nnip._graph.subgraph import Subgraph, inputs_of
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._monitoring.attribution import finite

# The most runs of the network for one input that has no gradient.
_SUBSTITUTIONS = 128


def kernel_inputs(model: keras.Model, head: SparseGPHead, outputs: object) -> tuple[tf.Tensor, ...]:
    """The kernel's inputs, `[N × positions, d]`, and which of the positions are not padding."""
    reading = next(reading for _, other, reading in readings(model, outputs) if other is head)
    inputs = reading.query().inputs
    mask = tf.ones_like(inputs[:, 0], tf.bool) if reading.mask is None else reading.mask
    return inputs, tf.reshape(mask, [-1, 1])


def _gradients(
    model: keras.Model, head: SparseGPHead, x: object, direction: tf.Tensor
) -> list[tf.Tensor | None]:
    """The gradient of `direction · kernel_inputs` by each leaf of `x`, if it has one."""
    leaves = keras.tree.flatten(x)
    for tensor, place in input_places(model, x):
        if "float" in tensor.dtype and leaves[place].dtype.is_integer:  # such as 8-bit images
            leaves[place] = tf.cast(leaves[place], tensor.dtype)
    floats = {
        i: leaf for i, leaf in enumerate(leaves) if leaf is not None and leaf.dtype.is_floating
    }
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(floats)
        inputs = kernel_inputs(model, head, call(model, keras.tree.pack_sequence_as(x, leaves)))[0]
    try:
        found = tape.gradient(inputs, floats, tf.cast(direction, inputs.dtype)) if floats else {}
    except (LookupError, TypeError, ValueError, tf.errors.OpError):
        found = {}  # Keras has no gradient for some quantised layers.
    return [found.get(place) for place in range(len(leaves))]


def _baseline(model: keras.Model, x: object, place: int, values: np.ndarray) -> np.ndarray:
    """The value of an input that says nothing: its Normalization's mean, or the row's median."""
    tensors = [tensor for tensor, taken in input_places(model, x) if taken == place]
    nodes = (n for out in tensors and model.outputs for n in Subgraph.behind(out).nodes)
    for node in (node for node in nodes if isinstance(node.operation, keras.layers.Normalization)):
        if inputs_of(node)[0] is tensors[0] and len(tensors[0].shape) == values.ndim:
            return np.asarray(backend.readable(node.operation.mean), float)
    return np.median(values, tuple(range(1, values.ndim)), keepdims=True)


def _patches(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    """The parts to blank: single numbers if there are few, or else runs or squares of them."""
    cut = shape if math.prod(shape) <= _SUBSTITUTIONS or len(shape) == 1 else shape[:-1]
    most = _SUBSTITUTIONS if cut == shape else int(_SUBSTITUTIONS ** (1 / len(cut)))
    sizes = [-(-size // most) for size in cut]
    for index in np.ndindex(*(-(-size // step) for size, step in zip(cut, sizes, strict=True))):
        runs = (slice(i * step, (i + 1) * step) for i, step in zip(index, sizes, strict=True))
        yield (slice(None), *runs)


def _substituted(effect: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """How far `effect` moves when a part is blanked: to 0, the usual padding, or to ""."""
    blank, before = b"" if values.dtype == object else 0, effect(values)
    found = np.zeros(values.shape)
    for patch in _patches(values.shape[1:]):
        filled = values[patch] != blank
        if filled.any():
            changed = values.copy()
            changed[patch] = blank
            drop = np.abs(before - effect(changed)) / filled[0].size
            found[patch] = filled * drop.reshape(-1, *(values.ndim - 1) * [1])
    return found


def saliency(
    model: keras.Model,
    head: SparseGPHead,
    read: Callable[[object], tuple[tf.Tensor, ...]],
    x: object,
    places: set[int],
    direction: np.ndarray,
) -> dict[int, np.ndarray]:
    """How much each number of the leaves at `places` adds to `direction · kernel_inputs`.

    Each result is `[N, size]`. `read` gives the `kernel_inputs` of a batch.
    """
    leaves, found = keras.tree.flatten(x), {}
    backward = kept(
        model,
        ("saliency", head.name),
        lambda: backend.graph(
            lambda *a: _gradients(model, head, *a), partial(Compiled, model=model)
        ),
    )
    gradients = backward(x, tf.constant(direction))
    for place in places:
        values = np.asarray(leaves[place])

        def effect(changed: np.ndarray, place: int = place) -> np.ndarray:
            leaf = tf.constant(changed, leaves[place].dtype)
            replaced = [*leaves[:place], leaf, *leaves[place + 1 :]]
            inputs = read(keras.tree.pack_sequence_as(x, replaced))[0]
            return np.reshape(direction * np.asarray(inputs), (len(changed), -1)).sum(1)

        gradient = gradients[place]
        slope = np.asarray(0 if gradient is None else tf.convert_to_tensor(gradient))
        if not slope.any():
            parts = finite(_substituted(effect, values))
        else:
            parts = np.abs(finite(slope * (values - _baseline(model, x, place, values))))
        if values.dtype.kind == "f":
            parts = np.where(np.isfinite(values), parts, 1e30)
        found[place] = parts.reshape(len(values), -1)
    return found
