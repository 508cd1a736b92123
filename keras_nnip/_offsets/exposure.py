"""Takes offsets out of rows, and puts them back into the Normal's variance.

The network gives `f = shift + e g`, with a known factor `e`. An error in `g` grows as `e`, but
noise may grow more slowly, as a count's does. So its sd is taken to be `s(e)`, a fitted power of
`e`, and the GP regresses on `g + (y - f) / s(e)`, whose noise does not depend on `e`.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.linalg import cast
from keras_nnip._core.rounding import TINY
from keras_nnip._core.rows import Rows
from keras_nnip._gp.process import Moments

_POWERS = np.linspace(0, 1, 21)
# A row shows `e / s(e)` times the error in `g`, which is 1 on average. Correcting by more than
# twice an error would do harm.
_LEAST_SLOPE = 0.5


def _idle(rows: Rows, rectified: bool) -> np.ndarray:
    """`[N, K]`: where the prediction does not move with `g`, so that its error tells nothing."""
    return np.equal(rows.mean if rectified else rows.query.factor, 0)


class Exposure(NamedTuple):
    """`s(e) = max(floor, unit |e|^power, slope |e|)`. All zeros give 1."""

    power: tf.Tensor  # [K]
    log_unit: tf.Tensor  # [K]
    floor: tf.Tensor  # [K], above 0 only if some rows had errors where `e` was 0
    slope: tf.Tensor  # [], 0 if the noise is known
    rectified: tf.Tensor  # [], 1 if a ReLU follows the offsets

    @classmethod
    def of(cls, rows: Rows, known_noise: bool, rectified: bool) -> "Exposure":
        """Fits the power by maximum likelihood. If the rows cannot tell, it is a count's ½."""
        size, squares = np.abs(rows.query.factor), np.square(rows.closest(rows.mean) - rows.mean)
        known = rows.relative_weight() * rows.exact
        weight = known * ~_idle(rows, rectified)
        if not weight.any(0).all():
            raise ValueError(
                "An exposure or a last ReLU makes the prediction 0 in every row, so the network's "
                "errors cannot be seen. Calibrate on rows in which it is not."
            )
        logs, count = np.log(np.where(size > 0, size, 1)), weight.sum(0)

        def variance(power: np.ndarray) -> np.ndarray:
            return np.sum(weight * squares * np.exp(-2 * power * logs), 0) / count + 1e-300

        costs = [
            count * np.log(variance(p)) + 2 * p * np.sum(weight * logs, 0) + (p - 0.5) ** 2
            for p in _POWERS
        ]
        power = _POWERS[np.argmin(costs, 0)] * (not known_noise)
        unit = np.sum(weight * np.exp((1 - power) * logs), 0) / count
        idle = known * (size == 0) * (not known_noise)
        floor = np.sum(idle * squares, 0) / (idle.sum(0) + TINY) / variance(power)
        slope = _LEAST_SLOPE * (not known_noise)
        return cast(
            cls(power, np.log(unit), unit * floor**0.5, slope, float(rectified)), tf.float64
        )

    def noise_sd(self, factor: tf.Tensor) -> tf.Tensor:
        """`s(e)`, the noise's sd at these factors over that of the rest."""
        size = tf.abs(factor)
        grown = tf.exp(self.log_unit + self.power * tf.math.log(size + TINY))
        grown *= 1 - tf.sign(self.power) * (1 - tf.sign(size))
        return tf.maximum(tf.maximum(self.floor, grown), self.slope * size) + TINY**0.5

    def removed(self, rows: Rows) -> Rows:
        """The rows as the GP sees them. A target that is idle counts as missing."""
        exact, idle = rows.in_float64(), _idle(rows, bool(self.rectified))
        rest, _, factor = np.split(np.asarray(exact.offsets), 3, 1)
        target, floor = (
            np.where(idle, unknown, rest + (values - exact.mean) / self.noise_sd(factor))
            for values, unknown in ((exact.target, np.nan), (exact.floor, -np.inf))
        )
        found = cast({"mean": rest, "target": target, "floor": floor}, rows.mean.dtype)
        return rows._replace(**found).informative()

    def restored(self, rows: Rows) -> Rows:
        """The inverse of `removed`, to within rounding."""
        rest, shift, factor = tf.split(rows.offsets, 3, 1)
        mean, sd = shift + factor * rest, self.noise_sd(factor)
        target, floor = (mean + sd * (values - rest) for values in (rows.target, rows.floor))
        return rows._replace(mean=mean, target=target, floor=floor)

    def scaled(self, moments: Moments, factor: tf.Tensor) -> Moments:
        """The moments of the whole prediction, from the moments of `g`."""
        square, noise_square = tf.square(factor), tf.square(self.noise_sd(factor))
        # `s` was fitted to whole errors, so what `e` takes from their usual part is noise.
        usual = moments.epistemic - moments.excess - moments.unknown
        owed = tf.sign(self.slope) * tf.nn.relu(usual) * tf.nn.relu(noise_square - square)
        return moments._replace(
            function=square * moments.function,
            excess=square * moments.excess,
            unknown=square * moments.unknown,
            offset=factor * moments.offset,
            disagreement=factor * moments.disagreement,
            epistemic=square * moments.epistemic,
            noise=noise_square * moments.noise + owed,
        )
