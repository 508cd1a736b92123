"""Counts with an exposure, against a negative binomial around the same network."""

from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers
from scipy import optimize, stats

from benchmarks.common import cached, print_table
from benchmarks.regression.data import read_table
from keras_nnip import attach, calibrate, predict
from keras_nnip._predictive.scoring import share_inside

TEST_ROWS = 20_000
SEEDS, TUNING_SEEDS = (0, 1), (10, 11)


class Kind(NamedTuple):
    rate: float = 3.0  # the usual count
    shape: float = np.inf  # of the Gamma by which rates vary; infinite for a Poisson
    rows: int = 4000
    exposure_sd: float = 0.7  # of its logarithm
    unit: float = 1.0  # of the exposure
    tied: bool = False  # whether the exposure follows an input
    zeros: float = 0.0
    cells: bool = False  # whether inputs repeat, as in a tariff
    stops_early: bool = True


KINDS = {
    "Poisson": Kind(),
    "Overdispersed": Kind(shape=2),
    "Very overdispersed": Kind(rate=10, shape=0.7),
    "Rare": Kind(rate=0.06, rows=40_000),
    "Rare, overdispersed, few different inputs": Kind(0.1, 1, 40_000, cells=True),
    "Large, for populations of 1,000 to 10 million": Kind(300, 20, 2000, 1.5, 1e5),
    "Exposure follows an input": Kind(shape=5, exposure_sd=1.2, tied=True),
    "Extra zeros": Kind(zeros=0.25),
    "400 rows, overtrained": Kind(shape=5, rows=400, stops_early=False),
    "NMES1988's visits, thinned": None,
}


def _drawn(kind: Kind, rng: np.random.Generator, rows: int) -> list[np.ndarray]:
    x = rng.integers(-1, 2, (rows, 5)) if kind.cells else rng.normal(size=(rows, 5))
    log_rate = 0.6 * np.sin(2 * x[:, 0]) + 0.3 * x[:, 1] * np.tanh(x[:, 2])
    draw = 0.9 * x[:, 3] + 0.44 * rng.normal(size=rows) if kind.tied else rng.normal(size=rows)
    exposure = np.exp(kind.exposure_sd * draw)
    mean = kind.rate * np.exp(log_rate) * exposure * (rng.random(rows) >= kind.zeros)
    if np.isfinite(kind.shape):
        mean *= rng.gamma(kind.shape, 1 / kind.shape, rows)
    return [x, kind.unit * exposure[:, None], rng.poisson(mean)[:, None]]


def _parts(root: Path, kind: Kind | None, seed: int) -> list[tuple[list[np.ndarray], np.ndarray]]:
    rng = np.random.default_rng(seed)
    if kind:
        parts = [_drawn(kind, rng, n) for n in (kind.rows, kind.rows // 5, TEST_ROWS)]
    else:
        # Each visit is seen with the chance of the exposure, as if over a part of the year.
        x, y = read_table(root, "NMES1988")
        exposure = rng.uniform(0.05, 1, y.shape)
        table = (x - x.mean(0)) / x.std(0), exposure, rng.binomial(y.astype(int), exposure)
        parts = [
            [c[rows] for c in table] for rows in np.split(rng.permutation(len(y)), [2600, 3200])
        ]
    return [([x.astype("float32"), e.astype("float32")], y.astype("float32")) for x, e, y in parts]


def _network(kind: Kind, train: Any, validation: Any, path: Path, seed: int) -> keras.Model:
    """Odd seeds write the offset as `exp(η + log e)`, and even ones as `rate × e`."""
    keras.utils.set_random_seed(seed)
    x, exposure = keras.Input(train[0][0].shape[1:]), keras.Input((1,))
    start = keras.initializers.Constant(np.log(train[1].sum() / train[0][1].sum()))
    hidden = layers.Dense(32, "relu")(layers.Dense(32, "relu")(x))
    eta = layers.Dense(1, kernel_initializer="zeros", bias_initializer=start)(hidden)
    ops = keras.ops
    mean = ops.exp(eta + ops.log(exposure)) if seed % 2 else ops.exp(eta) * exposure
    network = keras.Model([x, exposure], mean)
    network.compile(keras.optimizers.Adam(0.004), "poisson", steps_per_execution=16)
    if path.exists():
        network.load_weights(path)
        return network
    stop = [keras.callbacks.EarlyStopping(patience=8, restore_best_weights=True)]
    size = max(len(train[1]) // 64, 32)
    network.fit(*train, size, 100, 0, stop * kind.stops_early, validation_data=validation)
    path.parent.mkdir(parents=True, exist_ok=True)
    network.save_weights(path)
    return network


def _negative_binomial_nll(log_size: float, mean: np.ndarray, y: np.ndarray) -> float:
    size = np.exp(log_size)
    return -float(np.mean(stats.nbinom.logpmf(y, size, size / (size + mean.astype(float)))))


def _figures(root: Path, cache: Path, name: str, seed: int) -> dict[str, Any]:
    train, validation, ((x, exposure), y) = _parts(root, KINDS[name], seed)
    path = cache / "networks" / f"exposure {name} {seed}.weights.h5"
    network = _network(KINDS[name] or Kind(), train, validation, path, seed)
    known = network(validation[0]).numpy(), validation[1]
    size = optimize.minimize_scalar(_negative_binomial_nll, bounds=(-5, 12), args=known).x
    peer, found = _negative_binomial_nll(size, network([x, exposure]).numpy(), y), {}
    for variant, rows in (("validated", validation), ("unvalidated", None)):
        model = attach(network)
        calibrate(model, *train, validation_data=rows)
        dist, doubled = (predict(model, [x, n * exposure]).predictive() for n in (1, 2))
        ratios, inside = doubled.mean() / dist.mean(), share_inside(*dist._scores(y), 0.9)
        thirds = [inside[rows].mean() for rows in np.array_split(np.argsort(exposure[:, 0]), 3)]
        nll = -np.mean(dist.log_prob(y), dtype=float) - peer
        found[variant] = [nll, np.min(ratios), np.max(ratios), min(thirds), max(thirds)]
    return found


def run(root: Path, cache: Path, tuning: bool) -> None:
    rows = []
    for name in KINDS:
        found = [
            cached(
                cache / "architectures" / f"exposure {name} {seed}.json",
                lambda name=name, seed=seed: _figures(root, cache, name, seed),
            )
            for seed in (TUNING_SEEDS if tuning else SEEDS)
        ]
        row = [name]
        for variant in found[0]:
            nll, least, most, low, high = np.transpose([each[variant] for each in found])
            row += [
                f"{nll.mean():+.4f}, {nll.max():+.4f}",
                f"{least.min():.2f} to {most.max():.2f}",
            ]
            row += [f"{low.mean():.1%} to {high.mean():.1%}"]
        rows += [row]
    each = ["NLL less the peer's: mean, worst", "Doubling", "90% coverage by thirds of exposure"]
    print_table("With validation rows, and then without", ["", *each, *each], rows)
