"""The distribution that `total` returns."""

from typing import Any

import tensorflow as tf
import tensorflow_probability as tfp
from numpy.typing import ArrayLike

from keras_nnip._conformal import intervals
from keras_nnip._conformal.groups import keys_for_rows
from keras_nnip._core.distributions import TakesArrayIndices, align
from keras_nnip._core.layout import Layout
from keras_nnip._format.packing import packing
from keras_nnip._layer.checks import check_share
from keras_nnip._likelihoods import LIKELIHOODS

TOTAL_TABLES = ("conformal", "tracking", "tracked_groups")


def checked_weights(weights: ArrayLike | tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    found = tf.cast(tf.convert_to_tensor(weights, dtype_hint=mean.dtype), mean.dtype)
    rank = found.shape.rank
    if not rank or not found.shape.is_compatible_with(mean.shape[-rank:]):
        raise ValueError(
            f"`weights` must have one value for each of the {mean.shape[-1]} outputs, or "
            f"the mean's shape. Got shape {found.shape}."
        )
    return found


class Total(TakesArrayIndices, tfp.distributions.Normal):
    """A Normal over a weighted sum of the outputs, of batch shape `(..., 1)`."""

    _indexes: tuple[object, ...] = ()  # as in `PredictiveNormal`

    def __init__(
        self,
        loc: tf.Tensor,
        scale: tf.Tensor,
        rounding: tf.Tensor,  # a bound on the rounding of the terms, which may cancel in `loc`
        weights: tf.Tensor,  # of those terms, which lie along a further, last axis
        tables: dict[str, tf.Tensor],
        plain: tf.Tensor,  # whether it is the sum that `conformalize` and `track` scored
        sizes: tuple[Any, ...],
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        name: str = "Total",
    ) -> None:
        super().__init__(loc, scale, validate_args, allow_nan_stats, name)
        own = {"rounding": rounding, "weights": weights, "tables": tables}
        own |= {"plain": plain, "sizes": tuple(sizes)}
        # Past `tf.Module`, which would wrap the dict and the tuple.
        self.__dict__.update({f"_{key}": value for key, value in own.items()})
        self._parameters = self._no_dependency(self.parameters | own)

    @classmethod
    def _parameter_properties(
        cls, dtype: tf.DType, num_classes: int | None = None
    ) -> dict[str, object]:
        normal = tfp.distributions.Normal.parameter_properties(dtype)
        rank = tfp.util.ParameterProperties
        return normal | {"rounding": rank(event_ndims=0), "weights": rank(event_ndims=1)}

    def copy(self, **overrides: object) -> "Total":
        """With another `loc` or `scale`, its interval is an estimate."""
        moved = {"plain": tf.constant(False)} if overrides.keys() & {"loc", "scale"} else {}
        return super().copy(**overrides | moved)

    def _sum(self, y: tf.Tensor) -> tf.Tensor:
        """Adds up targets that have a value for each output. Any others are sums already."""
        width, shape = self._weights.shape[-1], self.loc.shape
        if shape[-1:] != [1] or width == 1 or not y.shape.is_compatible_with([*shape[:-1], width]):
            return align(y, self.loc)
        return tf.reduce_sum(tf.cast(y, self.dtype)[..., None, :] * self._weights, -1)

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return super()._log_prob(self._sum(x))

    def _z(self, x: tf.Tensor, scale: tf.Tensor | None = None) -> tf.Tensor:
        return super()._z(self._sum(x), scale)

    def _table(self, name: str) -> Any:
        layout = Layout(*self._sizes)
        return packing(name, layout, LIKELIHOODS["gaussian"]).table(self._tables[name])

    @tf.autograph.experimental.do_not_convert
    def interval(
        self, level: float = 0.9, *, side: str = "both", groups: ArrayLike | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`(low, high)`, as for `PredictiveNormal.interval`.

        Only the plain sum's is guaranteed after `conformalize`. Without that, `track` adjusts it.

        >>> low, high = calibrated_model(x).total().interval(0.9)
        >>> low.shape
        TensorShape([200, 1])
        """
        level, outputs = check_share("level", level, 0.9), Layout(*self._sizes).outputs
        request = intervals.Request(level, side, keys_for_rows(groups, self.loc, self._indexes))
        low, high = intervals.scores_of_sum(self._table, request, outputs, self._plain, self.dtype)
        low, high = self.scale * low - self._rounding, self.scale * high + self._rounding
        return self.loc + low, self.loc + high
