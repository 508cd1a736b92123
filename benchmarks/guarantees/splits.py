"""Random halves of a pool of test rows: one for `conformalize`, and one to judge on.

Each row is scored once, and the library's own tables are then built for all splits together.
"""

from typing import Any

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator

from benchmarks.common import mean_and_error
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._conformal.thresholds import Thresholds

SPLITS = 200
LEVELS = (0.5, 0.9, 0.99)
BOUNDS_HEADER = ["", "Theorem", "Measured", "Standard errors outside"]


def halves(rows: int) -> list[np.ndarray]:
    """The held-out rows and the others, each `[SPLITS, rows / 2]`."""
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(rows), (SPLITS, 1)), axis=1)
    return np.split(orders, [rows // 2], 1)


def thresholds(scores: np.ndarray, held: np.ndarray, groups: np.ndarray) -> Any:
    """A function from a level to each row's threshold in each split, `[SPLITS, rows]`."""
    cells, tally = np.arange(len(held))[:, None] * (groups.max() + 1) + groups, Histogram()
    tally.add(np.take_along_axis(cells, held, 1), scores[held], 1.0)
    table = Thresholds.of(tally, held.size)
    return lambda level: table.at(cells, level).numpy()


def false_alarms(novelty: np.ndarray, held: np.ndarray, rest: np.ndarray) -> float:
    """The share of `p_value() <= 0.01`."""
    scores = special.logit(novelty.astype(float))
    limits = thresholds(scores, held, np.zeros(len(scores), int))(0.99)
    return np.take_along_axis(scores > limits, rest, 1).mean()


def within_bounds(name: str, level: float, coverage: Any, rows: int, slack: int) -> list[str]:
    """A table's row: the mean of `coverage` over splits, and the theorem's bounds for `rows`."""
    mean, error = mean_and_error(coverage)
    most = min(level + slack / (rows + 1), 1)
    outside = max(level - mean, mean - most, 0) / error
    return [name, f"{level:.0%} to {most:.1%}", f"{mean:.2%} ± {error:.2%}", f"{outside:.1f}"]


class Stored(BaseEstimator):
    """A network's outputs, for MAPIE, whose inputs are then row numbers."""

    def __init__(self, outputs: np.ndarray) -> None:
        self.outputs, self.fitted_ = outputs, True
        if outputs.ndim == 2:
            self.classes_ = np.arange(outputs.shape[1])

    def fit(self, x: Any, y: Any) -> "Stored":
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return self.outputs[np.asarray(x)[:, 0].astype(int)]

    def predict(self, x: np.ndarray) -> np.ndarray:
        found = self.predict_proba(x)
        return found.argmax(1) if found.ndim == 2 else found
