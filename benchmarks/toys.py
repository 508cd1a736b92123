"""Snelson's data with its middle removed, and the motorcycle data, whose noise varies."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd

from benchmarks import common
from keras_nnip import SparseGPHead, UncertaintyCallback

SEEDS = range(5)
GAP = (2.0, 4.0)


def fitted(x: np.ndarray, y: np.ndarray, seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    scale = keras.layers.Normalization(mean=x.mean(), variance=x.var())
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((1,)), scale, *hidden, SparseGPHead()])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    y = (y - y.mean()) / y.std()
    model.fit(x, y, len(x), epochs=400, callbacks=[UncertaintyCallback()], verbose=0)
    return model


def snelson(root: Path, seed: int) -> float:
    data = pd.read_csv(root / "toy" / "snelson.csv")
    data = data[~data.x.between(*GAP)]
    x = data[["x"]].to_numpy()
    model = fitted(x, data.y.to_numpy(), seed)
    gap, seen = (
        np.sqrt(model(rows).epistemic_variance()).mean() for rows in (np.c_[np.linspace(*GAP)], x)
    )
    return gap / seen


def motorcycle(root: Path, seed: int) -> float:
    data = pd.read_csv(root / "toy" / "motorcycle.csv")
    model = fitted(data[["times"]].to_numpy(), data.accel.to_numpy(), seed)
    late, early = np.sqrt(model(np.c_[[30.0, 10.0]]).noise_variance())[:, 0]
    return late / early


def main() -> None:
    root = common.parser(__doc__).parse_args().data
    ratios = {
        "Snelson: mean epistemic sd in the gap / on the data": snelson,
        "Motorcycle: noise sd at 30 ms / at 10 ms": motorcycle,
    }
    rows = [[name, *(f"{job(root, seed):.1f}" for seed in SEEDS)] for name, job in ratios.items()]
    common.print_table("Toys", ["Ratio", *(f"Seed {seed}" for seed in SEEDS)], rows)


if __name__ == "__main__":
    main()
