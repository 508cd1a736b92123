"""What JAX and PyTorch have in common. Tensors cross to TensorFlow and back as NumPy arrays."""

import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import process
from keras_nnip._backend.interface import (
    STATE_PREFIX,
    Backend,
    Compiler,
    Function,
    Native,
    Nested,
    Store,
    T,
)
from keras_nnip._core.types import Array
from keras_nnip._warnings import warn

# A call into TensorFlow costs about as much as the error bars of a small batch.
_ROWS_PER_CALL, _NUMBERS_PER_CALL = 512, 2**17


class TensorLike:
    _native: Native

    def __getattr__(self, name: str) -> object:
        """Lends the output's methods, such as `squeeze` and `argmax`, to a training loop."""
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        if name in ("std", "var"):
            # These would give the spread of the predictions, which passes for an error bar.
            raise AttributeError(f"The distribution has no {name}. Use stddev() or variance().")
        return getattr(self._native, name)


def _is_native(leaf: object) -> bool:
    return isinstance(leaf, keras.Variable) or keras.ops.is_tensor(leaf)


def _dense(leaf: tf.Tensor | tf.SparseTensor) -> tf.Tensor:
    return tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf


def _as_array(leaf: tf.Tensor | np.ndarray) -> np.ndarray:
    """One of the network's inputs as an array, which Keras converts as it does the user's own."""
    if isinstance(leaf, tf.RaggedTensor) or getattr(leaf, "dtype", None) == tf.string:
        raise TypeError(
            f"Keras' {keras.backend.backend()} backend has no tensors of strings or of ragged "
            "rows. Turn the rows into padded numbers before the model, or set "
            "KERAS_BACKEND=tensorflow."
        )
    return _dense(leaf).numpy() if tf.is_tensor(leaf) else leaf


def _is_float(leaf: Native | None) -> bool:
    return leaf is not None and "float" in keras.backend.standardize_dtype(leaf.dtype)


def _with_floats(structure: Nested[Native], floats: Sequence[Native]) -> Nested[Native]:
    given = iter(floats)
    return tf.nest.map_structure(lambda leaf: next(given) if _is_float(leaf) else leaf, structure)


def _floats(structure: Nested[Native]) -> list[Native]:
    return list(filter(_is_float, tf.nest.flatten(structure)))


def _runs(results: Iterable[T]) -> Iterator[list[T]]:
    """Groups small consecutive results of one shape, which can be joined along their rows."""
    run, known = list[T](), None
    for result in results:
        shapes = [np.shape(leaf) for leaf in tf.nest.flatten(result) if leaf is not None]
        if run and shapes != known:
            yield run
            run = []
        run, known = [*run, result], shapes
        by_row = all(len(shape) > 1 and shape[0] == shapes[0][0] for shape in shapes)
        numbers = len(run) * sum(map(math.prod, shapes))
        if not by_row or len(run) * shapes[0][0] >= _ROWS_PER_CALL or numbers >= _NUMBERS_PER_CALL:
            yield run
            run = []
    if run:
        yield run


def reserves_gpu() -> bool:
    """Whether TensorFlow's first tensor on a GPU will take all of its free memory."""
    grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    return not grows and any(
        not tf.config.experimental.get_memory_growth(gpu)
        and not tf.config.get_logical_device_configuration(gpu)
        for gpu in tf.config.get_visible_devices("GPU")
    )


class BitStore(Store):
    """Holds each number's bits as two int32, since JAX and Apple's GPUs narrow float64.

    Every weight costs a training step some time, so all vectors but the stamp share one. TensorFlow
    reads a copy in variables of its own, which is renewed when the stamp has changed.
    """

    def __init__(self, layer: keras.Layer, sizes: Mapping[str, int], readable: Callable) -> None:
        self._readable, self._places, end = readable, {}, 0
        for name in (name for name in sizes if name != "stamp"):
            self._places[name] = slice(end, end := end + sizes[name])
        self._add(layer, {"stamp": (sizes["stamp"], 2), "blocks": (end, 2)}, "int32")
        self._copies: dict[str, tf.Variable] = {}
        self._copied: bytes | None = None

    def _numbers(self, weight: str) -> np.ndarray:
        return self._readable(self.variables[weight]).flatten().view(np.float64)

    def read(self, name: str) -> tf.Tensor:
        if tf.executing_eagerly() and (stamp := self._numbers("stamp")).tobytes() != self._copied:
            blocks = self._numbers("blocks")
            vectors = {"stamp": stamp} | {key: blocks[place] for key, place in self._places.items()}
            for key, vector in vectors.items():
                if key not in self._copies:
                    self._copies[key] = tf.Variable(vector, trainable=False)
                self._copies[key].assign(vector)
            self._copied = stamp.tobytes()
        return tf.convert_to_tensor(self._copies[name])

    def write(self, vectors: Mapping[str, Array]) -> None:
        self._copied = None
        weights = {"stamp": np.array(vectors["stamp"])} if "stamp" in vectors else {}
        if names := vectors.keys() - {"stamp"}:
            blocks = weights["blocks"] = self._numbers("blocks")
            for name in names:
                blocks[self._places[name]] = vectors[name]
        for weight, numbers in weights.items():
            self.variables[weight].assign(numbers.view(np.int32).reshape(-1, 2))


