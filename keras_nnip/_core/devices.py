"""What runs where.

Both GPs' sums and kernel matrices, and all prediction, run on the model's device. The small fits
run on the CPU, because each of their many steps is tiny and waits for the one before it.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import tensorflow as tf

from keras_nnip._core.types import Array

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def on_cpu(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def placed(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with tf.device("CPU"):
            return function(*args, **kwargs)

    return placed


def is_on_host(value: Array) -> bool:
    """Whether NumPy can read an eager tensor, or an array, without a copy from a device."""
    return not tf.is_tensor(value) or "CPU" in value.device
