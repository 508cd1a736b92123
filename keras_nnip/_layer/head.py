"""`SparseGPHead`, the layer that users add."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._core.names import in_order
from keras_nnip._format import files, migrations
from keras_nnip._format.released import FORMAT_VERSION
from keras_nnip._gp.problem import Setup
from keras_nnip._graph.losses import LossKind, decide
from keras_nnip._graph.origins import frame_columns
from keras_nnip._graph.reading import NetworkView, Signals
from keras_nnip._graph.sources import lost_mask_carrier
from keras_nnip._graph.subgraph import Subgraph
from keras_nnip._graph.wiring import Wiring, wire
from keras_nnip._layer import from_weights
from keras_nnip._layer.checks import check_count, require_keras3
from keras_nnip._layer.choices import Bound, Choices
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.evaluation import Evaluation
from keras_nnip._layer.scored import PlainCall
from keras_nnip._layer.state import State, commit, from_file, sizes
from keras_nnip._layer.status import Freshness, Status, require_ready
from keras_nnip._private import Phase
from keras_nnip.kernels import Kernel


@keras.saving.register_keras_serializable("keras_nnip")
class SparseGPHead(keras.layers.Layer):
    """Gives the network before it Gaussian-process error bars, and leaves its predictions alone.

    Args:
        units: The width of a linear read-out to add. With None the head adopts the last Dense
            layer if that is linear, a softmax or one unit wide, and else adds a read-out 1 wide.
        method: "full", or the paper's "units" and "weights", which suit only one or two inputs.
        likelihood: "gaussian", "poisson", "categorical" or "bernoulli". With None the read-out's
            activation and the compiled loss decide.
        kernel: One of `keras_nnip.kernels`.
        num_points: How many inducing points to use beside the units. More than the default also
            give `predictive()` a finer centre.
        noise: "auto" lets the noise depend on the input; or "constant", or a known sd.
        bounds: `(low, high)` of the targets, each None, a number or one for each output.
            `predictive()` and the intervals stay within them. `(None, None)` also turns off the
            point mass at an edge that many targets share.
        censored: With True, each target is a value and a flag: 1 if it was observed, and 0 if the
            truth is greater. Answers are about the true value. It is for one real output.
        hidden: For subclassed models: the Dense layer, or Sequential of them, that the head
            should apply first.

    >>> model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(16, "relu")])
    >>> model.add(SparseGPHead())
    >>> model.compile("adam", "mse")
    >>> _ = model.fit(x, y, callbacks=[UncertaintyCallback()], verbose=0)
    >>> model(x).stddev().shape
    TensorShape([200, 1])
    """

    def __init__(
        self,
        units: int | None = None,
        *,
        method: str = "full",
        likelihood: str | None = None,
        kernel: Kernel | None = None,
        num_points: int | None = None,
        noise: str | float = "auto",
        bounds: tuple[Bound, Bound] | None = None,
        censored: bool = False,
        hidden: keras.layers.Layer | None = None,
        **kwargs: object,
    ) -> None:
        require_keras3(hidden)
        super().__init__(**{"autocast": False, **kwargs})
        if hidden is not None and not isinstance(hidden, keras.layers.Layer):
            raise TypeError(f'`hidden` must be a layer, such as Dense(64, "relu"). Got {hidden!r}.')
        self.supports_masking = True
        self._units = check_count("units", units)
        given = Choices(method, likelihood, kernel, num_points, noise, bounds, censored)
        self._given = self._choices = given.checked()
        self._adopt: bool | str | None = False if units else None
        self._columns: tuple[int, ...] | None = None  # set by `attach`
        # These two names are part of the saved format: weights are filed under them.
        self._hidden = hidden
        self._readout: keras.layers.Dense | None = None
        self._hidden_graph: Subgraph | None = None
        self._wiring: Wiring | None = None
        # The parts of a built head. With `_setup` and `_require_ready`, they are all that the entry
        # points use.
        self._view: NetworkView = None  # type: ignore[assignment]
        self._state: State = None  # type: ignore[assignment]
        self._freshness: Freshness = None  # type: ignore[assignment]
        # Compiled functions of the models around this head, which should die with it.
        self._functions: WeakKeyDictionary[keras.Model, dict[Any, Any]] = WeakKeyDictionary()

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *args: object, **kwargs: Any) -> Any:
        first = inputs[0] if isinstance(inputs, list | tuple) else inputs
        if self._hidden is None and isinstance(first, keras.KerasTensor):
            # As arguments, the tensors that it reads are edges of the graph, which Keras saves.
            wiring = self._wire(first)
            inputs = [*wiring.tensors, *lost_mask_carrier(wiring.output)]
        elif self._hidden is None and (self._wiring is None or first is inputs):
            require_keras3(first)
            raise ValueError(
                "SparseGPHead cannot find the Dense layer before it, since this model has no "
                "graph. In a subclassed model, move that layer into the head: "
                'SparseGPHead(hidden=Dense(64, "relu")). In a Sequential, start with keras.Input, '
                "and give any TorchModuleWrapper its `output_shape`."
            )
        elif self._only_passes_on(inputs, kwargs.get("training")):
            return self._view.output(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def _only_passes_on(self, inputs: object, training: bool | None) -> bool:
        """Whether a training call can skip Keras' `__call__`, and return the network's output.

        On PyTorch that `__call__` would add several percent to a small network's step.
        """
        if self._hidden is not None or self._columns or self.activity_regularizer is not None:
            return False
        training = _private.in_training_call() if training is None else training
        return bool(training) and backend.gives_plain(self, inputs, training=True)

    def _wire(self, tensor: keras.KerasTensor) -> Wiring:
        wiring = wire(
            tensor, self._given.method, self._given.likelihood, self._adopt, self._columns
        )
        if self._view is not None:
            if wiring.identity != self._view.wiring.identity:
                raise ValueError(f"{self.name!r} was built for another network. Make a new head.")
            self._view.wiring = wiring
        self._wiring = wiring
        return wiring

    def build(self, input_shape: Sequence[int | None]) -> None:
        if self._hidden is not None:
            start = keras.Input(batch_shape=(None, *input_shape[1:]), dtype=self.variable_dtype)
            inside = self._wire(self._hidden(start))
            self._hidden_graph = Subgraph.behind(inside.output, lambda node: True)
            # What came before the head is out of sight, and may well have weights.
            self._wiring = replace(inside, raw=False)
        wiring = self._wiring
        if wiring is None:
            raise ValueError("SparseGPHead is built by calling it on a layer's output.")
        outputs = wiring.outputs if wiring.adopts else self._units or 1
        choices = self._given.resolved(wiring, outputs)
        setups = choices.setups(wiring, outputs)
        if not wiring.adopts:
            self._readout = keras.layers.Dense(outputs, dtype=self.dtype_policy, name="readout")
            self._readout.build(wiring.output.shape)
        self._assemble(choices, wiring, State(self, setups))

    def _assemble(self, choices: Choices, wiring: Wiring, state: State) -> None:
        self._choices, self._state = choices, state
        self._view = NetworkView(wiring, self._readout)
        self._freshness = Freshness(self._view, state, self._functions)
        self._functions.clear()

    def get_build_config(self) -> dict[str, object] | None:
        # Without `hidden` the shapes come from the graph, which is walked again on the first call.
        return None if self._hidden is None else super().get_build_config()

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        first = input_shape[0] if isinstance(input_shape[0], list | tuple) else input_shape
        middle = self._view.wiring.output.shape[1:-1]
        return (first[0], *middle, self._view.outputs)

    def compute_mask(self, inputs: object, previous_mask: object) -> object:
        return previous_mask[0] if isinstance(previous_mask, list | tuple) else previous_mask

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        """The distribution around the network's output. Its error bars are computed on demand."""
        hidden, view, training = self._hidden_graph, self._view, bool(training)
        tensors = hidden.run([inputs], view.wiring.tensors, training) if hidden else inputs
        if backend.gives_plain(self, tensors, training):  # only on JAX and PyTorch
            if training:
                return view.output(tensors)
            return PlainCall(self._freshness, view.signals(tensors)).output()
        models, phase, x = _private.calling(training)
        status = Status.TRAINING if training else self._problem_with_call(models, x)
        signals = view.signals(tensors)
        dist = self._distribution(backend.to_tf(signals), models or [self], phase, status)
        dist._note_rows(x)
        if backend.has_gradient(signals.output):
            dist._own = view.picked(signals.output)
        if phase is Phase.SERVE:
            _private.leave_graphs_as(dist, dist._source.reading.output)
        return dist

    def _problem_with_call(self, models: Sequence[keras.Model], x: object) -> Status | None:
        """Why this call of the outermost model on `x` has no error bars, even if calibrated."""
        if backend.left_training(models if self._hidden_graph else self._view.wiring.upstream):
            return Status.LEFT_TRAINING
        if models and (columns := frame_columns(models[-1], x)) and self._state.setup:
            notes = self._state.notes()
            if notes.get("columns") and not in_order(
                columns, notes["columns"], notes.get("widths")
            ):
                return Status.MISREAD
        return None

    def _distribution(
        self,
        signals: Signals,
        models: Sequence[keras.Layer],
        phase: Phase = Phase.CALL,
        status: Status | None = None,
    ) -> PredictiveNormal:
        setup = self._setup(models)
        reading = self._view.read(signals, setup.likelihood)
        return PredictiveNormal._of(
            Evaluation(self._freshness, setup, reading, models, phase, status)
        )

    def _setup(self, models: Sequence[keras.Layer] = ()) -> Setup:
        """The last calibration's setup; or before any, the one that the models' losses suggest."""
        if setup := self._state.setup:
            return setup
        losses = (LossKind.of(getattr(model, "loss", None)) for model in models)
        loss = next((loss for loss in losses if loss.likelihood), LossKind(None))
        return self._state.setups[decide(self._choices.likelihood, self._view.wiring, loss).name]

    def _require_ready(self, models: Sequence[keras.Layer]) -> None:
        status = Status.UNCALIBRATED
        if self._state is not None:
            status = from_weights.refreshed(self._freshness, models, self._setup(models))
        with tf.init_scope():
            require_ready(status)

    @property
    def metrics(self) -> list[keras.Metric]:
        """Also checks the head, since this is the only Python of ours that `evaluate` runs."""
        if self._freshness is not None:
            self._freshness.check_evaluation()
        return super().metrics

    def get_config(self) -> dict[str, object]:
        return {
            **super().get_config(),
            **self._choices.config(),
            "units": self._units,
            "hidden": keras.saving.serialize_keras_object(self._hidden),
            "adopt": self._adopt,
            "columns": self._columns and list(self._columns),
            "format": FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SparseGPHead":
        config = migrations.of_config(config)
        _, adopt = config.pop("format"), config.pop("adopt")
        for name in ("kernel", "hidden"):
            config[name] = keras.saving.deserialize_keras_object(config[name])
        smoother_points, columns = config.pop("smoother_points"), config.pop("columns", None)
        head = cls(**config)
        head._given = head._choices = replace(head._given, smoother_points=smoother_points)
        head._adopt, head._columns = adopt, columns and tuple(columns)
        return head

    def save_own_variables(self, store: Any) -> None:
        if self._state is not None:
            now = self._state.now()  # Another thread may change the head meanwhile.
            layout = (now.setup or next(iter(self._state.setups.values()))).layout
            described = {"notes": now.notes() if now.setup else {}, **self._choices.config()}
            files.write(store, layout, now.arrays(), described)

    def load_own_variables(self, store: Any) -> None:
        state = self._state
        if state is None:
            if list(store.keys()):
                raise ValueError(f"{self.name!r} is not built. Call the model before loading.")
            return
        # All that can fail comes first, so that a bad file changes nothing.
        header = files.read_header(store)
        choices = self._given.with_saved(header)
        setups = choices.setups(self._view.wiring, self._view.outputs, header["layout"]["route"])
        vectors = from_file(setups, *files.read(store, header, setups))
        if sizes(setups) != state.sizes:
            old = list(state.store.variables.values())
            state = _private.replace_weights(self, old, lambda: State(self, setups))
        state.setups = setups
        self._assemble(choices, self._view.wiring, state)
        commit({state: vectors})
