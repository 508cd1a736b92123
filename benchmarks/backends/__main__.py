"""The same networks on each of Keras' backends: their error bars, and time as ratios.

Each backend has a process of its own, and they take turns. It needs the extras `jax` and `torch`.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.backends import work
from benchmarks.common import print_table

BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
NETWORKS = ("MLP", "ids", "GRU", "CNN")
RECALIBRATIONS = 3


def _gap(found: np.ndarray, expected: np.ndarray) -> str:
    return f"{np.max(np.abs(found / expected - 1)):.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=NETWORKS)
    networks, spawn = parser.parse_args().networks, multiprocessing.get_context("spawn")
    pools = {backend: ProcessPoolExecutor(1, spawn) for backend in BACKENDS}

    def on(backend: str, job: str, *arguments: Any) -> Any:
        return pools[backend].submit(work, backend, job, *arguments).result()

    def ratios(job: str, name: str, repeats: int) -> list[str]:
        rounds = [[on(backend, job, name) for backend in BACKENDS] for _ in range(repeats)]
        own, *others = np.median(rounds, 0)
        return [*(f"{other / own:.2f}" for other in others), f"{own:.2f} s"]

    gaps, times = [], []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for name in networks:
            # In a process that then ends, so that TensorFlow's first calibration is a first one.
            with ProcessPoolExecutor(1, spawn) as trainer:
                trainer.submit(work, "tensorflow", "train", name, folder).result()
            for backend in BACKENDS:
                on(backend, "attach", name, folder)
            times += [
                (name, "First calibration, 4,000 rows", *ratios("calibrate", name, 1)),
                (name, "Calibrating again", *ratios("calibrate", name, RECALIBRATIONS)),
                (name, "First `predict`, 125 batches", *ratios("predict", name, 1)),
                (name, "`predict` again", *ratios("predict", name, 5)),
            ]
            steps = [f"{on(backend, 'training_step', name, folder):.2f}" for backend in BACKENDS]
            times.append((name, "Training step / no head", *steps[1:], steps[0]))
            sd = {backend: on(backend, "save", name, folder) for backend in BACKENDS}
            opened = (
                _gap(on(reader, "opened", name, folder, writer), sd[writer])
                for writer in BACKENDS
                for reader in BACKENDS
            )
            own = [_gap(sd[backend], sd["tensorflow"]) for backend in list(BACKENDS)[1:]]
            files = max(opened, key=float)
            own.append(_gap(on("tensorflow", "nudged", name), sd["tensorflow"]))
            gaps.append((name, *own, files))
    first, *others = BACKENDS.values()
    header = ["Network", *(f"Calibrated on {name}" for name in others)]
    header += [f"On {first}, nudged", "From a file"]
    print_table("The sd's largest relative difference, on 1,000 new rows", header, gaps)
    header = ["Network", f"Time over {first}'s", *others, first]
    print_table("Time", header, times)


if __name__ == "__main__":
    main()
