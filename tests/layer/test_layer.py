"""The head inside Keras models."""

import copy
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from keras import layers

import keras_nnip
from keras_nnip import SparseGPHead, UncertaintyCallback, calibrate, kernels, losses, predict
from tests import support
from tests.support import array, head, mlp

X, Y = support.table()
JIT = support.BACKEND != "torch"  # whose compiler needs one for C++, and has a test of its own


@pytest.fixture(scope="module")
def model():
    return support.calibrated()


@pytest.mark.parametrize(
    ("last", "arguments", "width", "adds"),
    [
        (lambda: [], {}, 1, True),
        (lambda: [layers.Dense(2)], {}, 2, False),
        (lambda: [layers.Dense(2)], {"units": 3}, 3, True),
        (lambda: [layers.Dense(4), layers.BatchNormalization(), layers.ReLU()], {}, 1, True),
        (lambda: [layers.Dense(4), layers.Activation("softmax")], {}, 4, False),
        (lambda: [layers.Dense(1, "sigmoid")], {}, 1, False),
        (lambda: [layers.Dense(3, "sigmoid")], {}, 1, True),
        (lambda: [layers.Dense(3, "sigmoid")], {"likelihood": "bernoulli"}, 3, False),
        (lambda: [layers.Dense(1, "softplus")], {}, 1, False),
    ],
)
def test_whose_readout(last, arguments, width, adds):
    plain = mlp(*last())
    model = keras.Sequential([keras.Input((3,)), *plain.layers, head(**arguments)])
    assert model.output_shape == (None, width) and model(X).batch_shape == (200, width)
    assert len(model.trainable_weights) == len(plain.trainable_weights) + 2 * adds
    if not adds:
        np.testing.assert_array_equal(model(X), array(plain(X)))


@pytest.mark.parametrize("method", ["full", "units"])
@pytest.mark.parametrize(
    "between",
    [
        lambda: [layers.Activation("relu"), layers.Dropout(0.5)],
        lambda: [layers.BatchNormalization(), layers.LeakyReLU(0.1)],
        lambda: [layers.LayerNormalization(), layers.Activation("gelu")],
    ],
)
@pytest.mark.filterwarnings("ignore:The units explain")
def test_the_mean_is_the_networks_before_and_after_calibration(between, method):
    inputs = outputs = keras.Input((3,))
    for layer in [layers.Dense(8), *between(), layers.Dense(1)]:
        outputs = layer(outputs)
    plain, model = keras.Model(inputs, outputs), keras.Model(inputs, head(method=method)(outputs))
    np.testing.assert_array_equal(model(X).mean(), array(plain(X)))
    calibrate(model, X, Y)
    np.testing.assert_array_equal(model(X).mean(), array(plain(X)))
    np.testing.assert_array_equal(model.predict(X, verbose=0), plain.predict(X, verbose=0))
    support.assert_usable(model(X))


def test_batch_normalisation_is_folded_into_the_relu_units():
    norm = layers.BatchNormalization()
    model = keras.Sequential([keras.Input((3,)), layers.Dense(5), norm, layers.ReLU()])
    model.add(head(method="units"))
    norm.set_weights(list(np.random.default_rng(0).uniform(0.5, 2, (4, 5))))
    weights = model.layers[-1]._view.wiring.relu_weights().numpy()
    np.testing.assert_allclose(
        np.c_[X, np.ones(200)] @ weights.T, array(norm(model.layers[0](X))), atol=1e-5
    )


def test_a_shared_layer_is_read_where_the_head_is():
    a, b, shared = keras.Input((3,)), keras.Input((3,)), layers.Dense(8, "relu")
    model = keras.Model([a, b], [shared(a), head()(shared(b))])
    calibrate(model, [X, X], Y)
    np.testing.assert_array_equal(*(model([other, X])[1].stddev() for other in (X, 9 * X)))


@pytest.mark.parametrize("deep", [False, True])
def test_a_subclassed_model_passes_its_hidden_layers(deep):
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            hidden = layers.Dense(8, "relu")
            self.first = layers.Dense(4, "tanh")
            self.head = head(hidden=keras.Sequential([layers.Dense(8), hidden]) if deep else hidden)

        def call(self, x):
            return self.head(self.first(x))

    model = Subclassed()
    model.compile("adam", "mse")
    model.fit(X, Y, callbacks=[UncertaintyCallback()], verbose=0)
    support.assert_usable(model(X))
    assert len(model.trainable_weights) == 6 + 2 * deep
    model.first.bias.assign_add(np.ones(4))
    with pytest.raises(RuntimeError, match="stale"):
        model(X).stddev()


