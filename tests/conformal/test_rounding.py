"""Intervals hold the user's own targets, which float32 may not."""

import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import UncertaintyWarning, attach, audit, calibrate, conformalize, report
from keras_nnip._core.rounding import outer_bounds
from keras_nnip.sklearn import Regressor
from tests import support
from tests.conformal.test_guarantees import inside, quietly

X, NOISE = support.table(1800)[0], np.random.default_rng(1).normal(size=1800)
TRAINING, HELD_OUT, NEW = slice(300), slice(300, 800), slice(800, None)


def _first_column(scale, offset, dtype="float32"):
    """A network that gives `offset + scale x₀`."""
    body = [layers.Dense(2, "relu", dtype=dtype), layers.Dense(1, dtype=dtype)]
    last = layers.Rescaling(scale, offset, dtype=dtype)
    network = keras.Sequential([keras.Input((3,), dtype=dtype), *body, last])
    network.set_weights([np.eye(3, 1) * [1, -1], np.zeros(2), np.c_[[1, -1]], np.zeros(1)])
    return network


def test_outer_bounds_are_the_nearest_that_hold_every_spelling():
    bounds = np.array([[0, 0.05, np.float32(0.05), -np.inf], [1, 0.95, 1e9, 1e300]])
    found = outer_bounds(bounds, tf.float32)
    below, above = np.nextafter(np.float32([0.05, 0.95]), np.float32([0, 1]))
    np.testing.assert_array_equal(found, [[0, below, below, -np.inf], [1, above, 1e9, np.inf]])
    assert outer_bounds(np.c_[[0.05, 0.1]], tf.float64).tolist() == [[0.05], [np.float32(0.1)]]


def test_the_estimator_and_audit_cover_float64_targets_on_a_bound(untraced):
    def network(X, y):
        made = _first_column(0.5, 0.5)
        made.compile(keras.optimizers.SGD(0.0), "mse")
        return made

    y = np.clip(0.5 + 0.5 * X[:, 0] + 0.1 * NOISE, 0.05, 0.95)
    estimator = Regressor(network, head_kwargs={"bounds": (0.05, 0.95), "num_points": 8})
    estimator.fit(X[TRAINING], y[TRAINING]).conformalize(X[HELD_OUT], y[HELD_OUT])
    low, high = estimator.predict_interval(X[NEW])
    assert 0.87 < inside(y[NEW], (low, high)).mean() < 0.93
    assert 0.05 - 1e-8 < low.min() <= 0.05 and 0.95 <= high.max() < 0.95 + 1e-7
    assert audit(estimator.model_, X[NEW], y[NEW]).coverage == inside(y[NEW], (low, high)).mean()


def test_targets_a_hair_beyond_a_bound_are_refused_and_count_as_missed(untraced):
    model = attach(_first_column(0.5, 1.0), bounds=(None, 1), num_points=8)
    y = np.minimum(1 + 0.5 * X[:, 0] + 0.1 * NOISE, 1 + 1e-12)
    calibrate(model, X[TRAINING], y[TRAINING])
    with pytest.raises(ValueError, match="outside `bounds`, by less than float32"):
        conformalize(model, X[HELD_OUT], y[HELD_OUT])
    wanted = inside(y[NEW], model(X[NEW]).interval()).mean()
    for given in (y[NEW], pd.Series(y[NEW]), pd.DataFrame(y[NEW]), y[NEW].tolist()):
        assert audit(model, X[NEW], given, batch_size=300).coverage == wanted < 0.5


@pytest.mark.parametrize(("scale", "offset"), [(100, 1.7e9), (1, 1e9), (1e-4, -1000)])
def test_targets_that_float32_cannot_resolve_are_covered_with_one_warning(scale, offset, untraced):
    model = attach(_first_column(scale, offset), num_points=8)
    y = offset + scale * (X[:, 0].astype(float) + 0.3 * NOISE)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UncertaintyWarning)
        calibrate(model, X[TRAINING], y[TRAINING])
        before = model(X[NEW])
        conformalize(model, X[HELD_OUT], y[HELD_OUT])
    told = tuple(str(w.message) for w in caught if w.category is UncertaintyWarning)
    assert told == report(model).warnings and len(told) == 1
    assert "float32 moves in steps of" in told[0] and "Subtract a constant" in told[0]
    after, normal = model(X[NEW]), (before.quantile(0.05), before.quantile(0.95))
    for ends in (before.interval(), after.interval(), after.total().interval(), normal):
        assert inside(y[NEW], ends).mean() >= 0.9
    assert np.median(np.ptp(after.interval(), 0)) < 16 * abs(np.spacing(np.float32(offset)))


@pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning")
@support.only_on("tensorflow", "torch")  # JAX narrows float64.
def test_a_float64_network_resolves_them(untraced):
    model = attach(_first_column(1.0, 1e9, "float64"), num_points=8, bounds=(1e9 - 2, None))
    y = np.maximum(1e9 + X[:, 0].astype(float) + 0.3 * NOISE, 1e9 - 2)
    calibrate(model, X[TRAINING], y[TRAINING])
    ends = model(X[NEW]).interval()
    assert 0.85 < inside(y[NEW], ends).mean() < 0.95 and 0.8 < np.median(np.ptp(ends, 0)) < 1.2


def test_counts_of_billions_are_covered_and_small_ones_stay_exact(untraced):
    for offset in (20, 3e9):
        model = attach(_first_column(2.0, offset), num_points=8, likelihood="poisson")
        y = np.round(offset + 2 * X[:, 0].astype(float) + 2 * NOISE).astype(np.int64)
        quietly(calibrate, model, X[TRAINING], y[TRAINING])
        dist = model(X[NEW])
        assert inside(y[NEW], dist.interval()).mean() > 0.88
        if offset == 20:
            quantiles = [dist.predictive().quantile(p) for p in (0.05, 0.95)]
            np.testing.assert_array_equal(dist.interval(), quantiles)
