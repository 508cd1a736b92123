"""`calibrate` and `report`."""

from dataclasses import replace
from typing import Any

import keras

from keras_nnip import _private
from keras_nnip._api import calibration
from keras_nnip._backend import backend
from keras_nnip._conformal import guarantees
from keras_nnip._core.names import in_order
from keras_nnip._data.batches import Batch, Batches
from keras_nnip._data.models import by_head, forget_traces, heads_of, ready_heads
from keras_nnip._data.naming import Names
from keras_nnip._data.workers import together
from keras_nnip._graph.origins import frame_columns
from keras_nnip._layer import from_weights
from keras_nnip._layer.report import Report, make_report
from keras_nnip._layer.state import commit
from keras_nnip._layer.status import Status


def _unpack(validation_data: object) -> Batch:
    if isinstance(validation_data, list | tuple):
        return keras.utils.unpack_x_y_sample_weight(validation_data)
    return validation_data, None, None


def _names_to_keep(model: keras.Model, x: object) -> Names:
    """The last calibration's column names, which hold while the network is unchanged.

    Columns with other names start afresh, since calibrating is the way to rename them.
    """
    head = heads_of(model)[0]
    if head._state is None or head._state.setup is None:
        return Names()
    known, found = Names.of(model), frame_columns(model, x)
    if head._freshness.status(_private.all_models(model)) == Status.READY:
        return replace(known, categories=None, renames=True)
    if not known.are_renamed(found) and not in_order(found, known.columns or [], known.widths):
        raise ValueError(
            "The network has changed, and these columns are not those of its last calibration, in "
            "their order. Keras reads a frame by position, so put them as `fit` got them. If they "
            "are, pass x.to_numpy(), or attach a new head."
        )
    return Names()


def calibrate(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    *,
    validation_data: object = None,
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
        y: Their targets. NaN leaves out that output of that row. A classifier can do without, but
            `probs()` is then the network's own, and there is no `probability_interval`.
        validation_data: Rows that it was not trained on. They show the true size of its errors,
            and so refit the centre, the scale and the shape.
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
        results, warnings = {}, []
        for head in heads:
            setup = head._setup([model])
            results[head._state], found = from_weights.calibration(head._freshness, model, setup)
            warnings += found
        commit(results, warnings)
        return report(model)
    forget_traces(model)
    with together(model) as workers, backend.undisturbed(model):
        names, validation = _names_to_keep(model, x), None
        training = Batches(model, (x, y, sample_weight), batch_size, steps, names=names)
        if validation_data is not None:
            data, names = _unpack(validation_data), names.copy()
            validation = Batches(model, data, batch_size, validation_steps, once=True, names=names)
        calibration.run(model, workers, training, validation, verbose)
    return report(model)


def reports(model: keras.Model) -> dict[str, Report]:
    return {
        head.name: make_report(head._state.notes(), guarantees.in_force(head._state.blocks()))
        for head in ready_heads(model)
    }


def report(model: keras.Model) -> Any:
    """The last calibration's `Report`; with several heads, a dict of them by the heads' names.

    >>> print(report(calibrated_model))  # doctest: +ELLIPSIS
    Calibrated on 200 rows, with no validation rows.
    Noise sd: ...
    """
    return by_head(reports(model))
