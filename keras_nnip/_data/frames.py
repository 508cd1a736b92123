"""Turns frames and series, of pandas, polars or Arrow, into arrays. Its errors name the column."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import narwhals.stable.v2 as nw
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._core import names
from keras_nnip._core.types import Array
from keras_nnip._data.models import paths_of
from keras_nnip._graph.preprocessing import preprocessor_of


def _named(column: nw.Series, whole: str = "x") -> str:
    return whole if column.name in (None, "") else f"the column {column.name!r}"


def as_frame(native: Any) -> nw.DataFrame:
    if nw.dependencies.is_pandas_dataframe(native):
        # Narwhals takes no repeated names, and would read a number as a place.
        native = native.set_axis([str(place) for place in range(native.shape[1])], axis=1)
    elif hasattr(type(native), "column_names"):
        native = nw.dependencies.get_pyarrow().table(native)  # It may be a RecordBatch.
    return nw.from_native(native, eager_only=True)


def as_series(value: Any) -> nw.Series | None:
    # Narwhals takes neither an Arrow array nor a pandas Categorical for a series.
    if (pa := nw.dependencies.get_pyarrow()) and isinstance(value, pa.Array):
        value = pa.chunked_array([value])
    elif (pd := nw.dependencies.get_pandas()) and isinstance(value, pd.Categorical):
        value = pd.Series(value)
    is_series = isinstance(value, nw.Series) or nw.dependencies.is_into_series(value)
    return nw.from_native(value, series_only=True) if is_series else None


def series_of(native: object, places: Sequence[int]) -> list[nw.Series]:
    """Some of a frame's columns, under their own names."""
    frame, labels = as_frame(native), names.columns_of(native)
    return [frame[:, place].alias(labels[place]) for place in places]


def reordered(native: Any, places: Sequence[int]) -> Any:
    if nw.dependencies.is_pandas_dataframe(native):
        return native.iloc[:, places]
    return as_frame(native)[:, places].to_native()


def like(given: Any, columns: np.ndarray, labels: Sequence[Any]) -> Any:
    """A frame of the same library as `given`, and with its index."""
    if nw.dependencies.is_pandas_dataframe(given):
        index = given.index if len(given) == len(columns) else None
        return type(given)(columns, index, labels)
    backend = as_frame(given).implementation
    return nw.from_numpy(columns, list(labels), backend=backend).to_native()


def is_text(values: np.ndarray) -> bool:
    return values.dtype.kind in "OSUT" and any(isinstance(v, str | bytes) for v in values.flat[:1])


def holds_text(column: nw.Series) -> bool:
    return not column.dtype.is_numeric() and is_text(column.drop_nulls().head(1).to_numpy())


def _texts(column: nw.Series) -> np.ndarray:
    if column.null_count():
        raise TypeError(
            f'Some of the texts in {_named(column)} are missing. Fill them in, as by fillna("").'
        )
    values = np.asarray(column.to_numpy(), object)
    if not all(isinstance(value, str | bytes) for value in values):
        raise TypeError(f"The model takes text for {_named(column)}. Convert it by astype(str).")
    return values


def numbers(column: nw.Series, dtype: str | None = None, whole: str = "x") -> np.ndarray:
    """The column's numbers, with NaN where one is missing. If none is, integers stay exact."""
    floats, missing = dtype is None or "float" in dtype, column.is_null().to_numpy()
    values = np.asarray((column.drop_nulls() if missing.any() else column).to_numpy())
    try:
        if values.dtype.kind in "mM":
            raise TypeError
        values = values if values.dtype.kind in "iufb" else values.astype(float if floats else int)
    except (TypeError, ValueError):
        raise TypeError(
            f"The values in {_named(column, whole)} are {str(column.dtype).lower()}, and not all "
            "numbers. Convert them as you did for training, or drop them."
        ) from None
    if not floats and (missing.any() or np.isnan(values).any()):
        raise ValueError(
            f"Some values in {_named(column)} are missing, which an input of {dtype} cannot take. "
            "Fill them in."
        )
    if not missing.any():
        return values if floats else values.astype(dtype)
    filled = np.full(len(missing), np.nan)
    filled[~missing] = values
    return filled


def joined(columns: Sequence[nw.Series], dtype: str | None) -> Array:
    """`[N, columns]` for an input of that dtype. With no dtype, it is text if all columns are."""
    texts = [column.name for column in columns if holds_text(column)]
    if dtype == "string" or (dtype is None and len(texts) == len(columns)):
        return tf.constant(np.stack(list(map(_texts, columns)), 1), tf.string)
    if texts:
        which = "The rows of x" if texts in ([None], [""]) else f"The columns {texts[:5]}"
        raise TypeError(f"{which} hold text. Encode them as numbers, or drop them.")
    return np.column_stack([numbers(column, dtype) for column in columns])


def matrix(native: object, places: Sequence[int], dtype: str | None = None) -> Array:
    """These columns of a frame, `joined`."""
    frame = as_frame(native)
    # A wide frame would be slow to read column by column.
    if dtype is None or "float" in dtype:
        plain = all(kind.is_numeric() for kind in frame.schema.values())
        if plain and (values := frame.to_numpy()).dtype.kind in "iuf":
            return values if list(places) == [*range(values.shape[1])] else values[:, places]
    return joined(series_of(native, places), dtype)


def column_named(frame: object, name: str) -> nw.Series | None:
    (places,) = names.matches([name], names.columns_of(frame))
    return series_of(frame, places)[0] if len(places) == 1 else None


def input_columns(model: keras.Model, x: object) -> list[int] | None:
    """The place of a frame's column for each of the model's inputs, if it goes to them by name."""
    graph = _private.functional_of(model) if names.is_frame(x) else None
    if graph is None or preprocessor_of(model) is not None or _private.has_own_call(model):
        return None  # There is no frame, or the model's own code stands between it and the inputs.
    inputs = _private.input_structure(graph)
    keyed = isinstance(inputs, Mapping) and len(inputs) == len(graph.inputs)
    wanted = [path[0] for path in paths_of(inputs)] if keyed else [t.name for t in graph.inputs]
    places = names.matches(wanted, names.columns_of(x))
    unfilled = [
        name
        for name, tensor, own in zip(wanted, graph.inputs, places, strict=True)
        if len(own) != 1 or places.count(own) > 1 or tensor.shape[1:] not in ((), (1,))
    ]
    if unfilled and len(wanted) > 1:
        raise ValueError(
            "A frame goes to a model's inputs by name, one column to each, and it cannot fill "
            f"{unfilled[:5]}. Give each one column, or pass an array for each input."
        )
    return None if unfilled else [place for (place,) in places]


def by_name(model: keras.Model, x: object) -> Any:
    """Splits a frame into a column for each input, if it goes to them by name. Else returns x."""
    if (places := input_columns(model, x)) is None:
        return x
    inputs, columns = _private.input_structure(_private.functional_of(model)), series_of(x, places)
    return keras.tree.pack_sequence_as(inputs, columns)
