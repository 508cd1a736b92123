"""All that differs between Keras' backends. The rest of the package never asks which it is on.

The network runs on its own backend, and the GP always in TensorFlow. `interface.Backend` says what
is needed to join the two.
"""

import keras

from keras_nnip._backend.interface import STATE_PREFIX, Backend, Function, Native, Nested, T

__all__ = ["STATE_PREFIX", "Function", "Native", "Nested", "T", "backend"]


def _chosen() -> Backend:
    name = keras.backend.backend()
    if name == "jax":
        from keras_nnip._backend.on_jax import Jax

        return Jax()
    if name == "torch":
        from keras_nnip._backend.on_torch import Torch

        return Torch()
    return Backend()


backend = _chosen()
