"""Adaptive intervals, after Gibbs and Candès (2021): `log factor += rate (miss - (1 - level))`.

Their bound is on the misses of the intervals that were issued. So the rows of one call are all
judged by the factor that it found, and make one step together. A call that is several times as long
as usual is a history, and is cut into as many steps. So are the first few, before any is usual.

First come the blocks and how an interval reads them, and then the `Tracker` that updates them.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.groups import KEY_LIMIT, place_among
from keras_nnip._conformal.nonconformity import SIDES, earlier_copies, side_scores
from keras_nnip._core.devices import on_cpu
from keras_nnip._core.layout import Blocks
from keras_nnip._core.types import Array
from keras_nnip._likelihoods.johnson_su import LEAST_TAIL, unwarp, warp

# The two-sided levels at whose normal scores a margin is kept, for each side.
MARGIN_LEVELS = np.array([0, 0.2, 0.5, 0.8, 0.9, 0.95, 0.99, 0.998])
# A call's length counts as usual once this many calls have reached it.
LONGEST_CALLS = 3
RATE = 0.02  # of one row
_LARGEST_RATE = 0.8  # of all the rows of one step, which may share a shock
# Where no outcome can miss, the factor would otherwise shrink without end.
LEAST_FACTOR = 0.01
# A group has few outcomes, so its `n`-th has the rate `_GAIN / (n + _DELAY)`, until that is `RATE`.
# A rate that falls so makes the factor a running estimate of a quantile (Robbins and Monro, 1951).
_GAIN, _DELAY = 5.0, 10
# With each call, what is left of the lengths of earlier ones. Stragglers must not soon undo them.
_REMEMBERED = 0.998
_MOST_STEPS = 4096
_LARGEST_SCORE = 40.0


class Margins(NamedTuple):
    """What other levels and sides add to their normal scores, beyond the tracked level's factor."""

    scores: Array  # [L], ascending normal scores
    extra: Array  # [K + 1, SIDES, L], added to those

    def at(self, score: Array, side: int, outputs: Array) -> tf.Tensor:
        """The margin at a normal score: linear between the kept scores, and constant beyond."""
        extra, starts = tf.gather(self.extra[:, side], outputs), self.scores[:-1]
        beyond = tf.cast(score, tf.float64)[..., None] - starts
        passed = tf.clip_by_value(tf.math.divide_no_nan(beyond, self.scores[1:] - starts), 0, 1)
        return extra[..., 0] + tf.reduce_sum(passed * (extra[..., 1:] - extra[..., :-1]), -1)


class Tracking(NamedTuple):
    """The factors for all rows. They replace a guarantee in every interval but the sum's."""

    rows: Array  # [], how many outcomes have arrived
    lengths: Array  # [LONGEST_CALLS], ascending: the rows of the longest recent calls
    log_factors: Array  # [K + 1]: on the scale of `predictive()`, and last on that of the plain sum
    margins: Margins


