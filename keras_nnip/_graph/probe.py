"""Runs a user's layers on made-up rows, to learn what they compute, and leaves no trace."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend

_ROWS = 4
# For sizes that the graph leaves open: enough for a sequence, and for shallow and deep CNNs.
_SIZES = (6, 32, 96)
_IDS = 8
# How often a model that is random is compared with itself, and how much further we may be from it.
_REPEATS, _MARGIN = 6, 3


def quietly(function: Callable[..., Any], *args: Any) -> Any:
    """What `function(*args)` returns, as arrays; None if it fails. No variable or seed moves."""

    def run() -> Any:
        with keras.StatelessScope(initialize_variables=False):
            return keras.tree.map_structure(
                lambda leaf: np.asarray(keras.ops.convert_to_numpy(leaf)), function(*args)
            )

    # Keras and TensorFlow keep `training`, the graph being traced and the tapes for each thread.
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        result = thread.submit(run)
        return None if result.exception() else result.result()


def _words(model: Any) -> list[str]:
    inside = _private.all_layers(model)
    kinds = (keras.layers.StringLookup, keras.layers.TextVectorization)
    lookups = [layer for layer in inside if isinstance(layer, kinds)]
    return [str(word) for lookup in lookups for word in lookup.get_vocabulary()[:_IDS]]


def _values(
    shape: list[int], dtype: str, bold: bool, words: list[str], rng: np.random.Generator
) -> np.ndarray:
    """`bold` rows vary widely. Others hold only 0 and 1, which any layer can take as ids."""
    if dtype == "string":
        return rng.choice([*words, "probe"] if bold else ["0", "1"], shape)
    values = rng.integers(_IDS if bold and dtype != "bool" else 2, size=shape).astype(float)
    if bold and "float" in dtype:
        values[0] = rng.uniform(size=shape[1:])
        values[1:2] = rng.normal(size=shape[1:])
        values[2:3] = 100 * rng.normal(size=shape[1:])
    if len(shape) > 1:
        # Every mask keeps a step, and the last row ends in padding.
        values[:, 0] = values[:, 0] if bold and dtype != "bool" else 1
        values[-1, (shape[1] + 1) // 2 :] = 0
    return values


def _tensor(values: np.ndarray, like: keras.KerasTensor) -> Any:
    tensor = tf.constant(values) if like.dtype == "string" else tf.cast(values, like.dtype)
    if getattr(like, "ragged", False):
        return backend.from_tf(tf.RaggedTensor.from_tensor(tensor))
    return backend.from_tf(tf.sparse.from_dense(tensor) if like.sparse else tensor)


def batches(inputs: Any, model: Any = None) -> Iterator[Callable[[], Any]]:
    """Makers of rows for the symbolic `inputs`, in the order in which to try them."""
    varies = any(None in tensor.shape[1:] for tensor in keras.tree.flatten(inputs))
    for size in _SIZES if varies else _SIZES[:1]:
        for bold in (True, False):

            def make(size: int = size, bold: bool = bold) -> Any:
                rng, words = np.random.default_rng(0), _words(model)

                def rows(like: keras.KerasTensor) -> Any:
                    shape = [like.shape[0] or _ROWS, *(n or size for n in like.shape[1:])]
                    return _tensor(_values(shape, like.dtype, bold, words, rng), like)

                return keras.tree.map_structure(rows, inputs)

            yield make


def on(function: Callable[[Any], Any], make: Callable[[], Any]) -> list[np.ndarray] | None:
    return quietly(lambda: keras.tree.flatten(function(make())))


def runs(function: Callable[[Any], Any], inputs: Any) -> bool:
    return any(on(function, make) is not None for make in batches(inputs))


def gap_between(ours: Sequence[np.ndarray] | None, theirs: Sequence[np.ndarray] | None) -> float:
    """The largest difference that rounding does not explain."""
    if ours is None or theirs is None or [a.shape for a in ours] != [b.shape for b in theirs]:
        return np.inf
    gap = 0.0
    for a, b in zip(ours, theirs, strict=True):
        if a.dtype.kind in "OSU" or b.dtype.kind in "OSU":
            gap = gap if np.array_equal(a, b) else np.inf
            continue
        rounding = 1e-2 if b.dtype.itemsize == 2 else 1e-5
        a, b = a.astype(float), b.astype(float)
        usual = np.median(np.abs(b[np.isfinite(b)])) if np.isfinite(b).any() else 0
        apart = ~np.isclose(a, b, rtol=rounding, atol=rounding * usual, equal_nan=True)
        gap = max(gap, np.nan_to_num(np.abs(a[apart] - b[apart]), nan=np.inf).max(initial=0))
    return gap


def difference(original: keras.Model, rebuilt: keras.Model, inputs: Any) -> float:
    """How far apart two models' predictions are, if further than `original`'s are from each other.

    Otherwise 0, and also if `original` runs on none of the rows that we can make up.
    """

    def predict(model: keras.Model, make: Callable[[], Any]) -> list[np.ndarray] | None:
        return on(lambda rows: model(rows, training=False), make)

    for make in batches(inputs, original):
        expected = predict(original, make)
        if expected is None or not any(_informative(part) for part in expected):
            continue
        gap, own = gap_between(predict(rebuilt, make), expected), 0.0
        for _ in range(_REPEATS):
            if gap <= _MARGIN * own:
                return 0.0
            again = predict(original, make)
            own = max(own, gap_between(again, expected))
            gap = min(gap, gap_between(predict(rebuilt, make), again))
        return gap if gap > _MARGIN * own else 0.0
    return 0.0


def _informative(output: np.ndarray) -> bool:
    return output.dtype.kind not in "OSU" and bool(np.isfinite(output.astype(float)).any())
