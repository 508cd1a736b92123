"""Reads each batch by the names that the training rows had: of columns, targets and classes."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import narwhals.stable.v2 as nw
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._core import names
from keras_nnip._data import frames
from keras_nnip._data.models import for_output, heads_of, paths_of
from keras_nnip._graph.origins import frame_columns, input_numbers, input_places
from keras_nnip._graph.subgraph import model_inputs
from keras_nnip._private import Batch

# The names of an output's columns or classes.
Labels = list[Any]


def is_plain_list(value: object) -> bool:
    """Whether it holds numbers or strings, rather than an array for each input or output."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if np.isscalar(value):
            return True
    return False


def _leaves(value: object) -> list[Any]:
    """Its arrays and frames. A list of numbers or strings has none, and would be slow to walk."""
    return [] if np.isscalar(value) or is_plain_list(value) else keras.tree.flatten(value)


def require_plain_rows(*parts: object) -> None:
    """Refuses masked arrays and misaligned pandas indexes, which Keras would silently misread."""
    leaves = [leaf for part in parts for leaf in _leaves(part)]
    if any(np.ma.isMaskedArray(leaf) and np.ma.is_masked(leaf) for leaf in leaves):
        raise ValueError(
            "This is a masked array, and Keras would read the values under its mask. Drop those "
            "rows, or fill them in with its `filled`: for targets, with NaN."
        )
    names.require_one_order(names.indexes_of(leaves))


def _input_dtypes(model: keras.Model, x: object) -> dict[int, str]:
    """The dtype of the input that takes each leaf of x, by the leaf's place."""
    known = len(keras.tree.flatten(x)) == len(model_inputs(model))
    return {place: tensor.dtype for tensor, place in (input_places(model, x) if known else ())}


def _as_input(leaf: object, places: list[int] | None, dtype: str | None) -> object:
    if places is not None:
        return frames.matrix(leaf, places, dtype)
    if (column := frames.as_series(leaf)) is not None:
        found = frames.joined([column], dtype)
        return found[:, 0] if tf.is_tensor(found) else found
    # Keras would round these ids to float32 on the way.
    if "int" in (dtype or "") and isinstance(leaf, np.ndarray) and leaf.dtype == np.float64:
        return leaf.astype(dtype) if np.isfinite(leaf).all() else leaf
    return leaf


def as_inputs(model: keras.Model, x: object, orders: Mapping[int, list[int]] | None = None) -> Any:
    """x as arrays of the inputs' dtypes. `orders` is as `Names.orders` gives it."""
    leaves = _leaves(x)
    if all(tf.is_tensor(leaf) for leaf in leaves):
        return x
    dtypes, orders = _input_dtypes(model, x), orders or {}
    arrays = [_as_input(v, orders.get(i), dtypes.get(i)) for i, v in enumerate(leaves)]
    return keras.tree.pack_sequence_as(x, arrays)


def class_numbers(
    labels: np.ndarray, classes: Labels, missing: np.ndarray | None = None
) -> np.ndarray:
    """Each label's place among the classes, or NaN where it is missing."""
    missing = labels != labels if missing is None else missing
    kinds, place = np.unique(labels[~missing], return_inverse=True)
    found = [label.decode() if isinstance(label, bytes) else label for label in kinds.tolist()]
    if isinstance(classes[0], str):
        places = names.matches(found, classes)
    else:
        places = [[classes.index(label)] if label in classes else [] for label in found]
    if strange := [label for label, own in zip(found, places, strict=True) if len(own) != 1]:
        raise ValueError(
            f"The labels {strange[:5]} do not each name one of the model's classes, "
            f"{classes[:10]}. Correct them, or drop their rows."
        )
    codes = np.full(labels.shape, np.nan)
    codes[~missing] = np.ravel(places)[place]
    return codes


def _categories(model: keras.Model, column: nw.Series) -> list[str] | None:
    """The classes that a categorical column lists. There must be one for each of the model's."""
    counts = {max(head._view.outputs, 2) for head in heads_of(model) if head._view}
    if not counts or not isinstance(column.dtype, nw.Categorical | nw.Enum):
        return None
    found = list(map(str, column.cat.get_categories().to_list()))
    if len(found) not in counts:
        raise ValueError(
            f"`y` has {len(found)} categories, and the model has {min(counts)} classes. List them "
            "all, in the order of the network's outputs, as in cat.set_categories(classes)."
        )
    return found


def _target(model: keras.Model, value: object, known: Labels | None) -> tuple[Any, Labels | None]:
    """One array of y as numbers, and the names that go with it: its columns or its classes."""
    column, classes = frames.as_series(value), known if known and len(known) > 1 else None
    if names.is_frame(value):
        found = names.columns_of(value)
        column = frames.series_of(value, [0])[0] if len(found) == 1 else None
        # One column of labels is read as a series is.
        if column is None or not (classes or frames.holds_text(column)):
            known = known or list(map(str, found))
            places = names.order(found, list(map(str, known)), "targets' frame")
            return np.asarray(frames.matrix(value, places)), known
    if column is not None and frames.holds_text(column):
        value, classes = column.to_numpy(), classes or _categories(model, column)
    elif column is not None:
        value = frames.numbers(column, whole="y")
    if not classes or not hasattr(value, "__array__"):
        return value, known
    labels = np.asarray(value)
    one_hot = labels.ndim > 1 and labels.shape[-1] == len(classes)
    # Numbers are codes already, unless the classes are known to be other numbers.
    if one_hot or (isinstance(classes[0], str) and labels.dtype.kind in "iufb"):
        return value, known
    missing = None if column is None else column.is_null().to_numpy()
    return class_numbers(labels, classes, missing), classes


