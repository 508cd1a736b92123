"""Estimated sets, `accept` and `select`, and what `audit` makes of them."""

import json
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special
from sklearn import metrics

from keras_nnip import UncertaintyWarning, attach, audit, calibrate, conformalize, update
from keras_nnip._conformal import learn_then_test
from keras_nnip._conformal.histogram import Histogram
from tests import support
from tests.classes import known
from tests.classes.known import RARE, THREE
from tests.monitoring.test_page import Page

pytestmark = pytest.mark.filterwarnings(
    "error::keras_nnip.UncertaintyWarning", "ignore:The held-out rows cannot show"
)
LOANS = 2 * RARE[0], np.array([-3.5])


def _guaranteed(truth, **distortion):
    model = known.calibrated(truth, **distortion)
    conformalize(model, *known.draw(truth, 5000, 3)[:2], batch_size=5000)
    return model


loans = support.restoring(lambda: _guaranteed(LOANS, bias=np.log(9)))


@pytest.mark.parametrize("truth", [RARE, THREE])
@pytest.mark.parametrize("validation_rows", [0, 1000])
def test_estimated_sets_hold_near_their_level(truth, validation_rows):
    x, y, _ = known.draw(truth, 20_000, 2)
    dist = known.calibrated(truth, 2000, validation_rows, factor=2)(x)
    for level, within in ((0.7, 0.03), (0.9, 0.02), (0.99, 0.006)):
        covered = dist.prediction_set(level).numpy()[range(len(y)), y]
        assert covered.mean() == pytest.approx(level, abs=within)
    some, filled = (dist.prediction_set(0.5, allow_empty=flag).numpy() for flag in (True, False))
    empty, likeliest = ~some.any(1), np.argmax(dist._logits("test")[1], 1)
    assert empty.any() and np.array_equal(some[~empty], filled[~empty])
    np.testing.assert_array_equal(filled[empty], np.eye(filled.shape[1])[likeliest[empty]])


def test_rows_that_may_be_memorised_set_no_threshold():
    dist = known.calibrated(THREE, 300, 0, spare_units=100)(known.draw(THREE, 500, 2)[0])
    probs, sets = dist.probs().numpy(), dist.prediction_set(0.9).numpy()
    mass = np.sum(probs * sets, 1)
    assert np.all(mass >= 0.9 - 1e-6) and np.all(mass - np.where(sets, probs, 1).min(1) < 0.9)


@pytest.mark.parametrize("rate, precision, least_share", [(0.08, 0.5, 0.75), (0.4, 0.9, 0.75)])
def test_select_misses_its_precision_in_at_most_a_tenth_of_the_splits(rate, precision, least_share):
    """Doubt is uniform, and a row has the class with the chance `exp(-(doubt / rate)³)`."""
    rng, limits, grid = np.random.default_rng(0), [], np.linspace(1e-4, 1, 10_000)
    for doubt, chance in rng.random((200, 2, 5000)):
        tally = Histogram()
        tally.add(chance > np.exp(-((doubt / rate) ** 3)), doubt, 1.0)
        table = learn_then_test.thresholds(tally, np.array([rate]), 20)
        limits += [float(table.at(0, precision, 0))]
    best = grid[np.cumsum(np.exp(-((grid / rate) ** 3))) >= precision * np.arange(1, 10_001)].max()
    assert np.mean(np.array(limits) > best) <= 0.1 and np.mean(limits) > least_share * best


def test_select_keeps_its_precisions_and_accept_takes_no_likely_mistake(loans):
    x, y, _ = known.draw(LOANS, 40_000, 2)
    dist = loans(x)
    approve, decline = dist.select(0.98).numpy()[:, 0], dist.select(0.6).numpy()[:, 1]
    assert np.mean(y[approve] == 0) > 0.977 and approve.mean() > 0.6
    assert np.mean(y[decline] == 1) > 0.59 and decline.mean() > 0.08
    guess, probs = np.asarray(dist)[:, 0] > 0.5, dist.probs().numpy()[:, 0]
    doubted = np.where(guess, probs, 1 - probs) < 0.5
    assert doubted.mean() > 0.1 and np.array_equal(dist.accept(0.2)[doubted], 0 * y[doubted])
    compiled = tf.function(lambda d: d.select(0.6), jit_compile=True)(dist)
    assert np.mean(compiled[:, 1] != decline) < 1e-3
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dist[:9])).select(0.6), compiled[:9])


