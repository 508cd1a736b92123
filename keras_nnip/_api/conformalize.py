"""`conformalize`: scores held-out rows, and stores the scores' quantiles in each head."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_nnip._api.outcomes import Grouping, outcomes
from keras_nnip._api.weighting import checked_weights, learnt_weights
from keras_nnip._conformal import fit
from keras_nnip._conformal.fit import HeldOut, Strata, Totals, Values, entries_at
from keras_nnip._conformal.groups import KEY_LIMIT
from keras_nnip._conformal.guarantees import MOST_GROUPS, in_force
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._core.rows import row_keys
from keras_nnip._data.models import by_head, ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.reader import Labelled
from keras_nnip._data.streams import is_stream, length_of
from keras_nnip._data.workers import Workers, together
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.report import make_report
from keras_nnip._novelty.seen import SeenRows


def _measure(labelled: Labelled) -> dict[str, tf.Tensor]:
    """Each row's novelty and hashes; and if it has a target, its nonconformity score."""
    view, rows, dist = labelled.head._view, labelled.rows, labelled.distribution()
    unlabelled = row_keys(rows.inputs, rows.target[:, :0], view.wiring.raw)
    found = {"novelty": dist.novelty()[:, 0], "key": rows.key, "input key": unlabelled}
    if rows.target.shape[1]:
        found |= fit.held_out(dist._likelihood, view.outputs).measure(dist, labelled.given)
        floor = rows.target[:, :0] if rows.floor is None else rows.floor
        found |= {"known": ~tf.math.is_nan(rows.target), "censored": tf.math.is_finite(floor)}
    return found


def _scored(
    chunks: Iterator[tuple[SparseGPHead, np.ndarray, Values]],
    strata: dict[SparseGPHead, Strata],
    seen: dict[SparseGPHead, SeenRows],
    workers: Workers,
) -> dict[SparseGPHead, HeldOut]:
    """Each head's scores from one pass, less the rows of weight 0 and those of any known leak."""
    held_out = {}
    for head, own in strata.items():
        kind = fit.held_out(head._setup().likelihood, head._view.outputs)
        held_out[head] = kind(head._view.outputs, own, head._state.blocks())
    for head, row, values in chunks:
        counted = strata[head].weight(row) > 0
        keys = values["key"][counted], values["input key"][counted]
        seen[head].add(*keys, "score" in values)
        if len(kept := np.flatnonzero(counted)[seen[head].kept(row[counted], *keys)]):
            held_out[head].add(row[kept], entries_at(values, kept))
    for each in held_out.values():
        each.totals = Totals._make(map(np.asarray, workers.total(each.totals)))
        for histogram in each.histograms.values():
            _pool(histogram, workers)
    return held_out


def _seen_rows(head: SparseGPHead) -> SeenRows:
    return SeenRows(head._state.blocks()["reference"], not head._setup().likelihood.takes_logits)


def _grouped(grouping: Grouping | None, workers: Workers) -> Strata:
    """The strata of rows with equal weights, in the user's groups if there are any."""
    keys, known = grouping or (np.zeros(0), np.zeros(0))
    if len(known) > MOST_GROUPS:
        raise ValueError(
            f"`groups` has {len(known):,} different labels, and a head has room for "
            f"{MOST_GROUPS:,}. Merge the small groups."
        )
    numbers = 1 + np.searchsorted(known, keys)
    sizes = np.asarray(workers.total(np.bincount(numbers, minlength=1 + len(known))))[1:]
    padded = np.pad(known, (0, MOST_GROUPS - len(known)), constant_values=KEY_LIMIT)
    return Strata(padded, sizes, numbers if grouping else None)


def _weighted(strata: Strata, weights: np.ndarray, learnt: bool, workers: Workers) -> Strata:
    """The same strata with these weights, and each group's largest over all workers."""
    groups = 0 * weights if strata.groups is None else strata.groups[: len(weights)]
    pooled, groups = workers.pooled(np.c_[weights[: len(groups)], groups])[0].T
    largest = np.zeros(1 + len(strata.sizes))
    np.maximum.at(largest, groups.astype(int), pooled)
    largest[0] = largest.max()
    if not largest[0]:
        raise ValueError("`weights` are all 0, which leaves no rows. Give some a positive weight.")
    unequal = not np.isin(pooled, (0, largest[0])).all()
    return strata._replace(weights=weights, largest=largest, are_unequal=unequal, are_learnt=learnt)


