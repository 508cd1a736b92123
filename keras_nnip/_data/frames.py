"""Turns pandas' frames and series into what a model takes. Its errors name the column."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._data.models import paths_of
from keras_nnip._graph.origins import input_places
from keras_nnip._graph.preprocessing import preprocessor_of


def is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _is_plain(dtype: Any, kinds: str = "iuf") -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in kinds


def _holds_text(column: Any) -> bool:
    first = column.dropna().iloc[:1] if column.dtype.kind in "OSU" else ()
    return any(isinstance(value, str | bytes) for value in first)


def _named(column: Any, whole: str = "x") -> str:
    return whole if column.name is None else f"the column {column.name!r}"


def _texts(column: Any) -> np.ndarray:
    if column.isna().any():
        raise TypeError(
            f'Some of the texts in {_named(column)} are missing. Fill them in, as by fillna("").'
        )
    if not all(isinstance(value, str | bytes) for value in column):
        raise TypeError(f"The model takes text for {_named(column)}. Convert it by astype(str).")
    return np.asarray(column, object)


def _numbers(column: Any, dtype: str | None, whole: str = "x") -> Any:
    """In one of NumPy's own dtypes, with NaN for what is missing."""
    floats = dtype is None or "float" in dtype
    if not floats and column.isna().any():
        raise ValueError(
            f"Some values in {_named(column)} are missing, which an input of {dtype} cannot take. "
            "Fill them in."
        )
    if _is_plain(column.dtype, "iufb"):
        return column
    try:
        return column.astype(object).where(column.notna(), np.nan).astype(float if floats else int)
    except (TypeError, ValueError):
        raise TypeError(
            f"The values in {_named(column, whole)} are {column.dtype}, and not all numbers. "
            "Convert them as you did for training, or drop them."
        ) from None


def _converted(value: Any, dtype: str | None) -> Any:
    """For an input of that dtype. With None, it is text if all its columns are."""
    if value.ndim > 1 and dtype != "string" and all(map(_is_plain, value.dtypes)):
        return value
    columns = [value] if value.ndim == 1 else [column for _, column in value.items()]
    texts = [column.name for column in columns if _holds_text(column)]
    if dtype == "string" or (dtype is None and len(texts) == len(columns)):
        return tf.constant(np.stack(list(map(_texts, columns)), 1).reshape(value.shape), tf.string)
    if texts:
        which = "The rows of x" if texts == [None] else f"The columns {texts[:5]}"
        raise TypeError(f"{which} hold text. Encode them as numbers, or drop them.")
    found = [_numbers(column, dtype) for column in columns]
    if value.ndim == 1:
        return found[0]
    return type(value)(np.column_stack(found), value.index, value.columns)


def input_names(model: keras.Model, x: Any) -> list[str] | None:
    """A frame's column for each of the model's inputs, if it goes to them by name."""
    graph = _private.functional_of(model)
    if graph is None or not hasattr(x, "columns"):
        return None
    if preprocessor_of(model) is not None or _private.has_own_call(model):
        return None  # Its own code stands between x and the inputs.
    inputs = _private.input_structure(graph)
    keyed = isinstance(inputs, Mapping) and len(inputs) == len(graph.inputs)
    names = (
        [path[0] for path in paths_of(inputs)]
        if keyed
        else [tensor.name for tensor in graph.inputs]
    )
    pairs = zip(names, graph.inputs, strict=True)
    unfilled = [
        n
        for n, tensor in pairs
        if list(x.columns).count(n) != 1 or tensor.shape[1:] not in ((), (1,))
    ]
    if unfilled and len(names) > 1:
        raise ValueError(
            "A frame goes to a model's inputs by name, one column to each, and it cannot fill "
            f"{unfilled[:5]}. Give each one column, or pass an array for each input."
        )
    return None if unfilled else names


def by_name(model: keras.Model, x: Any) -> Any:
    """A frame that goes to the inputs by name, as its columns. Anything else stays as it is."""
    if (names := input_names(model, x)) is None:
        return x
    inputs, columns = _private.input_structure(_private.functional_of(model)), [x[n] for n in names]
    return (
        keras.tree.pack_sequence_as(inputs, columns) if keras.tree.is_nested(inputs) else x[names]
    )


def as_inputs(model: keras.Model, x: Any) -> Any:
    """With each frame or series as numbers or as a tensor of text."""
    leaves = keras.tree.flatten(x)
    if not any(map(is_pandas, leaves)):
        return x
    known = len(leaves) == len(getattr(model, "inputs", None) or [])
    dtypes = {place: tensor.dtype for tensor, place in (input_places(model, x) if known else ())}
    found = [_converted(v, dtypes.get(i)) if is_pandas(v) else v for i, v in enumerate(leaves)]
    return keras.tree.pack_sequence_as(x, found) if keras.tree.is_nested(x) else found[0]


def order_of_categories(y: Any) -> int | None:
    """A hash of the names that labels' codes stand for, if they have any."""
    series = (leaf for leaf in keras.tree.flatten(y) if hasattr(leaf, "cat") and _holds_text(leaf))
    names = [list(map(str, each.cat.categories)) for each in series]
    return zlib.crc32(ascii(names).encode()) if names else None


def check_categories(found: int | None, known: int | None) -> None:
    if None not in (found, known) and found != known:
        raise ValueError(
            "These labels list their categories in another order than the training rows' did, so "
            "their codes mean other classes. Convert them with astype(y_train.dtype)."
        )


def as_targets(value: Any, name: str, class_counts: Collection[int]) -> Any:
    """Categories that are named stand for their codes, if there is one for each class."""
    if value.ndim > 1:
        return value if _holds_text(value.iloc[:, 0]) else _converted(value, None)
    if not _holds_text(value):
        return _numbers(value, None, name)
    if not hasattr(value, "cat") or not class_counts:
        return value
    if len(value.cat.categories) not in class_counts:
        raise ValueError(
            f"`{name}` has {len(value.cat.categories)} categories, and the model has "
            f"{min(class_counts)} classes. List them all, in the order of the network's outputs, "
            "as in cat.set_categories(classes)."
        )
    return value.cat.codes.where(value.notna())