class TrackedGroups(NamedTuple):
    """The factors for each group of rows. A group with no outcomes takes the overall ones."""

    keys: Array  # [G], ascending: the labels' keys, and then a number above any key
    rows: Array  # [G]
    lengths: Array  # [G, LONGEST_CALLS]
    log_factors: Array  # [G, K + 1]
    margins: Margins  # shared, since a group has too few outcomes to show its tails

    def with_groups(self, keys: np.ndarray) -> "TrackedGroups":
        """A copy in NumPy arrays, which also has a place for each of `keys`."""
        used, (room, width) = np.asarray(self.rows) > 0, self.log_factors.shape
        old_keys, *old = (np.asarray(each)[used] for each in self[:-1])
        if len(keys := np.union1d(old_keys, keys)) > room:
            raise ValueError(
                f"`track` would then follow {len(keys):,} groups, and a head with {width - 1:,} "
                f"outputs has room for {room:,}. Merge some groups. `calibrate` and `conformalize` "
                "forget those that it has followed so far."
            )
        keys = np.pad(keys, (0, room - len(keys)), constant_values=KEY_LIMIT)
        new = np.zeros(room), np.zeros((room, LONGEST_CALLS)), np.zeros((room, width))
        for array, values in zip(new, old, strict=True):
            array[np.searchsorted(keys, old_keys)] = values
        return TrackedGroups(keys, *new, self.margins)

    def find(self, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each key's place, and whether its group has factors of its own."""
        place, known = place_among(self.keys, keys)
        return place, known & (tf.gather(self.rows, place) > 0)

    def has_groups(self) -> tf.Tensor:
        return tf.reduce_any(self.rows > 0)

    def has_new(self, keys: tf.Tensor) -> tf.Tensor:
        """Whether some groups are tracked, but not all of those with these keys."""
        return self.has_groups() & ~tf.reduce_all(self.find(keys)[1])


def log_factor(
    overall: Tracking, groups: TrackedGroups, outputs: Array, keys: tf.Tensor | None
) -> tf.Tensor:
    """The log factor on each output's scale: its group's own if there is one, else the overall."""
    shared = tf.gather(overall.log_factors, outputs)
    if keys is None:
        return shared
    (place, known), flat = groups.find(keys), tf.reshape(groups.log_factors, [-1])
    own = tf.gather(flat, place * groups.log_factors.shape[1] + tf.cast(outputs, place.dtype))
    return tf.where(known, own, shared)


def margin(
    overall: Tracking,
    groups: TrackedGroups,
    z: Array,
    side: int,
    outputs: Array,
    keys: tf.Tensor | None,
) -> tf.Tensor:
    """The margin on the normal score `z`: the groups' for a tracked group, else the overall."""
    shared = overall.margins.at(z, side, outputs)
    if keys is None:
        return shared
    return tf.where(groups.find(keys)[1], groups.margins.at(z, side, outputs), shared)


class Outcomes(NamedTuple):
    """Normal scores `[N, K + 1]` under the untracked distributions, and each one's tail and skew.

    A score is NaN where the outcome is missing, and then moves nothing.
    """

    score: np.ndarray
    tail: np.ndarray
    skew: np.ndarray

    def _error(self, score: np.ndarray) -> np.ndarray:
        """The error that has this normal score, in units of the distribution's scale."""
        score = np.clip(score, -_LARGEST_SCORE, _LARGEST_SCORE)
        return np.asarray(warp(score, 1, np.maximum(self.tail, LEAST_TAIL), self.skew))

    def log_factor(self, limit: float) -> np.ndarray:
        """The least log factor on the scale with which `Φ(±limit)` holds each outcome."""
        end = self._error(np.copysign(limit, self.score))
        return np.log(np.maximum(self._error(self.score) / end, LEAST_FACTOR / 2))

    def rescaled(self, log_factors: np.ndarray) -> np.ndarray:
        """The scores under distributions with these factors on their scales."""
        tail, factors = np.maximum(self.tail, LEAST_TAIL), np.exp(log_factors)
        return np.asarray(unwarp(self._error(self.score), factors, tail, self.skew)[0])


class _Steps(NamedTuple):
    """One call's entries, cut into steps. Each series has its own factors, and its own steps."""

    series: np.ndarray  # [N]
    step: np.ndarray  # [N], counted in its own series
    rate: np.ndarray  # [N]

    @classmethod
    def of(
        cls, row: np.ndarray, series: np.ndarray, longest: np.ndarray, rates: np.ndarray
    ) -> "_Steps":
        """The steps, from each row's `series` and rate. A sequence's entries share their row's."""
        lengths = np.bincount(series)[series]
        steps = np.clip(lengths // np.maximum(longest[series, 0], 1), 1, _MOST_STEPS).astype(int)
        step = earlier_copies(series) * steps // lengths
        together = np.unique(series * _MOST_STEPS + step, return_inverse=True)[1]
        rates = rates * np.minimum(1, _LARGEST_RATE / np.bincount(together, rates))[together]
        return cls(series[row], step[row], (rates / np.bincount(row))[row])

    def in_turn(self) -> Iterator[np.ndarray]:
        """Yields the entries of each step, in time order."""
        order = np.argsort(self.step, kind="stable")
        yield from np.split(order, np.flatnonzero(np.diff(self.step[order])) + 1)

    def follow(self, logs: np.ndarray, needed: np.ndarray, level: float) -> np.ndarray:
        """Moves each series' log factors, and returns those by which each entry was judged."""
        issued = np.empty_like(needed)
        for entries in self.in_turn():
            series = self.series[entries]
            issued[entries] = logs[series]
            missed, known = needed[entries] > logs[series], ~np.isnan(needed[entries])
            np.add.at(logs, series, self.rate[entries, None] * (missed - known * (1 - level)))
            logs[series] = np.maximum(logs[series], np.log(LEAST_FACTOR))
        return issued


def _count(series: np.ndarray, rows: np.ndarray, longest: np.ndarray) -> None:
    """Adds a call to each of its series' number of rows, and to their longest calls."""
    own, lengths = np.unique(series, return_counts=True)
    rows[own] += lengths
    longest[own] = np.sort(np.c_[_REMEMBERED * longest[own], lengths])[:, 1:]


class Tracker:
    """One head's factors and margins at one `level`, as arrays."""

    def __init__(self, blocks: Blocks, level: float, keys: np.ndarray | None) -> None:
        """Raises if there is no room for the groups with these `keys`."""
        self._level, self._limit = level, float(special.ndtri((1 + level) / 2))
        self._scores = special.ndtri((1 + MARGIN_LEVELS) / 2)
        self._tracked = 1 + np.argmin(np.abs(self._scores[1:] - self._limit))
        self._scores[self._tracked] = self._limit
        one_sided = special.ndtr(self._scores)
        self._levels = np.stack([2 * one_sided - 1, one_sided, one_sided])  # [SIDES, L]
        self._overall, self._promised = blocks["tracking"], np.zeros(0)
        self.rows = float(self._overall.rows)
        self.replaces_guarantee = not self.rows and bool(blocks["conformal"].rows)
        if self.replaces_guarantee:
            self._conformal = blocks["conformal"]
            self._promised = np.setdiff1d(self._conformal.groups, KEY_LIMIT)
        keys = self._promised if keys is None else np.union1d(keys, self._promised)
        self._groups = blocks["tracked_groups"].with_groups(keys)

    def _at_our_scores(self, margins: Margins) -> np.ndarray:
        """The margins at this level's scores, since an earlier call may have had another level."""
        scores, extra = map(np.asarray, margins)
        if np.array_equal(scores, self._scores) or not extra.any():
            return extra.copy()
        return np.apply_along_axis(lambda each: np.interp(self._scores, scores, each), -1, extra)

    def _tidied(self, extra: np.ndarray) -> Margins:
        """The margins, made to only widen, to spare the tracked interval, and to stay nested."""
        limits, lower = self._scores + np.maximum(extra, 0), slice(self._tracked + 1)
        limits[:, 0, lower] = np.minimum(limits[:, 0, lower], self._limit)
        return Margins(self._scores, np.maximum.accumulate(limits, -1) - self._scores)

    def _followed(self, margins: Margins, scores: np.ndarray, steps: _Steps) -> Margins:
        """The margins after these steps. They move as factors do, and faster in the far tail."""
        extra = self._at_our_scores(margins)
        needed, pace = side_scores(scores)[..., None], np.hypot(1, self._scores)
        for entries in steps.in_turn():
            rate = steps.rate[entries]
            missed = np.einsum("n,n...->...", rate, needed[entries] > self._scores + extra)
            due = (rate @ ~np.isnan(scores[entries]))[:, None, None] * (1 - self._levels)
            extra = self._tidied(extra + pace * (missed - due)).extra
        return Margins(self._scores, extra)

    def _like_guarantee(
        self, shape: Outcomes, keys: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log factors and the margins that give about the guarantee's intervals.

        A group with too few held-out rows gets NaN. The margins are the median over the groups.
        """
        slots = np.arange(shape.tail.size * len(SIDES)).reshape(-1, len(SIDES)).T
        limits = self._conformal.at(self._levels.T[:, None, :, None], slots, keys).numpy()
        limits = np.where(np.isfinite(limits), limits, np.nan)  # [L, groups, SIDES, K + 1]
        up, down = (shape._replace(score=sign * limits) for sign in (1, -1))
        logs = np.maximum(up.log_factor(self._limit), down.log_factor(self._limit))
        logs = np.maximum(logs[self._tracked, :, :1], np.log(LEAST_FACTOR))
        above, below = up.rescaled(logs), -down.rescaled(logs)
        needed = np.stack([np.maximum(above, below)[:, :, 0], above[:, :, 1], below[:, :, 2]])
        usual = np.ma.median(np.ma.masked_invalid(needed), 2).filled(0).transpose(2, 0, 1)
        return logs[:, 0], self._tidied(usual - self._scores).extra

    def _start_from_guarantee(self, outcomes: Outcomes) -> None:
        shape = Outcomes._make(np.median(each, 0) for each in outcomes)
        logs, extra = self._like_guarantee(shape, None)
        margins = Margins(self._scores, extra)
        self._overall = self._overall._replace(log_factors=np.nan_to_num(logs[0]), margins=margins)
        if len(self._promised):
            logs, extra = self._like_guarantee(shape, self._promised[:, None, None])
            known, groups = np.isfinite(logs).all(1), self._groups
            places = np.searchsorted(groups.keys, self._promised[known])
            groups.log_factors[places] = logs[known]
            groups.rows[places] = float(self._conformal.rows) / len(self._promised)
            self._groups = groups._replace(margins=Margins(self._scores, extra))

    @on_cpu
    def blocks(self, outcomes: Outcomes, row: np.ndarray, keys: np.ndarray | None) -> Blocks:
        """The blocks after these outcomes. `row` counts up from 0, and indexes `keys`."""
        if self.replaces_guarantee:
            self._start_from_guarantee(outcomes)
        needed, before, groups = outcomes.log_factor(self._limit), self._overall, self._groups
        # Overall, all rows are one series.
        rows, longest, logs = (np.array(each, float)[None] for each in before[:-1])
        series = np.zeros(row[-1] + 1, int)
        steps = _Steps.of(row, series, longest, np.full(len(series), RATE))
        issued = steps.follow(logs, needed, self._level)
        margins = self._followed(before.margins, outcomes.rescaled(issued), steps)
        _count(series, rows, longest)
        found: dict[str, object] = {"tracking": Tracking(rows[0], longest[0], logs[0], margins)}
        if keys is not None:
            series = np.searchsorted(groups.keys, keys)
            own, first = np.unique(series[row], return_index=True)
            new = groups.rows[own] == 0
            groups.log_factors[own[new]] = issued[first[new]]
            seen = groups.rows[series] + earlier_copies(series)
            rates = np.maximum(_GAIN / (seen + _DELAY), RATE)
            own_steps = _Steps.of(row, series, groups.lengths, rates)
            scores = outcomes.rescaled(own_steps.follow(groups.log_factors, needed, self._level))
            margins = self._followed(groups.margins, scores, steps)
            _count(series, groups.rows, groups.lengths)
            found["tracked_groups"] = groups._replace(margins=margins)
        elif groups.rows.any():  # Rows of no group speak for all of them.
            groups.log_factors[groups.rows > 0] += logs[0] - np.asarray(before.log_factors)
            found["tracked_groups"] = groups
        return found
