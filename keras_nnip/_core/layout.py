"""The sizes of a head's state, which are known before there is any data."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

# A calibration: named tuples of tensors, by the names in `_format/blocks.py`.
Blocks = Mapping[str, Any]
Block = TypeVar("Block")

DEGREES = 11  # the terms of a unit's series, on the spectral route
MAX_AXES = 128  # the most directions that the metric keeps of wide inputs


class Layout(NamedTuple):
    route: str  # "points" under "full", else "spectral" or "nodes"
    inputs: int  # d, how many numbers the kernel reads
    units: int  # H, the width of the last hidden layer
    points: int
    outputs: int  # K, the network's
    variances: int  # the GP's outputs: K, or 1 for classes, which share a variance
    ids: int = 0  # how many of the inputs are category ids; they come first
    vocabulary: int = 0
    smoother_points: int = 0
    others: int = 0  # how many columns the network's output has beside its predictions
    offsets: bool = False

    @property
    def full(self) -> bool:
        return self.route == "points"

    @property
    def coordinates(self) -> int:
        """E, the width of `Features.embed`."""
        return min(self.inputs - self.ids, MAX_AXES + 1) if self.full else self.inputs

    @property
    def basis(self) -> int:
        """B, the width of `Inducing.basis`."""
        return self.units if self.route == "spectral" else self.points

    @property
    def degrees(self) -> int:
        return DEGREES if self.route == "spectral" else 0

    @property
    def features(self) -> tuple[int, int]:
        """The widths of `φ` and of `u`."""
        return (self.points, self.units + 1) if self.full else (self.units, 1)


class Entry:
    """One float64 array of a block: its name in saved files, and its shape."""

    def __init__(self, name: str, *shape: int) -> None:
        self.name, self.shape, self.size = name, shape, math.prod(shape)


def zeros_for(entries: Block) -> Block:
    """The same structure, with zeros in place of each `Entry`."""
    return tf.nest.map_structure(lambda e: e and tf.zeros(e.shape, tf.float64), entries)
