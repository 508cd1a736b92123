"""`prediction_set` of multi-label models, against conformal risk control by brute force."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

from keras_nnip import UncertaintyWarning, attach, audit, calibrate, conformalize, predict
from tests import support
from tests.conformal.test_guarantees import quietly, rank

pytestmark = pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning")


def tagged(model, rows, seed):
    """Labels from the network's own chances. Some rows have none."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, *model.inputs[0].shape[1:])).astype("float32")
    chances = np.asarray(model(x))
    return x, (rng.random(chances.shape) < chances).astype("float32")


def _tagger(shape=(3,), first=()):
    last = layers.Dense(4, "sigmoid", bias_initializer=keras.initializers.Constant(-1.5))
    network = keras.Sequential([keras.Input(shape), *first, layers.Dense(8, "relu"), last])
    last.kernel.assign(3 * last.kernel)
    model = attach(network, num_points=8)
    calibrate(model, *tagged(model, 100, 0), validation_data=tagged(model, 100, 1))
    return model


model = support.restoring(_tagger)
segmenter = support.restoring(lambda: _tagger((3, 3, 2), [layers.Conv2D(4, 2, padding="same")]))


def recalls(y, sets):
    true, found = (np.reshape(each, (len(y), -1)).sum(1) for each in (y, y * np.asarray(sets)))
    return found[true > 0].astype(float) / true[true > 0]


def risk_controlled(logits, y, level):
    """The sets of the highest threshold at which `(Σ loss + 1) / (n + 1) ≤ 1 - level`."""
    for threshold in np.sort(logits[y > 0])[::-1]:
        losses = 1 - recalls(y, logits >= threshold)
        if (losses.sum() + 1) / (len(losses) + 1) <= 1 - level + 1e-9:
            return logits >= threshold


@pytest.mark.parametrize("fixture", ["model", "segmenter"])
def test_sets_are_those_of_conformal_risk_control(fixture, request, untraced):
    model = request.getfixturevalue(fixture)
    x, y = tagged(model, 500 if fixture == "model" else 100, 2)
    y[:10] = 0
    summary = conformalize(model, x, y, batch_size=64)
    assert (summary.guarantee, summary.conformal_rows) == ("conformal", len(recalls(y, y)))
    dist = model(x)
    for level in (0.5, 0.9, 0.97):
        wanted = risk_controlled(dist.predictive().logits.numpy(), y, level)
        assert np.sum(dist.prediction_set(level).numpy() != wanted) <= 1
    x, y = tagged(model, 4000, 3)
    found = recalls(y, model(x).prediction_set()).mean()
    assert 0.86 < found < 0.94 and audit(model, x, y).coverage == pytest.approx(found, abs=3e-3)


def test_recall_holds_for_each_label_and_group(model):
    (x, y), groups = tagged(model, 900, 2), np.arange(900) % 2
    conformalize(model, x, y, groups=groups)
    dist = predict(model, x)
    each, by_group = (dist.prediction_set(0.8, groups=groups, by_class=b) for b in (True, False))
    for rows in (groups == 0, groups == 1):
        found = recalls(y[rows], by_group[rows])
        assert 0 <= found.sum() - 0.8 * (len(found) + 1) + 1e-6 <= 1
        wanted = [rank(0.8, count) for count in y[rows].sum(0).astype(int)]
        assert np.sum(y[rows] * each.numpy()[rows], 0).tolist() == wanted
    traced = tf.function(lambda d: d.prediction_set(0.8, groups=groups), jit_compile=True)
    assert np.sum(traced(dist) != by_group) <= 1
    conformalize(model, x, y * [1, 1, 1, 0])
    with pytest.warns(UncertaintyWarning, match="in every set"):
        assert np.all(model(x).prediction_set(by_class=True)[:, 3])


@pytest.mark.parametrize("fixture", ["model", "segmenter"])
def test_the_estimate_is_near_its_level_or_else_has_the_expected_share(fixture, request):
    model = request.getfixturevalue(fixture)
    x, y = tagged(model, 2000, 2)
    assert recalls(y, model(x).prediction_set()).mean() == pytest.approx(0.9, abs=0.05)
    calibrate(model, x[:100])  # No labels, and so no threshold.
    dist = model(tagged(model, 50, 2)[0])
    probs = special.expit(dist.predictive().logits.numpy().astype(float)).reshape(50, -1)
    probs, sets = probs / probs.sum(1, keepdims=True), np.reshape(dist.prediction_set(), (50, -1))
    mass = np.sum(probs * sets, 1)
    assert np.all(mass >= 0.9 - 1e-6) and np.all(mass - np.where(sets, probs, 1).min(1) < 0.9)
    np.testing.assert_array_equal(dist[3].prediction_set(), dist.prediction_set()[3])


def test_without_true_labels_the_sets_say_that_they_are_estimates(model, untraced):
    x, y = tagged(model, 50, 2)
    estimate = model(x).prediction_set()
    assert quietly(audit, model, x, y).coverage == pytest.approx(recalls(y, estimate).mean())
    with pytest.raises(ValueError, match=r"No row .* has a true label"):
        conformalize(model, x, 0 * y)
    assert conformalize(model, x).guarantee is None
    with pytest.warns(UncertaintyWarning, match="sets are estimates"):
        np.testing.assert_array_equal(model(x).prediction_set(), estimate)
    with pytest.raises(ValueError, match="multi-label"):
        model(x).accept()
