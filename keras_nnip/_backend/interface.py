"""What a backend must provide. `Backend` itself is TensorFlow's version, which converts nothing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import keras
import tensorflow as tf

from keras_nnip._core.types import Array
from keras_nnip._private import T

if TYPE_CHECKING:
    import jax
    import torch

# A *native* tensor is one of the network's backend.
Native: TypeAlias = Union[tf.Tensor, "jax.Array", "torch.Tensor"]
# One value, or lists, tuples and dicts of them to any depth, as `keras.tree` walks them.
Nested: TypeAlias = T | Sequence["Nested[T]"] | Mapping[str, "Nested[T]"]
Function = Callable[..., Any]
Compiler = Callable[[Function], Function]
STATE_PREFIX = "nnip_"


class Store:
    """Keeps float64 vectors in a layer's weights, which TensorFlow can read, also in a graph.

    The vector "stamp" changes whenever another does.
    """

    def __init__(self, layer: keras.Layer, sizes: Mapping[str, int]) -> None:
        # A Sequential with no Input builds while it is traced, and these are read at once.
        with tf.init_scope():
            self._add(layer, {name: (n,) for name, n in sizes.items()}, "float64")

    def _add(self, layer: keras.Layer, shapes: Mapping[str, tuple[int, ...]], dtype: str) -> None:
        self.variables: dict[str, keras.Variable] = {}
        for name, shape in shapes.items():
            self.variables[name] = layer.add_weight(
                shape=shape,
                initializer="zeros",
                dtype=dtype,
                trainable=False,
                autocast=False,
                name=STATE_PREFIX + name,
            )
            # TensorFlow's checkpoints and SavedModels find variables only as attributes.
            setattr(layer, f"_{STATE_PREFIX}{name}", self.variables[name])

    def read(self, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(self.variables[name].value)

    def write(self, vectors: Mapping[str, Array]) -> None:
        for name, vector in vectors.items():
            self.variables[name].assign(tf.convert_to_tensor(vector))


class Backend:
    # A base class of `PredictiveNormal`, which makes the backend's functions accept it as a tensor.
    tensor_like: type = type("TensorLike", (), {})

    def check(self) -> None:
        """Runs before a head is made, and raises or warns if this backend is unfit for it."""
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                f"keras_nnip does not run on Keras' {keras.backend.backend()!r} backend. Set "
                "KERAS_BACKEND to tensorflow, jax or torch before you import Keras."
            )

    def store(self, layer: keras.Layer, sizes: Mapping[str, int]) -> Store:
        """Adds weights to the layer that hold float64 vectors of these sizes."""
        return Store(layer, sizes)

    def readable(self, structure: Any) -> Any:
        """Replaces each native tensor with a view, not a copy, that NumPy and TensorFlow read."""
        return structure

    def to_tf(self, structure: Any) -> Any:
        """Replaces each native tensor with a TensorFlow one, which later changes do not reach."""
        return structure

    def from_tf(self, tensor: tf.Tensor) -> Native:
        return tensor

    def batches(self, stream: Iterable[object]) -> Iterator[Nested[tf.Tensor]]:
        """One pass over the user's batches, each converted by `to_tf`."""
        return map(self.to_tf, stream)

    def run(self, function: Function, inputs: Nested[tf.Tensor]) -> Any:
        """Calls a native function on TensorFlow's tensors, so that a `GradientTape` can follow."""
        return function(inputs)

    def graph(self, function: Function, compile: Compiler) -> Function:
        """`compile(function)`, if TensorFlow can trace a function that calls `run`."""
        return compile(function)

    def chain(
        self, model: keras.Model, network: Function, rest: Function, compile: Compiler
    ) -> Function:
        """Compiles a function of `(batches, *more)` that yields each `rest(network(x), *more)`.

        `network` is native and calls `model`, while `rest` is TensorFlow's. Several consecutive
        batches may be joined into one result.
        """
        compiled = compile(lambda x, *more: rest(network(x), *more))
        return lambda batches, *more: (compiled(x, *more) for x in batches)

    def wants_xla(self, model: keras.Model) -> bool:
        """Whether the user has asked TensorFlow to compile the model with XLA."""
        return bool(model.jit_compile)

    def is_compiling(self) -> bool:
        """Whether this very code is being traced, so that it cannot read values or the stack."""
        return not tf.executing_eagerly()

    def gives_plain(self, head: keras.Layer, tensors: Nested[Native], training: bool) -> bool:
        """Whether a head must return the network's output itself, and no distribution."""
        return False

    def uncompiled(self, function: Function) -> Function:
        """A decorator, for a function that the backend's compiler must leave to Python."""
        return tf.autograph.experimental.do_not_convert(function)

    def from_step(self, function: Function, like: Native, inputs: Nested[Native]) -> Native:
        """Runs TensorFlow's `function` in a Keras step. The result is a tensor such as `like`."""
        return function(inputs)

    def has_gradient(self, tensor: Native) -> bool:
        """Whether the tensor carries a gradient that `to_tf` would drop."""
        return False

    def check_conversion(self, followed: Native | None) -> None:
        """Raises if making an array of a distribution would lose the gradient of `followed`."""

    def buffers(self, model: keras.Layer) -> list[Native]:
        """What a network has learnt that Keras does not count among its weights."""
        return []

    def left_training(self, operations: Sequence[keras.Operation]) -> bool:
        """Whether any of the operations has just run in training mode, without being asked to."""
        return False

    def undisturbed(self, model: keras.Layer) -> AbstractContextManager[None]:
        """A scope in which our own runs of the network and its data do not affect training."""
        return nullcontext()

    def on_tensorflow(self, model: keras.Model, function: Callable[[keras.Model], T]) -> T:
        """Calls `function` with the same model on TensorFlow's backend."""
        return function(model)
