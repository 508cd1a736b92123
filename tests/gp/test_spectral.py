"""The kernels and the units' inner products, against published values and closed forms."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import special

from keras_nnip import kernels
from keras_nnip._core.layout import DEGREES
from keras_nnip._gp import inducing, spectral
from keras_nnip._gp.kernels import arc_cosine, polar
from keras_nnip._gp.sparse import SparseGP

BUILT_IN = [
    kernels.ArcCosine(),
    kernels.NTK(),
    kernels.Matern(1.5),
    kernels.Matern(),
    kernels.RBF(),
]


def test_coefficients_are_the_published_ones():
    """Dutordoir et al. (2021), in three dimensions, to the three figures given."""
    kernel = spectral.coefficients(lambda c: arc_cosine(1 - c, None), 3).numpy()
    relu = spectral.coefficients(tf.nn.relu, 3).numpy()
    np.testing.assert_allclose(kernel[[0, 1, 2, 4]], [0.375, 0.167, 0.0234, 0.000651], rtol=3e-3)
    np.testing.assert_allclose(relu[[0, 1, 2, 4]], [0.25, 0.167, 0.0625, -0.0104], rtol=3e-3)
    np.testing.assert_allclose(kernel[3::2], 0, atol=1e-12)


@pytest.mark.parametrize("dim", [2, 3, 9, 65])
def test_polynomials_and_counts_match_scipy(dim):
    cosine, degrees = np.linspace(-1, 1, 9), np.arange(DEGREES)
    for n, ours in enumerate(spectral.gegenbauer(tf.constant(cosine), dim)):
        expected = special.eval_jacobi(n, (dim - 3) / 2, (dim - 3) / 2, cosine)
        np.testing.assert_allclose(ours, expected / expected[-1], atol=1e-10)
    counts = special.comb(degrees + dim - 1, dim - 1) - special.comb(degrees + dim - 3, dim - 1)
    np.testing.assert_allclose(spectral.harmonic_counts(dim), counts, rtol=1e-9)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (kernels.Matern(0.5, 0.7), "MaternOneHalf"),
        (kernels.Matern(1.5, 0.7), "MaternThreeHalves"),
        (kernels.Matern(2.5, 0.7), "MaternFiveHalves"),
        (kernels.RBF(0.7), "ExponentiatedQuadratic"),
    ],
)
def test_zonal_kernels_are_tfps_on_the_directions(ours, theirs):
    a, b = tf.constant(np.random.default_rng(0).normal(size=(2, 6, 3)))
    (ra, ua), (rb, ub) = polar(a), polar(b)
    oracle = getattr(tfp.math.psd_kernels, theirs)(length_scale=np.float64(0.7))
    expected, kernel = ra * oracle.matrix(ua, ub) * tf.transpose(rb), ours.to_tfp(tf.float64)
    np.testing.assert_allclose(kernel.matrix(a, b), expected, rtol=1e-9)
    np.testing.assert_allclose(kernel.apply(a, b), np.diag(expected), rtol=1e-9)


def test_arc_cosine_and_ntk_are_those_of_a_wide_relu_layer():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 2))
    extended = np.c_[x, np.ones(4)]
    before = extended @ rng.normal(size=(3, 400_000))
    units, active = np.maximum(before, 0), (before > 0) * 1.0
    outer = 2 * units @ units.T / before.shape[1]
    inner = 2 * active @ active.T / before.shape[1] * (extended @ extended.T)
    for kernel, expected in [(kernels.ArcCosine(), outer), (kernels.NTK(), (outer + inner) / 2)]:
        np.testing.assert_allclose(kernel.to_tfp(tf.float64).matrix(x, x), expected, atol=0.02)


@pytest.mark.parametrize("slope", [0.0, 0.2])
def test_spectral_and_node_routes_agree(slope):
    """On the same cut units, with nodes all round the circle."""
    family, profile = kernels.Matern(1.5)._family(), kernels.Matern(1.5).to_tfp(tf.float64).profile
    angles, nodes = np.array([0.3, 1.0, 2.5, 4.0]), np.linspace(0, 2 * np.pi, 200, endpoint=False)
    directions = tf.constant(np.c_[np.cos(angles), np.sin(angles)])
    gram, terms = inducing.spectral_gram(family, 1.0, directions, slope)
    values = spectral.series(terms, tf.constant(np.cos(nodes[:, None] - angles)), 2).numpy()
    between = profile(tf.constant(1 - np.cos(nodes[:, None] - nodes)), np.float64(1)).numpy()
    np.testing.assert_allclose(
        gram, values.T @ np.linalg.solve(between, values), rtol=2e-3, atol=1e-4
    )
    raw = np.cos(nodes[:, None] - angles)
    np.testing.assert_allclose(values, np.maximum(raw, slope * raw), atol=0.035)


def test_node_route_finds_the_inner_product_of_kernel_sections():
    """`⟨k(a, ·), k(b, ·)⟩ = k(a, b)`, so such units must act as inducing points at `a` and `b`."""
    family = kernels.Matern()._family()
    centres, x = tf.constant([[-0.73], [0.41]], tf.float64), tf.constant(np.c_[[-1.0, 0.2, 1.5]])
    nodes = inducing.at_points(family, 1.0, tf.constant(np.linspace(-3, 3, 80)[:, None]))
    kernel = family.at(nodes.length)
    features = SparseGP(
        family, inducing.node_units(nodes, kernel.matrix(nodes.points, centres))
    ).design(x)
    cross = kernel.matrix(x, centres).numpy()
    expected = cross @ np.linalg.solve(kernel.matrix(centres, centres), cross.T)
    np.testing.assert_allclose(features @ tf.transpose(features), expected, atol=1e-3)


def test_the_gps_mean_is_the_network_on_raw_units():
    """The paper's identity: with `m = K_zz a`, `k_zxᵀ K_zz⁻¹ m = σ(Wt + b)ᵀ a`."""
    rng, family = np.random.default_rng(1), kernels.ArcCosine()._family()
    weights, readout, t = rng.normal(size=(6, 3)), rng.normal(size=6), rng.normal(size=(20, 2))
    norms = np.linalg.norm(weights, axis=1)
    gram = inducing.spectral_gram(family, 1.0, tf.constant(weights / norms[:, None]), 0.0)[0]
    whitening = inducing.spectral_units(family, 1.0, tf.constant(weights), 0.0).whitening.numpy()
    inverse = whitening @ whitening.T / np.outer(norms, norms)
    units = np.maximum(np.c_[t, np.ones(20)] @ weights.T, 0)
    inducing_mean = (gram.numpy() * np.outer(norms, norms)) @ readout
    np.testing.assert_allclose(units @ inverse @ inducing_mean, units @ readout, atol=1e-6)


@pytest.mark.parametrize("kernel", BUILT_IN, ids=repr)
@pytest.mark.parametrize("seed", range(4))
def test_units_never_explain_more_than_the_prior(kernel, seed):
    rng, family = np.random.default_rng(seed), kernel._family()
    width, count = [1, 2, 5, 40][seed], rng.integers(3, 80)
    weights = rng.normal(size=(count, width + 1)) * 10.0 ** rng.integers(-3, 3, (count, 1))
    weights[0], weights[1] = 0, weights[2]
    x = tf.constant(rng.normal(size=(100, width)) * 10.0 ** rng.integers(-2, 4, (100, 1)))
    nodes = inducing.at_points(family, 1.0, tf.constant(rng.normal(size=(50, width))))
    values = tf.tanh(nodes.points @ weights[:, :-1].T + weights[:, -1])
    for route in (
        inducing.spectral_units(family, 1.0, tf.constant(weights), 0.1 * (seed % 2)),
        inducing.node_units(nodes, values),
    ):
        share = np.sum(SparseGP(family, route).design(x) ** 2, 1) / family.at(nodes.length).apply(
            x, x
        )
        assert np.all(share > 0) and np.all(share <= 1 + 1e-5)
