"""Every distribution that we return takes targets as `fit` does, and can be copied and indexed."""

import pickle

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers
from scipy import special, stats

from keras_nnip import calibrate, conformalize, joint
from keras_nnip._likelihoods.johnson_su import WarpedCount
from keras_nnip._likelihoods.labels import Bernoulli, Categorical
from tests import support
from tests.conformal.test_guarantees import quietly

X, Y = support.table()
LOGITS = np.random.default_rng(0).normal(size=(5, 2, 3)).astype("float32")


@pytest.fixture(scope="module")
def model():
    model = support.calibrated_copy()
    conformalize(model, *support.table(seed=1))
    return model


@pytest.fixture(scope="module")
def three_outputs():
    model = support.mlp(support.head(3))
    quietly(calibrate, model, X, X + Y[:, None])
    return model


def _in_a_graph(dist, y):
    """With the number of rows unknown."""
    specs = [tf.TensorSpec([None, *t.shape[1:]], t.dtype) for t in (dist.logits, y)]
    return tf.function(lambda z, y: type(dist)(z).log_prob(y), specs)(dist.logits, y)


@pytest.mark.parametrize("logits", [LOGITS[:, 0], LOGITS, LOGITS[:3, 0], LOGITS[:1, 0]])
def test_classes_as_numbers_columns_one_hot_rows_or_probabilities(logits):
    dist, logs = Categorical(logits), special.log_softmax(logits, -1)
    y = np.random.default_rng(1).integers(3, size=logits.shape[:-1])
    wanted = np.take_along_axis(logs, y[..., None], -1)[..., 0]
    columns = y[..., None], 1.0 * y[..., None], y[..., None].astype("uint8")
    for given in (y, *columns, np.eye(3)[y], np.eye(3, dtype=int)[y], np.eye(3, dtype=bool)[y]):
        np.testing.assert_allclose(dist.log_prob(given), wanted, 1e-5, strict=True)
        np.testing.assert_allclose(dist.cdf(1 * given), dist.cdf(y), strict=True)
        np.testing.assert_allclose(_in_a_graph(dist, given), wanted, 1e-5, strict=True)
    np.testing.assert_allclose(dist.log_prob(np.exp(logs)), -dist.entropy(), 1e-5)
    plain, draws = tfp.distributions.Categorical(logits), dist.sample(3, seed=(1, 2))
    np.testing.assert_array_equal(dist.log_prob(draws), plain.log_prob(draws))


def test_a_table_of_every_class_still_broadcasts():
    dist, probs = Categorical(LOGITS[:, 0]), special.softmax(LOGITS[:, 0], 1)
    np.testing.assert_allclose(dist.prob(np.c_[:3]), probs.T, 1e-5)
    np.testing.assert_allclose(dist[0].prob(range(3)), probs[0], 1e-5)
    # A graph that knows the labels' number, and not the rows', tells the two apart as it runs.
    y, spec = np.array([0, 2, 1, 1, 0]), [tf.TensorSpec([None, 3])]
    for given, wanted in [
        (np.c_[:3], probs.T),
        (np.c_[y], dist.prob(y)),
        (np.eye(3)[y], dist.prob(y)),
    ]:
        found = tf.function(lambda z, y=given: Categorical(z).prob(y), spec)(dist.logits)
        np.testing.assert_allclose(np.squeeze(found), wanted, 1e-5)


@pytest.mark.parametrize("logits", [LOGITS[:, 0, :1], LOGITS[:, 0, 0], LOGITS[..., :1]])
def test_yes_or_no_with_or_without_a_last_axis(logits):
    dist, y = Bernoulli(logits), np.squeeze(logits > 0.3)
    wanted = stats.bernoulli(special.expit(logits.astype(float))).logpmf(y.reshape(logits.shape))
    for given in (y, y[..., None], 1 * y, 1.0 * y[..., None]):
        for found in (dist.log_prob(given), _in_a_graph(dist, given)):
            np.testing.assert_allclose(found, wanted.astype("float32"), 1e-5, strict=True)
        assert dist.cdf(given).shape == dist.prob(given).shape == logits.shape
    np.testing.assert_allclose(dist.log_prob(special.expit(logits)), -dist.entropy(), 1e-5)


def test_a_classifiers_predictive_is_one_of_these():
    for last, kind in [((1, "sigmoid"), Bernoulli), ((3, "softmax"), Categorical)]:
        classifier = support.mlp(layers.Dense(*last), support.head())
        quietly(calibrate, classifier, X)
        dist = support.in_graph(lambda x, m=classifier: m(x).predictive())(X)
        assert isinstance(dist, kind) and np.size(dist[[0, 2]].log_prob([[0], [1]])) == 2


def test_real_targets_with_or_without_a_last_axis(model):
    dist, y = model(X[:6]), Y[:6]
    for each in (dist, dist.predictive(), dist.total(), dist.multivariate(), joint(model, X[:6])):
        wanted = each.log_prob(y)
        assert wanted.shape == each.batch_shape
        np.testing.assert_array_equal(each.log_prob(y[:, None]), wanted, strict=True)
        np.testing.assert_allclose(each.prob(y[:, None]), np.exp(wanted), 1e-4, 1e-30)
    for each in (dist[:, 0], dist[:, 0].predictive()):
        np.testing.assert_array_equal(each.cdf(y[:, None]), each.cdf(y), strict=True)
        assert each.log_prob(np.c_[:4]).shape == (4, 6)


