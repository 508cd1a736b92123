"""What an artifact returns: plain tensors, which need neither this package nor TFP."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._conformal.groups import ListedGroups
from keras_nnip._data.models import HEAD_SUFFIX, distinct, paths_of
from keras_nnip._export.caution import Named, for_finite_rows
from keras_nnip._export.request import Request
from keras_nnip._export.special import FROM_BASIC_OPS
from keras_nnip._layer.distribution import PredictiveNormal, evaluation_of
from keras_nnip._layer.evaluation import Serving


class RefusedByHeadError(Exception):
    """Carries a head's own error, which no other format would cure, out of a converter."""


def _percent(level: float) -> str:
    """0.9 is "90", and 0.975 is "97_5"."""
    return f"{(100 * Decimal(repr(level))).normalize():f}".replace(".", "_")


def _region(dist: PredictiveNormal, level: float, groups: Any, serving: Serving | None) -> Named:
    """If float32 is too coarse for the head, the ends allow for the rounding of the centre."""
    region = dist._likelihood.region(dist, level, groups)
    coarse = serving is not None and serving.usual.margin
    if not coarse or not dist._layout.full or dist._likelihood.name != "gaussian":
        return region
    with tf.init_scope():
        margin = dist._source.freshness.state.blocks()["predictive"].rounding().numpy()
    least, most = dist._table("bounds")
    return {
        "lower": tf.maximum(region["lower"] - margin, least),
        "upper": tf.minimum(region["upper"] + margin, most),
    }


def _accepts(output: Any) -> bool:
    is_head = isinstance(output, PredictiveNormal)
    return is_head and output._likelihood.regions == "sets" and not output._multi_label


def _answers(output: Any, request: Request, groups: Any, serving: Serving | None) -> Named:
    if not isinstance(output, PredictiveNormal):
        return {"output": output}
    named = {method: getattr(output, method)() for method in output._likelihood.exported}
    for error in request.errors if _accepts(output) else ():
        named[f"accept_{_percent(error)}"] = output.accept(error)
    for level in request.levels:
        region = _region(output, level, groups, serving)
        named |= {f"{name}_{_percent(level)}": tensor for name, tensor in region.items()}
    if not request.levels:
        return named
    basic, named["p_value"] = serving is not None and serving.basic_ops, output.p_value()
    with _private.ops_replaced(FROM_BASIC_OPS if basic else {}):
        return output._likelihood.best_answer(output.predictive(), widely=not basic) | named


def _prefix(model: keras.Model, place: int, path: tuple[Any, ...]) -> str:
    layer_names = getattr(model, "output_names", None)
    if layer_names and not isinstance(path[0], str):
        return layer_names[place].removesuffix(HEAD_SUFFIX)
    return "_".join(map(str, path))


def named_outputs(
    model: keras.Model,
    structure: Any,
    request: Request,
    group: tf.Tensor | None = None,
    serving: Serving | None = None,
    unchecked: Sequence[tf.Tensor] = (),
) -> Named:
    """`structure` is what `model` has returned.

    `unchecked` are the inputs in which the network does not itself look for NaN.
    """
    outputs, prefixes = keras.tree.flatten(structure), [""]
    if len(outputs) > 1:
        names = distinct([_prefix(model, *each) for each in enumerate(paths_of(structure))])
        prefixes = [f"{name}_" for name in names]
    groups = None if request.keys is None else ListedGroups(request.keys, group)

    def served(output: Any) -> Named:
        named = _answers(output, request, groups, serving)
        needed = serving is not None and serving.basic_ops and evaluation_of(output)
        return for_finite_rows(named, output, unchecked) if needed else named

    try:
        if request.errors and not any(map(_accepts, outputs)):
            raise ValueError(
                "`errors` serves `accept`, which is for a classifier with one class a row. This "
                "model has no such output. Leave out `errors`."
            )
        return {
            prefix + name: tensor
            for prefix, output in zip(prefixes, outputs, strict=True)
            for name, tensor in served(output).items()
        }
    except (ValueError, RuntimeError) as error:
        raise RefusedByHeadError from error
