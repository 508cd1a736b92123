"""One calibration of a model: its passes over the data, then all results at once into the heads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_nnip import _private
from keras_nnip._conformal import guarantees
from keras_nnip._core import names
from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, require_known
from keras_nnip._core.sample import Sample
from keras_nnip._data import passes
from keras_nnip._data.batches import Batch, Batches
from keras_nnip._data.reader import Reader, loss_kind
from keras_nnip._data.rounds import as_one_pass
from keras_nnip._data.workers import Workers
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.sparse import Sums
from keras_nnip._graph.losses import decide
from keras_nnip._inference import diagnostics, offsets, ranges, steps
from keras_nnip._inference.diagnostics import Notes
from keras_nnip._predictive.fit_centre import CentreSmoothing
from keras_nnip._screening import copies, labels, outliers
from keras_nnip._tasks import task_of


def _noting_randomness(
    model: keras.Model, reader: Reader, batches: Iterable[Batch], found: dict[int, bool]
) -> Iterator[Batch]:
    """Runs the first batch twice, to see whether each head's network repeats itself."""
    stateful = any(map(_private.is_recurrent_state, model.weights))
    for batch in batches:
        if not found and not stateful:
            for i, runs in enumerate(zip(reader.batch(batch), reader.batch(batch), strict=True)):
                first, second = (rows.mean.numpy() for rows in runs)
                found[i] = first.size > 0 and np.std(first - second) > 1e-3 * np.std(first) > 0
        yield batch


