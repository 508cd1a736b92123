"""The held-out rows' weights for `conformalize`: the user's own, or learnt from a population."""

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_nnip._api.outcomes import outcomes
from keras_nnip._backend import backend
from keras_nnip._conformal.balance import balancing_weights, uncovered
from keras_nnip._conformal.groups import wrong_count
from keras_nnip._core.text import MOST_NAMED
from keras_nnip._data.batches import Batches
from keras_nnip._data.new_rows import require_fixed_order
from keras_nnip._data.reader import Labelled, Reader
from keras_nnip._data.workers import Workers
from keras_nnip._graph.origins import origins_of
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._monitoring.names import Column, columns_of, leaves_of


def checked_weights(weights: ArrayLike, rows: int | None) -> np.ndarray:
    try:
        found = np.asarray(backend.readable(weights), float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`weights` must be numbers, one for each row of x: {error}") from error
    found = found[:, 0] if found.shape[1:] == (1,) else found
    if found.ndim != 1 or rows not in (None, len(found)):
        raise wrong_count(found.shape, rows, "weights")
    if not np.all((found >= 0) & np.isfinite(found)):
        raise ValueError(
            "`weights` has negative, NaN or infinite values. Each says how much likelier its row "
            "is among those to come, and 0 leaves a row out."
        )
    return found


def _measure(labelled: Labelled) -> dict[str, tf.Tensor]:
    """The columns to balance: the kernel's inputs, the novelty, the mean and the spread."""
    dist = labelled.distribution()
    spread = dist.probs() if dist._likelihood.takes_logits else dist.stddev()
    told = dist.novelty()[:, :1], dist.mean(), tf.reduce_max(spread, 1, keepdims=True)
    return {"columns": tf.concat([labelled.rows.inputs, *told], 1)}


def _tables(model: keras.Model, batches: Batches) -> dict[SparseGPHead, list[np.ndarray]]:
    """For each head, the rows' numbers and their columns. A sequence has its positions' means."""
    found: dict[SparseGPHead, list[tuple[np.ndarray, np.ndarray]]] = {}
    for head, row, values in outcomes(model, batches, _measure):
        numbers, starts, lengths = np.unique(row, return_index=True, return_counts=True)
        means = np.add.reduceat(values["columns"], starts) / lengths[:, None].astype("float32")
        found.setdefault(head, []).append((numbers, means))
    return {head: list(map(np.concatenate, zip(*own, strict=True))) for head, own in found.items()}


def _not_covered(columns: list[Column], shares: np.ndarray) -> ValueError:
    named = {c.name: shares[c.places].max() for c in columns if c.name is not None}
    worst = sorted(filter(named.get, named), key=lambda name: -named[name])[:MOST_NAMED]
    where = ", ".join(f"{named[name]:.0%} in column {name!r}" for name in worst)
    return ValueError(
        "The held-out rows do not cover this population, so no weights can make them stand for it. "
        f"Some of its rows lie where none of them does: {where or 'by all the inputs together'}. "
        "Add labelled rows from there, or leave those out of the population and the promise."
    )


def learnt_weights(
    model: keras.Model, x: object, held_out: Batches, population: Batches, workers: Workers
) -> dict[SparseGPHead, np.ndarray]:
    """For each head, a weight for each of this worker's rows. `held_out` has the batches of `x`."""
    require_fixed_order(x, "the weights that are learnt for its rows would go to other rows")
    weights, theirs = {}, _tables(model, population)
    for head, (row, table) in _tables(model, held_out).items():
        (rows, own), (others, _) = workers.pooled(table), workers.pooled(theirs[head][1])
        found, layout = balancing_weights(rows, others), head._setup().layout
        judged = slice(layout.inputs + 1)  # and the novelty
        if (shares := uncovered(rows[:, judged], others[:, judged], found, layout.ids)).any():
            batch, reader, wiring = next(iter(held_out)), Reader.of(model), head._view.wiring
            inputs = reader.batch(batch)[reader.heads.index(head)].inputs.numpy()
            origins = origins_of(model, wiring, batch[0], inputs)
            raise _not_covered(columns_of(wiring, origins, leaves_of(model, x, batch[0])), shares)
        weights[head] = np.bincount(row, found[own])
    return weights
