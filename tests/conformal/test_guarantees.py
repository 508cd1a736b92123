"""`conformalize` and the decisions, through the public interface."""

import pickle
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special, stats

from keras_nnip import UncertaintyWarning, calibrate, conformalize, report, track, update
from tests import support

pytestmark = pytest.mark.filterwarnings("error::keras_nnip.UncertaintyWarning")


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UncertaintyWarning)
        return function(*args, **kwargs)


def inside(y, interval):
    low, high = map(np.asarray, interval)
    return (low <= y.reshape(low.shape)) & (y.reshape(low.shape) <= high)


def rank(level, n):
    return int(np.ceil(round(level * (n + 1), 9)))


def labelled(model, rows, seed):
    """Labels drawn from a sharper version of the network."""
    x = support.table(rows, seed=seed)[0]
    noise = np.random.default_rng(seed + 100).gumbel(size=(rows, 3))
    return x, np.argmax(20 * np.asarray(model(x)) + noise, 1)


def _classifier():
    model = support.mlp(layers.Dense(3), support.head(likelihood="categorical"))
    calibrate(model, *labelled(model, 200, 0), validation_data=labelled(model, 200, 9))
    return model


model = support.restoring(support.calibrated)
classifier = support.restoring(_classifier)
X, Y = support.table(999, seed=1)
NEW = support.table(50, seed=2)[0]


def test_without_conformalize_the_interval_is_the_predictive_one(model):
    dist = model(NEW)
    quantile = dist.predictive().quantile
    np.testing.assert_allclose(dist.interval(0.8), [quantile(0.1), quantile(0.9)], atol=1e-4)
    low, high = dist.interval(0.8, side="upper")
    np.testing.assert_allclose(high, quantile(0.8), atol=1e-4)
    assert np.all(low == -np.inf) and np.all(dist.interval(side="lower")[1] == np.inf)
    assert (report(model).guarantee, report(model).conformal_rows) == (None, 0)


def test_intervals_are_those_of_textbook_split_conformal(model):
    before = model(NEW)
    summary = conformalize(model, X, Y)
    assert (summary.guarantee, summary.conformal_rows) == ("conformal", 999)
    dist, held_out = model(NEW), model(X)
    cdf = np.sort(held_out.predictive().cdf(Y).numpy().ravel().astype(float))
    for level in (0.5, 0.777, 0.9, 0.99):
        k = rank(level, 999)
        tail = np.sort(np.minimum(cdf, 1 - cdf))[-k]
        wanted = [dist.predictive().quantile(p) for p in (tail, 1 - tail)]
        np.testing.assert_allclose(dist.interval(level), wanted, atol=2e-3)
        for side in ("both", "upper", "lower"):
            assert k <= inside(Y, held_out.interval(level, side=side)).sum() <= k + 1
    assert not np.allclose(before.interval(0.5), dist.interval(0.5))  # it is a snapshot
    np.testing.assert_allclose(dist[:, 0].interval(), np.array(dist.interval())[..., 0], 1e-5)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(dist)).interval(), dist.interval())


@pytest.mark.parametrize("settings", [{"bounds": (0, None)}, {"likelihood": "poisson"}])
def test_ties_copies_and_point_masses_are_covered(settings, untraced):
    model, rng = support.compiled(**settings), np.random.default_rng(0)
    kinds = support.table(4, seed=5)[0]
    x, y = kinds[rng.integers(4, size=400)], rng.poisson(0.7, 400).astype("float32")
    quietly(calibrate, model, X[:200], rng.poisson(0.7, 200))
    assert conformalize(model, x, y, batch_size=170).conformal_rows == 400
    dist = model(x)
    for level in (0.3, 0.5, 0.9, 0.99):
        for side in ("both", "upper", "lower"):
            assert inside(y, dist.interval(level, side=side)).sum() >= rank(level, 400)
        assert np.mean(dist.p_value() <= 1 - level) <= 1 - level
    with pytest.warns(UncertaintyWarning, match="999 held-out rows"):
        low, high = dist.interval(0.999)
    assert np.all(low == 0) and np.all(high == np.inf)


