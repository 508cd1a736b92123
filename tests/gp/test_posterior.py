"""The posterior and its hyperparameters, against TFP's Gaussian processes and closed forms."""

from functools import reduce

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from scipy import spatial, stats

from keras_nnip import calibrate, joint, kernels, report, update
from keras_nnip._core.repeats import Repeats
from keras_nnip._gp import inducing
from keras_nnip._gp.inducing import pivot_rows
from keras_nnip._gp.kernels import PLAIN_MATERN
from keras_nnip._gp.posterior import condition, maximise_evidence, points_solver
from keras_nnip._gp.sparse import Solver, SparseGP, Sums, left_out, left_out_together
from keras_nnip._predictive.smoother import Smoother
from tests import support

tfd, psd = tfp.distributions, tfp.math.psd_kernels
FAMILY = kernels.Matern()._family()


def _data(rows, seed=0):
    return [tf.constant(a.reshape(rows, -1), tf.float64) for a in support.table(rows, seed=seed)]


def _statistics(variables, x, y, family=FAMILY):
    sums = Sums.of(SparseGP(family, variables).design(x), y, tf.ones_like(y[:, :1]))
    return sums, points_solver(sums, variables.whitening.shape[1])


def _predict(variables, x, y, ridge, query, family=FAMILY):
    posterior = condition(
        variables.whitening, *_statistics(variables, x, y, family), tf.constant(ridge, tf.float64)
    )
    gp = SparseGP(family, variables)
    at = posterior.locate(gp.basis(query), query[:, :0], gp.prior(query))
    return posterior.mean(at, 0.0), posterior.variance(at)


class WithUnits(psd.PositiveSemidefiniteKernel):
    """TFP's Matérn kernel made zonal on three columns, and a linear kernel on the rest."""

    def __init__(self, length):
        self.matern = psd.MaternFiveHalves(length_scale=length)
        super().__init__(1, dtype=tf.float64, parameters={})

    def _batch_shape(self):
        return tf.TensorShape([])

    def _batch_shape_tensor(self):
        return tf.zeros([0], tf.int32)

    def _apply(self, x1, x2, example_ndims=0):
        a, b = (tf.concat([t[..., :3], tf.ones_like(t[..., :1])], -1) for t in (x1, x2))
        (u, r), (v, s) = (tf.linalg.normalize(t, axis=-1) for t in (a, b))
        linear = tf.reduce_sum(x1[..., 3:] * x2[..., 3:], -1)
        return (r * s)[..., 0] * self.matern.apply(u, v, example_ndims) + linear


def test_full_is_the_exact_gp_when_every_row_is_a_point(monkeypatch):
    monkeypatch.setattr("keras_nnip._gp.features.blends", lambda rows, at, chosen, use: at[chosen])
    (x, y), query = support.table(40), support.table(10, seed=1)[0]
    model = support.compiled(num_points=40)
    calibrate(model, x, y)
    gp = model.layers[-1]._state.blocks()["process"]
    (ridge,) = gp.hyperparameters.ridge

    def with_units(rows):
        return (tf.cast(t, tf.float64) for t in (rows, support.array(model.layers[0](rows))))

    def features(rows):
        rows, units = with_units(rows)
        return tf.concat([gp.features.embed(rows), gp.features.units(units)], 1)

    prior = WithUnits(gp.features.inducing.length)
    targets = gp.features.standardise(y[:, None].astype(float))[:, 0]
    exact = tfd.GaussianProcessRegressionModel(
        prior, features(query), features(x), targets, ridge, np.float64(0), jitter=1e-12
    )
    rows, units = with_units(query)
    at, _ = gp.locate(FAMILY, gp.features.embed(rows), units)
    np.testing.assert_allclose(gp.posterior.mean(at, 1.0)[:, 0], exact.mean(), atol=2e-3)
    np.testing.assert_allclose(gp.posterior.variance(at)[:, 0], exact.variance(), rtol=5e-3)
    share = exact.variance() / prior.apply(features(query), features(query))
    np.testing.assert_allclose(model(query).novelty()[:, 0], share, rtol=5e-3)
    covariance, expected = joint(model, query, mean="gp").covariance(), exact.covariance()
    correlations = [c / np.sqrt(np.outer(np.diag(c), np.diag(c))) for c in (covariance, expected)]
    np.testing.assert_allclose(*correlations, atol=5e-3)


