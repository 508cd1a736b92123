"""Calibration says when its error bars should not be trusted."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import attach, calibrate
from tests import support

IDS, Y = np.random.default_rng(0).integers(100, size=(120, 4)), support.table(120)[1]


def _embedder():
    body = [layers.Embedding(100, 4), layers.Flatten(), layers.Dense(1)]
    return attach(keras.Sequential([keras.Input((4,)), *body]), num_points=16)


@pytest.mark.parametrize("case", ["plain", "repeated", "frozen", "few validation rows"])
def test_features_that_may_have_memorised_the_rows_ask_for_validation_rows(case):
    model = _embedder()
    model.trainable = case != "frozen"
    data = tf.data.Dataset.from_tensor_slices((IDS[:80], Y[:80])).batch(80)
    validation = (IDS[-3:], Y[-3:]) if case == "few validation rows" else None
    with pytest.warns(UserWarning, match="may be too narrow.* 80 training.*validation_data"):
        calibrate(model, data.repeat(30 if case == "repeated" else 1), validation_data=validation)


def test_enough_validation_rows_settle_that():
    summary = calibrate(_embedder(), IDS[:80], Y[:80], validation_data=(IDS[80:], Y[80:]))
    assert summary.warnings == ()


@pytest.mark.parametrize("rows", [200, 20000])
@pytest.mark.parametrize("classifies", [False, True])
def test_training_rows_are_refused_as_validation_rows(rows, classifies):
    x, y = support.table(rows)
    model = support.mlp(layers.Dense(1, "sigmoid" if classifies else None), support.head())
    y, given = (y > 0, None) if classifies else (y, y)
    calibrate(model, x, given)
    alone = support.sd(model, x[:20])
    with pytest.warns(UserWarning, match="validation rows are training rows"):
        summary = calibrate(model, x, given, validation_data=(x[rows // 2 :], y[rows // 2 :]))
    assert summary.validation_rows == 0
    np.testing.assert_array_equal(support.sd(model, x[:20]), alone)


def test_discrete_rows_that_recur_by_nature_are_not():
    x = np.random.default_rng(0).integers(4, size=(600, 3))
    model, y = support.mlp(layers.Dense(1, "sigmoid"), support.head()), x[:, 0] > 1
    assert calibrate(model, x[:500], y[:500], validation_data=(x[500:], y[500:])).nll is not None


def test_intervals_that_miss_the_validation_rows_are_called_too_narrow():
    (x, y), (new_x, new_y) = support.table(), support.table(seed=1)
    with pytest.warns(UserWarning, match=r"hold only \d+% of the validation rows"):
        calibrate(support.compiled(), x, y, validation_data=(new_x[:4], new_y[:4] + 1e4))


def test_targets_in_other_units_than_the_networks():
    x, y = support.table()
    assert "units that it was trained on" in str(calibrate(support.compiled(), x, y / 1000))
