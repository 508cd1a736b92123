"""How a SavedModel and LiteRT are written and run. Each writer returns a loader of its file."""

import importlib
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_nnip import _private
from keras_nnip._backend import Nested
from keras_nnip._core.types import Array
from keras_nnip._export.special import FROM_BASIC_OPS

Served = Callable[..., dict[str, Array]]


class Program(NamedTuple):
    """What an artifact computes."""

    model: keras.Model  # owns the variables and the lookup tables
    function: Served
    arguments: list[Nested[tf.TensorSpec]]  # one for each of the function's arguments

    def endpoint(self) -> Served:
        """The function, with the names by which callers may pass its arguments."""
        if len(self.arguments) == 1:
            return lambda inputs: self.function(inputs)
        return lambda inputs, group: self.function(inputs, group)


def saved_model(program: Program, path: str) -> Callable[[], Served]:
    _write_archive(program, path)
    _prune(path)

    def load() -> Served:
        loaded = tf.saved_model.load(path)
        # A bare `loaded.serve` would let the variables be collected.
        return lambda *arguments: loaded.serve(*arguments)

    return load


def _write_archive(program: Program, path: str) -> tf.types.experimental.ConcreteFunction:
    archive, holder = keras.export.ExportArchive(), tf.Module()
    # If the archive tracked the model, it would keep every weight, and so the head's whole state.
    # By tracking a holder, it keeps only the lookup tables and the weights that are read.
    holder.model = program.model
    archive.track(holder)
    serve = archive.add_endpoint("serve", program.endpoint(), program.arguments)
    traced = serve.get_concrete_function()
    archive.add_variable_collection("variables", traced.variables)
    archive.write_out(path, verbose=False)
    return traced


def _prune_function(function: FunctionDef, captured: list[str]) -> None:
    inputs = {node.name: node.input for node in function.node_def}
    needed, waiting = set(), [*function.ret.values(), *function.control_ret.values(), *captured]
    while waiting:
        # An input reads "node:output:0", or "^node" if it only has to run first.
        name = waiting.pop().lstrip("^").partition(":")[0]
        if name in inputs and name not in needed:
            needed.add(name)
            waiting += inputs[name]
    for place in reversed(range(len(function.node_def))):
        if function.node_def[place].name not in needed:
            del function.node_def[place]


def _prune(folder: str) -> None:
    """Removes from a SavedModel all that no output depends on.

    Tracing makes a constant of each array of a block that it opens. Some tell of the training rows.
    """
    path = Path(folder, "saved_model.pb")
    saved = SavedModel.FromString(path.read_bytes())
    # A custom gradient, as in TFP's special functions, names tensors that loading looks up.
    tensors = [node.captured_tensor for node in saved.meta_graphs[0].object_graph_def.nodes]
    for function in saved.meta_graphs[0].graph_def.library.function:
        name = function.signature.name
        _prune_function(function, [t.name for t in tensors if t.concrete_function == name])
    path.write_bytes(saved.SerializeToString())
    # The fingerprint is optional, and holds a hash of the graph as it was.
    Path(folder, "fingerprint.pb").unlink(missing_ok=True)


def _without_zero_factors(function: Served) -> Served:
    """Adds 1e-30 to constant factors: LiteRT folds a product with 0 into a tensor of no rows."""

    @tf.autograph.experimental.do_not_convert
    def nudged(*arguments: Nested[tf.Tensor]) -> dict[str, Array]:
        outputs, given = function(*arguments), tf.nest.flatten(arguments, expand_composites=True)
        varying = {tensor.op for tensor in given}
        for op in given[0].graph.get_operations():
            fixed = [i for i, tensor in enumerate(op.inputs) if tensor.op not in varying]
            if len(fixed) == len(op.inputs):
                continue
            varying.add(op)
            is_product = op.type in ("Mul", "MatMul", "BatchMatMulV2")
            if fixed and is_product and op.outputs[0].dtype == tf.float32:
                _private.replace_input(op, fixed[0], op.inputs[fixed[0]] + 1e-30)
        return outputs

    return nudged


def without_cudnn(model: keras.Model) -> AbstractContextManager[None]:
    """Turns cuDNN off. If Keras sees a GPU, it traces recurrent layers as ops that no CPU has."""
    recurrent = [layer for layer in _private.all_layers(model) if hasattr(layer, "use_cudnn")]
    return _private.changed("use_cudnn", [(layer, False) for layer in recurrent])


def traces_for_gpu(model: keras.Model) -> bool:
    """Whether Keras would write convolutions that a CPU may lack. No setting stops that."""
    layouts = [getattr(op, "data_format", None) for op in _private.all_operations(model)]
    return "channels_first" in layouts and bool(tf.config.get_visible_devices("GPU"))


def require_litert(model: keras.Model) -> None:
    try:
        importlib.import_module("tensorflow.lite.python.lite")
    except ImportError as error:
        raise ImportError(
            f'format="litert" needs tf.lite, which TensorFlow {tf.__version__} lacks here. Install '
            "a TensorFlow that has it, such as 2.22, or export another format."
        ) from error
    for layer in _private.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and not layer.unroll:
            raise ValueError(
                f"LiteRT cannot run the loop of {layer.name!r} at any batch size. Build that layer "
                "with unroll=True, or export another format."
            )


def litert(program: Program, path: str) -> Callable[[], Served]:
    program = program._replace(function=_without_zero_factors(program.function))
    with tempfile.TemporaryDirectory() as folder:
        # TensorFlow 2.18's converter lacks this activation.
        with _private.ops_replaced({"Softsign": FROM_BASIC_OPS["Softsign"]}):
            names = _private.argument_names(_write_archive(program, folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        converter.canonicalizing_inf_as_min_max_float = False  # An open end is infinite.
        content = converter.convert()
    Path(path).write_bytes(content)

    def load() -> Served:
        runner = tf.lite.Interpreter(model_content=Path(path).read_bytes()).get_signature_runner()
        return lambda *arguments: runner(**by_name(names, arguments))

    return load


def by_name(names: list[str], inputs: Nested[Array]) -> dict[str, np.ndarray]:
    return dict(zip(names, map(np.asarray, tf.nest.flatten(inputs)), strict=True))
