"""What an artifact takes and returns: plain tensors, which need neither this package nor TFP."""

from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._data.models import paths_of
from keras_nnip._data.reader import HEAD_SUFFIX
from keras_nnip._layer.distribution import PredictiveNormal


def signature_of(model: keras.Model) -> Any:
    graph = _private.functional_of(model)
    if graph is not None:
        return keras.tree.map_structure(
            lambda t: tf.TensorSpec([None, *t.shape[1:]], t.dtype, t.name),
            _private.input_structure(graph),
        )
    shape = (model.get_build_config() or {}).get("input_shape")
    if not shape or isinstance(shape, dict) or keras.tree.is_nested(shape[0]):
        raise ValueError("This model's inputs are unknown. Pass `input_signature`.")
    return tf.TensorSpec([None, *shape[1:]], model.input_dtype, "inputs")


def _tensors(output: Any) -> dict[str, tf.Tensor]:
    if not isinstance(output, PredictiveNormal):
        return {"output": output}
    named = {"mean": output.mean(), "stddev": output.stddev(), "novelty": output.novelty()}
    return named | {"probs": output.probs()} if output._likelihood.classifies else named


def _prefix(model: keras.Model, place: int, path: tuple[Any, ...]) -> str:
    layer_names = getattr(model, "output_names", None)
    if layer_names and not isinstance(path[0], str):
        return layer_names[place].removesuffix(HEAD_SUFFIX)
    return "_".join(map(str, path))


def named_outputs(model: keras.Model, structure: Any) -> dict[str, tf.Tensor]:
    """`structure` is what `model` has returned."""
    outputs = keras.tree.flatten(structure)
    if len(outputs) == 1:
        return _tensors(outputs[0])
    return {
        f"{_prefix(model, place, path)}_{name}": tensor
        for place, (path, output) in enumerate(zip(paths_of(structure), outputs, strict=True))
        for name, tensor in _tensors(output).items()
    }