@pytest.mark.parametrize("names", [["north", "søuth", ""], [-5, 2**60, 2**60 + 1]])
def test_each_group_has_its_own_guarantee(model, names, untraced):
    number = np.arange(999) % 3
    groups, y = np.array(names)[number], Y + 3 * (number == 2)
    conformalize(model, X, y, groups=groups)
    dist = model(X)
    covered = inside(y, dist.interval(0.9, groups=list(groups)))
    assert [covered[number == g].sum() for g in range(3)] == 3 * [rank(0.9, 333)]
    assert inside(y, dist.interval(0.9)).sum() == rank(0.9, 999)
    with pytest.warns(UncertaintyWarning, match="at least 9 held-out rows in each group"):
        low, high = dist[:2].interval(groups=[names[0], names[1] * 3])
    assert np.isfinite(low[0]) and low[1] == -np.inf and high[1] == np.inf
    in_graph = tf.function(lambda d, g: d.interval(groups=g))
    np.testing.assert_allclose(
        in_graph(dist, tf.constant(groups)), dist.interval(groups=groups), atol=1e-5
    )


def test_a_level_needs_just_the_rows_that_the_theorem_does(model, untraced):
    conformalize(model, X[:9], Y[:9])
    assert np.isfinite(model(NEW).interval(np.float32(0.9))).all()
    with pytest.warns(
        UncertaintyWarning, match="at least 19 held-out rows, and `conformalize` had 9"
    ):
        assert np.isinf(model(NEW).interval(0.95)).all()


def test_p_values_count_the_held_out_rows(model, untraced):
    estimate = model(X).p_value().numpy()
    assert np.mean(estimate <= 0.1) < 0.2 and estimate.min() > 0
    conformalize(model, X[:99], Y[:99])
    interval = model(NEW).interval()
    assert conformalize(model, X).conformal_rows == 99
    dist = model(NEW)
    ratios, found = model(X).novelty().numpy().T / dist.novelty().numpy(), dist.p_value()[:, 0]
    # Where held-out rows tie, their margin takes in a row that is up to 1% more novel.
    exact, most = ((1 + np.sum(ratios >= least, 1)) / 1000 for least in (1, 0.99))
    assert np.all((found >= exact - 1e-6) & (found <= most + 1e-6))
    assert np.isclose(found, exact, atol=1e-6).mean() > 0.8
    np.testing.assert_array_equal(dist.interval(), interval)
    assert model(NEW[:1] * np.nan).p_value() == 0


def test_an_estimated_p_value_ties_with_the_copies_of_its_input():
    model, kinds, which = support.compiled(), support.table(12)[0], np.arange(900) % 12
    quietly(calibrate, model, kinds[which], Y[:900], validation_data=(kinds[which], Y[99:]))
    dist = model(kinds)
    at_least_as_novel = 900 / 12 * stats.rankdata(-dist.novelty()[:, 0])
    excess = dist.p_value()[:, 0] - (1 + at_least_as_novel) / 901
    # Two inputs that are all but equally novel tie with each other too, which raises a p-value.
    assert np.min(excess) > -1e-6 and np.median(excess) < 1e-6


def test_a_traced_function_follows_later_calls(model, untraced):
    groups = np.arange(50) % 2

    def decide(dist, groups):
        return *dist.interval(0.8, groups=groups), dist.p_value(), *dist.total().interval(0.8)

    traced = support.in_graph(lambda x: decide(model(x), groups))
    xla = tf.function(decide, jit_compile=True)
    for found in (
        xla(model(NEW), groups),
        *([traced(NEW)] if support.BACKEND == "tensorflow" else []),
    ):
        assert np.isinf(found[:2]).all()  # A graph cannot refuse the groups.
        np.testing.assert_allclose(found[2], model(NEW).p_value(), 2e-3, 5e-3)
    for change in (
        lambda: quietly(conformalize, model, X, Y * 2, groups=np.arange(999) % 2),
        lambda: quietly(track, model, X, Y),
    ):
        change()
        dist = model(NEW)
        for found in (traced(NEW), xla(dist, groups)):
            np.testing.assert_allclose(found, decide(dist, groups), 2e-3, 5e-3)


