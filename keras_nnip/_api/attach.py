"""`attach`: puts heads on a trained model."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_nnip import _private
from keras_nnip._backend import backend
from keras_nnip._data.models import HEAD_SUFFIX, distinct, paths_of, require_model
from keras_nnip._graph import probe
from keras_nnip._graph.losses import LossKind
from keras_nnip._graph.nesting import changed_predictions, traced_call
from keras_nnip._graph.preprocessing import PreprocessingModel, preprocessor_of
from keras_nnip._graph.wiring import wire
from keras_nnip._layer.head import SparseGPHead


def _graph_of(model: keras.Model) -> keras.Model:
    graph = _private.functional_of(model)
    if graph is None:
        raise ValueError(
            f"attach needs a Functional or a built Sequential model, and {model.name!r} "
            f"({type(model).__name__}) has no graph to read. Build a Sequential model first, and "
            "give any TorchModuleWrapper its `output_shape`. In a subclassed model, replace the "
            "last Dense with SparseGPHead(hidden=that_layer)."
        )
    for layer in _private.all_layers(model):
        if isinstance(layer, SparseGPHead):
            raise ValueError(f"This model already has a head, {layer.name!r}. Calibrate it.")
    return graph


def _outputs_of(model: keras.Model, graph: keras.Model) -> tuple[object, list[str]]:
    """Symbolic outputs that equal the model's, and their names."""
    inputs, structure = _private.input_structure(graph), _private.output_structure(graph)
    traced, gap = traced_call(model, inputs), float("inf")
    for outputs in [structure] if traced is None else [traced, structure]:
        rebuilt = keras.Model(inputs, outputs, name=model.name)
        gap = min(gap, probe.difference(model, rebuilt, inputs))
        if not gap:
            same_count = len(rebuilt.outputs) == len(graph.outputs)
            return outputs, list((graph if same_count else rebuilt).output_names)
    raise changed_predictions(model, gap)


def _by_position(given: object, names: Sequence[str]) -> object:
    """A `compile` argument as a list, if it names output layers that heads now follow."""
    return [given.get(name) for name in names] if isinstance(given, Mapping) else given


def _rebuilt(optimizer: keras.Optimizer) -> keras.Optimizer:
    kind, config = type(optimizer), _private.optimizer_config(optimizer)
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return kind(**config | {"inner_optimizer": _rebuilt(optimizer.inner_optimizer)})
    if "get_config" in vars(kind):
        return kind.from_config(config)
    # The config is its parent's, so it may not be what this constructor takes.
    taken = inspect.signature(kind).parameters
    arguments = {name: value for name, value in (vars(optimizer) | config).items() if name in taken}
    if any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        arguments |= config
    new = kind.from_config(arguments)
    if "learning_rate" in config.keys() - arguments:
        new.learning_rate = config["learning_rate"]
    return new


