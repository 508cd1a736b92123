"""The development cases on which mechanisms are switched off. None has a test row of a benchmark.

A case calibrates a head and returns its figures. A name that ends in "%" is the coverage of a 90%
interval. Every other figure is a positive score, of which less is better.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import keras
import numpy as np
from scipy import special

import keras_nnip
from benchmarks import known_truth, updates
from benchmarks.classification import networks as classifiers
from benchmarks.classification import scoring as detection
from benchmarks.classification import tasks
from benchmarks.decisions import known_probability, tables
from benchmarks.deployed import splits as deployed
from benchmarks.regression import networks, scoring
from benchmarks.regression.data import Split

Figures = dict[str, float]
Case = Callable[[Path, Path], Figures]  # from the folders of the data and of the cache

_TEST_ROWS = 1000


def _calibrated(model: keras.Model, train: tuple, validation: tuple | None) -> keras.Model:
    keras_nnip.calibrate(model, *train, validation_data=validation, batch_size=4096)
    return model


def _regression_figures(model: keras.Model, split: Split) -> Figures:
    dist = model(split.test[0])
    best = scoring.score(split, scoring.of_distribution(split, dist.predictive()))
    normal = scoring.score(split, scoring.normal(split, dist.mean(), dist.variance()))
    return {
        "CRPS": best["crps"],
        "interval score": best["interval"],
        "90%": best["90%"],
        "Normal's CRPS": normal["crps"],
        "Normal's 90%": normal["90%"],
    }


@cache
def _table(case: networks.Case, root: Path, folder: Path) -> tuple[keras.Model, Split]:
    splits = case.splits(root)
    plain = networks.as_keras(networks.trained(case, splits, 1, 1, folder)[0][0])
    test = tuple(part[:_TEST_ROWS] for part in splits[0].test)
    return keras_nnip.attach(plain), Split(splits[0].train, splits[0].validation, test, 1.0)


def table(case: networks.Case, validated: bool, root: Path, folder: Path) -> Figures:
    model, split = _table(case, root, folder)
    validation = split.validation if validated else None
    return _regression_figures(_calibrated(model, split.train, validation), split)


def updated(name: str, root: Path, folder: Path) -> Figures:
    """A calibration on 80 rows that the network has seen, and then `update` with 320 others."""
    split = updates.rows_of(root, name, 5, development=True)
    path = folder / "networks" / f"ablation update {name}.npz"
    first = updates.part(split, 0, 80)
    if not path.exists():
        recipe, small = networks.RECIPES["2x64", 1], Split(first, first, first, 1.0)
        np.savez(path, *(w[0] for w in networks.train([small], [recipe], (64, 64), 1, False)[0]))
    model = keras_nnip.attach(networks.as_keras(list(np.load(path).values())))
    _calibrated(model, first, None)
    for start, stop in ((80, 100), (100, 200), (200, 400)):
        keras_nnip.update(model, *updates.part(split, start, stop))
    return _regression_figures(model, split)


@cache
def _truth(case: known_truth.Case, folder: Path) -> tuple[keras.Model, list[known_truth.Truth]]:
    return keras_nnip.attach(known_truth.network(case, 1, folder)), known_truth.draw(case, 1)


def truth(case: known_truth.Case, validated: bool, root: Path, folder: Path) -> Figures:
    """Each sd's score is the factor by which it misses the truth, either way."""
    model, (train, validation, test) = _truth(case, folder)
    dist = _calibrated(model, train[:2], validation[:2] if validated else None)(test.x)
    error = np.ravel(dist.mean()) - test.function
    noise, epistemic = (
        np.sqrt(v)[:, 0] for v in (dist.noise_variance(), dist.epistemic_variance())
    )
    return {
        "noise sd": np.exp(known_truth.rms(np.log(noise / test.noise_sd))),
        "epistemic sd": np.exp(abs(np.log(known_truth.rms(epistemic) / known_truth.rms(error)))),
        "epistemic 90%": 100 * np.mean(np.abs(error) <= known_truth.Z90 * epistemic),
    }


