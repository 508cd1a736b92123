"""TensorFlow's NumPy behaviour gives tensors NumPy's methods and its promotion of dtypes."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import keras_nnip
from tests import support


def answers(folder):
    x, y = support.table(600)
    kinds = {"gaussian": np.maximum(y, 0), "poisson": np.round(np.exp(y))}
    found, shops = [], np.resize(["north", "south"], 200)
    for likelihood, target in (kinds | {"categorical": x.argmax(1)}).items():
        keras.utils.set_random_seed(0)
        sets = likelihood == "categorical"
        last = layers.Dense(3) if sets else layers.Dense(1, "softplus")
        model = keras_nnip.attach(support.mlp(last), likelihood=likelihood, num_points=16)
        validation = x[200:300], target[200:300]
        keras_nnip.calibrate(model, x[:200], target[:200], validation_data=validation)
        keras_nnip.update(model, x[300:400], target[300:400])
        keras_nnip.conformalize(model, x[400:], target[400:], groups=shops)
        dist = keras_nnip.predict(model, x[:200])
        region = dist.prediction_set if sets else dist.interval
        found += [dist.stddev(), dist.p_value(), region(0.8), region(0.8, groups=shops)]
        if likelihood == "gaussian":
            keras_nnip.track(model, x[400:], target[400:])
            found += [model(x).interval(0.8)]
            if folder:
                keras_nnip.export(model, folder, levels=[0.8])
    return [np.asarray(each) for each in found]


# The other process optimises its graphs. So must this one, since a last bit can move a p-value.
@pytest.mark.optimised
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
def test_the_answers_are_the_same(tmp_path):
    support.run_python("-m", __name__, tmp_path)
    found = np.load(tmp_path / "answers.npz").values()
    for theirs, ours in zip(found, answers(None), strict=True):
        assert theirs.dtype == ours.dtype
        np.testing.assert_allclose(theirs, ours, rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    tf.experimental.numpy.experimental_enable_numpy_behavior()
    np.savez(f"{sys.argv[1]}/answers.npz", *answers(sys.argv[1]))
