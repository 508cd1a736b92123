"""From the scores of held-out rows to the blocks "conformal" and "alarms"."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal import learn_then_test
from keras_nnip._conformal.guarantees import (
    ALARM_SCORES,
    ENDED_BY_CONFORMALIZE,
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
from keras_nnip._conformal.strata import Strata
from keras_nnip._conformal.thresholds import FEWEST_RANKS, NoRoomError, Thresholds
from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import require_known
from keras_nnip._likelihoods.classifier import odds_against, of_class
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._predictive.scoring import Z95

_ENOUGH_ROWS = 10
# The fewest rows that Learn then Test starts at. Fewer can hardly show an error of 5%, or of 20%.
_LEAST_ACCEPTED, _LEAST_SELECTED = 64, 20

Values = dict[str, Any]  # each [N, ...]


def _shares(units: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 over the entries with the same value."""
    _, place, counts = np.unique(units, return_inverse=True, return_counts=True)
    return 1 / counts[place]


class Totals(NamedTuple):
    """Sums that add over chunks and workers."""

    rows: Any = 0
    scored: Any = 0  # the rows that the guarantee rests on
    weight: Any = 0  # of those
    squares: Any = 0  # of their weights
    known: Any = 0  # each output's targets
    censored: Any = 0


class HeldOut(ABC):
    """Gathers one head's scores. Copies count each time, and a sequence counts as one row."""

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
    def measure(dist: Any, target: tf.Tensor) -> Values:
        """Each row's "score" for its float64 target, and whatever else `add` needs."""

    @abstractmethod
    def _add_scores(self, row: np.ndarray, values: Values) -> np.ndarray:
        """Of entries with some known target. It returns the rows that the guarantee rests on."""

    @abstractmethod
    def _guarantee(self) -> tuple[Conformal, list[str]]:
        """The block "conformal", and the warnings."""

    def add(self, row: np.ndarray, values: Values) -> None:
        """`row` ascends. With targets, the `values` also say which are "known" and "censored"."""
        novelty = special.logit(values["novelty"].astype(float))
        self.histograms["novelty"].add(0, novelty, _shares(row) * self._strata.weight(row))
        more = Totals(len(np.unique(row)))
        if "score" in values:
            self.labelled, known = True, values["known"]
            # A band is for a whole sequence, also where a position has no target at all.
            values = values | {"whole": ~np.isin(row, row[~known.all(1)])}
            if (some := known.any(1)).any():
                scored = self._add_scores(row[some], {name: v[some] for name, v in values.items()})
                weight = self._strata.weight(np.unique(scored))
                sums = len(weight), weight.sum(), weight @ weight
                more = Totals(more.rows, *sums, known.sum(0), values["censored"].sum())
        self.totals = Totals(*map(np.add, self.totals, more))

    def _count(self, row: np.ndarray, slots: Any, score: Any, share: Any) -> None:
        for group, weight in self._strata.memberships(row):
            self.histograms["score"].add(self._slots * group + slots, score, share * weight)

    def _conformal(self, *thresholds: Any) -> Conformal:
        (_, rows, weight, squares, _, censored), strata = self.totals, self._strata
        return Conformal(rows, self._slots, strata.keys, *thresholds)._replace(
            effective_rows=0 if strata.weights is None else weight**2 / squares,
            learnt=float(strata.are_learnt),
            censored=censored,
        )

    def blocks(self) -> tuple[dict[str, Any], list[str]]:
        """The blocks that change, and the warnings."""
        weighted = self._strata.are_unequal
        logits = Thresholds.of(self.histograms["novelty"], ALARM_SCORES, weighted=weighted)
        # Unused places become 1, which no novelty exceeds.
        novelties = logits._replace(scores=special.expit(logits.scores))
        blocks: dict[str, Any] = {"alarms": Alarms(self.totals.rows, novelties)}
        if not self.labelled:
            return blocks, []
        require_known(np.atleast_1d(self.totals.known), "the rows given to `conformalize`")
        conformal, warnings = self._guarantee()
        return blocks | {"conformal": conformal, **dict.fromkeys(ENDED_BY_CONFORMALIZE)}, warnings