class Foreign(Backend):
    @functools.cache  # noqa: B019 (there is one backend, which lives as long as the process)
    def check(self) -> None:
        # Placing our own ops would not do: the user's next op on an answer would go to the GPU.
        if reserves_gpu():
            warn(
                "The error bars are computed in TensorFlow, which will reserve all of the GPU's "
                "free memory, so that the network may run out. Start your program with: import "
                'tensorflow as tf; tf.config.set_visible_devices([], "GPU")'
            )

    def _view(self, tensor: Native) -> np.ndarray:
        raise NotImplementedError

    def _from_array(self, array: np.ndarray) -> Native:
        raise NotImplementedError

    def _is_traced(self, tensor: Native) -> bool:
        raise NotImplementedError

    def _compiled(self, function: Function, model: keras.Model) -> Function:
        raise NotImplementedError

    def _pull_back(
        self, function: Function, inputs: list[Native], seeds: list[Native]
    ) -> list[Native]:
        """The gradient of `seeds · function(inputs)` with respect to `inputs`."""
        raise NotImplementedError

    def store(self, layer: keras.Layer, sizes: Mapping[str, int]) -> BitStore:
        return BitStore(layer, sizes, self.readable)

    def readable(self, structure: Any) -> Any:
        def view(leaf: object) -> object:
            return self._view(getattr(leaf, "value", leaf)) if _is_native(leaf) else leaf

        native = any(map(_is_native, tf.nest.flatten(structure)))
        return tf.nest.map_structure(view, structure) if native else structure

    def to_tf(self, structure: Any) -> Any:
        # JAX's trainer gives its buffers away, and PyTorch writes in place.
        return tf.nest.map_structure(
            lambda leaf: tf.constant(np.array(self.readable(leaf))) if _is_native(leaf) else leaf,
            structure,
        )

    def run(self, function: Function, inputs: Nested[tf.Tensor]) -> Nested[tf.Tensor]:
        inputs, results = tf.nest.map_structure(_dense, inputs), []

        def native(floats: Sequence[Native]) -> Nested[Native]:
            given = tf.nest.map_structure(
                lambda leaf: self.from_tf(leaf) if tf.is_tensor(leaf) else leaf,
                _with_floats(inputs, floats),
            )
            with keras.StatelessScope():
                return function(given)

        @tf.custom_gradient
        def op(*floats: tf.Tensor) -> tuple[list[tf.Tensor], Function]:
            values = list(map(self.from_tf, floats))

            def backward(*seeds: tf.Tensor) -> list[tf.Tensor]:
                carried = [self.from_tf(tf.convert_to_tensor(seed)) for seed in seeds]
                try:
                    found = self._pull_back(lambda v: _floats(native(v)), values, carried)
                except RuntimeError as error:
                    # TensorFlow raises this too, as for a layer that works in NumPy.
                    raise LookupError("The network has no gradient.") from error
                return [tf.cast(g, x.dtype) for g, x in zip(self.to_tf(found), floats, strict=True)]

            results.append(self.to_tf(native(values)))
            return _floats(results[0]), backward

        floats = op(*_floats(inputs))
        return _with_floats(results[0], floats)

    def from_tf(self, tensor: tf.Tensor) -> Native:
        return self._from_array(_as_array(tensor))

    def graph(self, function: Function, compile: Compiler) -> Function:
        return function

    def chain(
        self, model: keras.Model, network: Function, rest: Function, compile: Compiler
    ) -> Function:
        def stateless(values: list[Native], x: object) -> tuple[object, dict[int, Native]]:
            """The result, and the variables that changed: a recurrent state, or a random seed."""
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                before = list(map(scope.get_current_value, variables))
                result = network(x)
            after = enumerate(map(scope.get_current_value, variables))
            return result, {i: value for i, value in after if value is not before[i]}

        compiled_network, compiled_rest = self._compiled(stateless, model), compile(rest)
        variables: list[keras.Variable] = []

        def run(x: Nested[tf.Tensor]) -> Nested[Native]:
            x = tf.nest.map_structure(_as_array, x)
            if not model.built:
                model(x, training=False)
            if not variables:
                variables.extend(v for v in model.variables if not v.name.startswith(STATE_PREFIX))
            result, changed = compiled_network([variable.value for variable in variables], x)
            for i, value in changed.items():
                variables[i].assign(value)
            return result

        def chained(batches: Iterable[Nested[tf.Tensor]], *more: object) -> Iterator[object]:
            for results in _runs(map(run, batches)):
                joined = tf.nest.map_structure(self._concatenated, *results)
                yield compiled_rest(joined, *more)

        return chained

    def _concatenated(self, *parts: Native | None) -> tf.Tensor | None:
        if len(parts) == 1 or parts[0] is None:
            return self.to_tf(parts[0])
        return tf.constant(np.concatenate([self._view(part) for part in parts]))

    def wants_xla(self, model: keras.Model) -> bool:
        return False

    def is_compiling(self) -> bool:
        return False

    def gives_plain(self, head: keras.Layer, tensors: Nested[Native], training: bool) -> bool:
        if training or self.is_compiling() or _private.is_stateless():
            return True
        if any(map(self._is_traced, keras.tree.flatten(tensors))):
            return True
        models, phase, _ = _private.calling()
        return phase is not _private.Phase.CALL or not _private.reaches_output(head, models)

    def on_tensorflow(self, model: keras.Model, function: Callable[[keras.Model], T]) -> T:
        return process.call_on_tensorflow(model, function)
