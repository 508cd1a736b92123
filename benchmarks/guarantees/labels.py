"""Multi-label sets: their recall by simulation, and their size beside a threshold on the network.

The tasks are made by putting several digits in one image, or several queries in one text.
"""

import gzip
import json
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers
from sklearn.feature_extraction.text import CountVectorizer

from benchmarks.classification.tasks import DIGIT_ENDS, read_digits
from benchmarks.common import cached, print_table
from benchmarks.guarantees.splits import BOUNDS_HEADER, LEVELS, SPLITS, halves, within_bounds
from keras_nnip import attach, calibrate, conformalize, predict

HELD_OUT, JUDGED, SIZE_SPLITS = 199, 500, 10
# Training, validation and test rows.
MOSAICS, PIXEL_MOSAICS = (8000, 1000, 3000), (1500, 200, 600)
Rows = tuple[np.ndarray, np.ndarray]


def recalls(y: np.ndarray, sets: Any) -> np.ndarray:
    """Of each row that has a true label."""
    true, found = (np.reshape(each, (len(y), -1)).sum(1) for each in (y, y * np.asarray(sets)))
    return found[true > 0] / true[true > 0]


def _drawn(rng: np.random.Generator, count: int, shape: tuple[int, ...]) -> Rows:
    """Rows that all have a label, so that their number is the theorem's."""
    x = rng.normal(size=(4 * count, *shape, 6))
    shared = rng.normal(size=(len(x), *[1] * len(shape), 1))
    y = 2 * x + shared - 2 - len(shape) > rng.logistic(size=x.shape)
    labelled = np.flatnonzero(y.reshape(len(y), -1).any(1))[:count]
    return x[labelled], y[labelled].astype("float32")


def _simulated(shape: tuple[int, ...]) -> list[list[float]]:
    rng = np.random.default_rng(0)
    keras.utils.set_random_seed(0)
    x, y = _drawn(rng, 2000, shape)
    body = [layers.Dense(32, "relu"), layers.Dense(6, "sigmoid")]
    network = keras.Sequential([keras.Input(x.shape[1:]), *body])
    network.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    network.fit(x, y, 128, 10, 0)
    model, found = attach(network, num_points=32), []
    calibrate(model, x, y, validation_data=_drawn(rng, 500, shape), batch_size=512)
    for split in range(SPLITS + 1):
        if split:
            conformalize(model, *_drawn(rng, HELD_OUT, shape), batch_size=512)
        x, y = _drawn(rng, JUDGED if split else 20 * JUDGED, shape)
        dist = predict(model, x, batch_size=512)
        found += [[recalls(y, dist.prediction_set(level)).mean() for level in LEVELS]]
    return found


def _picks(rng: np.random.Generator, pool: int, count: int) -> Rows:
    """Four places in each row, of which one to four are used."""
    used = rng.permuted(np.arange(4) < rng.integers(1, 5, (count, 1)), axis=1)
    return rng.integers(pool, size=(count, 4)), used


def _digits(root: Path, by_pixel: bool) -> list[Rows]:
    """Mosaics. The labels are the digits present, or for each pixel its digit's, of 0 to 3."""
    (images, digits), rng, parts = read_digits(root), np.random.default_rng(0), []
    small = images.reshape(-1, 14, 2, 14, 2, 1).mean((2, 4))
    counts = PIXEL_MOSAICS if by_pixel else MOSAICS
    for pool, count in zip(np.split(np.arange(len(digits)), DIGIT_ENDS), counts, strict=True):
        picks, used = _picks(rng, len(pool), count)
        tiles = small[pool[picks]] * used[..., None, None, None]
        tags = np.eye(10, dtype="float32")[digits[pool[picks]]] * used[..., None]
        both = np.concatenate([tiles, (tiles > 0.5) * tags[:, :, None, None, :4]], -1)
        mosaic = both.reshape(count, 2, 2, 14, 14, 5).swapaxes(2, 3).reshape(count, 28, 28, 5)
        parts += [(mosaic[..., :1], mosaic[..., 1:] if by_pixel else tags.max(1))]
    return parts


