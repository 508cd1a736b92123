"""Every use of a private Keras name. `tests/graph/test_private.py` has a test for each."""

import contextlib
import enum
import functools
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import AutocastScope, global_state
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.tensor_attributes import get_tensor_attr, set_tensor_attr
from keras.src.layers.preprocessing.index_lookup import IndexLookup
from keras.src.ops.node import Node
from keras.src.trainers.data_adapters import get_data_adapter
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.trainers.epoch_iterator import EpochIterator
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops.control_flow_switch_case import execute_fn_for_device

from keras_nnip._core.types import Distribution

T = TypeVar("T")
# `(x, y, sample_weight)`, each in any form that Keras' `fit` takes.
Batch = tuple[Any, Any, Any]
_ARITHMETIC = {"Add", "Subtract", "Multiply", "Divide", "TrueDivide", "Power", "Maximum", "Minimum"}
_CHANGING = threading.RLock()


def producer(tensor: keras.KerasTensor) -> Node | None:
    """The call that made a symbolic tensor; None for a model's input."""
    history = getattr(tensor, "_keras_history", None)
    if history is None or isinstance(history.operation, keras.layers.InputLayer):
        return None
    return history.operation._inbound_nodes[history.node_index]


def arguments(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What a node was called with, less the masks that Keras works out again on a new call."""
    args, kwargs = node.arguments.args, node.arguments.kwargs
    implicit = {id(None), *(id(mask_of(leaf)) for leaf in keras.tree.flatten((args, kwargs)))}
    return args, {
        name: value
        for name, value in kwargs.items()
        if not name.endswith("mask") or not implicit >= set(map(id, keras.tree.flatten(value)))
    }


def all_layers(operation: keras.Operation | None) -> list[keras.Layer]:
    """The operation itself, if it is a layer, and all layers inside it."""
    return operation._flatten_layers() if isinstance(operation, keras.Layer) else []


def functional_of(model: keras.Model) -> keras.Model | None:
    """The model that holds the graph, if there is one."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    return graph if isinstance(graph, keras.Function) else None


def input_structure(graph: keras.Model) -> Any:
    return graph._inputs_struct


def output_structure(graph: keras.Model) -> Any:
    return graph._outputs_struct


def has_own_call(model: keras.Model) -> bool:
    return not type(model).call.__module__.startswith("keras.src.models.")


def _twin(original: T, **changes: object) -> T:
    """A shallow copy with some attributes changed, so that the user's object is never touched."""
    twin = object.__new__(type(original))
    vars(twin).update(vars(original), **changes)
    return twin


@contextlib.contextmanager
def changed(name: str, values: Sequence[tuple[object, object]]) -> Iterator[None]:
    """Sets the attribute `name` of each `(owner, value)` for a while, where a copy will not do."""
    with _CHANGING, contextlib.ExitStack() as stack:
        for owner, value in values:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def without_activation(layer: keras.Layer) -> keras.Layer:
    """A copy of the layer, quantised or not, that stops before its activation."""
    return _twin(layer, activation=keras.activations.linear, activity_regularizer=None)


def renamed(operation: keras.Operation, name: str) -> keras.Operation:
    """The same layer or op, with the same weights, for a graph in which its own name is taken."""
    return _twin(operation, name=name, _inbound_nodes=[], _outbound_nodes=[])


def taking_symbols(
    model: keras.Model, conform: Callable[[list[keras.KerasTensor]], list[keras.KerasTensor]]
) -> keras.Model:
    """A copy whose `call` takes symbolic tensors. `conform` gives them their dtype and rank."""
    if isinstance(model, keras.Sequential):
        return _twin(model, _functional=taking_symbols(model._functional, conform))
    return _twin(model, _convert_inputs_to_tensors=conform, _adjust_input_rank=list)


def flat_inputs(graph: keras.Model, inputs: object) -> list[keras.KerasTensor]:
    """The `inputs` in the order of `graph.inputs`, by the rule of the installed Keras."""
    return taking_symbols(graph, list)._standardize_inputs(inputs)


def split_for_validation(data: Batch, share: float) -> tuple[Batch, Batch]:
    return train_validation_split(data, share)


def argument_names(function: tf.types.experimental.ConcreteFunction) -> list[str]:
    """What a SavedModel's signature calls the flat inputs of a concrete function."""
    return list(function._arg_keywords)


def by_device(on_cpu: Callable[[], T], elsewhere: Callable[[], T]) -> T:
    """A branch that TensorFlow takes, once and for all, when it places the graph."""
    return execute_fn_for_device({"CPU": on_cpu}, elsewhere)


def replace_input(op: tf.Operation, place: int, tensor: tf.Tensor) -> None:
    """Rewires an op of the graph that is being traced."""
    op._update_input(place, tensor)


@contextlib.contextmanager
def ops_replaced(replacements: Mapping[str, Callable[..., tf.Tensor]]) -> Iterator[None]:
    """While this thread traces a graph or its loops, replaces each listed op with its function."""

    def replace(
        kind: str, inputs: list[tf.Tensor], *_: object, graph: tf.Graph | None = None, **__: object
    ) -> list[tf.Tensor] | None:
        return [replacements[kind](*inputs)] if graph and kind in replacements else None

    op_callbacks.add_op_callback(replace)
    try:
        yield
    finally:
        op_callbacks.remove_op_callback(replace)


def reuses_validation_data(evaluate_arguments: Mapping[str, object]) -> bool:
    """Whether `fit` is the caller of `evaluate`, which then ignores the data that it is given."""
    return bool(evaluate_arguments.get("_use_cached_eval_dataset"))


def fills_nan(operation: keras.Operation) -> bool:
    return type(operation).__name__ == "NanToNum"


def adapted_parts(model: keras.Layer) -> list[Any]:
    """What `adapt` sets that is no weight: lookup tables, idf weights, and the edges of bins."""
    parts = []
    for layer in all_layers(model):
        if isinstance(layer, IndexLookup):
            parts += [layer.lookup_table, getattr(layer, "idf_weights_const", ())]
        elif isinstance(layer, keras.layers.Discretization):
            parts += [layer.bin_boundaries or ()]
    return parts


def all_operations(operation: keras.Operation) -> list[keras.Operation]:
    """The layers of `all_layers`, each model followed by its bare ops. A bare op gives itself."""
    found = []
    for layer in all_layers(operation):
        inside = layer.operations if isinstance(layer, keras.Function) else []
        found += [layer, *(op for op in inside if not isinstance(op, keras.Layer))]
    return found or [operation]


def constants_of(op: keras.Operation) -> list[object]:
    """The numbers in an op of arithmetic, as in `x / 255`. Other ops may only compute a mask."""
    if type(op).__name__ not in _ARITHMETIC:
        return []
    # A model that is rebuilt around an op calls it again, with the same constants.
    given = op._inbound_nodes[0].arguments
    leaves = keras.tree.flatten([given.args, given.kwargs])
    return [leaf for leaf in leaves if not isinstance(leaf, keras.KerasTensor)]


def is_recurrent_state(variable: keras.Variable) -> bool:
    return variable.name.startswith("rnn_state")


def uncast_weights() -> AutocastScope:
    """A scope in which a mixed-precision layer's weights are not rounded to half precision."""
    return AutocastScope(None)


def mask_of(tensor: Any) -> Any:
    return get_tensor_attr(tensor, "_keras_mask")


def tagged(tensor: T, tag: object) -> T:
    """Tags a tensor. JAX's tracers take no attributes, so Keras keeps theirs in a table."""
    set_tensor_attr(tensor, "_nnip_tag", tag)
    return tensor


def tag_of(tensor: Any) -> Any:
    return get_tensor_attr(tensor, "_nnip_tag")


def is_stateless() -> bool:
    return in_stateless_scope()


def in_training_call() -> bool:
    """Whether the running model was called with training=True."""
    context = global_state.get_global_attribute("current_call_ctx")
    return bool(getattr(context, "training", False))


def reaches_output(layer: keras.Layer, models: list[keras.Model]) -> bool:
    """Whether the layer's result is an output of all the `models` around it, innermost first."""
    for model in models:
        graph = functional_of(model)
        if graph is None or has_own_call(model):
            return True
        # A Sequential runs a graph of its own, which is on the stack too, but is none of its ops.
        last = [output._keras_history.operation for output in graph.outputs]
        if id(layer) in set(map(id, graph.operations)) - set(map(id, last)):
            return False
        layer = model
    return True


def is_converting() -> bool:
    """Whether Keras' `convert_to_tensor` is running, other than on behalf of a metric."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    names = {(f.f_globals.get("__name__", "").split(".")[:3][-1], f.f_code.co_name) for f in frames}
    return ("backend", "convert_to_tensor") in names and not any(
        name == "update_state" for _, name in names
    )


def copy_annotations(source: object, target: object, logits: bool) -> None:
    """Keras' losses find the mask, and the logits behind a softmax, on the prediction itself."""
    for name in ("_keras_mask", "_keras_logits") if logits else ("_keras_mask",):
        value = get_tensor_attr(source, name)
        if value is not None:
            set_tensor_attr(target, name, value)


def replace_weights(layer: keras.Layer, old: list[keras.Variable], add: Callable[[], T]) -> T:
    """Removes the `old` weights from a layer that is built, and lets `add` make new ones."""
    for variable in old:
        layer._untrack_variable(variable)
    layer._tracker.unlock()
    try:
        return add()
    finally:
        layer._tracker.lock()


def compiled_metrics(model: keras.Model) -> dict[str, Any]:
    """The `compile` arguments that a model has no public attribute for."""
    metrics = model._compile_metrics
    return {
        "loss_weights": getattr(model._compile_loss, "_user_loss_weights", None),
        "metrics": getattr(metrics, "_user_metrics", None),
        "weighted_metrics": getattr(metrics, "_user_weighted_metrics", None),
    }


def optimizer_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """The config, holding any schedule or inner optimiser itself, as Keras cannot save them all."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        config = _twin(optimizer, inner_optimizer=None).get_config()
        return config | {"inner_optimizer": optimizer.inner_optimizer}
    if not callable(rate := optimizer._learning_rate):
        return optimizer.get_config()
    config = _twin(optimizer, _learning_rate=keras.ops.zeros(())).get_config()
    return config | ({"learning_rate": rate} if "learning_rate" in config else {})


def numpy_batches(data: Batch, batch_size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Batches of arrays, data frames and the like, converted just as `fit` converts them."""
    adapter = get_data_adapter(*data, batch_size=batch_size, shuffle=False)
    return adapter.get_numpy_iterator()


def all_models(model: keras.Model) -> list[keras.Model]:
    """The model and all the models inside it, innermost first."""
    return [layer for layer in all_layers(model)[::-1] if isinstance(layer, keras.Model)]


def effective_weights(
    model: keras.Layer, weights: list[keras.Variable]
) -> list[keras.Variable | tf.Tensor]:
    """`weights` with each LoRA pair merged into its kernel, as Keras saves them."""
    if not any(weight.name.startswith("lora_") for weight in weights):
        return weights
    merged = {}
    for layer in all_layers(model):
        if getattr(layer, "lora_enabled", False) and not getattr(layer, "quantization_mode", None):
            name = "embeddings" if hasattr(layer, "_embeddings") else "kernel"
            merged[id(getattr(layer, f"_{name}"))] = getattr(layer, name)
            merged |= {id(getattr(layer, f"lora_{name}_{half}")): None for half in "ab"}
    return [w for w in (merged.get(id(weight), weight) for weight in weights) if w is not None]


def leave_graphs_as(distribution: Distribution, tensor: tf.Tensor) -> None:
    """A `tf.function` that returns `distribution` will return `tensor` in its place."""
    distribution._convert_variables_to_tensors = lambda: tensor


def _methods_running(*names: str) -> Iterator[tuple[keras.Model, FrameType]]:
    """The models with a method on this thread's stack, innermost first. `names` picks methods."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if (not names or code.co_name in names) and code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Model):
                yield owner, frame
        frame = frame.f_back


def _called_by_keras(frame: FrameType | None) -> bool:
    """Whether Keras or the LiteRT converter, not a user's code, made the call in `frame`."""
    while frame and (frame := frame.f_back):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("tensorflow.python.", "keras.src.utils.")):
            return module.startswith(("keras.", "tensorflow.lite."))
    return False