def test_it_is_saved_and_ends_with_a_warning(model, untraced, tmp_path):
    groups = np.array(["a", "b", "c"])[np.arange(999) % 3]
    with pytest.warns(UncertaintyWarning, match="Most targets"):
        conformalize(model, X, Y * 2, groups=groups)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert report(loaded).conformal_rows == 999
    np.testing.assert_array_equal(*(m(X).interval(groups=groups) for m in (model, loaded)))
    with pytest.warns(UncertaintyWarning, match="`update` has ended the guarantee"):
        update(model, X[:1], Y[:1])
    with pytest.warns(UncertaintyWarning) as caught:
        calibrate(loaded, *support.table())
    assert any("`calibrate` has ended" in str(each.message) for each in caught)
    assert report(model).guarantee is report(loaded).guarantee is None


def test_a_stream_gives_what_arrays_do_and_weights_only_mask(model, untraced):
    groups, weight = np.arange(999) % 2, (np.arange(999) % 5).astype("float32")
    conformalize(model, X[weight > 0], Y[weight > 0], groups=groups[weight > 0])
    wanted = model(NEW).interval(groups=groups[:50])
    stream = tf.data.Dataset.from_tensor_slices((X, Y, weight)).batch(400)
    with pytest.warns(UncertaintyWarning, match="every row counts once"):
        conformalize(model, stream, groups=groups)
    np.testing.assert_allclose(model(NEW).interval(groups=groups[:50]), wanted, atol=1e-4)
    for wrong in (groups[:-1], np.r_[groups, 0]):
        with pytest.raises(ValueError, match="one label for each"):
            quietly(conformalize, model, stream, groups=wrong)


