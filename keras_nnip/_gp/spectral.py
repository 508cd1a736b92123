"""Inner products of ReLU units in the RKHS of a zonal kernel, by the Funk-Hecke theorem.

On the sphere in `dim` dimensions a function of an angle expands as
`g(c) = Σ_n g_n N(dim, n) P_n(c)`, with `P_n` the Gegenbauer polynomial scaled to `P_n(1) = 1`.
"""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._core.layout import DEGREES

_QUADRATURE_NODES = 400
# Coefficients that vanish in theory come out of the quadrature at about this share of the first.
_VANISHING = 1e-12

Profile = Callable[[tf.Tensor], tf.Tensor]


def gegenbauer(cosine: tf.Tensor, dim: int) -> Iterator[tf.Tensor]:
    """`P_0 ... P_L`, by the three-term recurrence, which also covers the circle."""
    previous, current = tf.ones_like(cosine), cosine
    yield previous
    for n in range(1, DEGREES):
        yield current
        following = ((2 * n + dim - 2) * cosine * current - n * previous) / (n + dim - 2)
        previous, current = current, following


def harmonic_counts(dim: int) -> np.ndarray:
    """`N(dim, n)`: how many spherical harmonics each degree has."""
    n = np.arange(1, DEGREES)
    log_binomial = special.gammaln(n + dim - 2) - special.gammaln(n) - special.gammaln(dim - 1)
    return np.concatenate([[1.0], (2 * n + dim - 2) / n * np.exp(log_binomial)])


def coefficients(profile: Profile, dim: int) -> tf.Tensor:
    """`g_n`, by quadrature in the angle, split at ReLU's kink."""
    nodes, weights = special.roots_legendre(_QUADRATURE_NODES)
    angle = np.concatenate([nodes + 1, nodes + 3]) * np.pi / 4
    measure = np.tile(weights, 2) * np.sin(angle) ** (dim - 2)
    cosine = tf.constant(np.cos(angle))
    weighted = profile(cosine) * (measure / measure.sum())
    return tf.linalg.matvec(tf.stack(list(gegenbauer(cosine, dim))), weighted)


def series(terms: tf.Tensor, cosine: tf.Tensor, dim: int) -> tf.Tensor:
    """`Σ_n terms[n] P_n(cosine)`."""
    return sum(terms[n] * p for n, p in enumerate(gegenbauer(cosine, dim)))


def unit_series(profile: Profile, slope: float, dim: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Terms of a leaky ReLU, `σ_n N`, and of the inner product of two, `σ_n² N / λ_n`.

    Both are cut at the same degree and skip the same ones. The second series diverges, and an
    uncut unit against a cut `K_zz` gives negative variances.
    """
    kernel = coefficients(profile, dim)
    unit = coefficients(lambda c: tf.where(c > 0, c, slope * c), dim)
    counts = harmonic_counts(dim)
    present = kernel * np.sqrt(counts) > _VANISHING * kernel[0]
    terms = tf.where(present, unit * counts, tf.zeros_like(unit))
    return terms, tf.math.divide_no_nan(terms * unit, kernel)
