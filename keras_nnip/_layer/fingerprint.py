"""What a calibration belongs to: hashes of the weights and the vocabularies, and a probe."""

import math
import zlib
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._core.devices import is_on_host
from keras_nnip._core.graphs import in_graph
from keras_nnip._format.stamp import PROBE_ROWS, Stamp
from keras_nnip._gp.problem import Setup
from keras_nnip._graph.probe import quietly
from keras_nnip._graph.reading import NetworkView, network_weights

_ORDERED_ENTRIES = 1024
_GLANCED_ENTRIES = 1024
_MODULUS = 2**52  # what a float64 holds exactly
# How far the outputs may move: in full precision, and in half precision or under a GPU's TF32.
_PROBE_TOLERANCES = 1e-3, 0.03
_TABLE_HASHES: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


def _hash_on_device(value: tf.Tensor) -> tf.Tensor:
    """Integer sums are exact, so the result is the same on every device."""
    # In int64, since TensorFlow sums and reshapes int32 in the host's memory.
    bits = tf.cast(tf.bitcast(tf.cast(value, tf.float32), tf.int32), tf.int64)
    # A plain sum misses swapped rows and columns, and pairs of flipped signs.
    row_sums = tf.reshape(tf.reduce_sum(bits, list(range(1, bits.shape.rank))), [-1])
    row_sums = (row_sums + 2**31) % 2**32 - 2**31  # They wrap round as int32 does.
    entries = tf.concat([tf.reshape(bits, [-1])[:_ORDERED_ENTRIES], row_sums], 0)
    return tf.reduce_sum(entries * tf.range(1, entries.shape[0] + 1, dtype=tf.int64))


def _hashes_on_device(*values: tf.Tensor) -> tf.Tensor:
    return tf.stack(list(map(_hash_on_device, values)))


def _hash_on_host(value: tf.Tensor) -> int:
    """The same number, with no graph to trace and no copy."""
    bits = np.asarray(value, np.float32).view(np.int32)
    row_sums = bits.sum(tuple(range(1, bits.ndim)), np.int32).ravel()
    entries = np.concatenate([bits.ravel()[:_ORDERED_ENTRIES], row_sums], dtype=np.int64)
    return int(entries @ np.arange(1, len(entries) + 1))


def _hashes(values: list[tf.Tensor]) -> list[Any]:
    if not tf.executing_eagerly():
        return list(map(_hash_on_device, values))
    if all(map(is_on_host, values)):
        return list(map(_hash_on_host, values))
    # One graph for all of a network's weights, so that only their hashes leave the device.
    return in_graph(_hashes_on_device, tuple(values)).numpy().tolist()


def _values(model: keras.Layer) -> list[Any]:
    with _private.uncast_weights():
        weights = _private.effective_weights(model, network_weights(model))
        values = [w.value if isinstance(w, keras.Variable) else w for w in weights]
        values = backend.readable([*values, *backend.buffers(model)])
        return [v if isinstance(v, np.ndarray) else tf.convert_to_tensor(v) for v in values]


def glance(model: keras.Layer) -> tf.Tensor:
    """The sum of the bits of some entries from all over each weight. Training changes it.

    It takes a few ops, where `checksum` costs a graph as much as a small network does.
    """
    parts = [tf.zeros([0])]
    for value in _values(model):
        # An odd stride visits every column of the usual widths.
        flat, stride = tf.reshape(value, [-1]), math.prod(value.shape) // _GLANCED_ENTRIES | 1
        parts.append(tf.cast(flat[::stride] if stride > 1 else flat, tf.float32))
    # These are whole numbers, so the sum is the same in any order and on any device.
    return tf.reduce_sum(tf.cast(tf.bitcast(tf.concat(parts, 0), tf.int32), tf.float64))


def checksum(model: keras.Layer, ordered: Any = 1) -> Any:
    """With `ordered`, each weight counts by its place among those of its shape."""
    values = _values(model)
    places, total = Counter[Any](), 0
    for value, found in zip(values, _hashes(values), strict=True):
        total += (1 + 2 * places[tuple(value.shape)] * ordered) * found
        places[tuple(value.shape)] += 1
    return total % _MODULUS


