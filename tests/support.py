"""Small data and models for the tests."""

import os
import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import SparseGPHead, UncertaintyWarning, calibrate
from keras_nnip._data.models import heads_of

ROOT = Path(__file__).parent.parent
POINTS = 16
BACKEND = keras.backend.backend()


def only_on(*backends):
    return pytest.mark.skipif(BACKEND not in backends, reason=f"for {' and '.join(backends)}")


# For a test of TensorFlow's graphs, tapes, strings or strategies. The others run on all backends.
about_tensorflow = only_on("tensorflow")


def in_graph(function):
    """As a `tf.function`, where TensorFlow can trace the network."""
    return tf.function(function) if BACKEND == "tensorflow" else function


def array(tensor):
    """NumPy does not read a torch tensor that has a gradient."""
    return keras.ops.convert_to_numpy(tensor) if keras.ops.is_tensor(tensor) else np.asarray(tensor)


def table(rows=200, columns=3, noise=0.2, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)).astype("float32")
    return x, (np.sin(x[:, 0]) + noise * rng.normal(size=rows)).astype("float32")


def head(*args, **kwargs):
    return SparseGPHead(*args, **{"num_points": POINTS, **kwargs})


def mlp(*last, columns=3, width=16):
    return keras.Sequential([keras.Input((columns,)), layers.Dense(width, "relu"), *last])


def compiled(**head_args):
    model = mlp(head(**head_args))
    model.compile("adam", "mse")
    return model


def calibrated(**head_args):
    model = compiled(**head_args)
    calibrate(model, *table())
    return model


@cache
def _calibrated_weights():
    keras.utils.set_random_seed(0)
    return calibrated().get_weights()


def calibrated_copy():
    """A new model with the weights of one `calibrated()`, which all its copies share."""
    weights = _calibrated_weights()
    # Only the first call draws numbers above.
    keras.utils.set_random_seed(0)
    model = compiled()
    model.set_weights(weights)
    return model


def restoring(build):
    """A fixture that builds its model once, and gives each test the same weights."""

    @cache
    def made():
        keras.utils.set_random_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UncertaintyWarning)
            model = build()
        return model, model.get_weights()

    @pytest.fixture
    def fixture():
        model, weights = made()
        model.set_weights(weights)
        # An earlier test may have left a reader that is `untraced`.
        for each in heads_of(model):
            each._functions.clear()
        keras.utils.set_random_seed(0)
        return model

    return fixture


def trained(x, y, hidden=(32, 32), activation="relu", steps=600, rate=0.01):
    """A plain regression network, trained on the whole batch."""
    body = [layers.Dense(width, activation) for width in hidden]
    outputs = y.reshape(len(y), -1).shape[1]
    model = keras.Sequential([keras.Input(x.shape[1:]), *body, layers.Dense(outputs)])
    # Starting a graph takes longer than one of these steps.
    at_once = 20 if BACKEND == "tensorflow" else 1
    model.compile(keras.optimizers.Adam(rate), "mse", steps_per_execution=at_once)
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(steps), shuffle=False, verbose=0)
    return model


def linear(slopes, activation=None):
    """A ReLU network that computes `x @ slopes`, so that a test needs no training."""
    eye, slopes = np.eye(len(slopes)), np.asarray(slopes, float)
    model = mlp(layers.Dense(slopes.shape[1], activation), columns=len(eye), width=2 * len(eye))
    weights = np.c_[eye, -eye], np.zeros(2 * len(eye)), np.r_[slopes, -slopes], 0 * slopes[0]
    model.set_weights(weights)
    return model


def sd(model, x):
    return model(x).stddev().numpy()


def assert_usable(dist):
    assert np.isfinite(dist.stddev()).all() and (dist.stddev().numpy() > 0).all()
    assert ((dist.novelty().numpy() >= 0) & (dist.novelty().numpy() <= 1)).all()


def assert_same_weights(model, before):
    for now, then in zip(model.get_weights(), before, strict=True):
        np.testing.assert_array_equal(now, then)


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    # A script would not find this copy of the package, nor any if none is installed.
    env = dict(options.get("env") or os.environ)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))
    options["env"] = env
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
