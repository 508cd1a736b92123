"""Everything that `fit` takes, as batches that can be gone through more than once."""

import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import sparse

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._data import streams
from keras_nnip._data.frames import is_text
from keras_nnip._data.models import KERAS_BATCH, batch_size_for, row_shapes
from keras_nnip._data.naming import Names, is_plain_list
from keras_nnip._data.rounds import Rounds, first_rows, rows_in
from keras_nnip._data.streams import Spool, batch_bytes, batches_to_keep, is_generator, is_stream
from keras_nnip._graph.preprocessing import as_arrays, preprocess, preprocessor_of
from keras_nnip._layer.checks import check_count
from keras_nnip._private import Batch

# A stream that `fit` carried on across epochs is read for two epochs or this far, if that is more.
_MOST_BYTES_PASSED = 2**31


def _with_strings_as_tensors(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_strings_as_tensors(each) for key, each in value.items()}
    if is_plain_list(value):
        strings = isinstance(keras.tree.flatten(value)[0], str | bytes)
    elif isinstance(value, list | tuple):
        return type(value)(map(_with_strings_as_tensors, value))
    else:
        strings = isinstance(value, np.ndarray) and value.dtype.kind in "US"
    return tf.constant(value) if strings else value


def _inputs_and_rows(x: object) -> tuple[object, int]:
    if isinstance(x, str) or getattr(x, "ndim", None) == 0:
        raise TypeError("x must hold rows, and this is a single value. Pass [x] for one row.")
    x = _with_strings_as_tensors(x)
    leaves = keras.tree.flatten(x)
    if not leaves:
        raise ValueError(f"x is an empty {type(x).__name__}, so there are no rows. Pass some.")
    if not getattr(leaves[0], "shape", ()):
        raise TypeError(
            "x must be an array, a data frame, a dict or list of them, a tf.data.Dataset, a "
            f"PyDataset, a DataLoader or a generator. Got {type(x).__name__}; try np.asarray(x), "
            "or collect() for a lazy frame."
        )
    return x, int(leaves[0].shape[0])


def _check_batch_axis(model: keras.Model, x: object) -> None:
    """Refuses a lone row, which would pass for many rows of one value and fail in some layer."""
    given = tuple(getattr(x, "shape", ()))
    # Keras adds a last axis of 1 by itself, so some such shapes are batches after all.
    if given and row_shapes(model) == [given] and given[-1] > 1:
        raise ValueError(
            f"x has shape {given}, which is that of one row. Pass a batch of one, as in "
            "x[None] or frame.iloc[[0]]."
        )


def _per_row(value: Any, rows: int, name: str) -> Any:
    """Checks that targets or weights have an entry for each row, and turns lists into arrays."""
    if isinstance(value, dict):
        return {key: _per_row(each, rows, name) for key, each in value.items()}
    if is_plain_list(value) and (len(value) == rows or np.isscalar(value[0])):
        value = np.asarray(value)
    elif isinstance(value, list | tuple):
        return type(value)(_per_row(each, rows, name) for each in value)
    if value is None:
        return None
    if not getattr(value, "shape", ()) or value.shape[0] != rows:
        found = f"shape {value.shape}" if hasattr(value, "shape") else repr(value)
        raise ValueError(f"`{name}` must have an entry for each of x's {rows:,} rows. Got {found}.")
    if isinstance(value, np.ndarray) and is_text(value):
        raise TypeError(
            f"`{name}` holds strings. Pass the numbers that the network was trained on."
        )
    return value


def _as_tensor(leaf: Any) -> tf.Tensor | None:
    leaf = leaf.toarray() if sparse.issparse(leaf) else leaf
    return leaf if leaf is None or tf.is_tensor(leaf) else tf.convert_to_tensor(leaf)


