"""`predictive()` on all the rows of large tables, against the ensemble + shape. It can resume."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import keras_nnip
from benchmarks import common
from benchmarks.deployed import ids
from benchmarks.deployed.splits import DEVELOPMENT, LARGE, Case, cases
from benchmarks.regression import baselines, ours, scoring
from benchmarks.regression.networks import MEMBERS, as_keras, trained

# Words from the warning about each.
FINDINGS = {"clusters": "come in about", "leak": "are training rows"}


def figures(case: Case, root: Path, cache: Path) -> dict[str, Any]:
    (split,) = splits = case.splits(root)
    (x, y), plain = split.test, as_keras(trained(case, splits, 1, 1, cache)[0][0])
    members = trained(case, splits, 2, MEMBERS, cache)[0]
    peer = scoring.score(split, baselines.reshaped_ensemble(split, members))
    model = ours.calibrated(plain, split)
    dist, said = model(x), " ".join(keras_nnip.report(model).warnings)
    predictive, normal = dist.predictive(), scoring.normal(split, dist.mean(), dist.variance())
    scores = scoring.score(split, scoring.of_distribution(split, predictive))
    found = {
        "CRPS": scores["crps"] / peer["crps"],
        "90%": scores["90%"],
        "Peer's 90%": peer["90%"],
        "Normal's 90%": scoring.score(split, normal)["90%"],
        "Found": ", ".join(name for name, words in FINDINGS.items() if words in said),
    }
    if case.kind != "random":
        return found
    alone = ours.calibrated(plain, split, ours.UNVALIDATED)(x).predictive()
    errors = [np.asarray(each.mean()) - y for each in (predictive, alone)]
    # Of a coverage of 90%, counting the validation rows and the test rows.
    chance = 100 * np.sqrt(0.09 * (1 / len(y) + 1 / len(split.validation[1])))
    return found | {
        "±": chance,
        "Bias": errors[0].mean(),
        "Bias, alone": errors[1].mean(),
        "Bias ±": errors[0].std() / np.sqrt(len(y)),
    }


def _summary(name: str, table: pd.DataFrame) -> list[Any]:
    crps, ranges = table["CRPS"], (table[column] for column in ("90%", "Peer's 90%"))
    ratios = f"{crps.median():.3f} ({(crps < 1).sum()})", f"{crps.max():.2f} ({crps.idxmax()})"
    return [name, len(table), *ratios, *(f"{r.min():.0f} to {r.max():.0f}" for r in ranges)]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tuning", action="store_true", help="the splits to develop on")
    arguments, found = parser.parse_args(), {}
    root, folder = arguments.data, arguments.cache / "deployed"
    for case in cases(arguments.tuning):
        compute = partial(figures, case, root, arguments.cache)
        found.setdefault(case.kind, {})[case.name] = common.cached(folder / f"{case}.json", compute)
    tables = {kind: pd.DataFrame.from_dict(each, "index") for kind, each in found.items()}
    for kind, table in tables.items():
        digits = {c: 1 if c.endswith("%") or c == "±" else 3 for c in table if c != "Found"}
        cells = table.round(digits).itertuples()
        rows = ([name + "*" * (name not in DEVELOPMENT), *row] for name, *row in cells)
        common.print_table(f"{kind.capitalize()} (* held out)", ["Table", *table], rows)
    large = tables["random"][tables["random"].index.isin(LARGE)]
    rows = (_summary(*each) for each in {"random, the four largest": large, **tables}.items())
    header = ["Split", "Tables", "CRPS: median (won)", "Worst", "90%", "Peer's 90%"]
    common.print_table("Over the ensemble + shape", header, rows)
    if not arguments.tuning:
        by_kind = common.cached(folder / "ids.json", partial(ids.coverages, root))
        header = ["Validation rows", "Known ids", "Their Normal", "New ids", "Their Normal"]
        rows = ([kind, *np.round(each, 1)] for kind, each in by_kind.items())
        common.print_table("Pupils in the 90% interval (%)", header, rows)


if __name__ == "__main__":
    main()
