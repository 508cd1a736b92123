"""Error bars on the nine UCI regression sets, beside their peers'. It resumes where it stopped."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import common
from benchmarks.regression import scoring, tables
from benchmarks.regression.data import DEVELOPMENT, HELD_OUT, Split
from benchmarks.regression.networks import CASES, Case, Weights, trained

MAIN = ("full", "full, no validation")
# The other variants run on the first splits alone.
ABLATION_SPLITS = 2


def _ours(variant: str, splits: list[Split], networks: list[Weights]) -> list[dict[str, Any]]:
    ours, count = scoring.Ours(variant, networks[0]), None if variant in MAIN else ABLATION_SPLITS
    return [{variant: ours.score(*pair)} for pair in zip(splits[:count], networks, strict=False)]


def _peers(case: Case, splits: list[Split], networks: list[Weights], cache: Path) -> list[Any]:
    members = len(splits) * [None] if case.kind == "overfit" else trained(case, splits, 2, cache)
    return list(map(scoring.score_baselines, splits, networks, members))


def run_case(case: Case, root: Path, cache: Path, variants: list[str]) -> list[dict[str, Any]]:
    splits = case.splits(root)
    networks = [members[0] for members in trained(case, splits, 1, cache)]
    jobs = {"peers": partial(_peers, case, splits, networks, cache)}
    for variant in variants:
        if variant in MAIN or (
            case.kind != "overfit" and (case.network == "1x50" or "no units" in variant)
        ):
            jobs[variant] = partial(_ours, variant, splits, networks)
    return [
        {**vars(case), "split": index, "method": method, **scores}
        for name, job in jobs.items()
        for index, by_method in enumerate(common.cached(cache / "uci" / f"{case} {name}.json", job))
        for method, scores in by_method.items()
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--sets", nargs="+", default=DEVELOPMENT + HELD_OUT)
    parser.add_argument("--variants", nargs="+", default=list(scoring.VARIANTS))
    parser.add_argument("--chart", type=Path, help="where to save the chart")
    arguments = parser.parse_args()
    records = [
        record
        for name in arguments.sets
        for case in CASES
        for record in run_case(
            Case(name, *case), arguments.data, arguments.cache, arguments.variants
        )
    ]
    results = pd.DataFrame(records)
    tables.print_all(results, ABLATION_SPLITS)
    if arguments.chart:
        tables.chart(results, arguments.chart)


if __name__ == "__main__":
    main()