def test_rows_far_on_the_rare_classs_side_are_never_approved(loans):
    x = known.draw(LOANS, 200, 2)[0]
    for far in (4, 6, 10, 100, 1e4):
        x[:, 0] = far
        assert np.min(loans(x).probs()) > 0.5 and not np.any(loans(x).select(0.98)[:, 0])


def test_the_audit_counts_each_sequence_once_as_the_promise_does():
    def draw(rows, seed):
        """Short sequences have their sign as the label, and long ones only half the time."""
        rng = np.random.default_rng(seed)
        x, long = rng.normal(size=(rows, 20, 1)).astype("float32"), rng.random((rows, 1, 1)) < 0.1
        y = np.where(long & (rng.random(x.shape) < 0.5), x < 0, x > 0)
        return x * (long | (np.arange(20) < 2)[:, None]), y

    model = keras.Sequential([keras.Input((20, 1)), layers.Masking(), layers.Dense(1, "sigmoid")])
    model.set_weights([np.ones((1, 1)), np.zeros(1)])
    model = attach(model, num_points=8)
    calibrate(model, *draw(500, 0))
    conformalize(model, *draw(1000, 1))
    result = audit(model, *draw(1000, 2), errors=0.1, precisions=0.9)
    assert result.decisions["accept_10"]["right"] > 0.93 and "promised" not in str(result)


def test_select_says_what_it_lacks(loans):
    x, y, _ = known.draw(LOANS, 100, 2)
    with pytest.warns(UncertaintyWarning, match="0.999 for class.* 1, so no row is marked"):
        assert not np.any(loans(x).select(0.999)[:, 1])
    with pytest.raises(ValueError, match="precision"):
        loans(x).select(80)
    with pytest.warns(UncertaintyWarning, match="ended the guarantee"):
        update(loans, x, y)
    for ask in (lambda: loans(x).select(0.6), lambda: audit(loans, x, precisions=0.6)):
        with pytest.raises(RuntimeError, match="conformalize"):
            ask()
    with pytest.raises(ValueError, match="conformalize"):
        audit(loans, x, by_class=True)
    assert "seen these rows before" in Page(audit(loans, x[y == 0], y[y == 0], level=0.5)).text


@pytest.mark.parametrize("classes", [40, 129])
def test_select_serves_many_classes_up_to_its_limit(classes):
    truth = 2 * np.random.default_rng(0).normal(size=(8, classes)) * 3, np.zeros(classes)
    model, (x, y, _) = _guaranteed(truth, rows=500), known.draw(truth, 10_000, 2)
    if classes > 128:
        with pytest.raises(ValueError, match="up to 128 classes"):
            model(x[:2]).select(0.7)
        return
    with pytest.warns(UncertaintyWarning, match="no row is marked"):
        marks = model(x).select(0.7).numpy()
    right, marked = np.sum(marks & (y[:, None] == np.arange(classes)), 0), marks.sum(0)
    assert marked.sum() > 0.8 * len(x) and np.mean(right < 0.68 * marked) <= 0.1


def test_select_and_audit_serve_several_labels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(14_000, 3)).astype("float32")
    y = (rng.random(x.shape) < special.expit(3 * x - 1)).astype("float32")
    network = keras.Sequential([keras.Input((3,)), layers.Dense(3, "sigmoid")])
    network.set_weights([np.eye(3), np.zeros(3)])
    model, new = attach(network, num_points=8), slice(4000, None)
    calibrate(model, x[:1000], y[:1000])
    conformalize(model, x[1000:4000], y[1000:4000])
    marks, result = model(x[new]).select(0.8).numpy(), audit(model, x[new], y[new], precisions=0.8)
    precisions = np.sum(marks * y[new], 0) / marks.sum(0)
    assert precisions.min() > 0.79 and marks.mean() > 0.3
    np.testing.assert_allclose(result.decisions["select_80"]["right"], precisions, 1e-3)
    assert result.observed == pytest.approx({"accuracy": np.mean((x[new] > 0) == y[new])})
    assert result.expected == pytest.approx(result.observed, abs=0.02)


