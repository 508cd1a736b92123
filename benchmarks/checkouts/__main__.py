"""This checkout against another one, such as the last release. Each job has its own process."""

from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.checkouts.process import run_in

COSTS = (
    *(("calibration", rows) for rows in (1000, 100_000, 1_000_000)),
    ("share_in_tensorflow", 300_000),
    ("interval", 1024),
    *(("update", rows) for rows in (1, 50_000)),
)
KINDS = {"tables": "crps", "whole tables": "crps", "classifiers": "nll"}


def print_costs(checkouts: list[Path], repeats: int) -> None:
    rows = []
    for job in COSTS:
        runs = [[run_in(each, "costs", *job) for each in checkouts] for _ in range(repeats)]
        for name in runs[0][0]:
            ours, theirs = np.median([[found[name] for found in run] for run in runs], 0)
            rows += [[name, f"{ours:.3g}", f"{theirs:.3g}", f"{ours / theirs:.2f}"]]
    common.print_table("Costs", ["Median", "Ours", "The other's", "Ratio"], rows)


def print_scores(checkouts: list[Path], data: Path, cache: Path, tuning: bool) -> None:
    rows, folder = [], cache / ("checkouts" + "-tuning" * tuning)
    for kind, score in KINDS.items():
        ours, theirs = (
            run_in(each, "scores", "measure", kind, data, cache, folder / name, tuning)
            for name, each in zip(("ours", checkouts[1].name), checkouts, strict=True)
        )
        ratios = {name: ours[name][score] / theirs[name][score] for name in ours}
        ends = (
            f"{ratios[n]:.3f} ({n})" for n in (end(ratios, key=ratios.get) for end in (min, max))
        )
        rows += [
            [f"{score.upper()}, {len(ours)} {kind}", f"{np.median([*ratios.values()]):.3f}", *ends]
        ]
    gains = [ours[n][k] - theirs[n][k] for n in ours for k in ours[n] if k.startswith("AUROC")]
    rows += [[f"AUROC, {len(gains)} sets", *(f"{f(gains):+.2f}" for f in (np.median, min, max))]]
    common.print_table("Ours over the other's, or less it", ["", "Median", "Least", "Most"], rows)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--other", type=Path, required=True, help="the other checkout")
    parser.add_argument("--only", choices=["costs", "scores"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--tuning", action="store_true", help="the splits to develop on")
    arguments = parser.parse_args()
    checkouts = [Path(__file__).parents[2], arguments.other.resolve()]
    if arguments.only != "scores":
        print_costs(checkouts, arguments.repeats)
    if arguments.only != "costs":
        print_scores(checkouts, arguments.data, arguments.cache, arguments.tuning)


if __name__ == "__main__":
    main()
