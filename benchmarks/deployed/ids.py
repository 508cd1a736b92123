"""Coverage at known ids and at new ones, with an Embedding of each pupil."""

import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from keras import layers

import keras_nnip
from benchmarks.deployed.splits import frame

Z90 = 1.645


def _network(columns: int, pupils: np.ndarray) -> keras.Model:
    numbers, ids = keras.Input((columns,)), keras.Input((1,), dtype="int64")
    vectors = layers.Embedding(len(pupils) + 1, 4)(layers.IntegerLookup(vocabulary=pupils)(ids))
    hidden = layers.Dense(64, "relu")(layers.Concatenate()([numbers, layers.Flatten()(vectors)]))
    return keras.Model([numbers, ids], layers.Dense(1)(hidden))


def coverages(root: Path) -> dict[str, list[float]]:
    """For each kind of validation rows: of `interval` and the Normal, at known and at new ids."""
    table, rng = frame(root, "pupils"), np.random.default_rng(0)
    values = pd.get_dummies(table.iloc[:, 2:-1]).assign(y=table.iloc[:, -1]).to_numpy("float32")
    values, pupil = (values - values.mean(0)) / values.std(0), table.childid.to_numpy()
    place = np.unique(pupil, return_inverse=True)[1]
    by_pupil, by_row = rng.random(place.max() + 1)[place], rng.random(len(table))
    train = (by_pupil < 0.7) & (by_row < 0.7)
    known = np.isin(pupil, pupil[train]) & ~train
    held_out = {"known": known & (by_row < 0.8), "new": (by_pupil >= 0.7) & (by_pupil < 0.8)}
    held_out["both"] = held_out["known"] | held_out["new"]

    def rows(chosen: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        return [values[chosen, :-1], pupil[chosen, None]], values[chosen, -1:]

    keras.utils.set_random_seed(0)
    network, found = _network(values.shape[1] - 1, np.unique(pupil[train])), {}
    network.compile(keras.optimizers.Adam(0.003), "mse", steps_per_execution=10)
    network.fit(*rows(train), epochs=15, batch_size=64, verbose=0)
    model = keras_nnip.attach(network)
    for name, chosen in {**held_out, "none": None}.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
            validation = None if chosen is None else rows(chosen)
            keras_nnip.calibrate(model, *rows(train), validation_data=validation)
        found[name] = []
        for x, y in map(rows, (known & (by_row >= 0.8), by_pupil >= 0.8)):
            dist = keras_nnip.predict(model, x)
            (low, high), error = dist.interval(0.9), np.abs(y - dist.mean())
            inside = (low <= y) & (y <= high), error <= Z90 * dist.stddev()
            found[name] += [100 * np.mean(each) for each in inside]
    return found