def test_the_audit_has_the_figures_of_what_ships(loans):
    x, y, _ = known.draw(LOANS, 6000, 2)
    asked = {"by_class": True, "errors": [0.05], "precisions": [0.6, 0.999]}
    dist, result, blind = loans(x), audit(loans, x, y, **asked), audit(loans, x, **asked)
    guess, covered = (
        np.ravel(dist) > 0.5,
        dist.prediction_set(by_class=True).numpy()[range(6000), y],
    )
    assert result.classes == pytest.approx({c: covered[y == c].mean() for c in (0, 1)}, abs=1e-3)
    accepted, marks = dist.accept(0.05).numpy(), dist.select(0.6).numpy()
    accept = {"taken": accepted.mean(), "right": np.mean((guess == y)[accepted])}
    assert result.decisions["accept_5"] == pytest.approx(accept, abs=1e-3)
    right = [np.mean(y[marks[:, c]] == c) for c in (0, 1)]
    assert result.decisions["select_60"]["right"] == pytest.approx(right, abs=1e-3)
    assert result.decisions["select_99_9"]["right"][1] is None
    scores = {name: getattr(metrics, f"{name}_score")(y, guess) for name in result.expected}
    auc = metrics.roc_auc_score(y, np.ravel(dist.mean()))
    assert result.observed == pytest.approx(scores | {"auc": auc}, abs=1e-4)
    assert blind.expected == result.expected == pytest.approx(scores, abs=0.04)
    assert blind.observed is None and not blind.classes
    assert blind.decisions["accept_5"] == {
        "taken": result.decisions["accept_5"]["taken"],
        "right": None,
    }
    json.dumps([result.to_dict(), blind.to_dict()], allow_nan=False)
    text, (_, wrongly), (missed, found) = Page(result).text, *metrics.confusion_matrix(y, guess)
    assert all(f"{count:,}" in text for count in (wrongly, missed, found))
    assert (
        "select_60 for class 1" in text
        and "takes no rows" in text
        and "Expected" in Page(blind).text
    )
    assert all(warning.startswith("select_99_9 takes no") for warning in result.warnings)


def test_the_verdict_names_a_class_or_a_decision_that_falls_short(loans):
    x, y, _ = known.draw(LOANS, 6000, 2)
    overall = audit(loans, x, y)
    assert overall.coverage > 0.88 and overall.classes[1] < 0.6 and "by_class=True" in str(overall)
    assert "did not hold in 1 of 2 classes (class 1)" in Page(overall).text
    worse = audit(loans, x, y | (np.arange(6000) % 20 == 0), precisions=0.98)
    assert "select_98 for class 0 was right on only" in str(worse)
    assert "decisions (select_98 for class 0)" in Page(worse).text


def test_labels_are_never_advised_or_judged_as_groups(loans):
    (x, y, _), held_out = known.draw(LOANS, 3000, 2), known.draw(LOANS, 3000, 3)[:2]
    plain = audit(loans, x, y, by=y)
    assert "by_class" in str(plain) and "group" not in str(plain)
    with pytest.warns(UncertaintyWarning, match="give the labels away"):
        conformalize(loans, *held_out, groups=held_out[1])
    result = audit(loans, x, y, by=y)
    assert result.segments[1].coverage < 0.6 and "did not hold" in Page(result).text


def test_the_expected_accuracy_follows_a_shift_of_the_inputs():
    model, (x, y, probs) = known.calibrated(THREE, factor=3), known.draw(THREE, 20_000, 2)
    found = [audit(model, x[rows], y[rows]) for rows in (probs.max(1) < 0.6, probs.max(1) > 0.8)]
    for each in found:
        assert each.expected == pytest.approx(each.observed, abs=0.025)
    assert found[0].observed["accuracy"] < found[1].observed["accuracy"] - 0.3


def test_a_regression_has_no_decisions_to_audit():
    calibrated_model = support.calibrated_copy()
    for asked in ({"by_class": True}, {"errors": [0.05]}, {"precisions": [0.8]}):
        with pytest.raises(ValueError, match="classifier"):
            audit(calibrated_model, np.zeros((5, 3)), **asked)
