"""`export`: writes a serving artifact, and checks it against the model."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._api.predict import as_ready
from keras_nnip._backend import backend
from keras_nnip._backend.process import call_on_tensorflow
from keras_nnip._conformal.groups import group_keys
from keras_nnip._conformal.guarantees import have_own
from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._data.models import heads_of, ready_heads
from keras_nnip._export import caution, formats, onnx, trial
from keras_nnip._export.formats import Program, Served
from keras_nnip._export.install import install
from keras_nnip._export.outputs import RefusedByHeadError, named_outputs
from keras_nnip._export.request import (
    Request,
    arguments_of,
    checked_request,
    require_plain_names,
    signature_of,
)
from keras_nnip._format.stamp import FLOAT32_TOLERANCE
from keras_nnip._layer.decided import require_deciding
from keras_nnip._layer.evaluation import Serving
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._warnings import warn

_NOTICEABLE_ERROR = 0.02
_WRITERS: dict[str, Callable[[Program, str], Callable[[], Served] | None]] = {
    "tf_saved_model": formats.saved_model,
    "litert": formats.litert,
    "onnx": onnx.write,
}


def _float32_error(model: keras.Model) -> float:
    return max(float(head._state.stamp().float32_error) for head in heads_of(model))


def _function(model: keras.Model, request: Request, format: str | None) -> Served:
    """What an artifact of that format computes; with None, what the live model does."""

    @tf.autograph.experimental.do_not_convert
    def serve(inputs: object, group: tf.Tensor | None = None) -> dict[str, tf.Tensor]:
        outputs = model(inputs, training=False)
        unchecked = caution.unchecked_inputs(inputs)

        def tensors(serving: Serving | None) -> dict[str, tf.Tensor]:
            return named_outputs(
                model, as_ready(outputs, serving), request, group, serving, unchecked
            )

        if format == "litert":  # It has no float64 to fall back on.
            if _float32_error(model) < FLOAT32_TOLERANCE:
                return tensors(Serving(Arithmetic.FLOAT32, Arithmetic.FLOAT32, basic_ops=True))
            ends = Arithmetic.COMPENSATED, Arithmetic.COMPENSATED_LOW
            return caution.safer(*(tensors(Serving(end, end, basic_ops=True)) for end in ends))
        on_cpu = Serving(Arithmetic.FLOAT32, basic_ops=format == "onnx")
        on_gpu = Serving(Arithmetic.SPLIT)
        in_float32 = any(head._state.stamp().float32_suffices for head in heads_of(model))
        if format != "tf_saved_model" or not in_float32:
            return tensors(on_cpu if format else None)
        # The file may be served on a GPU, whatever this machine has.
        return _private.by_device(lambda: tensors(on_cpu), lambda: tensors(on_gpu))

    return serve


def _not_exported(format: str, reason: str) -> ValueError:
    remedy = (
        "Check `input_signature`, and write any layer that calls Python with TensorFlow's ops."
        if format == "tf_saved_model"
        else 'Move the layers that this format lacks out of the model, or use "tf_saved_model".'
    )
    return ValueError(
        f"This model does not run in the format {format!r}, so nothing was written. {remedy} "
        f"The cause: {reason}"
    )


def _warn_of_strangers(heads: list[SparseGPHead], groups: Sequence[int | str]) -> None:
    """Warns of labels that no head has a guarantee or a tracked factor for."""
    keys = group_keys(groups).numpy()
    known = np.any([have_own(head._state.blocks(), keys) for head in heads], 0)
    if strangers := np.asarray(groups, object)[~known].tolist():
        warn(
            f"{len(strangers):,} of the labels in `groups`, such as {strangers[0]!r}, have no "
            "guarantee or tracked factor of their own. Check their spelling, or pass them as "
            "`groups` to keras_nnip.conformalize or keras_nnip.track, and export again."
        )


def _write(
    draft: Path,
    format: str,
    arguments: list[Any],
    request: Request,
    expected: list[np.ndarray] | None,
    model: keras.Model,
) -> None:
    """Writes the draft and tests it, on TensorFlow. `expected` is from the user's own backend."""
    ready_heads(model)
    if trial.predicts_otherwise(model, arguments[0], expected):
        raise ValueError(
            "On TensorFlow's backend, where exports are written, this network predicts otherwise, "
            "so nothing was written. Check that each layer's get_config holds all its settings."
        )
    program = Program(model, _function(model, request, format), arguments)
    try:
        with formats.without_cudnn(model):
            load = _WRITERS[format](program, str(draft))
        live = _function(model, request, None)
        differing = trial.differing_outputs(load, live, program) if load else {}
    except RefusedByHeadError as error:
        raise error.__cause__ or error from None
    except (ImportError, OSError, Warning):
        raise
    except Exception as error:  # Each converter and runtime has errors of its own.
        require_plain_names(arguments)
        raise _not_exported(format, " ".join(str(error).split())[:500]) from error
    # Only LiteRT has an excuse, and only for the wide side.
    wrong = [name for name in differing if format != "litert" or not differing[name]]
    if format == "litert" and wrong and all(map(caution.kind_of, wrong)):
        raise ValueError(
            f"LiteRT has only float32, in which this model's {', '.join(wrong)} came out too "
            "narrow or too sure, so nothing was written. Export another format."
        )
    if wrong:
        raise _not_exported(format, f"it differs from the model in {', '.join(wrong)}.")
    if format == "litert" and (differing or _float32_error(model) > _NOTICEABLE_ERROR):
        warn(
            "LiteRT has only float32, in which this GP is too sure for its error bars to be exact, "
            "so they err on the wide side. Export another format if they are too wide."
        )


