"""What an artifact takes and returns: plain tensors, which need neither this package nor TFP."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._data.models import distinct, paths_of
from keras_nnip._data.reader import HEAD_SUFFIX
from keras_nnip._layer.checks import check_share
from keras_nnip._layer.distribution import PredictiveNormal


class RefusedByHeadError(Exception):
    """Carries a head's own error, which no other format would cure, out of a converter."""


def checked_levels(levels: Any) -> list[float]:
    return sorted(
        {check_share("levels", v, 0.9) for v in ([levels] if np.ndim(levels) == 0 else levels)}
    )


def _percent(level: float) -> str:
    """0.9 is "90", and 0.975 is "97_5"."""
    return f"{(100 * Decimal(repr(level))).normalize():f}".replace(".", "_")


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


def _region(dist: PredictiveNormal, level: float, coarse: bool) -> dict[str, tf.Tensor]:
    """If float32 is too `coarse` for the head, the ends allow for the rounding of the centre."""
    region = dist._likelihood.region(dist, level)
    if not coarse or not dist._layout.full or dist._likelihood.name != "gaussian":
        return region
    with tf.init_scope():
        margin = (
            dist._source.freshness.state.blocks()["predictive"].location_scale.rounding().numpy()
        )
    least, most = dist._table("bounds")
    return {
        "lower": tf.maximum(region["lower"] - margin, least),
        "upper": tf.minimum(region["upper"] + margin, most),
    }


def _tensors(output: Any, levels: Sequence[float], coarse: bool) -> dict[str, tf.Tensor]:
    if not isinstance(output, PredictiveNormal):
        return {"output": output}
    named = {method: getattr(output, method)() for method in output._likelihood.exported}
    try:
        for level in levels:
            region = _region(output, level, coarse)
            named |= {f"{name}_{_percent(level)}": tensor for name, tensor in region.items()}
        return named | ({"p_value": output.p_value()} if levels else {})
    except (ValueError, RuntimeError) as error:
        raise RefusedByHeadError from error


def _prefix(model: keras.Model, place: int, path: tuple[Any, ...]) -> str:
    layer_names = getattr(model, "output_names", None)
    if layer_names and not isinstance(path[0], str):
        return layer_names[place].removesuffix(HEAD_SUFFIX)
    return "_".join(map(str, path))


def named_outputs(
    model: keras.Model, structure: Any, levels: Sequence[float], coarse: bool = False
) -> dict[str, tf.Tensor]:
    """`structure` is what `model` has returned."""
    outputs = keras.tree.flatten(structure)
    if len(outputs) == 1:
        return _tensors(outputs[0], levels, coarse)
    prefixes = distinct([_prefix(model, *each) for each in enumerate(paths_of(structure))])
    return {
        f"{prefix}_{name}": tensor
        for prefix, output in zip(prefixes, outputs, strict=True)
        for name, tensor in _tensors(output, levels, coarse).items()
    }