def test_joint_takes_rows_first_and_still_its_own_samples(three_outputs):
    dist, y = joint(three_outputs, X[:6], noise=True), X[:6]
    pairs = zip(dist.mean(), dist.covariance().numpy().astype(float), y.T, strict=True)
    wanted = [stats.multivariate_normal(mean, cov).logpdf(own) for mean, cov, own in pairs]
    for given in (y, y.T, y.reshape(2, 3, 3)):
        np.testing.assert_allclose(dist.log_prob(given), wanted, 1e-3)
    assert dist.log_prob(dist.sample(2, seed=(0, 0))).shape == (2, 3)
    np.testing.assert_allclose(dist[1].log_prob(y[:, 1:2]), wanted[1], 1e-3)
    np.testing.assert_allclose(dist[[2, 0]].log_prob(y[:, [2, 0]]), [wanted[2], wanted[0]], 1e-3)
    for weights in (None, np.array([1, 0, -2]), y):
        total, sums = (
            three_outputs(y).total(weights),
            np.sum(y * (1 if weights is None else weights), 1),
        )
        np.testing.assert_allclose(total.log_prob(y), total.log_prob(sums), 1e-4, strict=True)
        np.testing.assert_allclose(
            total[[4, 1]].cdf(y[[4, 1]]), total.cdf(sums).numpy()[[4, 1]], 1e-4
        )
        np.testing.assert_allclose(total[2].cdf(y[2]), total.cdf(sums)[2], 1e-4)
    with pytest.raises(ValueError, match="6 rows of 3 outputs"):
        dist.log_prob(y[:, :1])
    square = joint(three_outputs, X[:3])
    with pytest.raises(ValueError, match=r"either way round.*y\.T\[None\]"):
        square.log_prob(y[:3])
    assert square.log_prob(y[:3].T[None]).shape == (1, 3)


@pytest.mark.parametrize(
    "index",
    [
        np.array([4, 0, -1, 0]),
        [1, 2],
        tf.constant([[0, 1], [2, 3]]),
        np.arange(6) % 2 == 0,
        np.zeros(0, int),
        (slice(1, 4), [0]),
        ([0, 5], [0, 0]),
    ],
    ids=str,
)
def test_arrays_index_as_in_numpy(model, index):
    dist = model(X[:6])
    known = np.asarray(index) if tf.is_tensor(index) else index
    for each in (dist, dist.predictive(), dist.total()):
        np.testing.assert_allclose(each[index].stddev(), each.stddev().numpy()[known], 1e-6)
    for each in (dist, dist.total()):
        np.testing.assert_allclose(
            each[index].interval()[1], each.interval()[1].numpy()[known], 1e-6
        )


@support.about_tensorflow
def test_indices_in_a_graph_and_on_vectors(three_outputs):
    dist, picks = three_outputs(X[:6]), np.array([5, -2, 0])
    specs = [tf.TensorSpec([None, 3]), tf.TensorSpec([None], tf.int64)]

    def picked(x, rows):
        dist = three_outputs(x)
        return (
            dist[rows][:, [2, 0]].stddev(),
            dist.predictive()[rows].loc,
            dist.multivariate()[rows],
        )

    sd, loc, vectors = tf.function(picked, specs)(X[:6], picks)
    np.testing.assert_allclose(sd, dist.stddev().numpy()[picks][:, [2, 0]], 1e-4)
    np.testing.assert_allclose(loc, dist.predictive().loc.numpy()[picks], 1e-4, 1e-5)
    wanted = dist.multivariate().covariance().numpy()[picks]
    for found in (vectors, dist.multivariate()[picks]):
        np.testing.assert_allclose(found.covariance(), wanted, 1e-3, 1e-6)
    with pytest.raises(IndexError):
        dist[[6]]


def test_copies_keep_a_guarantee_only_with_the_numbers_that_it_was_for(model):
    dist = model(X[:6])
    for each in (dist.predictive(), dist.total()):
        copied = each[1:].copy(validate_args=True, allow_nan_stats=False)
        assert copied.validate_args and not copied.allow_nan_stats
        for found in (copied, pickle.loads(pickle.dumps(copied)), tf.function(lambda d: d)(copied)):
            np.testing.assert_array_equal(found.log_prob(Y[1:6]), each.log_prob(Y[:6])[1:])
    total = dist.total()
    np.testing.assert_array_equal(total.copy(name="sum").interval(), total.interval())
    moved = total.copy(scale=2 * total.scale)
    np.testing.assert_allclose(moved.interval()[1], moved.quantile(0.95), 1e-5, 1e-6)


def test_a_counts_mass_stays_a_mass_under_a_bijector():
    count = WarpedCount(*(tf.constant([v], tf.float32) for v in (3, 0.8, 0.2, 0.3, 0, np.inf)))
    counts, b = np.arange(200, dtype="float32"), tfp.bijectors
    for bijector in (b.Scale(0.1), b.Shift(7.3)(b.Scale(12.0)), b.Log()(b.Shift(1.0))):
        masses = tfp.distributions.TransformedDistribution(count, bijector).prob(
            bijector.forward(counts).numpy().copy()
        )
        np.testing.assert_allclose(masses, count.prob(counts), 1e-5)
        assert np.sum(masses) == pytest.approx(1, abs=1e-4)
    assert count.cdf(9 - 1e-5) == count.cdf(8)
