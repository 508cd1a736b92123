"""The half of `audit` that judges the model's answers: flags, coverage and scores, by segment."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from scipy import special

from keras_nnip._core import two_sample
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.text import MOST_NAMED, label_text
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._monitoring.drift import IN_SAMPLE_ROWS
from keras_nnip._monitoring.evidence import FLAG_LEVEL, Point, Promise, Segment, Trial
from keras_nnip._monitoring.judging import Asked, Entries, judge_intervals, judge_sets, share
from keras_nnip._monitoring.page.verdict import WARNING_LEVEL, tolerance

_LEAST_BIAS = 0.3  # the least that gets a warning, in sd. It costs a 90% interval 1.5 points.
# A rare count's sd is many times its mean, so its total is judged too. It may be off by this share.
_LEAST_EXCESS = 0.1
CURVE_BINS = 10  # of the reliability curve


class Sums(NamedTuple):
    """Sums over the entries of one segment, or of all the data."""

    rows: float = 0  # whole sequences or images
    entries: float = 0
    flagged: float = 0
    broken: float = 0  # the entries that give NaN or infinity
    scored: float = 0
    # The rest are over the scored entries. All but the first are `Judgement`'s fields.
    known: float = 0  # the share of an entry's targets that are known, which weighs its score
    score: float = 0
    size: float = 0
    open: float = 0
    tried: float = 0
    covered: float = 0

    def plus(self, table: np.ndarray) -> "Sums":
        """The table has a row for each entry. Without targets, its columns end at `scored`."""
        return Sums(*map(sum, zip_longest(self, table.sum(0).tolist(), fillvalue=0.0)))

    @property
    def figures(self) -> Segment:
        coverage, score = share(self.covered, self.tried), share(self.score, self.known)
        return Segment(round(self.rows), self.flagged / self.entries, coverage, score)


class OutcomeSums:
    """`held_out` rows set the error bars' size. If `grouped`, each segment has its own."""

    def __init__(self, likelihood: Likelihood, asked: Asked, held_out: int, grouped: bool) -> None:
        self._likelihood, self._asked, self._held_out = likelihood, asked, held_out
        self.grouped, self.total, self._labelled = grouped, Sums(), False
        self._by_segment = defaultdict[Hashable, Sums](Sums)
        self._pairs = set[tuple[Hashable, int]]()  # each segment with each class that occurs in it
        self._by_class = np.zeros((2, 1))  # the entries that have each class, and those covered
        self._by_output = np.zeros((3, 1))  # the sums of `tried`, `covered` and `rank`
        self._counts = np.zeros(3)  # the sums of the counts, of their means, and of squared errors
        self._bins = np.zeros((3, CURVE_BINS))  # the sums of `promised`, of `happened`, and of 1

    def _judged(self, entries: Entries) -> list[np.ndarray]:
        """The columns of `Sums` from `known` on. It also adds to the sums that have no segments."""
        dist, target, row, segment, _, scored = entries
        judge = judge_sets if self._likelihood.takes_logits else judge_intervals
        judged = judge(entries, self._asked, segment if self.grouped else None)
        score, size, endless, tried, covered, rank, promised, happened, true, sets = judged
        self._by_output = self._by_output + np.sum([v[scored] for v in (tried, covered, rank)], 1)
        self._by_class = self._by_class + np.sum([true[scored], (true & sets)[scored]], 1)
        if segment is not None and true.size and not dist._multi_label:
            self._pairs.update(zip(segment[scored], true[scored].argmax(1).tolist(), strict=True))
        known = ~np.isnan(target)
        if self._likelihood.counts:
            both = target, dist.predictive().mean().numpy()
            found, mean = (np.sum(each, 1, where=known)[scored] for each in both)
            errors = np.bincount(row[scored], found - mean)
            self._counts += found.sum(), mean.sum(), errors @ errors
        tested = scored[:, None] & ~np.isnan(happened)
        promised, happened = promised[tested], happened[tested]
        place = np.minimum(CURVE_BINS * promised + 1e-6, CURVE_BINS - 1).astype(int)
        self._bins += [np.bincount(place, each, CURVE_BINS) for each in (promised, happened, None)]
        return [known.mean(1), score * known.mean(1), size, endless, tried.mean(1), covered.mean(1)]

    def add(self, entries: Entries) -> None:
        dist, target, row, segment, finite, scored = entries
        flagged = ~finite | (np.asarray(dist.p_value())[:, 0] <= FLAG_LEVEL)
        columns = [1 / np.bincount(row)[row], np.ones(len(row)), flagged, ~finite, scored]
        if target.shape[1]:
            self._labelled = True
            columns += [np.where(scored, each, 0) for each in self._judged(entries)]
        table, places = np.column_stack(columns), defaultdict(list)
        self.total = self.total.plus(table)
        for place, label in enumerate([] if segment is None else segment):
            places[label].append(place)
        for label, own in places.items():
            self._by_segment[label] = self._by_segment[label].plus(table[own])

    @property
    def segments(self) -> dict[Hashable, Segment]:
        labels = sorted(self._by_segment, key=lambda s: (type(s).__name__, "" if s is None else s))
        return {label: self._by_segment[label].figures for label in labels}

    @property
    def output_coverages(self) -> tuple[float | None, ...]:
        """Each output's coverage, if there are several outputs."""
        tried, covered, _ = self._by_output
        return tuple(map(share, covered, tried)) if tried.any() and len(tried) > 1 else ()

    @property
    def output_rows(self) -> tuple[float, ...]:
        return tuple(self._output_sizes()[1].tolist()) if self.output_coverages else ()

    @property
    def classes(self) -> dict[int, Promise]:
        """How often the sets held each class that some row had."""
        level, total = self._asked.level, self.total
        per_entry = total.rows / total.entries
        return {
            i: Promise(f"class {i}", level, held / tried, tried * per_entry, tried / total.scored)
            for i, (tried, held) in enumerate(self._by_class.T.tolist())
            if tried
        }

    @property
    def segments_are_classes(self) -> bool:
        """Whether a row's segment gives its label away, and so cannot be known at prediction."""
        segments, classes = ({pair[i] for pair in self._pairs} for i in (0, 1))
        enough = self.total.scored >= RECIPE.rows.handful * len(segments)
        return enough and len(classes) > 1 and len(segments) == len(self._pairs)

    @property
    def trials(self) -> tuple[Trial, ...]:
        """The trial of all the rows, and then that of each segment."""
        return tuple(
            Trial(self._sizes(s)[1], s.size / max(s.scored, 1), s.open / max(s.scored, 1))
            for s in [self.total, *(self._by_segment[label] for label in self.segments)]
        )

    @property
    def curve(self) -> tuple[Point, ...]:
        rows = self.total.scored * self.total.rows / self.total.entries
        return tuple(
            Point(promised / count, happened / count, min(count, rows))
            for promised, happened, count in self._bins.T.tolist()
            if count >= RECIPE.rows.few
        )

    def _sizes(self, sums: Sums) -> tuple[float, float]:
        """How many independent rows set the error bars, and how many have tested them here."""
        length = sums.entries / sums.rows
        return max(self._held_out / length, IN_SAMPLE_ROWS), (sums.tried or sums.scored) / length

    def _output_sizes(self) -> np.ndarray:
        """`[2, K]`: each output's `_sizes`, if it was missing as often in the held-out rows."""
        tried = self._by_output[0]
        return np.outer(self._sizes(self.total), np.maximum(tried, 1e-9) / max(tried.mean(), 1e-9))

    def _is_short(self, coverage: float | None, sizes: Iterable[float], tests: int) -> bool:
        """Whether a coverage is too low to be chance among so many tests, and enough to matter."""
        level = self._asked.level
        if coverage is None or coverage > level - tolerance(level):
            return False
        p_value = two_sample.excess_p_value(np.array(1 - level), np.array(1 - coverage), *sizes)
        return bool(p_value * tests < WARNING_LEVEL)

    def _class_warnings(self, hold: str) -> list[str]:
        held_out, classes = self._sizes(self.total)[0], self.classes.values()

        def is_short(each: Promise) -> bool:
            # A class's own threshold rests on its own held-out rows.
            sizes = held_out * (each.taken if self._asked.by_class else 1), each.rows
            return self._is_short(each.kept, sizes, len(classes))

        if not (short := sorted(filter(is_short, classes), key=lambda each: each.kept or 0)):
            return []
        shown = ", ".join(f"{each.kept:.1%} of {each.name}" for each in short[:MOST_NAMED])
        found = f"The {hold} {shown}{' and more' * (len(short) > MOST_NAMED)}."
        if self._asked.by_class:
            return [f"{found} Conformalize on recent rows."]
        return [
            f"{found} For the level in each class, conformalize, and pass by_class=True to "
            "prediction_set and to audit."
        ]

    def _bias_warnings(self) -> list[str]:
        (tried, _, ranks), (m, n) = self._by_output, self._sizes(self.total)
        remedy = "Check their units, or train and calibrate on recent rows."
        found, expected, squares = self._counts
        by_chance = two_sample.critical_score(WARNING_LEVEL) * np.sqrt(squares * (1 + n / m))
        if abs(found - expected) > max(by_chance, _LEAST_EXCESS * expected):
            totals = f"{found:,.0f}, where {expected:,.0f} were expected"
            return [f"The targets total {totals}. {remedy}"]
        # Under a right forecast the mid-ranks have mean 1/2, and a variance of at most 1/12.
        ranks = (ranks + 0.5e-9) / (tried + 1e-9)
        z = np.abs(ranks - 0.5) / np.sqrt(np.sum(1 / self._output_sizes(), 0) / 12)
        worst = int(z.argmax())
        bias = abs(np.sqrt(2) * special.ndtri(np.clip(ranks[worst], 1e-3, 1 - 1e-3)))
        if 2 * special.ndtr(-z[worst]) * len(ranks) >= WARNING_LEVEL or bias < _LEAST_BIAS:
            return []
        return [
            f"The targets{f' of output {worst}' * (len(ranks) > 1)} lie "
            f"{'above' if ranks[worst] > 0.5 else 'below'} the predictions, by "
            f"{'about' if bias < 4 else 'more than'} {min(bias, 4):.1f} sd. {remedy}"
        ]

    def _segment_warnings(self, hold: str) -> list[str]:
        coverages = {label: each.coverage for label, each in self.segments.items()}
        short = [
            label
            for label, coverage in coverages.items()
            if self._is_short(coverage, self._sizes(self._by_segment[label]), len(coverages))
        ]
        return [
            f"In the segment {label_text(label)!r}, the {hold} {coverages[label]:.1%} of the "
            "targets. Conformalize on recent rows. A lasting segment that is known at prediction, "
            "as a label is not, can be a group there."
            for label in sorted(short, key=lambda label: coverages[label] or 0)[:MOST_NAMED]
        ]

    def warnings(self) -> list[str]:
        total, found, outputs = self.total, [], self.output_coverages
        kind = "sets" if self._likelihood.takes_logits else "intervals"
        hold = f"{100 * self._asked.level:g}% {kind} hold only"
        remedy = "Calibrate or conformalize on recent rows."
        if total.broken:
            found += [
                f"{total.broken:,.0f} rows give NaN or infinity. They count as flagged, and are "
                "not scored. Fill in their missing values as in training."
            ]
        if self._labelled and (lacking := total.entries - total.broken - total.scored):
            found += [f"{lacking:,.0f} rows have NaN or infinity as a target, and are not scored."]
        if self._is_short(total.figures.coverage, self._sizes(total), 1):
            found += [f"The {hold} {total.figures.coverage:.1%} of the targets. {remedy}"]
        elif short := [
            (coverage, k)
            for k, coverage in enumerate(outputs)
            if self._is_short(coverage, self._output_sizes()[:, k], len(outputs))
        ]:
            coverage, k = min(short)
            found += [f"The {hold} {coverage:.1%} of the targets of output {k}. {remedy}"]
        found += self._bias_warnings() if total.scored else []
        found += self._class_warnings(hold)
        return found if self.segments_are_classes else found + self._segment_warnings(hold)
