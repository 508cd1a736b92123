"""`track`: intervals that follow a series as it drifts."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_nnip._api.outcomes import Grouping, outcomes
from keras_nnip._conformal.adaptive import Outcomes, Tracker
from keras_nnip._conformal.fit import Values, entries_at
from keras_nnip._conformal.nonconformity import draws, score_of_sum, spread_scores
from keras_nnip._data.models import ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.reader import Labelled
from keras_nnip._data.workers import Workers, together
from keras_nnip._layer.checks import check_share
from keras_nnip._layer.head import SparseGPHead

_REPLACED = (
    "`track` has replaced the guarantee from `conformalize`: intervals now follow the outcomes, "
    "and keep their level only in the long run. Call `conformalize` to go back."
)


def _has_intervals(head: SparseGPHead) -> bool:
    return not head._setup().likelihood.takes_logits


def _measure(labelled: Labelled) -> dict[str, tf.Tensor]:
    """The normal scores and the shapes of each output's distribution, and last the plain sum's."""
    rows = labelled.rows
    if not _has_intervals(labelled.head) or not rows.target.shape[1]:
        return {}
    if labelled.setup.censored:
        raise ValueError(
            "`track` must know whether each interval held, which censored targets do not tell. "
            "Call `conformalize` on recent rows instead."
        )
    dist = labelled.distribution()
    predictive, summed = dist.predictive(), score_of_sum(dist.total(), labelled.given)
    below, up_to = predictive._scores(rows.target)
    return {
        "below": tf.concat([below, summed], 1),
        "up to": tf.concat([up_to, summed], 1),
        "tail": tf.concat([predictive.tail, 0 * summed], 1),  # The sum is normal.
        "skew": tf.concat([predictive.skew, 0 * summed], 1),
        "missing": tf.math.is_nan(tf.concat([rows.target, summed], 1)),
        "key": rows.key,
    }


def _in_order(
    chunks: list[Values], grouping: Grouping | None, earlier: float, workers: Workers
) -> tuple[Outcomes, np.ndarray, np.ndarray | None]:
    """All workers' outcomes interleaved in time, each one's row, and each row's group."""
    own = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    row = own["row"]
    scores = spread_scores(own["below"], own["up to"], draws(own["key"], start=earlier))
    scores[own["missing"]] = np.nan
    time, keys = (row + 0.5) / (row[-1] + 1), grouping.keys[row] if grouping else 0.0 * row
    time, keys, *columns = (
        np.asarray(each, float)
        for each in workers.concatenated([time, keys, scores, own["tail"], own["skew"]])
    )
    starts = np.r_[True, (np.diff(time) != 0) | (np.diff(keys) != 0)]
    order = np.argsort(time, kind="stable")
    outcomes, starts = Outcomes(*(column[order] for column in columns)), starts[order]
    return outcomes, np.cumsum(starts) - 1, keys[order][starts] if grouping else None


def track(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    level: float = 0.9,
    groups: ArrayLike | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> None:
    """Widens `interval` after each outcome that it misses, and narrows it a little after each hit.

    So the intervals keep `level` in the long run, as a series drifts. Each output has one factor,
    and so has the plain sum of `total()`. Other levels and sides get that factor, and more if their
    own misses call for it. That is no guarantee, and it warns when it replaces one, whose intervals
    it starts from. `calibrate` and `conformalize` reset the factors.

    Args:
        model: A calibrated model for regression or counts. If this fails, it stays as it was.
        x: Rows whose outcomes have arrived, in time order and in any form that `fit` takes. Pass
            those that were predicted together in one call: all are judged by the present intervals.
            One of twice the usual length or more, or among the first three, is taken as a history.
        y: Their outcomes. NaN leaves out that output of that row.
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
        batches = new_rows(model, (x, y, None), batch_size, steps, beside=groups)
        grouping = Grouping.of(groups, batches.rows, workers)
        keys, chunks = grouping.known if grouping else None, dict[SparseGPHead, list[Values]]()
        trackers = {head: Tracker(head._state.blocks(), level, keys) for head in heads}
        for head, row, values in outcomes(model, batches, _measure, grouping):
            if values and len(some := np.flatnonzero(~values["missing"].all(1))):
                chunks.setdefault(head, []).append(entries_at(values | {"row": row}, some))
        if not chunks:
            raise ValueError("`track` needs outcomes. Pass y as you would to fit, not all NaN.")
        results = {}
        for head, own in chunks.items():
            found = _in_order(own, grouping, trackers[head].rows, workers)
            results[head._state] = head._state.packed(head._setup(), trackers[head].blocks(*found))
        workers.commit(results, [_REPLACED for head in chunks if trackers[head].replaces_guarantee])
