"""Nonconformity scores: how badly an outcome fits its predictive distribution.

They are normal scores or log odds, which do not saturate as probabilities do.
"""

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.types import Distribution

SIDES = ("both", "upper", "lower")
_DRAW_BITS = 20
_EVEN_STEPS = (5**0.5 - 1) / 2, 2**0.5 - 1  # Their multiples fill the unit interval evenly.


def class_logits(logits: tf.Tensor) -> tf.Tensor:
    """Logits `[..., classes]`, where one sigmoid's logit becomes those of two classes."""
    return tf.concat([tf.zeros_like(logits), logits], -1) if logits.shape[-1] == 1 else logits


def earlier_copies(values: np.ndarray) -> np.ndarray:
    """How many equal entries come before each."""
    order, counts = np.argsort(values, kind="stable"), np.empty(len(values), int)
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts


def draws(keys: np.ndarray, salt: int = 0, start: float = 0) -> np.ndarray:
    """A uniform number for each row's hash, whatever the rows' order. Copies get different ones.

    Each `salt`, 0 or 1, takes other bits. `start` counts copies that may have come before.
    """
    own = ((keys >> (_DRAW_BITS * salt)) % 2**_DRAW_BITS + 0.5) / 2**_DRAW_BITS
    return (own + (start + earlier_copies(keys)) * _EVEN_STEPS[salt]) % 1


def spread_scores(below: np.ndarray, up_to: np.ndarray, draw: np.ndarray) -> np.ndarray:
    """Normal scores `[N, K]`, from those of `P(Y < y)` and `P(Y ≤ y)` and a `draw` for each row.

    A target on a point mass (a count, a bound or an edge) gets a random place within that mass.
    Such rows are nearly always covered. Counted so, they would let all the others fall short.
    """
    scores, tied = np.array(below, float), below < up_to
    # Taken in the lower tail, where probabilities do not round to 1.
    sign = np.where(below[tied] > -up_to[tied], -1.0, 1.0)
    low, high = np.sort(sign * [below[tied], up_to[tied]], 0)
    share = np.broadcast_to(draw[:, None], tied.shape)[tied]
    spread = special.ndtri((1 - share) * special.ndtr(low) + share * special.ndtr(high))
    scores[tied] = sign * np.where(np.isfinite(spread), np.clip(spread, low, high), high)
    return scores


def score_of_sum(total: Distribution, y: tf.Tensor) -> tf.Tensor:
    """`[N, 1]`: how many sds the plain sum of the float64 targets `y` lies from `total`'s mean."""
    error = tf.reduce_sum(y, 1, keepdims=True) - tf.cast(total.loc, tf.float64)
    return tf.cast(error, total.dtype) / total.scale


def side_scores(z: np.ndarray) -> np.ndarray:
    """`[..., SIDES]`: for each side, the least `t` whose interval `Φ(±t)` holds the score `z`."""
    return np.stack([np.abs(z), z, -z], -1)
