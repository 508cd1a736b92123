"""`probability_interval` and the logits' sd, where the labels come from a known probability."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
from scipy import special

from benchmarks.common import print_table
from benchmarks.decisions import tables

# The columns, the outputs, the size of the logits, and their mean.
_PROBLEMS = {
    "2 columns": (2, 1, 1, 0),
    "10 columns": (10, 1, 1, 0),
    "30 columns": (30, 1, 1, 0),
    "10 columns, sharp": (10, 1, 3, 0),
    "10 columns, 8% with class_weight": (10, 1, 1, -3),
    "10 columns, 5 classes": (10, 5, 1, 0),
}
_SIZES, _TEST_ROWS = (1000, 10_000), 4000


def _task(name: str, rows: int, seed: int, cache: Path) -> tuple[tables.Task, np.ndarray]:
    """With the test rows' true logits, which are sums of waves, bends and products."""
    (columns, outputs, size, mean), rng = _PROBLEMS[name], np.random.default_rng(seed)
    directions = rng.normal(size=(columns, 5, outputs)) * 0.8 ** np.arange(columns)[:, None, None]
    x = rng.normal(size=(_TEST_ROWS + round(1.2 * rows), columns)).astype("float32")
    u = np.einsum("nd,djk->jnk", x, directions / np.linalg.norm(directions, axis=0))
    logits = mean + size * (
        u[0] + np.sin(1.5 * u[1]) + 0.4 * u[2] * u[3] + 0.7 * (np.abs(u[4]) - 0.8)
    )
    both = np.c_[0 * logits, logits] if outputs == 1 else logits
    y = np.argmax(both + rng.gumbel(size=both.shape), 1)
    test, train, validation = zip(
        *(np.split(v, [_TEST_ROWS, _TEST_ROWS + rows]) for v in (x, y)), strict=True
    )
    path = cache / "networks" / f"known probability {name} {rows} {seed}.npz"
    network = tables.trained(path, train, outputs, seed, 30 if rows < 5000 else 12, mean < 0)
    return tables.Task(network, train, validation, test), logits[:_TEST_ROWS]


def _cells(task: tables.Task, logits: np.ndarray) -> Iterator[str]:
    several = logits.shape[1] > 1
    truth = special.softmax(logits, 1) if several else special.expit(logits)
    for validated in (True, False):
        dist = task.calibrated(validated)(task.test[0])
        low, high = map(np.asarray, dist.probability_interval(0.9))
        yield f"{np.mean((low <= truth) & (truth <= high)):.0%}"
        if validated:
            error = np.asarray(dist.mean()) - logits
            error -= several * error.mean(1, keepdims=True)
            yield f"{np.mean(high - low):.2f}"
            yield f"{np.sqrt(np.mean(dist.variance()) / np.mean(error**2)):.2f}"


def run(root: Path, cache: Path, development: bool) -> None:
    rows = [
        [name, f"{size:,}", *_cells(*_task(name, size, int(development), cache))]
        for name, size in product(_PROBLEMS, _SIZES)
    ]
    header = ["", "Rows", "90% interval holds", "Width", "Logits' sd over their error"]
    print_table("A known probability", [*header, "Holds, without validation rows"], rows)
