"""Categorical and Bernoulli heads."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy import special

from keras_nnip import UncertaintyCallback, attach, calibrate, joint, predict, update
from tests import support
from tests.support import array, head, mlp

X = support.table()[0]
LABELS = X.argmax(1)
FLAGS = (X > 0).astype("float32")
SPARSE_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
FORMS = {
    "softmax": (lambda: [layers.Dense(3, "softmax")], "sparse_categorical_crossentropy", LABELS),
    "Softmax layer": (
        lambda: [layers.Dense(3), layers.Softmax()],
        "categorical_crossentropy",
        np.eye(3)[LABELS],
    ),
    "logits": (lambda: [layers.Dense(3)], SPARSE_LOGITS, LABELS),
    "sigmoid": (lambda: [layers.Dense(1, "sigmoid")], "binary_crossentropy", FLAGS[:, 0]),
    "multi-label logits": (
        lambda: [layers.Dense(3)],
        keras.losses.BinaryCrossentropy(from_logits=True),
        FLAGS,
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_fit_is_unchanged_and_probs_have_the_rates_of_the_labels(form):
    last, loss, y = FORMS[form]
    class_weight = None if "multi" in form else {0: 3.0, 1: 1.0, 2: 0.5}
    results = []
    for extra, callbacks in (([], []), ([head()], [UncertaintyCallback()])):
        keras.utils.set_random_seed(0)
        model = mlp(*last(), *extra)
        model.compile(keras.optimizers.SGD(0.5), loss, metrics=["accuracy"])
        fitted = model.fit(
            X,
            y,
            shuffle=False,
            class_weight=class_weight,
            validation_split=0.3,
            callbacks=callbacks,
            verbose=0,
        )
        scores = [fitted.history[key] for key in ("loss", "accuracy", "val_loss")]
        results.append((scores, model.predict(30 * X, verbose=0), array(model(X))))
    np.testing.assert_equal(*results)
    dist = predict(model, X)
    support.assert_usable(dist)
    labels = np.eye(3)[y] if y is LABELS else y.reshape(len(X), -1)
    np.testing.assert_allclose(np.mean(dist.probs(), 0), labels.mean(0), atol=0.03)
    np.testing.assert_allclose(
        joint(model, X[:4]).variance(), np.squeeze(np.transpose(dist.variance()[:4])), rtol=3e-3
    )


@pytest.fixture(scope="module")
def overconfident():
    """Its logits are four times those that made the labels."""
    plain = keras.Sequential([keras.Input((3,)), layers.Dense(3, "softmax")])
    plain.set_weights([4 * np.eye(3), np.zeros(3)])
    x = support.table(3000)[0]
    return plain, x, np.argmax(x + np.random.default_rng(1).gumbel(size=x.shape), 1)


def test_validation_rows_recover_the_true_probabilities(overconfident):
    plain, x, labels = overconfident
    model = attach(plain, num_points=32)
    summary = calibrate(model, x[:500], validation_data=(x[500:], labels[500:]))
    assert np.abs(model(x).probs() - special.softmax(x, 1)).mean() < 0.02
    assert summary.nll < summary.baseline_nll - 0.3


def test_without_labels_probabilities_soften_far_from_the_rows(overconfident):
    plain, x, _ = overconfident
    model = attach(plain, num_points=32)
    calibrate(model, x[:500])
    np.testing.assert_allclose(model(x).mean(), 4 * x, atol=1e-5)
    assert np.abs(model(x).probs() - array(plain(x))).mean() < 0.02
    far = 100 * x[:50]
    before = model(far)
    assert np.min(before.novelty()) > np.quantile(model(x).novelty(), 0.95)
    assert np.mean(np.max(before.probs(), 1)) < np.mean(np.max(array(plain(far)), 1)) - 0.05
    update(model, far)
    assert np.all(model(far).novelty() < before.novelty())
    with pytest.raises(ValueError, match="regression head"):
        joint(model, far, mean="gp")


@pytest.mark.parametrize(
    ("last", "loss", "y", "message"),
    [
        (lambda: [layers.Dense(1, "sigmoid"), head()], "mse", FLAGS[:, 0], "likelihood='gaussian'"),
        (
            lambda: [layers.Dense(3), head(likelihood="gaussian")],
            SPARSE_LOGITS,
            LABELS,
            "compiled loss",
        ),
        (
            lambda: [layers.Dense(3), head()],
            "sparse_categorical_crossentropy",
            LABELS,
            "from_logits=True",
        ),
        (lambda: [layers.Dense(3, "softmax"), head()], None, LABELS + 1, "from 0 to 2"),
        (lambda: [layers.Dense(3, "softmax"), head()], None, FLAGS, "one-hot"),
        (lambda: [layers.Dense(1, "sigmoid"), head()], None, X[:, 0], "from 0 to 1"),
    ],
)
def test_a_likelihood_that_contradicts_the_loss_or_the_targets(last, loss, y, message):
    model = mlp(*last())
    model.compile("adam", loss)
    with pytest.raises(ValueError, match=message):
        calibrate(model, X, y)


@pytest.mark.parametrize("closing", [keras.ops.sigmoid, layers.Activation("sigmoid"), None])
def test_an_offset_passes_into_the_logits_whole(closing):
    """The network's own term is twice too large, and the offset is right."""
    rng, (features, offset) = np.random.default_rng(0), (keras.Input((n,)) for n in (3, 1))
    readout = layers.Dense(1)
    logits = readout(features) + offset
    readout.set_weights([2 * np.eye(3, 1), np.zeros(1)])
    network = keras.Model([features, offset], closing(logits) if closing else logits)
    model = attach(network, likelihood="bernoulli", num_points=16)
    x, shift = support.table(2500)[0], rng.normal(size=(2500, 1)).astype("float32")
    y = rng.random((2500, 1)) < special.expit(x[:, :1] + shift)
    calibrate(model, [x, shift], y)
    for moved in (shift, shift - 8):
        truth = special.expit(x[:, :1] + moved)
        assert np.mean(model([x, moved]).probs()) == pytest.approx(truth.mean(), rel=0.1)
    np.testing.assert_allclose(model([x, shift - 8]).stddev(), model([x, shift]).stddev(), 1e-2)


def test_the_state_hardly_grows_with_the_classes():
    few, many = (
        mlp(layers.Dense(classes, "softmax"), head()).layers[-1] for classes in (600, 3000)
    )
    few, many = (sum(weight.nbytes for weight in each.get_weights()) for each in (few, many))
    assert many - few < 64 * support.POINTS * 2400


class Sharpened(layers.Dense):
    def call(self, inputs):
        return super().call(3 * inputs)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
@pytest.mark.parametrize("quantised", [False, True])
def test_the_logits_of_a_readout_that_is_no_plain_product(activation, quantised):
    plain = mlp((layers.Dense if quantised else Sharpened)(3, activation))
    if quantised:
        plain.quantize("int8")
    model = attach(plain, num_points=16)
    calibrate(model, X)
    link = keras.activations.get(activation)
    np.testing.assert_allclose(link(model(X).mean()), array(plain(X)), atol=1e-5)


def test_rows_of_the_ignored_class_are_left_out():
    model = mlp(layers.Dense(3, "softmax"), head())
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(ignore_class=-1))
    assert calibrate(model, X, np.where(LABELS == 2, -1, LABELS)).rows == np.sum(LABELS != 2)
