"""How heads compute in the present context. Entry points set this around a model's call."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from keras_nnip._math.linalg import Product


class Options(NamedTuple):
    reading: bool = False  # skip the variance, and hand out what it would be computed from
    dtype: tf.DType | None = None
    product: Product | None = None
    frozen: bool = False  # the state as constants, and no check of the weights: for export


_CURRENT: ContextVar[Options] = ContextVar("keras_nnip_options")


def current() -> Options:
    return _CURRENT.get(Options())


@contextmanager
def using(**options: Any) -> Iterator[None]:
    token = _CURRENT.set(current()._replace(**options))
    try:
        yield
    finally:
        _CURRENT.reset(token)