def test_each_output_gets_tfps_optimal_variational_posterior():
    (x, y), query, ridges = _data(60), _data(10, seed=1)[0], [0.1, 0.003]
    variables = inducing.at_points(FAMILY, 1.0, x[:8])
    mean, variance = _predict(variables, x, tf.concat([y, y], 1), ridges, query)
    kernel = FAMILY.at(variables.length)
    for column, ridge in enumerate(np.array(ridges)):
        loc, scale = tfd.VariationalGaussianProcess.optimal_variational_posterior(
            kernel, x[:8], x, y[:, 0], ridge, jitter=1e-12
        )
        # TFP's optimum is `S = scaleᵀ scale`, but its GP reads `scale scaleᵀ`.
        optimal = loc, tf.transpose(scale)
        oracle = tfd.VariationalGaussianProcess(
            kernel, query, x[:8], *optimal, predictive_noise_variance=np.float64(0), jitter=1e-12
        )
        np.testing.assert_allclose(mean[:, column], oracle.mean(), atol=1e-3)
        np.testing.assert_allclose(variance[:, column], oracle.variance(), rtol=1e-3)


def _smoother_means(gp, x, y, weight, query, ridge):
    """As the smoother gets them: from batches, with the inputs themselves as linear features."""
    parts = zip(*(tf.split(each, 4) for each in (x, y, weight)), strict=True)
    sums = gp.finished(reduce(Sums.plus, (Sums.of(gp.design(a, a), b, w) for a, b, w in parts)))
    coefficients = Solver(sums.gram).solve(sums.cross, ridge)
    means = gp.means(gp.design(query, query), coefficients)
    np.testing.assert_allclose(np.c_[query, gp.basis(query)] @ gp.weights(coefficients), means)
    return means


@pytest.mark.parametrize("whitens_last", [False, True])
def test_the_smoothers_means_are_tfps_exact_ones_when_every_row_is_a_point(whitens_last):
    (x, y), query, ridges = _data(400), _data(10, seed=1)[0], np.array([0.1, 0.003])
    gp = SparseGP(PLAIN_MATERN, inducing.at_points(PLAIN_MATERN, 1.0, x, 1e-10), whitens_last)
    means = _smoother_means(gp, x, tf.tile(y, [1, 2]), 2 + 0 * y, query, ridges)
    kernel = psd.MaternThreeHalves(np.float64(1)) + psd.Linear(slope_amplitude=np.float64(1))
    for column, ridge in enumerate(ridges):
        exact = tfd.GaussianProcessRegressionModel(kernel, query, x, y[:, 0], ridge / 2, jitter=0.0)
        np.testing.assert_allclose(means[:, column], exact.mean(), atol=1e-4)


def test_a_smoother_predicts_with_tfps_kernel():
    (x, weights), query = _data(20), _data(10, seed=1)[0]
    smoother = Smoother(2 * tf.eye(3, dtype=x.dtype), x, 0 * x[:, 0], None, None)
    means, nearest = smoother(query, weights)
    np.testing.assert_allclose(means, psd.MaternThreeHalves().matrix(2 * query, x) @ weights)
    np.testing.assert_allclose(nearest[:, 0], spatial.distance.cdist(2 * query, x).min(1))


@pytest.mark.parametrize(("columns", "whitens_last"), [(1, False), (8, True)])
def test_sums_are_whitened_last_only_where_that_keeps_a_noiseless_fit(columns, whitens_last):
    x = tf.constant(np.random.default_rng(0).normal(size=(4 * 4096, columns)))
    y, gp = tf.sin(x[:, :1]), SparseGP(PLAIN_MATERN, inducing.at_points(PLAIN_MATERN, 1, x[:200]))
    assert gp.for_many_rows().whitens_last == whitens_last
    both = (gp, gp.for_many_rows())
    means = [_smoother_means(each, x, y, 1 + 0 * y, x[:99] / 2, np.array([1e-7])) for each in both]
    np.testing.assert_allclose(*means, atol=1e-7)