def _unrounded(batches: Iterable[tuple], y: object, size: int) -> Iterator[tuple]:
    """Puts the user's own float64 targets back, which Keras has rounded to `floatx`."""
    dense = (leaf if hasattr(leaf, "__array__") else () for leaf in keras.tree.flatten(y))
    own = [np.asarray(leaf) for leaf in dense]
    for start, (x, rounded, *weight) in zip(itertools.count(0, size), batches, strict=False):
        leaves = [
            exact[start : start + size].reshape(leaf.shape)
            if exact.dtype == float and exact.size
            else leaf
            for leaf, exact in zip(keras.tree.flatten(rounded), own, strict=True)
        ]
        yield x, keras.tree.pack_sequence_as(rounded, leaves), *weight


def _can_be_zeros(spec: tf.TypeSpec) -> bool:
    """Whether the spec is dense and numeric, with rows of a known shape."""
    dense = isinstance(spec, tf.TensorSpec) and spec.dtype.is_numeric and bool(spec.shape.rank)
    return dense and spec.shape[1:].is_fully_defined()


def _local_batches(batch: object) -> Iterator[object]:
    """Splits a distributed batch into one for each of this worker's replicas."""
    parts = [
        leaf.values if isinstance(leaf, tf.distribute.DistributedValues) else [leaf]
        for leaf in tf.nest.flatten(batch)
    ]
    return (tf.nest.pack_sequence_as(batch, leaves) for leaves in zip(*parts, strict=True))


