"""The classification benchmark's tables, from each task's scores by seed and method."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.classification.scoring import Scores
from benchmarks.common import print_table

OURS = "`novelty()`"
DETECTORS = (
    "Top probability",
    "Energy",
    "Neighbours",
    "Mahalanobis",
    "Relative Mahalanobis",
    "Ensemble",
)
BEST = "The best for each set"
RESCALINGS = ("Temperature scaling", "Platt scaling", "Isotonic")
PEER_PROBABILITIES = ("Softmax", *RESCALINGS, "Ensemble")
PROBS = "`probs()`"
# Points of AUROC. Many sets are at 100.0 for several detectors, and none of those has won.
TIE = 0.1

# By "method" or "method: variant".
Run = dict[str, Scores]
# By task, with one run for each seed.
Results = dict[str, list[Run]]


def _values(runs: list[Run], method: str, figure: str) -> np.ndarray:
    return np.array([run[method][figure] for run in runs])


def _detections(results: Results, figure: str) -> dict[str, dict[str, np.ndarray]]:
    """Each seed's figure, by unknown set and detector.

    A peer's variant is chosen on the test rows, for each figure apart, which favours it.
    """
    found, best = {}, max if figure == "AUROC" else min
    for task, runs in results.items():
        for column in (column for column in runs[0][OURS] if column.startswith(figure)):
            row = {}
            for peer in DETECTORS:
                variants = [n for n in runs[0] if n.split(":")[0] == peer and column in runs[0][n]]
                row[peer] = best((_values(runs, name, column) for name in variants), key=np.mean)
            row |= {BEST: best(row.values(), key=np.mean), OURS: _values(runs, OURS, column)}
            found[f"{task},{column.removeprefix(figure)}"] = row
    return found


def print_summaries(results: Results) -> None:
    aurocs, rows = _detections(results, "AUROC").values(), []
    for peer in (*DETECTORS, BEST):
        leads = np.array([np.mean(row[OURS] - row[peer]) for row in aurocs])
        counts = np.sum(leads > TIE), np.sum(leads < -TIE)
        rows.append([peer, f"{np.median(leads):+.1f}", *counts, f"{leads.min():+.1f}"])
    header = ["Peer", "Median", "Won", "Lost", "Worst"]
    print_table(f"AUROC of {OURS} less each peer's, on {len(aurocs)} sets", header, rows)

    def nll(method: str) -> np.ndarray:
        return np.array([_values(runs, method, "NLL").mean() for runs in results.values()])

    peers = {peer: nll(peer) for peer in PEER_PROBABILITIES}
    peers["The best rescaling"] = np.min([peers[name] for name in RESCALINGS], 0)
    ratios = {peer: nll(PROBS) / each for peer, each in peers.items()}
    rows = [
        [peer, f"{np.median(r):.3f}", np.sum(r < 1), f"{r.max():.3f}"] for peer, r in ratios.items()
    ]
    print_table(f"Test NLL of {PROBS} over each peer's", ["Peer", "Median", "Won", "Worst"], rows)
    names = {"Flagged": "above `usual_novelty`", "Covered": "in the estimated 90% set"}
    rows = [
        [name, *(f"{_values(runs, OURS, figure).mean():.1f}" for runs in results.values())]
        for figure, name in names.items()
    ]
    print_table("Test rows (%)", ["", *results], rows)


def write_by_set(results: Results, path: Path) -> None:
    """Each method's figures on each task: their mean over the seeds, and its standard error."""
    records = [
        (task, method, figure, value)
        for task, runs in results.items()
        for run in runs
        for method, figures in run.items()
        for figure, value in figures.items()
    ]
    table = pd.DataFrame(records, columns=["task", "method", "figure", "value"])
    by_figure = table.groupby(["task", "figure", "method"], sort=False)["value"]
    by_figure.agg(["mean", "sem"]).to_csv(path, float_format="%.4g")
