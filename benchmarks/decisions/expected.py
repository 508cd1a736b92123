"""`Audit.expected` against `Audit.observed`, on test rows whose inputs have shifted."""

from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from scipy import special, stats

import keras_nnip
from benchmarks.classification import networks, tasks
from benchmarks.common import print_table
from benchmarks.decisions import tables
from benchmarks.deployed.splits import cases
from benchmarks.regression import ours
from benchmarks.regression.networks import as_keras, trained

_TASKS = ("mnist-mlp", "cifar-resnet", "cifar-pixels", "clinc-minilm")
_DRAWN_ROWS, _TILT = 4000, 3


def _tilted(model: keras.Model, x: np.ndarray, y: np.ndarray) -> Iterator[tables.Rows]:
    """Drawn towards each end of the input that tells most of the head's sd, 20 times as often."""
    columns, sd = x.reshape(len(x), -1), np.mean(keras_nnip.predict(model, x).stddev(), 1)
    columns = columns[:, np.ptp(columns, axis=0) > 0]
    ranks = stats.rankdata(columns, axis=0) / len(x)
    ranks = ranks[:, np.argmax(np.abs((sd - sd.mean()) @ stats.zscore(ranks)))]
    for sign in (-_TILT, _TILT):
        rows = np.random.default_rng(0).choice(len(x), _DRAWN_ROWS, p=special.softmax(sign * ranks))
        yield x[rows], y[rows]


def _figures(
    model: keras.Model, validation: tables.Rows, batch: tables.Rows, name: str
) -> list[float]:
    """What the audit expects, what the validation rows would suggest, and the truth."""
    found = keras_nnip.audit(model, *batch)
    return [
        found.expected[name],
        keras_nnip.audit(model, *validation).observed[name],
        found.observed[name],
    ]


def _summary(kind: str, figures: list[list[float]], relative: bool) -> list[str]:
    *guesses, truth = np.transpose(figures)
    errors = 100 * np.abs(guesses - truth) / (truth if relative else 1)
    return [kind, str(len(truth)), *(f"{np.median(e):.1f} ({e.max():.0f})" for e in errors)]


def run(root: Path, cache: Path, development: bool) -> None:
    classifiers = [tables.load(name, 0, cache) for name in tables.names(development)]
    for name in () if development else _TASKS:
        task = tasks.load(name, root, cache)
        classifiers += [
            tables.Task(networks.trained(task, cache, 0), task.train, task.validation, task.test)
        ]
    accuracies = [
        _figures(model, task.validation, batch, "accuracy")
        for task, model in zip(classifiers, map(tables.Task.calibrated, classifiers), strict=True)
        for batch in _tilted(model, *task.test)
    ]
    errors: dict[str, list[list[float]]] = {}
    for case in (case for case in cases(development) if case.kind != "groups"):
        (split,) = splits = case.splits(root)
        model = ours.calibrated(as_keras(trained(case, splits, 1, 1, cache)[0][0]), split)
        tilts = case.kind == "random"
        for batch in _tilted(model, *split.test) if tilts else [split.test]:
            found = _figures(model, split.validation, batch, "rmse")
            errors.setdefault("tilted" if tilts else case.kind, []).append(found)
    rows = [_summary("Accuracy, tilted: points", accuracies, relative=False)]
    rows += [_summary(f"RMSE, {kind}: %", found, relative=True) for kind, found in errors.items()]
    header = ["", "Batches", "`expected` is off by: median (worst)", "The validation rows' figure"]
    print_table("What audit expects under shifted inputs", header, rows)
