"""From the scores of held-out rows to the blocks "conformal" and "alarms"."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.guarantees import ALARM_SCORES, Alarms, Conformal, side_slot
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._conformal.learn_then_test import acceptance
from keras_nnip._conformal.nonconformity import (
    SIDES,
    odds_against,
    of_class,
    side_scores,
    spread_scores,
)
from keras_nnip._conformal.thresholds import NoRoomError, Thresholds
from keras_nnip._predictive.scoring import Z95

# How many standard errors above the natural rate of repeats are too many.
_SURPRISE = 4
_ENOUGH_ROWS = 10

Values = dict[str, Any]  # each [N, ...]


def _shares(units: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 over the entries with the same value."""
    _, place, counts = np.unique(units, return_inverse=True, return_counts=True)
    return 1 / counts[place]


class HeldOut(ABC):
    """Gathers one head's scores. Copies count each time, and a sequence counts as one row."""

    # Labels come in several forms. A real target has one, and so tells a copy from a like row.
    _targets_identify_rows = False

    def __init__(self, outputs: int, reference: Any) -> None:
        self._outputs, self._slots = outputs, self.slot_count(outputs)
        self._seen = {
            "training": reference.training,
            "validation": reference.validation,
            "the inputs of training or validation": reference.inputs,
        }
        self._random = np.random.default_rng(0)
        self.labelled = False
        self.histograms = {name: Histogram() for name in ("novelty", "score", "doubt")}
        # For each set of seen rows: the repeats, and the rows judged.
        self.repeats = np.zeros((len(self._seen), 2))

    @staticmethod
    @abstractmethod
    def slot_count(outputs: int) -> int:
        """How many sets of scores each group has."""

    @staticmethod
    @abstractmethod
    def measure(dist: Any, target: tf.Tensor) -> Values:
        """Each row's "score" under its `PredictiveNormal`, and whatever else `add` needs."""

    @abstractmethod
    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None: ...

    @abstractmethod
    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[Conformal | None, list[str]]:
        """The block "conformal", and the warnings."""

    def add(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        """`row` ascends, and `group` counts from 1."""
        novelty = special.logit(values["novelty"].astype(float))
        self.histograms["novelty"].add(0, novelty, _shares(row))
        exact = "score" in values and self._targets_identify_rows
        keys = values["key"], values["key"], values["input key"][: 0 if exact else None]
        self.repeats += [seen.repeats(k) for seen, k in zip(self._seen.values(), keys, strict=True)]
        if "score" in values:
            self.labelled = True
            self._add_scores(row, group, values)

    def _count(self, group: np.ndarray | None, slots: Any, score: Any, weight: Any) -> None:
        self.histograms["score"].add(slots, score, weight)
        if group is not None:
            self.histograms["score"].add(self._slots * group[:, None] + slots, score, weight)

    def _repeated(self) -> list[str]:
        for (name, seen), (repeats, judged) in zip(self._seen.items(), self.repeats, strict=True):
            # The natural rate is itself an estimate, from `size` rows.
            size = float(seen.count) + 1
            rate = min(float(seen.natural_rate) + 1 / size, 1)
            error = np.sqrt(judged * rate * (1 - rate) * (1 + judged / size))
            if repeats > judged * rate + _SURPRISE * error:
                return [
                    f"About {repeats / judged:.0%} of the rows given to `conformalize` repeat "
                    f"{name} rows, which is more than chance would give. All were used, but the "
                    "guarantee holds only for rows that nothing else has seen. Pass such rows."
                ]
        return []

    def blocks(self, groups: np.ndarray) -> tuple[dict[str, Any], list[str]]:
        """The blocks that change, and the warnings."""
        rows = round(self.histograms["novelty"].contents()[1].sum())
        logits = Thresholds.of(self.histograms["novelty"], ALARM_SCORES)
        # Unused places become 1, which no novelty exceeds.
        blocks = {"alarms": Alarms(rows, logits._replace(scores=special.expit(logits.scores)))}
        conformal, warnings = self._guarantee(rows, groups) if self.labelled else (None, [])
        changed = {} if conformal is None else {"conformal": conformal, "tracking": None}
        return blocks | changed, self._repeated() + warnings


class HeldOutTargets(HeldOut):
    """For intervals. The slots are the sides of each output, and then those of their sum."""

    _targets_identify_rows = True

    @staticmethod
    def slot_count(outputs: int) -> int:
        return len(SIDES) * (outputs + 1)

    @staticmethod
    def measure(dist: Any, target: tf.Tensor) -> Values:
        total, size = dist.total(), tf.abs(target)
        below, up_to = spread_scores(dist.predictive(), target)
        each = side_scores(below, up_to, size / dist.stddev())
        z = (tf.reduce_sum(target, 1, keepdims=True) - total.loc) / total.scale
        summed = side_scores(z, z, tf.reduce_sum(size, 1, keepdims=True) / total.scale)
        sides = tf.concat([each, summed], 1)  # [N, K + 1, SIDES]
        return {"score": tf.reshape(sides, [-1, sides.shape[1] * sides.shape[2]])}

    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        self._count(group, np.arange(self._slots), values["score"], _shares(row)[:, None])

    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[Conformal, list[str]]:
        room = Conformal.room(self._slots)
        try:
            thresholds = Thresholds.of(self.histograms["score"], room)
        except NoRoomError:
            raise ValueError(
                f"A head with {self._outputs:,} outputs has room for the scores of "
                f"{Thresholds.most_cells(room) // self._slots - 1:,} groups. Merge some groups."
            ) from None
        conformal = Conformal(rows, self._slots, groups, thresholds, None)
        # Any targets can be given a guarantee, also the wrong ones.
        medians = conformal.at(0.5, side_slot(np.arange(self._outputs), "both"))
        if rows < _ENOUGH_ROWS or np.max(medians) < Z95:
            return conformal, []
        return conformal, [
            "Most targets given to `conformalize` lie outside the calibration's 95% intervals. The "
            "intervals are now wide enough for targets like these. Check that they are in the "
            "network's units, and in the order of x's rows."
        ]


class HeldOutClasses(HeldOut):
    """For sets and `accept`. The slots are all classes together, and then each class."""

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
        return {"label": label, "score": score, "doubt": doubt, "wrong": guess != label}

    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        # A binomial test needs independent rows, so one position stands for each sequence.
        _, starts, lengths = np.unique(row, return_index=True, return_counts=True)
        one, label = starts + self._random.integers(lengths), values["label"]
        self.histograms["doubt"].add(values["wrong"][one], values["doubt"][one], 1.0)
        weight = np.stack([_shares(row), _shares(row * self._slots + label)], 1)
        self._count(group, np.stack([0 * label, 1 + label], 1), values["score"][:, None], weight)

    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[Conformal | None, list[str]]:
        scores, slots, warnings = self.histograms["score"], self._slots, []
        room, accepted = Conformal.room(slots), acceptance(self.histograms["doubt"])
        try:
            thresholds = Thresholds.of(scores, room)
        except NoRoomError:
            thresholds = Thresholds.of(scores, room, lambda c: (c < slots) | (c % slots == 0))
            warnings += [
                "There is no room for the scores of each class within each group, so sets with "
                "both `groups` and `by_class` will be full. Either alone works. To have both, "
                "merge groups."
            ]
        return Conformal(rows, slots, groups, thresholds, accepted), warnings


class HeldOutLabels(HeldOutClasses):
    """For a multi-label head, which has no sets."""

    @staticmethod
    def measure(dist: Any, target: tf.Tensor) -> Values:
        return {"score": target[:, :0]}

    def _add_scores(self, row: np.ndarray, group: np.ndarray | None, values: Values) -> None:
        pass

    def _guarantee(self, rows: int, groups: np.ndarray) -> tuple[None, list[str]]:
        return None, ["A multi-label head has no sets, so `conformalize` set only its `p_value`."]
