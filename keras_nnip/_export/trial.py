"""Runs an artifact against the live model."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import Nested
from keras_nnip._export.caution import kind_of
from keras_nnip._export.formats import Program, Served
from keras_nnip._graph import probe

# Wide enough for half precision and another runtime's rounding. A wrong graph is much further off.
_TOLERANCE = 0.05
# The share of values that may differ. One made-up row in four is far out, and rounding can tip a
# count or a set's member over.
_SHARE_APART = 0.25


def _differs(found: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind in "OSU":
        return False
    found, expected = found.astype(float), expected.astype(float)
    known = np.isfinite(expected)
    if not known.any():
        return False
    if np.isnan(found[known]).mean() > _SHARE_APART:
        raise ValueError("It returns NaN where the model does not.")
    floor = _TOLERANCE * np.median(np.abs(expected[known])) + 1e-6
    apart = ~np.isclose(found[known], expected[known], rtol=_TOLERANCE, atol=floor)
    return bool(apart.mean() > _SHARE_APART)


def _doubt(outputs: dict[str, np.ndarray], name: str) -> np.ndarray:
    """The output as numbers that are greater where it is safer."""
    kind, value = kind_of(name), outputs[name]
    if kind in ("lower", "upper"):
        start, _, level = name.rpartition(kind)
        low, high = (outputs[start + end + level].astype(float) for end in ("lower", "upper"))
        with np.errstate(invalid="ignore"):
            return high - low
    if kind in ("accept", "select"):
        return ~value
    return value.sum(-1) if kind == "set" else value


def _compared(found: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> dict[str, bool]:
    """The outputs that differ, each with whether it is only on the safe side."""
    result = {}
    for name in sorted(expected):
        if kind := kind_of(name):
            served, live = _doubt(found, name), _doubt(expected, name)
            # A width may be only a few steps of float32.
            slack = np.spacing(np.abs(expected[name])) * 2 if kind in ("lower", "upper") else 0
            if _differs(np.minimum(served + slack, live), live):
                result[name] = False
        if _differs(found[name], expected[name]):
            result.setdefault(name, kind is not None)
    return result


def _run(
    served: Served, rows: Sequence[Nested[tf.Tensor]], expected: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    found = {name: np.asarray(value) for name, value in served(*rows).items()}
    ours, theirs = ({name: part[name].shape for name in sorted(part)} for part in (found, expected))
    if ours != theirs:
        raise ValueError(f"It returns the shapes {ours}, and the model {theirs}.")
    return found


def _row_makers(signature: Nested[tf.TensorSpec], model: keras.Model) -> Iterable[probe.RowMaker]:
    """Makers of rows for this signature. There are none unless it is dense and of known rank."""
    if not all(isinstance(s, tf.TensorSpec) and s.shape.rank for s in tf.nest.flatten(signature)):
        return ()
    inputs = tf.nest.map_structure(
        lambda spec: keras.KerasTensor(spec.shape.as_list(), spec.dtype.name), signature
    )
    return probe.batches(inputs, model)


def predictions(model: keras.Model, signature: Nested[tf.TensorSpec]) -> list[np.ndarray] | None:
    """The network's outputs on made-up rows. None if it runs on none, or is random."""
    for make in _row_makers(signature, model):
        first, again = (probe.on(partial(model, training=False), make) for _ in range(2))
        if first is not None:
            return None if probe.gap_between(first, again) else first
    return None


def predicts_otherwise(
    model: keras.Model, signature: Nested[tf.TensorSpec], expected: list[np.ndarray] | None
) -> bool:
    found = expected and predictions(model, signature)
    return any(map(_differs, found, expected)) if found and expected else False


def differing_outputs(
    load: Callable[[], Served], live: Served, program: Program
) -> dict[str, bool]:
    """The outputs in which the artifact is not the model, each with whether it is only wider.

    It raises if the artifact does not run. If we can make up no rows on which the model runs,
    the artifact is only loaded.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A runtime's notices are about our call, not the user's.
        served = load()
    specs = tf.nest.flatten(program.arguments)
    for make in _row_makers(program.arguments, program.model):
        twice = probe.quietly(lambda make=make: [live(*make()), live(*make())])
        if twice is None:
            continue
        expected, again = twice
        found = _run(served, make(), expected)
        first = tf.nest.map_structure(lambda rows: rows[:1], make())
        single = probe.quietly(live, *first)
        if single is not None and all(spec.shape[0] is None for spec in specs):
            _run(served, first, single)
        # A stateful or random model has no one output to compare with.
        if probe.gap_between(*map(tf.nest.flatten, (again, expected))):
            return {}
        return _compared(found, expected)
    return {}
