"""`predictive()` and the Normal on 21 regression sets, beside their peers. It can resume."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks import common
from benchmarks.regression import baselines, libraries, ours, tables
from benchmarks.regression.data import DEVELOPMENT, SETS, UCI, Split
from benchmarks.regression.networks import MEMBERS, Case, Weights, trained
from benchmarks.regression.scoring import Forecast, normal, score


@dataclass
class Models:
    """What the peers are made from, on one split. `members(outputs)` gives an ensemble."""

    split: Split
    plain: Weights
    members: Callable[[int], list[Weights]]

    @cached_property
    def boosted(self) -> list[baselines.Prediction]:
        return libraries.catboost(self.split)


Peer = Callable[[Split, Models], Forecast]
PEERS: dict[str, Peer] = {
    "constant": lambda s, m: normal(s, *baselines.constant(m.plain, s)),
    "Laplace": lambda s, m: normal(s, *baselines.laplace(m.plain, s)),
    "ensemble": lambda s, m: normal(s, *baselines.ensemble(m.members(2), s.test[0])),
    "ensemble + shape": lambda s, m: baselines.reshaped_ensemble(s, m.members(2)),
    "blend + shape": lambda s, m: baselines.blend(s, m.members(2), m.boosted),
    "exact GP": lambda s, m: normal(s, *baselines.exact_gp(s)),
    "five MSE networks": lambda s, m: normal(s, *baselines.plain_ensemble(m.members(1), s)),
    "CatBoost": lambda s, m: normal(s, *m.boosted[1]),
    "NGBoost": lambda s, m: normal(s, *libraries.ngboost(s)[1]),
    "MAPIE": lambda s, m: libraries.mapie(m.plain, s),
}
# How many of them each kind of split runs.
PEER_COUNTS = {"random": len(PEERS), "gap": 4, "overfit": 2}
SETS_OF = {"random": SETS, "gap": UCI, "overfit": ("boston", "concrete", "wine")}


def _variants(case: Case) -> list[str]:
    if case.kind == "gap":
        return [ours.MAIN]
    if case.kind == "overfit":
        return [ours.UNVALIDATED]
    return [ours.MAIN, ours.UNVALIDATED, ours.MORE_POINTS]


def run_case(case: Case, root: Path, cache: Path) -> Iterator[dict[str, Any]]:
    splits = case.splits(root)
    networks = [members[0] for members in trained(case, splits, 1, 1, cache)]

    def members(i: int, outputs: int) -> list[Weights]:
        return trained(case, splits, outputs, MEMBERS, cache)[i]

    models = [Models(split, networks[i], partial(members, i)) for i, split in enumerate(splits)]

    def peer_scores(peer: Peer) -> list[dict[str, float]]:
        return [score(each.split, peer(each.split, each)) for each in models]

    def our_scores(variant: str) -> list[dict[str, Any]]:
        return list(map(partial(ours.score, variant), splits, networks))

    folder, about = cache / "regression", {"set": case.name, "kind": case.kind}
    for name, peer in list(PEERS.items())[: PEER_COUNTS[case.kind]]:
        found = common.cached(folder / "peers" / f"{case} {name}.json", partial(peer_scores, peer))
        yield from ({**about, "method": name, **scores} for scores in found)
    for variant in _variants(case):
        path = folder / "ours" / f"{case}{variant}.json"
        for by_method in common.cached(path, partial(our_scores, variant)):
            yield from ({**about, "method": name, **s} for name, s in by_method.items())


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tuning", action="store_true", help="the splits to develop on")
    parser.add_argument("--by-set", type=Path, help="a CSV file, for each set's scores")
    arguments = parser.parse_args()
    cases = [
        Case(name, kind, arguments.tuning)
        for kind, names in SETS_OF.items()
        for name in names
        if name in DEVELOPMENT or not arguments.tuning
    ]
    records = [record for c in cases for record in run_case(c, arguments.data, arguments.cache)]
    results = pd.DataFrame(records).groupby(["kind", "method", "set"], sort=False).mean()
    tables.print_summaries(results)
    if arguments.by_set:
        results.to_csv(arguments.by_set, float_format="%.4g")


if __name__ == "__main__":
    main()
