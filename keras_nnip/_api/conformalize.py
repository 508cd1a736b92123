"""`conformalize`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._api.outcomes import Grouping, outcomes, slim
from keras_nnip._conformal import fit
from keras_nnip._conformal.fit import HeldOut
from keras_nnip._conformal.groups import KEY_LIMIT
from keras_nnip._conformal.guarantees import MOST_GROUPS, in_force
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._core.rows import Rows, row_keys
from keras_nnip._data.batches import Batches
from keras_nnip._data.models import by_head, ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.reader import Labelled
from keras_nnip._data.workers import Workers, together
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.report import make_report
from keras_nnip._novelty.seen import SeenRows


def _measure(labelled: Labelled) -> tuple[Rows, dict[str, tf.Tensor]]:
    view, rows, dist = labelled.head._view, labelled.rows, labelled.distribution()
    unlabelled = row_keys(rows.inputs, rows.target[:, :0], view.wiring.raw)
    found = {"novelty": dist.novelty()[:, 0], "key": rows.key, "input key": unlabelled}
    if rows.target.shape[1]:
        found |= fit.held_out(dist._likelihood, view.outputs).measure(dist, labelled.given)
    return slim(rows), found


def _gathered(
    model: keras.Model,
    batches: Batches,
    grouping: Grouping | None,
    workers: Workers,
    seen: dict[SparseGPHead, SeenRows],
) -> tuple[dict[SparseGPHead, HeldOut], np.ndarray]:
    """One pass: each head's scores, less the rows of any known leak; and the groups' keys."""
    keys, numbers, sizes = _numbered(grouping, workers)
    held_out = {
        head: fit.held_out(head._setup().likelihood, head._view.outputs)(
            head._view.outputs, sizes, head._state.blocks()
        )
        for head in seen
    }
    for head, (values, row, _, _) in outcomes(model, batches, grouping, _measure):
        seen[head].add(values["key"], values["input key"], "score" in values)
        if (kept := seen[head].kept(row, values["key"], values["input key"])).any():
            row, values = row[kept], {name: value[kept] for name, value in values.items()}
            held_out[head].add(row, None if grouping is None else numbers[row], values)
    for each in held_out.values():
        for histogram in each.histograms.values():
            _pool(histogram, workers)
    return held_out, keys


def _numbered(grouping: Grouping | None, workers: Workers) -> list[np.ndarray]:
    """The groups' keys, padded; each row's place among them, from 1; and each one's size."""
    keys, known = grouping or (np.zeros(0), np.zeros(0))
    if len(known) > MOST_GROUPS:
        raise ValueError(
            f"`groups` has {len(known):,} different labels, and a head has room for "
            f"{MOST_GROUPS:,}. Merge the small groups."
        )
    numbers = 1 + np.searchsorted(known, keys)
    sizes = np.asarray(workers.total(np.bincount(numbers, minlength=1 + len(known))))[1:]
    return [np.pad(known, (0, MOST_GROUPS - len(known)), constant_values=KEY_LIMIT), numbers, sizes]


def _pool(histogram: Histogram, workers: Workers) -> None:
    # A last entry of weight 0 carries each worker's stride.
    own = map(np.append, histogram.contents(), (histogram.stride, 0, 0))
    keys, weights, counts = map(np.asarray, workers.concatenated(list(map(tf.constant, own))))
    if len(strides := keys[weights == 0]) > 1 and (real := weights > 0).any():
        histogram.reset(int(strides.max()), (keys[real], weights[real], counts[real]))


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
            be in any form that `fit` takes. Each counts once, unless its weight is 0. Any
            that repeat seen rows more than by chance are left out. If that is most, it raises.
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
        heads = ready_heads(model)
        # A generator is kept, since a leak takes a second pass.
        batches = new_rows(model, (x, y, None), batch_size, steps, beside=groups, once=False)
        grouping = Grouping.of(groups, batches.rows, workers)
        seen = {
            head: SeenRows(
                head._state.blocks()["reference"], not head._setup().likelihood.takes_logits
            )
            for head in heads
        }
        held_out, keys = _gathered(model, batches, grouping, workers, seen)
        if (y is not None or groups is not None) and not any(e.labelled for e in held_out.values()):
            raise ValueError(
                "No head has targets, so there is nothing to guarantee but `p_value`, which has no "
                "groups. Pass y as you would to fit, or leave out both y and `groups`."
            )
        results, reports, warnings = {}, {}, []
        for each_seen in seen.values():
            each_seen.counts = np.asarray(workers.total(each_seen.counts))
        if leaks := {head: held_out[head].rows for head in heads if seen[head].has_leak()}:
            held_out, keys = _gathered(model, batches, grouping, workers, seen)
            warnings += [seen[h].warning(held_out[h].rows, given) for h, given in leaks.items()]
        for head, each in held_out.items():
            blocks, messages = each.blocks(keys)
            results[head._state] = head._state.packed(head._setup(), blocks)
            after = blocks if "conformal" in blocks else head._state.blocks()
            reports[head.name] = make_report(head._state.notes(), *in_force(after))
            warnings += messages
        workers.commit(results, warnings)
    return by_head(reports)
