"""`select`: how often it misses its precision, and how many rows it marks.

Held-out rows are drawn with replacement from a pool of test rows, which is then their long run.
"""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.classification import networks, tasks
from benchmarks.common import print_table
from benchmarks.decisions import tables
from keras_nnip._conformal.fit import HeldOutClasses, Strata
from keras_nnip._likelihoods.classifier import odds_against

PRECISIONS = np.array([0.3, 0.5, 0.8, 0.9, 0.95, 0.99])
HELD_OUT, SPLITS = 5000, 200
_TASKS = ("mnist-mlp", "cifar-resnet", "cifar-pixels")
# A threshold in hindsight that marks nearly no rows, or all, is no test of power.
_TELLING = 0.02, 0.98


def _row(task: tables.Task) -> list[str]:
    model, (x, y), rng = task.calibrated(), task.test, np.random.default_rng(0)
    odds = odds_against(model(x)._logits("select")[1]).numpy()
    true, classes = y[:, None] == np.arange(odds.shape[1]), np.arange(odds.shape[1])[:, None]
    blocks = {
        "estimates": SimpleNamespace(rates=model.layers[-1]._state.blocks()["estimates"].rates)
    }
    marked, missed = np.zeros((2, SPLITS, odds.shape[1], len(PRECISIONS)))
    for split, rows in enumerate(rng.integers(len(y), size=(SPLITS, HELD_OUT))):
        held_out = HeldOutClasses(odds.shape[1], Strata(np.zeros(0), np.zeros(0)), blocks)
        held_out._add_selections(odds[rows], true[rows])
        marks = odds[..., None] <= held_out._decisions()[1].at(classes, PRECISIONS, -np.inf).numpy()
        marked[split] = marks.mean(0)
        missed[split] = np.sum(marks & true[..., None], 0) < PRECISIONS * marks.sum(0)
    taken = np.arange(1, len(y) + 1)[:, None, None]
    right = np.take_along_axis(true, odds.argsort(0), 0).cumsum(0)[..., None]
    best = np.max(taken * (right >= PRECISIONS * taken), 0) / len(y)
    telling = (_TELLING[0] < best) & (best < _TELLING[1])
    ratios = marked.mean(0)[telling] / best[telling]
    misses = missed.mean(0)
    return [
        f"{misses[telling].mean():.1%}",
        f"{misses.max():.1%}",
        str(len(ratios)),
        f"{np.median(ratios):.2f}",
        f"{ratios.min():.2f}",
    ]


def run(root: Path, cache: Path, development: bool) -> None:
    rows = [[name, *_row(tables.load(name, 0, cache))] for name in tables.names(development)]
    for name in () if development else _TASKS:
        task = tasks.load(name, root, cache)
        network = networks.trained(task, cache, 0)
        rows += [[name, *_row(tables.Task(network, task.train, task.validation, task.test))]]
    header = ["", "Missed: mean", "Worst", "Pairs", "Marked, over hindsight: median", "Least"]
    print_table(f"select over {SPLITS} splits, for pairs of a class and a precision", header, rows)
