"""The layer."""

from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._graph.sources import lost_mask_carrier
from keras_nnip._graph.subgraph import Subgraph
from keras_nnip._graph.wiring import Wiring, wire
from keras_nnip._layer import options
from keras_nnip._layer.checks import require_keras3_on_tensorflow
from keras_nnip._layer.choices import Choices, check_count
from keras_nnip._layer.engine import Engine
from keras_nnip._layer.state import FORMAT_VERSION, State, check_format, read_header
from keras_nnip._math.layout import Layout
from keras_nnip.kernels import Kernel


@keras.saving.register_keras_serializable("keras_nnip")
class SparseGPHead(keras.layers.Layer):
    """Gives the network before it Gaussian-process error bars, and leaves its predictions alone.

    Args:
        units: The width of a linear read-out to add. With None the head adopts the last Dense
            layer if that is linear, a softmax or one unit wide, and else adds a read-out 1 wide.
        method: "full", or the paper's "units" and "weights", which suit only one or two inputs.
        likelihood: "gaussian", "categorical" or "bernoulli". With None the read-out's activation
            and the compiled loss decide.
        kernel: One of `keras_nnip.kernels`.
        num_points: How many inducing points to use beside the units.
        noise: "auto" lets the noise depend on the input; or "constant", or a known sd.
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
        hidden: keras.layers.Layer | None = None,
        **kwargs: Any,
    ) -> None:
        require_keras3_on_tensorflow(hidden)
        super().__init__(**{"autocast": False, **kwargs})
        if hidden is not None and not isinstance(hidden, keras.layers.Layer):
            raise TypeError(f'`hidden` must be a layer, such as Dense(64, "relu"). Got {hidden!r}.')
        self.supports_masking = True
        self._units = check_count("units", units)
        self._given = Choices(method, likelihood, kernel, num_points, noise).checked()
        self._adopt = False if units else None
        # These two names are part of the saved format: weights are filed under them.
        self._hidden = hidden
        self._readout: keras.layers.Dense | None = None
        self._hidden_graph: Subgraph | None = None
        self._wiring: Wiring | None = None
        self._engine: Engine = None  # type: ignore[assignment]

    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        first = inputs[0] if isinstance(inputs, list | tuple) else inputs
        if self._hidden is None and isinstance(first, keras.KerasTensor):
            # Calling on all the taps makes them real edges of the graph, which Keras then saves.
            inputs = [*self._wire(first).taps, *lost_mask_carrier(first)]
        elif self._hidden is None and (self._wiring is None or first is inputs):
            require_keras3_on_tensorflow(first)
            raise ValueError(
                "SparseGPHead cannot find the Dense layer before it, since this model has no "
                "graph. In a subclassed model, move that layer into the head: "
                'SparseGPHead(hidden=Dense(64, "relu")). In a Sequential, start with keras.Input.'
            )
        return super().__call__(inputs, *args, **kwargs)

    def _wire(self, tensor: keras.KerasTensor) -> Wiring:
        wiring = wire(tensor, self._given.method, self._given.likelihood, self._adopt)
        if self._engine is not None:
            if wiring.identity != self._engine.wiring.identity:
                raise ValueError(f"{self.name!r} was built for another network. Make a new head.")
            self._engine.wiring = wiring
        self._wiring = wiring
        return wiring

    def build(self, input_shape: Any) -> None:
        if self._hidden is not None:
            start = keras.Input(batch_shape=(None, *input_shape[1:]), dtype=self.variable_dtype)
            inside = self._wire(self._hidden(start))
            self._hidden_graph = Subgraph.behind(inside.output, lambda node: True)
            # What came before the head is out of sight, and may well have weights.
            self._wiring = replace(inside, raw=False)
        wiring = self._wiring
        if wiring is None:
            raise ValueError("SparseGPHead is built by calling it on a layer's output.")
        outputs = wiring.output.shape[-1] if wiring.adopts else self._units or 1
        choices = self._given.resolved(wiring, outputs)
        layout = choices.layout(wiring, outputs)
        if not wiring.adopts:
            self._readout = keras.layers.Dense(outputs, dtype=self.dtype_policy, name="readout")
            self._readout.build(wiring.output.shape)
        self._engine = Engine(choices, wiring, State(self, layout), self._readout)

    def get_build_config(self) -> dict[str, Any] | None:
        # Without `hidden` the shapes come from the graph, which is walked again on the first call.
        return None if self._hidden is None else super().get_build_config()

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        first = input_shape[0] if isinstance(input_shape[0], list | tuple) else input_shape
        middle = self._engine.wiring.output.shape[1:-1]
        return (first[0], *middle, self._engine.outputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return previous_mask[0] if isinstance(previous_mask, list | tuple) else previous_mask

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        engine, callers = self._engine, _private.callers()
        hidden = self._hidden_graph
        taps = hidden.run([inputs], engine.wiring.taps, bool(training)) if hidden else inputs
        if callers.only_predicts and not options.current().frozen:
            return engine.output(taps)
        callers = callers._replace(models=callers.models or [self])
        with _private.uncast_weights():
            reading = engine.read(taps)
            dist = engine.distribution(reading, bool(training), callers)
        if options.current().reading:
            dist._origin = lambda: (self, reading)
        return dist

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **(self._engine.choices if self._engine else self._given).config(),
            "units": self._units,
            "hidden": keras.saving.serialize_keras_object(self._hidden),
            "adopt": self._adopt,
            "format": FORMAT_VERSION,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SparseGPHead":
        config = dict(config)
        check_format(config.pop("format"))
        adopt = config.pop("adopt")
        for name in ("kernel", "hidden"):
            config[name] = keras.saving.deserialize_keras_object(config[name])
        head = cls(**config)
        head._adopt = adopt
        return head

    def save_own_variables(self, store: Any) -> None:
        if self._engine is not None:
            self._engine.state.save(store, self._engine.choices.config())

    def load_own_variables(self, store: Any) -> None:
        engine = self._engine
        if engine is None:
            if list(store.keys()):
                raise ValueError(f"{self.name!r} is not built. Call the model before loading.")
            return
        header = read_header(store)
        choices, layout = Choices.from_config(header), Layout(**header["layout"])
        self._given.check_allows(choices)
        if layout != choices.layout(engine.wiring, engine.outputs):
            raise ValueError(
                f"The file's SparseGPHead belongs to a network with {layout.inputs} inputs and "
                f"{layout.units} units, which this one is not. Build the model as it was saved."
            )
        if layout != engine.state.layout:
            old = list(engine.state.variables.values())
            engine.state = _private.replace_weights(self, old, lambda: State(self, layout))
        engine.choices = choices
        engine.compiled.clear()
        engine.state.assign({name: store[name][()] for name in engine.state.variables})
