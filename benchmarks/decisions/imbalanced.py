"""Probabilities and estimated sets after `class_weight`, against the usual remedies."""

from pathlib import Path

import numpy as np
from scipy import special

from benchmarks.classification import peers, scoring
from benchmarks.common import print_table
from benchmarks.decisions import tables
from keras_nnip._conformal.nonconformity import class_logits

SEEDS = (0, 1, 2)


def _figures(task: tables.Task) -> list[float]:
    (x, y), models = task.test, [task.calibrated(validated) for validated in (True, False)]
    known, logits = (
        np.asarray(class_logits(models[0](rows).mean()), float) for rows in (task.validation[0], x)
    )
    rescaled = peers.rescaled(known, task.validation[1], logits)
    best = [scoring.fit(each, y)["NLL"] for each in rescaled.values()]
    rate = np.r_[task.train[1], task.validation[1], y].mean()
    dists = [model(x) for model in models]
    probs = [np.asarray(dist.probs(), float) for dist in dists]
    return [
        *(each.mean() / rate for each in (special.expit(logits[:, 1]), *probs)),
        100 * np.asarray(dists[0].prediction_set(0.9))[range(len(y)), y].mean(),
        *(scoring.fit(np.log(np.c_[1 - p, p].clip(1e-30)), y)["NLL"] for p in probs),
        *best,
    ]


def run(root: Path, cache: Path, development: bool) -> None:
    rows = []
    for name in tables.names(development):
        found = np.mean([_figures(tables.load(name, seed, cache)) for seed in SEEDS], 0)
        ratios = found[4:6] / found[6:].min()
        rows += [
            [
                name,
                *(f"{v:.2f}" for v in found[:3]),
                f"{found[3]:.1f}",
                *(f"{v:.3f}" for v in ratios),
            ]
        ]
    header = ["", "Mean over the rate: network", "`probs()`", "Without validation rows"]
    header += ["90% sets hold", "NLL over the best peer's", "Without validation rows"]
    print_table(f"After class_weight, over {len(SEEDS)} splits", header, rows)
