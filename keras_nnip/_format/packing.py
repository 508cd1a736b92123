"""In memory a block is one float64 vector, so that a snapshot of it is one read."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._core.devices import is_on_host
from keras_nnip._core.layout import Entry, Layout
from keras_nnip._core.types import Array
from keras_nnip._format.blocks import BLOCKS, entries_of
from keras_nnip._gp.problem import Setup
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._tasks import task_of

# TensorFlow slices without copying only at multiples of 64 bytes.
_ALIGNMENT = 8
_COPIED = 2**17  # Up to this many numbers, a copy is quicker than a slice.


class Packing:
    """Where a block's arrays lie in its vector."""

    def __init__(self, structure: object) -> None:
        """`structure` is the block with an `Entry`, or None, in place of each array."""
        self._structure = structure
        self.starts: dict[Entry, int] = {}
        self.size = 0
        for entry in filter(None, tf.nest.flatten(structure)):
            self.starts[entry] = self.size
            self.size += -(-entry.size // _ALIGNMENT) * _ALIGNMENT

    def _filled(self, fill: Callable[[Entry], Array]) -> Any:
        return tf.nest.map_structure(lambda entry: entry and fill(entry), self._structure)

    def view(self, vector: np.ndarray, entry: Entry) -> np.ndarray:
        return vector[self.starts[entry] : self.starts[entry] + entry.size].reshape(entry.shape)

    def arrays(self, vector: np.ndarray) -> Any:
        return self._filled(lambda entry: self.view(vector, entry))

    def unpack(self, vector: tf.Tensor, dtype: tf.DType = tf.float64) -> Any:
        """The block. From an eager vector it is made of constants, also inside a graph."""
        if tf.is_symbolic_tensor(vector) or (tf.executing_eagerly() and not is_on_host(vector)):
            if 0 < self.size <= _COPIED:
                return self._split(vector, dtype)
            return self._filled(lambda entry: self._sliced(vector, entry, dtype))
        values = np.asarray(vector)
        shared = tf.executing_eagerly() and tf.is_tensor(vector) and dtype == tf.float64

        def part(entry: Entry) -> tf.Tensor:
            if shared and entry.size > _COPIED:
                return self._sliced(vector, entry, dtype)
            return tf.constant(self.view(values, entry), dtype)

        return self._filled(part)

    def table(self, vector: tf.Tensor) -> Any:
        """The block in float64. From an eager vector it is eager, also inside a graph."""
        with nullcontext() if tf.is_symbolic_tensor(vector) else tf.init_scope():
            return self.unpack(vector)

    def _split(self, vector: tf.Tensor, dtype: tf.DType) -> Any:
        """Unpacks with one cast and one split, since each op's overhead slows a small network."""
        sizes = [size for e in self.starts for size in (e.size, -e.size % _ALIGNMENT)]
        pieces = tf.split(tf.cast(vector[: self.size], dtype), sizes)
        parts = dict(zip(self.starts, pieces[::2], strict=True))  # The others are padding.
        return self._filled(lambda entry: tf.reshape(parts[entry], entry.shape))

    def _sliced(self, vector: tf.Tensor, entry: Entry, dtype: tf.DType) -> tf.Tensor:
        part = tf.slice(vector, [self.starts[entry]], [entry.size])
        return tf.reshape(tf.cast(part, dtype), entry.shape)

    def named(self, block: object) -> dict[str, Array]:
        """The block's arrays, by their names in a file."""
        if block is None:
            return {}
        pairs = zip(tf.nest.flatten(self._structure), tf.nest.flatten(block), strict=True)
        return {entry.name: value for entry, value in pairs if entry}

    def pack(self, named: Mapping[str, Array], size: int) -> np.ndarray:
        """A vector of `size`, with zeros for the arrays that `named` lacks."""
        vector = np.zeros(size)
        for entry in (entry for entry in self.starts if entry.name in named):
            value = np.asarray(named[entry.name], np.float64)
            assert value.shape == entry.shape, entry
            self.view(vector, entry)[...] = value
        return vector


@lru_cache(maxsize=1024)
def packing(block: str, layout: Layout, likelihood: Likelihood) -> Packing:
    return Packing(entries_of(layout, likelihood)[block])


def saved_entries(setup: Setup, blocks: Iterable[str] = BLOCKS) -> dict[str, Entry]:
    """The arrays that a file holds of these blocks, by their names there."""
    return {
        f"{block}.{entry.name}": entry
        for block in blocks
        for entry in packing(block, setup.layout, setup.likelihood).starts
        if entry.size
    }


def blocks_in(names: Iterable[str]) -> set[str]:
    return {name.split(".")[0] for name in names}


def bytes_needed(layout: Layout, likelihood: Likelihood, rows: int = 0) -> int:
    """Calibration's peak memory: about four copies of the state, and some of the rows' outputs."""
    state = sum(packing(block, layout, likelihood).size for block in BLOCKS)
    return 8 * (4 * state + task_of(likelihood).copies_held * rows * layout.outputs)
