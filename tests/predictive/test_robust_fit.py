"""One odd row, a heavy tail, real jumps or a new category does not spoil the fit."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_nnip import attach, calibrate, joint, predict, update
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")


def _inside(dist, y, level):
    low, high = map(np.ravel, dist.interval(level))
    return np.mean((low <= y) & (y <= high))


def _calibrated(rows, validation, network=None):
    model = attach(network or support.trained(*rows, hidden=(16,), steps=200))
    return model, calibrate(model, *rows, validation_data=validation)


@pytest.mark.parametrize("size", [1e2, 1e6])
def test_one_validation_row_that_the_network_gets_absurdly_wrong(size):
    rows, validation, (x, y) = (support.table(n, 4, seed=n) for n in (800, 300, 2000))
    for inputs in (rows[0], validation[0], x):
        inputs[:, 3] = 0
    network = support.trained(*rows, hidden=(16,), steps=200)
    kernel = network.layers[0].kernel
    kernel.assign(support.array(kernel) * np.c_[[1, 1, 1, size]])
    validation[0][0, 3] = 1
    dist = predict(_calibrated(rows, validation, network)[0], x)
    assert _inside(dist, y, 0.9) == pytest.approx(0.9, abs=0.04)
    assert np.median(dist.stddev()) == pytest.approx(0.2, rel=0.2)


def test_two_validation_rows_that_are_not_quite_wild_do_not_set_the_sd():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(600, 3)).astype("float32")
    y = x[:, 0] + 0.05 * rng.normal(size=600)
    y[500:502] = x[500:502, 0] + [1.0, -1.2]
    model, _ = _calibrated((x[:500], y[:500]), (x[500:], y[500:]), support.linear([[1], [0], [0]]))
    assert np.median(model(x).stddev()) < 0.085


def test_a_log_normal_target_holds_its_levels():
    def rows(count):
        x = rng.normal(size=(count, 4)).astype("float32")
        return x, np.exp(0.5 * x[:, 0] + 1.5 * rng.normal(size=count)).astype("float32") / 5

    rng = np.random.default_rng(0)
    model, (x, y) = _calibrated(rows(2500), rows(1500))[0], rows(10_000)
    dist = predict(model, x)
    for level, margin in ((0.5, 0.05), (0.9, 0.03), (0.99, 0.01)):
        assert _inside(dist, y, level) == pytest.approx(level, abs=margin)


@pytest.mark.parametrize("jump", [200, -200])
def test_wild_targets_have_their_share_of_the_tail(jump):
    x, clean = support.table(8000)
    y = clean + jump * (np.random.default_rng(1).random(len(x)) < 0.04)
    network = support.trained(x[:1500], clean[:1500], hidden=(16,), steps=200)
    model, report = _calibrated((x[:1500], y[:1500]), (x[1500:2000], y[1500:2000]), network)
    dist, y = predict(model, x[2000:]), y[2000:]
    assert report.set_aside and _inside(dist, y, 0.99) > 0.975
    assert _inside(dist, y, 0.9) == pytest.approx(0.9, abs=0.04)
    assert np.mean(dist.predictive().mean()) == pytest.approx(y.mean(), rel=0.4)
    together = joint(model, x[2000:2300], mean="gp", noise=True)
    assert np.mean(np.abs(y[:300] - together.mean()) < 1.645 * together.stddev()) > 0.85
    # The ordinary rows keep their narrow intervals.
    assert np.median(np.ptp(dist.interval(0.5), 0)) < 0.35


@pytest.mark.parametrize("slips", [[-999] * 30, [1e4, 2e4, 3e4]], ids=["a code", "a few"])
def test_slips_leave_the_mean_alone(slips):
    x, y = support.table(1000)
    network, y[: len(slips)] = support.trained(x, y, hidden=(16,), steps=200), slips
    model = _calibrated((x, y), None, network)[0]
    np.testing.assert_allclose(model(x[:50]).predictive().mean(), np.sin(x[:50, :1]), atol=0.3)


def _cities(which, count, seed, columns=40):
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0).normal(size=60)
    city, size = rng.choice(which, count), rng.normal(size=count)
    x = np.c_[size, np.eye(60)[city, :columns]].astype("float32")
    return x, (size + effects[city] + 0.2 * rng.normal(size=count)).astype("float32")


def _on_cities(columns, scaled=False):
    rows, validation = (_cities(range(20), n, n, columns) for n in (1500, 400))
    # It divides a column that was never set by 1e-7.
    scaling = [layers.Normalization(mean=rows[0].mean(0), variance=rows[0].var(0))] * scaled
    body = [*scaling, layers.Dense(16, "relu"), layers.Dense(1)]
    network = keras.Sequential([keras.Input((columns + 1,)), *body])
    network.compile(keras.optimizers.Adam(0.02), "mse")
    network.fit(*rows, batch_size=250, epochs=25, verbose=0)
    return _calibrated(rows, validation, network)[0]


@pytest.mark.parametrize(
    ("columns", "scaled"),
    [(60, False), (60, True), (20, False)],
    ids=["own", "scaled", "no column"],
)
def test_a_one_hot_category_that_training_never_saw_is_new(columns, scaled):
    model = _on_cities(columns, scaled)
    (x, y), (x_new, y_new) = (_cities(c, 2000, 1, columns) for c in (range(20), range(20, 60)))
    known, new = predict(model, x), predict(model, x_new)
    assert _inside(known, y, 0.9) == pytest.approx(0.9, abs=0.04)
    assert np.median(known.stddev()) < 0.3
    assert _inside(new, y_new, 0.9) > 0.8 and np.median(np.ptp(new.interval(0.9), 0)) < 8
    assert np.mean(np.abs(y_new - np.ravel(new.mean())) < 1.645 * np.ravel(new.stddev())) > 0.8
    assert np.median(new.epistemic_variance()) > 5 * np.median(new.noise_variance())
    assert np.min(new.novelty()) > np.quantile(known.novelty(), 0.95)


def test_update_makes_a_new_category_known_and_leaves_the_others_new():
    model, (x, y) = _on_cities(60), _cities([25], 500, 1, 60)
    other = _cities([30], 200, 2, 60)[0]
    before, other_before = (np.median(np.ptp(model(v).interval(0.9), 0)) for v in (x, other))
    update(model, *_cities([25], 300, 3, 60))
    assert np.median(np.ptp(model(x).interval(0.9), 0)) < 0.6 * before
    assert _inside(model(x), y, 0.9) > 0.8
    assert np.median(np.ptp(model(other).interval(0.9), 0)) > 0.7 * other_before
