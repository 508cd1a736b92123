"""Two simulations in which a level is easily lost: shocks that rows share, and rare counts."""

from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks.common import print_table
from benchmarks.guarantees.intervals import interval_score
from keras_nnip import attach, calibrate, conformalize, predict, track

DAYS, SHOPS = 600, (1, 30, 300)
JUDGED_POLICIES = 100_000


def _calibrated(network: keras.Model, loss: str, train: Any, validation: Any) -> keras.Model:
    network.compile(keras.optimizers.Adam(0.01), loss, steps_per_execution=16)
    network.fit(*train, 128, 10, 0)
    calibrate(model := attach(network), *train, validation_data=validation)
    return model


def _covered(y: np.ndarray, ends: Any) -> np.ndarray:
    return (ends[0] <= y) & (y <= ends[1])


def _shocks(rng: np.random.Generator) -> None:
    def days(count: int, shops: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(count, shops, 2)).astype("float32")
        noise = rng.normal(size=(count, 1, 1)) + rng.normal(size=(count, shops, 1)) / 2
        return x, x[..., :1] + noise

    body = [keras.Input((2,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)]
    splits = ([part[:, 0] for part in days(count, 1)] for count in (2000, 1000))
    model, rows = _calibrated(keras.Sequential(body), "mse", *splits), []
    start = model.get_weights()
    for shops in SHOPS:
        model.set_weights(start)
        (x, y), issued = days(DAYS, shops), []
        fixed = np.reshape(predict(model, x.reshape(-1, 2)).interval(), (2, *y.shape))
        for day in zip(x, y, strict=True):
            dist = model(day[0])
            issued += [[dist.interval(), dist.interval(0.99), dist.interval(0.95, side="upper")]]
            track(model, *day)
        kinds = np.moveaxis(issued, 0, 2)
        shares = (f"{_covered(y, ends).mean():.1%}" for ends in (fixed, *kinds))
        score = interval_score(y, *kinds[0]).mean() / interval_score(y, *fixed).mean()
        rows += [[shops, *shares, f"{score:.2f}"]]
    header = ["Rows a call", "90%, untracked", "90%", "99%", "Upper 95%", "Score over untracked"]
    print_table(f"Tracked coverage over {DAYS} days, each with a shock", header, rows)


def _rare_counts(rng: np.random.Generator) -> None:
    def policies(count: int) -> tuple[np.ndarray, np.ndarray]:
        x = rng.normal(size=(count, 4)).astype("float32")
        return x, rng.poisson(np.exp(0.9 * x[:, :1] - 3.1))

    body = [keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "exponential")]
    network = keras.Sequential([keras.Input((4,)), *body])
    model = _calibrated(network, "poisson", policies(8000), policies(2000))
    (x, y), rows = policies(JUDGED_POLICIES), []
    risky = x[:, 0] > np.quantile(x[:, 0], 0.99)
    for name in ("Estimated", "Conformalised"):
        covered = _covered(y, np.array(predict(model, x).interval()))
        rows += [[name, f"{covered.mean():.1%}", f"{covered[risky].mean():.1%}"]]
        conformalize(model, *policies(3000))
    print_table("90% coverage of rare counts", ["", "All rows", "The riskiest 1%"], rows)


def run(root: Path, cache: Path) -> None:
    for part in (_shocks, _rare_counts):
        keras.utils.set_random_seed(0)
        part(np.random.default_rng(0))