class Batches:
    """Yields `(x, y, sample_weight)` as tensors.

    Args:
        steps: The most batches to take.
        once: Whether one pass will do, so that a generator need not be kept.
        epoch: The steps of one epoch, where `steps` are those of a whole `fit`. A bounded sample
            of the batches then stands for them all.
        preprocessed: Whether a keras-hub task's preprocessor has been applied already.
        names: The names by which frames and labels are read. Any that it lacks are learnt.
        labelled: Whether a stream's targets and weights are wanted.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Batch,
        batch_size: int | None = None,
        steps: int | None = None,
        *,
        once: bool = False,
        epoch: int | None = None,
        preprocessed: bool = False,
        names: Names | None = None,
        labelled: bool = True,
    ) -> None:
        x, y, weight = map(backend.readable, data)
        self._model, self._epoch, steps = model, epoch, check_count("steps", steps)
        # Steps count Keras' batches, unless the user has said how large one is.
        default = KERAS_BATCH if steps and batch_size is None else batch_size
        self._batch_size = batch_size_for(model, default)
        self._preprocesses = not preprocessed and preprocessor_of(model) is not None
        x = as_arrays(x) if self._preprocesses and not is_stream(x) else x
        self.names, self._labelled = names or Names(), labelled
        self.weighted = False  # known once the batches have been gone through
        self.rows: int | None = None
        if not is_stream(x):
            if not self._preprocesses:
                _check_batch_axis(model, x)
            x, y, weight = self.names.arranged(model, (x, y, weight))
            x, self.rows = _inputs_and_rows(x)
            y = _per_row(y, self.rows, "y")
            weight = _per_row(weight, self.rows, "sample_weight")
        elif y is not None or weight is not None:
            raise ValueError(
                "With a data set or a generator, targets and weights come in its batches."
            )
        self.repeats = False  # whether rows may come round again, since only `steps` end them
        self.count = self._count(x, steps)
        self._pass_rows: int | None = None
        if is_generator(x) and not once:
            x, batches = Spool(), itertools.islice(x, steps)
            for batch in batches:
                x.record(self._arranged(batch))
        self.inputs, self._y, self._weight = x, y, weight  # `inputs` is a stream, or else all of x
        self._distributed = isinstance(x, tf.distribute.DistributedDataset)

    def example(self) -> Batch | None:
        """A batch of a stream's form, if there is one to be had without reading the stream."""
        if isinstance(self.inputs, Spool):
            return next(iter(self), None)
        specs = getattr(self.inputs, "element_spec", None)
        leaves = tf.nest.flatten(specs)
        if not all(map(_can_be_zeros, leaves)):
            return None
        zeros = (tf.zeros([spec.shape[0] or 2, *spec.shape[1:]], spec.dtype) for spec in leaves)
        return keras.utils.unpack_x_y_sample_weight(tf.nest.pack_sequence_as(specs, list(zeros)))

    def _arranged(self, batch: object) -> Batch:
        """A stream's batch, with its frames and labels read by their names."""
        x, y, weight = keras.utils.unpack_x_y_sample_weight(batch)
        data = (x, y, weight) if self._labelled else (x, None, None)
        plain = all(leaf is None or tf.is_tensor(leaf) for leaf in keras.tree.flatten(data))
        return data if plain and not self.names.targets else self.names.arranged(self._model, data)

    def _count(self, x: object, steps: int | None) -> int | None:
        if self.rows is None:
            length, endless = streams.length_of(x)
        else:
            length, endless = -(-self.rows // self._batch_size), False
        if endless and steps is None:
            raise ValueError("This data set never ends. Pass `steps`, or leave out its `repeat()`.")
        if length is None:
            self.repeats = steps is not None
            return steps
        # Data that ends is read whole, or as far as `fit` got.
        self._epoch = None
        return min(length, steps or length)

    def _raw(self) -> Iterable[object]:
        """The batches as their source gives them, with no limit on their number."""
        if self._distributed:
            return self.inputs
        if is_stream(self.inputs):
            return map(self._arranged, streams.one_pass(self.inputs))
        data, size = (self.inputs, self._y, self._weight), self._batch_size
        packed = keras.utils.pack_x_y_sample_weight(*data)
        leaves = keras.tree.flatten(packed)
        if all(isinstance(leaf, tf.Tensor | tf.Variable) for leaf in leaves):
            # Keras' adapter would go through NumPy, and so lose the gradient.
            return (
                keras.tree.map_structure(lambda leaf, i=start: leaf[i : i + size], packed)
                for start in itertools.count(0, size)
            )
        if any(isinstance(leaf, tf.RaggedTensor) for leaf in leaves):
            return tf.data.Dataset.from_tensor_slices(packed).batch(size)
        batches = _private.numpy_batches(data, size) if self.count else []
        return batches if self._y is None else _unrounded(batches, self._y, size)

    def _reach(self, batch: object) -> int:
        """How many batches to go through, given one of them."""
        count = self.count or 0
        if not self._epoch:
            return count
        return min(count, max(2 * self._epoch, _MOST_BYTES_PASSED // batch_bytes(batch)))

    def cut_to_one_pass(self) -> None:
        """Finds where a repeating stream starts again, so that later passes stop there.

        A distributed data set is left whole, since its workers must all read equally far.
        """
        if not self.repeats or self._distributed:
            return
        rounds, reach = Rounds(), 0
        for done, batch in enumerate(self._raw(), 1):
            rounds.add(batch)
            reach = reach or self._reach(batch)
            if done == reach:
                break
        self._pass_rows = rounds.length()
        self.repeats = self._pass_rows is None

    def _one_pass(self, batches: Iterator[object], left: int) -> Iterator[object]:
        for batch in batches:
            yield first_rows(batch, left) if left < rows_in(batch) else batch
            if (left := left - rows_in(batch)) <= 0:
                return

    def _thinned(self, batches: Iterator[object], epoch: int) -> Iterator[object]:
        """Picks the same random batches on each pass. A fixed stride could always miss some."""
        chosen, last = None, 0
        for place, batch in enumerate(batches):
            if chosen is None:
                reach = self._reach(batch)
                size = min(reach, batches_to_keep(epoch, batch))
                chosen = set(random.Random(0).sample(range(reach), size))
                last = max(chosen)
            if place in chosen:
                yield batch
            if place == last:
                return

    def __iter__(self) -> Iterator[Batch]:
        batches: Iterator[object] = itertools.islice(self._raw(), self.count)
        if self._pass_rows:
            batches = self._one_pass(batches, self._pass_rows)
        elif self._epoch and not isinstance(self.inputs, Spool):
            batches = self._thinned(batches, self._epoch)
        if self._distributed:
            batches = itertools.chain.from_iterable(map(_local_batches, batches))
        for batch in map(keras.utils.unpack_x_y_sample_weight, batches):
            self.weighted |= batch[2] is not None
            batch = keras.tree.map_structure(_as_tensor, batch)
            yield backend.to_tf(preprocess(self._model, batch)) if self._preprocesses else batch
