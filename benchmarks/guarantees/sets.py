"""Prediction sets beside MAPIE's LAC, APS and RAPS, and `accept` beside the best in hindsight."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.classification import networks, tasks
from benchmarks.common import cached, mean_and_error, print_table
from benchmarks.guarantees.splits import SPLITS, Stored, false_alarms, halves, thresholds
from keras_nnip import attach, calibrate, conformalize
from keras_nnip._conformal import learn_then_test
from keras_nnip._conformal.histogram import Histogram
from keras_nnip._likelihoods.classifier import odds_against

TASKS = ("clinc-minilm", "cifar-resnet", "mnist-mlp")
LEVELS = (0.9, 0.99)
ERROR = 0.05
# APS and RAPS are slow, so sizes are compared on the first splits alone.
PEER_SPLITS = 25


def _peers(root: Path, cache: Path, name: str) -> dict[str, Any]:
    from mapie.classification import SplitConformalClassifier

    task = tasks.load(name, root, cache)
    x, y = task.test
    probs = networks.trained(task, cache, 0).predict(x, 256, verbose=0).astype(float)
    network, sizes = Stored(probs / probs.sum(1, keepdims=True)), {"lac": [], "aps": [], "raps": []}
    for held, rest in zip(*(half[:PEER_SPLITS] for half in halves(len(y))), strict=True):
        for score, found in sizes.items():
            # RAPS tunes itself on a tenth of the rows, and refuses 99% unless those are over 100.
            levels = LEVELS[:1] if score == "raps" and len(held) <= 1000 else LEVELS
            peer = SplitConformalClassifier(network, levels, score, random_state=0)
            peer.conformalize(held[:, None], y[held])
            # Their smallest sets of the right coverage.
            options = None if score == "lac" else {"include_last_label": "randomized"}
            sets = peer.predict_set(rest[:, None], options)[1]
            found += [[*sets.sum(1).mean(0), np.inf][: len(LEVELS)]]
    return sizes


def _limit(doubt: np.ndarray, wrong: np.ndarray) -> float:
    tally = Histogram()
    tally.add(wrong[doubt < 0], doubt[doubt < 0], 1.0)
    return float(learn_then_test.thresholds(tally, np.ones(1), 64, 0).at(0, 1 - ERROR, -np.inf))


def _best_share(doubt: np.ndarray, wrong: np.ndarray) -> float:
    counts = np.arange(1, len(doubt) + 1)
    safe = np.cumsum(wrong[np.argsort(doubt)]) <= ERROR * counts
    return counts[safe].max(initial=0) / len(doubt)


def _abstention(doubt: np.ndarray, wrong: np.ndarray, top: np.ndarray) -> dict[str, float]:
    """Rows drawn with replacement have the pool as their long run, whose error is then known."""
    held, rest = halves(len(doubt))
    drawn = np.random.default_rng(0).integers(len(doubt), size=held.shape)
    from_drawn, from_half = (
        doubt <= np.array([[_limit(doubt[rows], wrong[rows])] for rows in each])
        for each in (drawn, held)
    )
    from_half = np.take_along_axis(from_half, rest, 1)
    plain = doubt <= [[np.quantile(doubt[r], _best_share(doubt[r], wrong[r]))] for r in drawn]

    def too_often(accepted: np.ndarray, wrong: np.ndarray) -> float:
        return np.mean((accepted & wrong).sum(1) > ERROR * accepted.sum(1))

    return {
        "Error of all rows": wrong.mean(),
        "Long-run error above 5%": too_often(from_drawn, wrong),
        "On the other half": too_often(from_half, wrong[rest]),
        "A plain threshold's": too_often(plain, wrong),
        "Accepted": from_half.mean(),
        "Of the best in hindsight": from_half.mean()
        / np.mean([max(_best_share(d[r], wrong[r]) for d in (doubt, -top)) for r in rest]),
    }


def _ours(root: Path, cache: Path, name: str) -> dict[str, Any]:
    task = tasks.load(name, root, cache)
    (x, y), model = task.test, attach(networks.trained(task, cache, 0))
    calibrate(model, *task.train, validation_data=task.validation, batch_size=256)
    dist, (held, rest), rows = model(x), halves(len(y)), np.arange(len(y))
    odds, guess = odds_against(dist.predictive().logits_parameter()).numpy(), np.argmax(dist, 1)
    doubt, wrong, scores = odds[rows, guess], guess != y, odds[rows, y]
    conformalize(model, x[held[0]], y[held[0]], batch_size=256)
    public, results = model(x[rest[0]]), {}
    accepted = doubt[rest[0]] <= _limit(doubt[held[0]], wrong[held[0]])
    assert np.mean(public.accept(ERROR) != accepted) < 0.01
    overall, by_class = (thresholds(scores, held, groups) for groups in (0 * y, y))
    for level in LEVELS:
        limits = overall(level)
        sizes = [np.sum(odds[new] <= t[0], 1).mean() for new, t in zip(rest, limits, strict=True)]
        np.testing.assert_allclose(np.sum(public.prediction_set(level), 1).mean(), sizes[0], 0.01)
        coverage = np.take_along_axis(scores <= limits, rest, 1).mean()
        results[str(level)] = {"sizes": sizes, "coverage": coverage}
    covered = np.take_along_axis(scores <= by_class(0.9), rest, 1)
    return results | {
        "worst class": min(covered[y[rest] == c].mean() for c in np.unique(y)),
        "accept": _abstention(doubt, wrong, dist.numpy().max(1)),
        "alarms": false_alarms(dist.novelty().numpy()[:, 0], held, rest),
    }


def run(root: Path, cache: Path) -> None:
    folder, sizes, decisions = cache / "guarantees", [], []
    for name in TASKS:
        peers = cached(folder / "peers" / f"{name}.json", lambda n=name: _peers(root, cache, n))
        ours = cached(folder / "ours" / f"{name}.json", lambda n=name: _ours(root, cache, n))
        for i, level in enumerate(LEVELS):
            own, theirs = ours[str(level)], np.array(list(peers.values()))[..., i]
            paired = np.array(own["sizes"][:PEER_SPLITS])
            more = "{:+.3f} ± {:.3f}".format(*mean_and_error(paired - min(theirs, key=np.mean)))
            means = (f"{np.mean(each):.3f}".replace("inf", "refuses") for each in (paired, *theirs))
            sizes += [[name, f"{level:.0%}", f"{own['coverage']:.2%}", *means, more]]
        shares = (*ours["accept"].values(), ours["worst class"])
        decisions += [[name, *(f"{share:.1%}" for share in shares), f"{ours['alarms']:.2%}"]]
    header = ["", "Level", "Coverage", "Ours", "LAC", "APS", "RAPS", "Ours less the best"]
    print_table("Mean size of the sets", header, sizes)
    header = ["", *ours["accept"], "Worst class at 90%, by_class", "p ≤ 0.01"]
    print_table(f"accept({ERROR}) over {SPLITS} splits, and the other decisions", header, decisions)
