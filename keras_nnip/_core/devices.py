"""What runs where.

The first GP's sums, its kernel matrices and prediction run on the model's device. The smoother's
sums run on the CPU. So do the small fits: each of their many steps is tiny, and waits for the last.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_cpu(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def placed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with tf.device("CPU"):
            return function(*args, **kwargs)

    return placed


def is_on_host(value: Any) -> bool:
    """Whether NumPy can read an eager tensor, or an array, without a copy from a device."""
    return not tf.is_tensor(value) or "CPU" in value.device
