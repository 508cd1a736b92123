"""`calibrate`, `update` and `report`."""

from typing import Any

import keras

from keras_nnip._api import calibration
from keras_nnip._data.batches import Batch, Batches
from keras_nnip._data.models import batch_size_for, heads_of, ready_heads
from keras_nnip._data.reader import Reader
from keras_nnip._data.workers import Workers
from keras_nnip._layer.report import Report, make_report
from keras_nnip._math import fit
from keras_nnip._math.layout import Calibration


def _unpack(validation_data: Any) -> Batch:
    if isinstance(validation_data, list | tuple):
        return keras.utils.unpack_x_y_sample_weight(validation_data)
    return validation_data, None, None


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
        steps: How many batches to take from data of unknown or endless length.
        validation_steps: The same for `validation_data`.
        verbose: 0, 1 or 2, as in `fit`.

    >>> calibrate(calibrated_model, x, y).rows
    200
    """
    heads = heads_of(model)
    if x is None:
        if not all(head._engine and head._engine.choices.method == "weights" for head in heads):
            raise ValueError(
                'Pass the training rows: only a built method="weights" head needs none.'
            )
        for engine in (head._engine for head in heads):
            engine.calibrate_from_weights(model, engine.likelihood([model]))
        return report(model)
    size = batch_size_for(model, batch_size)
    training = Batches((x, y, sample_weight), size, steps)
    validates = validation_data is not None
    validation = (
        Batches(_unpack(validation_data), size, validation_steps, True) if validates else None
    )
    calibration.run(model, training, validation, verbose)
    return report(model)


def update(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> None:
    """Folds new rows into a calibrated model's statistics, without the old rows.

    The network, the inducing points, the hyperparameters and the noise stay. Arguments are as
    for `calibrate`. Weights are in the units of its weights; with none, each row counts as an
    average one.

    >>> far = x[:1] + 3
    >>> before = calibrated_model(far).novelty()
    >>> update(calibrated_model, far, np.zeros(1))
    >>> bool(calibrated_model(far).novelty() < before)
    True
    """
    heads, workers = ready_heads(model), Workers(model)
    old = {head: head._engine.state.calibration() for head in heads}
    batches = Batches((x, y, sample_weight), batch_size_for(model, batch_size), steps, once=True)
    features = {head: old[head].model.features for head in heads}
    results = []
    sums = calibration.sum_statistics(Reader(model), batches, workers, features)
    for head, added, count in zip(heads, *sums, strict=True):
        likelihood, (fitted, statistics, summary) = head._engine.likelihood(), old[head]
        if not summary.rows:
            raise ValueError("This head has seen no rows to add to. Call keras_nnip.calibrate.")
        if not batches.weighted:
            added = added.times(statistics.rows / summary.rows / fitted.features.weight_scale)
        # The surer the GP, the more of its variance is rounding error.
        error = summary.float32_error * (1 + added.rows / statistics.rows)
        summary = summary._replace(rows=summary.rows + count, float32_error=error)
        statistics = statistics.plus(added)
        fitted = fit.recondition(head._engine.recipe(likelihood), fitted, statistics)
        results.append((head, likelihood, Calibration(fitted, statistics, summary)))
    calibration.commit(model, results, workers)


def reports(model: keras.Model) -> dict[str, Report]:
    engines = {head.name: head._engine for head in ready_heads(model)}
    return {
        name: make_report(engine.state.summary(), engine.choices.method, engine.likelihood())
        for name, engine in engines.items()
    }


def report(model: keras.Model) -> Any:
    """The last calibration's `Report`; with several heads, a dict of them by the heads' names.

    >>> print(report(calibrated_model))  # doctest: +ELLIPSIS
    Calibrated on 200 rows, with no validation rows.
    Noise sd: ...
    """
    by_name = reports(model)
    return by_name if len(by_name) > 1 else by_name.popitem()[1]
