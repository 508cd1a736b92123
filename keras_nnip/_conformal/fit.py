"""From the held-out rows' nonconformity scores to the blocks "conformal" and "alarms".

Each kind of head has a `HeldOut`. Its `measure` scores a batch, `add` counts the scores in
histograms, and `blocks` takes their quantiles.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal import learn_then_test
from keras_nnip._conformal.guarantees import (
    ALARM_SCORES,
    LABELS_AS_GROUPS,
    MOST_SELECTED_CLASSES,
    Alarms,
    Conformal,
    side_slot,
)
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._conformal.nonconformity import (
    SIDES,
    draws,
    score_of_sum,
    side_scores,
    spread_scores,
)
from keras_nnip._conformal.thresholds import FEWEST_RANKS, NoRoomError, Thresholds
from keras_nnip._core.layout import Blocks
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import require_known
from keras_nnip._core.types import Array, Distribution
from keras_nnip._likelihoods.classifier import odds_against, of_class
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._predictive.scoring import Z95

# The fewest rows that Learn then Test starts at for `accept`. Fewer can hardly show 5% errors.
_LEAST_ACCEPTED = 64

# What `measure` found, by name. Each is `[N, ...]`, with an entry for each position of each row.
Values = dict[str, np.ndarray]


class Strata(NamedTuple):
    keys: np.ndarray  # [MOST_GROUPS], as in `Conformal`
    sizes: np.ndarray  # [G], the rows of each group
    groups: np.ndarray | None = None  # [R], each row's group, counted from 1
    weights: np.ndarray | None = None  # [R]
    largest: np.ndarray = np.ones(1)  # [1 + G], of all the weights and then of each group's
    are_unequal: bool = False  # whether the weights differ, apart from those of 0
    are_learnt: bool = False

    def weight(self, row: np.ndarray, group: np.ndarray | int = 0) -> np.ndarray:
        """Each row's weight over the largest in `group`, which stands for a new row's weight."""
        if self.weights is None:
            return np.ones(len(row))
        return self.weights[row] / self.largest[group]

    def memberships(self, row: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the rows' groups and weights, each `[N, 1]`: in group 0, and then their own."""
        for group in [0 * row] if self.groups is None else [0 * row, self.groups[row]]:
            yield group[:, None], self.weight(row, group)[:, None]


def entries_at(values: Values, index: np.ndarray) -> Values:
    return {name: np.asarray(value)[index] for name, value in values.items()}


def _shares(units: np.ndarray) -> np.ndarray:
    """A weight for each entry, such that the entries of each unit share a weight of 1."""
    _, place, counts = np.unique(units, return_inverse=True, return_counts=True)
    return 1 / counts[place]


class Totals(NamedTuple):
    """Sums that add over chunks and workers."""

    rows: float = 0
    scored: Array = 0  # the rows that the guarantee rests on
    weight: Array = 0  # the sum of their weights
    squares: Array = 0  # and of those weights' squares
    known: Array = 0  # how many targets each output has
    censored: Array = 0


