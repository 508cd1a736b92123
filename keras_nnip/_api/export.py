"""`export`."""

import os
import tempfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._api.predict import call_ready
from keras_nnip._data.models import paths_of, ready_heads
from keras_nnip._data.reader import HEAD_SUFFIX
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.evaluation import Arithmetic
from keras_nnip._math.linalg import split_product
from keras_nnip._warnings import warn

_NOTICEABLE_ERROR = 0.02


def _tensors(output: Any) -> dict[str, tf.Tensor]:
    if not isinstance(output, PredictiveNormal):
        return {"output": output}
    named = {"mean": output.mean(), "stddev": output.stddev(), "novelty": output.novelty()}
    return named | {"probs": output.probs()} if output._likelihood.classifies else named


class _Serving(keras.Model):
    """The model with plain tensors out, which need neither this package nor TFP to load."""

    def __init__(self, model: keras.Model, **arithmetic: Any) -> None:
        super().__init__(autocast=False, name="serving")
        self.model, self.arithmetic, self.built = model, arithmetic, True

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any) -> dict[str, tf.Tensor]:
        structure = call_ready(self.model, inputs, Arithmetic(frozen=True, **self.arithmetic))
        outputs = keras.tree.flatten(structure)
        if len(outputs) == 1:
            return _tensors(outputs[0])
        return {
            f"{self._prefix(place, path)}_{name}": tensor
            for place, (path, output) in enumerate(zip(paths_of(structure), outputs, strict=True))
            for name, tensor in _tensors(output).items()
        }

    def _prefix(self, place: int, path: tuple[Any, ...]) -> str:
        layer_names = getattr(self.model, "output_names", None)
        if layer_names and not isinstance(path[0], str):
            return layer_names[place].removesuffix(HEAD_SUFFIX)
        return "_".join(map(str, path))


def _signature(model: keras.Model) -> Any:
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


def _write_saved_model(serving: _Serving, path: str, signature: Any) -> None:
    archive = keras.export.ExportArchive()
    archive.track(serving.model)
    archive.add_endpoint("serve", lambda inputs: serving(inputs), [signature])
    archive.write_out(path, verbose=False)


def _saved_model(model: keras.Model, path: str, signature: Any) -> None:
    # The file may be served on a GPU, whatever this machine has.
    _write_saved_model(_Serving(model, product=split_product), path, signature)


def _litert(model: keras.Model, path: str, signature: Any) -> None:
    for layer in _private.all_layers(model):
        if isinstance(layer, keras.layers.RNN) and not layer.unroll:
            raise ValueError(
                f"LiteRT cannot run the loop of {layer.name!r} at any batch size. Build that layer "
                "with unroll=True, or export another format."
            )
    with tempfile.TemporaryDirectory() as folder:
        _write_saved_model(_Serving(model, dtype=tf.float32, product=tf.matmul), folder, signature)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder, ["serving_default"])
        converted = converter.convert()
    error = max(float(head._state.stamp().float32_error) for head in ready_heads(model))
    if error > _NOTICEABLE_ERROR:
        warn(
            f"LiteRT has only float32, in which this GP's sd is off by up to {error:.0%} on "
            "training rows. Compare its outputs with the model's, or export another format."
        )
    Path(path).write_bytes(converted)


def _onnx(model: keras.Model, path: str, signature: Any) -> None:
    serving = _Serving(model, product=tf.matmul)
    serving.export(path, format="onnx", input_signature=[signature], verbose=False)


_WRITERS = {"tf_saved_model": _saved_model, "litert": _litert, "onnx": _onnx}


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    format: str = "tf_saved_model",
    *,
    input_signature: Any = None,
) -> None:
    """Writes a serving artifact that takes any batch size and returns named tensors.

    They are `mean`, `stddev` and `novelty`, and `probs` for a classifier, whose `mean` is its
    logits. With several outputs each name starts with its output's, as in `price_mean`.

    Args:
        model: A calibrated model.
        path: A folder for a SavedModel, else a file.
        format: "tf_saved_model", "litert" or "onnx", which needs `tf2onnx` and a recent Keras.
        input_signature: `tf.TensorSpec`s in the structure of the model's input. Only a subclassed
            model whose input is not one float array needs it.

    >>> folder = str(tmp_path / "served")
    >>> export(calibrated_model, folder)
    >>> served = tf.saved_model.load(folder)
    >>> sorted(served.serve(x))
    ['mean', 'novelty', 'stddev']
    """
    if format not in _WRITERS:
        raise ValueError(f"`format` must be one of {list(_WRITERS)}. Got {format!r}.")
    meant = {".tflite": "litert", ".onnx": "onnx"}.get(Path(path).suffix, format)
    if meant != format:
        raise ValueError(f"The path {str(path)!r} does not suit {format!r}. Pass format={meant!r}.")
    ready_heads(model)
    _WRITERS[format](model, os.fspath(path), input_signature or _signature(model))