def _fresh(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An optimiser with the same settings, and none of the state."""
    try:
        return _rebuilt(optimizer)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"attach cannot make a fresh {type(optimizer).__name__} for the new model. Give it a "
            "get_config with all its arguments, or compile the network with another optimiser."
        ) from error


def _compile_like(new: keras.Model, model: keras.Model, names: Sequence[str]) -> None:
    arguments = {"loss": model.loss, **_private.compiled_metrics(model)}
    if not isinstance(new.output, Mapping):
        arguments = {key: _by_position(value, names) for key, value in arguments.items()}
    optimizer = model.optimizer and _fresh(model.optimizer)
    new.compile(
        optimizer, **arguments, jit_compile=model.jit_compile, run_eagerly=model.run_eagerly
    )
    if optimizer and model.optimizer.built:
        # Keras warns on loading a model that was saved with an unbuilt optimiser.
        new.optimizer.build(new.trainable_variables)


def _with_last_axis(output: keras.KerasTensor, name: str) -> keras.KerasTensor:
    if len(output.shape) == 1:
        return keras.ops.expand_dims(output, -1)
    if not output.shape or output.shape[-1] is None:
        raise ValueError(
            f"The output {name!r} has shape {output.shape}, and a head needs rows with a last axis "
            "of known size. Keep the last layer's own axis, or leave this one out of `outputs`."
        )
    return output


def _checked_columns(
    columns: int | Sequence[int] | None, width: int, name: str
) -> tuple[int, ...] | None:
    if columns is None:
        return None
    given = np.atleast_1d(columns)
    if given.ndim == 1 and given.size and given.dtype.kind in "iu":
        found = tuple((given % width).tolist())
        if np.all((-width <= given) & (given < width)) and len(set(found)) == len(found):
            return found
    raise ValueError(
        f"`columns` must be an integer from 0 to {width - 1}, or a list of different ones, since "
        f"the output {name!r} has {width} columns. Got {columns!r}."
    )


def _places(outputs: str | Sequence[str] | None, structure: object, names: list[str]) -> list[int]:
    """The places of the outputs that the user has chosen, by layer name or dict key."""
    labels = [
        {name, *(key for key in path if isinstance(key, str))}
        for name, path in zip(names, paths_of(structure), strict=True)
    ]
    known = set().union(*labels)
    wanted = known if outputs is None else {outputs} if isinstance(outputs, str) else set(outputs)
    if not wanted or wanted - known:
        raise ValueError(f"`outputs` must name some of {sorted(known)}. Got {outputs!r}.")
    return [place for place, label in enumerate(labels) if label & wanted]


def attach(
    model: keras.Model,
    *,
    outputs: str | Sequence[str] | None = None,
    columns: int | Sequence[int] | None = None,
    **head_args: Any,
) -> keras.Model:
    """A new model with a `SparseGPHead` on each output of a trained one. Calibrate it next.

    It shares the weights, predicts the same, and is compiled alike with a fresh optimiser.

    Args:
        model: A Functional or Sequential model, or a keras-hub classifier. It does not change.
        outputs: The outputs that get a head, by layer name or dict key. With None, all do.
        columns: Where the predictions are on the output's last axis, if it also holds quantiles
            or a variance: one column for each target. The new model gives only those, and is not
            compiled. The other columns inform its error bars.
        **head_args: For `SparseGPHead`, other than `units` and `hidden`.

    >>> dense = keras.layers.Dense
    >>> plain = keras.Sequential([keras.Input((3,)), dense(8, "relu"), dense(1)])
    >>> uncertain = attach(plain)
    >>> _ = calibrate(uncertain, x, y)
    >>> np.array_equal(uncertain(x).mean(), keras.ops.convert_to_numpy(plain(x)))
    True
    """
    require_model(model)
    graph = _graph_of(model)
    if head_args.get("units") is not None or head_args.get("hidden") is not None:
        raise ValueError("attach adopts the model's own read-out. Leave out `units` and `hidden`.")
    with backend.undisturbed(model):
        structure, names = _outputs_of(model, graph)
        tensors = list(keras.tree.flatten(structure))
        for place in _places(outputs, structure, names):
            arguments = {"name": distinct(names)[place] + HEAD_SUFFIX, **head_args}
            wiring = wire(_with_last_axis(tensors[place], names[place]), "full", None, adopt=True)
            width = wiring.output.shape[-1]
            if columns is not None:
                arguments["likelihood"] = arguments.get("likelihood") or "gaussian"
            elif len(tensors) == 1 and not arguments.get("likelihood") and wiring.linear:
                arguments["likelihood"] = LossKind.of(getattr(model, "loss", None), width).settled
            head = SparseGPHead(**arguments)
            head._adopt, head._columns = True, _checked_columns(columns, width, names[place])
            tensors[place] = head(wiring.output)
        new_outputs = keras.tree.pack_sequence_as(structure, tensors)
        preprocessor = preprocessor_of(model)
        kind = keras.Model if preprocessor is None else PreprocessingModel
        new = kind(_private.input_structure(graph), new_outputs, name=model.name + HEAD_SUFFIX)
        if preprocessor is not None:
            new.preprocessor = preprocessor
        if len(names) > 1:
            # Targets keyed by the old names still find their outputs.
            new.output_names = names
        if getattr(model, "compiled", False) and columns is None:
            _compile_like(new, model, names)
    return new