def test_bad_arguments_are_clear_errors_that_change_nothing(model, classifier, untraced):
    conformalize(model, X, Y)
    before, dist = model.get_weights(), model(NEW)
    for message, call in [
        *(("between 0 and 1", lambda v=v: dist.interval(v)) for v in (0, 1, 90, np.nan, "0.9")),
        ("between 0 and 1", lambda: track(model, X, Y, level=90)),
        ("`side` must be", lambda: dist.interval(side="left")),
        ("each of the 50 rows", lambda: dist.interval(groups=["a"])),
        ("each of the 999 rows", lambda: conformalize(model, X, Y, groups=[1, 2])),
        ("all integers or all strings", lambda: conformalize(model, X, Y, groups=Y)),
        ("none missing", lambda: conformalize(model, X[:2], Y[:2], groups=["a", None])),
        ("stored as one", lambda: conformalize(model, X[:2], Y[:2], groups=[0, 2**52 - 47])),
        ("has no groups", lambda: conformalize(model, X, groups=np.zeros(999, int))),
        ("room for 1,024", lambda: conformalize(model, *support.table(1025), groups=range(1025))),
        ("no known target", lambda: conformalize(model, X, Y * np.nan)),
        ("NaN or infinity", lambda: track(model, X * np.nan, Y)),
        ("no rows", lambda: conformalize(model, X[:0], Y[:0])),
        ("needs outcomes", lambda: track(model, X)),
        ("for classifiers", dist.prediction_set),
        ("for regression", classifier(NEW).interval),
        ("for regression", lambda: track(classifier, X, Y)),
        ("all the classes", classifier(NEW)[:, :2].prediction_set),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    support.assert_same_weights(model, before)


def test_sets_are_those_of_a_threshold_on_the_probability(classifier):
    x, y = labelled(classifier, 999, 1)
    groups = np.arange(999) % 2
    conformalize(classifier, x, np.eye(3)[y], groups=groups)
    dist = classifier(x)
    probs = special.softmax(dist.predictive().logits_parameter().numpy().astype(float), 1)
    for level in (0.5, 0.9, 0.99):
        least = np.sort(probs[np.arange(999), y])[-rank(level, 999)]
        assert np.sum(dist.prediction_set(level).numpy() != (probs >= least)) <= 1
    covered = dist.prediction_set(0.8, groups=groups, by_class=True).numpy()[np.arange(999), y]
    for cell in ((y == c) & (groups == g) for c in range(3) for g in range(2)):
        assert covered[cell].sum() == rank(0.8, cell.sum())
    with pytest.warns(UncertaintyWarning, match="9,999 held-out rows"):
        assert np.all(dist.prediction_set(0.9999))


def test_accept_needs_conformalize_and_enough_rows(classifier, untraced):
    with pytest.raises(RuntimeError, match="conformalize"):
        classifier(NEW).accept()
    sure = X[np.max(classifier(X).probs(), 1) > 0.7]
    guesses = np.argmax(classifier(sure), 1)
    conformalize(classifier, sure[:45], guesses[:45])
    assert np.all(classifier(sure[:45]).accept(0.05))
    conformalize(classifier, sure[:44], guesses[:44])
    with pytest.warns(UncertaintyWarning, match="at least 45"):
        assert not np.any(classifier(X).accept(0.05))
    conformalize(classifier, *labelled(classifier, 2000, 1))
    x, y = labelled(classifier, 8000, 2)
    dist = classifier(x)
    accepted, wrong = dist.accept(0.03).numpy(), np.argmax(dist, 1) != y
    assert wrong[accepted].mean() < 0.035 < wrong.mean() and accepted.mean() > 0.3
    traced = tf.function(
        lambda d: (d.accept(0.03), d.prediction_set(by_class=True)), jit_compile=True
    )(dist)
    assert np.mean(traced[0] != accepted) < 1e-3
    assert np.mean(traced[1] != dist.prediction_set(by_class=True)) < 1e-3


def test_several_heads_of_different_kinds(untraced):
    start = keras.Input((3,))
    hidden = layers.Dense(8, "relu")(start)
    outputs = {
        name: support.head(name=name)(layers.Dense(1, activation)(hidden))
        for name, activation in [("a", None), ("b", "sigmoid")]
    }
    outputs["c"] = support.head(2, likelihood="bernoulli", name="c")(hidden)
    model = keras.Model(start, outputs)

    def targets(x, y):
        return {"a": y, "b": 1.0 * (y > 0), "c": 1.0 * (x[:, :2] > 0)}

    quietly(calibrate, model, support.table()[0], targets(*support.table()))
    summary = conformalize(model, X, targets(X, Y))
    assert [summary[name].guarantee for name in "abc"] == 3 * ["conformal"]
    dist = model(X)
    assert inside(Y, dist["a"].interval()).sum() == 900
    sets = dist["b"].prediction_set().numpy()
    assert sets.shape == (999, 2) and sets[np.arange(999), 1 * (Y > 0)].sum() == 900
    np.testing.assert_array_equal(dist["b"][:, 0].prediction_set(), sets)
    assert dist["c"].prediction_set().shape == (999, 2)


def test_a_sequence_counts_once_and_padding_not_at_all():
    rng = np.random.default_rng(0)
    model = keras.Sequential(
        [keras.Input((6, 2)), layers.Masking(), layers.Dense(8, "relu"), support.head()]
    )
    real = np.arange(6) < rng.integers(1, 7, (139, 1))
    x = (rng.normal(size=(139, 6, 2)) * real[..., None]).astype("float32")
    y = np.where(real, stats.t(3).rvs((139, 6), rng), np.nan).astype("float32")
    quietly(calibrate, model, x[:100], np.nan_to_num(y[:100]))
    x, y, real = x[100:], y[100:], real[100:]
    assert conformalize(model, x, y, groups=np.zeros(39, int)).conformal_rows == 39
    covered = inside(y, model(x).interval(0.9, groups=np.zeros(39, int)))[..., 0]
    assert 36 - 1e-6 <= min(np.sum(covered.sum(1) / real.sum(1)), 39 * covered[real].mean()) < 37
    with pytest.warns(UncertaintyWarning, match="99 held-out rows"):
        model(x).interval(0.99)
