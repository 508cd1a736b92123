"""What the parts share: splitting a table, training on it, and scoring the true targets."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd

import keras_nnip
from keras_nnip._predictive.scoring import EVEN_IN_P, crps, share_inside

Rows = tuple[np.ndarray, np.ndarray]
MOST_TEST_ROWS = 4000


def split(inputs: pd.DataFrame, y: np.ndarray, seed: int, most: int | None) -> list[Rows]:
    """Training, validation and test rows. The first two are at most `most` together."""
    order = np.random.default_rng(seed).permutation(len(y))
    known = min(round(0.7 * len(y)), most or len(y))
    parts = np.split(order[: known + MOST_TEST_ROWS], [round(0.8 * known), known])
    x = pd.get_dummies(inputs, dtype=float)
    seen = x.iloc[parts[0]]
    x = ((x - seen.mean()) / seen.std().where(seen.std() > 1e-9, 1)).fillna(0).to_numpy("float32")
    return [(x[part], y[part].astype("float32")) for part in parts]


def trained(path: Path, train: Rows, validation: Rows, outputs: int, loss: Any) -> keras.Model:
    """Two hidden layers, stopped early on the validation rows."""
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    network = keras.Sequential([keras.Input(train[0].shape[1:]), *hidden])
    network.add(keras.layers.Dense(outputs))
    if not path.exists():
        network.compile(keras.optimizers.AdamW(0.005, 0.05), loss, steps_per_execution=16)
        callbacks = [
            keras.callbacks.EarlyStopping(patience=7, restore_best_weights=True),
            keras.callbacks.ReduceLROnPlateau(factor=0.3, patience=3),
        ]
        size = max(32, len(train[0]) // 100)
        network.fit(*train, size, 50, 0, callbacks, validation_data=validation)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *network.get_weights())
    network.set_weights(list(np.load(path).values()))
    return network


def calibrated(network: keras.Model, train: Rows, validation: Rows, **head: Any) -> Any:
    """The model, and the seconds that its calibration took."""
    model, start = keras_nnip.attach(network, **head), time.perf_counter()
    keras_nnip.calibrate(model, *train, validation_data=validation)
    return model, time.perf_counter() - start


class Scores(NamedTuple):
    """For each output."""

    crps: np.ndarray
    coverage: np.ndarray  # of the 90% interval, in per cent


def scores(model: keras.Model, x: np.ndarray, y: np.ndarray) -> Scores:
    predictive = keras_nnip.predict(model, x).predictive()
    inside = share_inside(*predictive._scores(y), 0.9)
    return Scores(crps(predictive, y, EVEN_IN_P).mean(0), 100 * inside.mean(0))


def summary(values: Any, digits: int) -> str:
    """The median, and the range."""
    return "{:.{d}f} ({:.{d}f} to {:.{d}f})".format(*np.quantile(values, [0.5, 0, 1]), d=digits)
