"""What training rows can tell of the errors at new categories, and at known ids."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._gp.categories import Categories, Slot
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features


def _with_unseen_ids(
    slots: Sequence[Slot], categories: Categories, inputs: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    unseen, count = np.asarray(categories.unseen), len(inputs)
    free = [np.flatnonzero(unseen[slot.vocabulary.start : slot.vocabulary.stop]) for slot in slots]
    open_slots, inputs = [i for i, ids in enumerate(free) if len(ids)], inputs.copy()
    if not open_slots:
        return inputs
    # Each row gets one new id, and some get many.
    swapped = rng.random((count, len(slots))) < rng.random((count, 1)) ** 2
    swapped[np.arange(count), rng.choice(open_slots, count)] = True
    for i in open_slots:
        ids = rng.choice(free[i], swapped[:, i].sum())
        inputs[swapped[:, i], i] = ids
        inputs[swapped[:, i], slots[i].columns] = np.asarray(slots[i].vectors(ids), float)
    return inputs


def with_new_categories(problem: Problem, features: Features) -> Rows | None:
    """Training rows whose categories are swapped for unseen ones. None if there are no such."""
    rows = problem.training_rows.last(RECIPE.rows.judged)
    rng = np.random.default_rng(0)
    own, kinds = rows.inputs.numpy(), []
    if features.categories is not None:
        kinds += [_with_unseen_ids(problem.network.slots, features.categories, own, rng)]
    if features.one_hot is not None:
        kinds += [features.one_hot.made_new(own, rng)]
    if not (kinds := [inputs for inputs in kinds if np.any(inputs != own)]):
        return None
    inputs = tf.constant(np.where(np.c_[: rows.size] % 2, kinds[0], kinds[-1]))
    units, mean = problem.network.run(inputs)
    return rows._replace(inputs=inputs, units=units, mean=mean)


def category_sizes(features: Features, inputs: tf.Tensor) -> np.ndarray:
    """`[N, 1]`: how many of the rows share each one's ids, and its columns that were never set."""
    parts = [np.zeros((len(inputs), 1))]
    if features.categories is not None:
        parts += [np.asarray(features.categories.places(inputs))]
    if features.one_hot is not None:
        parts += [features.one_hot.newly_set(inputs)]
    _, category, sizes = np.unique(
        np.hstack(parts), axis=0, return_inverse=True, return_counts=True
    )
    return sizes[category.reshape(-1, 1)]


def _variance_within(ids: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The errors' variance `[K]` among the rows of one id, or among all if few rows share one."""
    group = np.unique(ids, return_inverse=True)[1]
    sizes, totals = np.bincount(group), np.zeros((group.max() + 1, errors.shape[1]))
    if len(ids) - len(sizes) < RECIPE.rows.least:
        return np.mean(errors**2, 0)
    np.add.at(totals, group, errors)
    return np.sum((errors - (totals / sizes[:, None])[group]) ** 2, 0) / (len(ids) - len(sizes))


def hidden_error(problem: Problem, categories: Categories | None, counts: tf.Tensor) -> np.ndarray:
    """`[K]`: the squared error that the ids' own vectors have taken from their training rows.

    A fit of leverage `h` to noise `σ²` has the error `σ² (1 - h)` on those rows, and `σ² (1 + h)`
    on others. Without its vectors, the network's errors within an id bound `σ²`; and a vector of
    `D` numbers for `n` rows bounds `h` by `D / n`.
    """
    slots, hidden = problem.network.slots, np.zeros(problem.setup.layout.variances)
    if categories is None or not problem.setup.layout.full:
        return hidden
    # The network runs on these rows once for each slot.
    count = max(RECIPE.rows.most_targets // len(slots), RECIPE.rows.costly)
    rows = problem.distinct_rows.last(count)
    own = np.square(rows.target - rows.mean).mean(0)
    places = np.asarray(categories.places(rows.inputs))
    for i, slot in ((i, slot) for i, slot in enumerate(slots) if slot.learnt):
        inputs = np.array(rows.inputs)
        inputs[:, slot.columns] = inputs[:, slot.columns].mean(0)
        errors = np.asarray(rows.target - problem.network.run(tf.constant(inputs))[1])
        width, sizes = slot.columns.stop - slot.columns.start, np.asarray(counts)[places[:, i]]
        most = np.mean(np.minimum(width / np.maximum(sizes, 1), 0.999))
        noise = np.minimum(_variance_within(places[:, i], errors), own / (1 - most))
        hidden += 2 * np.maximum(noise - own, 0)
    return RECIPE.common.margin * hidden
