"""The networks and made-up data that the speed benchmark times."""

from collections.abc import Iterator

import keras
import numpy as np
from keras import layers

COLUMNS = 16


def table(rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, COLUMNS), "float32")
    signal = np.sin(x[:, :4]).sum(1) + x[:, 4] * x[:, 5]
    return x, (signal + 0.3 * rng.standard_normal(rows, "float32"))[:, None]


def stream(rows: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return (table(1000, seed) for seed in range(rows // 1000))


def mlp(*hidden: int, outputs: int = 1) -> keras.Sequential:
    body = [layers.Dense(width, "relu") for width in hidden or (128, 128)]
    model = keras.Sequential([keras.Input((COLUMNS,)), *body, layers.Dense(outputs)])
    model.compile("adam", "mse")
    return model


def cnn() -> keras.Sequential:
    """58 MFLOP for an image of 32 × 32 × 3."""
    return keras.Sequential(
        [
            keras.Input((32, 32, 3)),
            *(layers.Conv2D(32, 3, padding="same", activation="relu") for _ in range(2)),
            layers.MaxPooling2D(),
            *(layers.Conv2D(64, 3, padding="same", activation="relu") for _ in range(2)),
            layers.MaxPooling2D(),
            layers.Conv2D(128, 3, padding="same", activation="relu"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(128, "relu"),
            layers.Dense(10, "softmax"),
        ]
    )
