"""What `total` returns."""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._conformal.groups import keys_for_rows
from keras_nnip._conformal.guarantees import side_slot
from keras_nnip._core.layout import Layout
from keras_nnip._core.rows import align
from keras_nnip._inference.schema import packing
from keras_nnip._layer import lookups
from keras_nnip._likelihoods import LIKELIHOODS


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
        level, layout = lookups.check_share("level", level, 0.9), Layout(*self._sizes)
        t = estimate = tf.constant(lookups.normal_score(level, side), self.dtype)
        keys, plain = keys_for_rows(groups, self.loc), tf.get_static_value(self._plain)
        places = packing("conformal", layout, LIKELIHOODS["gaussian"])
        conformal, slot = lookups.unpacked(places, self._conformal), side_slot(layout.outputs, side)
        if plain is None or np.all(plain):
            t = lookups.if_present(
                conformal,
                lambda: lookups.threshold(conformal, level, slot, keys, self.dtype),
                lambda: estimate,
            )
            t = tf.where(self._plain, t, estimate)
        return lookups.ends(lambda z: self.loc + self.scale * z, t, side)
