"""Which networks the benchmark compares, trained once and kept in the cache."""

from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from benchmarks.uci.data import Split, load_split
from benchmarks.uci.training import Recipe, train

MEMBERS = 5
HIDDEN = {"1x50": (50,), "2x64": (64, 64), "2x256": (256, 256)}
# The best of `tune.py`'s grid for each network and number of outputs, apart from the overfitter.
RECIPES = {
    ("1x50", 1): Recipe(0.03, 0.01),
    ("1x50", 2): Recipe(0.03, 0.01),
    ("2x64", 1): Recipe(0.01, 0.1),
    ("2x64", 2): Recipe(0.01, 0.1),
    ("2x256", 1): Recipe(0.001, 0.0),
}
CASES = (
    ("1x50", "standard"),
    ("2x64", "standard"),
    ("1x50", "gap"),
    ("2x64", "gap"),
    ("2x256", "overfit"),
)

Weights = list[np.ndarray]


@dataclass(frozen=True)
class Case:
    name: str
    network: str
    kind: str

    def __str__(self) -> str:
        return f"{self.name}-{self.network}-{self.kind}"

    def splits(self, root: Path) -> list[Split]:
        if (self.network, self.kind) == ("1x50", "standard"):
            count = 5 if self.name == "protein" else 20
        else:
            count = 2 if self.name == "protein" else 5 if self.kind == "standard" else 3
        return [load_split(root, self.name, self.kind, index) for index in range(count)]


def trained(case: Case, splits: list[Split], outputs: int, cache: Path) -> list[list[Weights]]:
    """For each split: one plain network (`outputs=1`), or the ensemble's members (`outputs=2`)."""
    members = MEMBERS if outputs == 2 else 1
    path = cache / "networks" / f"{case}-{outputs}.npz"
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
