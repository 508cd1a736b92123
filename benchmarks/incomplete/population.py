"""Coverage of a population in which a noisy 3% of a real table's rows has become half."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import keras_nnip
from benchmarks.common import print_table, seconds
from benchmarks.incomplete import shared
from benchmarks.incomplete.shared import summary
from benchmarks.regression.data import read_table

_DEVELOPMENT, _HELD_OUT = ("kin8nm", "bike", "CPS1988"), ("power", "protein", "elevators", "kin40k")
_SHARE, _DRAWS, _HELD_OUT_ROWS, _POPULATION_ROWS = 0.03, 32, 2000, 2000
KINDS = ("The noisiest end of a column", "The same, with noise that calibration did not see")


def _noisy_rows(x: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The end of a column, 3% of the rows or up to 5% with ties, whose errors are largest."""
    ends = [side <= np.quantile(side, _SHARE) for column in x.T for side in (column, -column)]
    return max((end for end in ends if end.mean() < 0.05), key=lambda end: errors[end].mean())


def compared(root: Path, name: str, cache: Path) -> Iterator[np.ndarray]:
    """For each kind: the coverage with no, given and learnt weights; and the last two's times."""
    x, y = read_table(root, name)
    train, validation, (x, y) = shared.split(pd.DataFrame(x), (y - y.mean()) / y.std(), 0, 4000)
    network = shared.trained(cache / "networks" / f"tilted {name}.npz", train, validation, 1, "mse")
    model, rng = shared.calibrated(network, train, validation)[0], np.random.default_rng(0)
    errors = np.abs(y - network.predict_on_batch(x))[:, 0]
    noisy = _noisy_rows(x, errors)
    weights = np.where(noisy, 1 / noisy.mean(), 1 / (1 - noisy.mean()))
    added = (
        4 * errors[noisy].mean() * noisy[:, None] * stats.norm.rvs(size=y.shape, random_state=rng)
    )
    for targets in (y, y + added):
        found = []
        for _ in range(_DRAWS):
            held_out, new = np.split(rng.permutation(len(y)), [_HELD_OUT_ROWS])
            drawn = rng.choice(new, _POPULATION_ROWS, p=weights[new] / weights[new].sum())
            coverages, times = [], []
            for given in ({}, {"weights": weights[held_out]}, {"population": x[drawn]}):
                rows = x[held_out], targets[held_out]
                times.append(
                    seconds(lambda r=rows, g=given: keras_nnip.conformalize(model, *r, **g))
                )
                low, high = keras_nnip.predict(model, x[new]).interval(0.9)
                inside = (targets[new] >= np.asarray(low)) & (targets[new] <= np.asarray(high))
                coverages.append(100 * np.average(inside[:, 0], weights=weights[new]))
            found.append([*coverages, *np.divide(times[1:], times[0])])
        yield np.r_[np.mean(found, 0)[:3], np.median(found, 0)[3:]]


def run(root: Path, cache: Path, development: bool) -> None:
    names = _DEVELOPMENT if development else _HELD_OUT
    found = np.array([list(compared(root, name, cache)) for name in names])
    print(found.round(2))
    rows = [[kind, *(summary(v, 1) for v in found[:, i].T)] for i, kind in enumerate(KINDS)]
    header = ["The noisy rows", "No weights", "Given", "Learnt", "Time, given", "Time, learnt"]
    print_table("90% coverage of another population", header, rows)
