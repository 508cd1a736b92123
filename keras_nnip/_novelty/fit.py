"""The block "novelty". Without it, novelty is the GP's posterior variance over its prior's."""

import numpy as np
import tensorflow as tf
from scipy import sparse

from keras_nnip._core.layout import MAX_AXES, Blocks, Layout
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Moments
from keras_nnip._likelihoods.classifier import Classifier
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._novelty.clusters import Centres, Directions, fit_class_weights, summarised
from keras_nnip._novelty.score import (
    MAX_WIDTH,
    NoveltyScore,
    Standardiser,
    direction_width,
    directions_of,
    fit_normaliser,
    signals_of,
)


def centre_counts(layout: Layout) -> tuple[int, int]:
    """How many centres there are of the training rows, and of the rows from `update`."""
    return 2 * layout.points, max(layout.points // 2, 1)


def class_columns(layout: Layout, likelihood: Likelihood) -> int:
    return min(likelihood.takes_logits * layout.outputs + 1, MAX_WIDTH)


def applies(layout: Layout, likelihood: Likelihood) -> bool:
    """A regression gains only on features that are too wide for the GP's metric to keep whole."""
    wide = layout.inputs - layout.ids > MAX_AXES
    return layout.full and (wide or likelihood.takes_logits)


def _read(setup: Setup, rows: Query | Rows) -> tuple[tf.Tensor, tf.Tensor]:
    """The inputs and the units. Category ids have no direction, so they are left out."""
    return rows.inputs[:, setup.layout.ids :], rows.units


def _classes(setup: Setup, rows: Rows) -> sparse.csr_array:
    """Ones at each row's classes. Where there are very many, they share columns."""
    shape = rows.size, class_columns(setup.layout, setup.likelihood)
    if not isinstance(setup.likelihood, Classifier):
        return sparse.csr_array(shape)
    row, column = setup.likelihood.memberships(rows)
    return sparse.csr_array((np.ones(len(row)), (row, column % shape[1])), shape).minimum(1)


def fit(problem: Problem, blocks: Blocks) -> NoveltyScore | None:
    setup, rows, recipe = problem.setup, problem.distinct_rows, RECIPE.novelty
    if not applies(setup.layout, setup.likelihood) or rows.size < RECIPE.rows.least:
        return None
    process, (slots, added_slots) = blocks["process"], centre_counts(setup.layout)
    inputs, units = map(np.asarray, _read(setup, rows))
    scale = np.asarray(process.features.metric.scale)
    normalisers = (
        fit_normaliser(inputs, scale, recipe.lift),
        fit_normaliser(units, 1.0, recipe.lift),
    )
    directions = np.hstack(directions_of(normalisers, *_read(setup, rows)))
    classes = _classes(setup, rows)
    width = direction_width(len(scale))

    def summary(index: np.ndarray) -> tuple[Centres, tf.Tensor]:
        """The centres of some rows, at most one for two of them, and the class weights there."""
        count = min(slots, len(index) // 2)
        found = summarised(rows.take(index), directions[index], count)
        centres = Centres.of(*found, width, slots)
        inputs = directions[index, :width]
        return centres, fit_class_weights(centres, inputs, classes[index])

    everything = np.arange(rows.size)
    centres, class_weights = summary(everything)
    validated, folds = [], []
    if problem.validation_rows is not None:
        validation = problem.validation_rows.part(0, RECIPE.rows.judged)
        variance = process.moments(setup.family, validation).novelty
        unseen = directions_of(normalisers, *_read(setup, validation))
        validated = [signals_of(centres, class_weights, unseen, variance)]
    if problem.validation_rows is None or problem.validation_rows.size < RECIPE.rows.enough:
        size = min(rows.size // recipe.folds, RECIPE.rows.costly)
        last = rows.last(size * min(recipe.folds, -(-RECIPE.rows.costly // size)))
        variance = process.left_out(setup.family, last)[1].numpy()
        for fold in everything[-last.size :].reshape(-1, size):
            unseen = Directions.split(directions[fold], width)
            rest = summary(np.delete(everything, fold))
            folds.append(signals_of(*rest, unseen, variance[fold - rows.size]))
    standardiser = Standardiser.of(
        np.vstack(validated + folds), recipe.variance_weight, recipe.handicaps
    )
    added = Centres.of(directions[:0], np.zeros(0), width, added_slots)
    unseen_novelty = standardiser.novelty(tf.concat(folds, 0)) if folds else None
    present = tf.ones([], tf.float64)
    return NoveltyScore(
        normalisers, centres, class_weights, added, standardiser, present, unseen_novelty
    )


def _present(blocks: Blocks) -> bool:
    return blocks["novelty"] is not None and bool(blocks["novelty"].present)


def update(setup: Setup, blocks: Blocks, rows: Rows) -> NoveltyScore | None:
    if not _present(blocks):
        return None
    block = blocks["novelty"]
    directions = np.hstack(directions_of(block.normalisers, *_read(setup, rows)))
    count = 4 * len(block.added.counts)
    new = summarised(rows, directions, count, block.standardiser.usual_distance)
    return block._replace(added=block.added.plus(new))


def novelty(setup: Setup, blocks: Blocks, rows: Query | Rows, moments: Moments) -> tf.Tensor:
    """The rows' novelty `[N, 1]`, from 0 to 1."""
    if not applies(setup.layout, setup.likelihood):
        return moments.novelty
    block, categories = blocks["novelty"], blocks["process"].features.categories
    value = block.novelty(*_read(setup, rows), moments.novelty)
    if categories is not None:
        # Only training ends a category's novelty, however many of its rows `update` has added.
        unknown = tf.reduce_max(categories.unknown_share(rows.inputs), 1, keepdims=True)
        value += (1 - value) * tf.minimum(unknown, 0.5)
    return block.present * value + (1 - block.present) * moments.novelty


def left_out(problem: Problem, blocks: Blocks) -> tf.Tensor:
    """`[n, 1]`: the novelty of some training rows, had they not been seen."""
    if _present(blocks):
        return blocks["novelty"].left_out
    rows = problem.distinct_rows.last(RECIPE.rows.judged)
    return blocks["process"].left_out(problem.setup.family, rows)[1]


def left_out_of(setup: Setup, blocks: Blocks, rows: Rows) -> tf.Tensor:
    """`[n, 1]`: the novelty of rows that `update` has just added, had each not been."""
    variance = blocks["process"].left_out(setup.family, rows)[1]
    if not _present(blocks):
        return variance
    return blocks["novelty"].novelty(*_read(setup, rows), variance, just_added=True)
