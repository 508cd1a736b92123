"""The time of `conformalize` and `track` over that of `predict`, and the memory of the first."""

import tracemalloc
from functools import partial
from pathlib import Path

import keras
import numpy as np

from benchmarks.common import median_seconds, print_table
from keras_nnip import SparseGPHead, calibrate, conformalize, predict, track

OUTPUTS, TIMED_ROWS, TRACED_ROWS = (1, 24), (1, 1000, 20_000), (300_000, 1_000_000)


def _rows(count: int, outputs: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, 10), "float32")
    return x, np.sin(x[:, :1]) + rng.standard_normal((count, outputs), "float32")


def _model(outputs: int, points: int | None = None) -> keras.Model:
    body = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((10,)), *body, SparseGPHead(outputs, num_points=points)])
    calibrate(model, *_rows(1000, outputs, 0), validation_data=_rows(300, outputs, 1))
    return model


def _peak_megabytes(model: keras.Model, count: int) -> str:
    """NumPy's, which holds all that is kept between batches."""
    rows = _rows(count, 1, 2)
    tracemalloc.start()
    conformalize(model, *rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 2**20:.0f}"


def run(root: Path, cache: Path) -> None:
    rows = []
    for outputs in OUTPUTS:
        model = _model(outputs)
        for count in TIMED_ROWS:
            x, y = _rows(count, outputs, 2)
            row = [outputs, f"{count:,}"]
            for job in (conformalize, track):
                jobs = [partial(predict, model, x), partial(job, model, x, y)]
                times = median_seconds(jobs, 3 if count > 1000 else 15)
                row += [f"{times[1] / times[0]:.2f}"]
            rows += [row]
    print_table("Time over predict's", ["Outputs", "Rows", "conformalize", "track"], rows)
    small = _model(1, 16)
    peaks = [[f"{count:,}", _peak_megabytes(small, count)] for count in TRACED_ROWS]
    print_table("Peak memory of conformalize", ["Rows", "MB"], peaks)
