"""What a calibration belongs to: hashes of the weights, vocabularies and settings, and a probe.

Each must come out the same after a save, in a model that is built again, and in a later Keras.
"""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._conformal.lookup import Condition
from keras_nnip._core.devices import is_on_host
from keras_nnip._core.graphs import in_graph
from keras_nnip._core.types import Array
from keras_nnip._format.stamp import PROBE_ROWS, Stamp
from keras_nnip._gp.problem import Setup
from keras_nnip._graph.probe import quietly
from keras_nnip._graph.reading import NetworkView, network_weights
from keras_nnip._graph.sources import is_stock
from keras_nnip._graph.wiring import Wiring

_ENTRIES = 1024  # how many of a weight's entries `checksum` takes in order, and `glance` samples
_MODULUS = 2**52  # what a float64 holds exactly
# How far the outputs may move: in full precision, and in half precision or under a GPU's TF32.
_PROBE_TOLERANCES = 1e-3, 0.03
_TABLE_HASHES: WeakKeyDictionary[tf.lookup.StaticHashTable, int] = WeakKeyDictionary()
# The attributes of Keras' layers that count. They are named, so that a dropout rate does not.
_SETTINGS = {
    *("scale", "offset", "input_mean", "input_variance", "invert", "epsilon"),
    *("activation", "recurrent_activation", "negative_slope", "max_value", "threshold", "alpha"),
    *("strides", "dilation_rate", "padding", "pool_size", "keepdims", "cropping", "dims", "size"),
    *("height", "width", "interpolation", "crop_to_aspect_ratio", "pad_to_aspect_ratio"),
    *("go_backwards", "merge_mode", "mask_value", "mask_zero", "output_mode", "salt"),
}


def _hash_on_device(value: tf.Tensor) -> tf.Tensor:
    """A hash of one weight. Its integer sums are exact, so it is the same on every device."""
    # In int64, since TensorFlow sums and reshapes int32 in the host's memory.
    bits = tf.cast(tf.bitcast(tf.cast(value, tf.float32), tf.int32), tf.int64)
    # A plain sum misses swapped rows and columns, and pairs of flipped signs.
    row_sums = tf.reshape(tf.reduce_sum(bits, list(range(1, bits.shape.rank))), [-1])
    row_sums = (row_sums + 2**31) % 2**32 - 2**31  # They wrap round as int32 does.
    entries = tf.concat([tf.reshape(bits, [-1])[:_ENTRIES], row_sums], 0)
    return tf.reduce_sum(entries * tf.range(1, entries.shape[0] + 1, dtype=tf.int64))


def _hashes_on_device(*values: tf.Tensor) -> tf.Tensor:
    return tf.stack(list(map(_hash_on_device, values)))


def _hash_on_host(value: tf.Tensor) -> int:
    """`_hash_on_device` in NumPy, which needs no graph to be traced and no copy."""
    bits = np.asarray(value, np.float32).view(np.int32)
    row_sums = bits.sum(tuple(range(1, bits.ndim)), np.int32).ravel()
    entries = np.concatenate([bits.ravel()[:_ENTRIES], row_sums], dtype=np.int64)
    return int(entries @ np.arange(1, len(entries) + 1))


def _hashes(values: list[Array]) -> list[tf.Tensor]:
    if not tf.executing_eagerly():
        return list(map(_hash_on_device, values))
    if all(map(is_on_host, values)):
        return list(map(_hash_on_host, values))
    # One graph for all of a network's weights, so that only their hashes leave the device.
    return in_graph(_hashes_on_device, tuple(values)).numpy().tolist()


def _values(model: keras.Layer) -> list[Array]:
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
        flat, stride = tf.reshape(value, [-1]), math.prod(value.shape) // _ENTRIES | 1
        parts.append(tf.cast(flat[::stride] if stride > 1 else flat, tf.float32))
    # These are whole numbers, so the sum is the same in any order and on any device.
    return tf.reduce_sum(tf.cast(tf.bitcast(tf.concat(parts, 0), tf.int32), tf.float64))


def checksum(model: keras.Layer, ordered: int | tf.Tensor = 1) -> int | tf.Tensor:
    """A hash of all weights. With `ordered`, each counts by its place among those of its shape."""
    values = _values(model)
    places, total = Counter[tuple[int, ...]](), 0
    for value, found in zip(values, _hashes(values), strict=True):
        total += (1 + 2 * places[tuple(value.shape)] * ordered) * found
        places[tuple(value.shape)] += 1
    return total % _MODULUS


