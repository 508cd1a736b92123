"""Labels from known probabilities, and networks whose logits are a known function of the truth."""

import keras
import numpy as np
from keras import layers
from scipy import special

from keras_nnip import attach, calibrate

RARE = np.array([[1.2], [0.6], [0.0]]), np.array([-3.3])
THREE = 1.5 * np.eye(3), np.array([1.0, 0.0, -1.0])


def draw(truth, rows, seed):
    """Inputs, class numbers, and the probabilities of the network's outputs."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, len(truth[0]))).astype("float32")
    logits = x @ truth[0] + truth[1]
    both = np.c_[0 * logits, logits] if logits.shape[1] == 1 else logits
    y = np.argmax(both + rng.gumbel(size=both.shape), 1)
    return x, y, special.softmax(both, 1)[:, -logits.shape[1] :]


def network(truth, factor=1.0, bias=0.0, spare_units=0):
    """Its logits are `factor × truth + bias`. Spare units give it the weights to memorise rows."""
    width, outputs = truth[0].shape
    hidden = layers.Dense(2 * width + spare_units, "relu")
    last = layers.Dense(outputs, "sigmoid" if outputs == 1 else "softmax")
    found = keras.Sequential([keras.Input((width,), name="x"), hidden, last])
    hidden.kernel.assign(np.c_[np.eye(width), -np.eye(width), np.zeros((width, spare_units))])
    last.kernel.assign(factor * np.r_[truth[0], -truth[0], np.zeros((spare_units, outputs))])
    last.bias.assign(factor * truth[1] + bias)
    return found


def calibrated(truth, rows=2000, validation_rows=600, **distortion):
    model = attach(network(truth, **distortion), num_points=16)
    validation = draw(truth, validation_rows, 1)[:2] if validation_rows else None
    calibrate(model, *draw(truth, rows, 0)[:2], validation_data=validation)
    return model
