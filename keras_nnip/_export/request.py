"""What an artifact is asked to take and to serve, checked before any work is done."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import _private
from keras_nnip._backend import Nested
from keras_nnip._conformal.groups import group_keys
from keras_nnip._layer.checks import check_shares

GROUP = tf.TensorSpec([None], tf.int32, "group")
_INPUT_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")  # TensorFlow's rule for op names


class Request(NamedTuple):
    levels: tuple[float, ...] = ()
    keys: np.ndarray | None = None  # of the listed groups
    errors: tuple[float, ...] = ()
    precisions: tuple[float, ...] = ()


def checked_request(
    levels: Sequence[float], groups: Any, errors: Sequence[float], precisions: Sequence[float]
) -> Request:
    decisions = check_shares("errors", errors, 0.05), check_shares("precisions", precisions, 0.8)
    request = Request(check_shares("levels", levels, 0.9), None, *decisions)
    if groups is None:
        return request
    if np.ndim(groups) != 1 or not len(groups):
        raise ValueError(
            "`groups` must list the labels that the input `group` will index, as in "
            f"['north', 'south']. Got {groups!r}."
        )
    keys = group_keys(groups).numpy()
    if len(np.unique(keys)) < len(keys):
        raise ValueError("`groups` must list each label once, and not one for each row.")
    if not request.levels:
        raise ValueError("`groups` changes only intervals and sets. Pass `levels` too.")
    return request._replace(keys=keys)


def signature_of(model: keras.Model) -> Nested[tf.TensorSpec]:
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


def _refuse_names(specs: Nested[tf.TensorSpec], unfit: Callable[[str], bool], reason: str) -> None:
    for name in filter(None, (getattr(spec, "name", None) for spec in tf.nest.flatten(specs))):
        if unfit(name):
            raise ValueError(
                f"The model has an input named {name!r}, so nothing was written. {reason} Rename "
                "that keras.Input, or pass `input_signature` with another `name` in its TensorSpec."
            )


def require_plain_names(arguments: list[Nested[tf.TensorSpec]]) -> None:
    """Blames an odd input name for an export that has failed. Some formats allow such names."""
    reason = "Use only the letters a to z, digits and _, with no spaces."
    _refuse_names(arguments, lambda name: not _INPUT_NAME.fullmatch(name), reason)


def arguments_of(signature: Nested[tf.TensorSpec], request: Request) -> list[Nested[tf.TensorSpec]]:
    """The artifact's arguments: the model's input, and then `group` if it has groups."""
    if request.keys is None:
        return [signature]
    reason = "With `groups`, the export has an input of that name itself."
    _refuse_names(signature, lambda name: name.lower() == GROUP.name, reason)
    return [signature, GROUP]
