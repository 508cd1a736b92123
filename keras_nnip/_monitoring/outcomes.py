"""The half of `audit` that judges the model's answers: flags, coverage and scores, by segment."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from scipy import special

from keras_nnip._core import two_sample
from keras_nnip._core.text import label_text
from keras_nnip._gp.problem import Setup
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._monitoring.evidence import FLAG_LEVEL, Point, Promise, Segment, Trial
from keras_nnip._monitoring.judging import Asked, judge
from keras_nnip._monitoring.page.verdict import WARNING_LEVEL, tolerance
from keras_nnip._monitoring.performance import share

_LEAST_OFFSET = 0.3  # in sd. It costs a 90% interval 1.5 points.
# A rare count's sd is many times its mean, so its total is judged too, from this share on.
_LEAST_EXCESS = 0.1
# Error bars that only training rows have set count as checked on this many rows.
_LEAST_CALIBRATION_ROWS = 100
_SEGMENTS_NAMED = 5
_BY_CLASS = (
    "For the level in each class, conformalize, and pass by_class=True to prediction_set and to "
    "audit."
)
_BINS, _LEAST_IN_BIN = 10, 10  # of the reliability curve
# Segments with one class each are taken for the labels if they have this many rows on average.
_LEAST_IN_PURE_SEGMENT = 5
# The sums that are kept for each segment.
_ROWS, _POSITIONS, _FLAGGED, _BROKEN, _SCORED = range(5)
_KNOWN, _SCORE, _SIZE, _OPEN, _TRIED, _COVERED = range(5, 11)


def _segment(sums: np.ndarray) -> Segment:
    coverage = float(sums[_COVERED] / sums[_TRIED]) if sums[_TRIED] else None
    score = float(sums[_SCORE] / sums[_KNOWN]) if sums[_SCORED] else None
    flagged = float(sums[_FLAGGED] / sums[_POSITIONS])
    return Segment(round(sums[_ROWS]), flagged, coverage, score)


class OutcomeSums:
    """Sums for each segment. `checked` is how many held-out rows set the error bars' size."""

    def __init__(self, setup: Setup, asked: Asked, checked: int, grouped: bool) -> None:
        self._setup, self._asked, self._checked, self.grouped = setup, asked, checked, grouped
        self._level, self._pairs = asked.level, set[tuple[Hashable, int]]()  # of segment and class
        self._by_class = np.zeros((2, 1))  # the entries that have each class, and those covered
        self._sums: dict[Hashable, np.ndarray] = {}
        self._total, self._labelled = np.zeros(()), False
        self._by_output = np.zeros((3, 1))  # the sums of what was tried and covered, and of ranks
        self._counts = np.zeros(3)  # the sums of the counts, of their means, and of squared errors
        self._bins = np.zeros((3, _BINS))  # the sums of the promises, of what happened, and of 1

    def _judged(
        self, dist: Any, target: np.ndarray, row: np.ndarray, labels: Any, scored: np.ndarray
    ) -> list[np.ndarray]:
        """The columns from `_KNOWN` on. It adds to the sums that are not kept by segment."""
        likelihood = self._setup.likelihood
        judged = judge(dist, target, row, self._asked, labels if self.grouped else None)
        score, size, unlimited, tried, covered, rank, promised, happened, true, sets = judged
        self._by_output = self._by_output + np.sum([v[scored] for v in (tried, covered, rank)], 1)
        known = ~np.isnan(target)
        self._by_class = self._by_class + np.sum([true[scored], (true & sets)[scored]], 1)
        if labels is not None and true.size and not dist._multi_label:
            self._pairs.update(zip(labels[scored], true[scored].argmax(1).tolist(), strict=True))
        if likelihood.counts:
            both = target, dist.predictive().mean().numpy()
            found, mean = (np.sum(each, 1, where=known)[scored] for each in both)
            errors = np.bincount(row[scored], found - mean)
            self._counts += found.sum(), mean.sum(), errors @ errors
        promised, happened = (
            v[scored[:, None] & ~np.isnan(happened)] for v in (promised, happened)
        )
        place = np.minimum(_BINS * promised + 1e-6, _BINS - 1).astype(int)
        self._bins += [np.bincount(place, each, _BINS) for each in (promised, happened, None)]
        return [
            known.mean(1),
            score * known.mean(1),
            size,
            unlimited,
            tried.mean(1),
            covered.mean(1),
        ]

    def add(
        self,
        dist: PredictiveNormal,
        target: np.ndarray,
        row: np.ndarray,
        labels: np.ndarray | None,
        sound: np.ndarray,
        scored: np.ndarray,
    ) -> None:
        """The arrays have an entry for each position, which is in the sequence `row`, from 0.

        It is `sound` if the network gave numbers, and `scored` if it also has a target.
        """
        p_value = np.asarray(dist.p_value())[:, 0]
        flagged = ~sound | (p_value <= FLAG_LEVEL)
        values = [1 / np.bincount(row)[row], np.ones(len(sound)), flagged, ~sound]
        judged = (_COVERED - _SCORED) * [scored]
        if target.shape[1]:
            self._labelled = True
            judged = self._judged(dist, target, row, labels, scored)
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
    def output_coverages(self) -> tuple[float | None, ...]:
        """Each one's, if there are several."""
        tried, covered, _ = self._by_output
        return tuple(map(share, covered, tried)) if tried.any() and len(tried) > 1 else ()

    @property
    def output_rows(self) -> tuple[float, ...]:
        return tuple(self._output_sizes()[1].tolist()) if self.output_coverages else ()

    @property
    def classes(self) -> dict[int, Promise]:
        """Of those that some row had."""
        rows, found = self._total[_ROWS] / self._total[_POSITIONS], self._by_class.T.tolist()
        return {
            i: Promise(
                f"class {i}",
                self._level,
                covered / tried,
                float(tried * rows),
                float(tried / self._total[_SCORED]),
            )
            for i, (tried, covered) in enumerate(found)
            if tried
        }

    @property
    def segments_are_classes(self) -> bool:
        """Whether a row's segment gives its label away, so that it is unknown at prediction."""
        segments, classes = ({pair[i] for pair in self._pairs} for i in (0, 1))
        enough = self._total[_SCORED] >= _LEAST_IN_PURE_SEGMENT * len(segments)
        return bool(enough) and len(classes) > 1 and len(segments) == len(self._pairs)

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

    def _output_sizes(self) -> np.ndarray:
        """`[2, K]`: the same for each output. It is taken to have been missing as often before."""
        tried = self._by_output[0]
        return np.outer(self._sizes(self._total), np.maximum(tried, 1e-9) / max(tried.mean(), 1e-9))

    def _too_few(self, coverage: float | None, sizes: Any, tests: int) -> bool:
        if coverage is None or coverage > self._level - tolerance(self._level):
            return False
        misses = np.array(1 - self._level), np.array(1 - coverage)
        return bool(two_sample.excess_p_value(*misses, *sizes) * tests < WARNING_LEVEL)

    def _class_warnings(self, hold: str) -> list[str]:
        checked, classes, by_class = (
            self._sizes(self._total)[0],
            self.classes.values(),
            self._asked.by_class,
        )

        def is_short(each: Promise) -> bool:
            # A class's own threshold rests on its own held-out rows.
            sizes = checked * (each.taken if by_class else 1), each.rows
            return self._too_few(each.kept, sizes, len(classes))

        short = sorted(filter(is_short, classes), key=lambda each: each.kept or 0)
        shown = ", ".join(f"{each.kept:.1%} of {each.name}" for each in short[:_SEGMENTS_NAMED])
        remedy = "Conformalize on recent rows." if by_class else _BY_CLASS
        return (
            [f"The {hold} {shown}{' and more' * (len(short) > _SEGMENTS_NAMED)}. {remedy}"]
            if short
            else []
        )

    def _offsets(self) -> list[str]:
        """Under a right forecast the mid-ranks have mean 1/2, and a variance of at most 1/12."""
        (tried, _, ranks), (m, n) = self._by_output, self._sizes(self._total)
        ranks = (ranks + 0.5e-9) / (tried + 1e-9)
        remedy = "Check their units, or train and calibrate on recent rows."
        found, expected, squares = self._counts
        chance = -special.ndtri(WARNING_LEVEL / 2) * np.sqrt(squares * (1 + n / m))
        if abs(found - expected) > max(chance, _LEAST_EXCESS * expected):
            totals = f"{found:,.0f}, where {expected:,.0f} were expected"
            return [f"The targets total {totals}. {remedy}"]
        scores = np.abs(ranks - 0.5) / np.sqrt(np.sum(1 / self._output_sizes(), 0) / 12)
        score, worst = scores.max(), int(scores.argmax())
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
        classifies = self._setup.likelihood.takes_logits
        hold = f"{100 * self._level:g}% {'sets' if classifies else 'intervals'} hold only"
        remedy = "Calibrate or conformalize on recent rows."
        if sums[_BROKEN]:
            found += [
                f"{sums[_BROKEN]:,.0f} rows give NaN or infinity. They count as flagged, and are "
                "not scored. Fill in their missing values as in training."
            ]
        if self._labelled and (lacking := sums[_POSITIONS] - sums[_BROKEN] - sums[_SCORED]):
            found += [f"{lacking:,.0f} rows have NaN or infinity as a target, and are not scored."]
        if self._too_few(self.overall.coverage, self._sizes(sums), 1):
            found += [f"The {hold} {self.overall.coverage:.1%} of the targets. {remedy}"]
        elif short_outputs := [
            (coverage, k)
            for k, coverage in enumerate(outputs)
            if self._too_few(coverage, self._output_sizes()[:, k], len(outputs))
        ]:
            worst = "{:.1%} of the targets of output {}".format(*min(short_outputs))
            found += [f"The {hold} {worst}. {remedy}"]
        found += self._offsets() if sums[_SCORED] else []
        found += self._class_warnings(hold)
        if self.segments_are_classes:
            return found
        coverages = {label: each.coverage for label, each in self.segments.items()}
        short = [
            s
            for s, c in coverages.items()
            if self._too_few(c, self._sizes(self._sums[s]), len(coverages))
        ]
        return found + [
            f"In the segment {label_text(label)!r}, the {hold} {coverages[label]:.1%} of the "
            "targets. Conformalize on recent rows. A lasting segment that is known at prediction, "
            "as a label is not, can be a group there."
            for label in sorted(short, key=lambda s: coverages[s] or 0)[:_SEGMENTS_NAMED]
        ]
