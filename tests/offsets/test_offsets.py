"""Exposures and last values carry through exactly, and the error bars suit each exposure."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import optimize, stats

import keras_nnip as kn
from keras_nnip._likelihoods.johnson_su import WarpedCount
from keras_nnip._offsets.counts import median_root
from keras_nnip._predictive.scoring import share_inside

WEIGHTS = np.array([[0.5], [-0.3]])


def _model(combine, bias=0.0, activation="exponential", outputs=1, **arguments):
    """Its rate is the true one, so it needs no training."""
    x, offset, readout = (
        keras.Input((2,)),
        keras.Input((outputs,)),
        layers.Dense(outputs, activation),
    )
    network = keras.Model([x, offset], combine(readout(x), offset))
    readout.set_weights([np.tile(WEIGHTS, outputs), np.full(outputs, bias)])
    return kn.attach(network, num_points=16, **arguments)


def _rows(rows, seed, bias=0.0):
    rng = np.random.default_rng(seed)
    x, exposure = rng.uniform(-1, 1, (rows, 2)), np.exp(rng.uniform(-2, 1, (rows, 1)))
    return [x.astype("f"), exposure.astype("f")], np.exp(x @ WEIGHTS + bias) * exposure, rng


def _coverage_by_thirds(dist, y, exposure):
    inside = share_inside(*dist._scores(y.astype("f")), 0.9)
    return np.array([inside[rows].mean() for rows in np.array_split(np.argsort(exposure[:, 0]), 3)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_counts_mean_is_the_one_asked_for(dtype):
    rng = np.random.default_rng(0)
    mean = 10 ** rng.uniform(-6, 5, 300)
    scale = np.sqrt(rng.uniform(0.2, 2, 300) + 10 ** rng.uniform(-3, 0.7, 300) * mean) / 2
    values = mean, scale, rng.uniform(0.05, 0.4, 300), rng.uniform(-0.5, 0.9, 300)
    mean, scale, tail, skew = (tf.constant(value, dtype) for value in values)
    shape = [
        tf.cast(v, tf.float64) for v in (median_root(mean, scale, tail, skew), scale, tail, skew)
    ]
    dist = WarpedCount(*shape, *tf.constant([0, np.inf], tf.float64))
    np.testing.assert_allclose(dist.mean(), mean, rtol=0.04)


@pytest.fixture(
    scope="module",
    params=[(-3.0, np.inf), pytest.param((2.0, 3.0), marks=pytest.mark.slow)],
    ids=["rare", "overdispersed"],
)
def counts(request):
    bias, shape = request.param

    def draw(rows, seed):
        x, mean, rng = _rows(rows, seed, bias)
        spread = rng.gamma(shape, 1 / shape, mean.shape) if shape < np.inf else 1
        return x, rng.poisson(mean * spread), mean

    model = _model(keras.ops.multiply, bias, likelihood="poisson")
    kn.calibrate(model, *draw(2000, 0)[:2], validation_data=draw(400, 1)[:2])
    return model, *draw(6000, 2)


def test_twice_the_exposure_gives_twice_the_count_and_none_gives_none(counts):
    model, (x, exposure), *_ = counts
    x, exposure = x[:200], exposure[:200]
    for times in (0.001, 1, 100):
        once, twice = (model([x, n * times * exposure]).predictive().mean() for n in (1, 2))
        np.testing.assert_allclose(twice / once, 2, atol=0.1)
    idle = model([x, 0 * exposure])
    assert not np.any(idle.interval(0.999)) and not np.any(idle.predictive().mean())
    np.testing.assert_allclose(idle.predictive().prob(0 * exposure), 1)
    assert np.all(idle.stddev() < 1e-6)


def test_counts_score_as_well_as_a_negative_binomial_with_the_true_mean(counts):
    model, x, y, mean = counts

    def nll(log_size):
        return -stats.nbinom.logpmf(y, np.exp(log_size), 1 / (1 + mean / np.exp(log_size))).mean()

    dist = model(x).predictive()
    best = optimize.minimize_scalar(nll, bounds=(-3, 12)).fun
    assert -np.mean(dist.log_prob(y.astype("f"))) < best + 0.015
    np.testing.assert_allclose(_coverage_by_thirds(dist, y, x[1]), 0.9, atol=0.03)
    assert np.mean(dist.mean()) == pytest.approx(mean.mean(), rel=0.15)


def test_far_from_the_data_a_vanishing_rate_is_not_trusted(counts):
    far = counts[0]([np.float32([[-30, 30]]), np.float32([[100]])])
    assert far.numpy() < 1e-5 and far.interval(0.9)[1] >= 1


@pytest.mark.slow
@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_noise_may_grow_with_the_factor_in_any_way(power):
    def draw(rows, seed):
        x, mean, rng = _rows(rows, seed)
        sign = rng.choice([-1, 1], mean.shape).astype("f")
        return [x[0], sign * x[1]], sign * (
            mean + x[1] ** power * (rng.gamma(4, 0.1, mean.shape) - 0.4)
        )

    model, (x, y) = _model(keras.ops.multiply), draw(6000, 1)
    report = kn.calibrate(model, *draw(1000, 0), validation_data=draw(300, 2))
    dist = model(x)
    coverage = _coverage_by_thirds(dist.predictive(), y, np.abs(x[1]))
    assert np.all((coverage > 0.86) & (coverage < 0.96)), coverage
    assert report.nll == pytest.approx(-np.mean(dist.log_prob(y.astype("f"))), abs=0.12)
    doubled = model([x[0], 2 * x[1]])
    np.testing.assert_allclose(doubled.epistemic_variance(), 4 * dist.epistemic_variance(), 1e-4)
    np.testing.assert_allclose(doubled.predictive().mean(), 2 * dist.predictive().mean(), 1e-3)
    # One input under opposite factors has opposite errors.
    pair = kn.joint(model, [x[0][[0, 0]], np.float32([[1], [-2]])]).covariance().numpy()
    np.testing.assert_allclose(pair / pair[0, 0], [[1, -2], [-2, 4]], 1e-3)


def test_a_known_noise_is_the_same_at_every_factor():
    (x, mean, rng), model = _rows(200, 0), _model(keras.ops.multiply, noise=0.3)
    kn.calibrate(model, x, rng.normal(mean, 0.3))
    np.testing.assert_allclose(model(x).noise_variance(), 0.09, 1e-4)


@pytest.mark.slow
def test_rows_and_outputs_without_exposure_do_not_pass_for_low_noise():
    x, _, rng = _rows(1500, 0)
    x[1] = (rng.random((1500, 2)) < 0.4).astype("f")
    model = _model(keras.ops.multiply, outputs=2)
    y = x[1] * rng.normal(np.exp(x[0] @ WEIGHTS), 0.2, (1500, 2))
    kn.calibrate(model, x, y)
    sd = model(x).stddev().numpy()
    np.testing.assert_allclose(np.median(sd[x[1] > 0]), 0.2, 0.15)
    assert np.all(sd[x[1] == 0] < 1e-6) and np.isfinite(model(x).log_prob(y.astype("f"))).all()
    kn.update(model, [x[0][:3], 0 * x[1][:3]], 0 * y[:3])
    with pytest.raises(ValueError, match="0 in every row"):
        kn.calibrate(model, [x[0], 0 * x[1]], 0 * y)


@pytest.mark.slow
@pytest.mark.parametrize("combine", [keras.ops.multiply, lambda *both: keras.ops.relu(sum(both))])
def test_where_the_prediction_is_held_at_0_neither_kind_of_row_gets_too_little_noise(combine):
    (x, _), _, rng = _rows(1200, 0)
    gate, model = rng.integers(2, size=(1200, 1)).astype("f"), _model(combine)
    gated = combine is keras.ops.multiply
    x = [x, gate if gated else 20 * gate - 10]
    kn.calibrate(model, x, rng.normal(model(x).numpy(), 0.3 if gated else 0.3 * gate))
    sd = model(x).stddev().numpy()
    np.testing.assert_allclose(np.median(sd[gate == 1]), 0.3, 0.15)
    assert np.median(sd[gate == 0]) > 0.27
    low, high = np.array(model(x).interval(0.5))[:, gate == 0]
    assert np.all((low < 0) & (high > 0))


@pytest.mark.filterwarnings("ignore:These targets do not seem")
def test_a_last_value_only_shifts_the_answer_and_bounds_still_hold():
    (x, last), _, rng = _rows(5000, 0)  # more rows than the sample holds
    model, last = _model(keras.ops.add, activation=None, bounds=(0, None)), last + 3
    kn.calibrate(model, [x, last], rng.normal(last + x @ WEIGHTS + 0.5, 0.1))
    near, far = (model([x[:50], last[:50] + by]) for by in (0, 1000))
    np.testing.assert_allclose(far.interval(), np.array(near.interval()) + 1000, atol=1e-3)
    np.testing.assert_allclose(near.predictive().mean() - near.mean(), 0.5, atol=0.05)
    np.testing.assert_allclose(far.stddev(), near.stddev(), 1e-3)
    np.testing.assert_array_equal(far.novelty(), near.novelty())
    assert not np.any(model([x[:5], last[:5] - 100]).interval())


@pytest.mark.slow
def test_update_teaches_the_centre_under_any_offset():
    (x, mean, rng), model = _rows(300, 0), _model(keras.ops.multiply)
    kn.calibrate(model, x, mean * rng.normal(1, 0.05, mean.shape))
    new = [x[0][:100] / 10 + 3, x[1][:100]]
    kn.update(model, new, model(new).numpy() + new[1])
    later = model([new[0], 10 * new[1]])
    np.testing.assert_allclose(later.predictive().loc - later.mean(), 10 * new[1], 0.15)
