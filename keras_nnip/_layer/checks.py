"""Refusals shared by the layer and the entry points."""

import numbers
from typing import Any

import keras

MEMORY_LIMIT = 8 * 2**30


def require_keras3_on_tensorflow(subject: Any = None) -> None:
    if keras.backend.backend() != "tensorflow":
        raise RuntimeError(
            f"keras_nnip needs Keras' TensorFlow backend, not {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow before you import Keras."
        )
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


def check_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a positive integer or None. Got {value!r}.")
    return int(value)