@pytest.mark.parametrize(
    ("loss", "arguments"),
    [
        (
            "mse",
            {"metrics": ["mae", keras.metrics.R2Score(), keras.metrics.RootMeanSquaredError()]},
        ),
        ("huber", {"jit_compile": JIT}),
        (lambda y, p: keras.ops.abs(y[:, None] - p), {"run_eagerly": True}),
    ],
)
def test_training_goes_exactly_as_without_the_head(loss, arguments):
    histories = []
    for last in ([], [head()]):
        keras.utils.set_random_seed(0)
        model = mlp(layers.Dense(1), *last)
        model.compile("sgd", loss, **copy.deepcopy(arguments))
        fitted = model.fit(X, Y, epochs=2, shuffle=False, validation_split=0.2, verbose=0)
        histories.append(fitted.history)
    assert histories[0] == histories[1]


@pytest.mark.parametrize(
    "loss",
    [
        pytest.param(lambda y, d: -d.log_prob(y), marks=support.about_tensorflow),
        losses.GaussianNLL(),
    ],
)
def test_a_log_prob_loss_is_half_the_squared_error_in_fit_and_real_afterwards(loss):
    model = mlp(head())
    model.compile("adam", loss, metrics=["mse"], jit_compile=JIT)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        history = model.fit(
            X, Y, validation_split=0.2, callbacks=[UncertaintyCallback()], verbose=0
        ).history
    for prefix in ("", "val_"):
        expected = (history[prefix + "mse"][0] + np.log(2 * np.pi)) / 2
        assert history[prefix + "loss"][0] == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(X, Y, verbose=0)[0] == pytest.approx(
        -np.mean(model(X).log_prob(Y)), rel=1e-3
    )


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_other_precisions(policy):
    plain = keras.Sequential(
        [keras.Input((3,)), layers.Dense(8, "relu", dtype=policy), layers.Dense(1, dtype=policy)]
    )
    model = keras.Sequential([keras.Input((3,)), *plain.layers, head(dtype=policy)])
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(X, Y, callbacks=[UncertaintyCallback()], verbose=0)
    output = array(plain(X))
    assert model(X).dtype == ("float64" if output.dtype == float else "float32")
    np.testing.assert_array_equal(model(X).mean(), output.astype(float))
    support.assert_usable(model(X))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_mixed_precision_classifier_keeps_whole_logits(policy):
    hidden, last = layers.Dense(8, "relu", dtype=policy), layers.Dense(2, "softmax", dtype=policy)
    model = keras.Sequential([keras.Input((3,)), hidden, last, head(dtype=policy)])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(X, Y > 0, callbacks=[UncertaintyCallback()], verbose=0)
    kernel, bias = last.get_weights()
    logits = array(keras.ops.cast(hidden(X), "float32")) @ kernel + bias
    np.testing.assert_allclose(model(X).mean(), logits, atol=1e-5)
    np.testing.assert_allclose(np.sum(model(X).probs(), 1), 1, atol=1e-5)


def test_the_output_is_a_normal_whose_parts_add_up(model):
    dist = model(X)
    assert isinstance(dist, tfp.distributions.Normal)
    np.testing.assert_allclose(dist.epistemic_variance() + dist.noise_variance(), dist.variance())
    plain = tfp.distributions.Normal(dist.mean(), dist.stddev())
    for name in ("log_prob", "prob", "cdf", "log_cdf", "survival_function"):
        for y in (Y, Y[:, None], Y.astype("float64")):
            np.testing.assert_allclose(getattr(dist, name)(y), getattr(plain, name)(Y[:, None]))
    assert dist.sample(4).shape == (4, 200, 1)
    np.testing.assert_allclose(dist.kl_divergence(plain), 0, atol=1e-6)
    np.testing.assert_array_equal(dist[5:9, 0].novelty(), dist.novelty()[5:9, 0])
    with pytest.raises(ValueError, match="for classifiers"):
        dist.probs()


def test_the_output_acts_as_a_tensor(model):
    dist, mean = model(X), model(X).mean()
    for use in (
        np.asarray,
        tf.square,
        lambda t: 1 - 2 * t / 3,
        lambda t: -t > 0,
        len,
    ):
        np.testing.assert_allclose(array(use(dist)), use(mean), atol=1e-6)


def test_predict_and_compiled_calls_agree_with_the_eager_one(model):
    results = [
        predict(model, X, batch_size=64),
        predict(model, tf.data.Dataset.from_tensor_slices((X, Y)).batch(50)),
    ]
    if support.BACKEND == "tensorflow":
        results += [tf.function(model)(X), tf.function(lambda x: model(x), jit_compile=True)(X)]
    for result in results:
        assert type(result) is type(model(X))
        np.testing.assert_allclose(result.stddev(), model(X).stddev(), rtol=1e-3)


