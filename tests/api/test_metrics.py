"""Metrics and losses against SciPy."""

import keras
import numpy as np
import pytest
import tensorflow_probability as tfp
from scipy import integrate, stats

from keras_nnip import calibrate, losses, metrics, predict
from tests import support

RNG = np.random.default_rng(0)
MEAN, Y = RNG.normal(size=(2, 30)).astype("float32")
SD, WEIGHT = RNG.uniform(0.5, 2, (2, 30)).astype("float32")
ORACLE = stats.norm(MEAN, SD)


def _crps(y, mean, sd):
    below = integrate.quad(lambda t: stats.norm.cdf(t, mean, sd) ** 2, -30, y)[0]
    return below + integrate.quad(lambda t: stats.norm.sf(t, mean, sd) ** 2, y, 30)[0]


def _coverage(level):
    low, high = ORACLE.interval(level)
    return np.average((low <= Y) & (high >= Y), weights=WEIGHT)


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (metrics.NLL, lambda: np.average(-ORACLE.logpdf(Y), weights=WEIGHT)),
        (metrics.CRPS, lambda: np.average(list(map(_crps, Y, MEAN, SD)), weights=WEIGHT)),
        (lambda: metrics.Coverage(0.8), lambda: _coverage(0.8)),
        (
            lambda: metrics.IntervalWidth(0.8),
            lambda: np.average(np.ptp(ORACLE.interval(0.8), 0), weights=WEIGHT),
        ),
        (
            metrics.CalibrationError,
            lambda: np.mean([abs(_coverage(p / 20) - p / 20) for p in range(1, 20)]),
        ),
    ],
)
def test_metrics_add_up_over_weighted_batches(metric, expected):
    metric = keras.metrics.deserialize(keras.metrics.serialize(metric()))
    for part in (slice(0, 7), slice(7, 30)):
        dist = tfp.distributions.Normal(MEAN[part, None], SD[part, None])
        metric.update_state(Y[part], dist, WEIGHT[part])
    assert float(metric.result()) == pytest.approx(expected(), rel=1e-4)


def test_they_work_in_compile_and_survive_saving(tmp_path):
    model, (x, y) = support.calibrated_copy(), support.table()
    kinds = [getattr(metrics, name) for name in metrics.__all__]
    model.compile("adam", losses.GaussianNLL(), metrics=[kind() for kind in kinds])
    model.save(tmp_path / "m.keras")
    found = keras.saving.load_model(tmp_path / "m.keras").evaluate(
        x, y, verbose=0, return_dict=True
    )
    expected = {kind().name: float(kind()(y, model(x))) for kind in kinds}
    assert found == pytest.approx(expected | {"loss": expected["nll"]}, rel=1e-3)


def test_padding_does_not_count_in_what_predict_returns():
    model = keras.Sequential(
        [keras.Input((2, 3)), keras.layers.Masking(), keras.layers.Dense(8, "relu"), support.head()]
    )
    (x, y), padding = support.table(60), np.zeros((60, 3), "float32")
    x, y = np.stack([x, padding], 1), np.stack([y, y + 99], 1)
    calibrate(model, x, y)
    dist = predict(model, x)
    assert float(metrics.NLL()(y, dist)) == pytest.approx(-np.mean(dist.log_prob(y)[:, 0]), 1e-4)


def test_the_loss_takes_a_bare_tensor_as_a_mean():
    expected = -stats.norm(MEAN).logpdf(Y).mean()
    with pytest.warns(UserWarning, match="variance of 1"):
        assert float(losses.GaussianNLL()(Y, MEAN[:, None])) == pytest.approx(expected, rel=1e-5)


def test_bad_input():
    with pytest.raises(TypeError, match="needs a distribution"):
        metrics.NLL()(Y, MEAN)
    with pytest.raises(ValueError, match="between 0 and 1"):
        metrics.Coverage(95)
