"""Refusals shared by the layer and the entry points."""

import numbers
from typing import Any

import numpy as np
import tensorflow as tf

from keras_nnip._backend import backend

MEMORY_LIMIT = 8 * 2**30


def require_keras3(subject: object = None) -> None:
    backend.check()
    if any(cls.__module__.startswith("tf_keras") for cls in type(subject).__mro__):
        raise TypeError(
            "keras_nnip needs a Keras 3 model, and this one is from tf_keras (Keras 2). Build it "
            "with `import keras`, and leave TF_USE_LEGACY_KERAS unset."
        )


def require_memory(needed: int, what: str, remedy: str) -> None:
    if needed > MEMORY_LIMIT:
        raise ValueError(
            f"{what} would need {needed / 2**30:,.1f} GB of memory, and the limit is "
            f"{MEMORY_LIMIT // 2**30} GB. {remedy}"
        )


def check_shares(name: str, given: Any, example: float) -> tuple[float, ...]:
    """One or several shares, in ascending order and without repeats."""
    listed = [given] if np.ndim(given) == 0 else given
    return tuple(sorted({check_share(name, share, example) for share in listed}))


def check_count(name: str, value: object, optional: bool = True) -> int | None:
    if value is None and optional:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        allowed = "a positive integer" + " or None" * optional
        raise ValueError(f"`{name}` must be {allowed}. Got {value!r}.")
    return int(value)


def check_share(name: str, value: object, example: float) -> float:
    number = np.asarray(value)[()] if tf.is_tensor(value) and hasattr(value, "numpy") else value
    if not isinstance(number, numbers.Real) or not 0 < float(number) < 1:
        raise ValueError(
            f"`{name}` must be one plain number between 0 and 1, such as {example}. Got {value!r}."
        )
    # As it was written: a float32's 0.99 is a little more than 0.99.
    return float(str(number)) if isinstance(number, np.floating) else float(number)
