"""Keeps float64 vectors in a layer's weights, where TensorFlow can read them, also in a graph."""

from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._core.types import Array

STATE_PREFIX = "nnip_"


class Store:
    """One weight for each vector. The vector "stamp" changes whenever another does."""

    def __init__(self, layer: keras.Layer, sizes: Mapping[str, int]) -> None:
        # A Sequential with no Input builds while it is traced, and these are read at once.
        with tf.init_scope():
            self.variables = {name: _add(layer, name, (n,), "float64") for name, n in sizes.items()}

    def read(self, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(self.variables[name].value)

    def write(self, vectors: Mapping[str, Array]) -> None:
        for name, vector in vectors.items():
            self.variables[name].assign(tf.convert_to_tensor(vector))


def _add(layer: keras.Layer, name: str, shape: tuple[int, ...], dtype: str) -> keras.Variable:
    variable = layer.add_weight(
        shape=shape,
        initializer="zeros",
        dtype=dtype,
        trainable=False,
        autocast=False,
        name=STATE_PREFIX + name,
    )
    # TensorFlow's checkpoints and SavedModels find variables only as attributes.
    setattr(layer, f"_{STATE_PREFIX}{name}", variable)
    return variable


class BitStore(Store):
    """Holds each number's bits as two int32, since JAX and Apple's GPUs narrow float64.

    Every weight costs a training step some time, so all vectors but the stamp share one. TensorFlow
    reads a copy in variables of its own, which is renewed when the stamp has changed.
    """

    def __init__(self, layer: keras.Layer, sizes: Mapping[str, int], readable: Callable) -> None:
        self._readable, self._places, end = readable, {}, 0
        for name in (name for name in sizes if name != "stamp"):
            self._places[name] = slice(end, end := end + sizes[name])
        self.variables = {
            name: _add(layer, name, (size, 2), "int32")
            for name, size in {"stamp": sizes["stamp"], "blocks": end}.items()
        }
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
