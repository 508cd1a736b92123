"""What `total` returns."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._conformal import decisions
from keras_nnip._conformal.groups import keys_for_rows
from keras_nnip._core.layout import Layout
from keras_nnip._core.rows import align
from keras_nnip._inference.schema import packing
from keras_nnip._layer.checks import check_share
from keras_nnip._likelihoods import LIKELIHOODS


def checked_weights(weights: Any, mean: tf.Tensor) -> tf.Tensor:
    weights = tf.cast(tf.convert_to_tensor(weights, dtype_hint=mean.dtype), mean.dtype)
    rank = weights.shape.rank
    if not rank or not weights.shape.is_compatible_with(mean.shape[-rank:]):
        raise ValueError(
            f"`weights` must have one value for each of the {mean.shape[-1]} outputs, or "
            f"the mean's shape. Got shape {weights.shape}."
        )
    return weights


class Total(tfp.distributions.Normal):
    """A Normal over a weighted sum of the outputs, of batch shape `(..., 1)`."""

    def __init__(
        self,
        loc: tf.Tensor,
        scale: tf.Tensor,
        conformal: tf.Tensor,
        plain: tf.Tensor,  # whether it is the sum that `conformalize` scored
        sizes: tuple[Any, ...],
        name: str = "Total",
    ) -> None:
        super().__init__(loc, scale, name=name)
        self._conformal, self._plain, self._sizes = conformal, plain, tuple(sizes)
        rest = {"conformal": conformal, "plain": plain, "sizes": self._sizes, "name": name}
        self._parameters = {"loc": loc, "scale": scale, **rest}

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return tfp.distributions.Normal.parameter_properties(dtype)

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return super()._log_prob(align(x, self.loc))

    def _z(self, x: tf.Tensor, scale: tf.Tensor | None = None) -> tf.Tensor:
        return super()._z(align(x, self.loc), scale)

    @tf.autograph.experimental.do_not_convert
    def interval(
        self, level: float = 0.9, *, side: str = "both", groups: Any = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`(low, high)`, as for `PredictiveNormal.interval`. Only the plain sum's is guaranteed.

        >>> low, high = calibrated_model(x).total().interval(0.9)
        >>> low.shape
        TensorShape([200, 1])
        """
        level, layout = check_share("level", level, 0.9), Layout(*self._sizes)
        limit = tf.constant(decisions.normal_score(level, side), self.dtype)
        keys, plain = keys_for_rows(groups, self.loc), tf.get_static_value(self._plain)
        if plain is None or np.all(plain):
            table = packing("conformal", layout, LIKELIHOODS["gaussian"]).table(self._conformal)
            # The sum's slots follow the last output's.
            found = decisions.score_limit(table, layout.outputs, level, side, keys, self.dtype)
            limit = tf.where(self._plain, found, limit)
        low, high = decisions.end_scores(limit, side)
        return self.loc + self.scale * low, self.loc + self.scale * high
