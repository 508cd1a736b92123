"""Picks the rows whose labels would most lower a GP's variance, summed over some rows."""

import numpy as np


class Belief:
    """A GP at `N` rows. A pick changes its covariance by rank one, whatever the label will be."""

    def __init__(self, covariance: np.ndarray, noise: np.ndarray, weight: np.ndarray) -> None:
        """`weight` is how much each row's variance counts."""
        self._prior, self._weight, self._learnt = covariance, weight, np.zeros((0, len(weight)))
        self._variance = covariance.diagonal() * (1 + 1e-6) + noise + 1e-300  # of a label
        self._squares = weight @ covariance**2

    @property
    def gains(self) -> np.ndarray:
        """How far each row's label would lower the sum."""
        return np.maximum(self._squares, 0) / self._variance

    def _times(self, vector: np.ndarray) -> np.ndarray:
        return self._prior @ vector - self._learnt @ vector @ self._learnt

    def observe(self, row: int) -> None:
        step = (self._prior[row] - self._learnt[:, row] @ self._learnt) / self._variance[row] ** 0.5
        self._squares += step * (
            step * (self._weight @ step**2) - 2 * self._times(self._weight * step)
        )
        self._variance = np.maximum(self._variance - step**2, 1e-9 * self._variance)
        self._learnt = np.r_[self._learnt, [step]]


def greedy(beliefs: list[Belief], copies: np.ndarray, count: int) -> list[int]:
    """`count` rows in turn, each the best given those before it, and at most `copies` times."""
    left, picks = copies.copy(), []
    for _ in range(count):
        picks.append(int(np.where(left > 0, sum(each.gains for each in beliefs), -1).argmax()))
        left[picks[-1]] -= 1
        for belief in beliefs:
            belief.observe(picks[-1])
    return picks
