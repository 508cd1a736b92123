"""Intervals on the twelve tables, beside MAPIE's split conformal and quantile regression."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.common import cached, print_table
from benchmarks.guarantees.splits import LEVELS, SPLITS, Stored, false_alarms, halves, thresholds
from benchmarks.regression import data, networks
from benchmarks.regression.baselines import last_layer
from keras_nnip import attach, calibrate, conformalize
from keras_nnip._conformal.nonconformity import spread_scores

TABLES = [name for name in data.SETS if name not in data.UCI]
FIFTHS = 5


def interval_score(y: Any, low: Any, high: Any, level: float = 0.9) -> np.ndarray:
    return high - low + 2 * (np.maximum(low - y, 0) + np.maximum(y - high, 0)) / (1 - level)


def _fifths(prediction: np.ndarray) -> np.ndarray:
    return (stats.rankdata(prediction, "ordinal") - 1).astype(int) * FIFTHS // len(prediction)


def _judged(y: np.ndarray, low: np.ndarray, high: np.ndarray, fifth: np.ndarray) -> dict[str, Any]:
    """All are `[SPLITS, judged rows]`."""
    covered = (low <= y) & (y <= high)
    return {
        "score": interval_score(y, low, high).mean(),
        "coverage": covered.mean(),
        "fifths": [covered[fifth == i].mean() for i in range(FIFTHS)],
    }


def _peers(root: Path, cache: Path, name: str) -> dict[str, Any]:
    from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor

    split, network = networks.load(root, cache, name)
    x, y = split.test[0], split.test[1][:, 0].astype(float)
    weights = networks.trained(networks.Case(name), [split], 3, 1, cache)[0][0]
    mean, quantiles = network(x).numpy()[:, 0].astype(float), last_layer(weights, x)[1]
    ends, (held, rest) = {"split": [], "CQR": [], "symmetric CQR": []}, halves(len(y))
    for known, new in zip(held[..., None], rest[..., None], strict=True):
        plain = SplitConformalRegressor(Stored(mean), 0.9, prefit=True)
        ends["split"] += [plain.conformalize(known, y[known[:, 0]]).predict_interval(new)[1]]
        three = [Stored(column.astype(float)) for column in quantiles.T]
        cqr = ConformalizedQuantileRegressor(three, 0.9, True).conformalize(known, y[known[:, 0]])
        ends["CQR"] += [cqr.predict_interval(new)[1]]
        ends["symmetric CQR"] += [cqr.predict_interval(new, symmetric_correction=True)[1]]
    return {
        peer: _judged(y[rest], *np.moveaxis(np.array(found)[..., 0], 2, 0), _fifths(mean)[rest])
        for peer, found in ends.items()
    }


def _ours(root: Path, cache: Path, name: str) -> dict[str, Any]:
    split, network = networks.load(root, cache, name)
    (x, y), model = split.test, attach(network)
    edges = calibrate(model, *split.train, validation_data=split.validation).edges
    dist, (held, rest) = model(x), halves(len(y))
    below, up_to = map(np.asarray, dist.predictive()._scores(y))
    spread = spread_scores(below, up_to, np.random.default_rng(0).random(len(y)))
    scores, fifth = np.abs(spread[:, 0]), _fifths(dist.numpy()[:, 0])
    conformalize(model, x[held[0]], y[held[0]], groups=fifth[held[0]])
    public, results = model(x[rest[0]]), {}
    for kind, groups in (("overall", 0 * fifth), ("grouped", fifth)):
        at = thresholds(scores, held, groups)
        for level in LEVELS:
            t = at(level).astype("float32")[..., None]
            ends = [dist.predictive()._at_score(z).numpy()[..., 0] for z in (-t, t)]
            low, high = (np.take_along_axis(end, rest, 1) for end in ends)
            found = public.interval(level, groups=fifth[rest[0]] if kind == "grouped" else None)
            if not edges:  # There the scores are random.
                np.testing.assert_allclose(np.array(found)[..., 0], [low[0], high[0]], 0.01, 0.01)
            results[f"{kind} {level}"] = _judged(y[rest, 0], low, high, fifth[rest])
    alarms = false_alarms(dist.novelty().numpy()[:, 0], held, rest)
    return results | {"n": held.shape[1], "alarms": alarms, "ties": bool(edges)}


def _coverage_row(results: list[dict[str, Any]], kind: str, level: float) -> list[Any]:
    """In standard errors, over the tables or their fifths that have enough rows for the level.

    The upper bound holds only without ties, which a point mass makes.
    """
    cells = [
        (coverage, each["n"] / (FIFTHS if kind == "grouped" else 1), each["ties"])
        for each in results
        for found in [each[f"{kind} {level}"]]
        for coverage in (found["fifths"] if kind == "grouped" else [found["coverage"]])
    ]
    coverage, n, ties = np.array([cell for cell in cells if cell[1] > level / (1 - level)]).T
    error = np.sqrt(2 * level * (1 - level) / n / SPLITS)
    below, above = (level - coverage) / error, (coverage - level - 1 / (n + 1)) / error
    spread = f"{coverage.min():.2%} to {coverage.max():.2%}"
    return [
        kind,
        f"{level:.0%}",
        len(n),
        spread,
        *(f"{max(z.max(), 0):.1f}" for z in (below, above[ties == 0])),
    ]


def run(root: Path, cache: Path) -> None:
    folder = cache / "guarantees"
    peers = [
        cached(folder / "peers" / f"{t}.json", lambda t=t: _peers(root, cache, t)) for t in TABLES
    ]
    ours = [
        cached(folder / "ours" / f"{t}.json", lambda t=t: _ours(root, cache, t)) for t in TABLES
    ]
    print_table(
        f"Coverage over {SPLITS} splits, and its largest excursion in standard errors",
        ["", "Level", "Tables or fifths", "Coverage", "Below the level", "Above the upper bound"],
        [_coverage_row(ours, kind, level) for kind in ("overall", "grouped") for level in LEVELS],
    )
    figures = []
    for own, peer in zip(ours, peers, strict=True):
        methods = [own["overall 0.9"], *peer.values()]
        ratios = [methods[0]["score"] / other["score"] for other in methods[1:]]
        worst = [100 * min(each["fifths"]) for each in methods[:3]]
        figures += [[*ratios, *worst, 100 * own["alarms"]]]
    formats, rows = 3 * [".3f"] + 3 * [".1f"] + [".2f"], [*figures, np.median(figures, 0)]
    wins = [f"{count} of {len(TABLES)}" for count in np.sum(np.array(figures)[:, :3] < 1, 0)]
    print_table(
        "Our 90% interval score over each peer's, the worst fifth's coverage, and false alarms",
        ["", *peers[0], "Worst: ours", "Worst: split", "Worst: CQR", "p ≤ 0.01"],
        [
            *(
                [t, *map(format, r, formats)]
                for t, r in zip([*TABLES, "Median"], rows, strict=True)
            ),
            ["Ahead on", *wins, *4 * [""]],
        ],
    )
