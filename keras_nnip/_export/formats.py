"""How each format is written, and how it is run."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private

Served = Callable[[Any], dict[str, Any]]
_PRODUCTS = ("Mul", "MatMul", "BatchMatMulV2")


class Program(NamedTuple):
    """What an artifact computes."""

    model: keras.Model  # owns the variables and the lookup tables
    function: Served
    signature: Any  # `tf.TensorSpec`s in the structure of the function's input


def saved_model(program: Program, path: str) -> Callable[[], Served]:
    """Each writer returns a function that loads what it wrote."""
    _write_archive(program, path)

    def load() -> Served:
        loaded = tf.saved_model.load(path)
        # A bare `loaded.serve` would let the variables be collected.
        return lambda inputs: loaded.serve(inputs)

    return load


def _write_archive(program: Program, path: str) -> Any:
    archive = keras.export.ExportArchive()
    archive.track(program.model)
    serve = archive.add_endpoint(
        "serve", lambda inputs: program.function(inputs), [program.signature]
    )
    archive.write_out(path, verbose=False)
    return serve.get_concrete_function()


def _without_zero_factors(function: Served) -> Served:
    """LiteRT's converter folds a product with a constant 0 into a tensor that has no rows."""

    @tf.autograph.experimental.do_not_convert
    def nudged(inputs: Any) -> dict[str, Any]:
        outputs, given = function(inputs), tf.nest.flatten(inputs, expand_composites=True)
        varying = {tensor.op for tensor in given}
        for op in given[0].graph.get_operations():
            fixed = [i for i, tensor in enumerate(op.inputs) if tensor.op not in varying]
            if len(fixed) == len(op.inputs):
                continue
            varying.add(op)
            if fixed and op.type in _PRODUCTS and op.outputs[0].dtype == tf.float32:
                _private.replace_input(op, fixed[0], op.inputs[fixed[0]] + 1e-30)
        return outputs

    return nudged


def require_unrolled(model: keras.Model) -> None:
    for layer in _private.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and not layer.unroll:
            raise ValueError(
                f"LiteRT cannot run the loop of {layer.name!r} at any batch size. Build that layer "
                "with unroll=True, or export another format."
            )


def litert(program: Program, path: str) -> Callable[[], Served]:
    program = program._replace(function=_without_zero_factors(program.function))
    with tempfile.TemporaryDirectory() as folder:
        names = _private.argument_names(_write_archive(program, folder))
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        Path(path).write_bytes(converter.convert())

    def load() -> Served:
        runner = tf.lite.Interpreter(model_content=Path(path).read_bytes()).get_signature_runner()
        return lambda inputs: runner(**by_name(names, inputs))

    return load


def by_name(names: list[str], inputs: Any) -> dict[str, np.ndarray]:
    return dict(zip(names, map(np.asarray, tf.nest.flatten(inputs)), strict=True))
