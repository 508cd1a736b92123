"""The predictive distributions of real targets and of counts: monotone maps of a standard normal.

`W = loc + scale T(z)`, where `T(z) = (sinh(tz) + k (cosh(tz) - 1)) / t`. That is Johnson's SU, put
so that `loc` is the median and `scale` the slope there. A tail `t` of 0 gives the Normal, and as
the skew `k` nears ±1 it becomes a log-normal.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import special
from tensorflow_probability.python.distributions.distribution import DiscreteDistributionMixin

from keras_nnip._core.distributions import TakesArrayIndices, align
from keras_nnip._core.rounding import outward, rounding_error
from keras_nnip._core.types import Array, Distribution

# `T` divides by the tail. At this one it is `z`, to float32's precision.
LEAST_TAIL = 1e-3
# The count `n` is the `W` from `sqrt(n - 1/4)` to `sqrt(n + 3/4)`. A Poisson's `W` is near normal.
COUNT_OFFSET = 0.25
# A count that a bijector has taken there and back is whole only to within this.
_NEARLY_WHOLE = 1e-4
_MOMENT_SCORES, _SCORES_AT_ONCE = np.linspace(-8, 8, 129), 32
_QUICK_SCORES = np.linspace(-4, 4, 17)
_QUICK_MASSES = special.softmax(-(_QUICK_SCORES**2) / 2)
_PARAMETERS = (
    *("loc", "scale", "tail", "skew", "low", "high"),
    *("lower_edge", "upper_edge", "lower_gap", "upper_gap"),
    *("lower_knee", "upper_knee", "lower_slope", "upper_slope"),
)


def count_to_root(count: Array) -> tf.Tensor:
    """The value of `W` that stands for a count."""
    return tf.sqrt(tf.nn.relu(count + COUNT_OFFSET))


def root_to_count(root: np.ndarray) -> np.ndarray:
    return np.maximum(root, 0) ** 2 - COUNT_OFFSET


def warp(z: tf.Tensor | float, scale: tf.Tensor, tail: tf.Tensor, skew: tf.Tensor) -> tf.Tensor:
    """`scale T(z)`, by the ops that LiteRT and ONNX have: `sinh = tanh cosh` is exact near 0."""
    angle = tail * z
    sinh = tf.tanh(angle) * (tf.exp(angle) + tf.exp(-angle)) / 2
    return scale / tail * sinh * (1 + skew * tf.tanh(angle / 2))


def unwarp(error: Array, scale: Array, tail: Array, skew: Array) -> tuple[tf.Tensor, tf.Tensor]:
    """The `z` at which `warp` gives `error`, and its slope there."""
    shifted, rest = tail * error / scale + skew, 1 - tf.square(skew)
    z = (tf.asinh(shifted * tf.math.rsqrt(rest)) - tf.atanh(skew)) / tail
    return z, scale * tf.sqrt(tf.square(shifted) + rest)


def mean_less_median(scale: tf.Tensor, tail: tf.Tensor, skew: tf.Tensor) -> tf.Tensor:
    """`E[W] - loc = scale k (exp(t²/2) - 1) / t`."""
    return scale * skew * (tf.exp(tf.square(tail) / 2) - 1) / tf.maximum(tail, LEAST_TAIL)


def latent_variance(scale: tf.Tensor, tail: tf.Tensor, skew: tf.Tensor) -> tf.Tensor:
    """`Var[W] = scale² r (1 + r (1 + k²) / 2) / t²`, where `r = exp(t²) - 1`."""
    square = tf.square(tf.maximum(tail, LEAST_TAIL))
    # This form of `r` does not cancel, and uses only ops that every export has.
    rise = tf.tanh(square / 2) * (tf.exp(square) + 1)
    return tf.square(scale) * rise / square * (1 + rise * (1 + tf.square(skew)) / 2)


def _standard_normal(dtype: tf.DType = tf.float64) -> Distribution:
    return tfp.distributions.Normal(tf.zeros([], dtype), 1)


def _log_between(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """`log(Φ(high) - Φ(low))`, taken in the lower tail, where it does not cancel."""
    flip = low > -high
    low, high = tf.where(flip, -high, low), tf.where(flip, -low, high)
    # Finite, so that the gradient is.
    low, high = (_standard_normal().log_cdf(tf.clip_by_value(z, -1e10, 30)) for z in (low, high))
    return high + tf.math.log(-tf.math.expm1(tf.minimum(low - high, -1e-300)))


class Warped(TakesArrayIndices, tfp.distributions.AutoCompositeTensorDistribution):
    """A real target's distribution. Three monotone maps take `W` to the target `Y`, in turn:

    1. Beyond each knee, `W` is stretched by a slope. That gives wild targets their tail.
    2. All values from an edge to its gap beyond become the edge, and those further out move in.
       That gives a point mass to a least or greatest target that many rows share.
    3. The result is clipped to `low` and `high`.

    Slopes of 1 and gaps of 0 change nothing, and a missing edge has the other's value. `log_prob`
    is a log mass on a bound or an edge, and elsewhere a log density.
    """

    _wide = tf.float64  # for scores and moments

    def __init__(
        self,
        loc: tf.Tensor,
        scale: tf.Tensor,
        tail: tf.Tensor,
        skew: tf.Tensor,
        low: tf.Tensor,
        high: tf.Tensor,
        name: str | None = None,
        lower_edge: tf.Tensor | None = None,
        upper_edge: tf.Tensor | None = None,
        lower_gap: tf.Tensor | None = None,
        upper_gap: tf.Tensor | None = None,
        validate_args: bool = False,
        allow_nan_stats: bool = True,
        lower_knee: tf.Tensor | None = None,
        upper_knee: tf.Tensor | None = None,
        lower_slope: tf.Tensor | None = None,
        upper_slope: tf.Tensor | None = None,
    ) -> None:
        zero = tf.zeros([], loc.dtype)
        edges = [zero if e is None else e for e in (lower_edge, upper_edge, lower_gap, upper_gap)]
        self.loc, self.scale, self.tail, self.skew = loc, scale, tail, skew
        self.low, self.high = low, high
        self._lower_edge, self._upper_edge, self._lower_gap, self._upper_gap = edges
        knees = [zero if knee is None else knee for knee in (lower_knee, upper_knee)]
        slopes = [zero + 1 if slope is None else slope for slope in (lower_slope, upper_slope)]
        self._lower_knee, self._upper_knee, self._lower_slope, self._upper_slope = *knees, *slopes
        values = loc, scale, tail, skew, low, high, *edges, *knees, *slopes
        given = dict(zip(_PARAMETERS, values, strict=True))
        checks = {"validate_args": validate_args, "allow_nan_stats": allow_nan_stats}
        super().__init__(
            dtype=loc.dtype,
            reparameterization_type=tfp.distributions.NOT_REPARAMETERIZED,
            **checks,
            parameters={**given, **checks, "name": name},
            name=name or type(self).__name__,
        )

    @classmethod
    def _parameter_properties(cls, dtype: tf.DType, num_classes: None = None) -> dict[str, object]:
        return {name: tfp.util.ParameterProperties() for name in _PARAMETERS}

    def _event_shape(self) -> tf.TensorShape:
        return tf.TensorShape([])

    def _event_shape_tensor(self) -> tf.Tensor:
        return tf.zeros([0], tf.int32)

    def _widened(self) -> list[tf.Tensor]:
        """The four parameters of `W`, in the dtype of scores and moments."""
        values = self.loc, self.scale, tf.maximum(self.tail, LEAST_TAIL), self.skew
        return [tf.cast(value, self._wide) for value in values]

    def _latent(self, z: tf.Tensor | float) -> tf.Tensor:
        """`W` at the normal score `z`, stretched beyond the knees."""
        w = self.loc + warp(z, self.scale, tf.maximum(self.tail, LEAST_TAIL), self.skew)
        w = tf.maximum(w, self._upper_knee + self._upper_slope * (w - self._upper_knee))
        return tf.minimum(w, self._lower_knee + self._lower_slope * (w - self._lower_knee))

    def _stretches(self) -> list[tf.Tensor]:
        values = self._lower_knee, self._upper_knee, self._lower_slope, self._upper_slope
        return [tf.cast(value, self._wide) for value in values]

    def _inverse(self, latent: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`z` and `dW/dz` at a value of `W`, in float64."""
        loc, scale, tail, skew = self._widened()
        # An infinite value, such as a missing bound, would make the gradient NaN.
        latent = tf.cast(latent, self._wide)
        infinite = tf.math.is_inf(latent)
        w, (lower, upper, down, up) = tf.where(infinite, loc, latent), self._stretches()
        stretch = tf.where(w < lower, down, 1) * tf.where(w > upper, up, 1)
        w += (1 - 1 / down) * tf.nn.relu(lower - w) - (1 - 1 / up) * tf.nn.relu(w - upper)
        z, slope = unwarp(w - loc, scale, tail, skew)
        return tf.where(infinite, latent, z), slope * stretch

    def _at_score(self, z: tf.Tensor | float) -> tf.Tensor:
        """The quantile at `Φ(z)`. Infinite scores give the bounds."""
        w, lower, upper = self._latent(z), self._lower_edge, self._upper_edge
        below = tf.minimum(w - lower + self._lower_gap, 0)
        above = tf.maximum(w - upper - self._upper_gap, 0)
        edged = tf.minimum(tf.maximum(w, lower), upper) + self._squeeze * (below + above)
        y = tf.where(self._lower_gap + self._upper_gap > 0, edged, w)
        return tf.minimum(tf.maximum(y, self.low), self.high)

    @property
    def _squeeze(self) -> tf.Tensor:
        """The factor on the tails beyond two edges, between which few rows may pin the scale."""
        span, gaps = self._upper_edge - self._lower_edge, self._lower_gap + self._upper_gap
        return tf.where(span > 0, span / tf.maximum(span + gaps, 1e-30), tf.ones_like(gaps))

    def _latent_ends(self, y: tf.Tensor) -> list[tf.Tensor]:
        """The least and the greatest `W` that give `y`, but for the bounds, in float64."""
        edges = self._lower_edge, self._upper_edge
        parts = y, *edges, self._lower_gap, self._upper_gap, self._squeeze
        y, lower, upper, down, up, squeeze = (tf.cast(part, self._wide) for part in parts)
        finite = tf.where(tf.math.is_inf(y), lower, y)
        w = y + (1 / squeeze - 1) * (finite - tf.minimum(tf.maximum(finite, lower), upper))
        least = w + tf.where(y > upper, up, 0) - tf.where(y <= lower, down, 0)
        return [least, w + tf.where(y >= upper, up, 0) - tf.where(y < lower, down, 0)]

    def _exact_scores(self, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        below, up_to = (self._inverse(end)[0] for end in self._latent_ends(y))
        low, high = self.low, self.high
        return _ends(below, y <= low, y > high), _ends(up_to, y < low, y >= high)

    def _interval(
        self, low: tf.Tensor, high: tf.Tensor, limits: Array
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The quantiles at two normal scores, rounded outward. `limits` are the rounded bounds."""
        low, high = self._at_score(low), self._at_score(high)
        (lower, upper), (least, most) = self._rounded(low, high), limits
        return (
            tf.where(low <= self.low, least, tf.maximum(lower, least)),
            tf.where(high >= self.high, most, tf.minimum(upper, most)),
        )

    def _rounded(self, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return outward(low, high)

    def _target(self, y: Array) -> tf.Tensor:
        """`y` in our shape and dtype. If float32 had moved it off a bound, it is put back on it."""
        y = align(y, self.loc)
        for bound in (self.low, self.high) if self.dtype == tf.float64 else ():
            y = tf.where(y == tf.cast(tf.cast(bound, tf.float32), tf.float64), bound, y)
        return y

    def _scores(self, y: Array) -> tuple[tf.Tensor, tf.Tensor]:
        """`Φ⁻¹(P(Y < y))` and `Φ⁻¹(P(Y ≤ y))`."""
        below, up_to = self._exact_scores(self._target(y))
        return tf.cast(below, self.dtype), tf.cast(up_to, self.dtype)

    def _of_score(self, function: Callable, y: tf.Tensor, sign: int = 1) -> tf.Tensor:
        return tf.cast(function(sign * self._exact_scores(self._target(y))[1]), self.dtype)

    def _cdf(self, y: tf.Tensor) -> tf.Tensor:
        return self._of_score(_standard_normal().cdf, y)

    def _log_cdf(self, y: tf.Tensor) -> tf.Tensor:
        return self._of_score(_standard_normal().log_cdf, y)

    def _survival_function(self, y: tf.Tensor) -> tf.Tensor:
        return self._of_score(_standard_normal().cdf, y, -1)

    def _log_survival_function(self, y: tf.Tensor) -> tf.Tensor:
        return self._of_score(_standard_normal().log_cdf, y, -1)

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        y = self._target(y)
        least, most = self._latent_ends(y)
        z, slope = self._inverse(least)
        beyond = (y < self._lower_edge) | (y > self._upper_edge)
        slope *= tf.cast(tf.where(beyond, self._squeeze, 1), self._wide)
        density = _standard_normal().log_prob(z) - tf.math.log(slope)
        has_mass = (y == self.low) | (y == self.high) | (least < most)
        value = tf.where(has_mass, _log_between(*self._exact_scores(y)), density)
        return self._or_impossible(value, (y < self.low) | (y > self.high) | tf.math.is_inf(y))

    def _or_impossible(self, log_prob: tf.Tensor, impossible: tf.Tensor) -> tf.Tensor:
        return tf.where(impossible, tf.constant(-np.inf, self.dtype), tf.cast(log_prob, self.dtype))

    def _quantile(self, level: tf.Tensor) -> tf.Tensor:
        return self._at_score(tf.math.ndtri(level))

    def _sample_n(self, n: tf.Tensor, seed: object = None) -> tf.Tensor:
        zeros = tf.zeros(self.batch_shape_tensor(), self.dtype)
        return self._at_score(tfp.distributions.Normal(zeros, 1).sample(n, seed))

    def _moments(self) -> list[tf.Tensor]:
        """The median, and the first two moments about it: of the masses, then of the rest."""
        median, cdf = tf.cast(self._at_score(0.0), self._wide), _standard_normal(self._wide).cdf
        edges = (
            tf.clip_by_value(e + tf.zeros_like(self.loc), self.low, self.high)
            for e in (self._lower_edge, self._upper_edge)
        )
        points = [self.low, *edges, self.high]
        scores = [[tf.clip_by_value(z, -40, 40) for z in self._exact_scores(y)] for y in points]
        first = second = reached = tf.zeros_like(median)
        for point, (below, up_to) in zip(points, scores, strict=True):
            # Two of these points may be one, whose mass counts once.
            mass, reached = cdf(up_to) - tf.maximum(cdf(below), reached), cdf(up_to)
            step = tf.where(tf.math.is_inf(point), median, tf.cast(point, self._wide)) - median
            first, second = first + mass * step, second + mass * tf.square(step)
        # On each stretch between them, `Y - median = factor (W - about)`.
        squeeze = tf.cast(self._squeeze, self._wide)
        lower, upper = (tf.cast(edge, self._wide) for edge in (self._lower_edge, self._upper_edge))
        stretches = [
            (squeeze, lower - tf.cast(self._lower_gap, self._wide) + (median - lower) / squeeze),
            (1.0, median),
            (squeeze, upper + tf.cast(self._upper_gap, self._wide) + (median - upper) / squeeze),
        ]
        for i, (factor, about) in enumerate(stretches):
            start, stop = scores[i][1], scores[i + 1][0]
            more = self._partial_moments(start, tf.maximum(start, stop), about)
            first, second = first + factor * more[0], second + factor**2 * more[1]
        return [median, first, second]

    def _partial_moments(self, a: tf.Tensor, b: tf.Tensor, about: tf.Tensor) -> list[tf.Tensor]:
        """`E[(W - about)ⁿ; a < z < b]`, for `n` of 1 and 2."""
        (loc, *shape), (lower, upper, down, up) = self._widened(), self._stretches()
        # A missing knee moves out of the way of the other.
        below = tf.where(down > 1, tf.clip_by_value(unwarp(lower - loc, *shape)[0], a, b), a)
        above = tf.where(up > 1, tf.clip_by_value(unwarp(upper - loc, *shape)[0], below, b), b)
        pieces = [
            (a, below, lower + (about - lower) / down, down),
            (below, above, about, tf.ones_like(up)),
            (above, b, upper + (about - upper) / up, up),
        ]
        zeros = tf.zeros_like(below + above + about)
        *ends, slopes = (tf.stack([zeros + v for v in each]) for each in zip(*pieces, strict=True))
        first, second = self._unstretched_moments(*ends)
        return [tf.reduce_sum(slopes * first, 0), tf.reduce_sum(tf.square(slopes) * second, 0)]

    def _unstretched_moments(self, a: tf.Tensor, b: tf.Tensor, about: tf.Tensor) -> list[tf.Tensor]:
        """The same without the knees, where `W` is a sum of exponentials of `z`."""
        loc, scale, tail, skew = self._widened()
        side, cdf = tf.where(a > 0, -tf.ones_like(a), 1), _standard_normal(self._wide).cdf

        def inside(power: int) -> tf.Tensor:
            """`E[exp(power t z); a < z < b]`."""
            m = power * tail
            return tf.exp(tf.square(m) / 2) * side * (cdf(side * (b - m)) - cdf(side * (a - m)))

        up, down = scale / tail * (skew + 1) / 2, scale / tail * (skew - 1) / 2
        level, share = loc - about - scale / tail * skew, inside(0)
        waves = up * inside(1) + down * inside(-1)
        second = (tf.square(level) + 2 * up * down) * share + 2 * level * waves
        second += tf.square(up) * inside(2) + tf.square(down) * inside(-2)
        return [level * share + waves, second]

    def _is_plain(self) -> bool:
        """Whether `Y` is known to be `W` itself, with no bound, edge or knee."""
        if not tf.executing_eagerly() or isinstance(self, DiscreteDistributionMixin):
            return False
        unbounded = np.isinf(self.low).all() and np.isinf(self.high).all()
        straight = np.all(self._lower_slope * self._upper_slope == 1)
        return bool(unbounded and straight and not np.any(self._lower_gap + self._upper_gap))

    def _mean(self) -> tf.Tensor:
        if self._is_plain():
            loc, *shape = self._widened()
            return tf.cast(loc + mean_less_median(*shape), self.dtype)
        median, first, _ = self._moments()
        return tf.clip_by_value(tf.cast(median + first, self.dtype), self.low, self.high)

    def _smooth_quantiles(self, z: tf.Tensor) -> tf.Tensor:
        return self._at_score(z)

    def _quick_moments(self) -> list[tf.Tensor]:
        """The mean and the variance to a few per cent, by a sum that has only basic ops."""
        shape = [-1] + self.loc.shape.rank * [1]
        z, mass = (
            tf.constant(v.reshape(shape), self.dtype) for v in (_QUICK_SCORES, _QUICK_MASSES)
        )
        median = self._smooth_quantiles(0.0)
        steps = self._smooth_quantiles(z) - median
        lead = tf.reduce_sum(mass * steps, 0)
        return [median + lead, tf.reduce_sum(mass * tf.square(steps - lead), 0)]

    def _mean_in_own_dtype(self) -> tf.Tensor:
        """For runtimes that have neither float64 nor infinity. It is within 1e-3 of the scale."""
        low, high = (self._at_score(float(z)) for z in _MOMENT_SCORES[[0, -1]])
        narrow = self.copy(low=low, high=high)
        narrow._wide = self.dtype
        return narrow.mean()

    def _variance(self) -> tf.Tensor:
        _, first, second = self._moments()
        return tf.cast(tf.nn.relu(second - tf.square(first)), self.dtype)


def _ends(z: tf.Tensor, nothing: tf.Tensor, everything: tf.Tensor) -> tf.Tensor:
    infinity = tf.constant(np.inf, z.dtype)
    return tf.where(nothing, -infinity, tf.where(everything, infinity, z))


class WarpedCount(DiscreteDistributionMixin, Warped):
    """`Y = clip(round(W² - 1/4), low, high)`, where a negative `W` counts as 0.

    The mixin tells a TFP bijector that `log_prob` is a mass, which takes no Jacobian.
    """

    def _at_score(self, z: tf.Tensor | float) -> tf.Tensor:
        count = tf.math.ceil(tf.square(tf.nn.relu(self._latent(z))) - (COUNT_OFFSET + 0.5))
        # Adding 0 turns the -0 of `ceil` into 0.
        return tf.minimum(tf.maximum(count, self.low), self.high) + 0.0

    def _smooth_quantiles(self, z: tf.Tensor) -> tf.Tensor:
        """A ramp for the step from 0 to 1, and a line for the rest."""
        count = tf.square(tf.nn.relu(self._latent(z))) - COUNT_OFFSET
        count = tf.clip_by_value(2 * count - 0.5, 0, 1) + tf.nn.relu(count - 1)
        return tf.minimum(tf.maximum(count, self.low), self.high)

    def _rounded(self, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The whole numbers within the rounded ends. Only counts of millions are moved."""
        low, high = outward(low, high)
        return tf.math.ceil(low), tf.floor(high)

    def _score_up_to(self, count: tf.Tensor) -> tf.Tensor:
        z = self._inverse(count_to_root(tf.nn.relu(tf.cast(count, self._wide)) + 0.5))[0]
        return _ends(z, count < self.low, count >= self.high)

    def _exact_scores(self, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self._score_up_to(tf.math.ceil(y) - 1), self._score_up_to(tf.floor(y))

    def _log_prob(self, y: tf.Tensor) -> tf.Tensor:
        whole = tf.round(y := self._target(y))
        y = tf.where(tf.abs(y - whole) <= _NEARLY_WHOLE + rounding_error(y), whole, y)
        below, up_to = self._exact_scores(y)
        return self._or_impossible(_log_between(below, up_to), below >= up_to)

    def _moments(self) -> list[tf.Tensor]:
        """Sums over runs of counts, each at its middle. Small counts are runs of one."""
        median, first, second = self._at_score(0.0), 0.0, 0.0
        lowest = self._at_score(float(_MOMENT_SCORES[0]))
        shape = tf.concat([[-1], tf.ones([tf.rank(median)], tf.int32)], 0)
        # A few scores at a time, to bound the memory. Each piece starts where the last one ended.
        for start in range(0, len(_MOMENT_SCORES) - 1, _SCORES_AT_ONCE):
            scores = tf.constant(_MOMENT_SCORES[start : start + _SCORES_AT_ONCE + 1], self.dtype)
            ends = self._at_score(tf.reshape(scores, shape))
            if not start:
                ends = tf.concat([lowest[None] - 1, ends], 0)
            reached = _standard_normal(self._wide).cdf(self._score_up_to(ends))
            mass = reached[1:] - reached[:-1]
            middle = tf.cast((ends[:-1] + 1 + ends[1:]) / 2 - median, self._wide)
            first += tf.reduce_sum(mass * middle, 0)
            second += tf.reduce_sum(mass * tf.square(middle), 0)
        return [tf.cast(median, self._wide), first, second]
