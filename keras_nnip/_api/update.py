"""`update`."""

from collections import Counter
from typing import Any

import keras

from keras_nnip._conformal import guarantees
from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Rows, Sample
from keras_nnip._data import passes
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import ready_heads
from keras_nnip._data.reader import Reader
from keras_nnip._data.workers import together
from keras_nnip._gp.posterior import Statistics
from keras_nnip._inference import diagnostics, steps
from keras_nnip._inference.steps import statistics_of
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.state import Vectors
from keras_nnip._screening import outliers


def _updated(
    head: SparseGPHead, blocks: Blocks, added: Statistics, sample: Sample, weighted: bool
) -> Vectors:
    state, setup, rows = head._state, head._setup(), sample.rows.in_float64()
    stamp, notes, before = state.stamp(), state.notes(), blocks["statistics"].rows
    if not weighted:
        average = before / notes["rows"] / blocks["process"].features.weight_scale
        added, rows = added.times(average), rows._replace(weight=rows.weight * average)
    new = steps.update(setup, blocks, added, sample._replace(rows=rows), notes["rows"])
    new |= dict.fromkeys(guarantees.ENDED_BY_UPDATE)
    notes["rows"] += sample.seen
    if "reference" in new:
        notes["usual_novelty"] = new["reference"].usual_novelty
    # The surer the GP, the more of its variance is rounding error.
    error = stamp.float32_error * float(1 + added.rows / before)
    new["stamp"] = stamp._replace(rows=notes["rows"], float32_error=error)
    return state.packed(setup, new, notes)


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
    average one. Wild values are left out, and a guarantee from `conformalize` ends; both warn.

    >>> far = x[:1] + 3
    >>> before = calibrated_model(far).novelty()
    >>> update(calibrated_model, far, np.zeros(1))
    >>> bool(calibrated_model(far).novelty() < before)
    True
    """
    with together(model) as workers:
        old = {head: head._state.blocks() for head in ready_heads(model)}
        if not all(head._state.stamp().rows for head in old):
            raise ValueError("This head has seen no rows to add to. Call keras_nnip.calibrate.")
        batches = Batches.for_calibrated(model, (x, y, sample_weight), batch_size, steps)
        reader, samples = Reader.of(model), dict[int, Sample]()

        wild = Counter[str]()

        def summand(i: int, rows: Rows) -> Statistics:
            head = reader.heads[i]
            process, raw = old[head]["process"], head._view.wiring.raw
            rows, found = outliers.without_wild_in_update(head._setup(), process, raw, rows)
            wild.update(found)
            samples[i] = passes.grown(samples.get(i), rows)
            return statistics_of(head._setup(), process.features, rows)

        totals, results = passes.sums(reader, batches, workers, summand), {}
        more = "If they show a real change, pass more rows like them at once, or calibrate again."
        warnings = [f"{diagnostics.set_aside(wild)} {more}"] if wild else []
        for i, head in enumerate(reader.heads):
            sample = workers.sample(samples[i])
            if not sample.seen:
                continue
            results[head._state] = _updated(head, old[head], totals[i], sample, batches.weighted)
            warnings += guarantees.ending(old[head], "update")
        workers.commit(results, warnings)
