"""Runs the programs that `write` made, on the device that JAX finds. It needs no TensorFlow."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend

from benchmarks.common import median_seconds, print_table

REPEATS = 50


def _job(arrays: np.lib.npyio.NpzFile, name: str, device: jax.Device) -> Callable[[], list]:
    text, options = arrays[f"{name}/program"].item().decode(), backend.get_compile_options(1, 1)
    program = device.client.compile_and_load(text, [device], options)
    inputs = [jax.device_put(arrays[f"input/{i}"], device) for i in range(arrays[f"{name}/inputs"])]
    return lambda: jax.block_until_ready(program.execute(inputs))


def main(file: Path) -> None:
    arrays, device, rows = np.load(file), jax.devices()[0], []
    names = [key.removesuffix("/program") for key in arrays if key.endswith("/program")]
    with jax.enable_x64(True):
        jobs = [_job(arrays, name, device) for name in names]
        seconds = median_seconds(jobs, REPEATS)
        for name, job, spent in zip(names, jobs, seconds, strict=True):
            exact = arrays[f"{name}/answer"]
            # A scale is judged row by row. What may be near 0 is judged by its overall size.
            size = exact if (exact > 0).all() else np.sqrt(np.mean(exact**2))
            errors = np.abs(np.asarray(job()[0]) - exact) / size
            figures = (f"{error:.1e}" for error in (np.median(errors), errors.max()))
            rows.append([name, *figures, f"{spent / seconds[0]:.2f}", f"{1000 * spent:.3g}"])
    header = ["Program", "Relative error: median", "largest", "Time over the network's", "ms"]
    print_table(f"{len(arrays['input/0']):,} rows on {device.device_kind}", header, rows)