def _hash_of_table(table: tf.lookup.StaticHashTable) -> int:
    """Its entries come in any order. It never changes: `adapt` makes a new one."""
    if table not in _TABLE_HASHES and table.size():
        keys, values = table.export()
        left, right = (np.asarray(tf.fingerprint(part)).view("<u8") for part in (keys, values))
        # Keras' files lose an empty word at the end of a vocabulary.
        counted = np.asarray(keys != "") if keys.dtype == tf.string else slice(None)
        _TABLE_HASHES[table] = int(np.sum((left * (right | np.uint64(1)))[counted]))
    return _TABLE_HASHES.get(table, 0)


def lookups(model: keras.Layer) -> tuple[int, int]:
    """How many vocabularies and sets of bins it has, which are no weights, and their hash."""
    hashes = [
        _hash_of_table(part)
        if isinstance(part, tf.lookup.StaticHashTable)
        else zlib.crc32(np.asarray(part, np.float32).tobytes())
        for part in _private.adapted_parts(model)
    ]
    return len(hashes), sum((2 * i + 1) * each for i, each in enumerate(hashes)) % _MODULUS


def matches(stamp: Stamp, model: keras.Layer) -> bool:
    """With another number of lookups it is a cut or an extension, such as one that takes ids."""
    if checksum(model, int(stamp.ordered)) != stamp.checksum:
        return False
    count, found = lookups(model)
    return bool(count != stamp.lookups[0] or found == stamp.lookups[1])


def _probed_layers(view: NetworkView) -> list[keras.Layer]:
    operations = [view.readout, *(node.operation for node in view.wiring.graph.nodes)]
    return [layer for operation in operations for layer in _private.all_layers(operation)]


def probed_attributes(view: NetworkView) -> list[Any]:
    """The plain attributes of the layers that `probe` runs. Its verdict holds while they do."""
    return [
        value
        for layer in _probed_layers(view)
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    ]


def probe(view: NetworkView, setup: Setup, inputs: Any) -> np.ndarray:
    """The network on fixed inputs, or zeros if it is random or fails; the kernel; the method."""
    inputs = tf.convert_to_tensor(inputs)
    runs = quietly(lambda: [view.run(inputs, setup.likelihood)[1] for _ in range(2)])
    mean, again = np.nan_to_num(runs or [[0], [1]], posinf=0, neginf=0)
    if not np.allclose(mean, again, rtol=1e-3):
        mean = np.zeros((PROBE_ROWS, 1))
    signed = mean @ np.linspace(1, 2, mean.shape[1])
    points = tf.constant([[0.0], [0.3], [1.0], [3.0]], tf.float64)
    kernel = setup.family.at(tf.constant(setup.family.usual_length, tf.float64))
    values = np.ravel(kernel.matrix(points[:1], points[1:]))
    return np.r_[signed, np.abs(mean).sum(1), values, setup.method == "weights"]


def _is_coarse(dtype: str) -> bool:
    return "float16" in dtype or "_from_" in dtype  # The second is a quantised layer's policy.


def is_precise(view: NetworkView) -> bool:
    """Whether `probe` runs in full precision: by its layers' dtypes, and by a trial product."""
    dtypes = [layer.dtype_policy.name for layer in _probed_layers(view)]
    dtypes += [tensor.dtype for node in view.wiring.graph.nodes for tensor in node.outputs]
    square = tf.random.stateless_normal([64, 64], (0, 6))
    exact = np.asarray(square, float) @ np.asarray(square, float)
    product = backend.run(lambda native: native @ native, square)
    return not any(map(_is_coarse, dtypes)) and np.allclose(product, exact, 0, 1e-4)


def probes_agree(stored: np.ndarray, found: np.ndarray, precise: bool) -> bool:
    (old, old_rest), (new, new_rest) = (np.split(p, [2 * PROBE_ROWS]) for p in (stored, found))
    same_network = np.linalg.norm(old - new) <= _PROBE_TOLERANCES[not precise] * np.linalg.norm(old)
    same_kernel = np.allclose(old_rest, new_rest, 1e-6, 1e-9)
    return bool((same_network or not old.any()) and (same_kernel or not old_rest.any()))
