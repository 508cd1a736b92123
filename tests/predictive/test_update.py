"""The smoothing, the scale and the edges follow the rows that `update` has seen."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_nnip import attach, calibrate, predict, update
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")


def _rows(count, seed, noise=0.1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 4)).astype("float32")
    y = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + noise * rng.normal(size=count)
    return x, y.astype("float32")


def _started(rows, validation=None):
    model = attach(support.trained(*rows, hidden=(32,), steps=200))
    calibrate(model, *rows, validation_data=validation)
    return model


def _scores(model, x, y, level=0.9):
    """The RMSE of the centre, and the interval's usual width and coverage."""
    dist = predict(model, x)
    low, high = map(np.ravel, dist.interval(level))
    rmse = np.sqrt(np.mean((np.ravel(dist.predictive().mean()) - y) ** 2))
    return rmse, np.median(high - low), np.mean((low <= y) & (y <= high))


small = support.restoring(lambda: _started(_rows(80, 0), _rows(20, 1)))


@pytest.mark.parametrize("calls", [1, 10])
def test_intervals_narrow_as_the_centre_improves_and_keep_their_level(small, calls):
    new = _rows(2000, 2)
    before = _scores(small, *new)
    for seed in range(calls):
        update(small, *_rows(1500 // calls, 3 + seed))
    rmse, width, coverage = _scores(small, *new)
    assert rmse < 0.8 * before[0] and width < 0.8 * before[1]
    assert coverage == pytest.approx(0.9, abs=0.05)


def test_rows_that_come_one_at_a_time_keep_the_level(small):
    (x, y), new = _rows(40, 3), _rows(2000, 2)
    before = _scores(small, *new)
    for row in range(len(x)):
        update(small, x[row : row + 1], y[row : row + 1])
    rmse, _, coverage = _scores(small, *new)
    assert rmse < 1.05 * before[0] and coverage > min(before[2], 0.9) - 0.05


def test_new_rows_that_flatter_each_other_narrow_the_intervals_no_faster_than_rows_grow():
    """Their noise is a smooth function of an input, as it is in one stretch of time."""
    rng, model = np.random.default_rng(0), attach(support.linear([[1], [0], [0]]), num_points=16)
    x = rng.normal(size=(1500, 3)).astype("float32")
    signal, noise = x[:, 0] + np.sin(2 * x[:, 2]), rng.normal(size=1500)
    calibrate(model, x[:500], (signal + 0.3 * noise)[:500])
    before = _scores(model, x, signal)[1]
    update(model, x[500:], (signal + 0.4 * np.sin(4 * x[:, 2]) + 0.05 * noise)[500:])
    assert _scores(model, x, signal)[1] > 0.85 * before / np.sqrt(3)


def test_the_same_rows_again_do_not_narrow_the_intervals(small):
    rows, new = _rows(200, 3), _rows(2000, 2)
    update(small, *rows)
    coverage = _scores(small, *new)[2]
    for _ in range(4):
        update(small, *rows)
    assert _scores(small, *new)[2] > coverage - 0.04


@pytest.mark.parametrize("seed", range(3))
def test_ordinary_rows_never_spoil_a_small_start(seed):
    model, new = _started(_rows(40, 10 + seed, 0.3)), _rows(1000, 2, 0.3)
    before = _scores(model, *new)[0]
    for step in range(8):
        update(model, *_rows(25, 100 * seed + 20 + step, 0.3))
        rmse, _, coverage = _scores(model, *new)
        assert rmse < 1.1 * before and coverage > 0.75


@pytest.mark.parametrize(("old", "new"), [(0.5, 0.05), (0.1, 0.6)])
@pytest.mark.parametrize("calls", [1, 4])
def test_a_new_place_gets_its_own_scale_and_the_old_one_keeps_its(old, new, calls):
    def rows(count, seed, low, noise):
        rng = np.random.default_rng(seed)
        x = rng.uniform([low, 0], [low + 2, 2], (count, 2)).astype("float32")
        return x, (np.sin(2 * x).sum(1) + noise * rng.normal(size=count)).astype("float32")

    model = _started(rows(500, 0, 0, old), rows(200, 1, 0, old))
    for seed in range(calls):
        update(model, *rows(2000 // calls, 2 + seed, 4, new))
    for place in ((0, old), (4, new)):
        _, width, coverage = _scores(model, *rows(2000, 9, *place))
        assert coverage > 0.82 and width < 2 * 3.3 * place[1]


def test_a_drift_that_outruns_the_points_is_still_covered():
    def rows(count, low, high):
        x = rng.uniform([low, -2], [high, 2], (count, 2)).astype("float32")
        y = np.sin(2 * x[:, 0]) * np.cos(x[:, 1]) + x[:, 0] / 4 + 0.2 * rng.normal(size=count)
        return x, y.astype("float32")

    rng = np.random.default_rng(0)
    model = _started(rows(400, -2, 0))
    for low in np.arange(0, 5, 0.25):
        update(model, *rows(25, low, low + 0.25))
        assert _scores(model, *rows(500, low + 1, low + 2))[2] > 0.75
    assert _scores(model, *rows(1000, 4, 5))[2] > 0.85


def test_an_edge_ends_once_rows_pass_it():
    def rows(count, seed, cap):
        x = np.random.default_rng(seed).normal(size=(count, 4)).astype("float32")
        return x[:, :3], np.minimum(x[:, 0] + 0.2 * x[:, 3], cap)

    model = _started(rows(1000, 0, 1.2), rows(300, 1, 1.2))
    x, y = rows(10_000, 2, np.inf)
    x, y = x[x[:, 0] > 1.8], y[x[:, 0] > 1.8]
    update(model, *rows(500, 3, 1.2))
    np.testing.assert_allclose(np.median(model(x).interval(0.5)[1]), 1.2, 1e-4)
    update(model, *rows(4000, 4, np.inf))
    assert _scores(model, x, y)[2] > 0.6


def test_counts_with_an_exposure_learn_a_new_rate():
    def rows(count, low):
        x = np.c_[rng.uniform(low, low + 2, count), rng.normal(size=count)].astype("float32")
        exposure = rng.uniform(0.5, 3, (count, 1)).astype("float32")
        return [x, exposure], rng.poisson(exposure * np.where(x[:, :1] > 1.5, 20, 2))

    rng, inputs = np.random.default_rng(0), [keras.Input((2,)), keras.Input((1,))]
    rate = layers.Dense(1, "softplus")(layers.Dense(16, "relu")(inputs[0]))
    network, training = keras.Model(inputs, rate * inputs[1]), rows(1000, -1)
    network.compile(keras.optimizers.Adam(0.03), "poisson")
    network.fit(*training, batch_size=250, epochs=15, verbose=0)
    model = attach(network)
    calibrate(model, *training, validation_data=rows(300, -1))
    update(model, *rows(2000, 2))
    for low, rate in ((2, 20), (-1, 2)):
        x, y = rows(2000, low)
        assert np.median(predict(model, x).predictive().mean() / x[1]) == pytest.approx(rate, 0.15)
        assert _scores(model, x, y[:, 0])[2] > 0.85
