"""`attach`, on the kinds of model that people have."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import attach, calibrate, export, joint, metrics, predict, report
from keras_nnip._export.outputs import named_outputs
from keras_nnip._export.request import Request
from tests import support
from tests.support import array

RNG = np.random.default_rng(0)
X, Y = support.table(60)
IMAGES = RNG.uniform(size=(60, 18, 18, 1)).astype("float32")
TOKENS = np.where(np.arange(6) < RNG.integers(2, 7, (60, 1)), RNG.integers(1, 20, (60, 6)), 0)
CLASSES = RNG.integers(3, size=60)


def _stack(shape, *body, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *body])


def _cnn():
    base = _stack(
        (18, 18, 1),
        layers.Conv2D(4, 3),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.GlobalAveragePooling2D(),
    )
    inputs = keras.Input((18, 18, 1))
    return (
        keras.Model(inputs, layers.Dense(3, "softmax")(base(inputs, training=False))),
        IMAGES,
        CLASSES,
    )


def _lstm():
    series = RNG.normal(size=(60, 5, 2)).astype("float32")
    return _stack((5, 2), layers.LSTM(4), layers.Dense(1), layers.Rescaling(10, 5)), series, Y


def _transformer():
    inputs = keras.Input((6,), dtype="int32")
    x = layers.Embedding(20, 8, mask_zero=True)(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 4)(x, x))
    x = layers.GlobalAveragePooling1D()(layers.Dense(8, "gelu")(x))
    return keras.Model(inputs, layers.Activation("softmax")(layers.Dense(3)(x))), TOKENS, CLASSES


def _nested_top():
    return _stack((3,), layers.Dense(3), support.mlp(layers.Dense(1, "softplus"))), X, Y


def _strings():
    words, size = keras.Input((1,), dtype="string", name="word"), keras.Input((3,), name="size")
    lookup = layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
    joined = layers.Concatenate()(
        [keras.ops.cast(lookup(words), "float32"), layers.Normalization(None, 1, 4)(size)]
    )
    model = keras.Model(
        {"word": words, "size": size}, layers.Dense(1)(layers.Dense(8, "relu")(joined))
    )
    return model, {"word": tf.constant(np.c_[["a", "b", "c"] * 20]), "size": tf.constant(X)}, Y


def _pixels():
    model = _stack(
        (None, None, 1),
        layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.Conv2D(2, 1, activation="softmax"),
    )
    return model, IMAGES[:8], IMAGES[:8, ..., 0] > 0.5


def _steps():
    body = [layers.Embedding(20, 4, mask_zero=True), layers.GRU(4, return_sequences=True)]
    return (
        _stack((6,), *body, layers.Dense(3, "softmax"), dtype="int32"),
        TOKENS,
        TOKENS % 3,
    )


def _time_distributed():
    body = [layers.Dense(4, "relu"), layers.TimeDistributed(layers.Dense(3, "softmax"))]
    return _stack((6, 3), *body), X.reshape(10, 6, 3), CLASSES.reshape(10, 6)


@pytest.mark.parametrize(
    "build",
    [
        _cnn,
        _lstm,
        _transformer,
        _nested_top,
        pytest.param(_strings, marks=support.about_tensorflow),
        _pixels,
        _steps,
        _time_distributed,
    ],
)
@pytest.mark.filterwarnings("ignore:The error bars may be too narrow")
def test_attach_calibrate_save_and_load(build, tmp_path):
    plain, x, y = build()
    config, weights, expected = plain.to_json(), plain.get_weights(), array(plain(x))
    model = attach(plain, num_points=16)
    calibrate(model, x, y)
    np.testing.assert_array_equal(model(x), expected)
    support.assert_usable(model(x))
    assert plain.to_json() == config
    support.assert_same_weights(plain, weights)
    assert {id(w) for w in plain.weights} < {id(w) for w in model.weights}
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(x), expected)
    np.testing.assert_allclose(predict(loaded, x).stddev(), support.sd(model, x), rtol=3e-3)


def test_a_keras_application_with_a_new_top():
    base = keras.applications.MobileNet((32, 32, 3), alpha=0.25, include_top=False, weights=None)
    plain = keras.Sequential([base, layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")])
    model, images = attach(plain, num_points=16), RNG.uniform(size=(20, 32, 32, 3))
    calibrate(model, images)
    np.testing.assert_array_equal(model(images), array(plain(images)))
    support.assert_usable(model(images))


def _two_outputs():
    inputs = keras.Input((3,))
    hidden = layers.Dense(8, "relu")(inputs)
    model = keras.Model(
        inputs, [layers.Dense(1, name="price")(hidden), layers.Dense(3, name="kind")(hidden)]
    )
    loss = {"kind": keras.losses.SparseCategoricalCrossentropy(from_logits=True), "price": "mse"}
    model.compile("adam", loss, metrics={"kind": ["accuracy"]})
    return model, {"kind": CLASSES, "price": Y}


def test_several_outputs_each_get_a_head_and_keep_their_losses(tmp_path):
    plain, y = _two_outputs()
    model = attach(plain, num_points=16)
    assert set(calibrate(model, X, y)) == set(joint(model, X[:3])) == {"price_gp", "kind_gp"}
    price, kind = predict(model, X)
    assert kind.probs().shape == (60, 3) and np.all(price.noise_variance() > 0)
    # Keras 3.6 pairs a dict of targets with a list of outputs alphabetically, with or without us.
    if not keras.version().startswith("3.6."):
        ours, theirs = (m.evaluate(X, y, verbose=0, return_dict=True) for m in (model, plain))
        assert ours == theirs
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    calibrate(loaded, X, y)
    np.testing.assert_allclose(loaded(X)[1].probs(), kind.probs(), rtol=1e-4)


def test_only_the_named_outputs_get_one():
    plain, y = _two_outputs()
    model = attach(plain, outputs="price", num_points=16)
    calibrate(model, X, [y["price"], y["kind"]])
    price, kind = predict(model, X)
    assert isinstance(kind, tf.Tensor) and price.stddev().shape == (60, 1)
    with pytest.raises(ValueError, match=r"\['kind', 'price'\]"):
        attach(plain, outputs=["cost"])


def test_padding_never_enters_the_statistics():
    body = [layers.Masking(), layers.LSTM(4, return_sequences=True), layers.Dense(1)]
    model, real = attach(_stack((None, 2), *body), num_points=16), TOKENS[..., None] > 0
    x, y = RNG.normal(size=(60, 6, 2)) * real, RNG.normal(size=(60, 6, 1))
    calibrate(model, x, y)
    expected, padding = support.sd(model, x), [(0, 0), (0, 3), (0, 0)]
    calibrate(model, np.pad(x, padding), np.pad(np.where(real, y, np.nan), padding))
    assert report(model).rows == real.sum()
    np.testing.assert_allclose(support.sd(model, x), expected, rtol=1e-3)


def test_padding_never_enters_the_metrics():
    model = attach(_stack((6, 2), layers.Masking(), layers.Dense(4, "relu"), layers.Dense(1)))
    model.compile("adam", "mse", metrics=[metrics.NLL()])
    real = TOKENS[..., None] > 0
    x, y = RNG.normal(size=(60, 6, 2)) * real, RNG.normal(size=(60, 6, 1))
    assert calibrate(model, x, y).rows == real.sum()
    nll = -np.mean(model(x).log_prob(y)[real])
    assert model.evaluate(x, y, verbose=0)[1] == pytest.approx(nll, rel=1e-3)


class Subclassed(keras.Model):
    def call(self, x):
        return x


@pytest.mark.parametrize(
    ("build", "arguments", "message"),
    [
        (lambda: _lstm()[0], {"method": "units"}, 'LSTM.*Use method="full"'),
        (Subclassed, {}, "Subclassed.*hidden="),
        (support.compiled, {}, "already has a head"),
        (lambda: _lstm()[0], {"units": 2}, "Leave out `units`"),
    ],
)
def test_a_model_that_cannot_be_handled(build, arguments, message):
    with pytest.raises(ValueError, match=message):
        attach(build(), **arguments)


def test_a_head_that_is_not_the_last_layer_is_refused():
    with pytest.raises(ValueError, match="Move the head to the end"):
        calibrate(support.mlp(support.head(), layers.Rescaling(2.0)), X, Y)


@pytest.mark.parametrize("size", [6, 18])
def test_augmentation_is_off_as_in_keras_own_predict(size, tmp_path):
    x, top = IMAGES[:, :size, :size], [layers.Flatten(), layers.Dense(4, "relu"), layers.Dense(1)]
    plain, augmented = (
        attach(_stack(x.shape[1:], *first, *top), num_points=16)
        for first in ([layers.Identity()], [layers.RandomFlip()])
    )
    for model in (plain, augmented):
        calibrate(model, x, Y)
    expected = predict(plain, x)
    export(augmented, tmp_path)
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(x)["stddev"], expected.stddev(), rtol=3e-3)
    np.testing.assert_allclose(predict(augmented, x).stddev(), expected.stddev(), rtol=3e-3)
    np.testing.assert_allclose(joint(augmented, x).mean(), expected.mean()[:, 0], atol=1e-5)


def test_mc_dropout_is_turned_off_or_else_refused():
    inputs = keras.Input((3,))
    hidden = layers.Dropout(0.5, name="mc")(layers.Dense(8, "relu")(inputs), training=True)
    plain = keras.Model(inputs, layers.Dense(1)(hidden))
    model = attach(plain, num_points=16)
    # Keras 3.6 lets `training=False` override the layer's own setting, and 3.16 does not.
    if np.array_equal(plain(X, training=False), plain(X, training=False)):
        calibrate(model, X, Y)
        assert np.ptp(predict(model, X).stddev()) > 0
    else:
        with pytest.raises(ValueError, match="'mc' with training=True"):
            calibrate(model, X, Y)


def test_a_model_that_fills_in_nan_is_read_after_that():
    inputs, x = keras.Input((3,)), np.where(X > 1, np.nan, X)
    hidden = layers.Dense(8, "relu")(keras.ops.nan_to_num(inputs))
    model = attach(keras.Model(inputs, layers.Dense(1)(hidden)), num_points=16)
    calibrate(model, x, Y)
    np.testing.assert_array_equal(support.sd(model, x), support.sd(model, np.nan_to_num(x)))


@support.about_tensorflow
def test_ragged_inputs_and_a_signature_of_ones_own(tmp_path):
    class Bag(keras.Model):
        def __init__(self):
            super().__init__()
            self.head = support.head(hidden=layers.Dense(8, "relu"))

        def call(self, bags):
            return self.head(tf.reduce_mean(bags, 1))

    model, bags = Bag(), np.stack([X - 1, X + 1], 1)
    model(bags)
    calibrate(model, bags, Y, validation_data=(bags + 0.1, Y))
    expected = support.sd(model, bags)
    ragged = tf.RaggedTensor.from_tensor(
        np.concatenate([X[:, None], bags], 1), 1 + 2 * (CLASSES > 0)
    )
    np.testing.assert_allclose(predict(model, ragged).stddev(), expected, rtol=3e-3)
    export(model, tmp_path, input_signature=tf.TensorSpec([None, None, 3]))
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(X[:, None])["stddev"], expected, rtol=3e-3)


def test_a_window_of_another_length_is_refused():
    model = attach(_stack((6, 3), layers.GlobalAveragePooling1D(), layers.Dense(1)), num_points=8)
    calibrate(model, X.reshape(10, 6, 3), Y[:10])
    with pytest.raises(ValueError, match="shape"):
        predict(model, X[:6].reshape(2, 3, 3))


def test_a_trained_model_with_a_head_loads_without_a_warning(tmp_path, recwarn):
    plain = support.trained(X, Y, steps=1)
    attach(plain, num_points=8).save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras")
    assert not [w for w in recwarn if "optimizer" in str(w.message)]


@pytest.mark.parametrize("names", [("a", "b"), ("b", "a")])
def test_a_nested_top_never_has_its_inputs_swapped(names):
    inner = [keras.Input((3,), name=name) for name in names]
    top = keras.Model(inner, layers.Dense(1)(layers.Concatenate()(inner)))
    outer = {name: keras.Input((3,), name=name) for name in names}
    plain, x = keras.Model(outer, top(outer)), {"a": X, "b": X[::-1]}
    np.testing.assert_array_equal(attach(plain)(x), array(plain(x)))


@pytest.mark.parametrize(
    "tail",
    [
        lambda: [layers.Rescaling(-1.0, 1.0), layers.Identity()],
        lambda: [layers.Normalization(mean=0.1, variance=0.25, invert=True)],
        lambda: [layers.Lambda(lambda p: 0.05 + 0.9 * p)],
    ],
)
def test_a_classifier_whose_probabilities_are_changed_afterwards_is_refused(tail):
    plain, (x, y) = support.mlp(layers.Dense(1, "sigmoid"), *tail()), support.table()
    plain.compile("adam", "binary_crossentropy")
    with pytest.raises(ValueError, match="neither logits nor a plain softmax or sigmoid"):
        calibrate(attach(plain, num_points=8), x, y > 0)


def test_both_outputs_of_a_nested_model_get_a_head():
    start, outer, (x, y) = keras.Input((3,)), keras.Input((3,)), support.table()
    hidden = layers.Dense(4, "relu")(start)
    inner = keras.Model(start, [layers.Dense(1)(hidden) for _ in range(2)], name="inner")
    model = attach(keras.Model(outer, inner(outer)), num_points=8)
    assert list(calibrate(model, x, [y, -y])) == ["inner_0_gp", "inner_1_gp"]
    assert {"inner_0_stddev", "inner_1_stddev"} < set(named_outputs(model, model(x), Request()))
