"""`predict` with an answer for each pixel, which it computes only when it is asked for."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import keras_nnip as kn
from keras_nnip._api import predict as module

X = np.random.default_rng(0).normal(size=(20, 6, 6, 1)).astype("float32")


def _parts(dist):
    return [dist.probs(), dist.novelty(), dist.predictive().logits_parameter(), dist.p_value()]


@pytest.mark.parametrize("most_held", [2**28, 4000, 0])
@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
def test_a_prediction_is_a_snapshot_however_late_it_is_read(most_held, monkeypatch):
    monkeypatch.setattr(module, "_MOST_HELD", most_held)
    body = [layers.Conv2D(4, 3, padding="same"), layers.Conv2D(3, 1, activation="softmax")]
    model = kn.attach(keras.Sequential([keras.Input((6, 6, 1)), *body]))
    kn.calibrate(model, X)
    expected, dist = _parts(model(X)), kn.predict(model, X, batch_size=8)
    body[0].kernel.assign(3 * body[0].kernel)
    kn.calibrate(model, X[:5] + 2)
    for read in (dist, pickle.loads(pickle.dumps(dist))):
        for found, wanted in zip(_parts(read), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-3)
    np.testing.assert_allclose(dist[9].probs(), dist.probs()[9], 1e-6)
