"""The block "columns": a few quantiles of each column, which `audit` compares a batch with.

It keeps no row together. `update` leaves it, so the network's training rows stay the standard.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import BLENDED_ROWS
from keras_nnip._core.layout import MAX_AXES, Blocks, Layout
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.repeats import recur_by_nature
from keras_nnip._core.sample import Sample
from keras_nnip._gp.categories import Slot
from keras_nnip._gp.problem import Problem
from keras_nnip._sketch.pca import PCA

QUANTILES = 32
_QUANTILES_IN_ALL = 8192  # wide inputs have fewer for each column, and at least 4


def _quantiles(values: np.ndarray, weight: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(values)
    return values[order[np.searchsorted(np.cumsum(weight[order]), levels * weight.sum())]]


class Sketch(NamedTuple):
    """Each quantile gives two thresholds, just under and just over, so that ties show.

    The share of rows below a threshold is a range. It is wider than a point where sample weights
    leave open whether new rows will be like the rows as weighted or as they came.
    """

    quantiles: np.ndarray  # [d, Q]
    slack: np.ndarray  # [d, 1], how far rounding may move a tied value
    least: np.ndarray  # [d, 2Q]
    most: np.ndarray  # [d, 2Q]
    rows: np.ndarray  # [], how many independent rows the shares are worth; 0 for no sketch

    @classmethod
    def of(cls, values: np.ndarray, weight: np.ndarray, count: int) -> "Sketch":
        """From `values` `[N, d]` and `weight` `[N]`."""
        levels = (np.arange(count) + 0.5) / count
        quantiles = np.array([_quantiles(column, weight, levels) for column in values.T])
        spread = quantiles[:, -1:] - quantiles[:, :1]
        slack = 1e-6 * (spread + np.abs(quantiles).max(1, keepdims=True)) + 1e-30
        sketch = cls(quantiles, slack, *3 * [np.zeros(())])
        least = most = sketch.below(values, weight) / weight.sum()
        rows = weight.sum() ** 2 / np.sum(weight**2)
        if np.ptp(weight):
            plain = sketch.below(values) / len(values)
            least, most = np.minimum(least, plain), np.maximum(most, plain)
        return sketch._replace(least=least, most=most, rows=np.asarray(rows))

    @property
    def thresholds(self) -> np.ndarray:
        """`[d, 2Q]`, ascending. A value that is several quantiles has its rows in its first."""
        pairs = np.stack([self.quantiles - self.slack, self.quantiles + self.slack], 2)
        return np.maximum.accumulate(pairs.reshape(len(pairs), -1), 1)

    def below(self, values: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """`[d, 2Q]`: how many rows lie below each threshold. NaN lies above all."""
        size = self.quantiles.shape[1] * 2
        cells = map(np.searchsorted, self.thresholds, values.T)
        return np.cumsum([np.bincount(cell, weight, size + 1)[:size] for cell in cells], 1)


class Columns(NamedTuple):
    each: Sketch  # of the kernel's inputs in the training rows
    pca: PCA
    whole: Sketch  # of the summaries, in rows that their axes have not seen
    seen: np.ndarray | int  # [], all the rows that `whole` has a sample of
    from_validation: np.ndarray | bool  # [], 1 if those are validation rows
    new: np.ndarray  # [C], the share of ordinary rows whose id no training row had
    shares: np.ndarray  # [V], of the rows with each id; 0 where columns share an Embedding

    def arrays(self) -> "Columns":
        return tf.nest.map_structure(np.asarray, self)


def quantile_count(layout: Layout) -> int:
    return int(np.clip(_QUANTILES_IN_ALL // layout.inputs, 4, QUANTILES))


def _arrays(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """The inputs and weights. Mere copies are merged, since the tests count independent rows."""
    rows = (sample if recur_by_nature(sample.rows) else sample.merged()).rows
    return np.asarray(rows.inputs, float), np.asarray(rows.weight, float)[:, 0]


def id_counts(ids: np.ndarray, slot: Slot, weight: np.ndarray | None = None) -> np.ndarray:
    """The rows with each of the slot's ids."""
    size = len(slot.vocabulary)
    return np.bincount(np.nan_to_num(ids).clip(0, size - 1).astype(int), weight, size)


def _new_share(ids: np.ndarray, weight: np.ndarray, slot: Slot) -> float:
    """Strays, and by Good and Turing's rule, rows that are alone in their category."""
    _, group, counts = np.unique(ids, return_inverse=True, return_counts=True)
    new = (counts[group] == 1) | ((ids >= slot.strays.start) & (ids < slot.strays.stop))
    return float(np.average(new, weights=weight))


def _taken_for_axes(weight: np.ndarray) -> np.ndarray:
    """A random part of the rows' weight. Copies are drawn one by one, to leave a fair sample."""
    copies = weight if np.array_equal(weight, weight.round()) else np.ones_like(weight)
    share = min(RECIPE.novelty.axis_share, RECIPE.rows.costly / len(weight))
    return weight / copies * np.random.default_rng(0).binomial(copies.astype(int), share)


def fit(problem: Problem, blocks: Blocks) -> Columns:
    layout, sample, network = problem.setup.layout, problem.training, problem.network
    inputs, weight = _arrays(sample)
    each = Sketch.of(inputs, weight, quantile_count(layout))
    new = [_new_share(inputs[:, i], weight, slot) for i, slot in enumerate(network.slots)]
    shares = np.zeros(layout.vocabulary)
    for ids, slot in zip(inputs.T, network.slots, strict=False):
        if sum(other.vocabulary == slot.vocabulary for other in network.slots) == 1:
            shares[slot.vocabulary] = id_counts(ids, slot, weight) / weight.sum()
    taken = _taken_for_axes(weight)
    pca = PCA.of(inputs[taken > 0] if np.sum(taken > 0) >= BLENDED_ROWS else inputs, layout.ids)
    if (rest := weight > taken).any():
        inputs, weight = inputs[rest], (weight - taken)[rest]
    # A trained layer or a vocabulary treats its training rows unlike any others.
    from_validation = network.unchecked_parameters > 0 or layout.inputs > MAX_AXES
    if from_validation and problem.validation and problem.validation.rows.size >= RECIPE.rows.fair:
        sample = problem.validation
        inputs, weight = _arrays(sample)
    whole = Sketch.of(pca(inputs), weight, QUANTILES)
    return Columns(
        each, pca, whole, sample.seen, sample is problem.validation, np.array(new), shares
    )
