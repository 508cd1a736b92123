"""A category that training never showed gets an error bar as wide as categories differ."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import attach, calibrate, export, joint, metrics, predict, update

EFFECTS = np.random.default_rng(0).normal(size=60)


def _rows(count, towns, seed):
    """The town matters and the two tags do not."""
    rng = np.random.default_rng(seed)
    x = {
        "size": rng.normal(size=(count, 1)).astype("float32"),
        "tags": rng.integers(3, size=(count, 2)).astype("int32"),
        "town": rng.choice(towns, count).astype("int32"),
    }
    return x, x["size"][:, 0] + EFFECTS[x["town"]] + 0.1 * rng.normal(size=count)


def _network():
    """The true function, but for the towns from 30 on, which are as if never trained."""
    inputs = {
        "size": keras.Input((1,), name="size"),
        "tags": keras.Input((2,), name="tags", dtype="int32"),
        "town": keras.Input((), name="town", dtype="int32"),
    }
    towns, total = layers.Embedding(60, 1), layers.Dense(1)
    tags = layers.Flatten()(layers.Embedding(4, 2)(inputs["tags"]))
    joined = layers.Concatenate()([tags, inputs["size"], towns(inputs["town"])])
    model = keras.Model(inputs, total(joined))
    towns.set_weights([np.c_[EFFECTS * (np.arange(60) < 30)]])
    total.set_weights([np.c_[[0, 0, 0, 0, 1, 1]], np.zeros(1)])
    return model


@pytest.fixture
def model():
    result = attach(_network(), num_points=32)
    calibrate(result, *_rows(600, range(30), 0))
    return result


def test_an_unseen_category_is_covered_and_flagged_until_update_brings_it(model):
    (known, _), (new, new_y) = _rows(500, range(30), 1), _rows(500, range(30, 60), 2)
    assert np.median(model(known).stddev()) == pytest.approx(0.1, rel=0.2)
    assert metrics.Coverage()(new_y, model(new)) > 0.93
    before = model(new)
    assert np.median(before.epistemic_variance()) == pytest.approx(2 * EFFECTS[:30].var(), rel=0.4)
    assert np.min(before.novelty()) > 10 * np.max(model(known).novelty())
    np.testing.assert_allclose(
        joint(model, new).variance(), before.epistemic_variance()[:, 0], 3e-3
    )
    update(model, new, new_y)
    assert np.max(model(new).novelty()) < np.min(before.novelty()) / 10


def test_one_that_the_network_ignores_changes_little(model):
    x, _ = _rows(100, range(30), 1)
    other = predict(model, x | {"tags": x["tags"] * 0 + 3})
    assert np.median(other.stddev() / model(x).stddev()) < 1.5


def test_it_survives_export(model, tmp_path):
    x, _ = _rows(20, range(60), 1)
    export(model, tmp_path / "model.tflite", format="litert")
    served = tf.lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(**x)
    np.testing.assert_allclose(served["stddev"], model(x).stddev(), rtol=1e-2)