def _intents(root: Path) -> list[Rows]:
    """The words of several queries together, and their intents."""
    with gzip.open(root / "clinc150" / "data_full.json.gz") as file:
        known = json.load(file)
    words = CountVectorizer(max_features=1000, binary=True).fit(t for t, _ in known["train"])
    names, rng, parts = sorted({i for _, i in known["train"]}), np.random.default_rng(0), []
    for part, count in {"train": 15000, "val": 2000, "test": 3000}.items():
        texts, intents = zip(*known[part], strict=True)
        picks, used = _picks(rng, len(texts), count)
        columns = words.transform(texts).toarray() > 0, np.equal.outer(intents, names)
        x, y = ((each[picks] & used[..., None]).any(1).astype("float32") for each in columns)
        parts += [(x, y)]
    return parts


def _convolutions(*widths: int, **options: Any) -> list[layers.Layer]:
    return [layers.Conv2D(n, 5, padding="same", activation="relu", **options) for n in widths]


TASKS = {
    "Digits, MLP": (
        lambda root: _digits(root, False),
        lambda: [layers.Flatten(), layers.Dense(256, "relu")],
    ),
    "Digits, CNN": (
        lambda root: _digits(root, False),
        lambda: [*_convolutions(16, 64, strides=2), layers.GlobalMaxPooling2D()],
    ),
    "Intents": (_intents, lambda: [layers.Dense(256, "relu")]),
    "Pixels": (lambda root: _digits(root, True), lambda: _convolutions(8, 16, 16)),
}


def _trained(name: str, train: Rows, cache: Path) -> keras.Model:
    path, (x, y) = cache / "networks" / f"labels {name}.keras", train
    if not path.exists():
        keras.utils.set_random_seed(0)
        body = [*TASKS[name][1](), layers.Dense(y.shape[-1], "sigmoid")]
        network = keras.Sequential([keras.Input(x.shape[1:]), *body])
        network.compile(keras.optimizers.Adam(0.003), "binary_crossentropy", steps_per_execution=16)
        network.fit(x, y, 32 if y.ndim > 2 else 64, 10, 0)
        path.parent.mkdir(parents=True, exist_ok=True)
        network.save(path)
    return keras.saving.load_model(path)


def risk_threshold(probs: np.ndarray, y: np.ndarray, level: float) -> float:
    """Conformal risk control, as its authors give it: the highest threshold that is safe."""
    probs, y = probs.reshape(len(y), -1), y.reshape(len(y), -1)
    row, label = np.nonzero(y)
    order = np.argsort(-probs[row, label])
    recalled = np.cumsum(1 / y.sum(1, dtype=float)[row[order]])
    return probs[row, label][order][np.searchsorted(recalled, level * (len(set(row)) + 1) - 1e-9)]


def _sizes(root: Path, cache: Path, name: str) -> dict[str, Any]:
    train, validation, (x, y) = TASKS[name][0](root)
    network = _trained(name, train, cache)
    model, probs, found = attach(network), network.predict(x, 256, verbose=0), []
    calibrate(model, *train, validation_data=validation, batch_size=256)
    estimate = predict(model, x).prediction_set().numpy()
    for held, rest in zip(*(half[:SIZE_SPLITS] for half in halves(len(y))), strict=True):
        conformalize(model, x[held], y[held])
        sets = {
            "ours": predict(model, x[rest]).prediction_set().numpy(),
            "threshold": probs[rest] >= risk_threshold(probs[held], y[held], 0.9),
            "estimate": estimate[rest],
        }
        found += [[[s.sum() / len(s), recalls(y[rest], s).mean()] for s in sets.values()]]
    return dict(zip(sets, np.mean(found, 0).tolist(), strict=True))


def run(root: Path, cache: Path) -> None:
    folder, rows = cache / "guarantees" / "ours", []
    for name, shape in {"Tags": (), "Pixels": (3, 3)}.items():
        found = np.array(cached(folder / f"recall {name}.json", lambda s=shape: _simulated(s)))
        for level, (estimate, *splits) in zip(LEVELS, found.T, strict=True):
            rows += [[*within_bounds(name, level, splits, HELD_OUT, 2), f"{estimate:.1%}"]]
    print_table("Recall of multi-label sets", [*BOUNDS_HEADER, "Estimate"], rows)
    rows = []
    for name in TASKS:
        found = cached(folder / f"labels {name}.json", lambda n=name: _sizes(root, cache, n))
        sizes, recall = np.transpose(list(found.values()))
        shown = [f"{sizes[0] / sizes[1]:.3f}", *(f"{size:.2f}" for size in sizes)]
        rows += [[name, *shown, *(f"{share:.1%}" for share in recall)]]
    header = [f"{figure}, {kind}" for figure in ("Size", "Recall") for kind in found]
    print_table("Multi-label sets at 90%", ["", "Ours over the threshold's", *header], rows)
