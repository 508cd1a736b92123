"""Quantile and variance networks, and ensembles, against their own intervals, conformalised."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks.common import cached, print_table
from benchmarks.guarantees.intervals import TABLES, interval_score
from benchmarks.guarantees.splits import halves
from benchmarks.regression import baselines, networks
from benchmarks.regression.data import DEVELOPMENT, Split
from keras_nnip import attach, calibrate
from keras_nnip._conformal.fit import HeldOutTargets

LEVEL = 0.9
Ends = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


def _conformal_score(y: np.ndarray, scores: np.ndarray, ends: Ends) -> float:
    """Over many halvings of the test rows. `ends` takes a threshold for each, `[splits, 1]`."""
    held, rest = halves(len(y))
    rank = int(np.ceil(LEVEL * (held.shape[1] + 1))) - 1
    low, high = ends(np.sort(scores[held], 1)[:, rank, None])
    return float(np.take_along_axis(interval_score(y, low, high), rest, 1).mean())


def _of_warped(y: np.ndarray, scores: Any, dist: Any) -> float:
    def ends(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        low, high = (dist._at_score(z[..., None].astype("float32")) for z in (-t, t))
        return low.numpy()[..., 0], high.numpy()[..., 0]

    return _conformal_score(y, np.ravel(scores), ends)


def _ours(network: keras.Model, split: Split, validated: bool = True, **arguments: Any) -> float:
    model, (x, y) = attach(network, **arguments), split.test
    calibrate(model, *split.train, validation_data=split.validation if validated else None)
    dist = model(x)
    scores = HeldOutTargets.measure(dist, y.astype(float))["score"].numpy()[:, 0]
    return _of_warped(y[:, 0], scores, dist.predictive())


def _averaged(members: list[networks.Weights]) -> keras.Model:
    inputs = keras.Input(members[0][0].shape[:1])
    outputs = [networks.as_keras(weights)(inputs) for weights in members]
    return keras.Model(inputs, keras.layers.Average()(outputs))


def _first_column(network: keras.Model, column: int) -> keras.Model:
    return keras.Model(network.inputs[0], network.outputs[0][:, column : column + 1])


def _scores(root: Path, cache: Path, case: networks.Case) -> dict[str, float]:
    split = case.splits(root)[0]
    (x, y), found = split.test, {}
    y = y[:, 0].astype(float)
    quantiles = networks.as_keras(networks.trained(case, [split], 3, 1, cache)[0][0])
    low, high, _ = quantiles(x).numpy().T
    found["own quantiles"] = _conformal_score(
        y, np.maximum(low - y, y - high), lambda t: (low - t, high + t)
    )
    members = networks.trained(case, [split], 2, networks.MEMBERS, cache)[0]
    mean, variance = (part[:, 0] for part in baselines.ensemble(members[:1], x))
    sd = np.sqrt(variance)
    found["own sd"] = _conformal_score(
        y, np.abs(y - mean) / sd, lambda t: (mean - t * sd, mean + t * sd)
    )
    for name, network, column in (
        ("quantiles", quantiles, 2),
        ("variance", networks.as_keras(members[0]), 0),
    ):
        found[name] = _ours(network, split, columns=column)
        found[f"{name}, unvalidated"] = _ours(network, split, False, columns=column)
        found[f"{name}, sliced"] = _ours(_first_column(network, column), split)
    parts = (baselines.ensemble(members, rows) for rows, _ in (split.validation, split.test))
    shaped = baselines.shaped(split, *parts)
    found["ensemble + shape"] = _of_warped(y, np.abs(shaped._scores(split.test[1])[0]), shaped)
    found["its five"] = _ours(_averaged(members), split, columns=0)
    plain = networks.trained(case, [split], 1, networks.MEMBERS, cache)[0]
    return found | {"five of the mean": _ours(_averaged(plain), split)}


RATIOS = {
    "Quantiles": ("quantiles", "own quantiles"),
    "Without validation rows": ("quantiles, unvalidated", "own quantiles"),
    "Without the other columns": ("quantiles, sliced", "own quantiles"),
    "Mean and variance": ("variance", "own sd"),
    "Without validation rows ": ("variance, unvalidated", "own sd"),
    "Without the other column": ("variance, sliced", "own sd"),
    "The ensemble's five": ("its five", "ensemble + shape"),
    "Five of the mean alone": ("five of the mean", "ensemble + shape"),
}


def run(root: Path, cache: Path, tuning: bool) -> None:
    names, figures = [name for name in TABLES if name in DEVELOPMENT or not tuning], []
    for case in (networks.Case(name, tuning=tuning) for name in names):
        path = cache / "architectures" / f"{case}.json"
        found = cached(path, lambda case=case: _scores(root, cache / "first split", case))
        figures += [[found[ours] / found[peer] for ours, peer in RATIOS.values()]]
    rows = [*figures, np.median(figures, 0), np.max(figures, 0)]
    print_table(
        "Our conformalised 90% interval score, over the network's own or the ensemble + shape's",
        ["", *RATIOS],
        [
            *(
                [name, *(f"{ratio:.3f}" for ratio in row)]
                for name, row in zip([*names, "Median", "Worst"], rows, strict=True)
            ),
            ["Ahead on", *(f"{n} of {len(names)}" for n in np.sum(np.less(figures, 1), 0))],
        ],
    )
