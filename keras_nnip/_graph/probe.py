"""Runs a user's layers on made-up rows, to learn what they compute, and leaves no trace."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import Native, Nested, backend

# Makes a batch on demand, since even that may fail, and so must happen inside `quietly`.
RowMaker = Callable[[], Any]

_ROWS = 4
# For sizes that the graph leaves open: enough for a sequence, and for shallow and deep CNNs.
_SIZES = (6, 32, 96)
_IDS = 8
# A random model is compared with itself so many times, and a copy may be so many times further off.
_REPEATS, _MARGIN = 6, 3


def quietly(function: Callable[..., object], *args: object) -> Any:
    """What `function(*args)` returns, as arrays; None if it fails. No variable or seed moves."""

    def run() -> Nested[np.ndarray]:
        with keras.StatelessScope(initialize_variables=False):
            return keras.tree.map_structure(
                lambda leaf: np.asarray(keras.ops.convert_to_numpy(leaf)), function(*args)
            )

    # Keras and TensorFlow keep `training`, the graph being traced and the tapes for each thread.
    with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
        warnings.simplefilter("ignore")
        result = thread.submit(run)
        return None if result.exception() else result.result()


def _words(model: keras.Model | None) -> list[str]:
    """Some words from each of the model's vocabularies."""
    inside = _private.all_layers(model)
    kinds = (keras.layers.StringLookup, keras.layers.TextVectorization)
    lookups = [layer for layer in inside if isinstance(layer, kinds)]
    return [str(word) for lookup in lookups for word in lookup.get_vocabulary()[:_IDS]]


def _values(
    shape: list[int], dtype: str, varied: bool, words: list[str], rng: np.random.Generator
) -> np.ndarray:
    """Made-up rows. Unless `varied`, they hold only 0 and 1, which any layer can take as ids."""
    if dtype == "string":
        return rng.choice([*words, "probe"] if varied else ["0", "1"], shape)
    values = rng.integers(_IDS if varied and dtype != "bool" else 2, size=shape).astype(float)
    if varied and "float" in dtype:
        values[0] = rng.uniform(size=shape[1:])
        values[1:2] = rng.normal(size=shape[1:])
        values[2:3] = 100 * rng.normal(size=shape[1:])
    if len(shape) > 1:
        # Every mask keeps a step, and the last row ends in padding.
        values[:, 0] = values[:, 0] if varied and dtype != "bool" else 1
        values[-1, (shape[1] + 1) // 2 :] = 0
    return values


def _tensor(values: np.ndarray, like: keras.KerasTensor) -> Native:
    tensor = tf.constant(values) if like.dtype == "string" else tf.cast(values, like.dtype)
    if getattr(like, "ragged", False):
        return backend.from_tf(tf.RaggedTensor.from_tensor(tensor))
    return backend.from_tf(tf.sparse.from_dense(tensor) if like.sparse else tensor)


def batches(
    inputs: Nested[keras.KerasTensor], model: keras.Model | None = None
) -> Iterator[RowMaker]:
    """Makers of rows for the symbolic `inputs`, in the order in which to try them."""

    def make(size: int, varied: bool) -> Nested[Native]:
        rng, words = np.random.default_rng(0), _words(model)

        def rows(like: keras.KerasTensor) -> Native:
            shape = [like.shape[0] or _ROWS, *(n or size for n in like.shape[1:])]
            return _tensor(_values(shape, like.dtype, varied, words, rng), like)

        return keras.tree.map_structure(rows, inputs)

    has_open_size = any(None in tensor.shape[1:] for tensor in keras.tree.flatten(inputs))
    sizes = _SIZES if has_open_size else _SIZES[:1]
    return (partial(make, size, varied) for size in sizes for varied in (True, False))


def on(function: Callable[..., object], make: RowMaker) -> list[np.ndarray] | None:
    """The function's flat outputs on the rows from `make`; None if it fails."""
    return quietly(lambda: keras.tree.flatten(function(make())))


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


def difference(
    original: keras.Model, rebuilt: keras.Model, inputs: Nested[keras.KerasTensor]
) -> float:
    """How far apart two models' predictions are, if further than `original`'s are from each other.

    Otherwise 0, and also if `original` runs on none of the rows that we can make up.
    """
    theirs, ours = (partial(model, training=False) for model in (original, rebuilt))
    for make in batches(inputs, original):
        expected = on(theirs, make)
        numbers = (part.astype(float) for part in expected or () if part.dtype.kind not in "OSU")
        if not any(np.isfinite(part).any() for part in numbers):
            continue
        gap, randomness = gap_between(on(ours, make), expected), 0.0
        for _ in range(_REPEATS):
            if gap <= _MARGIN * randomness:
                return 0.0
            again = on(theirs, make)
            randomness = max(randomness, gap_between(again, expected))
            gap = min(gap, gap_between(on(ours, make), again))
        return gap if gap > _MARGIN * randomness else 0.0
    return 0.0
