"""The head's XLA programs on a machine that has JAX but no TensorFlow, such as one with a GPU."""

import argparse
import importlib
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["write", "run"], help="write needs TensorFlow, run JAX")
    parser.add_argument("file", type=Path, help="the programs, their inputs and float64 answers")
    arguments = parser.parse_args()
    importlib.import_module(f"benchmarks.accelerator.{arguments.step}").main(arguments.file)


if __name__ == "__main__":
    main()
