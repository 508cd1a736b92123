"""Which of a sample's rows share an input.

A fresh row either repeats an input that was seen, or has a new one. Leaving out one copy shows the
errors of the first kind, and leaving out all the rows with that input shows those of the second.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from keras_nnip._core.layout import MAX_AXES
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample
from keras_nnip._core.types import Array


def codes(values: Array) -> np.ndarray:
    """A whole number for each row, which equal rows share."""
    values = np.asarray(values, float)
    mixed = np.sum(values * np.random.default_rng(0).uniform(1, 2, values.shape[1]), 1)
    return np.unique(mixed, return_inverse=True)[1]


def recur_by_nature(rows: Rows) -> bool:
    """Whether the inputs take so few values that different cases share them."""
    first = np.unique(rows.key, return_index=True)[1]
    inputs = np.asarray(rows.inputs, float)[first]
    distinct, inputs = codes(inputs).max() + 1, inputs[:, :MAX_AXES]
    nearly_all = 1 - RECIPE.shares.minor
    if distinct < max(nearly_all * len(first), RECIPE.rows.fair):
        return True
    if max(len(np.unique(column)) for column in inputs.T) > nearly_all * distinct:
        return False
    # Where columns have few values, shuffling each on its own gives many of the same rows again.
    both = codes(np.r_[inputs, np.random.default_rng(0).permuted(inputs, axis=0)])
    matches = np.isin(both[len(first) :], both[: len(first)])
    return bool(matches.mean() > 1 - RECIPE.shares.bulk)


def group_sizes(labels: Array) -> np.ndarray:
    """For each row, how many rows have its label."""
    _, group, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return counts[group]


class Repeats(NamedTuple):
    """The sample's rows, grouped by their inputs. Where few repeat, each is a group of its own."""

    group: np.ndarray  # [N], the same for the same input
    held: np.ndarray  # [N, 1], how many of the data's copies each of the sample's stands for
    # The share of the rows that are evidence of their own. Copies that need not be other cases
    # count once, or they would pass for proof that there is no noise.
    independent_share: float

    @classmethod
    def of(cls, sample: Sample) -> "Repeats":
        rows, copies = sample.rows, sample.copies()
        natural = np.all(copies == 1) or recur_by_nature(rows)
        share = 1.0 if natural else float(np.mean(1 / copies))
        group, shares = codes(rows.inputs), RECIPE.shares
        if np.mean(copies > 1) < shares.small and np.mean(group_sizes(group) > 1) < shares.bulk:
            return cls(np.arange(rows.size), np.ones((rows.size, 1)), share)
        return cls(group, (copies / group_sizes(rows.key))[:, None], share)

    def total(self, values: Array) -> np.ndarray:
        """`[N, K]`: for each row, the sum of `values` over the copies with its input."""
        rows = np.arange(len(self.group))
        adding = sparse.csr_array((self.held[:, 0], (self.group, rows)))
        return (adding @ np.asarray(values))[self.group]

    @property
    def first(self) -> np.ndarray:
        """The place of each input's first row."""
        return np.sort(np.unique(self.group, return_index=True)[1])

    @property
    def repeated(self) -> np.ndarray:
        """`[N]`: whether the row's input would still be there without it."""
        return self.total(np.ones_like(self.held))[:, 0] > 1.5

    @property
    def once(self) -> np.ndarray:
        """`[N, 1]`: weights under which each input counts once."""
        return 1 / group_sizes(self.group)[:, None]
