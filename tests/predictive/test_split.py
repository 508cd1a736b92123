"""The Normal's variance and its two parts, where the function and the noise are known."""

import numpy as np
import pytest
from scipy import stats

from keras_nnip import attach, calibrate, joint, predict, report
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
NOISE = 0.5


def _function(x):
    return np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + np.abs(x[:, 3])


def _rows(count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, 8)).astype("float32")
    return x, (_function(x) + NOISE * rng.normal(size=count)).astype("float32")


def _calibrated(steps, validated=True, **head):
    model = attach(support.trained(*_rows(2000, 0), hidden=(16,), steps=steps), **head)
    calibrate(model, *_rows(2000, 0), validation_data=_rows(500, 1) if validated else None)
    return model


def _rms(values):
    return np.sqrt(np.mean(np.square(values)))


model = support.restoring(lambda: _calibrated(400))


@pytest.mark.parametrize(("steps", "validated"), [(400, True), (400, False), (20, True)])
def test_the_parts_are_the_noise_and_the_networks_error(steps, validated):
    model, (x, _) = _calibrated(steps, validated), _rows(3000, 2)
    dist = predict(model, x)
    error, epistemic = np.ravel(dist.mean()) - _function(x), np.ravel(dist.epistemic_variance())
    assert 0.9 < np.sqrt(np.mean(dist.noise_variance())) / NOISE < 1.15
    assert 0.9 < report(model).noise_sd[0] / NOISE < 1.15
    assert 0.7 < np.sqrt(epistemic.mean()) / _rms(error) < 1.4
    assert np.mean(np.abs(error) < 1.645 * np.sqrt(epistemic)) > 0.8
    # Row by row, and not only in the mean.
    assert stats.spearmanr(epistemic, error**2).statistic > 0.3


def test_beyond_the_data_it_is_the_epistemic_part_that_grows(model):
    x = _rows(200, 2)[0]
    near, far = model(x), model(x + np.r_[8, np.zeros(7)].astype("float32"))
    assert np.median(far.epistemic_variance() / near.epistemic_variance()) > 20
    assert np.median(far.noise_variance() / near.noise_variance()) < 3


def test_joint_agrees_with_both_parts_and_with_the_centre(model):
    x = np.r_[_rows(30, 2)[0], 3 * _rows(5, 3)[0]]
    dist, centred = model(x), joint(model, x, mean="gp")
    centre, epistemic = np.ravel(dist.predictive().mean()), np.ravel(dist.epistemic_variance())
    np.testing.assert_allclose(joint(model, x).variance(), epistemic, 1e-3)
    np.testing.assert_allclose(joint(model, x, noise=True).variance(), dist.variance()[:, 0], 1e-3)
    np.testing.assert_allclose(centred.mean(), centre, atol=1e-4)
    gap = centre - np.ravel(dist.mean())
    np.testing.assert_allclose(centred.variance() + gap**2, epistemic, 1e-2)


def test_a_total_across_rows_holds_its_level(model):
    held = []
    for seed in range(2, 42):
        x, y = _rows(50, seed)
        dist = joint(model, x, noise=True)
        held += [abs(np.sum(y - dist.mean())) < 1.645 * np.sqrt(np.sum(dist.covariance()))]
    assert np.mean(held) >= 0.8


def test_a_known_noise_stays_and_the_rest_is_epistemic():
    (x, y), model = _rows(3000, 2), _calibrated(400, noise=0.4)
    dist = predict(model, x)
    np.testing.assert_allclose(dist.noise_variance(), 0.4**2, 1e-4)
    assert _rms(dist.stddev()) == pytest.approx(_rms(y - np.ravel(dist.mean())), rel=0.1)