def export(
    model: keras.Model,
    path: str | os.PathLike[str],
    format: str = "tf_saved_model",
    *,
    input_signature: object = None,
    levels: Sequence[float] = (),
    groups: Sequence[int | str] | None = None,
    errors: Sequence[float] = (),
    precisions: Sequence[float] = (),
) -> None:
    """Writes a serving artifact that takes any batch size and returns named tensors.

    They are `mean`, `stddev` and `novelty`, and `probs` for a classifier, whose `mean` is its
    logits. With several outputs each name starts with its output's, as in `price_mean`.

    The artifact is run against the model first, if its runtime is installed. If that fails, this
    raises and leaves `path` as it was. From JAX or PyTorch, a second process does the work on
    TensorFlow's backend, which must be able to load the model's file.

    Args:
        model: A calibrated model.
        path: A folder for a SavedModel, else a file.
        format: "tf_saved_model", "litert" or "onnx", which needs `tf2onnx`.
        input_signature: `tf.TensorSpec`s in the structure of the model's input. Only a subclassed
            model whose input is not one float array needs it.
        levels: For 0.9, adds `interval(0.9)` as `lower_90` and `upper_90`, or a classifier's
            `prediction_set(0.9)` as `set_90`. Any level also adds `p_value`, and the best
            answer: `predictive_mean` or `predictive_probs`.
        groups: Labels, as given to `conformalize` or `track`. The artifact then has one more
            input, `group`: an int32 for each row, which indexes this list. Any other value, such
            as -1, gives the overall intervals or sets. Simultaneous bands are not served.
        errors: For 0.05, adds a classifier's `accept(0.05)` as `accept_5`.
        precisions: For 0.8, adds a classifier's `select(0.8)` as `select_80`.

    >>> folder = str(tmp_path / "served")
    >>> export(calibrated_model, folder, levels=[0.9])
    >>> served = tf.saved_model.load(folder)
    >>> sorted(served.serve(x))
    ['lower_90', 'mean', 'novelty', 'p_value', 'predictive_mean', 'stddev', 'upper_90']
    """
    if format not in _WRITERS:
        raise ValueError(f"`format` must be one of {list(_WRITERS)}. Got {format!r}.")
    meant = {".tflite": "litert", ".onnx": "onnx"}.get(Path(path).suffix, format)
    if meant != format:
        raise ValueError(f"The path {str(path)!r} does not suit {format!r}. Pass format={meant!r}.")
    if Path(path).exists() and Path(path).is_dir() != (format == "tf_saved_model"):
        kind = "a folder" if format == "tf_saved_model" else "a file"
        raise ValueError(
            f"The format {format!r} is {kind}, and {str(path)!r} is not. Pick another."
        )
    request, heads = checked_request(levels, groups, errors, precisions), ready_heads(model)
    require_deciding([head._setup() for head in heads], request.errors, request.precisions)
    if groups is not None:
        _warn_of_strangers(heads, groups)
    if format == "litert":
        formats.require_litert(model)
    signature = input_signature or signature_of(model)
    arguments = arguments_of(signature, request)
    # The second process sees no GPU.
    run = call_on_tensorflow if formats.traces_for_gpu(model) else backend.on_tensorflow
    with tempfile.TemporaryDirectory() as folder:
        draft, expected = Path(folder) / "artifact", trial.predictions(model, signature)
        run(model, partial(_write, draft, format, arguments, request, expected))
        install(draft, os.fspath(path))
