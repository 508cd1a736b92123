"""`conformalize`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._api.outcomes import outcomes, slim
from keras_nnip._conformal.fit import HeldOut
from keras_nnip._conformal.groups import KEY_LIMIT, group_keys, wrong_count
from keras_nnip._conformal.guarantees import MOST_GROUPS, in_force
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import by_head, ready_heads
from keras_nnip._data.reader import Labelled
from keras_nnip._data.workers import Workers, together
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.report import make_report


def _measure(labelled: Labelled) -> tuple[Rows, dict[str, tf.Tensor]]:
    view, rows, dist = labelled.head._view, labelled.rows, labelled.distribution()
    unlabelled = row_keys(rows.inputs, rows.target[:, :0], view.wiring.raw)
    found = {"novelty": dist.novelty()[:, 0], "key": rows.key, "input key": unlabelled}
    if rows.target.shape[1]:
        found |= dist._likelihood.held_out(view.outputs).measure(dist, rows.target)
    return slim(rows), found


def _gatherer(head: SparseGPHead) -> HeldOut:
    outputs = head._view.outputs
    return head._setup().likelihood.held_out(outputs)(outputs, head._state.blocks()["reference"])


def _numbered(groups: Any, rows: int | None, workers: Workers) -> tuple[np.ndarray, np.ndarray]:
    """The keys of all workers' groups, padded, and each row's place among them, from 1."""
    keys = np.zeros(0) if groups is None else group_keys(groups).numpy()
    if groups is not None and (keys.ndim != 1 or rows not in (None, len(keys))):
        raise wrong_count(keys.shape, rows)
    (known,) = workers.concatenated([tf.constant(np.append(np.unique(keys), KEY_LIMIT))])
    known = np.unique(known)[:-1]
    if len(known) > MOST_GROUPS:
        raise ValueError(
            f"`groups` has {len(known):,} different labels, and a head has room for "
            f"{MOST_GROUPS:,}. Merge the small groups."
        )
    padded = np.pad(known, (0, MOST_GROUPS - len(known)), constant_values=KEY_LIMIT)
    return padded, 1 + np.searchsorted(known, keys)


def _pooled(histogram: Histogram, workers: Workers) -> Histogram:
    # A last entry of weight 0 carries each worker's stride.
    own = map(np.append, histogram.contents(), (histogram.stride, 0, 0))
    keys, weights, counts = map(np.asarray, workers.concatenated(list(map(tf.constant, own))))
    if len(strides := keys[weights == 0]) == 1:
        return histogram
    pooled = Histogram(int(strides.max()))
    pooled.include(*(each[weights > 0] for each in (keys, weights, counts)))
    return pooled


def conformalize(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    groups: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> Any:
    """Makes `interval`, `prediction_set`, `accept` and `p_value` guarantees, and returns `report`.

    They hold at any level, for new rows that are drawn as these were. Shifted or ordered data voids
    them. It replaces what an earlier `conformalize` or `track` did, and lasts until the next
    `calibrate`, `update` or change of weights.

    Args:
        model: A calibrated model. If this fails, it stays as it was.
        x: Rows that nothing else has seen: not training, early stopping or `calibrate`. They may
            be in any form that `fit` takes. Each counts once, unless its weight is 0.
        y: Their targets. Without any, it sets only `p_value` and leaves the rest.
        groups: An integer or a string for each row, in the order in which the rows come.
        batch_size: For arrays.
        steps: The most batches to take. Endless data needs it.

    >>> new = np.random.default_rng(1).normal(size=(99, 3))
    >>> summary = conformalize(calibrated_model, new, np.sin(new[:, 0]))
    >>> summary.guarantee, summary.conformal_rows
    ('conformal', 99)
    """
    with together(model) as workers:
        held_out = {head: _gatherer(head) for head in ready_heads(model)}
        batches = Batches.for_calibrated(model, (x, y, None), batch_size, steps)
        (keys, numbers), read = _numbered(groups, batches.rows, workers), 0
        for head, (values, row, read, _) in outcomes(model, batches, _measure):
            if groups is not None and read > len(numbers):
                raise wrong_count(numbers.shape, None)
            held_out[head].add(row, None if groups is None else numbers[row], values)
        if groups is not None and batches.rows is None and read != len(numbers):
            raise wrong_count(numbers.shape, read)
        if (y is not None or groups is not None) and not any(e.labelled for e in held_out.values()):
            raise ValueError(
                "No head has targets, so there is nothing to guarantee but `p_value`, which has no "
                "groups. Pass y as you would to fit, or leave out both y and `groups`."
            )
        results, reports, warnings = {}, {}, []
        for head, each in held_out.items():
            each.histograms = {name: _pooled(t, workers) for name, t in each.histograms.items()}
            each.repeats = np.asarray(workers.total(each.repeats))
            blocks, messages = each.blocks(keys)
            results[head._state] = head._state.packed(head._setup(), blocks)
            after = blocks if "conformal" in blocks else head._state.blocks()
            reports[head.name] = make_report(head._state.notes(), *in_force(after))
            warnings += messages
        workers.commit(results, warnings)
    return by_head(reports)
