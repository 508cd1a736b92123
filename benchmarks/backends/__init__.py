"""JAX and PyTorch against TensorFlow, on the same weights."""

import importlib
import os
from typing import Any


def work(backend: str, job: str, *arguments: Any) -> Any:
    """One of `jobs`, in a process that has not yet imported Keras on another backend."""
    os.environ["KERAS_BACKEND"] = backend
    return getattr(importlib.import_module("benchmarks.backends.jobs"), job)(*arguments)
