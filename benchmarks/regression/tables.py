"""The regression benchmark's tables, from each set's scores by kind of split and method."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from benchmarks.common import print_table
from benchmarks.regression.data import DEVELOPMENT, HELD_OUT, SETS
from benchmarks.regression.ours import UNVALIDATED

OURS, NORMAL = "predictive()", "Normal"


def _table(results: pd.DataFrame, kind: str, measure: str) -> pd.DataFrame:
    """Sets by methods."""
    scores = results[measure].xs(kind)
    table = scores.unstack("method")[list(scores.index.unique("method"))]
    return table.loc[[name for name in SETS if name in table.index]]


def _relative(results: pd.DataFrame, kind: str, measure: str, base: str) -> pd.DataFrame:
    table = _table(results, kind, measure)
    return table.sub(table[base], axis=0) if measure == "nll" else table.div(table[base], axis=0)


def _median_and_wins(values: pd.Series, measure: str) -> str:
    if values.isna().all():
        return ""
    form, even = ("+.2f", 0) if measure == "nll" else (".3f", 1)
    return f"{values.median():{form}} ({(values < even).sum()})"


def _whole_methods(results: pd.DataFrame, kind: str) -> list[str]:
    found = _table(results, kind, "crps")
    return sorted(found, key=lambda m: (not m.startswith(OURS), not m.startswith(NORMAL)))


def _against(results: pd.DataFrame, kind: str, base: str, title: str, levels: list[str]) -> None:
    by_measure = {m: _relative(results, kind, m, base) for m in ("crps", "interval", "nll")}
    coverage, rows = {level: _table(results, kind, level) for level in levels}, []
    for method in _whole_methods(results, kind):
        cells = [_median_and_wins(table[method], m) for m, table in by_measure.items()]
        off = [f"{(coverage[c][method] - int(c[:-1])).abs().mean():.1f}" for c in levels]
        least = coverage[levels[-1]][method].min()
        rows.append(
            [method, *cells, f"{by_measure['crps'][method].max():.2f}", *off, f"{least:.1f}"]
        )
    header = ["Method", "CRPS", "90% interval score", "NLL", "Worst CRPS"]
    header += [*(f"{level} off by" for level in levels), f"Least {levels[-1]}"]
    print_table(f"{title}, against the {base}: median over sets (sets won)", header, rows)


def _duels(results: pd.DataFrame) -> None:
    crps, rows = _table(results, "random", "crps"), []
    for peer in (m for m in _whole_methods(results, "random") if not m.startswith(OURS)):
        ratios = crps[OURS] / crps[peer]
        groups = (ratios[ratios.index.isin(names)] for names in (SETS, DEVELOPMENT, HELD_OUT))
        lost = ratios[ratios > 1.02].sort_values(ascending=False)
        losses = ", ".join(f"{name} {ratio:.2f}" for name, ratio in lost.items())
        rows.append([peer, *(_median_and_wins(group, "crps") for group in groups), losses])
    header = ["Peer", "All sets", "Development", "Held out", "Lost by over 2%"]
    print_table("CRPS of predictive() over each peer's: median (sets won)", header, rows)


def _extremes(title: str, table: pd.DataFrame, methods: Iterable[str], ratios: bool) -> None:
    rows = []
    for method in methods:
        values = table[method].dropna()
        mean = np.exp(np.log(values).mean()) if ratios else values.mean()
        worst = f"{values.max():.3f} ({values.idxmax()})"
        rows.append([method, f"{values.median():.3f}", f"{mean:.3f}", worst])
    print_table(title, ["Method", "Median", "Geometric mean" if ratios else "Mean", "Worst"], rows)


def print_summaries(results: pd.DataFrame) -> None:
    _against(results, "random", "ensemble", "Random splits", ["50%", "90%"])
    _duels(results)
    rmse = _relative(results, "random", "rmse", "constant")
    _extremes("RMSE over the network's", rmse, [OURS, OURS + UNVALIDATED, "ensemble"], True)
    nll = _relative(results, "random", "nll", "constant")
    _extremes("NLL less a constant variance's", nll, [NORMAL, NORMAL + UNVALIDATED], False)
    crps = _relative(results, "random", "crps", "constant")
    _extremes("CRPS over a constant variance's", crps, [NORMAL, NORMAL + UNVALIDATED], True)
    _against(results, "gap", "ensemble", "Gap splits", ["95%"])
    _against(results, "overfit", "constant", "Overfitted networks", ["90%"])