def _class_figures(dist: keras_nnip.PredictiveNormal, labels: np.ndarray) -> Figures:
    probs = np.asarray(dist.probs(), float)
    probs = np.c_[1 - probs, probs] if probs.shape[1] == 1 else probs
    return {
        "NLL": detection.fit(np.log(probs.clip(1e-30)), labels)["NLL"],
        "set's 90%": 100 * np.asarray(dist.prediction_set(0.9))[range(len(labels)), labels].mean(),
    }


def rare_class(name: str, root: Path, folder: Path) -> Figures:
    task = tables.load(name, 0, folder)
    return _class_figures(task.calibrated()(task.test[0]), task.test[1])


def probability(name: str, rows: int, validated: bool, root: Path, folder: Path) -> Figures:
    task, logits = known_probability._task(name, rows, 1, folder)
    true = special.softmax(logits, 1) if logits.shape[1] > 1 else special.expit(logits)
    dist = task.calibrated(validated)(task.test[0])
    low, high = map(np.asarray, dist.probability_interval(0.9))
    missed = np.maximum(low - true, 0) + np.maximum(true - high, 0)
    return _class_figures(dist, task.test[1]) | {
        "interval score": np.mean(high - low + 20 * missed),
        "probability's 90%": 100 * np.mean(missed == 0),
    }


@cache
def _images(name: str, root: Path, folder: Path) -> tuple[keras.Model, tasks.Task]:
    task = tasks.load(name, root, folder)
    return keras_nnip.attach(classifiers.trained(task, folder, 0)), task


def unknown_inputs(name: str, root: Path, folder: Path) -> Figures:
    """Half the validation rows calibrate. The others are judged, beside some unknown inputs."""
    model, task = _images(name, root, folder)
    (x, y), half = task.validation, len(task.validation[1]) // 2
    known = _calibrated(model, task.train, (x[:half], y[:half]))(x[half:])
    novelty = {kind: np.ravel(model(x).novelty()) for kind, x in task.unknown_validation.items()}
    found = detection.detection({"test": np.ravel(known.novelty()), **novelty})
    missed = np.mean([100 - found[f"AUROC {kind}"] for kind in novelty])
    return _class_figures(known, y[half:]) | {"100 less the AUROC": missed}


def _tables(kind: str, names: tuple[str, ...], validated: bool = True) -> dict[str, Case]:
    return {name: partial(table, networks.Case(name, kind, True), validated) for name in names}


_SMALL = ("boston", "concrete", "energy", "yacht", "Sacramento")
_WHOLE = (("countries", "groups"), ("houses", "groups"), ("countries", "random"))
_TRUTHS = (
    (known_truth.Case(2, 2000, 0.5, True), True),
    (known_truth.Case(10, 500, 0.5), False),
    (known_truth.Case(10, 2000, 0.5, False, "overtrained"), True),
    (known_truth.Case(30, 2000, 1.0), False),
)
_PROBABILITIES = (
    ("2 columns", 1000, True),
    ("10 columns, sharp", 1000, True),
    ("10 columns, 8% with class_weight", 1000, False),
    ("10 columns, 5 classes", 1000, True),
)

SUITES: dict[str, dict[str, Case]] = {
    "random": _tables("random", (*_SMALL, "bike")),
    "no validation rows": _tables("random", _SMALL, validated=False),
    "gap": _tables("gap", _SMALL[:4]),
    "whole": {f"{n}, {k}": partial(table, deployed.Case(n, k, True), True) for n, k in _WHOLE},
    "update": {name: partial(updated, name) for name in ("concrete", "energy", "noise 0.5")},
    "known truth": {str(case): partial(truth, case, validated) for case, validated in _TRUTHS},
    "classes": {name: partial(rare_class, name) for name in tables.names(development=True)}
    | {given[0]: partial(probability, *given) for given in _PROBABILITIES},
    "images": {name: partial(unknown_inputs, name) for name in ("mnist5-mlp", "cifar-resnet")},
}