@pytest.mark.parametrize("kind", ["row", "input", "cluster"])
def test_left_out_errors_are_those_of_a_fit_without_the_rows(kind):
    rng, group = np.random.default_rng(0), np.arange(30) // (1 if kind == "row" else 3)
    features = rng.normal(size=(30, 5))[group if kind == "input" else slice(None)]
    y, weight = rng.normal(size=(30, 2)), rng.uniform(0.5, 2, (30, 1))

    def hat(kept):
        gram = features[kept].T @ (weight * features)[kept]
        return features @ np.linalg.solve(gram + 0.3 * np.eye(5), (weight * features)[kept].T)

    whole, own = hat(group >= 0), group == 0
    residual, leverage, root = y - whole @ y, np.diag(whole)[:, None], np.sqrt(weight)
    if kind == "cluster":
        symmetric = (root * whole / root.T)[np.ix_(own, own)]
        found = left_out_together((root * residual)[own], symmetric) / root[own]
    else:
        found = left_out(residual, leverage, Repeats(group, 1 + 0 * weight, 1.0).total)[own]
    np.testing.assert_allclose(found, (y - hat(~own) @ y[~own])[own])


def test_units_get_the_optimal_s():
    (x, y), query, family = _data(60), _data(10, seed=1)[0], kernels.ArcCosine()._family()
    variables = inducing.spectral_units(family, 1.0, tf.concat(_data(6, seed=2), 1), 0.0)
    gram = inducing.spectral_gram(family, 1.0, variables.points, 0.0)[0].numpy()
    design, cross = (SparseGP(family, variables).basis(rows).numpy() for rows in (x, query))
    s = gram @ np.linalg.solve(gram + design.T @ design / 0.1, gram)
    a = np.linalg.solve(gram, cross.T).T
    expected = np.sum(query**2, 1) + 1 - np.sum(a * cross, 1) + np.sum(a @ s * a, 1)
    np.testing.assert_allclose(_predict(variables, x, y, [0.1], query, family)[1][:, 0], expected)


def test_the_evidence_peaks_where_scipys_density_does():
    x, y = _data(300)
    variables = inducing.at_points(FAMILY, 1.0, x[:40])
    ((signal,), (ridge,)), _ = maximise_evidence(*_statistics(variables, x, y))
    features = SparseGP(FAMILY, variables).design(x).numpy()

    def density(signal, noise):
        covariance = float(signal) * features @ features.T + float(noise) * np.eye(300)
        return stats.multivariate_normal(cov=covariance).logpdf(y[:, 0])

    assert 1e-4 < ridge < 1e4
    for a, b in [(2, 1), (0.5, 1), (1, 1.15), (1, 0.85)]:
        assert density(signal, signal * ridge) > density(a * signal, b * signal * ridge)


def test_points_are_the_greedy_pivots():
    x = _data(100)[0]
    residual, expected = FAMILY.at(tf.constant(1.0, tf.float64)).matrix(x, x).numpy(), []
    for _ in range(12):
        expected.append(pivot := np.argmax(np.diag(residual)))
        residual -= np.outer(residual[pivot], residual[pivot]) / residual[pivot, pivot]
    np.testing.assert_array_equal(pivot_rows(FAMILY, x, 12), expected)


@pytest.mark.parametrize("method", ["full", "units"])
@pytest.mark.filterwarnings("ignore:The units explain")
def test_update_gives_the_statistics_of_all_rows_and_never_raises_novelty(method):
    model, (x, y), (more_x, more_y) = (
        support.calibrated(method=method),
        support.table(),
        support.table(70, seed=1),
    )
    query, state = 3 * support.table(50, seed=2)[0], model.layers[-1]._state
    before, old = model(query), state.blocks()["process"]
    update(model, more_x, more_y)
    new, statistics = state.blocks()["process"], state.blocks()["statistics"]
    rows, targets = np.r_[x, more_x].astype(float), np.r_[y, more_y][:, None].astype(float)
    points = old.features.gp(state.setup.family).design(old.features.embed(tf.constant(rows)))
    units = tf.cast(support.array(model.layers[0](rows)), tf.float64)
    features = np.c_[old.features.units(units), points]
    np.testing.assert_allclose(statistics.gram, features.T @ features, atol=1e-5)
    np.testing.assert_allclose(
        statistics.cross, features.T @ old.features.standardise(targets), atol=1e-5
    )
    assert report(model).rows == 270
    np.testing.assert_array_equal(new.hyperparameters, old.hyperparameters)
    np.testing.assert_array_equal(new.scaling.noise, old.scaling.noise)
    assert np.all(model(query).novelty() <= before.novelty() + 1e-6)
    assert np.mean(model(query).novelty()) < np.mean(before.novelty())
