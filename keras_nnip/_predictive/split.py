"""The Normal around the network's `f`, from `predictive()`'s mean `c` and variance `s²`.

Its variance is `s² + (c - f)²`. Near the data, `s²` is noise and the centre's own squared error, in
the ratio `1 : odds`. All the rest is epistemic.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_nnip._gp.process import Moments


class Spread(NamedTuple):
    """What `predictive()` says of some rows, each `[N, K]` in the target's units."""

    offset: tf.Tensor  # c - f
    near: tf.Tensor  # the part of s² that ordinary rows have
    far: tf.Tensor  # and the rest


class Split(NamedTuple):
    """Each array is `[K]`. All zeros leave the first GP's moments as they are."""

    factor: tf.Tensor  # on the near part of s²
    floor: tf.Tensor  # added to it
    odds: tf.Tensor  # at a row whose posterior variance is the GP's cap
    fixed_noise: tf.Tensor  # for a head whose `noise` is not "auto"

    def moments(self, gp: Moments, spread: Spread, noise_varies: bool) -> Moments:
        """With `near = factor s²_near + floor`, and odds that grow as the first GP's sd,

        epistemic = near odds / (1 + odds) + s²_far + (c - f)²
        noise     = near / (1 + odds)
        """
        near = self.factor * spread.near + self.floor
        odds = self.odds * tf.sqrt(gp.usual_share + 1e-30)
        function = near * odds / (1 + odds) + spread.far
        unknown = tf.sign(gp.unknown) * spread.far
        own = gp._replace(
            function=function,
            excess=spread.far - unknown,
            unknown=unknown,
            offset=spread.offset,
            disagreement=spread.offset,
            epistemic=function + tf.square(spread.offset),
            noise=near / (1 + odds) if noise_varies else self.fixed_noise + tf.zeros_like(near),
        )
        pairs = zip(own, gp, strict=True)
        return Moments._make(a if a is b else tf.where(self.factor > 0, a, b) for a, b in pairs)
