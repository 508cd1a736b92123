"""Time and memory as ratios to a yardstick. Each case runs in a process of its own."""

import argparse
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.common import print_table
from benchmarks.speed.cases import CASES, Row

_IMPORTS = """
from time import perf_counter
start = perf_counter()
import keras, tensorflow_probability as tfp
tfp.distributions.Normal
middle = perf_counter()
import keras_nnip
print(perf_counter() - start, middle - start)
"""


def imports() -> Row:
    ours, theirs = map(float, subprocess.check_output([sys.executable, "-c", _IMPORTS]).split())
    return "`import keras_nnip` / Keras and TFP alone", ours, theirs, "s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    rows = []
    for name in parser.parse_args().cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rows += process.submit(CASES[name]).result()
    cells = [
        (name, f"{ours / yardstick:.2f}", f"{ours:.3g} / {yardstick:.3g} {unit}")
        for name, ours, yardstick, unit in [*rows, imports()]
    ]
    print_table("Speed and memory", ["Ours / yardstick", "Ratio", "Measured"], cells)


if __name__ == "__main__":
    main()
