"""From the scores of held-out rows to the blocks "conformal" and "alarms"."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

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
from keras_nnip._conformal.thresholds import FEWEST_RANKS, NoRoomError, Thresholds
from keras_nnip._core.layout import Blocks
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


class HeldOut(ABC):
    """Gathers one head's scores. Copies count each time, and a sequence counts as one row."""

    def __init__(self, outputs: int, group_sizes: np.ndarray, blocks: Blocks) -> None:
        self._outputs, self._slots = outputs, self.slot_count(outputs)
        self._room = Conformal.room(self._slots)
        self.labelled = False
        cells = min(self._slots * (1 + len(group_sizes)), self._room // FEWEST_RANKS)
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
    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None: ...

    @abstractmethod
    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[Conformal, list[str]]:
        """The block "conformal", and the warnings."""

    def add(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        """`row` ascends, and `group` counts from 1."""
        novelty = special.logit(values["novelty"].astype(float))
        self.histograms["novelty"].add(0, novelty, _shares(row))
        if "score" in values:
            self.labelled = True
            self._add_scores(row, group, values)

    def _count(self, group: np.ndarray | None, slots: Any, score: Any, weight: Any) -> None:
        self.histograms["score"].add(slots, score, weight)
        if group is not None:
            self.histograms["score"].add(self._slots * group[:, None] + slots, score, weight)

    @property
    def rows(self) -> int:
        return round(self.histograms["novelty"].contents()[1].sum())

    def blocks(self, groups: np.ndarray) -> tuple[dict[str, Any], list[str]]:
        """The blocks that change, and the warnings."""
        rows, logits = self.rows, Thresholds.of(self.histograms["novelty"], ALARM_SCORES)
        # Unused places become 1, which no novelty exceeds.
        novelties = logits._replace(scores=special.expit(logits.scores))
        blocks: dict[str, Any] = {"alarms": Alarms(rows, novelties)}
        if not self.labelled:
            return blocks, []
        conformal, warnings = self._guarantee(rows, groups)
        return blocks | {"conformal": conformal, **dict.fromkeys(ENDED_BY_CONFORMALIZE)}, warnings


class HeldOutTargets(HeldOut):
    """For intervals. The slots are the sides of each output, of their sum, and of the band."""

    def __init__(self, outputs: int, group_sizes: np.ndarray, blocks: Blocks) -> None:
        super().__init__(outputs, group_sizes, blocks)
        ranks = Thresholds.spare(self._room, self._slots) // self._slots
        if np.minimum(group_sizes, FEWEST_RANKS).sum() > ranks:
            raise ValueError(
                f"`groups` has {len(group_sizes):,} different labels, and a head with {outputs:,} "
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

    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        if values["beyond"].any():
            raise ValueError(
                "Some targets lie outside `bounds`, by less than float32 can show, where no "
                "interval holds them. Clip y to the bounds, as by np.clip, or widen those."
            )
        spread = spread_scores(values["score"], values["up to"], draws(values["key"]))
        sides = side_scores(np.c_[spread, values["sum"]])  # [N, K + 1, SIDES]
        each, band = np.split(np.arange(self._slots), [-len(SIDES)])
        self._count(group, each, sides.reshape(len(row), -1), _shares(row)[:, None])
        starts = np.flatnonzero(np.diff(row, prepend=-1))
        worst = np.maximum.reduceat(sides[:, :-1].max(1), starts)
        self._count(None if group is None else group[starts], band, worst, 1.0)

    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[Conformal, list[str]]:
        thresholds = Thresholds.of(self.histograms["score"], self._room, overall=self._slots)
        conformal, warnings = Conformal(rows, self._slots, groups, thresholds), []
        # Any targets can be given a guarantee, also the wrong ones.
        medians = conformal.at(0.5, side_slot(np.arange(self._outputs), "both"))
        if rows >= _ENOUGH_ROWS and np.max(medians) >= Z95:
            warnings += [
                "Most targets given to `conformalize` lie outside the calibration's 95% intervals. "
                "The intervals are now wide enough for targets like these. Check that they are in "
                "the network's units, and in the order of x's rows."
            ]
        return conformal, warnings


class HeldOutClasses(HeldOut):
    """For sets, `accept` and `select`. The slots are all classes together, and then each class."""

    def __init__(self, outputs: int, group_sizes: np.ndarray, blocks: Blocks) -> None:
        super().__init__(outputs, group_sizes, blocks)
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

    def _one_of_each(self, row: np.ndarray) -> np.ndarray:
        """A binomial test needs independent rows, so one position stands for each sequence."""
        _, starts, lengths = np.unique(row, return_index=True, return_counts=True)
        return starts + self._random.integers(lengths)

    def _add_selections(self, odds: np.ndarray, true: np.ndarray) -> None:
        self.histograms["select"].add(2 * np.arange(true.shape[1]) + ~true, odds, 1.0)

    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        one, label = self._one_of_each(row), values["label"]
        # Easy rows would otherwise pay for taking some on which the network is likely wrong.
        likely = one[values["doubt"][one] < 0]
        self.histograms["accept"].add(values["wrong"][likely], values["doubt"][likely], 1.0)
        if self._selects:
            true = label[one, None] == np.arange(len(self._rates))
            self._add_selections(values["odds"][one], true)
        self._count_classes(row, group, label, values["score"])

    def _count_classes(
        self, row: np.ndarray, group: np.ndarray | None, label: np.ndarray, score: np.ndarray
    ) -> None:
        weight = np.stack([_shares(row), _shares(row * self._slots + label)], 1)
        self._count(group, np.stack([0 * label, 1 + label], 1), score[:, None], weight)

    def _thresholds(self, risk_control: bool = False) -> tuple[Thresholds, list[str]]:
        scores, slots = self.histograms["score"], self._slots
        of_cells = partial(
            Thresholds.of, scores, self._room, overall=slots, risk_control=risk_control
        )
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

    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[Conformal, list[str]]:
        thresholds, warnings = self._thresholds()
        group, slot = np.divmod(np.unique(self.histograms["score"].bins()[0]), self._slots)
        classes = np.bincount(group[slot > 0])  # overall, and in each group
        if (
            classes[0] > 1
            and len(classes) > 1
            and classes[1:].max() == 1
            and rows >= _ENOUGH_ROWS * len(classes)
        ):
            warnings += [LABELS_AS_GROUPS]
        return Conformal(rows, self._slots, groups, thresholds, *self._decisions()), warnings


class HeldOutLabels(HeldOutClasses):
    """For a multi-label head. Its sets score only the true labels, and it has no `accept`."""

    @staticmethod
    def measure(dist: Any, target: tf.Tensor) -> Values:
        return {"score": -dist._logits("conformalize")[1], "true": target > 0.5}

    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        if self._selects:
            one = self._one_of_each(row)
            self._add_selections(values["score"][one], values["true"][one])
        entry, label = np.nonzero(values["true"])
        group = None if group is None else group[entry]
        self._count_classes(row[entry], group, label, values["score"][entry, label])

    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[Conformal, list[str]]:
        cells, _, weights, _ = self.histograms["score"].bins()
        if not (rows := round(weights[cells == 0].sum())):
            raise ValueError(
                "No row given to `conformalize` has a true label, so there is nothing for a set to "
                "hold. Pass rows that have labels, with a 1 for each; or no y, for `p_value` alone."
            )
        thresholds, warnings = self._thresholds(risk_control=True)
        return Conformal(rows, self._slots, groups, thresholds, *self._decisions()), warnings


def held_out(likelihood: Likelihood, outputs: int) -> type[HeldOut]:
    """How `conformalize` scores a head's outcomes."""
    if not likelihood.takes_logits:
        return HeldOutTargets
    return HeldOutLabels if likelihood.multi_label(outputs) else HeldOutClasses
