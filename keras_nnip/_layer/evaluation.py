"""Where a distribution gets its error bars: from a head's call, or from finished tensors.

Each `Source` gives *parts*, which have values for each row, and *tables*, which are blocks of the
head's state. The part "gp" is the first GP's moments. "novelty" and "predictive" are computed from
it, and "normal" is the Normal's moments, which come with "predictive". "row" counts the positions.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import keras
import tensorflow as tf

from keras_nnip._conformal.lookup import Condition
from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.rounding import outer_bounds
from keras_nnip._core.rows import Query, each_column
from keras_nnip._format.stamp import Stamp
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Moments
from keras_nnip._graph.reading import Reading
from keras_nnip._inference.prediction import CLASS_MOMENTS, ROW_BLOCKS, VARIANCES, Part, compute
from keras_nnip._layer import from_weights
from keras_nnip._layer.state import LazyBlocks, Snapshot, Vectors
from keras_nnip._layer.status import Freshness, Status
from keras_nnip._private import Phase

# The blocks, and the bounds, that a distribution keeps, since its decisions depend on them.
TABLES = (
    *("reference", "correlation", "estimates", "conformal", "alarms"),
    *("tracking", "tracked_groups", "bounds"),
)
_Result = TypeVar("_Result")


class Serving(NamedTuple):
    """How an export computes. It holds the head's state as constants."""

    usual: Arithmetic
    fallback: Arithmetic = Arithmetic.FLOAT64  # where calibration found float32 too coarse
    basic_ops: bool = False  # whether the runtime lacks special functions, such as `erf`


@dataclass(frozen=True, eq=False)
class Computed:
    """What is left of an `Evaluation` once its distribution has left a graph, or was pickled."""

    parts: dict[str, Part]
    tables: dict[str, tf.Tensor]
    status: tf.Tensor

    def part(self, name: str) -> Part:
        return self.parts[name]

    def table(self, name: str) -> tf.Tensor:
        return self.tables[name]

    def status_when_asked(self) -> Status:
        """A graph that is handed a distribution cannot raise, and gets NaN instead."""
        return Status.READY if tf.is_symbolic_tensor(self.status) else Status(int(self.status))


@dataclass(frozen=True, eq=False)
class Batched:
    """The batches of a `predict`, which may not have computed their parts yet."""

    batches: Sequence["Evaluation | Computed"]
    status = property(lambda self: self.batches[0].status)

    def part(self, name: str) -> Part:
        parts = (batch.part(name) for batch in self.batches)
        return tf.nest.map_structure(lambda *each: tf.concat(each, 0), *parts)

    def table(self, name: str) -> tf.Tensor:
        return self.batches[0].table(name)

    def status_when_asked(self) -> Status:
        return Status.READY


@functools.lru_cache(maxsize=256)
def _traced(
    part: str,
    setup: Setup,
    arithmetic: Arithmetic,
    sizes: tuple[tuple[str, int], ...],
    widths: tuple[int | None, ...],
    dtype: tf.DType,
) -> Callable[..., Part]:
    """`compute` as a graph, which heads of one shape share.

    Its arguments are flat, which makes a call quicker: the blocks' vectors, of these `sizes`, and
    then the columns of `Query` and of `Moments`, of these `widths`. An absent one's is None.
    """

    def function(*flat: tf.Tensor) -> Part:
        tensors = iter(flat)
        blocks = LazyBlocks(setup, {name: next(tensors) for name, _ in sizes}, arithmetic.dtype)
        query_widths = widths[: len(Query._fields)]
        rows = Query._make(None if width is None else next(tensors) for width in query_widths)
        gp = dict(zip(Moments._fields, tensors, strict=False))
        return compute(part, setup, blocks, arithmetic, rows, gp)

    signature = [tf.TensorSpec([size], tf.float64) for _, size in sizes]
    signature += [tf.TensorSpec([None, width], dtype) for width in widths if width is not None]
    with tf.init_scope():
        return tf.function(function, autograph=False).get_concrete_function(*signature)


