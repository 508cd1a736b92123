"""Quality against cost, beside the ensemble and laplace-torch, on the UCI sets' 2×64 networks."""

import json
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import tensorflow as tf

import keras_nnip
from benchmarks import common
from benchmarks.regression import baselines
from benchmarks.regression.data import UCI, Split
from benchmarks.regression.networks import MEMBERS, Case, Weights, as_keras, keras_weights, trained
from benchmarks.regression.scoring import normal, score

KINDS = ("random", "gap")
ROWS = 1024

# By method: "mean", "variance", and the seconds to "fit" and to "predict" `ROWS` rows.
Results = dict[str, dict[str, Any]]


def _thinned(split: Split) -> Split:
    """KFAC is too slow for all of a large set's test and validation rows."""

    def thin(rows: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        keep = np.random.default_rng(0).permutation(len(rows[0]))[:ROWS]
        return rows[0][keep], rows[1][keep]

    return replace(split, validation=thin(split.validation), test=thin(split.test))


def _in_keras(split: Split, weights: Weights, members: list[Weights], x: np.ndarray) -> Results:
    plain, five = as_keras(weights), [as_keras(member) for member in members]
    model = keras_nnip.attach(plain)
    fit = partial(keras_nnip.calibrate, model, *split.train, validation_data=split.validation)
    fitting, dist = common.seconds(fit), model(split.test[0])
    found = {
        "constant": (baselines.constant(weights, split), lambda x: plain(x)),
        "ensemble": (
            baselines.ensemble(members, split.test[0]),
            lambda x: [member(x) for member in five],
        ),
        "keras_nnip": ((dist.mean().numpy(), dist.variance().numpy()), lambda x: model(x).stddev()),
    }
    jobs = [partial(tf.function(job), tf.constant(x)) for _, job in found.values()]
    results = {
        name: {"mean": mean, "variance": variance, "predict": spent}
        for (name, ((mean, variance), _)), spent in zip(
            found.items(), common.median_seconds(jobs, 30), strict=True
        )
    }
    results["keras_nnip"]["fit"] = fitting
    return results


def _in_torch(python: Path, split: Split, weights: Weights, x: np.ndarray) -> Results:
    names = ("x", "y", "x_valid", "y_valid", "x_test", "x_timed")
    arrays = dict(zip(names, (*split.train, *split.validation, split.test[0], x), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "split.npz"
        np.savez(path, *keras_weights(weights), **arrays)
        command = [python, "-m", "benchmarks.cost.laplace_peer", path]
        return json.loads(subprocess.check_output(command))


def run_case(case: Case, root: Path, cache: Path, python: Path) -> list[dict[str, Any]]:
    splits = case.splits(root)
    (weights,) = trained(case, splits, 1, 1, cache)[0]
    members = trained(case, splits, 2, MEMBERS, cache)[0]
    split = _thinned(splits[0])
    x = np.resize(split.test[0], (ROWS, split.test[0].shape[1]))
    results = _in_keras(split, weights, members, x) | _in_torch(python, split, weights, x)
    return [
        {
            "method": method,
            case.kind: score(split, normal(split, r["mean"], r["variance"]))["nll"],
            "predict": 1000 * r["predict"],
            "fit": r.get("fit"),
        }
        for method, r in results.items()
    ]


def chart(means: pd.DataFrame, path: Path) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for ax, kind in zip(axes, KINDS, strict=True):
        for (method, row), marker in zip(means.iterrows(), "x^osD", strict=True):
            ax.plot(row.predict, row[kind], marker, label=method, markersize=8)
        ax.set(title=f"{kind.capitalize()} splits", xscale="log", ylabel="Mean test NLL (nats)")
    axes[1].set_yscale("log")
    figure.supxlabel(f"Milliseconds to predict {ROWS:,} rows (lower left is better)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="a Python with laplace-torch")
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    arguments, records = parser.parse_args(), []
    for case in (Case(name, kind) for name in UCI for kind in KINDS):
        job = partial(run_case, case, arguments.data, arguments.cache, arguments.peer)
        records += common.cached(arguments.cache / "cost" / f"{case}.json", job)
    means = pd.DataFrame(records).groupby("method", sort=False).mean()[[*KINDS, "predict", "fit"]]
    rows = means.map("{:.3g}".format, na_action="ignore").fillna("").itertuples()
    header = ["Method", "NLL, random", "NLL, gap", f"ms for {ROWS:,} rows", "Seconds to fit"]
    common.print_table("Quality against cost", header, rows)
    if arguments.chart:
        chart(means, arguments.chart)


if __name__ == "__main__":
    main()
