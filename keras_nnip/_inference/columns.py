"""The block "columns": what `audit` compares a batch with.

`update` keeps it: the rows that the network was trained on stay the standard.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._likelihoods.protocol import Blocks, Likelihood, Problem
from keras_nnip._math.categories import Slot
from keras_nnip._math.layout import Entry, Layout
from keras_nnip._math.metric import MAX_AXES
from keras_nnip._math.rows import Rows
from keras_nnip._math.sketch import Sketch
from keras_nnip._math.summaries import AXES, LEADING_AXES, Summaries

_QUANTILES = 32
_QUANTILES_IN_ALL = 8192  # wide inputs have fewer for each column, and at least 4
_AXIS_ROWS = 512
_FEW_ROWS = 30


class Columns(NamedTuple):
    each: Sketch  # of the kernel's inputs in the training rows
    summaries: Summaries
    whole: Sketch  # of the summaries, in rows that their axes have not seen
    seen: Any  # [], all the rows that `whole` has a sample of
    held_out: Any  # [], 1 if those are validation rows
    new: Any  # [C], the share of ordinary rows whose id no training row had

    def arrays(self) -> "Columns":
        return tf.nest.map_structure(np.asarray, self)


def _quantile_count(layout: Layout) -> int:
    return int(np.clip(_QUANTILES_IN_ALL // layout.inputs, 4, _QUANTILES))


def entries(layout: Layout, likelihood: Likelihood) -> Columns:
    def sketch(name: str, width: int, count: int) -> Sketch:
        shapes = (width, count), (width, 1), (width, 2 * count), (width, 2 * count), ()
        pairs = zip(Sketch._fields, shapes, strict=True)
        return Sketch._make(Entry(f"{name}.{field}", *shape) for field, shape in pairs)

    d, axes = layout.inputs, min(layout.inputs, AXES)
    shapes = {"centre": (d,), "scale": (d,), "axes": (d, axes), "variances": (axes + 1,)}
    return Columns(
        sketch("each", d, _quantile_count(layout)),
        Summaries._make(Entry(f"summaries.{name}", *shape) for name, shape in shapes.items()),
        sketch("whole", min(d, LEADING_AXES) + 2, _QUANTILES),
        Entry("seen"),
        Entry("held_out"),
        Entry("new", layout.ids),
    )


def _arrays(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(rows.inputs, float), np.asarray(rows.weight, float)[:, 0]


def _new_share(ids: np.ndarray, weight: np.ndarray, slot: Slot) -> float:
    """Strays, and by Good and Turing's rule, rows that are alone in their category."""
    _, group, counts = np.unique(ids, return_inverse=True, return_counts=True)
    new = (counts[group] == 1) | ((ids >= slot.strays.start) & (ids < slot.strays.stop))
    return float(np.average(new, weights=weight))


def _taken_for_axes(weight: np.ndarray) -> np.ndarray:
    """A random part of the rows' weight. Copies are drawn one by one, to leave a fair sample."""
    copies = weight if np.array_equal(weight, weight.round()) else np.ones_like(weight)
    share = min(1 / 3, _AXIS_ROWS / len(weight))
    return weight / copies * np.random.default_rng(0).binomial(copies.astype(int), share)


def fit(problem: Problem, blocks: Blocks) -> Columns:
    layout, sample, network = problem.setup.layout, problem.training, problem.network
    inputs, weight = _arrays(sample.rows)
    each = Sketch.of(inputs, weight, sample, _quantile_count(layout))
    new = [_new_share(inputs[:, i], weight, slot) for i, slot in enumerate(network.slots)]
    taken = _taken_for_axes(weight)
    summaries = Summaries.of(inputs[taken > 0] if taken.any() else inputs, layout.ids)
    if (rest := weight > taken).any():
        inputs, weight = inputs[rest], (weight - taken)[rest]
    # A trained layer or a vocabulary treats its training rows unlike any others.
    held_out = network.unchecked_parameters > 0 or layout.inputs > MAX_AXES
    if held_out and problem.validation and problem.validation.rows.size >= _FEW_ROWS:
        sample = problem.validation
        inputs, weight = _arrays(sample.rows)
    whole = Sketch.of(summaries(inputs), weight, sample, _QUANTILES)
    return Columns(each, summaries, whole, sample.seen, sample is problem.validation, np.array(new))
