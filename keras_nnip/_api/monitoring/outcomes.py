"""The half of `audit` that judges the model's answers: flags, coverage and scores, by segment."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
from scipy import special

from keras_nnip._drift import two_sample
from keras_nnip._gp.problem import Setup
from keras_nnip._layer.audit import FLAG_LEVEL, Segment
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._page.evidence import Point, Trial
from keras_nnip._page.text import label_text
from keras_nnip._page.verdict import WARNING_LEVEL, tolerance
from keras_nnip._warnings import UncertaintyWarning

_LEAST_OFFSET = 0.3  # in sd. It costs a 90% interval 1.5 points.
# A rare count's sd is many times its mean, so its total is judged too, from this share on.
_LEAST_EXCESS = 0.1
# Error bars that only training rows have set count as checked on this many rows.
_LEAST_CALIBRATION_ROWS = 100
_SEGMENTS_NAMED = 5
_BINS, _LEAST_IN_BIN = 10, 10  # of the reliability curve
# The sums that are kept for each segment.
_ROWS, _POSITIONS, _FLAGGED, _BROKEN, _SCORED, _TRIED, _SCORE, _SIZE, _OPEN, _COVERED = range(10)


def _segment(sums: np.ndarray) -> Segment:
    coverage = float(sums[_COVERED] / sums[_TRIED]) if sums[_TRIED] else None
    score = float(sums[_SCORE] / sums[_SCORED]) if sums[_SCORED] else None
    flagged = float(sums[_FLAGGED] / sums[_POSITIONS])
    return Segment(round(sums[_ROWS]), flagged, coverage, score)


class OutcomeSums:
    """Sums for each segment. `checked` is how many held-out rows set the error bars' size."""

    def __init__(self, setup: Setup, level: float, checked: int) -> None:
        self._setup, self._level, self._checked = setup, level, checked
        self._sums: dict[Hashable, np.ndarray] = {}
        self._total, self._labelled = np.zeros(()), False
        self._by_output = np.zeros((2, 1))  # the sums of what was covered, and of the mid-ranks
        self._counts = np.zeros(3)  # the sums of the counts, of their means, and of squared errors
        self._bins = np.zeros((3, _BINS))  # the sums of the promises, of what happened, and of 1

    def _judged(
        self, dist: Any, target: np.ndarray, row: np.ndarray, groups: Any, scored: np.ndarray
    ) -> list[np.ndarray]:
        """The columns from `_TRIED` on. It adds to the sums that are not kept by segment."""
        likelihood = self._setup.likelihood
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UncertaintyWarning)  # The audit has its own words.
            judged = likelihood.judge(self._setup, dist, target, row, self._level, groups)
            promises = likelihood.promises(dist, target, groups)
        *columns, covered, rank = judged
        self._by_output = self._by_output + np.sum([covered[scored], rank[scored]], 1)
        if likelihood.counts:
            found, mean = (
                np.sum(each, 1)[scored] for each in (target, dist.predictive().mean().numpy())
            )
            errors = np.bincount(row[scored], found - mean)
            self._counts += found.sum(), mean.sum(), errors @ errors
        promised, happened = (each[scored].ravel() for each in promises)
        place = np.minimum(_BINS * promised + 1e-6, _BINS - 1).astype(int)
        self._bins += [np.bincount(place, each, _BINS) for each in (promised, happened, None)]
        return [*columns, covered.mean(1)]

    def add(
        self,
        dist: PredictiveNormal,
        target: np.ndarray,
        row: np.ndarray,
        labels: np.ndarray | None,
        grouped: bool,
    ) -> None:
        """Each position is in the sequence `row`, from 0. The arrays have an entry for each."""
        p_value = np.asarray(dist.p_value())[:, 0]
        sound = np.isfinite(np.asarray(dist.mean()) + np.asarray(dist.novelty())).all(1)
        flagged = ~sound | (p_value <= FLAG_LEVEL)
        values = [1 / np.bincount(row)[row], np.ones(len(sound)), flagged, ~sound]
        scored = sound & np.isfinite(target).all(1) & bool(target.shape[1])
        judged = (_COVERED - _SCORED) * [scored]
        if target.shape[1]:
            self._labelled = True
            judged = self._judged(dist, target, row, labels if grouped else None, scored)
        table = np.column_stack([*values, scored, *judged]).astype(float)
        table[~scored, _SCORED:] = 0
        places: dict[Hashable, list[int]] = {}
        for i, label in enumerate([] if labels is None else labels):
            places.setdefault(label, []).append(i)
        self._total = self._total + table.sum(0)
        for label, rows in places.items():
            self._sums[label] = self._sums.get(label, 0) + table[rows].sum(0)

    @property
    def overall(self) -> Segment:
        return _segment(self._total)

    @property
    def segments(self) -> dict[Hashable, Segment]:
        labels = sorted(self._sums, key=lambda s: (type(s).__name__, "" if s is None else s))
        return {label: _segment(self._sums[label]) for label in labels}

    @property
    def output_coverages(self) -> tuple[float, ...]:
        """Each one's, if there are several."""
        covered, tried = self._by_output[0], self._total[_TRIED]
        return tuple((covered / tried).tolist()) if tried and len(covered) > 1 else ()

    @property
    def trials(self) -> tuple[Trial, ...]:
        """Overall, and then by segment."""
        return tuple(
            Trial(float(self._sizes(s)[1]), *(s[[_SIZE, _OPEN]] / max(s[_SCORED], 1)).tolist())
            for s in [self._total, *(self._sums[label] for label in self.segments)]
        )

    @property
    def curve(self) -> tuple[Point, ...]:
        rows = self._total[_SCORED] * self._total[_ROWS] / self._total[_POSITIONS]
        return tuple(
            Point(promised / count, happened / count, min(count, float(rows)))
            for promised, happened, count in self._bins.T.tolist()
            if count >= _LEAST_IN_BIN
        )

    def _sizes(self, sums: np.ndarray) -> tuple[float, float]:
        """How many independent rows set the error bars, and how many have tried them."""
        length = sums[_POSITIONS] / sums[_ROWS]
        tried = sums[_TRIED] or sums[_SCORED]
        return max(self._checked / length, _LEAST_CALIBRATION_ROWS), tried / length

    def _too_few(self, coverage: float | None, sums: np.ndarray, tests: int) -> bool:
        if coverage is None or coverage > self._level - tolerance(self._level):
            return False
        misses = np.array(1 - self._level), np.array(1 - coverage)
        return bool(two_sample.excess_p_value(*misses, *self._sizes(sums)) * tests < WARNING_LEVEL)

    def _offsets(self) -> list[str]:
        """Under a right forecast the mid-ranks have mean 1/2, and a variance of at most 1/12."""
        ranks, (m, n) = self._by_output[1] / self._total[_SCORED], self._sizes(self._total)
        remedy = "Check their units, or train and calibrate on recent rows."
        found, expected, squares = self._counts
        chance = -special.ndtri(WARNING_LEVEL / 2) * np.sqrt(squares * (1 + n / m))
        if abs(found - expected) > max(chance, _LEAST_EXCESS * expected):
            totals = f"{found:,.0f}, where {expected:,.0f} were expected"
            return [f"The targets total {totals}. {remedy}"]
        worst = int(np.argmax(np.abs(ranks - 0.5)))
        score = abs(ranks[worst] - 0.5) / np.sqrt((1 / m + 1 / n) / 12)
        size = abs(np.sqrt(2) * special.ndtri(np.clip(ranks[worst], 1e-3, 1 - 1e-3)))
        if 2 * special.ndtr(-score) * len(ranks) >= WARNING_LEVEL or size < _LEAST_OFFSET:
            return []
        return [
            f"The targets{f' of output {worst}' * (len(ranks) > 1)} lie "
            f"{'above' if ranks[worst] > 0.5 else 'below'} the predictions, by "
            f"{'about' if size < 4 else 'more than'} {min(size, 4):.1f} sd. {remedy}"
        ]

    def warnings(self) -> list[str]:
        sums, found, outputs = self._total, [], self.output_coverages
        hold = f"{100 * self._level:g}% {self._setup.likelihood.regions} hold only"
        remedy = "Calibrate or conformalize on recent rows."
        if sums[_BROKEN]:
            found += [
                f"{sums[_BROKEN]:,.0f} rows give NaN or infinity. They count as flagged, and are "
                "not scored. Fill in their missing values as in training."
            ]
        if self._labelled and (lacking := sums[_POSITIONS] - sums[_BROKEN] - sums[_SCORED]):
            found += [f"{lacking:,.0f} rows have NaN or infinity as a target, and are not scored."]
        if self._too_few(self.overall.coverage, sums, 1):
            found += [f"The {hold} {self.overall.coverage:.1%} of the targets. {remedy}"]
        elif outputs and self._too_few(min(outputs), sums, len(outputs)):
            worst = f"{min(outputs):.1%} of the targets of output {np.argmin(outputs)}"
            found += [f"The {hold} {worst}. {remedy}"]
        found += self._offsets() if sums[_SCORED] else []
        coverages = {label: each.coverage for label, each in self.segments.items()}
        short = [s for s, c in coverages.items() if self._too_few(c, self._sums[s], len(coverages))]
        return found + [
            f"In the segment {label_text(label)!r}, the {hold} {coverages[label]:.1%} of the "
            "targets. Conformalize on recent rows. A lasting segment can be a group there."
            for label in sorted(short, key=lambda s: coverages[s] or 0)[:_SEGMENTS_NAMED]
        ]
