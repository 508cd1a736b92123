"""The classifiers: `trained(task, cache, seed)`. Each is trained once, and kept in the cache."""

from pathlib import Path

import keras
from keras import layers

from benchmarks.classification.tasks import Task

SEEDS = (0, 1, 2)
_EPOCHS = {"minilm": 15, "words": 10, "resnet": 10, "pixels": 15, "mlp": 15, "cnn": 8}


def _convolutions(*widths: int) -> list[layers.Layer]:
    pairs = ((layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D()) for n in widths)
    return [*(layer for pair in pairs for layer in pair), layers.Flatten()]


def _body(task: Task, kind: str) -> list[layers.Layer]:
    x = task.train[0]
    if kind == "words":
        tokens = layers.TextVectorization()
        tokens.adapt(x, batch_size=1024)
        return [
            keras.Input((), dtype="string"),
            tokens,
            layers.Embedding(tokens.vocabulary_size(), 64, mask_zero=True),
            layers.GlobalAveragePooling1D(),
            layers.Dense(256, "relu"),
        ]
    if kind == "mlp":
        body = [layers.Flatten(), layers.Dense(256, "relu"), layers.Dense(128, "relu")]
    elif kind == "cnn":
        body = [*_convolutions(16, 32), layers.Dense(128, "relu")]
    elif kind == "pixels":
        body = [*_convolutions(16, 32, 64), layers.Dense(128, "relu")]
    else:
        body = [layers.Dense(256, "relu")]
    return [keras.Input(x.shape[1:]), *body]


def trained(task: Task, cache: Path, seed: int) -> keras.Model:
    """A compiled network that ends in a softmax. It has not seen the validation rows."""
    path, kind = cache / "networks" / f"{task.name}-{seed}.keras", task.name.split("-")[1]
    if not path.exists():
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([*_body(task, kind), layers.Dense(task.classes, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=16)
        model.fit(*task.train, epochs=_EPOCHS[kind], batch_size=64, verbose=0)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path.with_suffix(".part.keras"))
        path.with_suffix(".part.keras").rename(path)
    return keras.saving.load_model(path)
