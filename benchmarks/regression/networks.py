"""The networks that the benchmark compares, trained once and kept in the cache."""

from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from benchmarks.regression.data import Split, load_split, split_indices
from benchmarks.regression.training import Recipe, train

MEMBERS = 5
HIDDEN = {"1x50": (50,), "2x64": (64, 64), "2x256": (256, 256)}
# The best of `tune.py`'s grid for each network and number of outputs, apart from the overfitter.
RECIPES = {
    ("1x50", 1): Recipe(0.03, 0.01),
    ("2x64", 1): Recipe(0.01, 0.1),
    ("2x64", 2): Recipe(0.01, 0.1),
    ("2x64", 3): Recipe(0.01, 0.1),  # the quantile network borrows it
    ("2x256", 1): Recipe(0.001, 0.0),
}

Weights = list[np.ndarray]


@dataclass(frozen=True)
class Case:
    """A set under one kind of split: "random", "gap" or "overfit"."""

    name: str
    kind: str = "random"
    tuning: bool = False

    def __str__(self) -> str:
        return f"{self.name}-{self.kind}" + "-tuning" * self.tuning

    @property
    def network(self) -> str:
        return "2x256" if self.kind == "overfit" else "2x64"

    def splits(self, root: Path) -> list[Split]:
        indices = split_indices(root, self.name, self.tuning)
        return [load_split(root, self.name, self.kind, index) for index in indices]


def trained(
    case: Case, splits: list[Split], outputs: int, members: int, cache: Path
) -> list[list[Weights]]:
    """For each split, `members` networks: of the mean (`outputs=1`), or of mean and variance."""
    path = cache / "networks" / f"{case}-{members}x{outputs}.npz"
    if not path.exists():
        jobs = [split for split in splits for _ in range(members)]
        recipes = len(jobs) * [RECIPES[case.network, outputs]]
        weights, _ = train(jobs, recipes, HIDDEN[case.network], outputs, case.kind != "overfit")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path.with_suffix(".part.npz"), *weights)
        path.with_suffix(".part.npz").rename(path)
    stacked = list(np.load(path).values())
    networks = [[w[i] for w in stacked] for i in range(len(stacked[0]))]
    return [networks[i : i + members] for i in range(0, len(networks), members)]


def keras_weights(weights: Weights) -> Weights:
    return [w[0] if i % 2 else w for i, w in enumerate(weights)]


def as_keras(weights: Weights) -> keras.Model:
    *hidden, last = (kernel.shape[1] for kernel in weights[::2])
    layers = [keras.layers.Dense(width, "relu") for width in hidden]
    model = keras.Sequential([keras.Input(weights[0].shape[:1]), *layers, keras.layers.Dense(last)])
    model.set_weights(keras_weights(weights))
    return model


def load(root: Path, cache: Path, name: str, kind: str = "random") -> tuple[Split, keras.Model]:
    """A set's first split, and the plain network that was trained on it."""
    case = Case(name, kind)
    splits = case.splits(root)
    return splits[0], as_keras(trained(case, splits, 1, 1, cache)[0][0])
