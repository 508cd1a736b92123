"""The rates at which the classes come: in a sample, and in the rows that the model will meet."""

from typing import Any, NamedTuple

import numpy as np

from keras_nnip._core import two_sample
from keras_nnip._core.recipe import ClassRecipe
from keras_nnip._core.sample import Sample, target_totals


class Mix(NamedTuple):
    rates: np.ndarray  # [K]
    rows: Any  # how many independent ones they are worth: one number, or one for each

    @classmethod
    def of(cls, sample: Sample) -> "Mix":
        """Of all the rows seen. A sample would miss the rate of a rare class by far."""
        totals = target_totals(sample.rows) if sample.totals is None else sample.totals
        rows = sample.seen / sample.rounds / np.mean(sample.rows.relative_weight() ** 2)
        return cls(totals[:-1] / totals[-1], rows)

    @property
    def variance(self) -> np.ndarray:
        """`[K]`, of the rates' log odds."""
        return 1 / (self.rows * self.rates * (1 - self.rates) + 0.25)


def to_come(
    recipe: ClassRecipe, training: Mix | None, validation: Mix | None, exclusive: bool
) -> tuple[Mix, list[str]]:
    """The rates that the probabilities are to have, and the warnings.

    They are those of all the rows, unless the validation rows plainly have others: the training
    rows have then been resampled or weighted. But rows that lack a class cannot give its rate.
    """
    if training is None or validation is None:
        alone = training or validation
        assert alone is not None
        rates, rows, warnings = *alone, []
    else:
        rows = training.rows + validation.rows
        pooled = (training.rows * training.rates + validation.rows * validation.rates) / rows
        sizes = training.rows, validation.rows
        scores = np.abs(two_sample.share_scores(training.rates, validation.rates, *sizes))
        differs = scores > two_sample.critical_score(recipe.mix_p_value / len(scores))
        lacks = differs & np.isin(validation.rates, (0, 1))
        own = differs.any() & ~lacks.any() if exclusive else differs & ~lacks
        # A class that only chance has kept out of the validation rows keeps its rate.
        own = own & (validation.rates > 0)
        rates, rows = np.where(own, validation.rates, pooled), np.where(own, validation.rows, rows)
        warnings = [_lacking(int(lacks.argmax()), validation, exclusive)] if lacks.any() else []
    return Mix((rates * rows + 0.01) / (rows + 0.02), rows), warnings


def _lacking(output: int, validation: Mix, exclusive: bool) -> str:
    kind = "class" if exclusive else "a 1 in output"
    return (
        f"{'All' if validation.rates[output] else 'None'} of the validation rows "
        f"have {kind} {output}, and not by chance, as when the rows are sorted by class. So the "
        "probabilities have the rates of the training and validation rows together. If the model "
        "will meet another mix, pass validation rows with that mix, and some of each class."
    )
