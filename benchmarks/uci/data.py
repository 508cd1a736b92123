"""The UCI sets and their splits, standardised on the training rows."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

DEVELOPMENT = ("boston", "concrete", "energy", "kin8nm", "yacht")
HELD_OUT = ("naval", "power", "protein", "wine")
VALIDATION_SHARE = 0.15
OVERFIT_ROWS = 400

Rows = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Split:
    train: Rows
    validation: Rows
    test: Rows
    target_sd: float


@cache
def read_table(root: Path, name: str) -> Rows:
    folder = root / "uci" / "standard" / name / "data"
    table = np.loadtxt(folder / "data.txt")
    features = np.loadtxt(folder / "index_features.txt", dtype=int)
    target = np.loadtxt(folder / "index_target.txt", dtype=int, ndmin=1)
    return table[:, features], table[:, target]


def load_split(root: Path, name: str, kind: str, index: int) -> Split:
    """`kind` is "standard", "gap", or "overfit": a standard split with few training rows."""
    x, y = read_table(root, name)
    folder = root / "uci" / ("gap" if kind == "gap" else "standard") / name / "data"
    rows = np.loadtxt(folder / f"index_train_{index}.txt").astype(int)
    test = np.loadtxt(folder / f"index_test_{index}.txt").astype(int)
    rows = np.random.default_rng(index).permutation(rows)
    validation, train = np.split(rows, [round(VALIDATION_SHARE * len(rows))])
    if kind == "overfit":
        train = train[:OVERFIT_ROWS]
    x_sd, y_sd = x[train].std(0), y[train].std()
    x = ((x - x[train].mean(0)) / np.where(x_sd > 1e-9, x_sd, 1)).astype("float32")
    y = ((y - y[train].mean()) / y_sd).astype("float32")
    return Split(*((x[part], y[part]) for part in (train, validation, test)), float(y_sd))
