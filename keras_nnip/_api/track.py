"""`track`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._api.outcomes import Grouping, outcomes, slim
from keras_nnip._conformal.adaptive import LEAST_FACTOR, TrackedGroups, Tracking, tracked
from keras_nnip._conformal.guarantees import side_slot
from keras_nnip._conformal.intervals import normal_score
from keras_nnip._conformal.nonconformity import factor_needed, score_of_sum
from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Rows
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import ready_heads
from keras_nnip._data.reader import Labelled
from keras_nnip._data.workers import Workers, together
from keras_nnip._layer.checks import check_share
from keras_nnip._layer.head import SparseGPHead

_REPLACED = (
    "`track` has replaced the guarantee from `conformalize`: intervals now follow the outcomes, "
    "and keep their level only in the long run. Call `conformalize` to go back."
)


def _has_intervals(head: SparseGPHead) -> bool:
    return head._setup().likelihood.regions == "intervals"


def _measure(labelled: Labelled, z: tf.Tensor) -> tuple[Rows, dict[str, tf.Tensor]]:
    rows = labelled.rows
    if not _has_intervals(labelled.head) or not rows.target.shape[1]:
        return slim(rows), {}
    dist = labelled.distribution()
    z = tf.cast(z, dist.dtype)
    each = factor_needed(dist.predictive(), rows.target, z)
    summed = tf.abs(score_of_sum(dist.total(), labelled.given)) / z
    return slim(rows), {"needed": tf.concat([each, summed], 1)}


class _Tracker:
    """One head's factors, as this worker's outcomes move them."""

    def __init__(self, blocks: Blocks, level: float, grouping: Grouping | None) -> None:
        self._before, self._logs = map(np.asarray, blocks["tracking"])
        self._level, self.rows = level, 0
        self.replaces_guarantee = not self._before and bool(blocks["conformal"].rows)
        if self.replaces_guarantee:  # It starts near those intervals.
            slots = side_slot(np.arange(len(self._logs)), "both")
            found = blocks["conformal"].at(level, slots).numpy()
            ratio = np.where(np.isfinite(found), found / normal_score(level, "both"), 1)
            self._logs = np.log(np.maximum(ratio, LEAST_FACTOR))
        self._groups: TrackedGroups | None = None
        self._places = None
        if grouping is not None:
            self._groups = groups = blocks["tracked_groups"].with_groups(grouping.known)
            self._places = np.searchsorted(groups.keys, grouping.keys)
            self._group_rows = groups.rows.copy()

    def add(self, needed: np.ndarray, row: np.ndarray) -> None:
        self._logs = tracked(self._logs, needed, row, self._level, self._groups, self._places)
        self.rows += len(np.unique(row))

    def blocks(self, workers: Workers) -> dict[str, Any]:
        """Each worker has followed its own rows, and has a say by their number."""

        def pooled(logs: np.ndarray, rows: Any) -> tuple[np.ndarray, np.ndarray]:
            summed, rows = map(np.asarray, workers.total((rows * logs, np.asarray(rows, float))))
            return rows, np.where(rows > 0, summed / np.maximum(rows, 1), logs)

        rows, logs = pooled(self._logs, self.rows)
        found: dict[str, Any] = {"tracking": Tracking(self._before + rows, logs)}
        if (groups := self._groups) is not None:
            rows, logs = pooled(groups.log_factors, (groups.rows - self._group_rows)[:, None])
            found["tracked_groups"] = TrackedGroups(
                groups.keys, self._group_rows + rows[:, 0], logs
            )
        return found


def track(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    level: float = 0.9,
    groups: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> None:
    """Widens `interval` after each outcome that it misses, and narrows it a little after each hit.

    So the intervals keep `level` in the long run, as a series drifts. Each output has one factor,
    which other levels get too, and so has the plain sum of `total()`. That is no guarantee, and it
    warns when it replaces one. `calibrate` and `conformalize` reset the factors.

    Args:
        model: A calibrated model for regression or counts. If this fails, it stays as it was.
        x: Rows whose outcomes have arrived, in time order and in any form that `fit` takes. Each is
            judged against the present interval, so late ones need no record of the old.
        y: Their outcomes.
        level: That of the intervals to keep.
        groups: An integer or a string for each row, such as its shop. Each group then has factors
            of its own too, which `interval(groups=...)` uses. A new one starts from the overall.
        batch_size: For arrays.
        steps: The most batches to take. Endless data needs it.

    >>> low, high = calibrated_model(x[:1]).interval()
    >>> track(calibrated_model, x[:20], y[:20] + 10)
    >>> bool(calibrated_model(x[:1]).interval()[1] > high)
    True
    """
    with together(model) as workers:
        level, heads = check_share("level", level, 0.9), ready_heads(model)
        if not (heads := list(filter(_has_intervals, heads))):
            raise ValueError("`track` is for regression and counts. Use `conformalize` instead.")
        batches = Batches.for_calibrated(model, (x, y, None), batch_size, steps)
        grouping = Grouping.of(groups, batches.rows, workers)
        trackers = {head: _Tracker(head._state.blocks(), level, grouping) for head in heads}
        z = tf.constant(normal_score(level, "both"), tf.float64)
        for head, (values, row, _, _) in outcomes(model, batches, grouping, _measure, z):
            if values:
                trackers[head].add(values["needed"], row)
        if not (trackers := {head: each for head, each in trackers.items() if each.rows}):
            raise ValueError("`track` needs outcomes. Pass y as you would to fit.")
        results = {
            head._state: head._state.packed(head._setup(), each.blocks(workers))
            for head, each in trackers.items()
        }
        workers.commit(results, [_REPLACED for t in trackers.values() if t.replaces_guarantee])
