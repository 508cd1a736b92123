"""Writes results into heads."""

from keras_nnip._data.workers import Workers
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.state import Vectors
from keras_nnip._warnings import warn


def commit(workers: Workers, results: dict[SparseGPHead, Vectors], warnings: list[str]) -> None:
    """All heads on all workers change alike, or none does: also if a warning is made an error."""
    for message in warnings:
        warn(message)
    new = workers.first(list(results.values()))
    old = {head: head._state.now().vectors for head in results}
    try:
        for head, vectors in zip(results, new, strict=True):
            head._state.assign(vectors)
    except BaseException:
        for head, vectors in old.items():
            head._state.assign(vectors)
        raise
