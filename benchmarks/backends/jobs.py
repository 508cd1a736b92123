"""What one backend's process does. It keeps each network's model between jobs."""

import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

import keras_nnip
from benchmarks.common import seconds
from benchmarks.speed import workloads

_ROWS, _BATCH = 4000, 32
_STEPS, _STEP_ROUNDS = 50, 25
_MODELS: dict[str, keras.Model] = {}


def _data(name: str, rows: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    (x, y), rng = workloads.table(rows, seed), np.random.default_rng(seed)
    if name == "ids":
        ids = rng.integers(50, size=(rows, 3), dtype="int32")
        return ids, np.sin(ids).sum(1, keepdims=True) + 0.3 * x[:, :1]
    if name == "CNN":
        labels = rng.integers(10, size=rows)
        patterns = np.random.default_rng(0).random((10, 16, 16, 3), "float32")
        return 0.3 * patterns[labels] + rng.random((rows, 16, 16, 3), "float32"), labels
    return (x[..., None] if name == "GRU" else x), y


def _network(name: str) -> keras.Model:
    if name == "MLP":
        return workloads.mlp()
    start, body = {
        "ids": (keras.Input((3,), dtype="int32"), [layers.Embedding(50, 8), layers.Flatten()]),
        "GRU": (keras.Input((workloads.COLUMNS, 1)), [layers.GRU(32)]),
        "CNN": (
            keras.Input((16, 16, 3)),
            [*(layers.Conv2D(32, 3, 2, activation="relu") for _ in range(2)), layers.Flatten()],
        ),
    }[name]
    last = layers.Dense(10, "softmax") if name == "CNN" else layers.Dense(1)
    return keras.Sequential([start, *body, layers.Dense(64, "relu"), last])


def _compiled(model: keras.Model, name: str) -> keras.Model:
    model.compile("adam", "sparse_categorical_crossentropy" if name == "CNN" else "mse")
    return model


def _plain(name: str, folder: Path) -> keras.Model:
    return _compiled(keras.saving.load_model(folder / f"{name}.keras", compile=False), name)


def train(name: str, folder: Path) -> None:
    keras.utils.set_random_seed(0)
    model = _compiled(_network(name), name)
    model.fit(*_data(name, _ROWS), epochs=10, verbose=0)
    model.save(folder / f"{name}.keras")


def attach(name: str, folder: Path) -> None:
    _MODELS[name] = keras_nnip.attach(_plain(name, folder))


def calibrate(name: str) -> float:
    (x, y), validation = _data(name, _ROWS), _data(name, 500, seed=1)
    return seconds(lambda: keras_nnip.calibrate(_MODELS[name], x, y, validation_data=validation))


def predict(name: str) -> float:
    x = _data(name, _ROWS, seed=2)[0]
    return seconds(lambda: keras_nnip.predict(_MODELS[name], x, batch_size=_BATCH).stddev())


class _Clock(keras.callbacks.Callback):
    """Leaves out the start of `fit`, which a real run pays only once."""

    def on_train_begin(self, logs: dict | None = None) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, batch: int, logs: dict) -> None:
        float(logs["loss"])  # JAX returns before the step is done.
        self.times.append(time.perf_counter())


def training_step(name: str, folder: Path) -> float:
    """With a calibrated head, over none: some steps of `fit` at a time, on batches of 32 rows."""
    x, y = _data(name, _STEPS * _BATCH)
    model = keras_nnip.attach(_plain(name, folder))
    model.set_weights(_MODELS[name].get_weights())

    def step(each: keras.Model) -> float:
        clock = _Clock()
        each.fit(x, y, _BATCH, verbose=0, callbacks=[clock])
        return float(np.median(np.diff(clock.times)))

    pair = model, _plain(name, folder)
    return float(np.median([step(pair[0]) / step(pair[1]) for _ in range(_STEP_ROUNDS)]))


def _sd(model: keras.Model, name: str) -> np.ndarray:
    return keras_nnip.predict(model, _data(name, 1000, seed=3)[0]).stddev().numpy()


def save(name: str, folder: Path) -> np.ndarray:
    _MODELS[name].save(folder / f"{name}_{keras.backend.backend()}.keras")
    return _sd(_MODELS[name], name)


def nudged(name: str) -> np.ndarray:
    """The sd after the network's first weights move by their last bit, as rounding might."""
    first = _MODELS[name].weights[0]
    first.assign(np.nextafter(first.numpy(), np.float32(np.inf)))
    calibrate(name)
    return _sd(_MODELS[name], name)


def opened(name: str, folder: Path, writer: str) -> np.ndarray:
    return _sd(keras.saving.load_model(folder / f"{name}_{writer}.keras", compile=False), name)
