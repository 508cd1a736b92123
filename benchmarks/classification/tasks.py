"""The rows of each task: `load(name, data, cache)`. Pretrained features are kept in the cache."""

import gzip
import json
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.classification import features

NAMES = (
    "clinc-minilm",
    "clinc-words",
    "cifar-resnet",
    "cifar-pixels",
    "mnist-mlp",
    "mnist-cnn",
    "mnist5-mlp",
    "mnist5-cnn",
)
# Where the training rows end, and the validation rows.
CIFAR_ENDS, DIGIT_ENDS = [6000, 7500], [7000, 8000]
_NOISE_SEED = 2718

Rows = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Task:
    """Inputs and class numbers of the known classes, and sets of inputs from none of them."""

    name: str
    train: Rows
    validation: Rows
    test: Rows
    unknown: dict[str, np.ndarray]  # to report
    unknown_validation: dict[str, np.ndarray]  # other rows of the same kinds, to choose on

    @property
    def classes(self) -> int:
        return int(self.train[1].max()) + 1


def _cached(path: Path, compute: Callable[[], np.ndarray]) -> np.ndarray:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path.with_suffix(".part.npy"), compute())
        path.with_suffix(".part.npy").rename(path)
    return np.load(path)


def _shuffled(x: np.ndarray, y: np.ndarray) -> Rows:
    order = np.random.default_rng(0).permutation(len(y))
    return x[order], y[order].astype("int32")


def read_digits(data: Path, name: str = "mnist") -> Rows:
    """All 10,000 images, from 0 to 1, and their labels."""
    with gzip.open(data / name / "t10k-images-idx3-ubyte.gz") as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28, 1)
    with gzip.open(data / name / "t10k-labels-idx1-ubyte.gz") as file:
        labels = np.frombuffer(file.read(), np.uint8, offset=8)
    return _shuffled(images.astype("float32") / 255, labels)


def read_cifar(data: Path) -> Rows:
    """All 10,000 images, from 0 to 255, with the classes numbered in alphabetical order."""
    with tarfile.open(data / "cifar10" / "test.tar.gz") as archive:
        images = {
            Path(member.name): np.asarray(Image.open(archive.extractfile(member)))
            for member in archive
            if member.name.endswith(".jpg")
        }
    paths = sorted(images)
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return _shuffled(np.stack([images[path] for path in paths]).astype("float32"), labels)


def _first_classes(name: str, rows: Rows, ends: list[int], classes: int) -> Task:
    parts = list(zip(*(np.split(column, ends) for column in rows), strict=True))
    train, validation, test = ((x[y < classes], y[y < classes]) for x, y in parts)
    to_choose, to_report = ({"other classes": x[y >= classes]} for x, y in parts[1:])
    return Task(name, train, validation, test, to_report, to_choose)


def _clinc(name: str, data: Path, cache: Path) -> Task:
    with gzip.open(data / "clinc150" / "data_full.json.gz") as file:
        parts = json.load(file)
    intents = sorted({intent for _, intent in parts["train"]})

    def inputs(part: str) -> np.ndarray:
        texts = [text for text, _ in parts[part]]
        if name == "clinc-words":
            return np.array(texts, object)
        return _cached(cache / "features" / f"clinc-{part}.npy", lambda: features.minilm(texts))

    train, validation, test = (
        _shuffled(inputs(part), np.searchsorted(intents, [intent for _, intent in parts[part]]))
        for part in ("train", "val", "test")
    )
    to_choose = {"out of scope": np.concatenate([inputs("oos_train"), inputs("oos_val")])}
    return Task(name, train, validation, test, {"out of scope": inputs("oos_test")}, to_choose)


def _cifar(name: str, data: Path, cache: Path) -> Task:
    images, labels = read_cifar(data)
    if name == "cifar-resnet":
        x = _cached(cache / "features" / "cifar.npy", lambda: features.resnet18(images))
    else:
        x = images / 255
    return _first_classes(name, (x, labels), CIFAR_ENDS, 6)


def _mnist(name: str, data: Path, cache: Path) -> Task:
    if name.startswith("mnist5"):
        return _first_classes(name, read_digits(data), DIGIT_ENDS, 5)
    task = _first_classes(name, read_digits(data), DIGIT_ENDS, 10)
    letters, random = read_digits(data, "notmnist")[0], np.random.default_rng(_NOISE_SEED)

    def shifts(x: np.ndarray, letters: np.ndarray) -> dict[str, np.ndarray]:
        noise = random.random((2, *x.shape), "float32")
        return {
            "notMNIST": letters,
            "noise": noise[0],
            "noise × 2000": 2000 * noise[1],
            "rotated 90°": np.rot90(x, axes=(1, 2)).copy(),
        }

    to_report = shifts(task.test[0], letters[DIGIT_ENDS[1] :])
    to_choose = shifts(task.validation[0], letters[slice(*DIGIT_ENDS)])
    return Task(name, task.train, task.validation, task.test, to_report, to_choose)


def load(name: str, data: Path, cache: Path) -> Task:
    """One of `NAMES`. CIFAR-10 has six known classes, and "mnist5" the digits 0 to 4."""
    return {"clinc": _clinc, "cifar": _cifar, "mnist": _mnist}[name[:5]](name, data, cache)
