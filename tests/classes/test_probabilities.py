"""`probs()` and `probability_interval`, against known probabilities."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

from keras_nnip import UncertaintyWarning, attach, calibrate, suggest, update
from tests import support
from tests.classes import known
from tests.classes.known import RARE, THREE

pytestmark = pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning")


def _assert_true(model, truth, rates, within=0.03):
    """The probabilities are near the truth, and have these rates."""
    x, _, probs = known.draw(truth, 20_000, 2)
    found = model(x).probs().numpy()
    assert np.abs(found - probs).mean() < within
    np.testing.assert_allclose(found.mean(0), rates, rtol=0.1)


def _rates(truth, *labels):
    shares = np.bincount(np.concatenate(labels)) / sum(map(len, labels))
    return shares[-len(truth[1]) :]


@pytest.mark.parametrize("validation_rows", [0, 600])
@pytest.mark.parametrize(
    ("truth", "distortion"),
    [
        (RARE, {"bias": np.log(19)}),  # as after class_weight
        (RARE, {"bias": np.log(19), "spare_units": 200}),
        (RARE, {"factor": 1e4}),
        (RARE, {"factor": 1e-3}),
        (THREE, {"bias": np.log([1, 12, 1])}),
        (THREE, {"factor": 1e4, "bias": 1e3}),
    ],
)
def test_any_scale_or_shift_of_the_logits_is_undone(truth, distortion, validation_rows):
    model = known.calibrated(truth, 2000, validation_rows, **distortion)
    labels = known.draw(truth, 2000, 0)[1], known.draw(truth, validation_rows, 1)[1]
    _assert_true(model, truth, _rates(truth, *labels))
    x = known.draw(truth, 50, 3)[0]
    np.testing.assert_allclose(
        model(x).probs(), model(x).predictive().probs_parameter(), 1e-5, 1e-9
    )
    np.testing.assert_array_equal(model(x), known.network(truth, **distortion)(x))


def test_resampled_training_rows_give_way_to_the_validation_rows():
    x, y, _ = known.draw(RARE, 12_000, 0)
    kept, validation = (y == 1) | (np.arange(len(y)) < 800), known.draw(RARE, 3000, 1)[:2]
    model = attach(known.network(RARE, bias=np.log(15)), num_points=16)
    assert "validation rows' mix" in str(
        calibrate(model, x[kept], y[kept], validation_data=validation)
    )
    _assert_true(model, RARE, validation[1].mean())


def test_a_rare_class_has_the_rate_of_all_the_rows_and_not_of_the_sample():
    truth = RARE[0], np.array([-6.5])
    x, y, _ = known.draw(truth, 60_000, 0)
    model = attach(known.network(truth, bias=5), num_points=8)
    calibrate(model, x, y, batch_size=4096)
    _assert_true(model, truth, y.mean())


@pytest.mark.parametrize("truth", [RARE, THREE])
def test_validation_rows_that_lack_a_class(truth):
    (x, y, _), (x_val, y_val, _) = known.draw(truth, 4000, 0), known.draw(truth, 400, 1)
    model, kept = attach(known.network(truth, bias=truth[1] * -0.8), num_points=16), y_val != 1
    with pytest.warns(UncertaintyWarning, match="rows lack a class"):
        calibrate(model, x, y, validation_data=(x_val[kept], y_val[kept]))
    _assert_true(model, truth, _rates(truth, y, y_val[kept]))
    calibrate(model, x, y, validation_data=(x_val[kept][:4], y_val[kept][:4]))  # by chance
    _assert_true(model, truth, _rates(truth, y))


def test_rows_that_were_sorted_by_class_before_the_split():
    x, y, _ = known.draw(RARE, 3000, 0)
    x, y, model = x[y.argsort()], np.sort(y), attach(known.network(RARE), num_points=16)
    with pytest.warns(UncertaintyWarning, match="rows lack a class"):
        calibrate(model, x[:2400], y[:2400], validation_data=(x[2400:], y[2400:]))
    _assert_true(model, RARE, y.mean())


def test_labels_that_tell_nothing_leave_the_networks_probabilities():
    (x, y, probs), model = known.draw(RARE, 500, 0), attach(known.network(RARE), num_points=16)
    assert "With no labels" in str(calibrate(model, x))
    with pytest.warns(UncertaintyWarning, match="same label"):
        calibrate(model, x[y == 0], y[y == 0])
    assert np.abs(model(x).probs() - probs).mean() < 0.002
    with pytest.raises(RuntimeError, match="varied labels"):
        model(x).probability_interval()


def test_the_report_says_when_weights_change_the_mix():
    (x, y, _), model = known.draw(RARE, 1000, 0), attach(known.network(RARE), num_points=16)
    assert "as weighted" in str(calibrate(model, x, y, sample_weight=1 + 9 * y))
    weighted = RARE[0], RARE[1] + np.log(10)
    _assert_true(model, weighted, known.draw(weighted, 20_000, 2)[2].mean(), 0.05)
    assert not calibrate(model, x, y, sample_weight=1 + (x[:, 2] > 0)).warnings


def test_each_of_several_labels_has_its_rate():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3)).astype("float32")
    y = (rng.random(x.shape) < special.expit(x + np.array([0, -2, -3]))).astype("float32")
    network = keras.Sequential([keras.Input((3,)), layers.Dense(3, "sigmoid")])
    network.set_weights([np.eye(3), np.zeros(3)])
    model = attach(network, num_points=16)
    calibrate(model, x[:2500], y[:2500], validation_data=(x[2500:], y[2500:]))
    np.testing.assert_allclose(np.mean(model(x).probs(), 0), y.mean(0), rtol=0.1)


@pytest.mark.parametrize("truth", [RARE, THREE])
def test_the_interval_holds_the_truth_and_narrows_with_more_rows(truth):
    x, _, probs = known.draw(truth, 3000, 2)
    widths, sds = [], []
    for rows in (600, 6000):
        dist = known.calibrated(truth, rows, rows // 4)(x)
        low, high = map(np.asarray, dist.probability_interval(0.9))
        assert np.mean((low <= probs) & (probs <= high)) > 0.8
        assert np.all((low <= dist.probs()) & (dist.probs() <= high))
        inner = dist.probability_interval(0.5)
        assert np.all((low <= inner[0]) & (inner[1] <= high))
        widths, sds = [*widths, np.mean(high - low)], [*sds, np.mean(dist.stddev())]
    assert widths[1] < 0.75 * widths[0] and sds[1] < 0.75 * sds[0]
    np.testing.assert_array_equal(dist[:5, -1].probability_interval()[0], low[:5, -1])
    compiled = tf.function(lambda d: d.probability_interval(0.9), jit_compile=True)(dist)
    np.testing.assert_allclose(compiled[0], low, atol=1e-5)


def test_the_sd_of_the_logit_is_the_networks_error():
    x = known.draw(RARE, 2000, 2)[0]
    sd = known.calibrated(RARE, 4000, 4000, bias=2.0)(x).stddev()
    assert np.mean(sd) == pytest.approx(2, rel=0.15)


def test_far_rows_are_in_doubt_also_after_an_update_that_teaches_no_probability():
    model, (x, y, _) = known.calibrated(THREE), known.draw(THREE, 300, 2)

    def width(rows):
        return np.mean(np.ptp(model(rows).probability_interval(), axis=0).max(1))

    assert width(x + 30) > 3 * width(x)
    update(model, x + 30, y)
    assert width(x + 30) > 3 * width(x)


def test_suggest_spreads_its_picks_over_rows_whose_class_is_in_the_balance():
    truth = 4 * RARE[0], np.zeros(1)
    model, (x, _, probs) = known.calibrated(truth, 300, 100), known.draw(truth, 2000, 2)
    picks = suggest(model, np.r_[x, np.repeat(x[:1], 500, 0)], 20)
    assert len(set(picks)) == 20 and np.sum(picks >= 2000) <= 3
    balance = np.ravel(probs * (1 - probs))
    assert balance[picks[picks < 2000]].mean() > 1.5 * balance.mean()


def test_a_regression_has_no_probabilities():
    calibrated_model = support.calibrated_copy()
    dist = calibrated_model(np.zeros((1, 3)))
    for ask in (dist.probs, dist.probability_interval, lambda: dist.select(0.9)):
        with pytest.raises(ValueError, match="is for classifiers"):
            ask()