def _once(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Remembers a result, unless it was made in a loop or a branch, outside which it is useless."""

    @functools.wraps(method)
    def remembered(self: "Evaluation", *args: str) -> _Result:
        if (key := (method.__name__, *args)) in self._known:
            return self._known[key]
        value = method(self, *args)
        if tf.compat.v1.get_default_graph() is self._graph:
            self._known[key] = value
        return value

    return remembered


class Evaluation:
    """One call of a head. It computes each part when that is first asked for."""

    def __init__(
        self,
        freshness: Freshness,
        setup: Setup,
        reading: Reading,
        models: Sequence[keras.Layer],
        phase: Phase = Phase.CALL,
        status: Status | None = None,  # READY if the caller checks the head, and traces anew for it
        serving: Serving | None = None,
        snapshot: Snapshot | None = None,  # in place of the head's present state
    ) -> None:
        self.freshness, self.setup = freshness, setup
        self.reading, self.training = reading, status is Status.TRAINING
        self._models, self._phase, self._serving = models, phase, serving
        self._graph, self._known = tf.compat.v1.get_default_graph(), dict[tuple[str, ...], Any]()
        # With None, a graph finds it out as it runs.
        self._status = Status.IN_FIT if phase is Phase.FIT else status
        if self._status is None and tf.executing_eagerly():
            self._status = from_weights.refreshed(freshness, models, setup)
        # A graph also reads the state as it runs, so that it follows later calibrations.
        reads = snapshot is None and (tf.executing_eagerly() or serving)
        self._snapshot = freshness.state.now() if reads else snapshot

    def as_ready(
        self, serving: Serving | None = None, snapshot: Snapshot | None = None
    ) -> "Evaluation":
        """The same call, for a head that is known to be ready and so is not checked."""
        status = Status.TRAINING if self.training else Status.READY
        call = self.freshness, self.setup, self.reading, self._models
        return Evaluation(*call, status=status, serving=serving, snapshot=snapshot)

    @property
    def status(self) -> tf.Tensor:
        return self._status_in_graph() if self._status is None else tf.constant(int(self._status))

    @_once
    def _status_in_graph(self) -> tf.Tensor:
        scoring = self._phase is Phase.TEST
        return self.freshness.status_in_graph(self._models, self._stamp(), thorough=scoring)

    def status_when_asked(self) -> Status:
        """The status as an error bar is asked for, which in a graph is as that is traced."""
        if self._phase is Phase.TEST:
            return self.freshness.note_scoring(self._models)
        if self._status is not None:
            return self._status
        return from_weights.refreshed(self.freshness, self._models, self.setup)

    def table(self, name: str) -> tf.Tensor:
        if name == "bounds":
            bounds = outer_bounds(self.setup.support, self.reading.mean.dtype)
            with tf.init_scope():
                return tf.constant(bounds, tf.float64)
        vectors = self._vectors()
        return vectors[name] if name in vectors else tf.zeros([0], tf.float64)

    def part(self, name: str) -> Part:
        """The part's tensors, each in the mean's shape or with 1 on the last axis."""
        mean, is_classifier = self.reading.mean, self.setup.likelihood.takes_logits
        if name == "row":
            return {"positions": self.reading.positions()} if mean.shape.rank > 2 else {}
        moments = CLASS_MOMENTS if is_classifier else VARIANCES
        if name == "normal":
            flat = self._flat_part("gp" if self._is_ready() is False else "predictive")
            flat = {key: flat[key] for key in moments}
        elif name == "predictive" and is_classifier and self._logits_suffice():
            flat = self._flat_part("logits")
        else:
            flat = {key: v for key, v in self._flat_part(name).items() if key not in moments}
        if mean.shape.rank == 2:
            return flat
        return {
            key: tf.reshape(value, tf.concat([tf.shape(mean)[:-1], value.shape[-1:]], 0))
            for key, value in flat.items()
        }

    def _logits_suffice(self) -> bool:
        """Whether to skip a classifier's moments, which cost much. A graph prunes them itself."""
        has_moments = ("_flat_part", "predictive") in self._known
        return tf.executing_eagerly() and self._is_ready() is True and not has_moments

    @_once
    def _flat_part(self, name: str) -> Part:
        """The part with one row for each position. Without error bars, it has stand-ins."""
        ready = self._is_ready()
        if ready is False and name != "predictive":
            zeros = tf.zeros_like(tf.reshape(self.reading.mean[..., :1], [-1, 1]))
            keys = Moments._fields if name == "gp" else ["novelty"]
            return {key: zeros + self._stand_in(name, key) for key in keys}
        gp, rows = {} if name == "gp" else self._flat_part("gp"), self._rows()
        if ready is True:
            return self._computed(name, rows, gp)
        if gp:  # Its NaN must not reach the network's gradient.
            rows = each_column(lambda v: tf.where(ready, v, tf.stop_gradient(v)), rows)
        return {
            key: tf.where(ready, value, tf.constant(self._stand_in(name, key), value.dtype))
            for key, value in self._computed(name, rows, gp).items()
        }

    def _stand_in(self, part: str, key: str) -> float:
        """A value without error bars: NaN, or for a loss in Keras' steps a variance of 1."""
        if self._phase in (Phase.FIT, Phase.TEST) and (part == "gp" or key in VARIANCES):
            return 1.0 if key in ("noise", "temperature") else 0.0
        return math.nan

    def _computed(self, name: str, rows: Query, gp: Part) -> Part:
        """The part in float32 if calibration found that fine enough, and else in the fallback."""
        run = functools.partial(self._run, name, self._vectors(), rows, gp)
        usual, fallback, _ = self._serving or Serving(Arithmetic.float32_here())
        if isinstance(suffices := self._float32_suffices(), bool):
            return run(usual if suffices else fallback)
        return tf.cond(suffices, lambda: run(usual), lambda: run(fallback))

    def _run(
        self, name: str, vectors: Vectors, rows: Query, gp: Part, arithmetic: Arithmetic
    ) -> Part:
        """Calls `compute`: directly for an export, and else through its shared graph."""
        if self._serving:
            blocks = LazyBlocks(self.setup, vectors, arithmetic.dtype)
            return compute(name, self.setup, blocks, arithmetic, rows, gp)
        read = {block: vectors[block] for block in ROW_BLOCKS if block in vectors}
        per_row = [*rows, *(gp[field] for field in Moments._fields if gp)]
        sizes = tuple((block, vector.shape[0]) for block, vector in read.items())
        widths = tuple(None if tensor is None else tensor.shape[1] for tensor in per_row)
        function = _traced(name, self.setup, arithmetic, sizes, widths, rows.mean.dtype)
        part = function(*read.values(), *(tensor for tensor in per_row if tensor is not None))
        for value in () if tf.executing_eagerly() else part.values():
            value.set_shape([rows.mean.shape[0], None])
        return part

    @_once
    def _vectors(self) -> Vectors:
        return self._snapshot.vectors if self._snapshot else self.freshness.state.served()

    @_once
    def _stamp(self) -> Stamp:
        return self.freshness.state.stamp_packing.unpack(self._vectors()["stamp"])

    @_once
    def _rows(self) -> Query:
        return self.reading.query()

    def _is_ready(self) -> Condition:
        """Whether the head has error bars to give."""
        return (self.status if self._status is None else self._status) == int(Status.READY)

    def _float32_suffices(self) -> Condition:
        """Whether float32 is fine enough. A graph that follows calibrations asks as it runs."""
        # A user's kernel has no guard against TF32.
        if self.reading.mean.dtype == tf.float64 or self.setup.family.profile is None:
            return False
        if self._snapshot or self._status is Status.READY:
            return bool((self._snapshot or self.freshness.state.now()).stamp.float32_suffices)
        return self._stamp().float32_suffices


Source: TypeAlias = Evaluation | Computed | Batched
