"""Active learning on three UCI sets: `suggest`, against the most uncertain rows and random ones.

With --development it scores other splits on their validation rows, for choosing a rule.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import keras
import numpy as np

import keras_nnip
from benchmarks import common
from benchmarks.regression.data import Rows, Split, published_split
from benchmarks.regression.networks import HIDDEN, RECIPES, as_keras, keras_weights
from benchmarks.regression.training import forward, train

# All have eight features, so their networks train side by side.
SETS = ("concrete", "energy", "kin8nm")
SEEDS, DEVELOPMENT_SEEDS = range(5), range(5, 8)
NETWORK = "2x64"
BATCH = 30
LABELS = range(BATCH, 301, BATCH)
CANDIDATES = 1000

# From a calibrated model and candidate rows, in random order, to the places of those to label.
Rule = Callable[[keras.Model, np.ndarray], np.ndarray]


def top_variance(model: keras.Model, x: np.ndarray) -> np.ndarray:
    return np.argsort(keras_nnip.predict(model, x).epistemic_variance().numpy()[:, 0])[-BATCH:]


def suggested(model: keras.Model, x: np.ndarray) -> np.ndarray:
    return keras_nnip.suggest(model, x, BATCH)


RULES: dict[str, Rule] = {"suggest": suggested, "top variance": top_variance}


def take(rows: Rows, index: np.ndarray) -> Rows:
    return rows[0][index], rows[1][index]


def learning_curves(splits: list[Split], seeds: list[int], rule: Rule | None) -> list[list[float]]:
    """Each round's test RMSE for each split, whose training rows are the pool. None is random.

    Every rule gets the same first rows and the same initial weights.
    """
    generators = [np.random.default_rng(seed) for seed in seeds]
    labelled = [
        rng.choice(len(split.train[0]), LABELS[0], replace=False)
        for split, rng in zip(splits, generators, strict=True)
    ]
    recipes, errors, network = len(splits) * [RECIPES[NETWORK, 1]], [], None
    for count in LABELS:
        known = [replace(s, train=take(s.train, i)) for s, i in zip(splits, labelled, strict=True)]
        stacked, _ = train(known, recipes, HIDDEN[NETWORK], 1, early_stopping=False)
        errors.append([])
        for i, split in enumerate(splits):
            weights, (x, y) = [w[i] for w in stacked], split.test
            errors[-1].append(split.target_sd * np.sqrt(np.mean((forward(weights, x) - y) ** 2)))
            if count == LABELS[-1]:
                continue
            pool = np.setdiff1d(np.arange(len(split.train[0])), labelled[i])
            pool = generators[i].permutation(pool)[:CANDIDATES]
            if rule is not None:
                if network is None:
                    network = as_keras(weights)
                    model = keras_nnip.attach(network)
                network.set_weights(keras_weights(weights))
                keras_nnip.calibrate(model, *known[i].train)
                pool = pool[rule(model, split.train[0][pool])]
            labelled[i] = np.append(labelled[i], pool[:BATCH])
    return np.transpose(errors).tolist()


def share_to_reach(curve: np.ndarray, goal: float) -> float:
    """The share of the labels at which `curve`, joined by straight lines, first meets `goal`."""
    reached = np.flatnonzero(curve <= goal)
    if not len(reached):
        return np.inf
    around = [reached[0], max(reached[0] - 1, 0)]
    return np.interp(goal, curve[around], np.array(LABELS)[around]) / LABELS[-1]


def print_tables(curves: dict[str, np.ndarray]) -> None:
    """`curves` has an array `[set, seed, round]` for each rule."""
    summary, rounds = [], []
    for i, name in enumerate(SETS):
        goal = curves["random"][i].mean(0)[-1]
        for rule, each in curves.items():
            share = share_to_reach(each[i].mean(0), goal)
            final = "{:#.3g} ± {:#.2g}".format(*common.mean_and_error(each[i, :, -1]))
            summary.append([name, rule, final, f"{share:.0%}" if share <= 1 else "not reached"])
            rounds.append([name, rule, *(f"{error:#.3g}" for error in each[i].mean(0))])
    header = ["Set", "Picking", f"RMSE at {LABELS[-1]} labels", "Labels to reach random's"]
    common.print_table("Active learning", header, summary)
    common.print_table("Mean RMSE by labels", ["Set", "Picking", *map(str, LABELS)], rounds)


def main() -> None:
    warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
    parser = common.parser(__doc__)
    parser.add_argument("--development", action="store_true")
    arguments = parser.parse_args()
    seeds, stage = (DEVELOPMENT_SEEDS, "development") if arguments.development else (SEEDS, "test")
    splits = [
        published_split(arguments.data, name, "standard", seed) for name in SETS for seed in seeds
    ]
    if arguments.development:
        splits = [replace(split, test=split.validation) for split in splits]
    curves = {}
    for rule in ["random", *RULES]:
        job = partial(learning_curves, splits, len(SETS) * list(seeds), RULES.get(rule))
        found = common.cached(arguments.cache / "active_learning" / f"{stage} {rule}.json", job)
        curves[rule] = np.reshape(found, (len(SETS), len(seeds), len(LABELS)))
    print_tables(curves)


if __name__ == "__main__":
    main()
