"""How each row's interval or set did against its target."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._predictive.scoring import EVEN_IN_Z, crps


class Asked(NamedTuple):
    """What the user will ship."""

    level: float
    by_class: bool = False
    errors: tuple[float, ...] = ()
    precisions: tuple[float, ...] = ()


class Judgement(NamedTuple):
    """With a row for each entry. Where that has no known target, it means nothing."""

    score: np.ndarray  # [N], over its known targets
    size: np.ndarray  # [N], the intervals' mean width, or how many classes the set has
    open: np.ndarray  # [N], the share of its intervals or sets that rule nothing out
    tried: np.ndarray  # [N, K] or [N, 1], the weights in coverage
    covered: np.ndarray  # the same shape: how much of those
    rank: np.ndarray  # the same shape: its targets' mid-ranks, or 0
    # For the reliability curve, each [N, any]: stated chances, and how far each came true, or NaN.
    promised: np.ndarray
    happened: np.ndarray
    # Each [N, classes]: the true classes of the sets that were judged, and those sets.
    true: np.ndarray
    sets: np.ndarray


def true_classes(dist: PredictiveNormal, target: np.ndarray) -> np.ndarray:
    """Booleans shaped like `prediction_set`'s, from labels in any form."""
    if dist._multi_label:
        return target > 0.5
    numbers = target.argmax(1)[:, None] if target.shape[1] > 1 else target.round()
    return numbers == np.arange(max(dist._layout.outputs, 2))


def _intervals(dist: PredictiveNormal, target: np.ndarray, level: float, groups: Any) -> Judgement:
    predictive, (least, most), known = dist.predictive(), dist._table("bounds"), ~np.isnan(target)
    interval = partial(dist.interval, side=dist._widest_promise, groups=groups)
    low, high = map(np.asarray, interval(level))
    levels, no_classes = np.arange(1, 10) / 10, np.zeros((len(target), 0), bool)
    others = (map(np.asarray, interval(each)) for each in levels)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.sum(values, 1, where=known) / np.maximum(known.sum(1), 1)

    return Judgement(
        tried=known,
        score=mean(crps(predictive, target, EVEN_IN_Z)),
        size=np.mean(high - low, 1),
        open=np.mean((low <= least) & (most <= high), 1),
        covered=(low <= target) & (target <= high),
        # The mid-rank is `(P(Y < y) + P(Y ≤ y)) / 2`.
        rank=np.where(
            known, special.ndtr(np.asarray(predictive._scores(target), float)).mean(0), 0
        ),
        promised=np.tile(levels, (len(target), 1)),
        happened=np.stack([mean((a <= target) & (target <= b)) for a, b in others], 1),
        true=no_classes,
        sets=no_classes,
    )


def _sets(
    dist: PredictiveNormal, target: np.ndarray, row: np.ndarray, asked: Asked, groups: Any
) -> Judgement:
    likelihood, true = dist._classifier("audit"), true_classes(dist, target)
    logits = tf.cast(dist.predictive().logits_parameter(), tf.float64)
    promised, happened = np.asarray(likelihood.probs(logits)), target
    if likelihood.exclusive:
        likeliest = promised.argmax(1)[:, None]
        promised, happened = (np.take_along_axis(v, likeliest, 1) for v in (promised, true))
    sets = np.asarray(dist.prediction_set(asked.level, groups=groups, by_class=asked.by_class))
    shares = true
    if dist._multi_label:
        # A set with no threshold depends on its whole image, which is not at hand here.
        true = true & bool(dist._table("conformal").rows + dist._table("estimates").rows)
        # Each row that has a label counts once, whatever its length.
        shares = true / np.maximum(np.bincount(row, true.sum(1)), 1)[row, None]
        shares *= len(row) / (row.max() + 1)
    return Judgement(
        tried=shares.sum(1, keepdims=True),
        score=np.ravel(likelihood.negative_log_likelihood(logits, tf.cast(target, tf.float64))),
        size=sets.sum(1),
        open=sets.min(1),
        covered=np.sum(shares * sets, 1, keepdims=True),
        rank=shares.sum(1, keepdims=True) / 2,
        promised=promised,
        happened=happened,
        true=true,
        sets=sets,
    )


def judge(
    dist: PredictiveNormal, target: np.ndarray, row: np.ndarray, asked: Asked, groups: Any
) -> Judgement:
    """`row` is each entry's sequence, and the `target` is NaN where it is not known."""
    if dist._likelihood.takes_logits:
        return _sets(dist, target, row, asked, groups)
    return _intervals(dist, target, asked.level, groups)