class HeldOutTargets(HeldOut):
    """For intervals. The slots are the sides of each output, of their sum, and of the band."""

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
    def measure(dist: Any, target: tf.Tensor) -> Values:
        (below, up_to), (least, most) = dist.predictive()._scores(target), dist._table("bounds")
        beyond = tf.reduce_any((target < least) | (target > most), 1)
        summed = score_of_sum(dist.total(), target)
        return {"score": below, "up to": up_to, "sum": summed, "beyond": beyond}

    def _add_scores(self, row: np.ndarray, values: Values) -> np.ndarray:
        """A censored target counts as its floor, which can only lower a lower bound."""
        if values["beyond"].any():
            raise ValueError(
                "Some targets lie outside `bounds`, by less than float32 can show, where no "
                "interval holds them. Clip y to the bounds, as by np.clip, or widen those."
            )
        spread = spread_scores(values["score"], values["up to"], draws(values["key"]))
        sides = side_scores(np.c_[spread, values["sum"]])  # [N, K + 1, SIDES]
        each, band = np.split(np.arange(self._slots), [-len(SIDES)])
        known = np.c_[values["known"], values["known"].all(1)]
        _, starts, place = np.unique(row, return_index=True, return_inverse=True)
        shares = known / np.maximum(np.add.reduceat(known, starts, dtype=int), 1)[place]
        self._count(row, each, sides.reshape(len(row), -1), np.repeat(shares, len(SIDES), 1))
        worst = np.maximum.reduceat(sides[:, :-1].max(1), starts)
        self._count(row[starts], band, worst, values["whole"][starts, None])
        return row

    def _guarantee(self) -> tuple[Conformal, list[str]]:
        scores, weighted = self.histograms["score"], self._strata.are_unequal
        thresholds = Thresholds.of(scores, self._room, overall=self._slots, weighted=weighted)
        conformal, warnings = self._conformal(thresholds), []
        # Any targets can be given a guarantee, also the wrong ones.
        medians = conformal.at(0.5, side_slot(np.arange(self._outputs), "both"))
        telling = (self.totals.known >= _ENOUGH_ROWS) & np.isfinite(medians)
        if not conformal.censored and np.any(telling & (medians >= Z95)):
            warnings += [
                "Most targets given to `conformalize` lie outside the calibration's 95% intervals. "
                "The intervals are now wide enough for targets like these. Check that they are in "
                "the network's units, and in the order of x's rows."
            ]
        return conformal, warnings


class HeldOutClasses(HeldOut):
    """For sets, `accept` and `select`. The slots are all classes together, and then each class."""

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
    def measure(dist: Any, target: tf.Tensor) -> Values:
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

    def _add_selections(self, odds: np.ndarray, true: np.ndarray, known: Any = 1.0) -> None:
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
        shares = np.stack([_shares(row), _shares(row * self._slots + label)], 1)
        self._count(row, np.stack([0 * label, 1 + label], 1), score[:, None], shares)
        return row

    def _thresholds(self, weighted: bool) -> tuple[Thresholds, list[str]]:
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
        accept, select = self.histograms["accept"], self.histograms["select"]
        accepted = learn_then_test.thresholds(accept, np.ones(1), _LEAST_ACCEPTED, most_doubt=0)
        if not self._selects:
            return accepted, None
        return accepted, learn_then_test.thresholds(select, self._rates, _LEAST_SELECTED)

    def _guarantee(self) -> tuple[Conformal, list[str]]:
        thresholds, warnings = self._thresholds(self._strata.are_unequal)
        group, slot = np.divmod(np.unique(self.histograms["score"].bins()[0]), self._slots)
        classes = np.bincount(group[slot > 0])  # overall, and in each group
        if (
            classes[0] > 1
            and len(classes) > 1
            and classes[1:].max() == 1
            and self.totals.scored >= _ENOUGH_ROWS * len(classes)
        ):
            warnings += [LABELS_AS_GROUPS]
        return self._conformal(thresholds, *self._decisions()), warnings


class HeldOutLabels(HeldOutClasses):
    """For a multi-label head. Its sets score only the true labels, and it has no `accept`."""

    @staticmethod
    def measure(dist: Any, target: tf.Tensor) -> Values:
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
    """How `conformalize` scores a head's outcomes."""
    if not likelihood.takes_logits:
        return HeldOutTargets
    return HeldOutLabels if likelihood.multi_label(outputs) else HeldOutClasses
