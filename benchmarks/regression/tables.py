"""The UCI benchmark's tables and chart."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.regression.data import DEVELOPMENT, HELD_OUT
from benchmarks.regression.networks import CASES

PEERS = ["constant", "Laplace, evidence", "Laplace, validation"]
ENSEMBLES = ["ensemble", "ensemble, rescaled", "ensemble, one mean"]
COMPARED = ["full", "full, no validation", *PEERS, *ENSEMBLES]


def _select(results: pd.DataFrame, network: str, kind: str, method: str) -> pd.DataFrame:
    return results[
        (results.network == network) & (results.kind == kind) & (results.method == method)
    ]


def _cell(rows: pd.DataFrame, measure: str, form: str = ".3f") -> str:
    """The mean over sets of the mean over splits, with the standard error of the splits."""
    if rows.empty:
        return ""
    by_set = rows.groupby("name")[measure]
    mean, error = by_set.mean().mean(), np.sqrt((by_set.sem() ** 2).sum()) / by_set.ngroups
    if measure == "nll" and abs(mean) >= 10:
        form = ".0f"
    return (
        f"{mean:{form}} ± {error:.2g}" if form.endswith("g") else f"{mean:{form}} ± {error:{form}}"
    )


def _summary(
    title: str, results: pd.DataFrame, methods: list[str], measure: str, form: str
) -> None:
    rows = [
        [m, *(_cell(_select(results, *case, m), measure, form) for case in CASES)] for m in methods
    ]
    print_table(title, ["Method", *map(" ".join, CASES)], rows)


def _by_set(
    title: str, results: pd.DataFrame, case: tuple[str, str], columns: list[tuple[str, str, str]]
) -> None:
    rows = [
        [name, group[(group.network == case[0]) & (group.kind == case[1])].split.nunique()]
        + [_cell(_select(group, *case, method), measure, form) for method, measure, form in columns]
        for name, group in results.groupby("name", sort=False)
    ]
    header = [
        method if measure == "nll" else f"{measure}: {method}" for method, measure, _ in columns
    ]
    print_table(f"{title}, {' '.join(case)}", ["Set", "Splits", *header], rows)


def print_all(results: pd.DataFrame, ablation_splits: int) -> None:
    groups = {"all sets": results.name, "development sets": DEVELOPMENT, "held-out sets": HELD_OUT}
    for title, names in groups.items():
        _summary(f"Test NLL, {title}", results[results.name.isin(names)], COMPARED, "nll", ".3f")
    _summary("95% coverage", results, COMPARED, "coverage", ".1f")
    _summary("Seconds to calibrate and predict", results, COMPARED[:5], "seconds", ".3f")
    ours = [method for method in results.method.unique() if method not in PEERS + ENSEMBLES]
    first = results[results.split < ablation_splits]
    _summary(
        f"Test NLL on the first {ablation_splits} splits", first, [*ours, "constant"], "nll", ".3f"
    )
    for case in CASES:
        methods = [*COMPARED[:4], *ENSEMBLES] if case[1] != "overfit" else COMPARED[:4]
        columns = [(method, "nll", ".2f") for method in methods]
        columns += [(method, "coverage", ".1f") for method in COMPARED[:2]]
        _by_set("NLL and coverage", results, case, columns)
    for case in CASES[:2]:
        columns = [(m, "rmse", ".3g") for m in ("full", "ensemble")]
        columns += [
            (m, "crps", ".3g") for m in ("full", "constant", "Laplace, evidence", "ensemble")
        ]
        _by_set("RMSE and CRPS", results, case, columns)
    errors = results[results.method.isin(COMPARED[:2])].groupby("name").max(numeric_only=True)
    rows = [
        [name, *errors[f"{name} error"].map("{:.2%}".format)] for name in ("default", "float32")
    ]
    print_table("Largest error of the sd against float64", ["Precision", *errors.index], rows)
    shares = results[results.method == "units"].groupby("name").explained.mean()
    print_table(
        "Share of the prior that the units explain",
        list(shares.index),
        [shares.map("{:.1%}".format)],
    )


def chart(results: pd.DataFrame, path: Path) -> None:
    """Each set's NLL less the ensemble's."""
    methods = {"full": "o", "full, no validation": ".", "Laplace, evidence": "s", "constant": "x"}
    names = list(results.name.unique())
    figure, axes = plt.subplots(1, 4, figsize=(12, 3.8), sharey=True, layout="constrained")
    for ax, case in zip(axes, CASES, strict=False):
        nll = {
            m: _select(results, *case, m).groupby("name").nll.mean()[names]
            for m in [*methods, "ensemble"]
        }
        for offset, (method, marker) in enumerate(methods.items()):
            places = np.arange(len(names)) + 0.15 * (offset - 1.5)
            ax.plot(nll[method] - nll["ensemble"], places, marker, label=method)
        ax.axvline(0, color="grey", linewidth=0.8)
        ax.set_xscale("symlog", linthresh=0.1)
        ticks = [-10, -1, 0, 1, 10, 1000] if case[1] == "gap" else [-1, -0.1, 0, 0.1, 1]
        ax.set_xticks(ticks, map(str, ticks))
        ax.set(title=" ".join(case), xlim=(3 * ticks[0], 6 * ticks[-1]))
    axes[0].set_yticks(range(len(names)), names)
    axes[0].invert_yaxis()
    figure.supxlabel("Test NLL less the ensemble's (nats, logarithmic beyond ±0.1; left is better)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)
