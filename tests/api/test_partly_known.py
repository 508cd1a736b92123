"""Training, saving and serving with missing or censored targets, on every backend."""

import keras
import numpy as np
import pytest
from scipy import stats

from keras_nnip import UncertaintyCallback, conformalize, export, losses, metrics, report
from tests import support
from tests.export.runtimes import serve

X, Y = support.table(300)
CENSORED = np.c_[np.minimum(Y, 0.5), Y < 0.5]


def test_the_censored_loss_is_scipys_far_into_both_tails():
    z = np.linspace(-30, 30, 241)
    loss = losses.CensoredNLL(2.0, reduction=None)
    for flag, wanted in [(0, stats.norm.logsf(z)), (1, stats.norm.logpdf(2 * z, scale=2))]:
        found = support.array(loss(np.c_[2 * z + 1, 0 * z + flag], np.ones((241, 1))))
        np.testing.assert_allclose(found, -wanted, rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match="neither 0 nor 1"):
        loss(CENSORED[:, ::-1], Y[:, None])
    with pytest.raises(ValueError, match="last axis of 2"):
        loss(Y, Y[:, None])


def test_censored_targets_go_from_fit_through_a_save_to_an_export(tmp_path):
    model = support.compiled(censored=True)
    with pytest.raises(ValueError, match="CensoredNLL"):
        model.fit(X, CENSORED, callbacks=[UncertaintyCallback()], verbose=0)
    model.compile(keras.optimizers.Adam(0.05), losses.CensoredNLL(0.2))
    model.fit(X[:200], CENSORED[:200], 50, 10, 0, [UncertaintyCallback()])
    assert np.mean(support.array(model.predict_on_batch(X))[Y > 0.5]) > 0.55
    conformalize(model, X[200:], CENSORED[200:], weights=np.linspace(1, 2, 100))
    model.save(tmp_path / "model.keras")
    loaded, (low, _) = (
        keras.models.load_model(tmp_path / "model.keras"),
        model(X).interval(side="lower"),
    )
    assert report(loaded) == report(model) and loaded.loss.get_config()["sd"] == 0.2
    np.testing.assert_array_equal(loaded(X).interval(side="lower")[0], low)
    with pytest.raises(ValueError, match="censored"):
        metrics.NLL()(CENSORED, loaded(X))
    if support.BACKEND == "tensorflow":
        export(loaded, tmp_path / "served", levels=[0.9])
        served = serve("tf_saved_model", tmp_path / "served", **{loaded.inputs[0].name: X})
        np.testing.assert_allclose(served["lower_90"], low, atol=1e-3)
        assert np.isinf(served["upper_90"]).all()


def test_our_loss_and_metrics_skip_missing_targets():
    y, model = np.c_[Y, np.where(X[:, 2] > 0, Y, np.nan)], support.mlp(support.head(2))
    model.compile(keras.optimizers.Adam(0.05), losses.GaussianNLL())
    with pytest.raises(ValueError, match="Output 0 has no known target"):
        model.fit(X, y * [np.nan, 1], callbacks=[UncertaintyCallback()], verbose=0)
    model.fit(X, y, 100, 5, 0, [UncertaintyCallback()])
    dist = model(X)
    assert report(model).missing == (0, np.sum(X[:, 2] <= 0))
    wanted = -np.nanmean(stats.norm.logpdf(y, dist.numpy(), dist.stddev()))
    assert float(metrics.NLL()(y, dist)) == pytest.approx(wanted, rel=1e-4)