def test_predict_follows_jit_compile():
    model = support.calibrated_copy()
    model.compile("adam", "mse", jit_compile=True)
    np.testing.assert_allclose(predict(model, X).stddev(), model(X).stddev(), rtol=1e-3)


@support.about_tensorflow
def test_the_sd_has_a_gradient(model):
    x = tf.constant(X[:20])
    with tf.GradientTape() as tape:
        tape.watch(x)
        sd = model(x).stddev()
    step = np.float32([1e-3, 0, 0])
    expected = (model(x + step).stddev() - model(x - step).stddev()) / 2e-3
    np.testing.assert_allclose(tape.gradient(sd, x)[:, :1], expected, rtol=0.02, atol=5e-3)


def test_summary_counts_no_weight_twice(model):
    lines = []
    model.summary(print_fn=lambda text, **_: lines.append(text))
    assert "SparseGPHead" in "".join(lines)
    assert sum(np.prod(w.shape) for w in model.trainable_weights) == 4 * 16 + 17


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"units": 0}, "positive integer"),
        ({"method": "exact"}, "one of"),
        ({"likelihood": "gamma"}, "one of"),
        ({"bounds": (1, 0)}, "low below high"),
        ({"bounds": 0}, "low below high"),
        ({"bounds": ("0", None)}, "low below high"),
        ({"noise": -1}, "standard deviation"),
        ({"num_points": 10**5}, r"would need [\d,.]+ GB"),
        ({"kernel": tfp.math.psd_kernels.MaternOneHalf()}, "wrap it"),
        ({"kernel": kernels.Kernel()}, "not registered"),
        ({"hidden": 64}, "must be a layer"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        SparseGPHead(**arguments)


def test_no_dense_to_be_found():
    with pytest.raises(ValueError, match=r"no Dense layer.*Flatten"):
        keras.Sequential([keras.Input((3, 2)), layers.Flatten(), head()])
    with pytest.raises(ValueError, match="hidden=Dense"):
        head()(X)


def test_too_wide_a_layer_is_refused_at_once():
    with pytest.raises(ValueError, match=r"50,000 units.*would need [\d,.]+ GB"):
        mlp(head(), width=50_000)


@pytest.mark.parametrize(("outputs", "activation"), [(10_000, None), (60_000, "softmax")])
def test_too_many_outputs_for_the_rows_are_refused_before_any_fit(outputs, activation):
    model = keras_nnip.attach(mlp(layers.Dense(outputs, activation), width=2), num_points=8)
    model.compile("adam", "sparse_categorical_crossentropy" if activation else "mse")
    x, y = np.zeros((4096, 3), "float32"), np.zeros((4096, 1 if activation else outputs), "int8")
    kind = "classes" if activation else "outputs"
    with pytest.raises(ValueError, match=rf"{outputs:,} {kind} on [\d,]+ rows.*would need \d+"):
        calibrate(model, x, y, batch_size=256)
    with pytest.raises(ValueError, match="would need"):
        model.fit(x, y, callbacks=[keras_nnip.UncertaintyCallback()], verbose=0)
    assert not model.optimizer.iterations.numpy()


def test_keras_2_is_refused():
    old = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(1)])
    for use in (keras_nnip.attach, lambda m: calibrate(m, X, Y), lambda m: head()(m.output)):
        with pytest.raises(TypeError, match="needs a Keras 3 model"):
            use(old)


@support.about_tensorflow
def test_a_backend_that_cannot_train_is_refused(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "openvino")
    with pytest.raises(RuntimeError, match="KERAS_BACKEND to tensorflow, jax or torch"):
        SparseGPHead()


@pytest.mark.parametrize("by_callback", [False, True])
def test_a_sequential_with_no_input(by_callback):
    model = keras.Sequential([layers.Dense(8, "relu")])
    model.add(head())
    model.compile("adam", "mse")
    if by_callback:
        model.fit(X, Y, callbacks=[UncertaintyCallback()], verbose=0)
    else:
        calibrate(model, X, Y)
    support.assert_usable(model(X))


def test_dropout_inside_hidden_follows_training():
    layer = head(hidden=keras.Sequential([layers.Dense(8, "relu"), layers.Dropout(0.5)]))
    np.testing.assert_array_equal(layer(X), layer(X, training=False))
    assert not np.allclose(layer(X), array(layer(X, training=True)))
