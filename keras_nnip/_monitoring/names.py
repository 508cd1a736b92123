"""The user's names for the kernel's columns."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from keras_nnip._core import names
from keras_nnip._data.frames import by_name
from keras_nnip._data.models import paths_of
from keras_nnip._data.naming import Names
from keras_nnip._data.streams import is_stream
from keras_nnip._graph.origins import Origin, spans
from keras_nnip._graph.wiring import Wiring


class Column(NamedTuple):
    """One of the user's columns, with the `places` of the kernel's columns that stand for it."""

    name: Hashable  # None for the only input of a model, where that is an image or a text
    places: list[int]
    origin: Origin

    @property
    def as_given(self) -> bool:
        """Whether the kernel reads the user's own values."""
        return not self.origin.steps

    @property
    def lookup(self) -> keras.Layer | None:
        """The layer that made these ids or indicators from the user's categories, if one did."""
        steps = [s for s in self.origin.steps if not isinstance(s, keras.layers.CategoryEncoding)]
        found = self.origin.aligned and steps and hasattr(steps[-1], "get_vocabulary")
        return steps[-1] if found else None

    @property
    def strays(self) -> int:
        """How many of the first ids or indicators stand for categories outside the vocabulary."""
        return self.lookup.num_oov_indices if self.lookup else 0


class Leaf(NamedTuple):
    """One array of the user's `x`."""

    name: str | None
    shape: tuple[int, ...]  # of a row
    labels: Sequence[Hashable] | None  # of the last axis

    def name_of(self, number: int) -> Hashable:
        """The name of a row's value at this flat index: its column or channel, or the image's."""
        if len(self.shape) > 2:
            return self.name
        width = self.shape[-1] if self.shape else 1
        if self.labels is not None:
            return self.labels[number % width]
        if self.name is None:
            return number % width
        return self.name if width == 1 else f"{self.name}[{number % width}]"


def leaves_of(model: keras.Model, given: object, batch: object) -> list[Leaf]:
    """`given` is the user's `x`, and `batch` its first batch of tensors, in the model's order."""
    given, known = by_name(model, None if is_stream(given) else given), Names.of(model)
    orders = known.orders(model, given)
    tensors, own = keras.tree.flatten(batch), keras.tree.flatten(given)
    own = own if len(own) == len(tensors) else len(tensors) * [None]
    inputs = getattr(model, "inputs", None) or []
    leaves = []
    for i, (path, tensor, value) in enumerate(zip(paths_of(batch), tensors, own, strict=True)):
        name: str | None = "/".join(map(str, path))
        if not any(isinstance(key, str) for key in path):
            name = inputs[i].name if len(inputs) == len(tensors) else f"x[{name}]"
            name = name if len(tensors) > 1 else None
        shape = tuple(size or 1 for size in getattr(tensor, "shape", ())[1:])
        labels = names.columns_of(value) if names.is_frame(value) else []
        if i in orders:
            labels = [labels[place] for place in orders[i]]
        elif len(tensors) == 1 and shape == (len(known.columns or ()),):
            labels = list(names.readable(known.columns) or ())
        leaves.append(Leaf(name, shape, labels if labels and shape == (len(labels),) else None))
    return leaves


def columns_of(wiring: Wiring, origins: list[Origin], leaves: list[Leaf]) -> list[Column]:
    """The columns to test one by one. For an Embedding, those are its ids and not its vectors."""
    skipped = np.zeros(wiring.input_width, bool)
    for slot in wiring.slots:
        skipped[slot.columns] = True
    read_as_given = {o.leaves for o in origins if o.aligned and not o.steps}
    per_position = len(wiring.output.shape) - 2
    found: dict[tuple[Hashable, int], Column] = {}
    for origin, span in spans(origins):
        if origin.learnt or (not origin.aligned and origin.leaves in read_as_given):
            continue
        leaf = leaves[origin.leaves[0]]
        for place in np.flatnonzero(~skipped[span]).tolist():
            if origin.aligned and len(leaf.shape) > per_position:
                name = leaf.name_of(place * math.prod(leaf.shape[per_position:]) // origin.width)
            elif origin.aligned:
                name = leaf.name if per_position else leaf.name_of(0)
            else:
                name = " × ".join(leaves[i].name or "" for i in origin.leaves) or None
            column = found.setdefault((name, span.start), Column(name, [], origin))
            column.places.append(span.start + place)
    return list(found.values())
