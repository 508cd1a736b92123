"""Splits of whole tables, as a model meets them in use: at random, later, in new groups, beyond."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.regression.data import VALIDATION_SHARE, Rows, Split, read_table, standardised

# Choices are made on the development tables alone, and there on `tuning` splits.
DEVELOPMENT = ("kegg", "hotels", "countries", "houses", "bike", "CPS1988", "pol")
TEST_SHARE, MOST_TEST_ROWS = 0.2, 5000

LARGE = ("kegg", "flights", "hotels", "protein")
# The leading columns of these tables are no inputs.
_LABELS = {"kegg": 0, "flights": 0, "hotels": 1, "houses": 1, "countries": 1, "storms": 1}
_LABELS |= {"pupils": 2}
_TIMES = {
    "hotels": ["arrival_date_num"],
    "houses": ["date"],
    "flights": ["month", "day"],
    "storms": ["year"],
    "countries": ["year"],
}
_GROUPS = {
    "countries": ["country"],
    "storms": ["name", "year"],
    "pupils": ["schoolid"],
    "houses": ["city"],
}
TABLES = {
    "random": (*LARGE, "bike", "CPS1988", "pol", "elevators", "kin40k", *_GROUPS),
    "later": tuple(_TIMES),
    "groups": tuple(_GROUPS),  # the validation rows are from the training rows' groups
    "groups apart": tuple(_GROUPS),  # and here from others
    "beyond": ("kegg", "hotels", "CPS1988", "bike", "flights", "protein", "elevators"),
}


def frame(root: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(root / "deployed" / f"{name}.csv.gz")


def _table(root: Path, name: str) -> Rows:
    if name not in _LABELS:
        return read_table(root, name)
    table = frame(root, name)
    inputs = pd.get_dummies(table.iloc[:, _LABELS[name] : -1])
    return inputs.to_numpy(float), table.iloc[:, -1:].to_numpy(float)


def _ranks(root: Path, name: str, columns: list[str]) -> np.ndarray:
    return frame(root, name).groupby(columns).ngroup().to_numpy()


def _most_telling_column(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of those with many values, the one that is most correlated with the target."""
    columns = [column for column in x.T if len(np.unique(column)) > 20]
    return max(columns, key=lambda column: abs(np.corrcoef(column, y[:, 0])[0, 1]))


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    tuning: bool = False
    network = "2x64"

    def __str__(self) -> str:
        return f"{self.name}-all-{self.kind}" + "-tuning" * self.tuning

    def _order(self, root: Path, rng: np.random.Generator) -> np.ndarray:
        """A value for each row. The rows with the highest are the test rows."""
        x, y = _table(root, self.name)
        if self.kind == "random":
            return rng.permutation(len(x))
        if self.kind == "later":
            return _ranks(root, self.name, _TIMES[self.name])
        if self.kind == "beyond":
            return _most_telling_column(x, y) + 1e-9 * rng.random(len(x))
        group = _ranks(root, self.name, _GROUPS[self.name])
        return rng.permutation(group.max() + 1)[group]

    def splits(self, root: Path) -> list[Split]:
        """Tuning leaves the test rows out altogether, and tests on the rows next to them."""
        rng = np.random.default_rng(0)
        order = self._order(root, rng)
        rest = rng.permutation(len(order))
        for _ in range(1 + self.tuning):
            last = order[rest] > np.quantile(order[rest], 1 - TEST_SHARE)
            test, rest = rest[last], rest[~last]
        ranks = order[rest] if self.kind in ("later", "groups apart") else np.arange(len(rest))
        held = ranks > np.quantile(ranks, 1 - VALIDATION_SHARE)
        parts = rest[~held], rest[held], test[:MOST_TEST_ROWS]
        return [standardised(_table(root, self.name), *parts)]


def cases(tuning: bool) -> list[Case]:
    return [
        Case(name, kind, tuning)
        for kind, names in TABLES.items()
        for name in names
        if name in DEVELOPMENT or not tuning
    ]