def _problem(
    model: keras.Model, reader: Reader, i: int, training: Sample, validation: Sample | None
) -> Problem:
    """Decides the likelihood of head `i`, and checks that its sample has targets to fit."""
    head, target = reader.heads[i], training.rows.target.numpy()
    whole = bool(np.all((target >= 0) & (target == target.round()) | training.rows.missing))
    given, last = head._choices.likelihood, head._state.setup
    loss, previous = loss_kind(head, reader.losses[i]), last.likelihood.name if last else None
    likelihood = decide(given, head._view.wiring, loss, previous, whole)
    setup, known = head._state.setups[likelihood.name], training.rows.exact.sum(0)
    least = 1 if likelihood.takes_logits else min(RECIPE.rows.few, training.rows.size // 4)
    require_known(known, f"the {training.rows.size:,} training rows that set the scale", least)
    return Problem(setup, head._view.within(model, setup), training, validation)


class _Totals(NamedTuple):
    """Sums over training rows."""

    first_gp: Sums
    wild: np.ndarray  # the counts of `outliers.without_wild`
    smoother: list[Sums]


class _Job:
    """One head's part of a calibration: before, in and after the pass that sums all the rows."""

    def __init__(self, problem: Problem, workers: Workers, total: copies.SumOverRows) -> None:
        """Screens the sample, and chooses both GPs' features from it."""
        self.setup = problem.setup
        self._seen, whole = problem.training.seen, problem.training.is_whole
        self._missing = problem.training.missing.round().astype(int).tolist()
        self._merged = problem.training.is_merged
        problem, self._limits, self._wild, self._wild_validation = outliers.screened(problem)
        self._removal = removal = offsets.Removal.of(problem)
        problem = removal.problem(problem)

        def over_rows(f: Callable[[Rows], np.ndarray]) -> np.ndarray:
            return f(problem.training.rows) if whole else total(lambda rows: f(removal.rows(rows)))

        problem = copies.without_leaks(copies.with_near_copies_merged(problem), over_rows)
        self._guess, task = ranges.around_network(problem), task_of(problem.setup.likelihood)
        self.problem = ranges.with_stand_ins(problem, self._guess)
        self._features = workers.first(steps.choose_features(self.problem))
        smoothing = task.smoothing(self.problem, self._features, workers.first)
        if problem.is_censored and isinstance(smoothing, CentreSmoothing):
            self._guess, smoothing = ranges.refined(
                problem, self._features, smoothing, workers.first
            )
            self.problem = smoothing.problem
        self._smoothing = smoothing

    def summand(self, rows: Rows) -> _Totals:
        """What these training rows add to the sums."""
        rows, wild = outliers.without_wild(self._limits, rows.informative())
        rows = ranges.filled(self._removal.rows(rows), self._guess)
        smoothed = [] if self._smoothing is None else self._smoothing.sums(rows)
        statistics = steps.statistics_of(self.problem.setup, self._features, rows)
        return _Totals(statistics, wild, smoothed)

    def finish(
        self, totals: _Totals | None, batches: Batches, random: bool
    ) -> tuple[Blocks, Notes]:
        """Fits the blocks and writes the report. A sample of all the rows needs no `totals`."""
        problem = self.problem
        if totals is None or problem.training.is_whole:
            statistics = steps.statistics_of(problem.setup, self._features, problem.training_rows)
            totals = _Totals(statistics, self._wild, [])
        blocks = steps.fit(
            problem, self._features, totals.first_gp, self._smoothing, totals.smoother or None
        )
        wild, columns = np.asarray(totals.wild), names.readable(batches.names.columns)
        more, figures = self._removal.finished(problem, blocks)
        figures |= batches.names.notes() | {
            "rows": problem.training.seen if self._merged else self._seen - int(wild[0]),
            "set_aside": outliers.places(wild + self._wild_validation, self._limits, columns),
            "random_output": random,
            "missing": self._missing,
        }
        return {**blocks, **more}, diagnostics.summarise(problem, blocks, figures)


def run(
    model: keras.Model,
    workers: Workers,
    training: Batches,
    validation: Batches | None,
    verbose: int = 0,
) -> None:
    """Calibrates every head of the model, or raises and changes none.

    A first pass over the data draws a sample, and runs the network on it. If that sample is not all
    the rows, a second pass sums their statistics.
    """
    reader, random = Reader.of(model), dict[int, bool]()
    training.cut_to_one_pass()
    first_pass = passes.shown(training, verbose, "Calibrating the error bars")
    samples = passes.samples(
        reader, _noting_randomness(model, reader, first_pass, random), workers, "training"
    )
    samples = list(map(as_one_pass, samples)) if training.repeats else samples
    validation_samples: Sequence[Sample | None] = len(samples) * [None]
    if validation is not None:
        held = max(sample.rows.size for sample in samples)
        found = passes.samples(reader, validation, workers, "validation", held)
        training.names.require_same(validation.names)
        validation_samples = list(map(as_one_pass, found)) if validation.repeats else found

    def sums(summand: Callable[[int, Rows], Any]) -> list[Any]:
        return passes.sums(
            reader, passes.shown(training, verbose, "Summing their statistics"), workers, summand
        )

    def total(place: int, summand: Callable[[Rows], np.ndarray]) -> np.ndarray:
        return sums(lambda i, rows: summand(rows) if i == place else ())[place]

    pairs = enumerate(zip(samples, validation_samples, strict=True))
    problems = [_problem(model, reader, i, *pair) for i, pair in pairs]
    for problem in problems:
        for batches, sample in ((training, problem.training), (validation, problem.validation)):
            if batches and sample and batches.names.guessed:
                labels.require_network_order(problem.setup, sample.rows)
    jobs = [_Job(problem, workers, partial(total, i)) for i, problem in enumerate(problems)]
    whole = all(sample.is_whole for sample in samples)
    totals = len(jobs) * [None] if whole else sums(lambda i, rows: jobs[i].summand(rows))
    results, warnings = {}, []
    for i, (head, job) in enumerate(zip(reader.heads, jobs, strict=True)):
        blocks, notes = job.finish(totals[i], training, bool(random.get(i)))
        results[head._state] = head._freshness.stamped(model, job.setup, blocks, notes)
        warnings += notes["warnings"]
        if head._state.setup:
            warnings += guarantees.ending(head._state.blocks(), "calibrate")
    workers.commit(results, warnings)