def _pool(histogram: Histogram, workers: Workers) -> None:
    """Gives the histogram all workers' scores."""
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
    groups: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    population: Any = None,
    batch_size: int | None = None,
    steps: int | None = None,
) -> Any:
    """Makes intervals, sets, `accept`, `select` and `p_value` guarantees, and returns `report`.

    They hold at any level, for new rows that are drawn as these were, or in the other mix that
    `weights` describes. Any other shift voids them, and so does ordered data. It replaces what an
    earlier `conformalize` or `track` did, and lasts until the next `calibrate`, `update` or change
    of weights.

    Args:
        model: A calibrated model. If this fails, it stays as it was.
        x: Rows that nothing else has seen: not training, early stopping or `calibrate`. They may
            be in any form that `fit` takes. Each counts once, unless its weight is 0. Any
            that repeat seen rows more than by chance are left out. If that is most, it raises.
        y: Their targets. Without any, it sets only `p_value` and leaves the rest. NaN leaves out
            that output of that row. Censored targets guarantee only `interval(side="lower")`.
        groups: An integer or a string for each row, in the order in which the rows come.
        weights: For each row, how much likelier such a row is among those to come, up to a factor.
        population: Unlabelled inputs like those to come, from which to learn the weights. The
            levels are then estimates. It raises if some lie where no held-out row does.
        batch_size: For arrays.
        steps: The most batches to take. Endless data needs it.

    >>> new = np.random.default_rng(1).normal(size=(99, 3))
    >>> summary = conformalize(calibrated_model, new, np.sin(new[:, 0]))
    >>> summary.guarantee, summary.conformal_rows
    ('conformal', 99)
    """
    with together(model) as workers:
        heads = ready_heads(model)
        if weights is not None and population is not None:
            raise ValueError("Pass either `weights`, or a `population` to learn them from.")
        workers.meet(f"weights {weights is None} {population is None}")
        beside = [each for each in (groups, weights) if each is not None] or None
        # A generator is kept, since a leak or a population takes a second pass.
        batches = new_rows(model, (x, y, None), batch_size, steps, beside=beside, once=False)
        grouping = Grouping.of(groups, batches.rows, workers)
        strata = dict.fromkeys(heads, _grouped(grouping, workers))
        given = None if weights is None else checked_weights(weights, batches.rows)
        found = {} if given is None else dict.fromkeys(heads, given)
        if population is not None:
            # `steps` are for x, and for a population only if that may be endless.
            steps = steps if is_stream(population) and length_of(population)[0] is None else None
            others = new_rows(model, (population, None, None), batch_size, steps, labelled=False)
            found = learnt_weights(model, x, batches, others, workers)
        strata |= {h: _weighted(strata[h], w, weights is None, workers) for h, w in found.items()}
        one_pass = partial(outcomes, model, batches, _measure, grouping, given)
        seen = {head: _seen_rows(head) for head in heads}
        held_out = _scored(one_pass(), strata, seen, workers)
        if (y is not None or groups is not None) and not any(e.labelled for e in held_out.values()):
            raise ValueError(
                "No head has targets, so there is nothing to guarantee but `p_value`, which has no "
                "groups. Pass y as you would to fit, or leave out both y and `groups`."
            )
        results, reports, warnings = {}, {}, []
        for each_seen in seen.values():
            each_seen.counts = np.asarray(workers.total(each_seen.counts))
        if leaks := {head: held_out[head].totals.rows for head in heads if seen[head].has_leak()}:
            held_out = _scored(one_pass(), strata, seen, workers)  # now without the leaked rows
            warnings += [seen[h].warning(held_out[h].totals.rows, n) for h, n in leaks.items()]
        for head, each in held_out.items():
            blocks, messages = each.blocks()
            results[head._state] = head._state.packed(head._setup(), blocks)
            after = blocks if "conformal" in blocks else head._state.blocks()
            reports[head.name] = make_report(head._state.notes(), in_force(after))
            warnings += messages
        workers.commit(results, warnings)
    return by_head(reports)
