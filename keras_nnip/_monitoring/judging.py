"""How each row's interval or set did against its target."""

from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._predictive.scoring import EVEN_IN_Z, crps


class Asked(NamedTuple):
    """The arguments of `audit` that say which intervals, sets and decisions to judge."""

    level: float
    by_class: bool
    errors: tuple[float, ...]
    precisions: tuple[float, ...]


class Entries(NamedTuple):
    """A head's answers on a chunk of the data. Each position in time or space is one entry."""

    dist: PredictiveNormal
    target: np.ndarray  # [N, any], NaN where it is unknown or the entry is not `finite`
    row: np.ndarray  # [N], the sequence or image that the entry belongs to, counted from 0
    segment: np.ndarray | None  # [N], that row's label in `by`
    finite: np.ndarray  # [N], whether the model's answer is free of NaN and infinity
    scored: np.ndarray  # [N], whether the entry is finite and has a target


class Judgement(NamedTuple):
    """Arrays with a row for each entry. The row of an entry that is not scored means nothing."""

    score: np.ndarray  # [N], the mean CRPS or NLL of the known targets
    size: np.ndarray  # [N], the intervals' mean width, or how many classes the set has
    open: np.ndarray  # [N], the share of the intervals or sets that rule nothing out
    tried: np.ndarray  # [N, K] or [N, 1], each target's weight in the coverage
    covered: np.ndarray  # like `tried`: the part of that weight which the interval or set holds
    rank: np.ndarray  # like `tried`: each target's mid-rank in the forecast, or 0 if it is unknown
    promised: np.ndarray  # [N, any], the stated probabilities, for the reliability curve
    happened: np.ndarray  # like `promised`: how far each came true, or NaN
    true: np.ndarray  # [N, classes], the true classes, where the set is judged
    sets: np.ndarray  # [N, classes]


def share(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def true_classes(dist: PredictiveNormal, target: np.ndarray) -> np.ndarray:
    """Turns labels of any form into booleans in the shape of `prediction_set`'s result."""
    if dist._multi_label:
        return target > 0.5
    numbers = target.argmax(1)[:, None] if target.shape[1] > 1 else target.round()
    return numbers == np.arange(max(dist._layout.outputs, 2))


def judge_intervals(entries: Entries, asked: Asked, groups: np.ndarray | None) -> Judgement:
    dist, target = entries.dist, entries.target
    predictive, (least, most), known = dist.predictive(), dist._table("bounds"), ~np.isnan(target)
    interval = partial(dist.interval, side=dist._widest_promise, groups=groups)
    low, high = map(np.asarray, interval(asked.level))
    levels, no_classes = np.arange(1, 10) / 10, np.zeros((len(target), 0), bool)
    others = (map(np.asarray, interval(each)) for each in levels)
    # The mid-rank is `(P(Y < y) + P(Y ≤ y)) / 2`.
    mid_rank = special.ndtr(np.asarray(predictive._scores(target), float)).mean(0)

    def mean(values: np.ndarray) -> np.ndarray:
        return np.sum(values, 1, where=known) / np.maximum(known.sum(1), 1)

    return Judgement(
        score=mean(crps(predictive, target, EVEN_IN_Z)),
        size=np.mean(high - low, 1),
        open=np.mean((low <= least) & (most <= high), 1),
        tried=known,
        covered=(low <= target) & (target <= high),
        rank=np.where(known, mid_rank, 0),
        promised=np.tile(levels, (len(target), 1)),
        happened=np.stack([mean((a <= target) & (target <= b)) for a, b in others], 1),
        true=no_classes,
        sets=no_classes,
    )


def judge_sets(entries: Entries, asked: Asked, groups: np.ndarray | None) -> Judgement:
    dist, target, row = entries.dist, entries.target, entries.row
    likelihood, true = dist._classifier("audit"), true_classes(dist, target)
    logits = tf.cast(dist.predictive().logits_parameter(), tf.float64)
    promised, happened = np.asarray(likelihood.probs(logits)), target
    if likelihood.exclusive:
        likeliest = promised.argmax(1)[:, None]
        promised, happened = (np.take_along_axis(v, likeliest, 1) for v in (promised, true))
    sets = np.asarray(dist.prediction_set(asked.level, groups=groups, by_class=asked.by_class))
    weights = true
    if dist._multi_label:
        # A set with no threshold depends on its whole image, which is not at hand here.
        true = true & bool(dist._table("conformal").rows + dist._table("estimates").rows)
        # Each row that has a label counts once, whatever its length.
        weights = true / np.maximum(np.bincount(row, true.sum(1)), 1)[row, None]
        weights *= len(row) / (row.max() + 1)
    return Judgement(
        score=np.ravel(likelihood.negative_log_likelihood(logits, tf.cast(target, tf.float64))),
        size=sets.sum(1),
        open=sets.min(1),
        tried=weights.sum(1, keepdims=True),
        covered=np.sum(weights * sets, 1, keepdims=True),
        rank=weights.sum(1, keepdims=True) / 2,
        promised=promised,
        happened=happened,
        true=true,
        sets=sets,
    )
