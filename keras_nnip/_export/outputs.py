"""What an artifact returns: plain tensors, which need neither this package nor TFP."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._conformal.groups import ListedGroups
from keras_nnip._data.models import HEAD_SUFFIX, Path, distinct, paths_of
from keras_nnip._export.caution import Named, for_finite_rows
from keras_nnip._export.request import Request
from keras_nnip._export.special import FROM_BASIC_OPS
from keras_nnip._layer.decided import decided, named
from keras_nnip._layer.distribution import PredictiveNormal, evaluation_of
from keras_nnip._layer.evaluation import Serving


class RefusedByHeadError(Exception):
    """Carries a head's own error, which no other format would cure, out of a converter."""


def _region(
    dist: PredictiveNormal, level: float, groups: ListedGroups | None, serving: Serving | None
) -> Named:
    """The set or the interval. Where float32 is too coarse, the ends allow for its rounding."""
    if dist._likelihood.takes_logits:
        return {"set": dist.prediction_set(level, groups=groups)}
    ends = dist.interval(level, side=dist._widest_promise, groups=groups)
    region = dict(zip(("lower", "upper"), ends, strict=True))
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


def _answers(
    output: PredictiveNormal | tf.Tensor,
    request: Request,
    groups: ListedGroups | None,
    serving: Serving | None,
) -> Named:
    if not isinstance(output, PredictiveNormal):
        return {"output": output}
    found = {"mean": output.mean(), "stddev": output.stddev(), "novelty": output.novelty()}
    if output._likelihood.takes_logits:
        found["probs"] = output.probs()
    found |= decided(output, request.errors, request.precisions)
    for level in request.levels:
        region = _region(output, level, groups, serving)
        found |= {named(kind, level): tensor for kind, tensor in region.items()}
    if not request.levels:
        return found
    found["p_value"], basic = output.p_value(), serving is not None and serving.basic_ops
    with _private.ops_replaced(FROM_BASIC_OPS if basic else {}):
        predictive = output.predictive()
        if output._likelihood.takes_logits:
            probs = output._classifier("probs").probs(predictive.logits_parameter())
            return {"predictive_probs": probs} | found
        # Only TensorFlow's own runtime is sure to have float64.
        mean = predictive._mean_in_own_dtype() if basic else predictive.mean()
        return {"predictive_mean": mean} | found


def _prefix(model: keras.Model, place: int, path: Path) -> str:
    layer_names = getattr(model, "output_names", None)
    if layer_names and not isinstance(path[0], str):
        return layer_names[place].removesuffix(HEAD_SUFFIX)
    return "_".join(map(str, path))


def named_outputs(
    model: keras.Model,
    structure: object,
    request: Request,
    group: tf.Tensor | None = None,
    serving: Serving | None = None,
    unchecked: Sequence[tf.Tensor] = (),
) -> Named:
    """The artifact's outputs by name, from the `structure` that `model` has returned.

    `unchecked` are the inputs in which the network does not itself look for NaN.
    """
    outputs, prefixes = keras.tree.flatten(structure), [""]
    if len(outputs) > 1:
        names = distinct([_prefix(model, *each) for each in enumerate(paths_of(structure))])
        prefixes = [f"{name}_" for name in names]
    groups = None if request.keys is None else ListedGroups(request.keys, group)

    def served(output: PredictiveNormal | tf.Tensor) -> Named:
        found = _answers(output, request, groups, serving)
        call = evaluation_of(output) if serving and serving.basic_ops else None
        return for_finite_rows(found, output, call.reading, unchecked) if call else found

    try:
        return {
            prefix + name: tensor
            for prefix, output in zip(prefixes, outputs, strict=True)
            for name, tensor in served(output).items()
        }
    except (ValueError, RuntimeError) as error:
        raise RefusedByHeadError from error
