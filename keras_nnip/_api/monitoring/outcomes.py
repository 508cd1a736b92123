"""The half of `audit` that judges the model's answers: flags, coverage and scores, by segment."""

from collections.abc import Hashable

import numpy as np
from scipy import special

from keras_nnip._drift import two_sample
from keras_nnip._gp.problem import Setup
from keras_nnip._layer.audit import FLAG_LEVEL, Segment
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._page.evidence import Point
from keras_nnip._page.text import label_text
from keras_nnip._page.verdict import WARNING_LEVEL, tolerance

_LEAST_OFFSET = 0.3  # in sd. It costs a 90% interval 1.5 points.
# Error bars that only training rows have set count as checked on this many rows.
_LEAST_CALIBRATION_ROWS = 100
_SEGMENTS_NAMED = 5
_BINS, _LEAST_IN_BIN = 10, 10  # of the reliability curve
# The sums that are kept for each segment.
_ROWS, _POSITIONS, _FLAGGED, _BROKEN, _SCORED, _TRIED, _COVERED, _SCORE, _RANK = range(9)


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
        self._bins = np.zeros((3, _BINS))  # the sums of the promises, of what happened, and of 1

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
        judged = 4 * [scored]
        if target.shape[1]:
            self._labelled, groups = True, labels if grouped else None
            judged = self._setup.likelihood.judge(
                self._setup, dist, target, row, self._level, groups
            )
            promised, happened = (
                each[scored].ravel()
                for each in self._setup.likelihood.promises(dist, target, groups)
            )
            place = np.minimum(_BINS * promised + 1e-6, _BINS - 1).astype(int)
            self._bins += [np.bincount(place, each, _BINS) for each in (promised, happened, None)]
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
    def tried(self) -> tuple[float, ...]:
        """How many independent rows are behind each coverage: overall, then by segment."""
        sums = [self._total, *(self._sums[label] for label in self.segments)]
        return tuple(float(self._sizes(each)[1]) for each in sums)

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

    def _too_few(self, sums: np.ndarray, tests: int) -> bool:
        coverage = _segment(sums).coverage
        if coverage is None or coverage > self._level - tolerance(self._level):
            return False
        misses = np.array(1 - self._level), np.array(1 - coverage)
        return bool(two_sample.excess_p_value(*misses, *self._sizes(sums)) * tests < WARNING_LEVEL)

    def _offsets(self) -> list[str]:
        """Under a right forecast the mid-ranks have mean 1/2, and a variance of at most 1/12."""
        sums = self._total
        ranks, (m, n) = sums[_RANK:] / sums[_SCORED], self._sizes(sums)
        worst = int(np.argmax(np.abs(ranks - 0.5)))
        score = abs(ranks[worst] - 0.5) / np.sqrt((1 / m + 1 / n) / 12)
        size = abs(np.sqrt(2) * special.ndtri(np.clip(ranks[worst], 1e-3, 1 - 1e-3)))
        if 2 * special.ndtr(-score) * len(ranks) >= WARNING_LEVEL or size < _LEAST_OFFSET:
            return []
        return [
            f"The targets{f' of output {worst}' * (len(ranks) > 1)} lie "
            f"{'above' if ranks[worst] > 0.5 else 'below'} the predictions, by "
            f"{'about' if size < 4 else 'more than'} {min(size, 4):.1f} sd. Check their units, or "
            "train and calibrate on recent rows."
        ]

    def warnings(self) -> list[str]:
        sums, found = self._total, []
        hold = f"{100 * self._level:g}% {self._setup.likelihood.regions} hold only"
        if sums[_BROKEN]:
            found += [
                f"{sums[_BROKEN]:,.0f} rows give NaN or infinity. They count as flagged, and are "
                "not scored. Fill in their missing values as in training."
            ]
        if self._labelled and (lacking := sums[_POSITIONS] - sums[_BROKEN] - sums[_SCORED]):
            found += [f"{lacking:,.0f} rows have NaN or infinity as a target, and are not scored."]
        if self._too_few(sums, 1):
            found += [
                f"The {hold} {self.overall.coverage:.1%} of the targets. Calibrate or conformalize "
                "on recent rows."
            ]
        found += self._offsets() if sums[_SCORED] else []
        segments = self.segments
        short = [label for label in segments if self._too_few(self._sums[label], len(segments))]
        return found + [
            f"In the segment {label_text(label)!r}, the {hold} {segments[label].coverage:.1%} of "
            "the targets. To give each its own level, conformalize on recent rows with groups."
            for label in sorted(short, key=lambda s: segments[s].coverage or 0)[:_SEGMENTS_NAMED]
        ]
