"""The next 24 hours of ETTh1's oil temperature, from the last 48 of all seven columns."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers

from benchmarks.common import cached, print_table
from benchmarks.guarantees.intervals import interval_score
from keras_nnip import attach, calibrate, predict, track

PAST, STEPS, MONTH = 48, 24, 720
NETWORKS = ("MLP", "LSTM", "MLP of changes", "LSTM of changes")
_SUMS = ("tracked total", "total", "independent")
_Z = np.float32(1.6448536)


def windows(root: Path, changes: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """12, 4 and 4 months. With `changes`, each window is taken from its last known hour."""
    table = pd.read_csv(root / "ett" / "ETTh1.csv.gz", index_col=0).to_numpy("float32")
    table = (table - table[: 12 * MONTH].mean(0)) / table[: 12 * MONTH].std(0)
    rows = np.lib.stride_tricks.sliding_window_view(table, PAST + STEPS, 0).transpose(0, 2, 1)
    rows = rows - changes * rows[:, PAST - 1 : PAST]
    starts = [0, 12 * MONTH - PAST, 16 * MONTH - PAST]
    ends = [starts[1] - STEPS, starts[2] - STEPS, starts[2] + 4 * MONTH]
    return [(rows[a:b, :PAST], rows[a:b, PAST:, -1]) for a, b in zip(starts, ends, strict=True)]


def trained(name: str, train: Any, validation: Any, cache: Path) -> keras.Model:
    path = cache / "networks" / f"ett-{name.replace(' ', '-')}.keras"
    if not path.exists():
        keras.utils.set_random_seed(0)
        first = layers.LSTM(32) if "LSTM" in name else layers.Flatten()
        body = [first, layers.Dense(64, "relu"), layers.Dense(STEPS)]
        model = keras.Sequential([keras.Input((PAST, 7)), *body])
        model.compile(keras.optimizers.Adam(0.002), "mse", steps_per_execution=16)
        stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        model.fit(*train, 128, 15, 0, [stop], validation_data=validation)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return keras.saving.load_model(path)


def _judged(y: np.ndarray, low: Any, high: Any) -> dict[str, Any]:
    covered = np.asarray((low <= y) & (y <= high))
    months = covered.reshape(4, -1).mean(1).tolist()
    return {"months": months, "score": interval_score(y, low, high).mean()}


def _ours(root: Path, cache: Path, name: str) -> dict[str, Any]:
    train, validation, (x, y) = windows(root, "changes" in name)
    network = trained(name, train, validation, cache)
    model = attach(network)
    calibrate(model, *train, validation_data=validation, batch_size=512)
    dist, sums = predict(model, x, batch_size=512), y.sum(1, keepdims=True)
    mean, total, issued = dist.numpy(), dist.total(), []
    # Hour by hour, a forecast's outcome being complete 24 hours after it was made.
    for hour in range(len(x)):
        if hour >= STEPS:
            track(model, x[[hour - STEPS]], y[[hour - STEPS]])
        now = predict(model, x[[hour]])
        issued += [np.concatenate([now.interval(), now.total().interval()], -1)]
    (low, high), sum_ends = np.split(np.concatenate(issued, 1), [STEPS], -1)
    errors = np.abs(validation[1] - network.predict(validation[0], 512, verbose=0))
    width = np.sort(errors, 0)[int(np.ceil(0.9 * (len(errors) + 1))) - 1]
    alone = _Z * np.sqrt(np.sum(dist.variance(), 1, keepdims=True))
    centre = mean.sum(1, keepdims=True)
    return {
        "tracked total": _judged(sums, *sum_ends),
        "total": _judged(sums, *map(np.asarray, total.interval())),
        "independent": _judged(sums, centre - alone, centre + alone),
        "tracked": _judged(y, low, high),
        "untracked": _judged(y, *map(np.asarray, dist.interval())),
        "split conformal": _judged(y, mean - width, mean + width),
    }


def run(root: Path, cache: Path) -> None:
    rows, kinds = [], ("tracked", "untracked", "split conformal")
    for name in NETWORKS:
        path = cache / "guarantees" / "ours" / f"{name}.json"
        found = cached(path, lambda name=name: _ours(root, cache, name))
        sums = (f"{np.mean(found[kind]['months']):.1%}" for kind in _SUMS)
        months = (f"{min(found[k]['months']):.1%} to {max(found[k]['months']):.1%}" for k in kinds)
        scores = (f"{found[k]['score'] / found[kinds[2]]['score']:.3f}" for k in kinds[:2])
        of_sum = found[_SUMS[0]]["score"] / found[_SUMS[1]]["score"]
        rows += [[name, *sums, *months, *scores, f"{of_sum:.3f}"]]
    header = [
        "",
        "Sum, tracked",
        "Sum, untracked",
        "Sum, if independent",
        *(f"Months, {kind}" for kind in kinds),
    ]
    header += [f"Score, {kind}" for kind in kinds[:2]] + ["Sum, over untracked"]
    print_table("ETTh1: 90% coverage, and interval score over split conformal's", header, rows)
