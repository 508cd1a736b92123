"""Small data and models for the tests."""

import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import SparseGPHead, calibrate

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


def trained(x, y, hidden=(32, 32), activation="relu", steps=600, rate=0.01):
    """A plain regression network, trained on the whole batch."""
    body = [layers.Dense(width, activation) for width in hidden]
    outputs = y.reshape(len(y), -1).shape[1]
    model = keras.Sequential([keras.Input(x.shape[1:]), *body, layers.Dense(outputs)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    model.fit(tf.data.Dataset.from_tensors((x, y)).repeat(steps), shuffle=False, verbose=0)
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
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=300, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
