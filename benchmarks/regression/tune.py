"""Chooses the training recipes, on the validation rows of five development sets."""

import argparse
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.regression.data import published_split
from benchmarks.regression.training import Recipe, train

SETS = ("boston", "concrete", "energy", "kin8nm", "yacht")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    root = parser.parse_args().data
    for hidden, outputs in product([(50,), (64, 64)], [1, 2]):
        betas = [0.0, 0.5] if outputs == 2 else [0.0]
        grid = [Recipe(*values) for values in product([0.003, 0.01, 0.03], [0.01, 0.1], betas)]
        scores = []
        for name in SETS:
            splits = [published_split(root, name, "standard", i) for i in (0, 1) for _ in grid]
            loss = train(splits, 2 * grid, hidden, outputs)[1].reshape(2, -1)
            scores.append((loss if outputs == 2 else (np.log(loss) + 1) / 2).mean(0))
        for recipe, by_set in zip(grid, np.transpose(scores), strict=True):
            print(hidden, outputs, recipe, f"{by_set.mean():.3f}", by_set.round(2), flush=True)


if __name__ == "__main__":
    main()
