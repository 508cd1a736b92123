"""Runs a function of this package in a new process, with some checkout's `keras_nnip`."""

import importlib
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def _job(checkout: Path, module: str, function: str, *arguments: Any) -> Any:
    sys.path.insert(0, str(checkout))
    warnings.simplefilter("ignore", importlib.import_module("keras_nnip").UncertaintyWarning)
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)


def run_in(*arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_job, *arguments).result()
