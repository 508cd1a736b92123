"""A user's functions and schedules come along wherever the package moves a model."""

import pickle
import sys

import keras
import numpy as np
import pytest
from keras import layers

from keras_nnip import attach, calibrate
from keras_nnip._backend.process import call_on_tensorflow
from keras_nnip.sklearn import Regressor
from tests import support

X, Y = support.table(100)
SHIFT = 0.5


class Warmup(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 * keras.ops.minimum(keras.ops.cast(step, "float32") / 10, 1.0)


class SavedWarmup(Warmup):
    def get_config(self):
        return {}


def _times(factor):
    def scaled(x):
        return factor * x

    return scaled


def _network(rate):
    model = support.mlp(
        layers.Lambda(lambda x: keras.ops.tanh(x) + SHIFT),
        layers.Dense(4, lambda x: keras.ops.relu(x) - SHIFT),
        *(layers.Lambda(_times(factor)) for factor in (2, 3)),
        layers.Dense(1),
    )
    model.compile(keras.optimizers.Adam(rate), lambda y, p: keras.ops.square(y - p) * SHIFT)
    return model


def _scheduled(X, y):
    return _network(SavedWarmup())


def _called(X, y):
    return _network(lambda: SHIFT / 50)


@pytest.mark.parametrize("network", [_scheduled, _called])
@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
def test_in_an_estimators_pickle(network):
    fitted = Regressor(network, fit_kwargs={"epochs": 1}, head_kwargs={"num_points": 8}).fit(X, Y)
    loaded = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(fitted))))
    np.testing.assert_allclose(loaded.predict(X), fitted.predict(X), atol=1e-5)
    for each in (fitted, loaded):
        assert each.model_.loss.__name__ == "<lambda>"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
def test_in_the_second_process(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, tmp_path])
    model = attach(_network(Warmup()), num_points=8)
    calibrate(model, X, Y)
    found = call_on_tensorflow(model, lambda opened: opened(X).stddev().numpy())
    np.testing.assert_allclose(found, support.sd(model, X), rtol=1e-3)
    assert model.compiled
