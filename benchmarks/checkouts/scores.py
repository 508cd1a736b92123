"""Scores of whichever `keras_nnip` is imported, through its public interface. It can resume."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import keras_nnip
from benchmarks import common
from benchmarks.classification import networks, scoring, tasks
from benchmarks.deployed import splits as deployed
from benchmarks.regression import data
from benchmarks.regression.networks import Case, as_keras, trained
from benchmarks.regression.scoring import of_distribution, score

# Those that need no pretrained model.
CLASSIFIERS = ("mnist-mlp", "mnist5-mlp", "mnist-cnn", "mnist5-cnn", "cifar-pixels", "clinc-words")
Scores = dict[str, float]


def _regression(case: Any, root: Path, cache: Path) -> Scores:
    splits, found = case.splits(root), []
    for split, (weights,) in zip(splits, trained(case, splits, 1, 1, cache), strict=True):
        model = keras_nnip.attach(as_keras(weights))
        keras_nnip.calibrate(model, *split.train, validation_data=split.validation)
        found += [score(split, of_distribution(split, model(split.test[0]).predictive()))]
    return {name: np.mean([each[name] for each in found]) for name in ("crps", "90%")}


def _classifier(name: str, tuning: bool, root: Path, cache: Path) -> Scores:
    task = tasks.load(name, root, cache)
    model, validation = keras_nnip.attach(networks.trained(task, cache, 0)), task.validation
    (x, y), unknown = task.test, task.unknown
    if tuning:
        validation, (x, y) = ([part[start::2] for part in validation] for start in (0, 1))
        unknown = task.unknown_validation
    keras_nnip.calibrate(model, *task.train, validation_data=tuple(validation))
    found = {k: keras_nnip.predict(model, rows) for k, rows in {"test": x, **unknown}.items()}
    novelty = {name: dist.novelty().numpy()[:, 0] for name, dist in found.items()}
    nll = -np.mean(found["test"].predictive().log_prob(y))
    return {"nll": nll, **scoring.detection(novelty)}


def _cases(tuning: bool) -> dict[str, dict[str, Callable[[Path, Path], Scores]]]:
    small = [Case(name, "random", tuning) for name in (data.DEVELOPMENT if tuning else data.SETS)]
    whole = [case for case in deployed.cases(tuning) if case.kind == "random"]
    return {
        "tables": {case.name: partial(_regression, case) for case in small},
        "whole tables": {case.name: partial(_regression, case) for case in whole},
        "classifiers": {name: partial(_classifier, name, tuning) for name in CLASSIFIERS},
    }


def measure(kind: str, root: Path, cache: Path, results: Path, tuning: bool) -> dict[str, Scores]:
    return {
        name: common.cached(results / kind / f"{name}.json", partial(job, root, cache))
        for name, job in _cases(tuning)[kind].items()
    }