def _hash_of_table(table: tf.lookup.StaticHashTable) -> int:
    """A hash of a vocabulary in any order. It is kept, since `adapt` makes a new table."""
    if table not in _TABLE_HASHES and table.size():
        keys, values = table.export()
        left, right = (np.asarray(tf.fingerprint(part)).view("<u8") for part in (keys, values))
        # Keras' files lose an empty word at the end of a vocabulary.
        counted = np.asarray(keys != "") if keys.dtype == tf.string else slice(None)
        _TABLE_HASHES[table] = int(np.sum((left * (right | np.uint64(1)))[counted]))
    return _TABLE_HASHES.get(table, 0)


def lookups(model: keras.Layer) -> tuple[int, int]:
    """The number and the hash of the model's vocabularies and bins, which are no weights."""
    hashes = [
        _hash_of_table(part)
        if isinstance(part, tf.lookup.StaticHashTable)
        else zlib.crc32(np.asarray(part, np.float32).tobytes())
        for part in _private.adapted_parts(model)
    ]
    return len(hashes), sum((2 * i + 1) * each for i, each in enumerate(hashes)) % _MODULUS


def matches(stamp: Stamp, model: keras.Layer) -> bool:
    """Whether the model has the stamp's weights and lookups.

    A model with another number of lookups is a cut or an extension of the calibrated one, such as
    one that takes ids. Then only the weights count.
    """
    if checksum(model, int(stamp.ordered)) != stamp.checksum:
        return False
    count, found = lookups(model)
    return bool(count != stamp.lookups[0] or found == stamp.lookups[1])


def _setting_bytes(value: object) -> bytes | None:
    """A setting as bytes. None if it is no constant, or is off, as a later Keras' new ones are."""
    if callable(value):
        # A file keeps only a function's name, which may be another for one of Keras' own.
        name = getattr(value, "__name__", "linear")
        value = getattr(getattr(keras.activations, name, None), "__name__", name)
    if isinstance(value, str):
        return None if value == "linear" else value.encode()
    # Keras 3.6's weights are no `keras.Variable`.
    if value is not None and value is not False and not hasattr(value, "assign"):
        with suppress(TypeError, ValueError):
            return np.asarray(backend.readable(value), np.float32).tobytes()
    return None


def _is_augmentation(layer: keras.Layer) -> bool:
    return "preprocessing" in type(layer).__module__ and "seed" in vars(layer)


def _described(operations: Iterable[keras.Operation]) -> Iterator[bytes]:
    """Yields the kind and the settings of each operation that has any."""
    for operation in operations:
        if not isinstance(operation, keras.Layer):
            named = [("", constant) for constant in _private.constants_of(operation)]
        elif is_stock(operation) and not _is_augmentation(operation):
            named = [
                (name, getattr(operation, name)) for name in sorted(_SETTINGS & {*vars(operation)})
            ]
        else:
            continue
        found = [
            name.encode() + data for name, v in named if (data := _setting_bytes(v)) is not None
        ]
        # A global pooling has no setting but its kind.
        if found or "keepdims" in dict(named):
            yield type(operation).__name__.encode() + b"".join(found)


def _hash_of_settings(described: Iterable[bytes]) -> int:
    """The hash is never 0, which in a stamp stands for settings that are not known."""
    return 1 + zlib.crc32(b"".join(described))


def settings(model: keras.Layer, wiring: Wiring) -> list[int]:
    """The hash of the settings behind the head; and the number and the hash of the rest.

    The rest may come first, as in a nested or subclassed model, or may have no part in the answer.
    """
    behind = [inner for outer in wiring.upstream for inner in _private.all_operations(outer)]
    known = set(map(id, behind))
    rest = sorted(_described(op for op in _private.all_operations(model) if id(op) not in known))
    return [_hash_of_settings(_described(behind)), len(rest), _hash_of_settings(rest)]


def settings_agree(stamp: Stamp, model: keras.Layer, wiring: Wiring) -> Condition:
    """Whether the model's layers have the stamp's settings, as far as those are known."""
    (behind, count, rest), stored = settings(model, wiring), stamp.settings
    # As in `matches`, another number of lookups means a cut or an extension of the model.
    unknown = (stored[0] == 0) | (stamp.lookups[0] != len(_private.adapted_parts(model)))
    return unknown | ((stored[0] == behind) & ((stored[1] != count) | (stored[2] == rest)))


def _probed_layers(view: NetworkView) -> list[keras.Layer]:
    operations = [view.readout, *(node.operation for node in view.wiring.graph.nodes)]
    return [layer for operation in operations for layer in _private.all_layers(operation)]


def probed_attributes(view: NetworkView) -> list[int | float | str]:
    """The plain attributes of the layers that `probe` runs. Its verdict holds while they do."""
    return [
        value
        for layer in _probed_layers(view)
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    ]


def probe(view: NetworkView, setup: Setup, inputs: Array) -> np.ndarray:
    """What the network and the kernel compute from fixed inputs, and a flag for "weights".

    A network that is random, or fails on these inputs, gives zeros.
    """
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
