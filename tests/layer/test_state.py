"""The head's state follows the network, and TensorFlow follows the head's state."""

import pickle
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

from keras_nnip import (
    PredictiveNormal,
    UncertaintyWarning,
    attach,
    calibrate,
    joint,
    kernels,
    predict,
)
from keras_nnip._inference import prediction
from keras_nnip._layer import fingerprint
from tests import support

X, Y = support.table()


@pytest.fixture(scope="module")
def model():
    return support.calibrated()


@support.about_tensorflow
def test_a_traced_function_follows_a_calibration_that_needs_float64():
    x = np.linspace(-2, 2, 300, dtype="float32")[:, None]
    model = support.mlp(support.head(num_points=64), columns=1)
    calibrate(model, x, np.sin(x) + np.random.default_rng(0).normal(size=x.shape))
    errors = [model.layers[-1]._state.stamp().float32_error]
    functions = [tf.function(lambda x: model(x).stddev(), jit_compile=xla) for xla in (False, True)]
    for function in functions:
        function(x)
    calibrate(model, x, model(x).mean())
    assert errors[0] < 1e-3 < 0.02 < model.layers[-1]._state.stamp().float32_error
    for function in functions:
        np.testing.assert_allclose(function(x), support.sd(model, x), rtol=1e-2)


def test_two_layers_that_swap_weights_are_a_change():
    model = support.mlp(layers.Dense(16, "relu"), layers.Dense(16, "relu"), support.head())
    calibrate(model, X, Y)
    first, second = (layer.get_weights() for layer in model.layers[1:3])
    model.layers[1].set_weights(second)
    model.layers[2].set_weights(first)
    with pytest.raises(RuntimeError, match="stale"):
        predict(model, X)


@pytest.mark.parametrize(
    "other",
    [
        lambda: support.compiled(kernel=kernels.RBF()),
        lambda: keras.Sequential([keras.Input((3,)), layers.Dense(16, "tanh"), support.head()]),
    ],
)
def test_the_same_weights_in_a_model_that_computes_something_else(model, other):
    other = other()
    other.set_weights(model.get_weights())
    with pytest.raises(RuntimeError, match="stale"):
        predict(other, X)


@support.about_tensorflow
def test_the_checksum_is_the_same_in_a_graph(model):
    for ordered in (0, 1):
        in_graph = tf.function(fingerprint.checksum, autograph=False)(model, ordered)
        assert in_graph == fingerprint.checksum(model, ordered)


def test_lora_is_fresh_after_a_reload_and_stale_after_a_step(tmp_path):
    plain = support.mlp(layers.Dense(1))
    plain.layers[0].enable_lora(2, b_initializer="ones")
    model = attach(plain, num_points=16)
    calibrate(model, X, Y)
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    np.testing.assert_allclose(predict(loaded, X).stddev(), support.sd(model, X), rtol=1e-3)
    plain.layers[0].lora_kernel_b.assign_add(np.ones((2, 16)))
    with pytest.raises(RuntimeError, match="stale"):
        predict(model, X)


@support.about_tensorflow
def test_tensorflows_own_saving(model, tmp_path):
    fresh = support.compiled()
    saved = tf.train.Checkpoint(model=model).save(tmp_path / "checkpoint")
    tf.train.Checkpoint(model=fresh).restore(saved).expect_partial()
    np.testing.assert_array_equal(support.sd(fresh, X), support.sd(model, X))
    tf.saved_model.save(model, tmp_path / "saved")
    loaded = tf.saved_model.load(tmp_path / "saved")
    (served,) = loaded.signatures["serving_default"](tf.constant(X)).values()
    np.testing.assert_allclose(served, model(X), atol=1e-6)
    converted = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    assert len(tf.lite.Interpreter(model_content=converted).get_output_details()) == 1


@support.about_tensorflow
def test_a_layer_after_the_head_and_a_method_named_export_get_the_distribution(model):
    class Wrapper(keras.Model):
        def export(self, x):
            return model(x)

    start = keras.Input((3,))
    spread = layers.Lambda(lambda dist: dist.stddev(), output_shape=(1,))(model(start))
    found = keras.Model(start, spread).predict(X, verbose=0)
    np.testing.assert_allclose(found, support.sd(model, X), rtol=1e-3)
    assert isinstance(Wrapper().export(X), PredictiveNormal)


@support.about_tensorflow
def test_evaluate_says_when_a_log_prob_loss_had_a_variance_of_1():
    model = support.compiled()
    model.compile("adam", lambda y, dist: -dist.log_prob(y))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UncertaintyWarning)
        model.fit(X, Y, validation_split=0.2, verbose=0)
    with pytest.warns(UncertaintyWarning, match="variance of 1.*not calibrated"):
        model.evaluate(X[:40], Y[:40], verbose=0)
    model.compile("adam", "mse")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UncertaintyWarning)
        model.evaluate(X[:40], Y[:40], verbose=0)


@tf.function
def _sd_in_a_graph(dist):
    return dist.stddev()


@pytest.mark.parametrize(
    "use",
    [
        lambda d: d[0, 0].log_prob(0.5),
        lambda d: d[0, 0].cdf(0.5),
        lambda d: d[0].quantile(0.3),
        lambda d: d[None].log_prob(Y[:5, None]),
        lambda d: d[..., None].stddev(),
        lambda d: d[1:4][::2, 0].entropy(),
        lambda d: pickle.loads(pickle.dumps(d)).stddev(),
        lambda d: d.copy(scale=2.0).stddev(),
        lambda d: d.copy().stddev(),
        lambda d: d.parameters["scale"],
        lambda d: tfp.distributions.Independent(d, 1)[:2].log_prob(Y[:2, None]),
        _sd_in_a_graph,
    ],
)
def test_it_is_a_normal(model, use):
    dist = model(X[:5])
    expected = use(tfp.distributions.Normal(dist.mean(), dist.stddev()))
    np.testing.assert_allclose(use(dist), expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize(
    "use",
    [np.mean, np.std, lambda t: np.concatenate([t, t]), lambda t: t == t[0], lambda t: t != 0],
)
def test_it_is_its_tensor(model, use):
    dist = model(X[:5])
    np.testing.assert_array_equal(use(dist), use(dist.mean()), strict=True)
    assert {dist: 1}[dist] == 1


def test_it_is_a_snapshot_that_computes_only_what_is_asked(monkeypatch):
    model = support.calibrated(num_points=7)
    monkeypatch.setattr(prediction, "novelty", None)
    early, expected = model(X), support.sd(model, X)
    monkeypatch.undo()
    calibrate(model, X, 3 * Y)
    model.fit(X, Y, verbose=0)
    np.testing.assert_array_equal(early.stddev(), expected)


def test_joint_has_a_gradient_and_can_add_the_noise(model):
    def spread(x):
        return tf.reduce_sum(joint(model, x).covariance())

    x, step = tf.constant(X[:3]), np.float32([[1e-3, 0, 0], [0, 0, 0], [0, 0, 0]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = spread(x)
    expected = (spread(x + step) - spread(x - step)) / 2e-3
    np.testing.assert_allclose(tape.gradient(value, x)[0, 0], expected, rtol=2e-2)
    added = joint(model, x, noise=True).covariance() - joint(model, x).covariance()
    np.testing.assert_allclose(added, np.diag(model(x).noise_variance()[:, 0]), atol=1e-5)