class HeldOut(ABC):
    """One head's held-out scores. Each copy of a row counts, and a sequence counts as one row."""

    def __init__(self, outputs: int, strata: Strata, blocks: Blocks) -> None:
        self._outputs, self._slots, self._strata = outputs, self.slot_count(outputs), strata
        self._room = Conformal.room(self._slots)
        self.labelled, self.totals = False, Totals._make(np.zeros(len(Totals._fields)))
        cells = min(self._slots * (1 + len(strata.sizes)), self._room // FEWEST_RANKS)
        self.histograms = {"novelty": Histogram(), "score": Histogram(cells)}

    @staticmethod
    @abstractmethod
    def slot_count(outputs: int) -> int:
        """How many sets of scores each group has."""

    @staticmethod
    @abstractmethod
    def measure(dist: Distribution, target: tf.Tensor) -> dict[str, tf.Tensor]:
        """Each row's nonconformity "score" for its float64 target, and all else `add` needs."""

    @abstractmethod
    def _add_scores(self, row: np.ndarray, values: Values) -> np.ndarray:
        """Counts entries that have a known target. Returns the rows that the guarantee uses."""

    @abstractmethod
    def _guarantee(self) -> tuple[Conformal, list[str]]:
        """The block "conformal", and the warnings."""

    def add(self, row: np.ndarray, values: Values) -> None:
        """Counts a chunk's entries. `row` ascends, and says which row each belongs to.

        With targets, the `values` also say which of those are "known" and "censored".
        """
        novelty = special.logit(values["novelty"].astype(float))
        self.histograms["novelty"].add(0, novelty, _shares(row) * self._strata.weight(row))
        more = Totals(len(np.unique(row)))
        if "score" in values:
            self.labelled, known = True, values["known"]
            # A band is for a whole sequence, also where a position has no target at all.
            values = values | {"whole": ~np.isin(row, row[~known.all(1)])}
            if len(some := np.flatnonzero(known.any(1))):
                scored = self._add_scores(row[some], entries_at(values, some))
                weight = self._strata.weight(np.unique(scored))
                sums = len(weight), weight.sum(), weight @ weight
                more = Totals(more.rows, *sums, known.sum(0), values["censored"].sum())
        self.totals = Totals._make(map(np.add, self.totals, more))

    def _count(
        self, row: np.ndarray, slots: np.ndarray, score: np.ndarray, share: np.ndarray
    ) -> None:
        """Counts each score in its slot: once for all rows, and once for its row's group."""
        for group, weight in self._strata.memberships(row):
            self.histograms["score"].add(self._slots * group + slots, score, share * weight)

    def _conformal(
        self,
        thresholds: Thresholds,
        acceptance: Thresholds | None = None,
        selection: Thresholds | None = None,
    ) -> Conformal:
        (_, rows, weight, squares, _, censored), strata = self.totals, self._strata
        effective_rows = 0 if strata.weights is None else weight**2 / squares
        tables, learnt = (thresholds, acceptance, selection), float(strata.are_learnt)
        return Conformal(rows, self._slots, strata.keys, *tables, effective_rows, learnt, censored)

    def blocks(self) -> tuple[Blocks, list[str]]:
        """The blocks that change, and the warnings."""
        weighted = self._strata.are_unequal
        logits = Thresholds.of(self.histograms["novelty"], ALARM_SCORES, weighted=weighted)
        # Unused places become 1, which no novelty exceeds.
        novelties = logits._replace(scores=special.expit(logits.scores))
        blocks: dict[str, object] = {"alarms": Alarms(self.totals.rows, novelties)}
        if not self.labelled:
            return blocks, []
        require_known(np.atleast_1d(self.totals.known), "the rows given to `conformalize`")
        conformal, warnings = self._guarantee()
        return blocks | {"conformal": conformal, "tracking": None, "tracked_groups": None}, warnings


class HeldOutTargets(HeldOut):
    """Scores for intervals. The slots are the sides of each output, their sum, and the band."""

    def __init__(self, outputs: int, strata: Strata, blocks: Blocks) -> None:
        super().__init__(outputs, strata, blocks)
        ranks = Thresholds.spare(self._room, self._slots) // self._slots
        # With weights, even one row has many ranks.
        if np.minimum(strata.sizes + FEWEST_RANKS * strata.are_unequal, FEWEST_RANKS).sum() > ranks:
            raise ValueError(
                f"`groups` has {len(strata.sizes):,} different labels, and a head with {outputs:,} "
                f"outputs has room for the scores of {ranks // FEWEST_RANKS:,} groups. Merge some "
                "groups. For many series in time order, use `track`."
            )

    @staticmethod
    def slot_count(outputs: int) -> int:
        return len(SIDES) * (outputs + 2)

    @staticmethod
    def measure(dist: Distribution, target: tf.Tensor) -> dict[str, tf.Tensor]:
        (below, up_to), (least, most) = dist.predictive()._scores(target), dist._table("bounds")
        beyond = tf.reduce_any((target < least) | (target > most), 1)
        summed = score_of_sum(dist.total(), target)
        return {"score": below, "up to": up_to, "sum": summed, "beyond": beyond}

    def _add_scores(self, row: np.ndarray, values: Values) -> np.ndarray:
        """Counts each output's normal score, the sum's, and for the band each row's worst.

        A censored target counts as its floor, which can only lower a lower bound.
        """
        if values["beyond"].any():
            raise ValueError(
                "Some targets lie outside `bounds`, by less than float32 can show, where no "
                "interval holds them. Clip y to the bounds, as by np.clip, or widen those."
            )
        z = spread_scores(values["score"], values["up to"], draws(values["key"]))
        scores = side_scores(np.c_[z, values["sum"]])  # [N, K + 1, SIDES]
        slots, band_slots = np.split(np.arange(self._slots), [-len(SIDES)])
        known = np.c_[values["known"], values["known"].all(1)]
        _, starts, place = np.unique(row, return_index=True, return_inverse=True)
        # For each output, a sequence's known positions share a weight of 1.
        shares = known / np.maximum(np.add.reduceat(known, starts, dtype=int), 1)[place]
        self._count(row, slots, scores.reshape(len(row), -1), np.repeat(shares, len(SIDES), 1))
        worst = np.maximum.reduceat(scores[:, :-1].max(1), starts)
        self._count(row[starts], band_slots, worst, values["whole"][starts, None])
        return row

    def _guarantee(self) -> tuple[Conformal, list[str]]:
        scores, weighted = self.histograms["score"], self._strata.are_unequal
        thresholds = Thresholds.of(scores, self._room, overall=self._slots, weighted=weighted)
        conformal, warnings = self._conformal(thresholds), []
        # Wrong targets would get a guarantee too, so the user is told of scores this large.
        medians = conformal.at(0.5, side_slot(np.arange(self._outputs), "both"))
        telling = (self.totals.known >= RECIPE.rows.few) & np.isfinite(medians)
        if not conformal.censored and np.any(telling & (medians >= Z95)):
            warnings += [
                "Most targets given to `conformalize` lie outside the calibration's 95% intervals. "
                "The intervals are now wide enough for targets like these. Check that they are in "
                "the network's units, and in the order of x's rows."
            ]
        return conformal, warnings


class HeldOutClasses(HeldOut):
    """Scores for sets, `accept` and `select`. The slots are all classes together, then each."""

    def __init__(self, outputs: int, strata: Strata, blocks: Blocks) -> None:
        super().__init__(outputs, strata, blocks)
        rates = np.asarray(blocks["estimates"].rates)
        self._rates = rates if rates.any() else rates + 1 / len(rates)
        self._selects = len(rates) <= MOST_SELECTED_CLASSES
        self._random = np.random.default_rng(0)
        self.histograms |= {"accept": Histogram(), "select": Histogram(2 * len(rates))}

    @staticmethod
    def slot_count(outputs: int) -> int:
        return 1 + max(outputs, 2)

    @staticmethod
    def measure(dist: Distribution, target: tf.Tensor) -> dict[str, tf.Tensor]:
        own, logits = dist._logits("conformalize")
        odds, guess = odds_against(logits), tf.argmax(own, 1)
        label = tf.argmax(target, 1) if target.shape[1] > 1 else tf.round(target[:, 0])
        label = tf.cast(label, tf.int64)
        score, doubt = of_class(odds, label), of_class(odds, guess)
        found = {"label": label, "score": score, "doubt": doubt, "wrong": guess != label}
        return found | ({"odds": odds} if odds.shape[1] <= MOST_SELECTED_CLASSES else {})

    def _independent(self, row: np.ndarray, values: Values) -> np.ndarray:
        """Entries that are a plain random sample of those to come, as a binomial test needs.

        One position stands for each sequence, and each row stays with its weight for a chance.
        """
        _, starts, lengths = np.unique(row, return_index=True, return_counts=True)
        one = starts + self._random.integers(lengths)
        return one[draws(values["key"][one]) < self._strata.weight(row[one])]

    def _add_selections(
        self, odds: np.ndarray, true: np.ndarray, known: np.ndarray | float = 1.0
    ) -> None:
        self.histograms["select"].add(2 * np.arange(true.shape[1]) + ~true, odds, known)

    def _add_scores(self, row: np.ndarray, values: Values) -> np.ndarray:
        one, label = self._independent(row, values), values["label"]
        # Easy rows would otherwise pay for taking some on which the network is likely wrong.
        likely = one[values["doubt"][one] < 0]
        self.histograms["accept"].add(values["wrong"][likely], values["doubt"][likely], 1.0)
        if self._selects:
            true = label[one, None] == np.arange(len(self._rates))
            self._add_selections(values["odds"][one], true)
        return self._count_classes(row, label, values["score"])

    def _count_classes(self, row: np.ndarray, label: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Counts each true class's score: in slot 0, and in that class's own slot."""
        shares = np.stack([_shares(row), _shares(row * self._slots + label)], 1)
        self._count(row, np.stack([0 * label, 1 + label], 1), score[:, None], shares)
        return row

    def _thresholds(self, weighted: bool) -> tuple[Thresholds, list[str]]:
        """The sets' thresholds, without each class within each group if there is no room."""
        scores, slots = self.histograms["score"], self._slots
        of_cells = partial(Thresholds.of, scores, self._room, overall=slots, weighted=weighted)
        try:
            return of_cells(), []
        except NoRoomError:
            return of_cells(lambda cells: (cells < slots) | (cells % slots == 0)), [
                "There is no room for the scores of each class within each group, so sets with "
                "both `groups` and `by_class` will be full. Either alone works. To have both, "
                "merge groups."
            ]

    def _decisions(self) -> tuple[Thresholds, Thresholds | None]:
        """The thresholds of `accept` and of `select`."""
        accept, select = self.histograms["accept"], self.histograms["select"]
        accepted = learn_then_test.thresholds(accept, np.ones(1), _LEAST_ACCEPTED, most_doubt=0)
        if not self._selects:
            return accepted, None
        return accepted, learn_then_test.thresholds(select, self._rates, RECIPE.rows.least)

    def _guarantee(self) -> tuple[Conformal, list[str]]:
        thresholds, warnings = self._thresholds(self._strata.are_unequal)
        group, slot = np.divmod(np.unique(self.histograms["score"].bins()[0]), self._slots)
        classes = np.bincount(group[slot > 0])  # how many occur overall, and in each group
        one_in_each_group = classes[0] > 1 and classes[1:].max(initial=0) == 1
        if one_in_each_group and self.totals.scored >= RECIPE.rows.few * len(classes):
            warnings += [LABELS_AS_GROUPS]
        return self._conformal(thresholds, *self._decisions()), warnings


class HeldOutLabels(HeldOutClasses):
    """Scores for a multi-label head. Only true labels have one, and there is no `accept`."""

    @staticmethod
    def measure(dist: Distribution, target: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"score": -dist._logits("conformalize")[1], "true": target > 0.5}

    def _add_scores(self, row: np.ndarray, values: Values) -> np.ndarray:
        if self._selects:
            one = self._independent(row, values)
            self._add_selections(*(values[name][one] for name in ("score", "true", "known")))
        entry, label = np.nonzero(values["true"])
        return self._count_classes(row[entry], label, values["score"][entry, label])

    def _guarantee(self) -> tuple[Conformal, list[str]]:
        if not self.totals.scored:
            raise ValueError(
                "No row given to `conformalize` has a true label, so there is nothing for a set to "
                "hold. Pass rows that have labels, with a 1 for each; or no y, for `p_value` alone."
            )
        thresholds, warnings = self._thresholds(weighted=True)
        return self._conformal(thresholds, *self._decisions()), warnings


def held_out(likelihood: Likelihood, outputs: int) -> type[HeldOut]:
    """The class that scores the held-out rows of this kind of head."""
    if not likelihood.takes_logits:
        return HeldOutTargets
    return HeldOutLabels if likelihood.multi_label(outputs) else HeldOutClasses
