"""`track`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._api.outcomes import outcomes, slim
from keras_nnip._conformal.adaptive import LEAST_FACTOR, tracked
from keras_nnip._conformal.decisions import normal_score
from keras_nnip._conformal.guarantees import Tracking, side_slot
from keras_nnip._conformal.nonconformity import factor_needed
from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Rows
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import ready_heads
from keras_nnip._data.reader import Labelled
from keras_nnip._data.workers import together
from keras_nnip._layer.checks import check_share
from keras_nnip._layer.head import SparseGPHead


def _has_intervals(head: SparseGPHead) -> bool:
    return head._setup().likelihood.regions(head._view.outputs) == "intervals"


def _measure(labelled: Labelled, z: tf.Tensor) -> tuple[Rows, dict[str, tf.Tensor]]:
    rows = labelled.rows
    if not _has_intervals(labelled.head) or not rows.target.shape[1]:
        return slim(rows), {}
    predictive = labelled.distribution().predictive()
    return slim(rows), {
        "needed": factor_needed(predictive, rows.target, tf.cast(z, predictive.dtype))
    }


def _present(blocks: Blocks, level: float, warnings: list[str]) -> tuple[float, np.ndarray]:
    """The outcomes so far and the log factors. The first are near a guarantee's intervals."""
    rows, logs = map(np.asarray, blocks["tracking"])
    if not rows and blocks["conformal"].rows:
        warnings += [
            "`track` has replaced the guarantee from `conformalize`: intervals now follow the "
            "outcomes, and keep their level only in the long run. Call `conformalize` to go back."
        ]
        found = blocks["conformal"].at(level, side_slot(np.arange(len(logs)), "both")).numpy()
        ratio = np.where(np.isfinite(found), found / normal_score(level, "both"), 1)
        logs = np.log(np.maximum(ratio, LEAST_FACTOR))
    return float(rows), logs


def track(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    level: float = 0.9,
    batch_size: int | None = None,
    steps: int | None = None,
) -> None:
    """Widens `interval` after each outcome that it misses, and narrows it a little after each hit.

    So the intervals keep `level` in the long run, as a series drifts. Each output has one factor,
    which other levels get too. That is no guarantee, and it warns when it replaces one. `calibrate`
    and `conformalize` reset the factors.

    Args:
        model: A calibrated model for regression or counts. If this fails, it stays as it was.
        x: Rows whose outcomes have arrived, in time order and in any form that `fit` takes. Each is
            judged against the present interval, so late ones need no record of the old.
        y: Their outcomes.
        level: That of the intervals to keep.
        batch_size: For arrays.
        steps: The most batches to take. Endless data needs it.

    >>> low, high = calibrated_model(x[:1]).interval()
    >>> track(calibrated_model, x[:20], y[:20] + 10)
    >>> bool(calibrated_model(x[:1]).interval()[1] > high)
    True
    """
    with together(model) as workers:
        level, heads = check_share("level", level, 0.9), ready_heads(model)
        if not any(map(_has_intervals, heads)):
            raise ValueError("`track` is for regression and counts. Use `conformalize` instead.")
        batches = Batches.for_calibrated(model, (x, y, None), batch_size, steps)
        z, warnings = tf.constant(normal_score(level, "both"), tf.float64), list[str]()
        before, logs, counts = {}, {}, dict.fromkeys(heads, 0)
        for head, (values, row, _, _) in outcomes(model, batches, _measure, z):
            if values:
                if head not in logs:
                    before[head], logs[head] = _present(head._state.blocks(), level, warnings)
                logs[head] = tracked(logs[head], values["needed"], row, level)
                counts[head] += len(np.unique(row))
        if not logs:
            raise ValueError("`track` needs outcomes. Pass y as you would to fit.")
        results = {}
        for head in logs:
            # Each worker has followed its own rows, and has a say by their number.
            summed, count = workers.total((counts[head] * logs[head], np.float64(counts[head])))
            block = Tracking(before[head] + count, summed / count)
            results[head._state] = head._state.packed(head._setup(), {"tracking": block})
        workers.commit(results, warnings)
