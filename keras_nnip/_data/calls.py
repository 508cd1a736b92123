"""Calls a model on TensorFlow's tensors, whatever its backend, and gives its distributions."""

from contextlib import suppress
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import Function, Native, Nested, backend
from keras_nnip._data.models import heads_of, row_shapes
from keras_nnip._graph.reading import Signals
from keras_nnip._graph.subgraph import model_inputs
from keras_nnip._layer.scored import PlainCall

# What crosses to TensorFlow: the outputs, and each plain one's signals by (output, head) number.
_Crossing = tuple[Nested[Native], dict[tuple[int, int], Signals]]


def _network(model: keras.Model, x: Nested[Native]) -> _Crossing:
    try:
        outputs = model(x, training=False)
    except ValueError:
        _check_widths(model, x)
        raise
    heads = [head._freshness for head in heads_of(model)]
    calls = enumerate(map(PlainCall.behind, keras.tree.flatten(outputs)))
    return outputs, {(i, heads.index(c.freshness)): c.signals for i, c in calls if c}


def _distributions(model: keras.Model, crossing: _Crossing) -> object:
    """The model's outputs, with a distribution in place of each head's plain output."""
    outputs, signals = crossing
    flat = keras.tree.flatten(outputs)
    for (place, head), each in signals.items():
        flat[place] = heads_of(model)[head]._distribution(each, _private.all_models(model))
    return keras.tree.pack_sequence_as(outputs, flat) if signals else outputs


def call(model: keras.Model, x: Nested[Native]) -> Any:
    """`model(x, training=False)`, which a `tf.GradientTape` can follow."""
    return _distributions(model, backend.run(partial(_network, model), x))


def in_batches(model: keras.Model, function: Function, xla: bool = False) -> Function:
    """As `compiled`, but for many batches. It may join some, so `function` must go row by row."""
    return backend.chain(
        model,
        partial(_network, model),
        lambda crossing, *more: function(_distributions(model, crossing), *more),
        partial(Compiled, model=model, xla=xla),
    )


def compiled(model: keras.Model, function: Function) -> Function:
    """`function(call(model, x), *more)`, compiled, as a function of `x` and `more`."""
    chain = in_batches(model, function)
    return lambda x, *more: next(chain([x], *more))


def _check_widths(model: keras.Model, x: Nested[Native]) -> None:
    """Raises if x's rows have the wrong shape, for which Keras would blame one of its layers."""
    given = [tuple(getattr(leaf, "shape", ()))[1:] for leaf in tf.nest.flatten(x)]
    shapes = row_shapes(model)
    for shape in (shape for shape in given if len(given) == len(shapes)):
        alike = [own for own in shapes if len(own) == len(shape)]
        if shape and alike and not any(map(tf.TensorShape(shape).is_compatible_with, alike)):
            raise ValueError(
                f"x has rows of shape {shape}, and the model takes "
                f"{' and '.join(map(str, shapes[:5]))}. Pass the columns that it was trained on."
            )


def _any_batch_size(leaf: object) -> object:
    if not isinstance(leaf, tf.Tensor) or not leaf.shape.rank:
        return leaf
    return tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype)


class TooGeneralError(ValueError):
    """A trace needs the size of an axis, which TensorFlow left open after it had met two sizes."""


class Compiled:
    """A `tf.function` whose first trace already fits the last, shorter batch."""

    def __init__(self, function: Function, model: keras.Model, xla: bool = False) -> None:
        self._function, self._xla = function, xla
        inputs = model_inputs(model)
        self._fixed_batch = bool(inputs) and inputs[0].shape[0] is not None
        self._shapes = row_shapes(model)
        # Given two ranks or two widths, TensorFlow would trace for any, and Keras could not check
        # them. So each rank has its own function, and so does each shape that the inputs have.
        self._by_kinds: dict[tuple, Function] = {}

    def __call__(self, *args: object) -> Any:
        shapes = [tuple(getattr(leaf, "shape", ())) for leaf in tf.nest.flatten(args)]
        kinds = tuple(shape[1:] if shape[1:] in self._shapes else len(shape) for shape in shapes)
        if kinds in self._by_kinds:
            with suppress(TooGeneralError):
                return self._by_kinds[kinds](*args)
        compiled = tf.function(
            self._function, autograph=False, reduce_retracing=True, jit_compile=self._xla
        )
        if not self._fixed_batch:
            compiled.get_concrete_function(*tf.nest.map_structure(_any_batch_size, args))
        self._by_kinds[kinds] = compiled
        return compiled(*args)
