"""Switches off each mechanism of calibration in turn, and shows what is lost. It can resume.

A mechanism earns its place if some score then moves by 1%, some coverage by a point, or a test of a
fault fails. Run it from a clone, which has the tests.
"""

import io
import warnings
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import keras_nnip
from benchmarks import common
from benchmarks.ablation.cases import SUITES, Figures
from benchmarks.ablation.mechanisms import MECHANISMS, Mechanism

TESTS = Path(__file__).parents[2] / "tests"


def figures(name: str, suite: str, root: Path, cache: Path) -> dict[str, Figures]:
    """Those of each case in the suite, without the mechanism `name`; or with all, if it is ""."""

    def compute() -> dict[str, Figures]:
        with MECHANISMS.get(name, Mechanism({})).switched_off():
            return {case: run(root, cache) for case, run in SUITES[suite].items()}

    return common.cached(cache / "ablation" / f"{suite} {name}.json", compute)


def fault_returns(mechanism: Mechanism) -> bool:
    file, words = mechanism.fault.split(": ")
    with mechanism.switched_off(), redirect_stdout(io.StringIO()) as printed:
        code = pytest.main([str(TESTS / file), "-x", "-m", "", "-k", words])
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(printed.getvalue())
    return code == pytest.ExitCode.TESTS_FAILED


def losses(name: str, root: Path, cache: Path) -> list[str]:
    """How much worse the scores are without a mechanism, and how far the coverages move."""
    scores, coverages = {}, []
    for suite in MECHANISMS[name].suites:
        with_it, without = (figures(each, suite, root, cache) for each in ("", name))
        for case, found in without.items():
            for figure, value in found.items():
                if figure.endswith("%"):
                    coverages.append(value - with_it[case][figure])
                else:
                    scores[f"{case}, {figure}"] = value / with_it[case][figure] - 1
    if not scores:
        return 4 * [""]
    worst, changes = max(scores, key=scores.get), list(scores.values())
    return [
        f"{np.median(changes):+.1%}",
        f"{scores[worst]:+.1%} ({worst})",
        f"{min(changes):+.1%}",
        f"{min(coverages):+.1f} to {max(coverages):+.1f}",
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=MECHANISMS, default=MECHANISMS, metavar="NAME")
    arguments = parser.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
        rows = {name: losses(name, arguments.data, arguments.cache) for name in arguments.only}
    # The tests come last, since their set-up changes how TensorFlow runs.
    for name, cells in rows.items():
        path, mechanism = arguments.cache / "ablation" / f"fault {name}.json", MECHANISMS[name]
        returns = mechanism.fault and common.cached(path, partial(fault_returns, mechanism))
        cells.append({"": "", 1: "fails", 0: "passes"}[returns])
    header = [
        "Without",
        "Scores: median",
        "Worst",
        "Best",
        "Coverage, in points",
        "Fault's test",
    ]
    common.print_table("Mechanisms", header, ([name, *cells] for name, cells in rows.items()))


if __name__ == "__main__":
    main()
