"""`track(groups=)`, and the factor of the plain sum."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from keras_nnip import UncertaintyWarning, audit, calibrate, conformalize, track
from keras_nnip._data import reader
from tests import support
from tests.conformal.test_guarantees import inside, quietly
from tests.predictive import test_forecasts as shared
from tests.predictive.test_forecasts import series

pytestmark = pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning")
model = shared.model


def shops(model, rows, seed):
    """Three series in turn, whose errors are a third of, equal to and three times the usual."""
    (x, y), number = series(model, rows, seed), np.arange(rows) % 3
    mean = model(x).numpy()
    return x, mean + (y - mean) * 3.0 ** (number[:, None] - 1), np.array(["a", "ü", "c"])[number]


def test_each_series_and_its_sum_come_to_the_level(model, untraced, tmp_path):
    x, y, groups = shops(model, 1200, 2)
    track(model, x, y)
    x, y, groups = shops(model, 1800, 3)
    with pytest.raises(ValueError, match="no groups"):
        model(x).interval(groups=groups)
    track(model, x, y, groups=groups)
    model.save(tmp_path / "m.keras")
    x, y, groups = shops(model, 3000, 4)
    dist = keras.saving.load_model(tmp_path / "m.keras")(x)
    for of, target in ((dist, y), (dist.total(), y.sum(1))):
        own, overall = (inside(target, of.interval(groups=by)) for by in (groups, None))
        assert all(0.84 < own[groups == g].mean() < 0.95 for g in set(groups))
        assert overall[groups == "a"].mean() > 0.99 > 0.8 > overall[groups == "c"].mean()
    segments = quietly(audit, model, x, y, by=groups).segments
    own = inside(y, dist.interval(groups=groups))
    assert segments["c"].coverage == pytest.approx(own[groups == "c"].mean(), abs=2e-3)


def test_groups_are_apart_start_from_the_overall_factor_and_leave_it_as_it_was(model, untraced):
    (x, y, groups), start = shops(model, 300, 2), model.get_weights()
    track(model, x, y)
    overall = model(x).interval()
    model.set_weights(start)
    track(model, x, y, groups=groups)
    whole = model(x)
    np.testing.assert_array_equal(whole.interval(), overall)
    with pytest.warns(UncertaintyWarning, match="no outcomes in `track` yet"):
        np.testing.assert_allclose(whole.interval(groups=np.zeros(300, int)), overall, atol=1e-5)
    model.set_weights(start)
    for part in (slice(1), slice(1, 3), slice(3, None)):
        stream = tf.data.Dataset.from_tensor_slices((x[part], y[part])).batch(64)
        track(model, stream, groups=groups[part])
    wanted = whole.interval(groups=groups)
    np.testing.assert_allclose(model(x).interval(groups=groups), wanted, 1e-4, 1e-5)
    track(model, x, y + 9, groups=300 * ["wild"])
    np.testing.assert_allclose(model(x).interval(groups=groups), wanted, 1e-4, 1e-5)
    wide = np.ptp(model(x).interval(), 0)
    track(model, x[:1], y[:1], groups=["new"])
    np.testing.assert_allclose(np.ptp(model(x).interval(groups=300 * ["new"]), 0), wide, 0.1)
    quietly(conformalize, model, x, y)
    quietly(track, model, x[:1], y[:1])
    with pytest.raises(ValueError, match="no groups"):
        model(x).interval(groups=groups)
    guaranteed = model(x).total().interval()
    track(model, x, y, groups=groups)
    total = model(x).total()
    np.testing.assert_array_equal(total.interval(), guaranteed)
    for ends in (
        total.interval(groups=groups),
        tf.function(lambda t: t.interval(groups=groups))(total),
    ):
        widths = np.ptp(ends, 0) / np.ptp(guaranteed, 0)
        assert widths[groups == "a"].max() < 1 < widths[groups == "c"].min() < 9


def test_a_thousand_series_of_24_steps_fit_and_more_are_refused_at_once(untraced, monkeypatch):
    model, x = support.mlp(support.head(24)), support.table(1000)[0]
    y = model(x).numpy() + np.random.default_rng(0).normal(size=(1000, 24))
    quietly(calibrate, model, x[:100], y[:100])
    track(model, x, y, groups=np.arange(1000))
    before = model.get_weights()
    monkeypatch.setattr(reader.Reader, "chunks", None)
    with pytest.raises(ValueError, match=r"follow 2,000 groups.* 24 outputs has room for 1,213"):
        track(model, x, y, groups=1000 + np.arange(1000))
    with pytest.raises(ValueError, match="one label for each"):
        track(model, x, y, groups=[1])
    with pytest.raises(ValueError, match="room for the scores of 127 groups"):
        conformalize(model, x, y, groups=np.arange(1000) % 128)
    support.assert_same_weights(model, before)
