"""Finds terms that no trained weight touches, such as an exposure or a series' last value.

They are offsets if the output is `shift + factor × rest`, where the first two depend on them alone
and the rest does not depend on them. That is told from the numbers, however it was written.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import keras
import numpy as np
from keras import ops

from keras_nnip._backend import Native
from keras_nnip._graph import probe
from keras_nnip._graph.subgraph import Subgraph
from keras_nnip._graph.tail import Tail

_ROWS = 32


@dataclass(frozen=True, eq=False)
class Offsets:
    tail: Tail
    graph: Subgraph  # from the trained terms and the offsets, where they meet, to the output
    shifts: bool = False
    scales: bool = False
    rectified: bool = False  # whether a ReLU follows

    @classmethod
    def of(cls, tail: Tail) -> "Offsets | None":
        mixing = tail.graph.nodes_after(tail.untrained)
        graph = Subgraph.through(mixing, tail.output)
        # The values of weights could change the form, and they are unknown during loading.
        if not mixing or graph.weights:
            return None
        forms = (
            cls(tail, graph, shifts=True),
            cls(tail, graph, scales=True),
            cls(tail, graph, shifts=True, scales=True),
            cls(tail, graph, shifts=True, rectified=True),
        )
        return next((form for form in forms if probe.quietly(form._holds)), None)

    @property
    def is_offset(self) -> list[bool]:
        """For each of the graph's sources, whether it is an offset and not a trained term."""
        return [id(source) not in self.tail.trained for source in self.graph.sources]

    @property
    def trained(self) -> list[keras.KerasTensor]:
        return [source for source in self.graph.sources if id(source) in self.tail.trained]

    @property
    def untrained(self) -> list[keras.KerasTensor]:
        return [source for source in self.graph.sources if id(source) not in self.tail.trained]

    def may_hold_one(self, tensor: keras.KerasTensor) -> bool:
        """Whether the tensor is untrained, and comes from an input that an offset comes from."""
        if id(tensor) in self.tail.trained:
            return False
        own, theirs = (Subgraph.behind(t, masks=False) for t in (tensor, self.tail.untrained))
        return not set(map(id, own.sources)).isdisjoint(map(id, theirs.sources))

    def _run(
        self, values: Sequence[Native], trained: int | None = None, offsets: int | None = None
    ) -> Native:
        """The output, with a constant in place of the trained terms, the offsets, or both."""
        given = list(values)
        for i, is_offset in enumerate(self.is_offset):
            if (constant := offsets if is_offset else trained) is not None:
                filled = constant * ops.ones_like(given[i], "float32")
                given[i] = ops.cast(filled, ops.dtype(given[i]))
        return _widened(self.graph.run(given, [self.tail.output], training=False)[0])

    def parts(self, values: Sequence[Native], output: Native) -> list[Native]:
        """The rest, the shift and the factor, each like `output`, from the graph's sources."""
        output = _widened(output)
        if not self.scales:
            shift = self._run(values, trained=0)
            return [output - shift, shift, ops.ones_like(output)]
        rest, own, unit = (self._run(values, *pair) for pair in ((None, 1), (1, None), (1, 1)))
        if not self.shifts:
            return [rest, ops.zeros_like(output), own / unit]
        factor = (self._run(values, 2) - own) / (self._run(values, 2, 1) - unit)
        return [rest, own - factor * unit, factor]

    def _made_up(self, size: float, signs: list[int]) -> list[Native]:
        """Values for the graph's sources: `size` times eighths, which every float type holds."""
        rng, values = np.random.default_rng(0), []
        for source in self.graph.sources:
            shape = _ROWS, *_one_position(source, self.tail.output)
            value = size * rng.choice(signs, shape) * rng.integers(4, 20, shape) / 8
            value = rng.integers(2, size=shape) if source.dtype == "bool" else value
            values.append(ops.convert_to_tensor(value, source.dtype))
        return values

    def _holds(self) -> bool:
        """Whether this form fits: a rest found under other offsets must give the same output."""
        coarse = any("16" in node.outputs[0].dtype for node in self.graph.nodes)
        tolerance, far = (3e-2, 2.0**5) if coarse else (1e-4, 2.0**20)
        if self.rectified and ops.any(self._run(self._made_up(1, [-1])) != 0):
            return False
        for size in (1, far):  # A cap shows only far out, where an exponential overflows.
            given = self._made_up(size, [1] if self.rectified else [-1, 1])
            pairs = zip(given, self.is_offset, strict=True)
            other = [ops.flip(value, 0) if offset else value for value, offset in pairs]
            output = self._run(given)
            _, shift, factor = self.parts(given, output)
            found = shift + factor * self.parts(other, self._run(other))[0]
            found, output = map(ops.convert_to_numpy, (found, output))
            close = np.isclose(found, output, tolerance, tolerance * size)
            if not np.all(close | (size > 1) & ~np.isfinite(found + output)):
                return False
        return True

    def neutral(self, trained: Sequence[Native]) -> list[Native]:
        """Values for the graph's sources, with offsets that leave the `trained` ones alone."""
        rows, given = ops.shape(trained[0])[0], iter(trained)
        fill = ops.ones if self.scales else ops.zeros
        return [
            fill((rows, *_one_position(source, self.tail.output)), source.dtype)
            if offset
            else next(given)
            for source, offset in zip(self.graph.sources, self.is_offset, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class LogitShift:
    """An offset that is added before a closing softmax or sigmoid. The kernel also reads it."""

    offsets: Offsets
    graph: Subgraph  # from some of the kernel's inputs to the offsets
    places: list[int]  # where that graph's sources are among the kernel's inputs
    only: list[bool]  # for each of the kernel's inputs, whether nothing trained reads it

    @classmethod
    def of(cls, logits: keras.KerasTensor, kernel: Subgraph) -> "LogitShift | None":
        """`kernel` leads from the kernel's inputs to the output."""
        offsets = Offsets.of(Tail.ending_at(logits))
        if not offsets or offsets.scales or any(t.shape != logits.shape for t in offsets.trained):
            return None
        place = {id(source): i for i, source in enumerate(kernel.sources)}
        graph = Subgraph.through(kernel.nodes, offsets.untrained)
        trained = Subgraph.through(kernel.nodes, offsets.trained)
        if not all(id(source) in place for source in graph.sources):
            return None
        only = set(map(id, graph.sources)) - set(map(id, trained.sources))
        places = [place[id(source)] for source in graph.sources]
        return cls(offsets, graph, places, [id(source) in only for source in kernel.sources])

    def __call__(self, sources: Sequence[Native], logits: Native) -> Native:
        given = [sources[place] for place in self.places]
        found = iter(self.graph.run(given, self.offsets.untrained, training=False))
        values = [next(found) if offset else logits for offset in self.offsets.is_offset]
        return self.offsets.parts(values, logits)[1]


def _widened(tensor: Native) -> Native:
    return tensor if ops.dtype(tensor) == "float64" else ops.cast(tensor, "float32")


def _one_position(tensor: keras.KerasTensor, output: keras.KerasTensor) -> list[int]:
    """The shape of one of the tensor's rows, cut to one of the output's steps or pixels."""
    middle = len(output.shape) - 2 if len(tensor.shape) == len(output.shape) else 0
    return middle * [1] + [size or 1 for size in tensor.shape[1 + middle :]]
