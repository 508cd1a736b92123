"""The half of `audit` that needs no targets: are these rows drawn like the training rows?"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_nnip._api.monitoring.names import Column
from keras_nnip._drift import two_sample
from keras_nnip._drift.sketch import Columns, Verdict, counted
from keras_nnip._layer.audit import FLAG_LEVEL

# How the level is shared among the columns, the summaries of whole rows, and the novelty.
_WEIGHTS = 0.7, 0.2, 0.1
_NOVELTY_LEVELS = (0.5, 0.8, 0.95, 0.99)
# Rows that a layer was fitted to differ a little from new ones, so they count as only this many.
_IN_SAMPLE_ROWS = 100
_DESCRIBED = 5


class Standard(NamedTuple):
    """What a batch is held against."""

    block: Columns
    columns: list[Column]
    unseen: list[np.ndarray]  # for each id of a row, which of its values no training row had
    novelties: np.ndarray  # of ordinary rows, ascending
    rows: int
    validation_rows: int
    fitted: bool  # whether the kernel's inputs pass a layer that was fitted to the training rows


class Drift(NamedTuple):
    p_value: float
    columns: tuple[Hashable, ...]
    warnings: list[str]


def _category(column: Column, code: float) -> str:
    words = column.lookup.get_vocabulary() if column.lookup else []
    return repr(np.asarray(words[int(code)]).item()) if 0 <= code < len(words) else f"{code:g}"


class InputCounts:
    """Counts of a size that does not depend on the number of rows."""

    def __init__(self, standard: Standard) -> None:
        self._standard, block = standard, standard.block
        self._cuts = np.quantile(standard.novelties, _NOVELTY_LEVELS, method="higher") * (1 + 1e-3)
        self._each = np.zeros(block.each.least.shape)
        self._whole = np.zeros(block.whole.least.shape)
        self._novel, self._unseen = np.zeros(len(self._cuts)), np.zeros(len(standard.unseen))
        self._low, self._high = (np.full(len(self._each), end) for end in (np.inf, -np.inf))
        self._missing, self._positions = np.zeros(len(self._each)), 0

    def add(self, inputs: np.ndarray, novelty: np.ndarray) -> None:
        block = self._standard.block
        self._positions += len(inputs)
        self._each += block.each.below(inputs)
        with np.errstate(all="ignore"):
            self._whole += block.whole.below(block.pca(inputs))
        self._novel += np.sum(~(novelty[:, None] <= self._cuts), 0)
        self._missing += np.sum(~np.isfinite(inputs), 0)
        self._low = np.minimum(self._low, inputs.min(0))
        self._high = np.maximum(self._high, inputs.max(0))
        for i, unseen in enumerate(self._standard.unseen):
            self._unseen[i] += unseen.take(
                np.nan_to_num(inputs[:, i]).astype(int), mode="clip"
            ).sum()

    def _columns(self, m: float, n: float) -> tuple[Verdict, np.ndarray]:
        """The test of each column, and which columns hold too many new categories."""
        standard, found = self._standard, self._each / self._positions
        ids, sketch = len(standard.unseen), standard.block.each
        new = np.zeros(len(found), bool)
        least = sketch.least.copy()
        for column in (c for c in standard.columns if c.lookup and len(c.places) > 1):
            # A vocabulary made from the training rows leaves none of them out. New rows fall out of
            # it as often as a training row was alone in its category (Good and Turing).
            ones = 1 - sketch.most[column.places, 1]
            strays = column.places[: column.lookup.num_oov_indices]
            least[strays, 1:] -= ones[ones * sketch.rows < 1.5].sum()
        verdict = sketch._replace(least=least).compare(found, m, n, ids)
        excess = two_sample.excess_p_value(standard.block.new, self._unseen / self._positions, m, n)
        new[:ids] = excess <= verdict.p_value[:ids]
        verdict.p_value[:ids] = np.minimum(2 * np.minimum(excess, verdict.p_value[:ids]), 1)
        return verdict, new

    def _novelty(self, length: float, n: float) -> float:
        standard = self._standard
        m = min(len(standard.novelties), (standard.validation_rows or standard.rows) / length)
        m = m if standard.validation_rows else min(m, _IN_SAMPLE_ROWS)
        usual = np.mean(standard.novelties[:, None] > self._cuts, 0)
        found = self._novel / self._positions
        return two_sample.simes(two_sample.excess_p_value(usual, found, m, counted(m, n)))

    def _how(self, column: Column, place: int, usual: np.ndarray, new: bool) -> str:
        sketch, found = self._standard.block.each, self._each[place] / self._positions
        ids, share = len(self._standard.unseen), "{:.0%} of the rows, against {:.0%} in training"
        if self._missing[place]:
            return "has NaN or infinity"
        if new:
            return f"has new categories in {self._unseen[place] / self._positions:.0%} of the rows"
        if place < ids:
            before, now = (s[1::2] - s[::2] for s in (usual, found))
            at = int(np.argmax(np.abs(now - before)))
            value = _category(column, sketch.thresholds[place, 2 * at].round())
            return f"is {value} in {share.format(now[at], before[at])}"
        at = int(np.argmax(np.abs(found - usual)))
        if column.lookup and len(column.places) > 1:
            code = column.places.index(place)
            if code < column.lookup.num_oov_indices:
                return f"has new categories in {1 - found[at]:.0%} of the rows"
            value = _category(column, code)
            return f"is {value} in {share.format(1 - found[at], 1 - usual[at])}"
        if column.origin.steps or column.name is None:
            return "has moved"
        if self._low[place] == self._high[place]:
            return f"is stuck at {self._low[place]:.4g}"
        edge = sketch.thresholds[place, at]
        value = sketch.quantiles[place, np.argmin(np.abs(sketch.quantiles[place] - edge))]
        if found[at] > usual[at]:
            side = "below" if edge < value else "at most"
            return f"is {side} {value:.4g} in {share.format(found[at], usual[at])}"
        side = "at least" if edge < value else "above"
        return f"is {side} {value:.4g} in {share.format(1 - found[at], 1 - usual[at])}"

    def verdict(self, rows: int) -> Drift:
        """`rows` counts whole sequences or images, whose positions are not independent."""
        standard, block, length = self._standard, self._standard.block, self._positions / rows
        each, new = self._columns(min(float(block.each.rows), standard.rows / length), rows)
        m = min(float(block.whole.rows), block.seen / length)
        in_sample = standard.fitted and not block.from_validation
        m = min(m, _IN_SAMPLE_ROWS) if in_sample else m
        whole = block.whole.compare(self._whole / self._positions, m, rows).p_value
        columns = standard.columns
        p_values = [two_sample.simes(each.p_value[column.places]) for column in columns]
        weights = [_WEIGHTS[0] / len(columns) for _ in columns] + [*_WEIGHTS[1:]]
        p_values += [two_sample.simes(whole), self._novelty(length, rows)]
        p_value = two_sample.simes(np.array(p_values), np.array(weights))

        moved: list[tuple[Any, ...]] = []
        for column, p, weight in zip(columns, p_values, weights, strict=False):
            if p <= FLAG_LEVEL * weight and column.name is not None:
                place = min(column.places, key=lambda i: (each.p_value[i], -each.score[i]))
                # Where p-values have rounded to 0, the scores still tell them apart.
                moved.append((-p, each.score[place], column, place))
        named: dict[Hashable, str] = {}
        for *_, column, place in sorted(moved, key=lambda found: found[:2], reverse=True):
            how = self._how(column, place, each.usual[place], new[place])
            named.setdefault(column.name, f"The column {column.name!r} {how}.")
        warnings = list(named.values())[:_DESCRIBED]
        if p_value <= FLAG_LEVEL and not named:
            warnings += [
                "The rows as a whole differ from the training rows, and no one column accounts for "
                "it. keras_nnip.explain tells what is unusual in each row."
            ]
            warnings += in_sample * [
                "New rows always differ a little from those that the network has learnt. Calibrate "
                "with validation_data, which then becomes the standard."
            ]
        return Drift(p_value, tuple(named), warnings)
