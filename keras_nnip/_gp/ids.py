"""What training rows can tell of the errors at new ids, and at known ones."""

import numpy as np
import tensorflow as tf

from keras_nnip._core.rows import Rows
from keras_nnip._gp.categories import Categories
from keras_nnip._gp.problem import Problem

_NETWORK_ROWS = 2**15  # in all, over the slots


def with_new_ids(problem: Problem, categories: Categories | None) -> Rows | None:
    """Training rows, with some ids swapped for unseen ones. None if no id is unseen."""
    if categories is None:
        return None
    slots, unseen = problem.network.slots, np.asarray(categories.unseen)
    free = [np.flatnonzero(unseen[slot.vocabulary.start : slot.vocabulary.stop]) for slot in slots]
    open_slots = [i for i, ids in enumerate(free) if len(ids)]
    if not open_slots:
        return None
    rows = problem.training_rows.last(problem.recipe.prior.new_id_rows)
    rng = np.random.default_rng(0)
    # Each row gets one new id, and some get many.
    swapped = rng.random((rows.size, len(slots))) < rng.random((rows.size, 1)) ** 2
    swapped[np.arange(rows.size), rng.choice(open_slots, rows.size)] = True
    inputs = np.array(rows.inputs)
    for i in open_slots:
        ids = rng.choice(free[i], swapped[:, i].sum())
        inputs[swapped[:, i], i] = ids
        inputs[swapped[:, i], slots[i].columns] = np.asarray(slots[i].vectors(ids), float)
    units, mean = problem.network.run(tf.constant(inputs))
    return rows._replace(inputs=tf.constant(inputs), units=units, mean=mean)


def _variance_within(ids: np.ndarray, errors: np.ndarray, least: int) -> np.ndarray:
    """`[K]`: among the rows of one id. With too few rows that share one, it is the whole."""
    group = np.unique(ids, return_inverse=True)[1]
    sizes, totals = np.bincount(group), np.zeros((group.max() + 1, errors.shape[1]))
    if len(ids) - len(sizes) < least:
        return np.mean(errors**2, 0)
    np.add.at(totals, group, errors)
    return np.sum((errors - (totals / sizes[:, None])[group]) ** 2, 0) / (len(ids) - len(sizes))


def hidden_error(problem: Problem, categories: Categories | None, counts: tf.Tensor) -> np.ndarray:
    """`[K]`: the squared error that the ids' own vectors have taken from their training rows.

    A fit of leverage `h` to noise `σ²` has the error `σ² (1 - h)` on those rows, and `σ² (1 + h)`
    on others. Without its vectors, the network's errors within an id bound `σ²`; and a vector of
    `D` numbers for `n` rows bounds `h` by `D / n`.
    """
    slots, recipe = problem.network.slots, problem.recipe.prior
    hidden = np.zeros(problem.setup.layout.variances)
    if categories is None or not problem.setup.layout.full:
        return hidden
    rows = problem.distinct_rows.last(max(_NETWORK_ROWS // len(slots), recipe.category_rows))
    own = np.square(rows.target - rows.mean).mean(0)
    places = np.asarray(categories.places(rows.inputs))
    for i, slot in ((i, slot) for i, slot in enumerate(slots) if slot.learnt):
        inputs = np.array(rows.inputs)
        inputs[:, slot.columns] = inputs[:, slot.columns].mean(0)
        errors = np.asarray(rows.target - problem.network.run(tf.constant(inputs))[1])
        width, sizes = slot.columns.stop - slot.columns.start, np.asarray(counts)[places[:, i]]
        most = np.mean(np.minimum(width / np.maximum(sizes, 1), 0.999))
        noise = np.minimum(
            _variance_within(places[:, i], errors, recipe.least_shared_ids), own / (1 - most)
        )
        hidden += 2 * np.maximum(noise - own, 0)
    return recipe.hidden_margin * hidden
