"""`explain`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import backend
from keras_nnip._core import names
from keras_nnip._core.rows import Query
from keras_nnip._data import frames
from keras_nnip._data.calls import compiled
from keras_nnip._data.models import by_head, kept, paths_of, ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.streams import is_stream
from keras_nnip._graph.origins import Origin, origins_of, spans
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.state import LazyBlocks
from keras_nnip._monitoring import attribution
from keras_nnip._monitoring.attribution import finite, normalised
from keras_nnip._monitoring.drift import unseen_ids
from keras_nnip._monitoring.saliency import kernel_inputs, saliency
from keras_nnip._novelty.fit import novelty

_NEAR = 0.1  # in sd. A column this near its average has no clear direction from it.


def _gradient(head: SparseGPHead) -> Callable[[np.ndarray], np.ndarray]:
    """A compiled function from the kernel's inputs to the novelty's gradient by them."""
    setup, view = head._setup(), head._view

    def gradient(inputs: tf.Tensor) -> tf.Tensor:
        blocks = LazyBlocks(setup, head._state.served())
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch(inputs)
            direct = tf.identity(inputs)
            rows = Query(direct, *view.run(inputs, setup.likelihood))
            value = novelty(setup, blocks, rows, blocks["process"].moments(setup.family, rows))
        try:
            return tape.gradient(value, inputs, unconnected_gradients="zero")
        except (LookupError, TypeError, ValueError, tf.errors.OpError):
            # Keras has no gradient for some quantised layers, but the kernel's own is still there.
            return tape.gradient(value, direct, unconnected_gradients="zero")

    spec = tf.TensorSpec([None, view.wiring.input_width], tf.float64)
    graph = backend.graph(gradient, partial(tf.function, input_signature=[spec], autograph=False))
    return lambda inputs: graph(tf.convert_to_tensor(inputs, tf.float64)).numpy()


class _Explainer:
    """Computes one head's shares, batch by batch."""

    def __init__(self, model: keras.Model, head: SparseGPHead) -> None:
        blocks, slots = head._state.blocks(), head._view.wiring.slots
        if (usual := attribution.usual_rows(blocks, len(slots))) is None:
            raise ValueError(
                "This model holds no summary of its training rows to compare with: it is from a "
                "format 1 file, or has seen no rows. Call keras_nnip.calibrate(model, x, y) again."
            )
        self._model, self._head, self._origins = model, head, list[Origin]()
        self._usual, self._unseen = usual, unseen_ids(blocks, slots)
        self._read, self._gradient = kept(
            model,
            ("explain", head.name),
            lambda: (compiled(model, partial(kernel_inputs, model, head)), _gradient(head)),
        )

    def __call__(self, x: object) -> list[np.ndarray]:
        """The shares of each leaf of the batch `x`, in that leaf's shape."""
        leaves, wiring = keras.tree.flatten(x), self._head._view.wiring
        if not all(isinstance(leaf, tf.Tensor) for leaf in leaves):
            raise TypeError("`explain` needs dense inputs. Pad ragged ones, and fill sparse ones.")
        inputs, mask = (np.asarray(value) for value in self._read(x))
        inputs, rows = inputs.astype(float), len(leaves[0])
        origins = self._origins = self._origins or origins_of(self._model, wiring, x, inputs)
        blame = attribution.blame(self._usual, self._unseen, self._gradient, inputs) * mask
        shares = [np.zeros((rows, leaf.shape[1:].num_elements())) for leaf in leaves]
        mixed = []
        for origin, span in spans(origins):
            sizes = [shares[place].shape[1] for place in origin.leaves]
            if origin.aligned or sizes == [1]:
                shares[origin.leaves[0]] += blame[:, span].reshape(rows, sizes[0], -1).sum(2)
            elif sizes:
                mixed.append((origin, span))
        for place, part in self._carried_back(x, inputs, blame, mixed) if mixed else ():
            shares[place] += part
        shares = _split(normalised(np.hstack(shares)).astype("float32"), shares)
        return [share.reshape(leaf.shape) for share, leaf in zip(shares, leaves, strict=True)]

    def _carried_back(
        self, x: object, inputs: np.ndarray, blame: np.ndarray, mixed: list[tuple[Origin, slice]]
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Spreads the blame of each `mixed` span of columns over the leaves that it is made of."""
        rows, scale = len(keras.tree.flatten(x)[0]), self._usual.scale
        z, direction = finite(inputs - self._usual.centre) * scale, np.zeros_like(inputs)
        for _, span in mixed:
            # This direction times the row's offset from the average row gives the blame back.
            direction[:, span] = (blame * scale * z / (z**2 + _NEAR**2))[:, span]
        direction = direction.reshape(rows, -1)
        direction /= np.abs(direction).max(1, keepdims=True) + 1e-300  # within float16's range
        places = {place for origin, _ in mixed for place in origin.leaves}
        found = saliency(self._model, self._head, self._read, x, places, direction.reshape(z.shape))
        for origin, span in mixed:
            parts = [found[place] for place in origin.leaves]
            total = blame[:, span].reshape(rows, -1).sum(1)
            spread = total[:, None] * normalised(np.hstack(parts))
            yield from zip(origin.leaves, _split(spread, parts), strict=True)


def _split(joined: np.ndarray, like: list[np.ndarray]) -> list[np.ndarray]:
    return np.split(joined, np.cumsum([part.shape[1] for part in like[:-1]], dtype=int), 1)


def _stacked(*batches: np.ndarray) -> np.ndarray:
    """Joins the batches. A stream's shorter sequences are padded with zeros."""
    shape: np.ndarray = np.max([batch.shape for batch in batches], 0)
    margins = ([(0, 0), *((0, gap) for gap in (shape - b.shape)[1:])] for b in batches)
    return np.concatenate(list(map(np.pad, batches, margins)))


def _as_frame(given: Any, shares: np.ndarray, places: list[int]) -> object:
    """A frame like `given` with the shares in the columns at `places`, and zeros in the others."""
    columns = np.zeros(given.shape, shares.dtype)[: len(shares)]
    columns[:, places] = shares.reshape(len(shares), -1)
    return frames.like(given, columns, names.columns_of(given))


def _like(given: Any, shares: np.ndarray, places: list[int] | None) -> object:
    """The shares in the type and shape of `given`, unless a preprocessor has changed its size."""
    shape = tuple(getattr(given, "shape", ()))
    if not shape or np.prod(shape) != shares.size:
        return shares
    if places is not None:
        return _as_frame(given, shares, places)
    shares = shares.reshape(shape)
    return type(given)(shares, given.index, name=given.name) if hasattr(given, "iloc") else shares


def explain(
    model: keras.Model, x: object, *, batch_size: int | None = None, steps: int | None = None
) -> Any:
    """Each input's share in why a row is unusual, in the structure and shape of `x`.

    A row's shares are not negative, and sum to 1 over all its inputs. They do so for an ordinary
    row too, where they mean little: `p_value()` tells which rows to ask about. A frame gives a
    frame. A model with several heads gives a dict, by the heads' names.

    Args:
        model: A calibrated model.
        x: Rows, in any form that `fit` takes.
        batch_size: How many rows of an array go through the model at once.
        steps: The most batches to take. Endless data needs it.

    >>> explain(calibrated_model, np.array([[0.1, 9.0, -0.3]])).argmax(1)
    array([1])
    """
    explainers = {head.name: _Explainer(model, head) for head in ready_heads(model)}
    found: dict[str, list[list[np.ndarray]]] = {name: [] for name in explainers}
    batch, rows = None, new_rows(model, (x, None, None), batch_size, steps, labelled=False)
    for batch, _, _ in rows:
        for name, explainer in explainers.items():
            found[name].append(explainer(batch))
    if batch is None:
        raise ValueError("There are no rows to explain: the data is empty or used up.")
    given = [] if is_stream(x) else keras.tree.flatten(x)

    def packed(batches: list[list[np.ndarray]]) -> object:
        leaves = list(map(_stacked, *batches))
        if places := frames.input_columns(model, x):
            if isinstance(batch, dict):  # Keras' batches may have sorted an OrderedDict's keys.
                keys = [path[0] for path in paths_of(batch)]
                places = [place for (place,) in names.matches(keys, names.columns_of(x))]
            return _as_frame(x, np.column_stack(leaves), places)
        if len(given) == len(leaves):
            orders = map(rows.names.orders(model, x).get, range(len(given)))
            return keras.tree.pack_sequence_as(batch, list(map(_like, given, leaves, orders)))
        return keras.tree.pack_sequence_as(batch, leaves)

    return by_head({name: packed(batches) for name, batches in found.items()})