class Phase(enum.Enum):
    CALL = enum.auto()  # a user calls the model
    FIT = enum.auto()  # a training step, or Keras trying the loss on placeholders
    TEST = enum.auto()  # a step of `evaluate`, or of `fit`'s validation
    SERVE = enum.auto()  # Keras' `predict` or an exporter, which want plain tensors in the end


def _as_called(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A method's arguments as they were passed. Keras' wrapper around the method still has them."""
    wrapper = frame.f_back.f_locals if frame.f_back else {}
    return wrapper.get("args", ())[1:], wrapper.get("kwargs", {})


def calling(training: bool = False) -> tuple[list[keras.Model], Phase, Any]:
    """The models around a running layer, innermost first; why they run; and the outermost's x.

    Keras tells a layer none of this, so it is read from the stack.
    """
    running = list(_methods_running())
    calls = [(m, frame) for m, frame in running if frame.f_code.co_name in ("__call__", "call")]
    models = {id(model): model for model, _ in calls}
    methods = {frame.f_code.co_name for _, frame in running}
    # A teacher that a student's training step asks is not being trained.
    own = {frame.f_code.co_name for model, frame in running if training or id(model) in models}
    if "_symbolic_build" in methods or (
        "train_step" in own and (not calls or calls[0][0].trainable_weights)
    ):
        phase = Phase.FIT
    elif "test_step" in methods:
        phase = Phase.TEST
    elif calls and "train_step" not in methods and _called_by_keras(calls[-1][1]):
        phase = Phase.SERVE
    else:
        phase = Phase.CALL
    args, kwargs = _as_called(calls[-1][1]) if calls else ((), {})
    return list(models.values()), phase, args[0] if args else kwargs.get("inputs")


class Evaluating(NamedTuple):
    model: keras.Model
    starts: bool  # whether it is only beginning, as when it resets the metrics
    in_step: bool  # whether a step is being run or traced
    in_fit: bool  # whether it is the validation of a `fit`


def evaluating() -> Evaluating | None:
    """The `evaluate` that is running on this thread."""
    # On PyTorch each training step asks, and reading every frame's locals is slow.
    if not any(_methods_running("evaluate", "test_on_batch")):
        return None
    methods = {frame.f_code.co_name: model for model, frame in _methods_running()}
    model = methods.get("evaluate", methods.get("test_on_batch"))
    starts = not methods.keys().isdisjoint(["reset_metrics", "test_on_batch"])
    in_step = not methods.keys().isdisjoint(["test_step", "_symbolic_build"])
    return Evaluating(model, starts, in_step, "fit" in methods)


class RunningFit(NamedTuple):
    """The arguments of a `fit` in progress, after any `validation_split`."""

    given: Batch  # as the user gave it, before that split
    training: Batch
    validation: Batch | None
    batch_size: int | None
    steps: int | None
    validation_steps: int | None
    callbacks: keras.callbacks.CallbackList
    epoch_iterator: EpochIterator


def running_fit(model: keras.Model) -> RunningFit | None:
    for owner, frame in _methods_running():
        if owner is model and frame.f_code.co_name == "fit" and "epoch_iterator" in frame.f_locals:
            scope = frame.f_locals
            validates = scope["validation_data"] is not None
            args, kwargs = _as_called(frame)
            given = dict(zip(frame.f_code.co_varnames[1:], args, strict=False)) | kwargs
            return RunningFit(
                (given.get("x"), given.get("y"), given.get("sample_weight")),
                (scope["x"], scope["y"], scope["sample_weight"]),
                (scope["val_x"], scope["val_y"], scope["val_sample_weight"]) if validates else None,
                scope["batch_size"],
                # Keras takes -1 for "all".
                max(scope["steps_per_epoch"] or 0, 0) or None,
                max(scope["validation_steps"] or 0, 0) or None,
                scope["callbacks"],
                scope["epoch_iterator"],
            )
    return None


def stages(stream: object) -> Iterator[object]:
    """A stream, and all that it draws from: data sets of `tf.data` or Grain, and samplers."""
    yield stream
    sources = stream._inputs() if isinstance(stream, tf.data.Dataset) else []
    samplers = (getattr(stream, name, None) for name in ("sampler", "batch_sampler", "_sampler"))
    for source in (*sources, *getattr(stream, "parents", ()), *samplers):
        if source is not None:
            yield from stages(source)


def validation_iterator(model: keras.Model) -> EpochIterator:
    return model._eval_epoch_iterator


def watch_generator(epoch_iterator: EpochIterator, record: Callable[[object], object]) -> None:
    """Passes each batch that Keras takes from a generator through `record`, once.

    Keras has already peeked at the first batches. Keras 3.6 holds an iterator that starts with
    them, and later ones a function that replays them on each call.
    """
    adapter = epoch_iterator.data_adapter
    peeked, replays = adapter._first_batches, callable(adapter.generator)
    rest = itertools.islice(
        adapter.generator() if replays else adapter.generator, len(peeked), None
    )
    for batch in peeked:
        record(batch)
    watched = functools.partial(itertools.chain, peeked, map(record, rest))
    adapter.generator = watched if replays else watched()
