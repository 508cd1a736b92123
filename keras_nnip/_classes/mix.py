"""The rates at which the classes come: in a sample, and in the rows that the model will meet."""

from typing import NamedTuple

import numpy as np

from keras_nnip._core import two_sample
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample, target_totals
from keras_nnip._gp.problem import Problem


def varied(rows: Rows | None) -> bool:
    """Whether the rows have different labels, without which they tell nothing of the logits."""
    return rows is not None and bool(
        np.any(
            np.fmax.reduce(rows.target, initial=-np.inf)
            > np.fmin.reduce(rows.target, initial=np.inf)
        )
    )


class Mix(NamedTuple):
    rates: np.ndarray  # [K]
    rows: np.ndarray  # how many independent ones they are worth: [1], or one for each class

    @classmethod
    def of(cls, sample: Sample) -> "Mix":
        """The mix of all the rows seen. Their sample would miss a rare class's rate by far."""
        totals = target_totals(sample.rows) if sample.totals is None else sample.totals
        rows = sample.seen / sample.rounds / np.mean(sample.rows.relative_weight() ** 2)
        return cls(np.round(totals[0] / totals[1], 12), rows * sample.rows.presence.mean(0))

    @property
    def variance(self) -> np.ndarray:
        """The sampling variance `[K]` of the rates' log odds."""
        return 1 / (self.rows * self.rates * (1 - self.rates) + 0.25)


_ONE_CLASS = (
    "All the rows have the same label, which tells nothing of the probabilities, so they are the "
    "network's own. Calibrate on rows of every class, in their true mix."
)
_NO_LABELS = (
    "With no labels the probabilities are the network's own, also after class_weight. Pass y."
)


def _name(output: int, exclusive: bool) -> str:
    return f"class {output}" if exclusive else f"a 1 in output {output}"


def _joined(training: Mix, validation: Mix, exclusive: bool) -> tuple[Mix, list[str], list[str]]:
    """The mix of all the rows, unless the validation rows plainly have another.

    The training rows have then been resampled or weighted. But if either kind lacks a class, the
    rows were sorted by class before they were split.
    """
    rows, sizes = training.rows + validation.rows, (training.rows, validation.rows)
    pooled = (training.rows * training.rates + validation.rows * validation.rates) / rows
    scores = np.abs(two_sample.share_scores(training.rates, validation.rates, *sizes))
    differs = scores > two_sample.critical_score(RECIPE.common.p_value / len(scores))
    lacks = differs & np.isin([training.rates, validation.rates], (0, 1)).any(0)
    own = differs.any() & ~lacks.any() if exclusive else differs & ~lacks
    # A class that only chance has kept out of the validation rows keeps its rate.
    own = own & (validation.rates > 0)

    def contrast(among: np.ndarray) -> str:
        worst = int(np.argmax(scores * among))
        return (
            f"{validation.rates[worst]:.1%} of the validation rows have {_name(worst, exclusive)}, "
            f"and {training.rates[worst]:.1%} of the training rows"
        )

    warnings = bool(lacks.any()) * [
        f"The validation or the training rows lack a class, as when they were sorted by class: "
        f"{contrast(lacks)}. So the probabilities have the rates of all the rows together. Shuffle "
        "the rows before you split them, and give the validation rows the true mix of classes."
    ]
    hints = bool(own.any()) * [
        f"The probabilities have the validation rows' mix of classes: {contrast(own)}. That is "
        "right if the training rows were resampled. If not, shuffle before you split the rows."
    ]
    mix = Mix(np.where(own, validation.rates, pooled), np.where(own, validation.rows, rows))
    return mix, warnings, hints


def _weighting(sample: Sample, exclusive: bool) -> list[str]:
    """Weights may restore the true mix or balance the classes, and the data cannot tell which."""
    rows = sample.rows
    if sample.is_merged or not np.ptp(rows.weight):
        return []
    both = target_totals(rows), target_totals(rows._replace(weight=np.ones((rows.size, 1))))
    weighted, plain = (each[0] / each[1] for each in both)
    scores = np.abs(two_sample.share_scores(weighted, plain, rows.size, rows.size))
    worst = int(scores.argmax())
    return bool(scores[worst] > two_sample.critical_score(RECIPE.common.p_value)) * [
        f"The probabilities are those of the rows as weighted, of which {weighted[worst]:.1%} have "
        f"{_name(worst, exclusive)}, against {plain[worst]:.1%} without the weights. If those only "
        "balance the classes, calibrate without them."
    ]


def to_come(problem: Problem, exclusive: bool) -> tuple[Mix | None, list[str], list[str]]:
    """The mix that the probabilities are to have, if the labels tell; the warnings and hints."""
    samples = [s for s in (problem.training, problem.validation) if s and s.rows.target.shape[1]]
    if not samples:
        return None, [], [_NO_LABELS]
    mixes = list(map(Mix.of, samples))
    mix, warnings, hints = mixes[0], list[str](), list[str]()
    if len(mixes) > 1:
        mix, warnings, hints = _joined(mixes[0], mixes[1], exclusive)
    if not any(varied(sample.rows) for sample in samples):
        return None, warnings or [_ONE_CLASS], []
    rates = (mix.rates * mix.rows + 0.01) / (mix.rows + 0.02)  # never quite 0 or 1
    return Mix(rates, mix.rows), warnings, hints + _weighting(samples[-1], exclusive)
