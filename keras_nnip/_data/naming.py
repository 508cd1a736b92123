"""Reads each batch by the names that the training rows had: of columns, targets and classes."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import narwhals.stable.v2 as nw
import numpy as np
import tensorflow as tf

from keras_nnip._core import names
from keras_nnip._data import frames
from keras_nnip._data.models import heads_of
from keras_nnip._graph.origins import input_places

Batch = tuple[Any, Any, Any]


def _leaves(value: Any) -> list[Any]:
    """A list of numbers or strings, which may be long, has no frame or array to look for."""
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    return [] if np.isscalar(first) else keras.tree.flatten(value)


def _packed(structure: Any, leaves: list[Any]) -> Any:
    nested = keras.tree.is_nested(structure)
    return keras.tree.pack_sequence_as(structure, leaves) if nested else leaves[0]


def require_plain_rows(*parts: Any) -> None:
    """Refuses what Keras would read otherwise than its owner means it."""
    leaves = [leaf for part in parts for leaf in _leaves(part)]
    if any(np.ma.isMaskedArray(leaf) and np.ma.is_masked(leaf) for leaf in leaves):
        raise ValueError(
            "This is a masked array, and Keras would read the values under its mask. Drop those "
            "rows, or fill them in with its `filled`."
        )
    names.require_one_order(names.indexes_of(leaves))


def _input_dtypes(model: keras.Model, x: Any) -> dict[int, str]:
    """By the places of x's leaves."""
    known = len(keras.tree.flatten(x)) == len(getattr(model, "inputs", None) or [])
    return {place: tensor.dtype for tensor, place in (input_places(model, x) if known else ())}


def _as_input(leaf: Any, places: list[int] | None, dtype: str | None) -> Any:
    if places is not None:
        return frames.matrix(leaf, places, dtype)
    if (column := frames.as_series(leaf)) is not None:
        found = frames.joined([column], dtype)
        return found[:, 0] if tf.is_tensor(found) else found
    # Keras would round these ids to float32 on the way.
    ids = "int" in (dtype or "") and isinstance(leaf, np.ndarray) and leaf.dtype == np.float64
    return leaf.astype(dtype) if ids and np.isfinite(leaf).all() else leaf


def as_inputs(model: keras.Model, x: Any, orders: Mapping[int, list[int]] | None = None) -> Any:
    """With arrays of the inputs' dtypes. `orders` has each frame's, by its place in x."""
    leaves = _leaves(x)
    if all(tf.is_tensor(leaf) for leaf in leaves):
        return x
    dtypes, orders = _input_dtypes(model, x), orders or {}
    return _packed(x, [_as_input(v, orders.get(i), dtypes.get(i)) for i, v in enumerate(leaves)])


def class_numbers(labels: np.ndarray, classes: list[Any], missing: Any = None) -> np.ndarray:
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


def _categories(model: keras.Model, column: nw.Series[Any]) -> list[str] | None:
    """Those of a column of text that has one for each class, which then stand for their codes."""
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


def _target(model: keras.Model, value: Any, known: list[Any] | None) -> tuple[Any, Any]:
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


@dataclass
class Names:
    """What is None is learnt from the first batch that has names for it."""

    columns: list[str] | None = None  # of all of x's frames, in Keras' order
    targets: list[Any] | None = None  # for each array of y: its columns or its classes, or None
    categories: int | None = None  # a hash of the classes, which is all that format 3 kept
    guessed: bool = False  # whether the targets' names were learnt here, so their order is a guess

    @classmethod
    def of(cls, model: keras.Model) -> "Names":
        """Those of its calibration."""
        notes = heads_of(model)[0]._state.notes()
        return cls(notes.get("columns"), notes.get("targets"), notes.get("categories"))

    def notes(self) -> dict[str, Any]:
        return {"columns": self.columns, "targets": self.targets}

    def copy(self) -> "Names":
        return Names(self.columns, self.targets, self.categories)

    def require_same(self, other: "Names") -> None:
        """For rows that were opened before a stream had shown its names, and learnt their own."""
        pairs = zip(self.notes().values(), other.notes().values(), strict=True)
        if any(ours and theirs and ours != theirs for ours, theirs in pairs):
            raise ValueError(
                "The validation rows' columns or classes are not the training stream's, in its "
                "order. Give both the same."
            )

    def arranged(self, model: keras.Model, batch: Batch) -> Batch:
        """With arrays in place of frames and series, and with class numbers in place of names."""
        require_plain_rows(*batch)
        x, y, weight = batch
        if weights := _leaves(weight):
            weight = _packed(weight, [_target(model, each, None)[0] for each in weights])
        x = frames.by_name(model, x)
        return as_inputs(model, x, self.orders(model, x)), self.as_targets(model, y), weight

    def orders(self, model: keras.Model, x: Any) -> dict[int, list[int]]:
        """For each of x's frames, by its place: the places of its columns, in the model's order."""
        tables = {i: leaf for i, leaf in enumerate(_leaves(x)) if names.is_frame(leaf)}
        # The columns of sequences of any length are only their positions.
        if not tables or any(None in t.shape[1:] for t in getattr(model, "inputs", None) or []):
            return {i: list(range(table.shape[1])) for i, table in tables.items()}
        self.columns = self.columns or [
            str(name) for table in tables.values() for name in names.columns_of(table)
        ]
        return dict(zip(tables, names.orders(list(tables.values()), self.columns), strict=True))

    def as_targets(self, model: keras.Model, y: Any) -> Any:
        if y is None:
            return y
        if not (leaves := _leaves(y)):
            # A list is converted later, unless it may hold the names of classes.
            return self.as_targets(model, np.asarray(y)) if self.targets and len(y) else y
        known = self.targets or []
        known = known if len(known) == len(leaves) else len(leaves) * [None]
        values, found = zip(*map(partial(_target, model), leaves, known), strict=True)
        if list(found) != known:
            self.targets, self.guessed = list(found), True
            pairs = zip(found, values, strict=True)
            self._check_hash([classes for classes, leaf in pairs if classes and leaf.ndim == 1])
        return _packed(y, list(values))

    def _check_hash(self, classes: list[list[str]]) -> None:
        if classes and self.categories not in (None, zlib.crc32(ascii(classes).encode())):
            raise ValueError(
                "These labels list their categories in another order than the training rows' did, "
                "so their codes mean other classes. Convert them with astype(y_train.dtype)."
            )
