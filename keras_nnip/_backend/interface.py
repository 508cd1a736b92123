"""The interface, as it is on TensorFlow's backend, where there is nothing to carry across.

A *native* tensor is one of the network's backend.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from keras_nnip._backend.stores import Store

Function = Callable[..., Any]


class Backend:
    # A base of `PredictiveNormal`, by which the backend's own functions take it for a tensor.
    tensor_like: type = type("TensorLike", (), {})

    def check(self) -> None:
        """Before a head is made."""
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"keras_nnip does not run on Keras' {keras.backend.backend()!r} backend. Set "
                "KERAS_BACKEND to tensorflow, jax or torch before you import Keras."
            )

    def store(self, layer: keras.Layer, sizes: Mapping[str, int]) -> Store:
        """Adds weights for float64 vectors of these sizes."""
        return Store(layer, sizes)

    def readable(self, structure: Any) -> Any:
        """With each native tensor as something that NumPy and TensorFlow read. It is no copy."""
        return structure

    def to_tf(self, structure: Any) -> Any:
        """With each native tensor as one of TensorFlow's, which keeps its present values."""
        return structure

    def from_tf(self, tensor: tf.Tensor) -> Any:
        return tensor

    def batches(self, stream: Iterable[Any]) -> Iterator[Any]:
        """One pass over the user's batches, each `to_tf`."""
        return map(self.to_tf, stream)

    def run(self, function: Function, inputs: Any) -> Any:
        """Calls a function of native tensors on TensorFlow's. A `tf.GradientTape` follows it."""
        return function(inputs)

    def graph(self, function: Function, compile: Callable[[Function], Function]) -> Function:
        """`compile(function)`, if TensorFlow can trace a function that calls `run`."""
        return compile(function)

    def chain(
        self,
        model: keras.Model,
        network: Function,
        rest: Function,
        compile: Callable[[Function], Function],
    ) -> Function:
        """A function of batches and `more`, which yields `rest(network(x), *more)`, compiled.

        `network` is native, and calls `model`. One result may stand for several batches in a row.
        """
        compiled = compile(lambda x, *more: rest(network(x), *more))
        return lambda batches, *more: (compiled(x, *more) for x in batches)

    def wants_xla(self, model: keras.Model) -> bool:
        """Whether the user has asked TensorFlow for it."""
        return bool(model.jit_compile)

    def is_compiling(self) -> bool:
        """Whether this very code is being traced, so that it cannot read values or the stack."""
        return not tf.executing_eagerly()

    def gives_plain(self, head: keras.Layer, tensors: Any, training: bool) -> bool:
        """Whether a head must return the network's output itself, and no distribution."""
        return False

    def uncompiled(self, function: Function) -> Function:
        """A decorator, for a function that the backend's compiler must leave to Python."""
        return tf.autograph.experimental.do_not_convert(function)

    def from_step(self, function: Function, like: Any, inputs: Any) -> Any:
        """As a native tensor `like` that, TensorFlow's `function(inputs)`, inside a Keras step."""
        return function(inputs)

    def has_gradient(self, tensor: Any) -> bool:
        """Whether it has one that `to_tf` drops."""
        return False

    def check_conversion(self, followed: Any) -> None:
        """Before a distribution becomes an array. `followed` is its output, if that has one."""

    def buffers(self, model: keras.Layer) -> list[Any]:
        """What a network has learnt that Keras does not count among its weights."""
        return []

    def left_training(self, operations: Sequence[Any]) -> bool:
        """Whether some have just run as in training, although nobody asked for that."""
        return False

    def undisturbed(self, model: keras.Layer) -> AbstractContextManager[Any]:
        """Around our own runs of a network and its data, which must not change later training."""
        return nullcontext()

    def on_tensorflow(self, model: keras.Model, function: Callable[[keras.Model], Any]) -> Any:
        """`function` of the same model on TensorFlow's backend."""
        return function(model)
