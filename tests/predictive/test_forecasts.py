"""`multivariate`, `total` and `track`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from keras_nnip import UncertaintyWarning, calibrate, conformalize, report, track, update
from tests import support
from tests.conformal.test_guarantees import inside, quietly

pytestmark = pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning")
STEPS = 6
CORRELATION = 0.9 ** np.abs(np.subtract.outer(range(STEPS), range(STEPS)))


def series(model, rows, seed):
    x = support.table(rows, seed=seed)[0]
    errors = np.random.default_rng(seed + 100).multivariate_normal(
        np.zeros(STEPS), CORRELATION, rows
    )
    return x, (np.asarray(model(x)) + 0.1 * errors * np.arange(1, STEPS + 1)).astype("float32")


def _forecaster():
    model = support.mlp(support.head(STEPS))
    calibrate(model, *series(model, 300, 0), validation_data=series(model, 300, 1))
    return model


model = support.restoring(_forecaster)


def test_multivariate_has_the_variances_and_the_errors_correlation(model):
    x, y = series(model, 5, 2)
    dist = model(x)
    joint = dist.multivariate()
    np.testing.assert_array_equal(joint.mean(), dist.mean())
    np.testing.assert_allclose(joint.variance(), dist.variance(), 1e-5)
    covariance, sd = joint.covariance().numpy()[0], dist.stddev()[0]
    np.testing.assert_allclose(covariance / np.outer(sd, sd), CORRELATION, atol=0.1)
    oracle = stats.multivariate_normal(dist.mean()[0], covariance)
    assert joint.log_prob(y).numpy()[0] == pytest.approx(oracle.logpdf(y[0]), abs=1e-2)
    assert joint.sample(2, seed=(0, 0)).shape == (2, 5, STEPS)
    weights = np.array([1, -2, 0, 0.5, 1, 3])
    total = dist.total(weights)
    assert total.variance().numpy()[0, 0] == pytest.approx(weights @ covariance @ weights, 1e-4)
    np.testing.assert_allclose(total.mean()[:, 0], dist.mean().numpy() @ weights, atol=1e-5)
    np.testing.assert_allclose(
        dist[:, :2].total().stddev(), dist.total([1, 1, 0, 0, 0, 0]).stddev(), 1e-5
    )
    assert total.log_prob(y.sum(1)).shape == (5, 1)
    for message, call in [("`weights`", lambda: dist.total([1, 2])), ("joint", dist[:, 0].total)]:
        with pytest.raises(ValueError, match=message):
            call()


def test_the_sum_is_covered_and_conformalize_guarantees_the_plain_one(model, untraced):
    x, y = series(model, 999, 2)
    before = model(x)
    assert 0.86 < inside(y.sum(1), before.total().interval()).mean() < 0.94
    with pytest.warns(UncertaintyWarning, match="Most targets"):
        conformalize(model, x, y + 0.5)
    dist, y = model(x), y + 0.5
    assert np.all(np.abs(inside(y, dist.interval()).sum(0) - 900.5) < 1)
    for total in (dist.total(), dist.total(np.ones(STEPS)), tf.function(dist.total)()):
        assert inside(y.sum(1), total.interval(0.8, side="upper")).sum() == 800
    np.testing.assert_allclose(dist.total()[:3].interval(), dist[:3].total().interval(), 1e-5)
    for other in (lambda d: d.total(np.arange(STEPS)), lambda d: d[:, 1:].total()):
        np.testing.assert_allclose(other(dist).interval(), other(before).interval(), 1e-3, 1e-3)


@pytest.mark.parametrize("count", [296, 403])
def test_many_groups_leave_every_level_exact_overall_and_round_ones_in_each(model, count, untraced):
    """Format 2 had room for the first number, and there is room for the second."""
    x, y = series(model, 39 * count, 2)
    groups = np.arange(len(x)) % count
    conformalize(model, x, y, groups=groups)
    dist = model(x)
    for level in (0.5, 0.7, 0.8, 0.9):
        assert np.all(np.abs(inside(y, dist.interval(level)).mean(0) - level) < 1e-3)
    low, high = dist.interval(0.8, groups=groups)
    # The row that set a threshold lies on its end, to within a rounding that varies with the batch.
    covered, nearly = (
        inside(y, (low - slack, high + slack)).reshape(39, count, STEPS).sum(0)
        for slack in (0, 1e-4 * (high - low))
    )
    assert nearly.min() == 32 and abs(covered.mean() - 32) < 0.01


def test_track_keeps_each_outputs_level_with_late_outcomes(model):
    x, y = series(model, 2000, 2)
    fixed = model(x)
    y += (y - fixed.numpy()) * np.array([2, 2, 2, 0, 0, -0.5], "float32")
    covered = []
    for day in range(100, 2000, 100):
        covered += [inside(y[day : day + 100], model(x[day : day + 100]).interval(0.8))]
        track(model, x[day - 100 : day], y[day - 100 : day], level=0.8)
    assert np.all(np.abs(np.concatenate(covered[6:]).mean(0) - 0.8) < 0.04)
    assert np.all(np.abs(inside(y, fixed.interval(0.8)).mean(0) - 0.8)[[0, 5]] > 0.1)
    dist = model(x)
    ratios = np.ptp(dist.interval(0.8), 0) / np.ptp(fixed.interval(0.8), 0)
    np.testing.assert_allclose(ratios, np.broadcast_to(ratios[0], y.shape), 1e-3)
    for level in (0.5, 0.99):
        assert -0.01 < inside(y, dist.interval(level)).mean() - level < 0.06
    tracked, untracked = (inside(y.sum(1), d.total().interval(0.8)).mean() for d in (dist, fixed))
    assert abs(tracked - 0.8) < 0.05 < 0.1 < abs(untracked - 0.8)
    other = [d.total(np.arange(STEPS)).interval() for d in (dist, fixed)]
    np.testing.assert_array_equal(*other)
    np.testing.assert_allclose(dist[:, 4].interval(), np.array(dist.interval())[..., 4], 1e-5, 1e-6)


def test_track_and_conformalize_replace_each_other(model, untraced, tmp_path):
    x, y = series(model, 200, 2)
    conformalize(model, x, y + 0.15)
    guaranteed = model(x)
    with pytest.warns(UncertaintyWarning, match="`track` has replaced the guarantee"):
        track(model, x[:1], y[:1])
    widths = [np.ptp(dist.interval(), 0) for dist in (model(x), guaranteed)]
    # One or two of the 1,200 differ by a quarter.
    np.testing.assert_allclose(*widths, 0.3)
    np.testing.assert_array_equal(model(x).total().interval(), guaranteed.total().interval())
    track(model, x, y)
    assert (conformalize(model, x).guarantee, report(model).conformal_rows) == ("tracked", 0)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(x).interval(), model(x).interval())
    assert conformalize(model, x, y + 0.15).guarantee == "conformal"
    np.testing.assert_array_equal(model(x).interval(), guaranteed.interval())
    quietly(update, loaded, x[:1], y[:1])
    assert report(loaded).guarantee == "tracked"
    with pytest.warns(UncertaintyWarning) as caught:
        assert calibrate(loaded, x, y).guarantee is None
    assert any("reset the factors" in str(each.message) for each in caught)


def test_a_released_file_works_from_the_normal_or_asks_for_a_calibration(untraced):
    model = quietly(
        keras.saving.load_model, support.ROOT / "tests/released/format_1/two_outputs.keras"
    )
    x = np.random.default_rng(0).normal(size=(99, *model.inputs[0].shape[1:])).astype("float32")
    dist = keras.tree.flatten(model(x))[0]
    np.testing.assert_allclose(dist.interval(0.9)[1], dist.quantile(0.95), 1e-4, 1e-4)
    with pytest.raises(RuntimeError, match="calibrate"):
        dist.p_value()
    conformalize(model, x)
    assert np.min(keras.tree.flatten(model(x))[0].p_value()) == pytest.approx(0.02)
