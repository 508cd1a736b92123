"""`calibrate` and `report`."""

from typing import Any

import keras
import numpy as np

from keras_nnip._api.commit import commit
from keras_nnip._data import arrays, passes
from keras_nnip._data.batches import Batch, Batches
from keras_nnip._data.models import by_head, heads_of, ready_heads
from keras_nnip._data.reader import Reader, row_keys
from keras_nnip._data.workers import Workers, together
from keras_nnip._graph.losses import decide
from keras_nnip._inference import guarantees, steps, summary
from keras_nnip._layer.report import Report, make_report
from keras_nnip._likelihoods.protocol import Problem
from keras_nnip._math.recipe import Recipe
from keras_nnip._math.rows import Sample


def _unpack(validation_data: Any) -> Batch:
    if isinstance(validation_data, list | tuple):
        return keras.utils.unpack_x_y_sample_weight(validation_data)
    return validation_data, None, None


def _are_training_rows(validation: Sample, training: Sample, raw: bool) -> bool:
    rows = validation.rows
    keys = (rows.key, row_keys(rows.inputs, rows.target[:, :0], raw))
    return max(map(training.share_seen, keys)) > 0.5 and training.distinct > 0.85 * training.seen


def _problem(
    model: keras.Model, reader: Reader, i: int, recipe: Recipe, training: Sample, validation: Any
) -> Problem:
    head, target = reader.heads[i], training.rows.target.numpy()
    previous, whole = head._state.setup, bool(np.all((target >= 0) & (target == target.round())))
    likelihood = decide(
        head._choices.likelihood,
        head._view.wiring,
        reader.losses[i],
        previous and previous.likelihood.name,
        whole,
    )
    setup = head._state.setups[likelihood.name]
    network = head._view.within(model, setup)
    refused = validation is not None and _are_training_rows(
        validation, training, network.raw_inputs
    )
    return Problem(
        setup,
        recipe,
        network,
        training,
        None if refused else validation,
        {"all_copies": bool(refused)},
    )


def run(
    model: keras.Model,
    workers: Workers,
    training: Batches,
    validation: Batches | None,
    verbose: int = 0,
    recipe: Recipe = Recipe(),  # noqa: B008 (it is frozen)
) -> None:
    """Two passes over the data, and then all results at once into the heads."""
    reader = Reader(model)
    first_pass = passes.shown(training, verbose, "Calibrating the error bars")
    samples = passes.samples(reader, first_pass, workers, "training")
    held_out: list[Any] = len(samples) * [None]
    if validation is not None:
        arrays.check_columns(validation.columns, training.columns)
        held_out = passes.samples(reader, validation, workers, "validation")
    problems = [
        _problem(model, reader, i, recipe, *pair)
        for i, pair in enumerate(zip(samples, held_out, strict=True))
    ]
    features = workers.first(list(map(steps.choose_features, problems)))

    def summand(i: int, rows: Any) -> Any:
        return steps.statistics_of(problems[i].setup, features[i], rows)

    if all(sample.is_whole for sample in samples):
        statistics = [summand(i, problem.rows) for i, problem in enumerate(problems)]
    else:
        second_pass = passes.shown(training, verbose, "Summing their statistics")
        statistics = passes.sums(reader, second_pass, workers, summand)
    results, warnings = {}, []
    for head, problem, chosen, summed in zip(
        reader.heads, problems, features, statistics, strict=True
    ):
        blocks = steps.fit(problem, chosen, summed)
        notes = summary.summarise(problem, blocks) | {"columns": training.columns}
        if training.repeats:
            notes["rows"] = notes["distinct_rows"]
        results[head] = head._freshness.stamped(model, problem.setup, blocks, notes)
        warnings += notes["warnings"]
        if head._state.setup:
            warnings += guarantees.ending(head._state.blocks(), "calibrate")
    commit(workers, results, warnings)


def calibrate(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    validation_data: Any = None,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
    validation_steps: int | None = None,
    verbose: int = 0,
) -> Any:
    """Fits the error bars of every head to the network's present weights, and returns `report`.

    Args:
        model: A model with a `SparseGPHead`. If calibration fails, it stays as it was.
        x: The rows that the network was trained on, in any form that `fit` takes. Only
            `method="weights"` can do without.
        y: Their targets. A classifier needs none.
        validation_data: Rows that it was not trained on, which set the overall scale.
        sample_weight: Relative weights of the rows. Those of weight 0 are left out.
        batch_size: For arrays.
        steps: The most batches to take. Endless data needs it.
        validation_steps: The same for `validation_data`.
        verbose: 0, 1 or 2, as in `fit`.

    >>> calibrate(calibrated_model, x, y).rows
    200
    """
    heads = heads_of(model)
    if x is None:
        if not all(head._state and head._choices.method == "weights" for head in heads):
            raise ValueError(
                'Pass the training rows: only a built method="weights" head needs none.'
            )
        for head in heads:
            head._freshness.calibrate_from_weights(model, head._setup([model]))
        return report(model)
    with together(model) as workers:
        training, validation = Batches(model, (x, y, sample_weight), batch_size, steps), None
        if validation_data is not None:
            data = _unpack(validation_data)
            validation = Batches(model, data, batch_size, validation_steps, once=True)
        run(model, workers, training, validation, verbose)
    return report(model)


def reports(model: keras.Model) -> dict[str, Report]:
    return {
        head.name: make_report(head._state.notes(), *guarantees.in_force(head._state.blocks()))
        for head in ready_heads(model)
    }


def report(model: keras.Model) -> Any:
    """The last calibration's `Report`; with several heads, a dict of them by the heads' names.

    >>> print(report(calibrated_model))  # doctest: +ELLIPSIS
    Calibrated on 200 rows, with no validation rows.
    Noise sd: ...
    """
    return by_head(reports(model))
