"""The half of `audit` that needs no targets: are these rows drawn like the training rows?"""

from collections.abc import Hashable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keras_nnip._core import two_sample
from keras_nnip._core.layout import Blocks
from keras_nnip._core.text import MOST_NAMED, percent
from keras_nnip._gp.categories import Slot
from keras_nnip._monitoring import bars
from keras_nnip._monitoring.column_tests import Counts, Verdict, compare, counted
from keras_nnip._monitoring.evidence import FLAG_LEVEL, Bar, Moved
from keras_nnip._monitoring.names import Column
from keras_nnip._sketch.columns import Columns, id_counts

# The shares of the test's level that go to the columns, the summaries of whole rows, and novelty.
_WEIGHTS = 0.7, 0.2, 0.1
_NOVELTY_LEVELS = (0.5, 0.8, 0.95, 0.99)
# Rows that the model was fitted to differ a little from new ones, so they count as only this many.
IN_SAMPLE_ROWS = 100
_SUMMARY_SPREAD = 4.0  # the usual spread of a summary of whole rows, which is in sds
_MOST_DRAWN = 8  # how many findings of one kind get a picture
# Two shares differ by enough to matter at 5 points, or from 2 points if the rarer side doubles.
# New categories matter as soon as they double.
_LEAST_GAP, _AMPLE_GAP = 0.02, 0.05
# A new mix of many categories matters from about the distance at which a tenth have vanished.
_LEAST_DISTANCE, _MANY_CATEGORIES = 0.1, 12


class Standard(NamedTuple):
    """What the calibration knows of the training rows, for a batch to be compared with."""

    block: Columns
    columns: list[Column]
    slots: list[Slot]  # one for each column of ids
    unseen: list[np.ndarray]  # for each slot, which ids no training row had
    novelties: np.ndarray  # of ordinary rows, ascending
    rows: int
    validation_rows: int
    fitted: bool  # whether the kernel's inputs pass a layer that was fitted to the training rows


class Drift(NamedTuple):
    p_value: float
    columns: tuple[Hashable, ...]  # all that moved
    moved: tuple[Moved, ...]  # how the first few of them did
    warnings: list[str]


class Categories(NamedTuple):
    """Categories of one column, with their shares of the training rows and of the batch."""

    codes: np.ndarray
    usual: np.ndarray
    found: np.ndarray
    complete: bool = True  # whether every category that some row had is listed


def unseen_ids(blocks: Blocks, slots: list[Slot]) -> list[np.ndarray]:
    """For each column of ids, which of its ids no training row had."""
    return [np.asarray(blocks["process"].features.categories.unseen)[s.vocabulary] for s in slots]


def _gap(usual: np.ndarray, found: np.ndarray, least: float = _LEAST_GAP) -> int | None:
    """The flat index at which these shares differ most, or None if no difference matters."""
    gaps, rarest = np.abs(found - usual), np.min([usual, found, 1 - usual, 1 - found], 0)
    mattering = gaps * (gaps >= np.clip(rarest, least, _AMPLE_GAP))
    return int(np.argmax(mattering)) if mattering.any() else None


def _against(found: float, usual: float) -> str:
    return f"{percent(found)} of the rows, against {percent(usual)} in training"


def _named(column: Column, codes: np.ndarray) -> list[str]:
    words = column.lookup.get_vocabulary() if column.lookup else []
    return [
        repr(np.asarray(words[int(code)]).item()) if 0 <= code < len(words) else f"{code:g}"
        for code in codes
    ]


