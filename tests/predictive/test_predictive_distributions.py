"""The distributions that `predictive()` returns, against SciPy."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from keras_nnip._likelihoods.johnson_su import Warped, WarpedCount

INF = np.inf


def _make(kind, *values, dtype="float64"):
    return kind(*(tf.constant([value], dtype) for value in values))


def _johnson(loc, scale, tail, skew):
    width = scale * np.sqrt(1 - skew**2) / tail
    return stats.johnsonsu(-np.arctanh(skew) / tail, 1 / tail, loc - scale * skew / tail, width)


def _random_cases(count):
    rng = np.random.default_rng(0)
    return rng.uniform([0.5, 0.2, 0.05, -0.95], [3, 1, 0.8, 0.95], (count, 4))


@pytest.mark.parametrize("case", [*_random_cases(3), (1.0, 2.0, 0.0, 0.0)])
def test_without_bounds_it_is_johnsons_su_or_the_normal(case):
    ours = _make(Warped, *case, -INF, INF)
    theirs = _johnson(*case) if case[2] else stats.norm(*case[:2])
    levels = np.array([1e-4, 0.1, 0.5, 0.8, 0.999])
    y = theirs.ppf(levels)
    pairs = [
        (ours.quantile(levels), y),
        (ours.cdf(y), levels),
        (ours.log_cdf(y), np.log(levels)),
        (ours.survival_function(y), 1 - levels),
        (ours.log_prob(y), theirs.logpdf(y)),
        (ours.mean(), theirs.mean()),
        (ours.stddev(), theirs.std()),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("case", _random_cases(3))
def test_the_mass_beyond_a_bound_sits_on_it(case):
    free = _johnson(*case)
    low, high = free.ppf([0.3, 0.9])
    ours = _make(Warped, *case, low, high)
    np.testing.assert_allclose(ours.prob([low - 1, low, high, high + 1]), [0, 0.3, 0.1, 0])
    np.testing.assert_allclose(ours.cdf([low - 1e-9, low, high - 1e-9, high]), [0, 0.3, 0.9, 1])
    np.testing.assert_array_equal(ours.quantile([0, 0.29, 0.91, 1]), [low, low, high, high])
    clipped = np.clip(free.ppf((np.arange(20000) + 0.5) / 20000), low, high)
    np.testing.assert_allclose(ours.mean(), clipped.mean(), 1e-5)
    np.testing.assert_allclose(ours.stddev(), clipped.std(), 1e-5)
    assert np.mean(ours.sample(4000, seed=(0, 1)) == low) == pytest.approx(0.3, abs=0.03)
    below, up_to = ours._scores([low, high])
    np.testing.assert_allclose(stats.norm.cdf([below, up_to]), [[0, 0.9], [0.3, 1]])


@pytest.mark.parametrize("case", _random_cases(3))
def test_beyond_a_knee_the_tail_is_stretched(case):
    free, levels = _johnson(*case), (np.arange(400_000) + 0.5) / 400_000
    (low, high), plain = free.ppf([0.02, 0.96]), free.ppf(levels)
    knees = {"lower_knee": low, "upper_knee": high, "lower_slope": 5.0, "upper_slope": 40.0}
    knees = {name: tf.constant([value], "float64") for name, value in knees.items()}
    ours = _make(Warped, *case, -INF, INF).copy(**knees)
    slope = np.where(plain < low, 5, np.where(plain > high, 40, 1))
    y = np.clip(plain, low, high) + slope * (plain - np.clip(plain, low, high))
    np.testing.assert_allclose(ours.quantile(levels), y, 1e-6, 1e-9)
    np.testing.assert_allclose(ours.cdf(y), levels, 1e-6)
    np.testing.assert_allclose(ours.log_prob(y), free.logpdf(plain) - np.log(slope), 1e-5, 1e-7)
    np.testing.assert_allclose([ours.mean()[0], ours.stddev()[0]], [y.mean(), y.std()], 2e-2)


@pytest.mark.parametrize(
    ("case", "high"),
    [
        ((0.2, 0.5, 0.0, 0.0), INF),
        ((2, 0.8, 0.3, 0.6), INF),
        ((2, 1, 0.2, 0), 5),
        ((90, 2, 0, 0), INF),
    ],
)
def test_the_methods_of_a_count_agree_with_its_masses(case, high):
    ours, counts = _make(WarpedCount, *case, 0, high), np.arange(13000.0)
    masses = ours.prob(counts).numpy()
    assert masses.sum() == pytest.approx(1)
    np.testing.assert_allclose(ours.cdf(counts + 0.5), np.cumsum(masses), atol=1e-9)
    np.testing.assert_array_equal(ours.prob([-1, 0.5]), 0)
    levels = np.array([0.01, 0.4, 0.9, 0.999])
    np.testing.assert_array_equal(ours.quantile(levels), np.searchsorted(np.cumsum(masses), levels))
    mean = masses @ counts
    np.testing.assert_allclose(ours.mean(), mean, 1e-3)
    np.testing.assert_allclose(ours.variance(), masses @ (counts - mean) ** 2, 1e-2)


def test_a_count_with_a_scale_of_one_half_is_near_a_poisson():
    ours = _make(WarpedCount, 7**0.5, 0.5, 0, 0, 0, INF)
    np.testing.assert_allclose(
        ours.cdf(np.arange(20.0)), stats.poisson(7).cdf(range(20)), atol=0.02
    )


def test_scores_do_not_saturate_in_float32_and_the_ends_are_the_bounds():
    ours = _make(Warped, 1, 2, 0.1, 0.5, -INF, INF, dtype="float32")
    z = tf.constant([-40.0, -9.0, 0.0, 9.0, 40.0])
    np.testing.assert_allclose(ours._scores(ours._at_score(z))[1], z, atol=1e-4)
    np.testing.assert_array_equal(ours._at_score(tf.constant([-INF, INF])), [-INF, INF])
    count = _make(WarpedCount, 1, 2, 0.1, 0.5, 0, INF, dtype="float32")
    np.testing.assert_array_equal(count._at_score(tf.constant([-INF, INF])), [0, INF])


@pytest.mark.parametrize("kind", [Warped, WarpedCount])
def test_it_compiles_slices_and_has_gradients(kind):
    @tf.function(jit_compile=True)
    def run(loc):
        with tf.GradientTape() as tape:
            tape.watch(loc)
            dist = kind(loc, *(tf.fill([3, 1], value) for value in (0.5, 0.2, 0.1, 0.0, INF)))
            log_prob = dist.log_prob([0.0, 1.0, 9.0])
        return dist, dist.mean(), tape.gradient(log_prob, loc)

    dist, mean, gradient = run(tf.ones([3, 1]))
    np.testing.assert_allclose(dist[1:].mean(), mean[1:], 1e-5)
    assert gradient[0] < 0 < gradient[2] < INF
