"""Which likelihood a head has, and whether the loss and the targets agree with it."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_nnip._graph.wiring import Wiring

LIKELIHOODS = ("gaussian", "categorical", "bernoulli")
_REGRESSION_LOSSES = ("meansquared", "meanabsolute", "huber", "logcosh", "gaussiannll")


class LossKind(NamedTuple):
    likelihood: str | None  # None for a loss that we do not know
    from_logits: bool = False
    ignore_class: int | None = None

    @classmethod
    def of(cls, loss: Any) -> "LossKind":
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
        if "crossentropy" in name and ("binary" in name or "categorical" in name):
            kind = "bernoulli" if "binary" in name else "categorical"
            config = loss.get_config() if isinstance(loss, keras.losses.Loss) else {}
            return cls(kind, config.get("from_logits", False), config.get("ignore_class"))
        return cls("gaussian" if name.startswith(_REGRESSION_LOSSES) else None)


def from_wiring(given: str | None, wiring: Wiring, outputs: int) -> str | None:
    """None for a linear read-out, which is left to the compiled loss."""
    likelihood = given or wiring.squash or (None if wiring.linear else "gaussian")
    if likelihood not in (None, "gaussian", wiring.squash) and not wiring.linear:
        raise ValueError(
            f"likelihood={given!r} does not suit the read-out's activation. It needs logits, or "
            'else a softmax for "categorical" and a sigmoid for "bernoulli".'
        )
    if likelihood == "categorical" and outputs < 2:
        raise ValueError('One output is too few for "categorical". Use likelihood="bernoulli".')
    return likelihood


def settle(fixed: str | None, wiring: Wiring, loss: LossKind) -> str:
    """The likelihood to calibrate with."""
    likelihood = fixed or loss.likelihood or "gaussian"
    if loss.likelihood not in (None, likelihood):
        raise ValueError(
            f"The head's likelihood is {likelihood!r}, but the compiled loss is a "
            f"{loss.likelihood!r} one. Change the loss, or pass likelihood={loss.likelihood!r}."
        )
    if loss.likelihood in LIKELIHOODS[1:] and wiring.linear and not loss.from_logits:
        raise ValueError(
            "The loss expects probabilities, but the head's read-out is linear. Give the loss "
            "from_logits=True, or end the network in a softmax or sigmoid. Several sigmoid units "
            'count as the read-out only with likelihood="bernoulli".'
        )
    return likelihood


def check_target_width(likelihood: str, width: int, outputs: int) -> None:
    if width != outputs and not (likelihood == "categorical" and width == 1):
        raise ValueError(
            f"The target has {width} values a row, but the head has {outputs} outputs. Reshape y, "
            f"or give the model a read-out that is {width} wide, as in SparseGPHead({width})."
            + (width == 1)
            * ' For class numbers and logits, pass likelihood="categorical".'
        )


def check_labels(likelihood: str, target: tf.Tensor, outputs: int) -> None:
    if likelihood == "gaussian":
        return
    if target.shape[1] != outputs:
        valid = (target >= 0) & (target < outputs) & (target == tf.round(target))
        wanted = f"class numbers from 0 to {outputs - 1}"
    elif likelihood == "categorical":
        valid = (target >= 0) & (tf.abs(tf.reduce_sum(target, 1, keepdims=True) - 1) < 1e-2)
        wanted = "one-hot rows, or probabilities that sum to 1"
    else:
        valid, wanted = (target >= 0) & (target <= 1), "values from 0 to 1"
    if not tf.reduce_all(valid):
        raise ValueError(
            f"The targets of a {likelihood!r} likelihood must be {wanted}, and these are not. "
            'Correct them, or pass likelihood="gaussian" for regression.'
        )