def _lacks_some(value: object, known: Labels) -> bool:
    """Whether a frame's columns, or a series' categories, lack some of the known names."""
    column = frames.as_series(value)
    if column is not None and isinstance(column.dtype, nw.Categorical | nw.Enum):
        return not all(names.matches(known, column.cat.get_categories().to_list()))
    return names.is_frame(value) and not all(names.matches(known, names.columns_of(value)))


def _output_keys(model: keras.Model, y: object) -> list[str]:
    """For each leaf of y, the number of the output that takes it; or else its own path."""
    graph, count = _private.functional_of(model), len(keras.tree.flatten(y))
    if count == 1 and len(heads_of(model)) == 1:
        return ["0"]
    keys = ["/".join(map(str, path)) for path in paths_of(y)]
    outputs = graph and _private.output_structure(graph)
    places = keras.tree.pack_sequence_as(y, list(range(count)))
    for number in range(len(graph.outputs) if graph else 0):
        if (place := for_output(model, outputs, number, places, shared=False)) is not None:
            keys[place] = str(number)
    return keys


@dataclass
class Names:
    """The names of the columns and classes. Any that it lacks, it learns from the first batch."""

    columns: list[str] | None = None  # of the inputs that were frames, one after another
    widths: list[int] | None = None  # how many of those each input has
    targets: dict[str, Labels] = field(default_factory=dict)  # outputs' columns or classes
    categories: int | None = None  # a hash of the classes, which is all that format 3 kept
    renames: bool = False  # whether other names in the first batch replace these
    guessed: bool = False  # whether targets' names were learnt here, so their order is a guess

    @classmethod
    def of(cls, model: keras.Model) -> "Names":
        """The names that the model's calibration has stored."""
        notes = heads_of(model)[0]._state.notes()
        columns, widths, categories = map(notes.get, ("columns", "widths", "categories"))
        return cls(columns, widths, notes.get("targets", {}), categories)

    def notes(self) -> dict[str, Any]:
        return {"columns": self.columns, "widths": self.widths, "targets": self.targets}

    def copy(self) -> "Names":
        return replace(self, renames=False, guessed=False)

    def require_same(self, other: "Names") -> None:
        """Raises if validation rows, opened before a stream showed its names, learnt others."""
        pairs = zip(self.notes().values(), other.notes().values(), strict=True)
        if any(ours and theirs and ours != theirs for ours, theirs in pairs):
            raise ValueError(
                "The validation rows' columns or classes are not the training rows', in their "
                "order. Give both the same."
            )

    def arranged(self, model: keras.Model, batch: Batch) -> Batch:
        """The batch with arrays for its frames and series, and numbers for its class names."""
        require_plain_rows(*batch)
        x, y, weight = frames.by_name(model, batch[0]), *batch[1:]
        if weights := _leaves(weight):
            arrays = [_target(model, each, None)[0] for each in weights]
            weight = keras.tree.pack_sequence_as(weight, arrays)
        x, y = as_inputs(model, x, self.orders(model, x)), self.as_targets(model, y)
        self.renames = False
        return x, y, weight

    def are_renamed(self, found: Mapping[int, Sequence[Hashable]]) -> bool:
        """Whether these frames lack some of the known columns, or none are known."""
        listed = [name for columns in found.values() for name in columns]
        return not self.columns or not all(names.matches(self.columns, listed))

    def orders(self, model: keras.Model, x: object) -> dict[int, list[int]]:
        """Maps the place of each frame in x to its columns' places, in the model's order."""
        tables = {i: leaf for i, leaf in enumerate(_leaves(x)) if names.is_frame(leaf)}
        if not (found := tables and frame_columns(model, x)):
            return {i: list(range(table.shape[1])) for i, table in tables.items()}
        if not self.columns or (self.renames and self.are_renamed(found)):
            self.widths = [len(found.get(number, ())) for number in range(max(found) + 1)]
            self.columns = [str(name) for number in sorted(found) for name in found[number]]
        orders, numbers = names.orders(found, self.columns, self.widths), input_numbers(model, x)
        return {place: orders[numbers[place]] for place in tables}

    def as_targets(self, model: keras.Model, y: Any) -> Any:
        if y is None:
            return y
        if not (leaves := _leaves(y)):
            # A list is converted later, unless it may hold the names of classes.
            return self.as_targets(model, np.asarray(y)) if self.targets and len(y) else y
        if not self.targets and all(isinstance(leaf, np.ndarray | tf.Tensor) for leaf in leaves):
            return y
        values, learnt = [], {}
        for key, leaf in zip(_output_keys(model, y), leaves, strict=True):
            known = self.targets.get(key)
            if known and self.renames and _lacks_some(leaf, known):
                known = None
            value, found = _target(model, leaf, known)
            values.append(value)
            if found and not known:
                learnt[key] = found
                if value.ndim == 1 and len(leaves) == 1:
                    self._check_hash(found)
        self.targets, self.guessed = self.targets | learnt, self.guessed or bool(learnt)
        return keras.tree.pack_sequence_as(y, values)

    def _check_hash(self, classes: list[str]) -> None:
        if self.categories not in (None, zlib.crc32(ascii([classes]).encode())):
            raise ValueError(
                "These labels list their categories in another order than the training rows' did, "
                "so their codes mean other classes. Convert them with astype(y_train.dtype)."
            )
