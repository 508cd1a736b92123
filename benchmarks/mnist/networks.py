"""The images, and the classifiers trained on them once and kept in the cache."""

import gzip
from pathlib import Path

import keras
import numpy as np
from keras import layers

MEMBERS = 5
EPOCHS = {"mlp": 15, "cnn": 8}
TRAIN, VALIDATION, TEST = slice(0, 7000), slice(7000, 8000), slice(8000, 10000)


def read_images(root: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    """All 10,000 images and labels, shuffled: MNIST's file is sorted by source."""
    with gzip.open(root / name / "t10k-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28, 1)
    with gzip.open(root / name / "t10k-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(), np.uint8, offset=8)
    order = np.random.default_rng(0).permutation(len(labels))
    return images[order].astype("float32") / 255, labels[order].astype("int32")


def digits(root: Path, part: slice, classes: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = (array[part] for array in read_images(root, "mnist"))
    return x[y < classes], y[y < classes]


def _body(kind: str) -> list[layers.Layer]:
    if kind == "mlp":
        return [layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu")]
    return [
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Conv2D(32, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(128, "relu"),
    ]


def trained(root: Path, cache: Path, kind: str, classes: int, seed: int) -> keras.Model:
    path = cache / "networks" / f"mnist-{kind}-{classes}-{seed}.keras"
    if not path.exists():
        keras.utils.set_random_seed(seed)
        model = keras.Sequential(
            [keras.Input((28, 28, 1)), *_body(kind), layers.Dense(classes, "softmax")]
        )
        model.compile("adam", "sparse_categorical_crossentropy")
        model.fit(*digits(root, TRAIN, classes), epochs=EPOCHS[kind], batch_size=64, verbose=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return keras.saving.load_model(path)
