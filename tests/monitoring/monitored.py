"""Calibrated models that the tests of `audit` and `explain` share. None is trained."""

from functools import cache

import keras
import numpy as np
import pandas as pd
from keras import layers

from keras_nnip import attach, calibrate

NOISE = 0.3
CITIES = ["Oslo", "Lima", "Pune", "Kobe"]


def table(rows, seed):
    """Height and weight go together. The target is what `table_model` computes, and noise."""
    rng = np.random.default_rng([seed, 1])
    age, height, rest = rng.normal(size=(3, rows))
    columns = {
        "age": 40 + 10 * age,
        "height": 170 + 8 * height,
        "weight": 70 + 10 * (0.9 * height + 0.4 * rest),
        "children": rng.poisson(1.2, rows),
        "smoker": rng.random(rows) < 0.2,
    }
    return pd.DataFrame(columns).astype("float32"), age + NOISE * rng.normal(size=rows)


def _calibrated(network, training, validation):
    model = attach(network, num_points=32)
    calibrate(model, *training, validation_data=validation)
    return model


@cache
def table_model():
    scaling = layers.Normalization(mean=[40, 170, 70, 1, 0], variance=[100, 64, 100, 1, 1])
    hidden, last = layers.Dense(2, "relu"), layers.Dense(1)
    network = keras.Sequential([keras.Input((5,)), scaling, hidden, last])
    hidden.kernel.assign(np.eye(5, 1) * [1, -1])
    last.kernel.assign([[1], [-1]])
    return _calibrated(network, table(1500, 100), table(400, 101))


def records(rows, seed):
    """The shops are many, so that new rows often have one that no training row had."""
    rng = np.random.default_rng(seed)
    x = {
        "size": rng.normal(size=(rows, 2)).astype("float32"),
        "city": rng.choice(CITIES, (rows, 1)),
        "shop": rng.zipf(1.5, (rows, 1)) % 100,
    }
    return x, rng.integers(0, 3, rows)


@cache
def dict_model(encoding):
    """The categories are encoded inside a nested model, by vocabularies from the training rows."""
    keras.utils.set_random_seed(0)
    training = records(600, 100)
    kinds = {"size": (2, "float32"), "city": (1, "string"), "shop": (1, "int64")}
    inner, outer = (
        {key: keras.Input((width,), dtype=dtype) for key, (width, dtype) in kinds.items()}
        for _ in range(2)
    )
    parts = [inner["size"]]
    for key, kind in [("city", layers.StringLookup), ("shop", layers.IntegerLookup)]:
        words = pd.Series(training[0][key][:, 0]).value_counts().index.tolist()
        ids = kind(vocabulary=words, output_mode="int" if encoding == "embedding" else encoding)
        encoded = ids(inner[key])
        if encoding == "embedding":
            encoded = layers.Embedding(len(words) + 1, 2)(encoded)
        parts.append(layers.Flatten()(encoded))
    features = layers.Concatenate()(parts)
    if encoding == "one_hot":
        inner, features = outer, keras.Model(inner, features)(outer)
    network = keras.Model(inner, layers.Dense(3, "softmax")(layers.Dense(8, "relu")(features)))
    return _calibrated(network, training, records(200, 101))


def images(rows, seed):
    """Smooth ramps, of 20 by 20."""
    slopes = np.random.default_rng(seed).normal(0, 0.1, (3, rows, 1, 1, 1))
    across = np.linspace(-1, 1, 20)
    return (1 + slopes[0] + slopes[1] * across[:, None] + slopes[2] * across[:, None, None]).astype(
        "float32"
    )


@cache
def image_model():
    keras.utils.set_random_seed(0)
    body = [layers.Conv2D(8, 3, activation="relu"), layers.GlobalAveragePooling2D()]
    top = [layers.Dense(8, "relu"), layers.Dense(3, "softmax")]
    network = keras.Sequential([keras.Input((20, 20, 1)), *body, *top])
    return _calibrated(network, [images(300, 100)], (images(150, 101), np.arange(150) % 3))
