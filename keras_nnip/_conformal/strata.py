"""What the user says of the held-out rows: the group and the weight of each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np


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
