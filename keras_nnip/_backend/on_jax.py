"""The network on JAX."""

from contextlib import suppress

import jax
import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend.foreign import Foreign, TensorLike
from keras_nnip._backend.interface import Function, Nested


class _JaxLike(TensorLike):
    def __jax_array__(self) -> jax.Array:
        return self._native


class Jax(Foreign):
    tensor_like = _JaxLike

    def _view(self, tensor: jax.Array) -> np.ndarray:
        return np.asarray(tensor if isinstance(tensor, jax.Array) else tensor.todense())

    def _from_array(self, array: np.ndarray) -> jax.Array:
        return jax.device_put(array)

    def _is_traced(self, tensor: jax.Array) -> bool:
        return isinstance(tensor, jax.core.Tracer)

    def _compiled(self, function: Function, model: keras.Model) -> Function:
        compiles = all(layer.supports_jit for layer in _private.all_layers(model))
        jitted = jax.jit(function) if compiles and not model.run_eagerly else None

        def call(*args: object) -> object:
            nonlocal jitted
            # A user's layer may need real values. Any other error comes again without `jit`.
            with suppress(Exception):
                if jitted:
                    return jitted(*args)
            result, jitted = function(*args), None
            return result

        return call

    def _pull_back(
        self, function: Function, inputs: list[jax.Array], seeds: list[jax.Array]
    ) -> list[jax.Array]:
        return jax.vjp(function, inputs)[1](seeds)[0]

    def from_step(
        self, function: Function, like: jax.Array, inputs: Nested[jax.Array]
    ) -> jax.Array:
        def callback(arrays: Nested[jax.Array]) -> np.ndarray:
            tensors = jax.tree.map(lambda array: tf.constant(np.array(array)), arrays)
            return np.asarray(function(tensors), like.dtype)

        return jax.pure_callback(callback, jax.ShapeDtypeStruct(like.shape, like.dtype), inputs)
