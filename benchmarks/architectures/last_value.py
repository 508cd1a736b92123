"""Forecasts of `last value + change`, on rows whose last value has left its training range."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers

from benchmarks.common import cached, print_table
from benchmarks.guarantees.intervals import interval_score
from benchmarks.guarantees.series import series
from keras_nnip import attach, calibrate, predict

PAST = 12
SEEDS, TUNING_SEEDS = (0, 1, 2), (10, 11)


def _windows(values: np.ndarray) -> list[np.ndarray]:
    """The last changes, the last value, and the next value."""
    rows = np.lib.stride_tricks.sliding_window_view(values, PAST + 2)
    return [np.diff(rows[:, :-1]), rows[:, -2:-1], rows[:, -1:]]


def _walk(root: Path, seed: int, heavy: bool = False) -> list[list[np.ndarray]]:
    rng, changes = np.random.default_rng(seed), [0.0]
    for noise in rng.standard_t(4, 8000) / 2 if heavy else rng.normal(size=8000):
        size = 0.5 + heavy * 0.5 * np.tanh(abs(changes[-1]))
        changes.append(0.1 + 0.5 * np.sin(changes[-1]) + size * noise)
    table = _windows(np.cumsum(changes))
    return [[column[part] for column in table] for part in np.split(np.arange(7900), [3000, 3600])]


def _houses(root: Path, seed: int) -> list[list[np.ndarray]]:
    """All of Texas's cities, month by month."""
    rows = series(root, "Last 12 prices")
    parts = (rows.between(*years) for years in ((0, 2005), (2005, 2006), (2006, 2016)))
    return [[p.x[:, 1:] - p.x[:, :1], p.x[:, :1], p.y[:, None]] for p in parts]


def _oil(root: Path, seed: int) -> list[list[np.ndarray]]:
    """It is trained on a summer, and tested on the colder hours of the next 20 months."""
    table = _windows(pd.read_csv(root / "ett" / "ETTh1.csv.gz").OT.to_numpy())
    parts = np.split(np.arange(len(table[0])), [2000, 2400])
    return [[column[part] for column in table] for part in parts]


SERIES = {
    "A walk with drift": _walk,
    "The same, with heavy and changing noise": lambda root, seed: _walk(root, seed, True),
    "Texas house prices": _houses,
    "ETTh1's oil temperature": _oil,
}


def _figures(root: Path, name: str, seed: int) -> list[Any]:
    train, validation, (x, y) = (
        ([changes.astype("float32"), last.astype("float32")], target.astype("float32"))
        for changes, last, target in SERIES[name](root, seed)
    )
    keras.utils.set_random_seed(seed)
    inputs = [keras.Input(part.shape[1:]) for part in x]
    change = layers.Dense(1)(layers.Dense(32, "relu")(layers.Dense(32, "relu")(inputs[0])))
    network = keras.Model(inputs, inputs[1] + change)
    network.compile("adam", "mse", steps_per_execution=16)
    stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
    network.fit(*train, 64, 60, 0, [stop], validation_data=validation)
    outside = np.ravel((x[1] < train[0][1].min()) | (x[1] > train[0][1].max()))
    x, y, model = [part[outside] for part in x], y[outside], attach(network)
    calibrate(model, *train, validation_data=validation)
    width = np.quantile(np.abs(network(validation[0]) - validation[1]), 0.9)
    mean, (low, high) = network(x).numpy(), np.array(predict(model, x).interval(0.9))
    ratio = (
        interval_score(y, low, high).mean() / interval_score(y, mean - width, mean + width).mean()
    )
    return [len(y), np.mean((low <= y) & (y <= high)), np.mean(np.abs(y - mean) <= width), ratio]


def run(root: Path, cache: Path, tuning: bool) -> None:
    rows = []
    for name in list(SERIES)[: 2 if tuning else None]:
        found = [
            cached(
                cache / "architectures" / f"last value {name} {seed}.json",
                lambda name=name, seed=seed: _figures(root, name, seed),
            )
            for seed in (TUNING_SEEDS if tuning else SEEDS)
        ]
        count, ours, peer, ratio = np.transpose(found)
        coverage = f"{ours.mean():.1%} ({ours.min():.1%} to {ours.max():.1%})"
        rows += [
            [name, f"{count.mean():,.0f}", coverage, f"{peer.mean():.1%}", f"{ratio.mean():.3f}"]
        ]
    header = ["", "Rows", "90% coverage", "That of a constant width", "Interval score over that's"]
    print_table("Rows whose last value lies outside its training range", header, rows)
