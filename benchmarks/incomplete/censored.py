"""The regression tables, with a third of the targets censored. The network sees those."""

from pathlib import Path

import numpy as np
import pandas as pd

import keras_nnip
from benchmarks.common import print_table
from benchmarks.incomplete import shared
from benchmarks.incomplete.shared import Rows, summary
from benchmarks.regression.data import HELD_OUT, read_table

_DEVELOPMENT = ("concrete", "energy", "kin8nm", "bike", "CPS1988", "Sacramento")
KINDS = ("at random", "at one limit")


def censor(y: np.ndarray, among: np.ndarray, kind: str, seed: int) -> np.ndarray:
    """Random limits have the quantile function of the targets `among`, at the root of a uniform."""
    levels = np.random.default_rng(seed).random(y.shape) ** 0.5 if kind == KINDS[0] else 2 / 3
    limit = np.quantile(among, levels)
    return np.concatenate([np.minimum(y, limit), y <= limit], 1, dtype="float32")


def compared(root: Path, name: str, kind: str, most: int | None, cache: Path) -> list[float]:
    x, y = read_table(root, name)
    *true, test = shared.split(pd.DataFrame(x), (y - y.mean()) / y.std(), 0, most)
    given: list[Rows] = [(x, censor(y, true[0][1], kind, i)) for i, (x, y) in enumerate(true)]
    path = cache / "networks" / f"censored {name} {kind} {most}.npz"
    network = shared.trained(path, *given, 1, keras_nnip.losses.CensoredNLL(0.5))
    naive, _ = shared.calibrated(network, *((x, y[:, :1]) for x, y in given))
    ours, seconds = shared.calibrated(network, *given, censored=True)
    best, usual_seconds = shared.calibrated(network, *true)
    own, ideal, ignoring = (shared.scores(model, *test) for model in (ours, best, naive))
    held_out, new = (tuple(v[start::2] for v in test) for start in (0, 1))
    keras_nnip.conformalize(ours, held_out[0], censor(held_out[1], true[0][1], kind, 2))
    low = keras_nnip.predict(ours, new[0]).interval(0.9, side="lower")[0]
    coverages = own.coverage[0], ignoring.coverage[0], 100 * np.mean(new[1] >= low)
    ratios = own.crps[0] / ideal.crps[0], ignoring.crps[0] / ideal.crps[0], seconds / usual_seconds
    return [*coverages, *ratios]


def run(root: Path, cache: Path, development: bool) -> None:
    cases = [(name, 4000) for name in (_DEVELOPMENT if development else HELD_OUT)]
    cases, rows = [*cases, ("CPS1988" if development else "protein", None)], []
    for kind in KINDS:
        found = np.array([compared(root, name, kind, most, cache) for name, most in cases])
        for case, each in zip(cases, found.round(3), strict=True):
            print(kind, *case, *each, flush=True)
        rows.append([kind, *map(summary, found.T, (1, 1, 1, 3, 3, 2))])
    header = ["Censored", "90% coverage", "If taken as observed", "Guaranteed lower bound"]
    header += ["CRPS over the true targets'", "If taken as observed", "Time"]
    print_table("Censored targets", header, rows)
