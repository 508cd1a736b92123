"""Runs a model over batches and yields what each of its heads sees, as checked `Rows`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_nnip._data.batches import Batch
from keras_nnip._data.models import Compiled, heads_of, paths_of
from keras_nnip._layer import likelihood as likelihoods
from keras_nnip._layer import options
from keras_nnip._layer.engine import Reading
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.likelihood import LossKind
from keras_nnip._math.rows import Rows

_CHUNK = 4096
_NARROW = 16
HEAD_SUFFIX = "_gp"


def read_outputs(model: keras.Model, x: Any) -> tuple[Any, list[tuple[int, SparseGPHead, Reading]]]:
    """The model's outputs, and for each head its place among them and its reading."""
    with options.using(reading=True):
        outputs = model(x, training=False)
    origins = [getattr(output, "_origin", None) for output in keras.tree.flatten(outputs)]
    found: list[Any] = [(place, *origin()) for place, origin in enumerate(origins) if origin]
    for head in heads_of(model):
        if sum(head is other for _, other, _ in found) != 1:
            raise ValueError(
                f"The result of {head.name!r} must be exactly one of the model's outputs, as it "
                "is. Move the head to the end, after any activation or Rescaling."
            )
    return outputs, found


def _for_output(model: keras.Model, outputs: Any, place: int, given: Any, shared: bool) -> Any:
    """One output's share of targets, weights or losses, in any form that Keras takes them."""
    path = paths_of(outputs)[place]
    names = list(getattr(model, "output_names", None) or [])[place : place + 1]
    leaves, count = keras.tree.flatten(given), len(keras.tree.flatten(outputs))
    if isinstance(given, Mapping):
        for key in [*path[:1], *names, *(name.removesuffix(HEAD_SUFFIX) for name in names)]:
            if key in given and not keras.tree.is_nested(given[key]):
                return given[key]
    if len(leaves) == count and (count == 1 or not isinstance(given, Mapping) or len(path) > 1):
        return leaves[place]
    return given if shared and not keras.tree.is_nested(given) else None


def _column_block(value: tf.Tensor, mean: tf.Tensor, name: str) -> tf.Tensor:
    """`value` as `[N, width]`, with one row for each of the mean's."""
    value = value.to_tensor() if isinstance(value, tf.RaggedTensor) else value
    if value.shape.rank == mean.shape.rank - 1:
        value = value[..., None]
    if value.shape.rank != mean.shape.rank or not value.shape[:-1].is_compatible_with(
        mean.shape[:-1]
    ):
        raise ValueError(
            f"The {name} has shape {value.shape}, which does not fit the model's output, "
            f"{mean.shape}. Reshape it."
        )
    return tf.reshape(tf.cast(value, mean.dtype), [-1, value.shape[-1]])


def _weights(weight: Any, mask: Any, mean: tf.Tensor) -> tf.Tensor:
    result = tf.ones_like(mean[..., :1])
    for factor in (weight, mask):
        if factor is not None:
            missing = mean.shape.rank - factor.shape.rank
            result *= tf.cast(factor, mean.dtype)[(..., *missing * [None])]
    if result.shape[-1] != 1:
        raise ValueError("`sample_weight` must have one value a row, not one for each output.")
    return tf.reshape(result, [-1, 1])


def row_keys(inputs: tf.Tensor, target: tf.Tensor, raw: bool) -> tf.Tensor:
    if not raw and inputs.shape[1] > _NARROW:
        # A layer's last bits change with the batch size, and a row's key should not.
        inputs = tf.cast(tf.cast(inputs, tf.bfloat16), inputs.dtype)
    return tf.bitcast(tf.fingerprint(tf.concat([inputs, target], 1)), tf.int64)


class Reader:
    """`heads` and `likelihoods` are known once the first batch has been read."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._compiled = Compiled(self._read, model)
        self.heads: list[SparseGPHead] = []
        self.likelihoods: list[str] = []

    def _read(self, x: Any, y: Any, weight: Any) -> list[Rows]:
        model = self._model
        outputs, found = read_outputs(model, x)
        self.heads, self.likelihoods, rows = [], [], []
        for place, head, reading in found:
            loss = LossKind.of(
                _for_output(model, outputs, place, getattr(model, "loss", None), True)
            )
            engine = head._engine
            fixed = engine.choices.likelihood or (
                None if loss.likelihood else engine.state.likelihood
            )
            likelihood = likelihoods.settle(fixed, engine.wiring, loss)
            target = _for_output(model, outputs, place, y, shared=len(found) == 1)
            weights = _weights(
                _for_output(model, outputs, place, weight, True),
                reading.mask,
                reading.mean,
            )
            rows.append(self._rows(head, likelihood, reading, target, weights, loss))
            self.heads.append(head)
            self.likelihoods.append(likelihood)
        return rows

    def _rows(
        self,
        head: SparseGPHead,
        likelihood: str,
        reading: Reading,
        target: Any,
        weights: tf.Tensor,
        loss: LossKind,
    ) -> Rows:
        outputs = head._engine.outputs
        if target is not None:
            target = _column_block(target, reading.mean, "target")
            likelihoods.check_target_width(likelihood, target.shape[1], outputs)
            if loss.ignore_class is not None:
                weights *= tf.cast(target != loss.ignore_class, weights.dtype)
        elif likelihood == "gaussian":
            raise ValueError(
                f"{head.name!r} needs targets to calibrate, and found none. Pass y as you would to "
                "fit: one array for each output, or a data set of (x, y) batches."
            )
        else:
            target = weights[:, :0]
        keys = row_keys(reading.inputs, target, head._engine.wiring.raw)
        return Rows(
            reading.inputs,
            reading.units,
            tf.reshape(reading.mean, [-1, outputs]),
            target,
            weights,
            keys,
        )

    def _checked(self, parts: list[list[Rows]]) -> list[Rows]:
        chunks = []
        for likelihood, columns in zip(self.likelihoods, zip(*parts, strict=True), strict=True):
            rows = Rows.concat(columns)
            if not tf.reduce_all((rows.weight >= 0) & tf.math.is_finite(rows.weight)):
                raise ValueError(
                    "`sample_weight` has negative, NaN or infinite values. Remove them."
                )
            if not tf.reduce_all(rows.weight > 0):
                rows = rows.take(tf.where(rows.weight[:, 0] > 0)[:, 0])
            _check_finite(rows)
            if rows.target.shape[1]:
                likelihoods.check_labels(likelihood, rows.target, rows.mean.shape[1])
            chunks.append(rows)
        return chunks

    def chunks(self, batches: Iterable[Batch]) -> Iterator[list[Rows]]:
        """Some thousand rows at a time for each head, less those that are masked or weigh 0."""
        parts, size = [], 0
        for batch in batches:
            parts.append(self._compiled(*batch))
            size += max(rows.size for rows in parts[-1])
            if size >= _CHUNK:
                yield self._checked(parts)
                parts, size = [], 0
        if parts:
            yield self._checked(parts)


def _check_finite(rows: Rows) -> None:
    named = {"target": [rows.target], "input or the network's output": rows[:3]}
    for name, tensors in named.items():
        if not all(tf.reduce_all(tf.math.is_finite(tensor)) for tensor in tensors):
            raise ValueError(
                f"Some rows have NaN or infinity in the {name}. Drop or fill in those rows, and "
                "train again if they have reached the weights."
            )
