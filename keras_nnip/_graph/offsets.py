"""Finds terms that no trained weight touches, such as an exposure or a series' last value.

They are offsets if the output is `shift + factor × rest`, where the first two depend on them alone
and the rest does not depend on them. That is told from the numbers, however it was written.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._graph import probe
from keras_nnip._graph.subgraph import Subgraph, inputs_of
from keras_nnip._graph.tail import Tail

_ROWS = 16


@dataclass(frozen=True, eq=False)
class Offsets:
    output: keras.KerasTensor
    graph: Subgraph  # from the trained terms and the offsets, where they meet, to `output`
    is_offset: list[bool]  # for each of its sources
    shifts: bool = True
    scales: bool = True

    @classmethod
    def of(cls, tail: Tail) -> "Offsets | None":
        touched, mixing = set(map(id, tail.untrained)), set()
        if not touched:
            return None
        for node in tail.graph.nodes:
            if any(id(tensor) in touched for tensor in inputs_of(node)):
                touched.update(map(id, node.outputs))
                mixing.add(id(node))
        graph = Subgraph.behind(tail.output, lambda node: id(node) in mixing, masks=False)
        is_offset = [id(source) in touched for source in graph.sources]
        rng = np.random.default_rng(0)
        # Eighths, which every float type holds. They are positive, so a closing ReLU lets them by.
        values = [
            rng.integers(4, 20, [_ROWS, *_one_position(s, tail.output)]) for s in graph.sources
        ]
        coarse = any("16" in node.outputs[0].dtype for node in graph.nodes)
        for shifts, scales in ((True, False), (False, True), (True, True)):
            form = cls(tail.output, graph, is_offset, shifts, scales)
            found = probe.quietly(form._both_ways, [value / 8 for value in values])
            tolerance = 3e-2 if coarse else 1e-4
            if found is not None and np.allclose(found[0], found[1], tolerance, tolerance):
                return form
        return None

    @property
    def trained(self) -> list[keras.KerasTensor]:
        return [
            s for s, offset in zip(self.graph.sources, self.is_offset, strict=True) if not offset
        ]

    def reads(self, tensor: keras.KerasTensor) -> bool:
        """Whether an offset is that tensor, or is computed from it."""
        offsets = [
            s for s, offset in zip(self.graph.sources, self.is_offset, strict=True) if offset
        ]
        behind = Subgraph.behind(offsets, masks=False)
        node = _private.producer(tensor)
        return any(tensor is s for s in behind.sources) or any(node is n for n in behind.nodes)

    def _run(self, values: Sequence[Any], trained: Any = None, offsets: Any = None) -> tf.Tensor:
        """The output, with a constant for all the trained terms, or the offsets, or both."""
        constants = (offsets if offset else trained for offset in self.is_offset)
        given = [
            value if constant is None else tf.zeros_like(value) + tf.cast(constant, value.dtype)
            for value, constant in zip(values, constants, strict=True)
        ]
        found = self.graph.run(given, [self.output], training=False)[0]
        return found if found.dtype == tf.float64 else tf.cast(found, tf.float32)

    def parts(self, values: Sequence[Any], output: tf.Tensor) -> list[tf.Tensor]:
        """The rest, the shift and the factor, each like `output`, from the graph's sources."""
        if not self.scales:
            shift = self._run(values, trained=0)
            return [output - shift, shift, tf.ones_like(output)]
        rest, own, unit = (self._run(values, *pair) for pair in ((None, 1), (1, None), (1, 1)))
        if not self.shifts:
            return [rest, tf.zeros_like(output), own / unit]
        factor = (self._run(values, 2) - own) / (self._run(values, 2, 1) - unit)
        return [rest, own - factor * unit, factor]

    def _both_ways(self, values: Sequence[np.ndarray]) -> list[tf.Tensor]:
        """The output as the graph gives it, and with the rest taken from under other offsets."""
        given = [tf.cast(v, s.dtype) for v, s in zip(values, self.graph.sources, strict=True)]
        other = [
            value[::-1] if offset else value
            for value, offset in zip(given, self.is_offset, strict=True)
        ]
        output = self._run(given)
        _, shift, factor = self.parts(given, output)
        return [output, shift + factor * self.parts(other, self._run(other))[0]]

    def neutral(self, trained: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Values for the graph's sources, with offsets that leave the `trained` ones alone."""
        rows, given = tf.shape(trained[0])[0], iter(trained)
        return [
            tf.cast(tf.fill([rows, *_one_position(source, self.output)], self.scales), source.dtype)
            if offset
            else next(given)
            for source, offset in zip(self.graph.sources, self.is_offset, strict=True)
        ]


def _one_position(tensor: keras.KerasTensor, output: keras.KerasTensor) -> list[int]:
    """The shape of one of its rows, cut to one of the output's steps or pixels."""
    middle = len(output.shape) - 2 if len(tensor.shape) == len(output.shape) else 0
    return middle * [1] + [size or 1 for size in tensor.shape[1 + middle :]]
