"""An answer for each pixel: what it costs beside the network, and its NLL."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import optimize, special

from benchmarks.classification.tasks import read_digits
from benchmarks.common import median_seconds, print_table, seconds
from keras_nnip import attach, calibrate, predict

SIZE, BATCH, CLASSES, EPOCHS = 32, 32, 4, 8
COUNTS = 1000, 200, 512
SEEDS, TUNING_SEEDS = (0, 1), (10,)


def _images(root: Path, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Noisy digits. A pixel's class is 0 off the stroke, and on it tells the digit's third."""
    (images, digits), rng = read_digits(root), np.random.default_rng(seed)
    picks = rng.permutation(len(digits))[: sum(COUNTS)]
    images = np.pad(images[picks], [(0, 0), (2, 2), (2, 2), (0, 0)])
    y = (images[..., 0] > 0.5) * (1 + digits[picks, None, None] % (CLASSES - 1))
    x = (images + 0.3 * rng.normal(size=images.shape)).astype("float32")
    return [(x[rows], y[rows]) for rows in np.split(np.arange(len(x)), np.cumsum(COUNTS[:-1]))]


def _convolution(x: Any, width: int = 16) -> Any:
    return layers.Conv2D(width, 3, padding="same", activation="relu")(x)


def _plain(x: Any) -> Any:
    return _convolution(_convolution(_convolution(_convolution(x))))


def _u_net(x: Any) -> Any:
    top = _convolution(x)
    middle = _convolution(layers.MaxPooling2D()(top), 32)
    bottom = _convolution(layers.MaxPooling2D()(middle), 32)
    middle = _convolution(layers.Concatenate()([layers.UpSampling2D()(bottom), middle]), 32)
    return _convolution(layers.Concatenate()([layers.UpSampling2D()(middle), top]))


BODIES = {"Four 16-channel convolutions": _plain, "A small U-Net": _u_net}


def _nll(logits: Any, y: np.ndarray) -> float:
    logs = special.log_softmax(np.asarray(logits, float), -1)
    return -float(np.take_along_axis(logs, y[..., None], -1).mean())


def _row(root: Path, cache: Path, name: str, seed: int) -> list[str]:
    train, validation, (x, y) = _images(root, seed)
    keras.utils.set_random_seed(seed)
    inputs, path = keras.Input((SIZE, SIZE, 1)), cache / "networks" / f"pixels {name} {seed}.npz"
    network = keras.Model(inputs, layers.Conv2D(CLASSES, 1)(BODIES[name](inputs)))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    network.compile(keras.optimizers.Adam(0.003), loss)
    network.fit(*train, BATCH, 1, 0)
    epoch = seconds(lambda: network.fit(*train, BATCH, 1, 0))
    if not path.exists():
        network.fit(*train, BATCH, EPOCHS - 2, 0)
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *network.get_weights())
    network.set_weights(list(np.load(path).values()))
    model = attach(network)
    calibrating = seconds(lambda: calibrate(model, *train, validation_data=validation))
    forward, probs = tf.function(network), tf.function(lambda rows: model(rows).probs())
    batches = tf.split(x, len(x) // BATCH)

    def everything() -> Any:
        dist = predict(model, x)
        return dist.probs(), dist.novelty(), dist.predictive()

    plain, *ours = median_seconds(
        [
            lambda: list(map(forward, batches)),
            lambda: predict(model, x).probs(),
            everything,
            lambda: list(map(probs, batches)),
        ],
        5,
    )
    known, logits, dist = network(validation[0]), network(x), predict(model, x)
    best = optimize.minimize_scalar(lambda t: _nll(known / t, validation[1]), bounds=(0.2, 5)).x
    nlls = logits, logits / best, np.log(dist.probs())
    return [
        f"{name}, seed {seed}",
        *(f"{each / plain:.1f}" for each in ours),
        f"{calibrating / epoch:.1f}",
        *(f"{_nll(each, y):.5f}" for each in nlls),
    ]


def run(root: Path, cache: Path, tuning: bool) -> None:
    times = ["`predict` and `probs()`", "All parts", "Compiled `probs()`", "Calibration, in epochs"]
    header = ["", *times, "NLL: network", "Temperature scaling", "`probs()`"]
    seeds = TUNING_SEEDS if tuning else SEEDS
    rows = [_row(root, cache, name, seed) for name in BODIES for seed in seeds]
    print_table(f"{SIZE} × {SIZE} images, with times over the network's", header, rows)
