"""One input: gaps in the data, noise that varies, and a trend that changes beyond the data."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd

import keras_nnip
from benchmarks import common
from benchmarks.regression.data import Split
from benchmarks.regression.networks import HIDDEN, RECIPES, as_keras
from benchmarks.regression.training import train

SEEDS = 3
GAP = (2.0, 4.0)
NOISE = 0.1


def fitted(x: np.ndarray, y: np.ndarray, network: str) -> list[Any]:
    """For each seed, a function from inputs to the distribution of the standardised target."""

    def scaled(values: Any) -> np.ndarray:
        return np.float32((np.c_[values] - x.mean()) / x.std())

    rows = scaled(x), np.float32(np.c_[y - y.mean()] / y.std())
    jobs = SEEDS * [Split(rows, rows, rows, 1.0)], SEEDS * [RECIPES[network, 1]]
    stacked, _ = train(*jobs, HIDDEN[network], 1, early_stopping=False)
    models: list[keras.Model] = []
    for seed in range(SEEDS):
        models.append(keras_nnip.attach(as_keras([w[seed] for w in stacked])))
        keras_nnip.calibrate(models[-1], *rows)
    return [lambda values, model=model: model(scaled(values)) for model in models]


def _opening(x: np.ndarray, y: np.ndarray, network: str, gap: Any) -> list[float]:
    return [
        np.divide(*(np.sqrt(model(rows).epistemic_variance()).mean() for rows in (gap, x)))
        for model in fitted(x, y, network)
    ]


def snelson(root: Path) -> list[float]:
    data = pd.read_csv(root / "toy" / "snelson.csv")
    data = data[~data.x.between(*GAP)]
    return _opening(data.x.to_numpy(), data.y.to_numpy(), "2x64", np.linspace(*GAP))


def clusters() -> list[float]:
    """After Foong et al. (2019)."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-1, -0.7, 50), rng.uniform(0.5, 1, 50)]
    return _opening(x, np.cos(4 * x + 0.8) + rng.normal(0, NOISE, 100), "1x50", [-0.1])


def motorcycle(root: Path) -> list[float]:
    data = pd.read_csv(root / "toy" / "motorcycle.csv")
    models = fitted(data.times.to_numpy(), data.accel.to_numpy(), "2x64")
    return [np.divide(*np.sqrt(model([30.0, 10.0]).noise_variance())[:, 0]) for model in models]


def trend() -> list[list[float]]:
    """A line from 0 to 4, tested from 4 to 8, where it is flat. The Normal, then `interval`."""
    rng = np.random.default_rng(0)
    x, later = rng.uniform(0, 4, 300), np.linspace(4, 8, 400)
    y, flat = x + rng.normal(0, NOISE, 300), 4 + rng.normal(0, NOISE, (400, 1))
    flat, dists = (flat - y.mean()) / y.std(), [model(later) for model in fitted(x, y, "2x64")]
    intervals = (
        [(d.quantile(0.025), d.quantile(0.975)) for d in dists],
        [d.interval(0.95) for d in dists],
    )
    return [
        [100 * np.mean((low <= flat) & (flat <= high)) for low, high in each] for each in intervals
    ]


def main() -> None:
    root, (normal, interval) = common.parser(__doc__).parse_args().data, trend()
    figures = {
        "Snelson: mean epistemic sd in the gap / on the data": snelson(root),
        "Two clusters, 1×50: epistemic sd midway / on the data": clusters(),
        "Motorcycle: noise sd at 30 ms / at 10 ms": motorcycle(root),
        "Past a change of trend: % in the Normal's 95% interval": normal,
        "The same for `interval(0.95)`": interval,
    }
    rows = [[name, *map("{:.1f}".format, values)] for name, values in figures.items()]
    common.print_table("Toys", ["Figure", *(f"Seed {seed}" for seed in range(SEEDS))], rows)


if __name__ == "__main__":
    main()
