"""From the scores of held-out rows to the blocks "conformal" and "alarms"."""

from typing import Any

import numpy as np
from scipy import special

from keras_nnip._conformal import guarantees
from keras_nnip._conformal.guarantees import Alarms, Conformal
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._conformal.learn_then_test import acceptance
from keras_nnip._conformal.thresholds import NoRoomError, Thresholds
from keras_nnip._likelihoods.protocol import Blocks, Setup
from keras_nnip._novelty.reference import Keys
from keras_nnip._predictive.scoring import Z95

# How many standard errors above the natural rate of repeats are too many.
_SURPRISE = 4
_ENOUGH_ROWS = 10


def _shares(units: np.ndarray) -> np.ndarray:
    """Weights that sum to 1 over the entries of each unit."""
    _, place, counts = np.unique(units, return_inverse=True, return_counts=True)
    return 1 / counts[place]


class HeldOut:
    """Gathers one head's scores. Copies count each time, and a sequence counts as one row."""

    def __init__(self, setup: Setup, blocks: Blocks) -> None:
        self._setup, reference = setup, blocks["reference"]
        self._seen = {
            "training": reference.training,
            "validation": reference.validation,
            "the inputs of training or validation": reference.inputs,
        }
        self._slots = guarantees.slot_count(setup.layout, setup.likelihood)
        self._random = np.random.default_rng(0)
        self.labelled = False
        self.histograms = {name: Histogram() for name in ("novelty", "score", "doubt")}
        # For each set of seen rows: the repeats, and the rows judged.
        self.repeats = np.zeros((len(self._seen), 2))

    def add(self, row: np.ndarray, group: np.ndarray | None, values: dict[str, np.ndarray]) -> None:
        """`row` ascends, and `group` counts from 1."""
        share = _shares(row)
        self.histograms["novelty"].add(0, special.logit(values["novelty"].astype(float)), share)
        # Labels come in several forms. A real target has one, and tells a copy from a like row.
        exact = "score" in values and "label" not in values
        keys = values["key"], values["key"], values["input key"][: 0 if exact else None]
        self.repeats += list(map(Keys.repeats, self._seen.values(), keys))
        self.labelled |= "score" in values or "labels" in values
        if "label" in values:
            # A binomial test needs independent rows, so one position stands for each sequence.
            _, starts, lengths = np.unique(row, return_index=True, return_counts=True)
            one = starts + self._random.integers(lengths)
            self.histograms["doubt"].add(values["wrong"][one], values["doubt"][one], 1.0)
            label, score = values["label"], values["score"][:, None]
            slots = np.stack([0 * label, 1 + label], 1)
            weight = np.stack([share, _shares(row * self._slots + label)], 1)
        elif "score" in values:
            slots, score, weight = np.arange(self._slots), values["score"], share[:, None]
        else:
            return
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

    def _unlike(self, conformal: Conformal) -> list[str]:
        """Any targets can be given a guarantee, also the wrong ones."""
        outputs = np.arange(self._setup.layout.outputs)
        medians = conformal.at(0.5, guarantees.side_slot(outputs, "both"))
        if conformal.rows < _ENOUGH_ROWS or np.max(medians) < Z95:
            return []
        return [
            "Most targets given to `conformalize` lie outside the calibration's 95% intervals. The "
            "intervals are now wide enough for targets like these. Check that they are in the "
            "network's units, and in the order of x's rows."
        ]

    def _thresholds(self, warnings: list[str]) -> Thresholds:
        setup, histogram, slots = self._setup, self.histograms["score"], self._slots
        size = guarantees.score_count(setup.layout, setup.likelihood)
        try:
            return Thresholds.of(histogram, size)
        except NoRoomError:
            if not setup.likelihood.classifies:
                raise ValueError(
                    f"A head with {setup.layout.outputs:,} outputs has room for the scores of "
                    f"{Thresholds.most_cells(size) // slots - 1:,} groups. Merge some groups."
                ) from None
        warnings += [
            "There is no room for the scores of each class within each group, so sets with both "
            "`groups` and `by_class` will be full. Either alone works. To have both, merge groups."
        ]
        return Thresholds.of(histogram, size, lambda cells: (cells < slots) | (cells % slots == 0))

    def blocks(self, groups: np.ndarray) -> tuple[dict[str, Any], list[str]]:
        """The blocks that change, and the warnings."""
        setup, warnings = self._setup, self._repeated()
        rows = round(self.histograms["novelty"].contents()[1].sum())
        logits = Thresholds.of(self.histograms["novelty"], guarantees.NOVELTIES)
        # Unused places become 1, which no novelty exceeds.
        novelties = logits._replace(scores=special.expit(logits.scores))
        blocks: dict[str, Any] = {"alarms": Alarms(rows, novelties)}
        if self.labelled and guarantees.is_multi_label(setup.layout, setup.likelihood):
            warnings += [
                "A multi-label head has no sets, so `conformalize` set only its `p_value`."
            ]
        elif self.labelled:
            accepted = acceptance(self.histograms["doubt"]) if setup.likelihood.classifies else None
            conformal = Conformal(rows, self._slots, groups, self._thresholds(warnings), accepted)
            blocks |= {"conformal": conformal, "tracking": None}
            warnings += [] if setup.likelihood.classifies else self._unlike(conformal)
        return blocks, warnings
