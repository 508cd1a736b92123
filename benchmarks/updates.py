"""`update` with ordinary rows after 50 small calibrations, beside a calibration on them all.

With --development it draws other rows, and scores them on validation rows.
"""

import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import keras_nnip
from benchmarks import common, known_truth
from benchmarks.regression import scoring
from benchmarks.regression.data import Split, published_split
from benchmarks.regression.networks import HIDDEN, RECIPES, as_keras
from benchmarks.regression.training import train

# All have eight columns, so their networks train side by side.
SOURCES = ("concrete", "energy", "kin8nm", "noise 0.1", "noise 0.5")
FIRST_ROWS, SEEDS = (40, 80), 5
ADDED = (0, 5, 20, 40, 80, 160, 320)
NETWORK = "2x64"


def rows_of(root: Path, source: str, seed: int, development: bool) -> Split:
    if source.startswith("noise"):
        drawn = known_truth.draw(known_truth.Case(8, 500, float(source.split()[1])), seed)
        return Split(*((each.x[:1000], each.y[:1000, None]) for each in drawn), 1.0)
    split = published_split(root, source, "standard", seed)
    test = split.validation if development else split.test
    return Split(split.train, split.validation, test, split.target_sd)


def part(split: Split, start: int, stop: int) -> list[np.ndarray]:
    return [column[start:stop] for column in split.train]


def scores(model: keras.Model, split: Split) -> dict[str, float]:
    predictive = keras_nnip.predict(model, split.test[0]).predictive()
    return scoring.score(split, scoring.of_distribution(split, predictive))


def figures(model: keras.Model, split: Split, first: int) -> dict[str, float]:
    keras_nnip.calibrate(model, *part(split, 0, first))
    path = [scores(model, split)]
    for start, stop in pairwise(ADDED):
        keras_nnip.update(model, *part(split, first + start, first + stop))
        path.append(scores(model, split))
    keras_nnip.calibrate(model, *part(split, 0, first + ADDED[-1]))
    rmse = np.array([each["rmse"] for each in path])
    return {
        "RMSE over the first: worst step": rmse[1:].max() / rmse[0],
        "Last step": rmse[-1] / rmse[0],
        "Last CRPS over a new calibration's": path[-1]["crps"] / scores(model, split)["crps"],
        "90% holds, first": path[0]["90%"],
        "90% holds, last": path[-1]["90%"],
        "50% holds, last": path[-1]["50%"],
    }


def starts(root: Path, cache: Path, first: int, development: bool) -> list[dict[str, float]]:
    seeds = np.arange(SEEDS) + SEEDS * development
    splits = [rows_of(root, source, seed, development) for source in SOURCES for seed in seeds]

    def trained() -> list[list[float]]:
        small = [Split(part(s, 0, first), s.validation, s.test, 1.0) for s in splits]
        recipes = len(small) * [RECIPES[NETWORK, 1]]
        return [w.tolist() for w in train(small, recipes, HIDDEN[NETWORK], 1, False)[0]]

    stacked = common.cached(cache / "networks" / f"updates {first} {seeds[0]}.json", trained)
    weights = ([np.array(w[i], "float32") for w in stacked] for i in range(len(splits)))
    models = (keras_nnip.attach(as_keras(each)) for each in weights)
    return list(map(partial(figures, first=first), models, splits))


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--development", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
    found = (starts(arguments.data, arguments.cache, n, arguments.development) for n in FIRST_ROWS)
    table = pd.DataFrame([each for some in found for each in some])
    rows = table.agg(["min", "median", "max"]).T.round(2).itertuples()
    common.print_table(f"{len(table)} small starts", ["", "Least", "Median", "Most"], rows)


if __name__ == "__main__":
    main()
