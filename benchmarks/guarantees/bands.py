"""Bands around a whole row: their coverage by simulation, and their width on ETTh1."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

from benchmarks.common import cached, print_table
from benchmarks.guarantees import forecasts
from benchmarks.guarantees.splits import BOUNDS_HEADER, LEVELS, SPLITS, halves, within_bounds
from keras_nnip import SparseGPHead, attach, calibrate, conformalize, predict

HELD_OUT, JUDGED, ETT_SPLITS = 199, 500, 10


def _paths(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Twelve steps of a heavy-tailed random walk, whose size depends on the input."""
    x = rng.normal(size=(count, 3))
    return x, x[:, :1] + np.exp(x[:, 1:2] / 2) * rng.standard_t(3, (count, 12)).cumsum(1) / 4


def _sequences(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """One to eight positions, each with two targets. The rest is padding."""
    real = np.arange(8)[:, None] < rng.integers(1, 9, (count, 1, 1))
    x = rng.normal(size=(count, 8, 3))
    noise = rng.normal(size=(count, 1, 1)) + rng.normal(size=(count, 8, 2))
    return x * real, (x[..., :2] + noise / 3) * real


def all_inside(y: np.ndarray, band: Any) -> np.ndarray:
    low, high = map(np.asarray, band)
    return ((low <= y) & (y <= high) | (y == 0)).reshape(len(y), -1).all(1)


def _simulated(draw: Any) -> list[list[float]]:
    """`[SPLITS + 1, LEVELS]`: the estimate's coverage, and then each guarantee's."""
    rng = np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    x, y = draw(rng, 2000)
    body = [layers.Masking(), layers.Dense(32, "relu"), SparseGPHead(y.shape[-1], num_points=64)]
    model = keras.Sequential([keras.Input(x.shape[1:]), *body])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(x, y, 128, 10, 0)
    calibrate(model, x, y, validation_data=draw(rng, 500), batch_size=512)
    found = []
    for split in range(SPLITS + 1):
        if split:
            conformalize(model, *draw(rng, HELD_OUT), batch_size=512)
        x, y = draw(rng, JUDGED if split else 20 * JUDGED)
        dist = predict(model, x, batch_size=512)
        found += [[all_inside(y, dist.interval(v, simultaneous=True)).mean() for v in LEVELS]]
    return found


def _on_ett(root: Path, cache: Path, name: str) -> dict[str, Any]:
    """The mean width and the coverage of each kind of 90% band, on random halves of the windows."""
    train, validation, (x, y) = forecasts.windows(root, "changes" in name)
    network = forecasts.trained(name, train, validation, cache)
    model = attach(network)
    calibrate(model, *train, validation_data=validation, batch_size=512)
    before = predict(model, x, batch_size=512)
    sds = np.std(validation[1] - network(validation[0]), 0)
    mean, found = before.numpy(), []
    worst = np.max(np.abs(y - mean) / sds, 1)
    for held, rest in zip(*(half[:ETT_SPLITS] for half in halves(len(y))), strict=True):
        conformalize(model, x[held], y[held], batch_size=512)
        dist = predict(model, x[rest], batch_size=512)
        width = sds * np.sort(worst[held])[int(np.ceil(0.9 * (len(held) + 1))) - 1]
        bands = {
            "ours": dist.interval(simultaneous=True),
            "Bonferroni": dist.interval(1 - 0.1 / forecasts.STEPS),
            "largest residual": (mean[rest] - width, mean[rest] + width),
            "estimate": before[rest].interval(simultaneous=True),
        }
        found += [[[np.ptp(b, 0).mean(), all_inside(y[rest], b).mean()] for b in bands.values()]]
    return dict(zip(bands, np.mean(found, 0).tolist(), strict=True))


def run(root: Path, cache: Path) -> None:
    folder, rows = cache / "guarantees" / "ours", []
    for name, draw in {"Paths": _paths, "Padded sequences": _sequences}.items():
        found = np.array(cached(folder / f"band {name}.json", lambda d=draw: _simulated(d)))
        for level, (estimate, *splits) in zip(LEVELS, found.T, strict=True):
            rows += [[*within_bounds(name, level, splits, HELD_OUT, 1), f"{estimate:.1%}"]]
    print_table("Coverage of simultaneous bands", [*BOUNDS_HEADER, "Estimate"], rows)
    rows = []
    for name in forecasts.NETWORKS:
        found = cached(folder / f"band {name}.json", lambda n=name: _on_ett(root, cache, n))
        widths, coverage = np.transpose(list(found.values()))
        ratios = (f"{widths[0] / width:.3f}" for width in widths[1:3])
        rows += [[name, *ratios, *(f"{share:.1%}" for share in coverage)]]
    header = ["", *(f"Width over {kind}" for kind in list(found)[1:3])]
    print_table("ETTh1: 90% bands", [*header, *(f"Coverage, {kind}" for kind in found)], rows)
