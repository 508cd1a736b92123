"""`interval(simultaneous=True)`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import UncertaintyWarning, calibrate, conformalize, predict, track
from keras_nnip._conformal.intervals import band_score
from tests import support
from tests.conformal.test_guarantees import inside, quietly, rank
from tests.predictive import test_forecasts as shared
from tests.predictive.test_forecasts import series

pytestmark = pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning")
model = shared.model


def whole_rows(y, band):
    return inside(y, band).reshape(len(y), -1).all(1)


@pytest.mark.parametrize("side", ["both", "upper"])
@pytest.mark.parametrize("correlation", [0, 0.5, 0.95, 1])
def test_the_estimate_is_near_a_normals_true_band(correlation, side):
    matrix = correlation ** np.abs(np.subtract.outer(range(12), range(12))) + 0.0
    values, vectors = np.linalg.eigh(matrix)
    loadings = vectors * np.sqrt(values.clip(0) * (1 - 1e-9))
    draws = np.random.default_rng(0).normal(size=(100_000, 12)) @ loadings.T
    worst = np.max(np.abs(draws) if side == "both" else draws, 1)
    for level in (0.5, 0.9, 0.99):
        misses = np.mean(worst > band_score(level, side, tf.constant(loadings), 1.0).numpy())
        assert 0.6 < misses / (1 - level) < 1.1


def test_the_guaranteed_band_is_the_order_statistic_of_the_worst_step(model, untraced):
    (x, y), groups = series(model, 999, 2), np.arange(999) % 3
    assert 0.87 < whole_rows(y, model(x).interval(simultaneous=True)).mean() < 0.96
    conformalize(model, x, y, groups=groups)
    dist = model(x)
    cdf = dist.predictive().cdf(y).numpy().astype(float)
    tail = np.sort(np.minimum(cdf, 1 - cdf).min(1))[-rank(0.9, 999)]
    wanted = [dist.predictive().quantile(p) for p in (tail, 1 - tail)]
    np.testing.assert_allclose(dist.interval(simultaneous=True), wanted, atol=2e-3)
    for level in (0.5, 0.9, 0.99):
        for side in ("both", "upper", "lower"):
            band = dist.interval(level, side=side, simultaneous=True)
            assert 0 <= whole_rows(y, band).sum() - rank(level, 999) <= 1
    covered = whole_rows(y, dist.interval(groups=groups, simultaneous=True))
    assert np.bincount(groups, covered).tolist() == 3 * [rank(0.9, 333)]
    band = np.array(dist.interval(simultaneous=True))
    assert np.ptp(band, 0).mean() < 0.95 * np.ptp(dist.interval(1 - 0.1 / 6), 0).mean()
    np.testing.assert_allclose(dist[:, 2].interval(simultaneous=True), band[..., 2], 1e-5, 1e-6)
    with pytest.warns(UncertaintyWarning, match="9,999 held-out rows"):
        assert np.isinf(dist.interval(0.9999, simultaneous=True)).all()


def test_a_traced_band_follows_conformalize_and_track(model, untraced):
    (x, y), groups = series(model, 900, 2), np.arange(900) % 2
    y += 0.5 * (y - model(x).numpy()) * groups[:, None]
    xla = tf.function(lambda d: d.interval(groups=groups, simultaneous=True), jit_compile=True)
    assert np.isinf(xla(model(x))).all()  # It has no groups yet, and a graph cannot raise.
    for change in (conformalize, track):
        quietly(change, model, x, y, groups=groups)
        dist = model(x)
        band = dist.interval(groups=groups, simultaneous=True)
        np.testing.assert_allclose(xla(dist), band, 2e-3, 2e-3)
    assert 0.85 < whole_rows(y, band).mean() < 0.97


def test_a_sequences_band_is_for_its_unmasked_positions(untraced):
    rng = np.random.default_rng(0)
    body = [layers.Masking(), layers.Dense(8, "relu"), support.head()]
    model = keras.Sequential([keras.Input((None, 2)), *body])
    real = np.arange(6) < rng.integers(1, 7, (499, 1))
    x = (rng.normal(size=(499, 6, 2)) * real[..., None]).astype("float32")
    y = np.where(real, rng.normal(size=(499, 6)), 1e6)
    quietly(calibrate, model, x[:300], y[:300])
    x, y, real = x[300:], y[300:], real[300:]
    dist = predict(model, x, batch_size=150)
    each = (1 + 0.9 ** (1 / real.sum(1))[:, None, None]) / 2
    for found in (dist, model(np.pad(x, [(0, 0), (0, 9), (0, 0)]))[:, :6]):
        high = found.interval(simultaneous=True)[1].numpy()
        np.testing.assert_allclose(high[real], dist.predictive().quantile(each)[real], 1e-3)
    conformalize(model, x, y)
    covered = inside(y, model(x).interval(simultaneous=True))[..., 0] | ~real
    assert covered.all(1).sum() == rank(0.9, 199)
