"""Time to predict, beside the ensemble and laplace-torch, on the UCI sets' 2×64 networks."""

import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

import keras_nnip
from benchmarks import common
from benchmarks.regression import baselines
from benchmarks.regression.data import UCI, Split
from benchmarks.regression.networks import MEMBERS, Case, Weights, as_keras, keras_weights, trained
from benchmarks.regression.scoring import normal, score

ROWS = 1024

# By method: "mean", "variance", and the seconds to "fit" and to "predict" `ROWS` rows.
Results = dict[str, dict[str, Any]]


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
    split = splits[0]
    x = np.resize(split.test[0], (ROWS, split.test[0].shape[1]))
    results = _in_keras(split, weights, members, x) | _in_torch(python, split, weights, x)
    return [
        {
            "method": method,
            "nll": score(split, normal(split, r["mean"], r["variance"]))["nll"],
            "ratio": r["predict"] / results["laplace-torch, last layer"]["predict"],
            "predict": 1000 * r["predict"],
            "fit": r.get("fit"),
        }
        for method, r in results.items()
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--peer", type=Path, required=True, help="a Python with laplace-torch")
    arguments, records = parser.parse_args(), []
    for case in (Case(name, "random") for name in UCI):
        job = partial(run_case, case, arguments.data, arguments.cache, arguments.peer)
        records += common.cached(arguments.cache / "cost" / f"{case}.json", job)
    medians = pd.DataFrame(records).groupby("method", sort=False).median()
    rows = medians.map("{:.3g}".format, na_action="ignore").fillna("").itertuples()
    header = [
        "Method",
        "NLL",
        "Time over laplace-torch's",
        f"ms for {ROWS:,} rows",
        "Seconds to fit",
    ]
    common.print_table("Medians over the sets", header, rows)


if __name__ == "__main__":
    main()
