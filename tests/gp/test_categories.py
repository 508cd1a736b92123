"""A category that training never showed gets an error bar as wide as categories differ."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import attach, calibrate, export, joint, metrics, predict, update
from tests import support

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
    # The unseen tag lies amid the others. One far outside them would count as a new input.
    vectors = keras.initializers.Constant([[-0.04, -0.03], [0.04, -0.02], [0, 0.04], [0.01, 0]])
    tags = layers.Flatten()(layers.Embedding(4, 2, vectors)(inputs["tags"]))
    joined = layers.Concatenate()([tags, inputs["size"], towns(inputs["town"])])
    model = keras.Model(inputs, total(joined))
    towns.set_weights([np.c_[EFFECTS * (np.arange(60) < 30)]])
    total.set_weights([np.c_[[0, 0, 0, 0, 1, 1]], np.zeros(1)])
    return model


def _calibrated():
    result = attach(_network(), num_points=32)
    calibrate(result, *_rows(600, range(30), 0))
    return result


model = support.restoring(_calibrated)


def test_an_unseen_category_is_covered_and_flagged_even_after_update(model):
    (known, _), (new, new_y) = _rows(500, range(30), 1), _rows(500, range(30, 60), 2)
    assert np.median(model(known).stddev()) == pytest.approx(0.1, rel=0.2)
    assert 0.9 < metrics.Coverage()(new_y, model(new)) < 0.995
    before = model(new)
    assert np.median(before.epistemic_variance()) == pytest.approx(
        1.2 * EFFECTS[:30].var(), rel=0.4
    )
    assert np.min(before.novelty()) > 10 * np.max(model(known).novelty())
    np.testing.assert_allclose(
        joint(model, new).variance(), before.epistemic_variance()[:, 0], 3e-3
    )
    update(model, *_rows(30, range(30, 60), 3))
    assert 0.9 < metrics.Coverage()(new_y, model(new)) < 0.995


def test_one_that_the_network_ignores_changes_little(model):
    x, _ = _rows(100, range(30), 1)
    other = predict(model, x | {"tags": x["tags"] * 0 + 3})
    assert np.median(other.stddev() / model(x).stddev()) < 1.5


def test_it_survives_export(model, tmp_path):
    x, _ = _rows(20, range(60), 1)
    export(model, tmp_path / "model.tflite", format="litert")
    served = tf.lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(**x)
    np.testing.assert_allclose(served["stddev"], model(x).stddev(), rtol=1e-2)


def test_a_frozen_embedding_knows_ids_that_these_rows_lack():
    plain = _network()
    for layer in plain.layers:
        layer.trainable = not isinstance(layer, layers.Embedding)
    model = attach(plain, num_points=32)
    calibrate(model, *_rows(600, range(25), 0))
    assert np.median(model(_rows(100, range(25, 30), 1)[0]).stddev()) < 0.15


def _lookup(**arguments):
    return layers.IntegerLookup(vocabulary=list(range(30)), **arguments)


ENCODERS = {
    "lookup": lambda: [_lookup(), layers.Embedding(31, 1), layers.Flatten()],
    "nested": lambda: [keras.Sequential(ENCODERS["lookup"]())],
    "wide": lambda: [
        _lookup(),
        layers.Embedding(31, 300),
        layers.SpatialDropout1D(0.1),
        layers.Flatten(),
    ],
    "one-hot": lambda: [_lookup(output_mode="multi_hot")],
}


@pytest.mark.filterwarnings("ignore:The error bars may be too narrow")
@pytest.mark.parametrize("encoder", ENCODERS)
def test_values_out_of_the_vocabulary_are_covered(encoder, tmp_path):
    """Only the first of two outputs depends on the town. One stray has trained the Embedding."""
    inputs = {
        "size": keras.Input((1,), name="size"),
        "town": keras.Input((1,), None, "int32", name="town"),
    }
    code, total, values = inputs["town"], layers.Dense(2), np.r_[0, EFFECTS[:30]]
    for layer in ENCODERS[encoder]():
        code = layer(code)
    plain = keras.Model(inputs, total(layers.Concatenate()([inputs["size"], code])))
    kernel = np.zeros(total.kernel.shape)
    kernel[0], kernel[1:, 0] = 1, values if encoder == "one-hot" else 1 / code.shape[1]
    total.set_weights([kernel, np.zeros(2)])
    if encoder != "one-hot":
        plain.weights[0].assign(np.outer(values, np.ones(code.shape[1])))

    def rows(*arguments):
        x, y = _rows(*arguments)
        x = {"size": x["size"], "town": x["town"][:, None]}
        return x, np.c_[y, y - EFFECTS[x["town"][:, 0]]]

    model = attach(plain, num_points=64)
    (x, y) = rows(600, range(30), 0)
    (new, new_y) = rows(500, range(30, 60), 1)
    if encoder != "one-hot":
        x["town"][0], y[0] = 99, x["size"][0]
    calibrate(model, x, y)
    model.save(tmp_path / "model.keras")
    dist = predict(keras.saving.load_model(tmp_path / "model.keras"), new)
    assert metrics.Coverage()(new_y[:, 0], dist[:, 0]) > 0.9
    assert encoder == "one-hot" or np.median(dist.stddev()[:, 1]) < 0.2
