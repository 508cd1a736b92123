"""A head under JAX's transformations, and on JAX's own layers."""

import keras
import numpy as np
import pytest
from keras import layers

import keras_nnip
from keras_nnip import attach, calibrate, predict
from tests import support
from tests.support import POINTS, mlp

if support.BACKEND != "jax":
    pytest.skip("for jax", allow_module_level=True)

import jax
import jax.numpy as jnp

X, Y = support.table()


@pytest.fixture(scope="module")
def pair():
    plain = mlp(layers.Dense(1))
    model = attach(plain, num_points=POINTS)
    calibrate(model, X, Y)
    return plain, model


@pytest.mark.parametrize("training", [True, False])
def test_a_jitted_stateless_loop_trains_alike(pair, training):
    found = []
    for model in pair:
        fixed = [variable.value for variable in model.non_trainable_variables]

        def loss(weights, fixed, model=model):
            output, _ = model.stateless_call(weights, fixed, X, training=training)
            return jnp.mean((output[:, 0] - Y) ** 2)

        weights, slope = [v.value for v in model.trainable_variables], jax.jit(jax.grad(loss))
        for _ in range(3):
            weights = jax.tree.map(lambda w, g: w - 0.1 * g, weights, slope(weights, fixed))
        found.append(list(map(np.asarray, weights)))
    np.testing.assert_equal(*found)


@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda model: jax.grad(lambda x: model(x).sum()),
        lambda model: jax.vmap(lambda row: model(row[None])),
    ],
)
def test_inside_a_transformation_the_output_is_plain(pair, transform):
    np.testing.assert_array_equal(*(transform(model)(X) for model in pair))


def test_jax_takes_the_normal_for_the_output_and_float64_stays_off(pair):
    plain, model = pair
    np.testing.assert_array_equal(jnp.asarray(model(X)), plain(X))
    assert not jax.config.jax_enable_x64


def test_a_layer_that_cannot_be_jitted_runs_eagerly():
    class InNumpy(layers.Layer):
        def call(self, x):
            return jnp.asarray(np.tanh(np.asarray(x)))

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((3,)), InNumpy(), layers.Dense(8, "relu")])
    model.add(support.head())
    calibrate(model, X, Y)
    np.testing.assert_allclose(predict(model, X).stddev(), support.sd(model, X), 1e-4)


def _jax_layer():
    def start(key, x):
        return {"kernel": jax.random.normal(key, (3, 8))}

    return layers.JaxLayer(
        lambda params, inputs: jnp.tanh(inputs @ params["kernel"]),
        lambda rng, inputs: start(rng, inputs),
    )


def _flax_layer():
    linen = pytest.importorskip("flax.linen")
    return layers.FlaxLayer(linen.Sequential([linen.Dense(8), linen.relu]))


@pytest.mark.parametrize("backbone", [_jax_layer, _flax_layer])
def test_a_wrapped_backbone(backbone, tmp_path):
    plain = keras.Sequential([keras.Input((3,)), backbone(), layers.Dense(1)])
    plain.compile("adam", "mse")
    plain.fit(X, Y, verbose=0)
    model = attach(plain, num_points=POINTS)
    calibrate(model, X, Y)
    np.testing.assert_array_equal(model(X).mean(), plain(X))
    assert np.mean(predict(model, X + 6).p_value()) < 0.1
    with pytest.raises(ValueError, match="runs only on this backend"):
        keras_nnip.export(model, tmp_path / "served")
    plain.fit(X, Y, verbose=0)
    with pytest.raises(RuntimeError, match="stale"):
        predict(model, X)
