"""Novelty from the directions of features: for classifiers, and regression on wide inputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers
from scipy import sparse, stats
from scipy.spatial import distance

from keras_nnip import attach, calibrate, report, update
from keras_nnip._novelty import clusters
from keras_nnip._novelty.clusters import Directions, k_means, merged
from keras_nnip._novelty.score import MAX_WIDTH, SIGNALS, Standardiser, fit_normaliser
from tests import support

WIDTH, KNOWN = 600, 6
TOPICS = np.random.default_rng(0).normal(size=(10, WIDTH))
UNKNOWN = range(KNOWN, len(TOPICS))


def _embeddings(count, seed, topics=range(KNOWN)):
    """Like a pretrained model's: the direction tells the class, and the length varies."""
    rng = np.random.default_rng(seed)
    y = rng.choice(topics, count)
    x = (TOPICS[y] + rng.normal(size=(count, WIDTH))) * rng.lognormal(0, 0.3, (count, 1))
    return x.astype("float32"), y


def _novelty(model, x):
    return model(x).novelty().numpy()[:, 0]


def _flagged(model, x):
    return np.mean(_novelty(model, x) > report(model).usual_novelty)


def _at_length_one(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@pytest.fixture(scope="module")
def model():
    hidden, last = layers.Dense(KNOWN, "relu"), layers.Dense(KNOWN, "softmax")
    network = keras.Sequential([keras.Input((WIDTH,)), hidden, last])
    network.set_weights([TOPICS[:KNOWN].T / WIDTH, np.zeros(KNOWN), 9 * np.eye(KNOWN), np.zeros(6)])
    return attach(network, num_points=16)


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("validation_rows", [0, 5, 300])
def test_it_flags_other_classes_and_sizes_and_few_ordinary_rows(model, labels, validation_rows):
    validation = _embeddings(validation_rows, 2) if validation_rows else None
    calibrate(model, *_embeddings(400, 1)[: 1 + labels], validation_data=validation)
    ordinary = _embeddings(600, 3)[0]
    assert 0.005 < _flagged(model, ordinary) < 0.1
    assert _flagged(model, _embeddings(100, 4, UNKNOWN)[0]) == 1
    assert _flagged(model, 100 * ordinary) > 0.95
    assert _flagged(model, np.zeros((1, WIDTH), "float32")) == 1


def test_update_makes_a_new_class_ordinary_and_leaves_the_others_novel(model):
    calibrate(model, *_embeddings(400, 1))
    (new, _), (alike, _), (other, _) = (_embeddings(60, i, [7 + i // 7]) for i in (5, 6, 7))
    before = _novelty(model, new)
    update(model, new[:1])
    assert _flagged(model, new[:1]) == 0
    for part in np.split(new[1:], [20]):
        update(model, part)
    assert np.all(_novelty(model, new) < before)
    assert _flagged(model, alike) < 0.2
    assert _flagged(model, other) == _flagged(model, 100 * new) == 1
    assert _flagged(model, _embeddings(600, 3)[0]) < 0.1
    calibrate(model, *_embeddings(400, 1))
    np.testing.assert_allclose(_novelty(model, new), before, rtol=1e-5)


def test_a_regression_on_wide_features_flags_other_topics(model):
    plain = keras.Model(model.inputs[0], layers.Dense(1)(model.layers[1].output))
    regression, (x, y) = attach(plain, num_points=16), _embeddings(400, 1)
    calibrate(regression, x, y / 3)
    assert _flagged(regression, _embeddings(600, 3)[0]) < 0.1
    assert _flagged(regression, _embeddings(100, 4, UNKNOWN)[0]) == 1


@support.about_tensorflow
def test_it_has_a_gradient_also_on_a_centre_and_at_the_origin(model):
    calibrate(model, *_embeddings(400, 1))
    rows = np.r_[_embeddings(2, 4, UNKNOWN)[0], np.zeros((1, WIDTH), "float32")]
    update(model, rows[:1])
    x = tf.Variable(rows)
    with tf.GradientTape() as tape:
        novelty = model(tf.identity(x)).novelty()
    gradient = tape.gradient(novelty, x)
    assert np.isfinite(gradient).all() and np.any(gradient[1])


@pytest.mark.parametrize("outputs", [1, 3, MAX_WIDTH + 1])
def test_on_a_table_in_mixed_units_it_flags_one_far_column(outputs):
    (x, _), (new, _) = support.table(400), support.table(2000, seed=1)
    units, origin = np.float32([1, 1e4, 1e-3]), np.float32([0, 0, 1])
    scaling = layers.Normalization(mean=origin, variance=units**2)
    last = layers.Dense(outputs, "softmax" if outputs > 3 else "sigmoid")
    network = keras.Sequential([keras.Input((3,)), scaling, layers.Dense(16, "relu"), last])
    model = attach(network, num_points=32)
    calibrate(model, x * units + origin)
    assert _flagged(model, new * units + origin) < 0.1
    for column in np.eye(3, dtype=bool):
        assert _flagged(model, np.where(column, 8, new) * units + origin) > 0.95


@support.about_tensorflow
def test_unknown_words_are_flagged():
    rng, words = np.random.default_rng(0), [f"w{i}" for i in range(60)]
    labels = rng.integers(3, size=500)
    texts = tf.constant([" ".join(rng.choice(words[c::3], 6)) for c in labels])
    table = layers.Embedding(62, 8, mask_zero=True)
    network = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            layers.TextVectorization(vocabulary=words),
            table,
            layers.GlobalAveragePooling1D(),
            layers.Dense(16, "relu"),
            layers.Dense(3, "softmax"),
        ]
    )
    # Training moves each word towards its class, and leaves the unknown word's vector small.
    learnt = np.r_[np.zeros((2, 8)), np.eye(8)[np.arange(60) % 3] + rng.normal(0, 0.3, (60, 8))]
    table.set_weights([learnt + rng.uniform(-0.05, 0.05, learnt.shape)])
    model = attach(network, num_points=16)
    calibrate(model, texts[:300], labels[:300], validation_data=(texts[300:], labels[300:]))
    assert _flagged(model, tf.constant(["xqz vvk jjw", "zzk"])) == 1
    assert not report(model).warnings
    assert not calibrate(model, texts[:300], labels[:300]).warnings
    network.layers[-1].kernel.assign(1000 * network.layers[-1].kernel)
    with pytest.warns(UserWarning, match="memorised"):
        calibrate(model, texts[:300])


def test_the_class_means_are_a_gps_where_the_centres_are_the_rows():
    rng = np.random.default_rng(0)
    x, new = (_at_length_one(rng.normal(size=(n, 5))) for n in (30, 10))
    labels = np.eye(3)[rng.integers(3, size=30)]
    centres = clusters.Centres.of(np.c_[x, x, np.zeros(30)], np.ones(30), 5, 40)
    weights = clusters.fit_class_weights(centres, x, sparse.csr_array(labels))
    gaps = centres.gaps(Directions(new, new, np.zeros((10, 1))))[0]
    kernel = tfp.math.psd_kernels.MaternThreeHalves(np.float64(1), np.float64(1))
    exact = tfp.distributions.GaussianProcessRegressionModel(kernel, new, x, labels.T, 0.1).mean()
    means = clusters.class_means(gaps, weights)
    np.testing.assert_allclose(means, tf.transpose(exact), atol=5e-3)
    soft = np.sum(distance.cdist(new, x, "cosine") ** -6, 1) ** (-1 / 12)
    np.testing.assert_allclose(clusters.soft_nearest(gaps)[:, 0], soft, rtol=5e-3)


def test_folding_keeps_the_angles_between_wide_rows():
    x = np.maximum(np.random.default_rng(0).normal(size=(40, 3000)), 0)
    folded = distance.pdist(fit_normaliser(x, 1.0, 0.0)(x)[0])
    assert np.median(np.abs(folded / distance.pdist(_at_length_one(x)) - 1)) < 0.03


def test_centres_keep_the_rows_mean_and_a_lone_far_row():
    rows = np.r_[np.random.default_rng(0).normal(size=(200, 4)), np.full((1, 4), 50)]
    for centres, counts in (k_means(rows, 10), merged(rows, np.ones(201), 10)):
        assert len(centres) == 10
        np.testing.assert_allclose(counts @ centres, rows.sum(0))
    assert 50 in centres


def test_novelty_keeps_its_order_in_float32_far_beyond_ordinary_rows():
    ordinary = np.random.default_rng(0).normal(size=(500, SIGNALS))
    yardstick = Standardiser(
        *(tf.cast(t, tf.float32) for t in Standardiser.of(ordinary, 0.25, (1, 2)))
    )
    steps = np.r_[-np.geomspace(1e3, 1, 20), np.geomspace(1, 1e4, 30)]
    novelty = yardstick.novelty(np.float32(steps[:, None] * np.ones(SIGNALS))).numpy()[:, 0]
    assert 0 < novelty[0] < novelty[-1] < 1 and np.all(np.diff(novelty) > 0)
    assert stats.percentileofscore(yardstick.novelty(np.float32(ordinary))[:, 0], 0.5) > 99