class InputCounts:
    """Counts a batch's inputs, in memory that does not grow with the rows, and then tests them.

    In the tests, `m` and `n` count the independent rows of the training data and of the batch.
    `usual` and `found` are shares of the one and of the other. A `place` is a kernel's column.
    """

    def __init__(self, standard: Standard) -> None:
        self._standard, block = standard, standard.block
        self._cuts = np.quantile(standard.novelties, _NOVELTY_LEVELS, method="higher") * (1 + 1e-3)
        self._each, self._whole = Counts(block.each), Counts(block.whole, _SUMMARY_SPREAD)
        width = len(block.each.least)
        self._novel, self._ids = np.zeros(len(self._cuts)), [0 * each for each in standard.unseen]
        self._low, self._high = (np.full(width, end) for end in (np.inf, -np.inf))
        self._missing, self._positions = np.zeros(width), 0

    def add(self, inputs: np.ndarray, novelty: np.ndarray) -> None:
        self._positions += len(inputs)
        self._each.add(inputs)
        with np.errstate(all="ignore"):
            self._whole.add(self._standard.block.pca(inputs))
        self._novel += np.sum(~(novelty[:, None] <= self._cuts), 0)
        self._missing += np.sum(~np.isfinite(inputs), 0)
        self._low = np.minimum(self._low, inputs.min(0))
        self._high = np.maximum(self._high, inputs.max(0))
        for i, slot in enumerate(self._standard.slots):
            self._ids[i] = self._ids[i] + id_counts(inputs[:, i], slot)

    @cached_property
    def _found(self) -> np.ndarray:
        """The share of the batch below each column's thresholds. Add all the rows first."""
        return self._each.shares(self._positions)

    @cached_property
    def _unseen(self) -> np.ndarray:
        """For each column of ids, the share of the batch whose id no training row had."""
        return np.array(list(map(np.dot, self._ids, self._standard.unseen))) / self._positions

    def _columns(self, m: float, n: float) -> tuple[Verdict, np.ndarray]:
        """The test of each column, and which columns hold too many new categories."""
        standard, found = self._standard, self._found
        ids, sketch = len(standard.unseen), standard.block.each
        new = np.zeros(len(found), bool)
        least = sketch.least.copy()
        for column in (c for c in standard.columns if c.lookup and len(c.places) > 1):
            # A vocabulary made from the training rows leaves none of them out. New rows fall out of
            # it as often as a training row was alone in its category (Good and Turing).
            ones = 1 - sketch.most[column.places, 1]
            least[column.places[: column.strays], 1:] -= ones[ones * sketch.rows < 1.5].sum()
        verdict = compare(sketch._replace(least=least), found, m, n, ids)
        excess = two_sample.excess_p_value(standard.block.new, self._unseen, m, n)
        new[:ids] = excess <= verdict.p_value[:ids]
        verdict.p_value[:ids] = np.minimum(2 * np.minimum(excess, verdict.p_value[:ids]), 1)
        return verdict, new

    def _novelty(self, length: float, n: float) -> tuple[float, bool]:
        """The p-value of "these rows are no more novel than usual", and if the excess matters."""
        standard = self._standard
        m = min(len(standard.novelties), (standard.validation_rows or standard.rows) / length)
        m = m if standard.validation_rows else min(m, IN_SAMPLE_ROWS)
        usual = np.mean(standard.novelties[:, None] > self._cuts, 0)
        found = self._novel / self._positions
        p_value = two_sample.simes(two_sample.excess_p_value(usual, found, m, counted(m, n)))
        return p_value, _gap(usual, np.maximum(found, usual)) is not None

    def _categories(self, column: Column, place: int, usual: np.ndarray) -> Categories | None:
        """The categories of a column of ids or of indicators, or None for any other column."""
        found, sketch = self._found, self._standard.block.each
        if place < len(self._standard.slots):
            shares = self._standard.block.shares[self._standard.slots[place].vocabulary]
            if shares.any():
                codes = np.flatnonzero(shares + self._ids[place])
                return Categories(codes, shares[codes], self._ids[place][codes] / self._positions)
            # The ids' shares were not kept, but the quantiles give those of the commonest ids.
            codes = sketch.thresholds[place, ::2].round()
            before, now = (s[place, 1::2] - s[place, ::2] for s in (usual, found))
            return Categories(codes, before, now, complete=False)
        if not column.lookup or len(column.places) == 1:
            return None
        # An indicator is 1 in the rows that lie above the last of its thresholds under 1/2.
        at = np.sum(sketch.thresholds[column.places] < 0.5, 1) - 1
        before, now = (np.where(at < 0, 1, 1 - s[column.places, at]) for s in (usual, found))
        return Categories(np.arange(len(at)), before, now)

    def _mix(
        self, column: Column, usual: np.ndarray, m: float, n: float
    ) -> tuple[float, str | None] | None:
        """The p-value of all a column's categories at once, and how they differ if it matters."""
        categories = self._categories(column, column.places[0], usual)
        if (
            categories is None
            or not categories.complete
            or len(categories.codes) < _MANY_CATEGORIES
        ):
            return None
        # New categories have a test of their own.
        masks = getattr(column.lookup, "mask_token", None) is not None
        known = categories.codes >= column.strays + masks
        before, now = categories.usual[known], categories.found[known]
        p_value, distance = two_sample.mix_test(before, now, m, n)
        if distance < _LEAST_DISTANCE:
            return p_value, None
        absent, by_chance = before @ (now < 1e-9), before @ (1 - before) ** self._positions
        how = "has another mix of categories"
        if absent > 1.5 * by_chance + _AMPLE_GAP:
            how += f": those of {percent(absent)} of the training rows do not occur"
        return p_value, how

    def _how(
        self, column: Column, place: int, usual: np.ndarray, new: bool, mixed: str | None
    ) -> str | None:
        """How a column has moved, or None if by too little to matter.

        `new` is whether it failed the test of new categories, and `mixed` is what `_mix` said.
        """
        standard, found = self._standard, self._found[place]
        if missing := self._missing[place] / self._positions:
            return f"has NaN or infinity in {percent(missing)} of the rows"
        if new and _gap(standard.block.new[place], self._unseen[place], 0) is not None:
            return f"has new categories in {percent(self._unseen[place])} of the rows"
        if categories := self._categories(column, place, usual):
            if place >= len(standard.slots) and place in column.places[: column.strays]:
                before = categories.usual[: column.strays].sum()
                now = categories.found[: column.strays].sum()
                if now > before and _gap(before, now, 0) is not None:
                    return f"has new categories in {percent(now)} of the rows"
            if mixed and np.abs(categories.found - categories.usual).max() < _AMPLE_GAP:
                return mixed
            if (at := _gap(categories.usual, categories.found)) is None:
                return None
            (value,) = _named(column, categories.codes[[at]])
            return f"is {value} in {_against(categories.found[at], categories.usual[at])}"
        if column.as_given and self._low[place] == self._high[place]:
            return f"is stuck at {self._low[place]:.4g}"
        if (at := _gap(usual[place], found)) is None:
            return None
        if not column.as_given:
            return "has moved"
        edge, quantiles = standard.block.each.thresholds[place, at], standard.block.each.quantiles
        value = quantiles[place, np.argmin(np.abs(quantiles[place] - edge))]
        if found[at] > usual[place, at]:
            side = "below" if edge < value else "at most"
            return f"is {side} {value:.4g} in {_against(found[at], usual[place, at])}"
        side = "at least" if edge < value else "above"
        return f"is {side} {value:.4g} in {_against(1 - found[at], 1 - usual[place, at])}"

    def _bars(self, column: Column, place: int, usual: np.ndarray) -> list[Bar]:
        if categories := self._categories(column, place, usual):
            names = _named(column, categories.codes)
            stray = repr(getattr(column.lookup, "oov_token", None))
            names = ["new categories" if name == stray else name for name in names]
            return bars.of_categories(names, categories.usual, categories.found)
        found, missing = self._found[place], self._missing[place] / self._positions
        quantiles = self._standard.block.each.quantiles[place]
        return bars.of_numbers(quantiles, usual[place], found, float(missing), column.as_given)

    def verdict(self, rows: int) -> Drift:
        """`rows` counts whole sequences or images, whose positions are not independent."""
        standard, block, length = self._standard, self._standard.block, self._positions / rows
        m = min(float(block.each.rows), standard.rows / length)
        each, new = self._columns(m, rows)
        mixes = [self._mix(column, each.usual, m, rows) for column in standard.columns]
        m = min(float(block.whole.rows), block.seen / length)
        in_sample = standard.fitted and not block.from_validation
        m = min(m, IN_SAMPLE_ROWS) if in_sample else m
        summaries, columns = self._whole.shares(self._positions), standard.columns
        whole = compare(block.whole, summaries, m, rows)
        novel, novelty_matters = self._novelty(length, rows)
        p_values = []
        for column, mix in zip(columns, mixes, strict=True):
            p = two_sample.simes(each.p_value[column.places])
            p_values.append(two_sample.simes(np.array([p, mix[0]])) if mix else p)
        weights = [_WEIGHTS[0] / len(columns) for _ in columns] + [*_WEIGHTS[1:]]
        p_values += [two_sample.simes(whole.p_value), novel]
        p_value = two_sample.simes(np.array(p_values), np.array(weights))

        def concern(place: int) -> tuple[float, ...]:
            # NaN needs no test. Where p-values have rounded to 0, the scores still tell them apart.
            return -self._missing[place], each.p_value[place], -each.score[place]

        suspects = [
            (column, min(column.places, key=concern), mix)
            for column, p, weight, mix in zip(columns, p_values, weights, mixes, strict=False)
            if p <= FLAG_LEVEL * weight or self._missing[column.places].any()
        ]
        named: dict[Hashable, Moved] = {}
        for column, place, mix in sorted(suspects, key=lambda suspect: concern(suspect[1])):
            mixed = mix[1] if mix and mix[0] <= FLAG_LEVEL else None
            wanted = column.name is not None and column.name not in named
            if wanted and (how := self._how(column, place, each.usual, new[place], mixed)):
                drawn = self._bars(column, place, each.usual) if len(named) < _MOST_DRAWN else []
                named[column.name] = Moved(column.name, how, tuple(drawn))
        moved = tuple(named.values())
        warnings = [f"The column {name!r} {how}." for name, how, _ in moved[:MOST_NAMED]]
        matters = (novel <= FLAG_LEVEL and novelty_matters) or any(
            _gap(tested.usual[at], shares[at]) is not None
            for tested, shares in ((each, self._found), (whole, summaries))
            if (at := tested.p_value <= FLAG_LEVEL).any()
        )
        if p_value <= FLAG_LEVEL and matters and not named:
            warnings += [
                "The rows as a whole differ from the training rows, and no one column accounts for "
                "it. keras_nnip.explain tells what is unusual in each row."
            ]
            warnings += in_sample * [
                "New rows always differ a little from those that the network has learnt. Calibrate "
                "with validation_data, which then becomes the standard."
            ]
        return Drift(p_value, tuple(named), moved[:_MOST_DRAWN], warnings)
