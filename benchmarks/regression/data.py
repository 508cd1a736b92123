"""The 21 regression sets and their splits, standardised on the training rows."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

UCI = ("boston", "concrete", "energy", "kin8nm", "naval", "power", "protein", "wine", "yacht")
# Choices are made on the development sets alone, and there on `tuning` splits.
DEVELOPMENT = (
    *("boston", "concrete", "energy", "kin8nm", "naval", "yacht"),
    *("bike", "CPS1988", "gas", "MedExp", "NMES1988", "parkinsons", "pol", "Sacramento"),
)
HELD_OUT = ("power", "protein", "wine", "airfoil", "elevators", "kin40k", "Wage")
SETS = DEVELOPMENT + HELD_OUT

VALIDATION_SHARE = 0.15
FOLDS = 5
MOST_KNOWN_ROWS = 4000  # training and validation rows together
MOST_TEST_ROWS = 2000
OVERFIT_ROWS = 400
SMALL_SET_ROWS = 2000

Rows = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Split:
    """A target in its own units is `target_mean + target_sd * y`."""

    train: Rows
    validation: Rows
    test: Rows
    target_sd: float
    target_mean: float = 0.0


@cache
def read_table(root: Path, name: str) -> Rows:
    """Inputs, with text columns one-hot, and the target as a column."""
    if name not in UCI:
        table = pd.read_csv(root / "tables" / f"{name}.csv.gz")
        return pd.get_dummies(table.iloc[:, :-1]).to_numpy(float), table.iloc[:, -1:].to_numpy(
            float
        )
    folder = root / "uci" / "standard" / name / "data"
    table = np.loadtxt(folder / "data.txt")
    features = np.loadtxt(folder / "index_features.txt", dtype=int)
    target = np.loadtxt(folder / "index_target.txt", dtype=int, ndmin=1)
    return table[:, features], table[:, target]


def _published(root: Path, name: str, kind: str, index: int) -> list[np.ndarray]:
    folder = root / "uci" / kind / name / "data"
    return [np.loadtxt(folder / f"index_{p}_{index}.txt").astype(int) for p in ("train", "test")]


def standardised(table: Rows, train: np.ndarray, *others: np.ndarray) -> Split:
    x, y = table
    x_sd, y_sd, y_mean = x[train].std(0), y[train].std(), y[train].mean()
    x = ((x - x[train].mean(0)) / np.where(x_sd > 1e-9, x_sd, 1)).astype("float32")
    y = ((y - y_mean) / y_sd).astype("float32")
    return Split(*((x[part], y[part]) for part in (train, *others)), float(y_sd), float(y_mean))


def _train_and_validation(rows: np.ndarray, seed: int, most: int | None) -> list[np.ndarray]:
    rows = np.random.default_rng(seed).permutation(rows)[:most]
    return np.split(rows, [round(VALIDATION_SHARE * len(rows))])[::-1]


def published_split(root: Path, name: str, kind: str, index: int) -> Split:
    """A UCI set's "standard" or "gap" split with all its rows, as in the literature."""
    rows, test = _published(root, name, kind, index)
    return standardised(read_table(root, name), *_train_and_validation(rows, index, None), test)


def load_split(root: Path, name: str, kind: str = "random", index: int = 0) -> Split:
    """A split of at most 3,400 training rows.

    "random" tests on fold `index` of five, and "overfit" is that with few training rows. "gap"
    tests on the middle third of column `index` of a UCI set.
    """
    table, shuffle = read_table(root, name), np.random.default_rng(0).permutation
    if kind == "gap":
        rows, test = _published(root, name, kind, index)
        test = shuffle(test)
    else:
        folds = np.array_split(shuffle(len(table[0])), FOLDS)
        test, rows = folds.pop(index), np.concatenate(folds)
    train, validation = _train_and_validation(rows, index, MOST_KNOWN_ROWS)
    if kind == "overfit":
        train, validation = train[:OVERFIT_ROWS], validation[: OVERFIT_ROWS // 5]
    return standardised(table, train, validation, test[:MOST_TEST_ROWS])


def split_indices(root: Path, name: str, tuning: bool = False) -> range:
    """Two splits of a small set and one of a large one. Tuning has other test rows."""
    count = 2 if len(read_table(root, name)[0]) < SMALL_SET_ROWS else 1
    return range(2, 2 + count) if tuning else range(count)
