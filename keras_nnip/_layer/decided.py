"""`accept` and `select` at several levels, under the names that `export` and `audit` share."""

from collections.abc import Sequence
from decimal import Decimal

import tensorflow as tf

from keras_nnip._gp.problem import Setup
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._likelihoods.protocol import Likelihood


def named(kind: str, level: float) -> str:
    """The name of a decision at a level, such as "set_90", or "set_97_5" for 0.975."""
    return f"{kind}_{(100 * Decimal(repr(level))).normalize():f}".replace(".", "_")


def _accepts(likelihood: Likelihood, outputs: int) -> bool:
    return likelihood.takes_logits and not likelihood.multi_label(outputs)


def require_deciding(
    heads: Sequence[Setup], errors: Sequence[float], precisions: Sequence[float]
) -> None:
    """Raises unless some head serves each request."""
    if errors and not any(_accepts(head.likelihood, head.layout.outputs) for head in heads):
        raise ValueError(
            "`errors` serves `accept`, which is for a classifier with one class a row. This "
            "model has no such output. Leave out `errors`."
        )
    if precisions and not any(head.likelihood.takes_logits for head in heads):
        raise ValueError(
            "`precisions` serves `select`, which is for a classifier. This model has no such "
            "output. Leave out `precisions`."
        )


def decided(
    dist: PredictiveNormal, errors: Sequence[float], precisions: Sequence[float]
) -> dict[str, tf.Tensor]:
    """The results of `accept` and `select` by name, as far as this kind of head has them."""
    errors = errors if _accepts(dist._likelihood, dist._layout.outputs) else ()
    precisions = precisions if dist._likelihood.takes_logits else ()
    found = {named("accept", error): dist.accept(error) for error in errors}
    return found | {named("select", precision): dist.select(precision) for precision in precisions}
