"""Calibration in order: features from a sample, statistics from all rows, and then `STEPS`."""

from collections import ChainMap
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.graphs import quickly
from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample
from keras_nnip._gp.categories import OneHot, fit_categories
from keras_nnip._gp.features import full_features, unit_features
from keras_nnip._gp.problem import Network, Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess
from keras_nnip._gp.scaling import unfitted
from keras_nnip._gp.sparse import Sums
from keras_nnip._novelty import fit as novelty
from keras_nnip._novelty import reference
from keras_nnip._predictive.correlation import fit_correlation
from keras_nnip._predictive.smoothing import Smoothing
from keras_nnip._predictive.update import Arrival, followed
from keras_nnip._sketch import columns
from keras_nnip._tasks import task_of


class Step(NamedTuple):
    """Makes one block from the rows and the blocks before it. None leaves the block out.

    A step that makes more gives them all in a dict.
    """

    block: str
    fit: Callable[[Problem, Blocks], object]
    update: Callable[[Setup, Blocks, Rows], object] | None = None  # with None, the block stays


def _fit_process(problem: Problem, blocks: Blocks) -> GaussianProcess:
    features, statistics = blocks["features"], blocks["statistics"]
    if features.categories is not None:
        categories = features.categories.given(problem.network.slots, statistics.categories)
        features = features._replace(categories=categories)
    return task_of(problem.setup.likelihood).fit_process(problem, features, blocks)


def _update_process(setup: Setup, blocks: Blocks, rows: Rows) -> GaussianProcess:
    process = blocks["process"].updated(blocks["statistics"], rows).for_method(setup.method)
    if setup.method != "units" or setup.likelihood.takes_logits:
        return process
    # The GP now knows rows that the network does not, so the gap between their means counts.
    return process._replace(scaling=process.scaling._replace(disagreement=tf.ones([], tf.float64)))


def _fit_predictive(problem: Problem, blocks: Blocks) -> Blocks:
    found = task_of(problem.setup.likelihood).fit_predictive(problem, blocks)
    process = blocks["process"]
    if process.known_inputs is None or not np.any(process.known_inputs.checks):
        return found
    # Rare inputs leave the table only now. Before, they would have narrowed new inputs' bars.
    known = process.known_inputs.for_files(problem.training_rows.inputs.numpy())
    return {**found, "process": process._replace(known_inputs=known)}


def _update_predictive(setup: Setup, blocks: Blocks, rows: Rows) -> Blocks:
    return followed(setup, blocks["old"], blocks, blocks["arrival"])


STEPS = (
    Step("process", _fit_process, _update_process),
    Step("novelty", novelty.fit, novelty.update),
    Step("predictive", _fit_predictive, _update_predictive),
    Step("reference", reference.fit),
    Step("correlation", fit_correlation),
    Step("columns", columns.fit),
)


def choose_features(problem: Problem) -> Features:
    """The first GP's features, and the categories that the rows have."""
    setup, network, inputs = problem.setup, problem.network, problem.training_rows.inputs
    if not setup.layout.full:
        return unit_features(problem)

    def output(inputs: tf.Tensor) -> tf.Tensor:
        return network.run(inputs)[1]

    some = inputs[: RECIPE.rows.costly]
    categories = fit_categories(network.slots, some, output, setup.layout.variances)
    features = full_features(problem)._replace(categories=categories)
    if (blank := setup.blank("process").features.one_hot) is None:
        return features
    one_hot = OneHot.of(inputs.numpy(), setup.layout.ids, output)
    return features._replace(one_hot=one_hot or blank)


def statistics_of(setup: Setup, features: Features, rows: Rows) -> Sums:
    return quickly(Features.statistics, features, setup.likelihood.regressed(rows), setup.family)


def _made(step: Step, found: object) -> Blocks:
    return found if isinstance(found, dict) else {step.block: found}


def fit(
    problem: Problem,
    features: Features,
    statistics: Sums,
    smoothing: Smoothing | None,
    sums: list[Sums] | None,
) -> Blocks:
    """Runs the `STEPS`, and returns all that they made. `sums` are the smoother's, if any."""
    blocks: dict[str, object] = {"features": features, "statistics": statistics}
    blocks |= {"smoothing": smoothing, "smoothed": smoothing and smoothing.fit(sums)}
    for step in STEPS:
        for name, block in _made(step, step.fit(problem, blocks)).items():
            blocks[name] = problem.setup.blank(name) if block is None else block
    return blocks


def update(setup: Setup, blocks: Blocks, added: Sums, arrival: Arrival) -> dict[str, Any]:
    """Runs the steps' updates, and returns all that they made. `added` sums the new rows."""
    sample = arrival.sample
    new = {"statistics": blocks["statistics"].plus(added)}
    now = ChainMap(new, {"old": blocks, "arrival": arrival}, blocks)  # type: ignore[arg-type]
    for step in STEPS:
        if step.update and (block := step.update(setup, now, sample.rows)) is not None:
            new |= _made(step, block)
    if (block := reference.updated(setup, blocks, now, sample, arrival.earlier)) is not None:
        new["reference"] = block
    return new


def stand_in_sample(network: Network, width: int) -> Sample:
    """Standard normal inputs with the network's own outputs as targets, for want of data."""
    rows = RECIPE.rows.judged
    inputs = tf.random.stateless_normal([rows, width], (0, 4), dtype=tf.float64)
    units, mean = network.run(inputs)
    keys = tf.range(rows, dtype=tf.int64)
    made_up = Rows(inputs, units, mean, mean, tf.ones_like(inputs[:, :1]), keys)
    return Sample.of(made_up)._replace(seen=0)


def fit_from_weights(problem: Problem) -> Blocks:
    """The paper's variance with no data: `s²` is the spread of the outputs on stand-in rows."""
    setup, features = problem.setup, choose_features(problem)
    nothing = statistics_of(setup, features, problem.training_rows.part(0, 0))
    process = unfitted(problem, features, nothing)
    if not isinstance(setup.noise, str):
        noise = tf.square(setup.noise / features.target_scale)
        process = process._replace(scaling=process.scaling._replace(noise=noise))
    blocks = {step.block: setup.blank(step.block) for step in STEPS}
    blocks |= {"process": process, "statistics": nothing}
    return blocks | {"reference": reference.fit(problem, blocks)}
