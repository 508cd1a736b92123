"""Where a distribution gets all but its mean: from a head's call, or from finished tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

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
# A variance of 1, for the losses in Keras' steps while a head has no error bars.
_CONSTANT = {"noise": 1.0, "temperature": 1.0}
_QUERY = len(Query._fields)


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
        """A graph that is handed a distribution gets its NaN."""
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
def _traced(part: str, setup: Setup, arithmetic: Arithmetic, specs: Any) -> Any:
    """`compute` as a graph, which heads of one shape share. Flat arguments are quick to pass."""
    sizes, widths, dtype = specs

    def function(*flat: tf.Tensor) -> Part:
        blocks = LazyBlocks(setup, dict(zip(dict(sizes), flat, strict=False)), arithmetic.dtype)
        per_row = iter(flat[len(sizes) :])
        rows = Query._make(None if width is None else next(per_row) for width in widths[:_QUERY])
        gp = dict(zip(Moments._fields, per_row, strict=False))
        return compute(part, setup, blocks, arithmetic, rows, gp)

    signature = [tf.TensorSpec([size], tf.float64) for _, size in sizes]
    signature += [tf.TensorSpec([None, width], dtype) for width in widths if width is not None]
    with tf.init_scope():
        return tf.function(function, autograph=False).get_concrete_function(*signature)


def _once(method: Callable[..., Any]) -> Any:
    """Remembers a result, unless it was made in a loop or a branch, outside which it is useless."""

    @functools.wraps(method)
    def remembered(self: "Evaluation", *args: str) -> Any:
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
        self._graph, self._known = tf.compat.v1.get_default_graph(), dict[Any, Any]()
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
        """In a graph, this is the status as the graph is traced."""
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
        """In the mean's shape, or with 1 on the last axis."""
        if name == "row":
            has_positions = self.reading.mean.shape.rank > 2
            return {"positions": self.reading.positions()} if has_positions else {}
        moments = CLASS_MOMENTS if self.setup.likelihood.takes_logits else VARIANCES
        if name == "normal":
            flat = self._flat_part("gp" if self._usable() is False else "predictive")
            flat = {key: flat[key] for key in moments}
        elif name == "predictive" and self._logits_suffice():
            flat = self._flat_part("logits")
        else:
            flat = {key: v for key, v in self._flat_part(name).items() if key not in moments}
        mean = self.reading.mean
        if mean.shape.rank == 2:
            return flat
        return {
            key: tf.reshape(value, tf.concat([tf.shape(mean)[:-1], value.shape[-1:]], 0))
            for key, value in flat.items()
        }

    def _logits_suffice(self) -> bool:
        """Their moments cost much for each pixel. A graph leaves out by itself what is not used."""
        classifies = self.setup.likelihood.takes_logits and tf.executing_eagerly()
        return (
            classifies
            and self._usable() is True
            and ("_flat_part", "predictive") not in self._known
        )

    @_once
    def _flat_part(self, name: str) -> Part:
        """With a row for each position. Without error bars it is NaN, or a loss's constant."""
        usable, in_step = self._usable(), self._phase in (Phase.FIT, Phase.TEST)

        def stand_in(key: str) -> float:
            for_loss = in_step and (name == "gp" or key in VARIANCES)
            return _CONSTANT.get(key, 0.0) if for_loss else math.nan

        if usable is False and name != "predictive":
            zeros = tf.zeros_like(tf.reshape(self.reading.mean[..., :1], [-1, 1]))
            keys = Moments._fields if name == "gp" else ["novelty"]
            return {key: zeros + stand_in(key) for key in keys}
        gp = {} if name == "gp" else self._flat_part("gp")
        rows = self._rows()
        if gp and usable is not True:
            # The NaN in `gp` must not reach the network's gradient.
            rows = each_column(lambda v: tf.where(usable, v, tf.stop_gradient(v)), rows)
        run = functools.partial(self._run, name, self._vectors(), rows, gp)
        usual, fallback, _ = self._serving or Serving(Arithmetic.float32_here())
        if isinstance(suffices := self._float32_suffices(), bool):
            part = run(usual if suffices else fallback)
        else:
            part = tf.cond(suffices, lambda: run(usual), lambda: run(fallback))
        if usable is True:
            return part
        return {
            key: tf.where(usable, value, tf.constant(stand_in(key), value.dtype))
            for key, value in part.items()
        }

    def _run(
        self, name: str, vectors: Vectors, rows: Query, gp: Part, arithmetic: Arithmetic
    ) -> Part:
        if self._serving:
            blocks = LazyBlocks(self.setup, vectors, arithmetic.dtype)
            return compute(name, self.setup, blocks, arithmetic, rows, gp)
        read = {block: vectors[block] for block in ROW_BLOCKS if block in vectors}
        per_row = [*rows, *(gp[field] for field in Moments._fields if gp)]
        sizes = tuple((block, vector.shape[0]) for block, vector in read.items())
        widths = tuple(None if tensor is None else tensor.shape[1] for tensor in per_row)
        function = _traced(name, self.setup, arithmetic, (sizes, widths, rows.mean.dtype))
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

    def _usable(self) -> Any:
        """Whether there are error bars to give: a bool, or a tensor in a graph."""
        return (self.status if self._status is None else self._status) == int(Status.READY)

    def _float32_suffices(self) -> Any:
        """A bool, or a tensor in a graph that is to follow later calibrations."""
        # A user's kernel has no guard against TF32.
        if self.reading.mean.dtype == tf.float64 or self.setup.family.profile is None:
            return False
        if self._snapshot or self._status is Status.READY:
            return bool((self._snapshot or self.freshness.state.now()).stamp.float32_suffices)
        return self._stamp().float32_suffices
