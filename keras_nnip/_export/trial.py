"""Runs an artifact against the live model."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._export.formats import Program, Served
from keras_nnip._graph import probe

# Wide enough for half precision and another runtime's rounding. A wrong graph is much further off.
_TOLERANCE = 0.05
# One made-up row in four is far out, and rounding can tip a count or a set's member over.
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


def _run(served: Served, rows: Any, expected: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    found = {name: np.asarray(value) for name, value in served(*rows).items()}
    ours, theirs = ({name: part[name].shape for name in sorted(part)} for part in (found, expected))
    if ours != theirs:
        raise ValueError(f"It returns the shapes {ours}, and the model {theirs}.")
    return found


def _symbolic(spec: tf.TensorSpec) -> keras.KerasTensor:
    return keras.KerasTensor(spec.shape.as_list(), spec.dtype.name)


def _symbols(signature: Any) -> Any:
    """None if no rows can be made up for it."""
    known = all(isinstance(s, tf.TensorSpec) and s.shape.rank for s in tf.nest.flatten(signature))
    return tf.nest.map_structure(_symbolic, signature) if known else None


def predictions(model: keras.Model, signature: Any) -> list[np.ndarray] | None:
    """The network's, on made-up rows. None if it runs on none, or does not repeat itself."""
    inputs = _symbols(signature)
    for make in () if inputs is None else probe.batches(inputs, model):
        first, again = (probe.on(partial(model, training=False), make) for _ in range(2))
        if first is not None:
            return None if probe.gap_between(first, again) else first
    return None


def predicts_otherwise(model: keras.Model, signature: Any, expected: Any) -> bool:
    found = expected and predictions(model, signature)
    return any(map(_differs, found, expected)) if found else False


def differing_outputs(load: Callable[[], Served], live: Served, program: Program) -> list[str]:
    """The outputs in which the artifact is not the model. It raises if the artifact does not run.

    If we can make up no rows on which the model runs, the artifact is only loaded.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a runtime's notices are about a call that we made
        served = load()
    specs, inputs = tf.nest.flatten(program.arguments), _symbols(program.arguments)
    for make in () if inputs is None else probe.batches(inputs, program.model):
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
            return []
        return [name for name in sorted(expected) if _differs(found[name], expected[name])]
    return []
