"""Computes the parts of one call's distribution, each when it is first asked for."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import Product, product_for_this_machine
from keras_nnip._core.rows import Query
from keras_nnip._gp.process import Moments
from keras_nnip._graph.reading import Reading
from keras_nnip._inference.prediction import PARTS, ROW_BLOCKS, Part
from keras_nnip._inference.schema import Stamp
from keras_nnip._layer.state import LazyBlocks, State
from keras_nnip._likelihoods.protocol import Setup

FLOAT32_TOLERANCE = 1e-3
# A variance of 1, for a head that has no error bars to give.
_CONSTANT = {"noise": 1.0, "temperature": 1.0}
# What the distribution keeps of the part "normal". The other parts read all of it.
_KEPT = ("epistemic", "noise", "temperature")


class Arithmetic(NamedTuple):
    dtype: tf.DType | None = None  # with None, float32 where calibration found that it suffices
    product: Product | None = None  # for float32; with None, what suits this machine
    settled: bool = True  # the precision is chosen as a graph is traced, and not as it runs
    frozen: bool = False  # the state as constants: for export


def float32_suffices(stamp: Stamp) -> Any:
    return (stamp.float32_error > 0) & (stamp.float32_error < FLOAT32_TOLERANCE)


def _cast(structure: Any, dtype: tf.DType) -> Any:
    return tf.nest.map_structure(lambda tensor: tf.cast(tensor, dtype), structure)


def _compute(
    name: str,
    setup: Setup,
    blocks: Blocks,
    dtype: tf.DType,
    product: Product,
    rows: Query,
    normal: Part,
) -> Part:
    moments = Moments(**_cast(normal, dtype)) if normal else None
    return _cast(PARTS[name](setup, blocks, _cast(rows, dtype), moments, product), rows.mean.dtype)


@lru_cache(maxsize=256)
def _compiled(name: str, setup: Setup, dtype: tf.DType, product: Product, specs: Any) -> Any:
    """Heads of one shape share it. That saves tracing, and eagerly the cost of each op."""
    blocks, fields, given = specs

    def function(*flat: tf.Tensor) -> Part:
        vectors = dict(zip(dict(blocks), flat, strict=False))
        rows, normal = flat[len(blocks) :][:3], flat[len(blocks) + 3 :]
        normal_part = dict(zip(Moments._fields, normal, strict=False))
        lazy = LazyBlocks(setup, vectors, dtype)
        return _compute(name, setup, lazy, dtype, product, Query(*rows), normal_part)

    signature = [tf.TensorSpec([size], tf.float64) for _, size in blocks]
    signature += [tf.TensorSpec([None, width], given) for width in fields]
    with tf.init_scope():
        return tf.function(function, autograph=False).get_concrete_function(*signature)


class Evaluation:
    def __init__(
        self,
        setup: Setup,
        state: State,
        reading: Reading,
        usable: Callable[[], Any],
        arithmetic: Arithmetic,
    ) -> None:
        self._setup, self._state, self._reading = setup, state, reading
        self._usable, self._arithmetic = usable, arithmetic
        self._graph = tf.compat.v1.get_default_graph()
        self._known: dict[str, Any] = {}
        # A graph reads the state as it runs, so that it follows later calibrations.
        self._snapshot = state.now() if tf.executing_eagerly() or arithmetic.frozen else None

    def _once(self, key: str, compute: Callable[[], Any]) -> Any:
        if key in self._known:
            return self._known[key]
        value = compute()
        # What is made in a loop's body or a branch cannot be used outside it.
        if tf.compat.v1.get_default_graph() is self._graph:
            self._known[key] = value
        return value

    def _vectors(self) -> Mapping[str, tf.Tensor]:
        return (
            self._snapshot.vectors if self._snapshot else self._once("state", self._state.read_all)
        )

    def table(self, name: str) -> tf.Tensor:
        vectors = self._vectors()
        return vectors[name] if name in vectors else tf.zeros([0], tf.float64)

    def part(self, name: str) -> Part:
        """In the mean's shape, or with 1 on the last axis."""
        flat, mean = self._flat(name), self._reading.mean
        flat = {key: flat[key] for key in _KEPT} if name == "normal" else flat
        if mean.shape.rank == 2:
            return flat
        return {
            key: tf.reshape(value, tf.concat([tf.shape(mean)[:-1], value.shape[-1:]], 0))
            for key, value in flat.items()
        }

    def _flat(self, name: str) -> Part:
        return self._once(name, lambda: self._or_constant(name))

    def _or_constant(self, name: str) -> Part:
        usable = True if name == "predictive" else self._once("usable", self._usable)
        if usable is False:
            zeros = tf.zeros_like(tf.reshape(self._reading.mean[..., :1], [-1, 1]))
            keys = Moments._fields if name == "normal" else ["novelty"]
            return {key: zeros + _CONSTANT.get(key, 0.0) for key in keys}
        part = self._in_chosen_precision(name)
        if usable is True:
            return part
        return {
            key: tf.where(usable, value, tf.constant(_CONSTANT.get(key, 0.0), value.dtype))
            for key, value in part.items()
        }

    def _in_chosen_precision(self, name: str) -> Part:
        rows = self._once("query", self._reading.query)
        normal, vectors = {} if name == "normal" else self._flat("normal"), self._vectors()

        def run(dtype: tf.DType) -> Part:
            return self._run(name, dtype, vectors, rows, normal)

        if self._arithmetic.dtype:
            return run(self._arithmetic.dtype)
        # A user's kernel has no guard against TF32.
        if rows.mean.dtype == tf.float64 or self._setup.family.profile is None:
            return run(tf.float64)
        if self._snapshot or self._arithmetic.settled:
            stamp = (self._snapshot or self._state.now()).stamp
            return run(tf.float32 if float32_suffices(stamp) else tf.float64)
        suffices = float32_suffices(self._state.stamp_in_graph())
        return tf.cond(suffices, lambda: run(tf.float32), lambda: run(tf.float64))

    def _run(
        self,
        name: str,
        dtype: tf.DType,
        vectors: Mapping[str, tf.Tensor],
        rows: Query,
        normal: Part,
    ) -> Part:
        setup, product = self._setup, tf.matmul
        if dtype == tf.float32:
            product = self._arithmetic.product or product_for_this_machine()
        if self._arithmetic.frozen:
            blocks: Blocks = LazyBlocks(setup, vectors, dtype)
            return _compute(name, setup, blocks, dtype, product, rows, normal)
        read = {block: vectors[block] for block in ROW_BLOCKS if block in vectors}
        per_row = [*rows, *(normal[field] for field in Moments._fields if normal)]
        sizes = tuple((block, vector.shape[0]) for block, vector in read.items())
        specs = sizes, tuple(tensor.shape[1] for tensor in per_row), rows.mean.dtype
        part = _compiled(name, setup, dtype, product, specs)(*read.values(), *per_row)
        for value in () if tf.executing_eagerly() else part.values():
            value.set_shape([rows.mean.shape[0], None])
        return part
