"""`keras_nnip.sklearn`. `python -m tests.api.test_sklearn` runs all of scikit-learn's checks."""

import copy
import importlib
import pickle
import sys
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import keras_nnip
from keras_nnip.sklearn import Classifier, Regressor
from tests import support

HEAD = {"num_points": support.POINTS}


def network(X, y, loss="mse", activation=None, outputs=None, seen=None):
    if seen is not None:
        seen.append(X)
    seeded = {"kernel_initializer": keras.initializers.GlorotUniform(0)}
    hidden = keras.layers.Dense(16, "relu", **seeded)
    last = keras.layers.Dense(outputs or y.shape[1], activation, **seeded)
    model = keras.Sequential([keras.Input(X.shape[1:]), hidden, last])
    # A few eager steps cost less than a trace.
    model.compile(keras.optimizers.Adam(0.1), loss, run_eagerly=True)
    return model


def quartic(target, prediction):
    return keras.ops.mean((target - prediction) ** 4, -1)


def regressor(epochs=1, **more):
    fit = {"epochs": epochs, "batch_size": 1000, "validation_freq": epochs}
    return Regressor(network, **{"fit_kwargs": fit, "head_kwargs": HEAD, "random_state": 0, **more})


def classifier(epochs=1, **model_kwargs):
    model_kwargs = {"loss": "categorical_crossentropy", "activation": "softmax", **model_kwargs}
    return Classifier(**regressor(epochs).get_params() | {"model_kwargs": model_kwargs})


def test_a_regressor_answers_from_the_predictive_distribution_and_survives_pickle():
    x, y = support.table(900)
    x, stop = pd.DataFrame(x, columns=list("abc")), keras.callbacks.EarlyStopping()
    fitted = regressor(shuffle=False, validation_fraction=0.2, model_kwargs={"seen": []})
    fitted.fit_kwargs["callbacks"] = [stop]
    fitted.fit(x[:300], y[:300]).conformalize(x[300:600], y[300:600])
    np.testing.assert_array_equal(fitted.model_kwargs["seen"][0], x[:240])
    assert stop.model is None and "val_loss" in fitted.history_
    report = keras_nnip.report(fitted.model_)
    assert (report.rows, report.validation_rows, report.conformal_rows) == (240, 60, 300)
    predictive = keras_nnip.predict(fitted.model_, x).predictive()
    found = fitted.predict(x, return_std=True)
    np.testing.assert_allclose(found, [predictive.mean()[:, 0], predictive.stddev()[:, 0]], 1e-5)
    low, high = fitted.predict_interval(x[600:], 0.8)
    assert np.mean((low <= y[600:]) & (y[600:] <= high)) == pytest.approx(0.8, abs=0.08)
    assert (fitted.score_samples(x + 9) < np.median(fitted.score_samples(x))).all()
    assert fitted.model_.layers[-1]._state.notes()["columns"] == list("abc")
    np.testing.assert_array_equal(
        fitted.predict(x[list("bac")].rename(columns=str.upper)), found[0]
    )
    with pytest.raises(ValueError, match=r"lacks .*\['a'\], and has \['d'\]"):
        fitted.predict(x.rename(columns={"a": "d"}))
    for call in (fitted.conformalize, fitted.score):
        with pytest.raises(ValueError, match="different orders"):
            call(x[600:], pd.Series(y)[600:][::-1])
    loaded = pickle.loads(pickle.dumps(fitted))
    assert keras_nnip.report(loaded.model_) == report
    support.assert_same_weights(loaded.model_, fitted.model_.get_weights())
    fresh = clone(fitted)
    assert fresh.fit_kwargs.keys() == fitted.fit_kwargs.keys() and not hasattr(fresh, "model_")


@pytest.mark.parametrize(
    "labels, arguments",
    [
        (["low", "mid", "top"], {"loss": "sparse_categorical_crossentropy"}),
        (
            ["no", "no", "yes"],
            {"loss": "binary_crossentropy", "activation": "sigmoid", "outputs": 1},
        ),
    ],
)
def test_a_classifier_takes_strings_in_a_search_over_a_pipeline(labels, arguments):
    x, y = support.table(600, noise=0.05)
    x, y = 50 * x + 300, pd.Series(np.take(labels, np.digitize(y, [-0.4, 0.4])))
    pipeline = make_pipeline(StandardScaler(), classifier(8, **arguments))
    if len(set(labels)) == 2:
        grid, folds = {"classifier__validation_fraction": [0.3]}, ShuffleSplit(1, random_state=0)
        search = GridSearchCV(pipeline, grid, scoring="roc_auc", cv=folds, refit=False).fit(x, y)
        assert search.best_score_ > 0.9
        return
    fitted, x = pipeline.fit(x[:300], y[:300])[-1], pipeline[0].transform(x)
    assert fitted.classes_.tolist() == labels and fitted.score(x[300:], y[300:]) > 0.7
    np.testing.assert_allclose(fitted.predict_proba(x).sum(1), 1)
    sets = fitted.conformalize(x[300:], y[300:]).predict_set(x[300:], 0.9)
    assert 0.9 <= np.mean(sets[range(300), np.searchsorted(labels, y[300:])]) < 0.92
    with pytest.raises(ValueError, match=r"\['other'\] do not each name one"):
        fitted.conformalize(x[:2], ["low", "other"])


@pytest.mark.parametrize("labels", [[1, 2, 3], ["a", "b", "c"]])
def test_class_weight_is_keyed_by_label_and_a_failed_fit_changes_nothing(labels):
    x, y = support.table(90)[0], np.tile(labels, 30)
    fitted = classifier(5).fit(x, y, class_weight={labels[0]: 20.0})
    assert np.mean(fitted.model_(x), 0).argmax() == 0
    before = fitted.predict_proba(x)
    with pytest.raises(ValueError, match="not in class_weight"):
        fitted.fit(x[:, :2], np.arange(90) % 2 + 7, class_weight={0: 2.0})
    np.testing.assert_array_equal(fitted.predict_proba(x), before)
    assert fitted.classes_.tolist() == labels
    sets = fitted.predict_set(x, 0.6)[range(90), np.tile(range(3), 30)]
    for given in (y, pd.Series(y).astype(pd.CategoricalDtype(labels[::-1]))):
        assert keras_nnip.audit(fitted.model_, x, given, level=0.6).coverage == sets.mean()
    stream = tf.data.Dataset.from_tensors((x, y))
    assert keras_nnip.audit(fitted.model_, stream, level=0.6).coverage == sets.mean()


@support.about_tensorflow
def test_large_ids_keep_every_digit():
    def lookup(X, y):
        ids = keras.layers.IntegerLookup(vocabulary=np.unique(X).tolist(), output_mode="one_hot")
        model = keras.Sequential([keras.Input((1,), dtype="int64"), ids, keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=True)
        return model

    x, y = 100_000_001 + np.arange(120)[:, None] % 3, np.arange(120) % 3 + 0.1 * np.sin(range(120))
    fitted = regressor(10).set_params(model=lookup).fit(x.astype(float), y)
    assert fitted.score(x, y) > 0.9 and fitted.score(x.astype(float), y) > 0.9
    with pytest.raises(ValueError, match="masked array"):
        fitted.fit(x, np.ma.masked_greater(y, 2))


def _rare(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < 0.05
    return (rng.normal(size=(rows, 3)) + 0.8 * y[:, None]).astype("float32"), y


@pytest.mark.slow
def test_class_weight_acts_as_in_scikit_learn():
    (x, y), (new, truth) = _rare(3000, 0), _rare(4000, 1)
    ours = classifier(10).fit(x, y, class_weight="balanced").predict_proba(new)[:, 1]
    theirs = LogisticRegression(class_weight="balanced").fit(x, y).predict_proba(new)[:, 1]
    assert np.mean(np.abs(ours - theirs)) < 0.11 and np.mean(ours[truth] > 0.5) > 0.6


@pytest.mark.slow
def test_balanced_evens_out_the_weighted_classes():
    x, y = _rare(400, 0)
    weight = np.where(y, 1, 3.0)
    even = weight * np.where(y, 1 / weight[y].sum(), 1 / weight[~y].sum()) * weight.sum() / 2
    found = classifier(3).fit(x, y, weight, class_weight="balanced", shuffle=False)
    wanted = classifier(3).fit(x, y, even, shuffle=False)
    np.testing.assert_allclose(found.predict_proba(x), wanted.predict_proba(x), atol=1e-4)


@pytest.mark.slow
def test_class_weight_multiplies_sample_weight():
    (x, y), weight = _rare(400, 0), np.resize([1.0, 2.0, 0.0], 400)
    # Shuffling would change only the order of a sum.
    both = classifier(3).fit(x, y, weight, class_weight={True: 9.0}, shuffle=False)
    product = classifier(3).fit(x, y, weight * np.where(y, 9, 1), shuffle=False)
    np.testing.assert_allclose(both.predict_proba(x), product.predict_proba(x), atol=1e-4)


@pytest.mark.parametrize("make", [regressor, classifier])
def test_the_users_own_validation_rows(make):
    x, y = support.table(150)
    y, estimator = np.where(y > 0, "up", "down") if make is classifier else y, make()
    estimator.model_kwargs = (estimator.model_kwargs or {}) | {"seen": (seen := [])}
    estimator.fit(x[:100], y[:100], X_val=x[100:], y_val=y[100:])
    report = keras_nnip.report(estimator.model_)
    assert (report.rows, report.validation_rows) == (100, 50) and "val_loss" in estimator.history_
    np.testing.assert_array_equal(seen[0], x[:100])
    for given, words in [
        ({"X_val": x}, "both"),
        ({"X_val": x, "y_val": y[:9]}, "each of the 150 rows"),
        ({"X_val": x[:, :2], "y_val": y}, "features"),
    ]:
        with pytest.raises(ValueError, match=words):
            estimator.fit(x, y, **given)
    if make is classifier:
        with pytest.raises(ValueError, match="does not reach"):
            estimator.fit(x, y, np.arange(150), X_val=x, y_val=y)
    assert keras_nnip.report(copy.copy(estimator).model_) == report


def test_unshuffled_rows_are_refused_if_they_are_sorted_by_class():
    estimator, rng = classifier().set_params(shuffle=False), np.random.default_rng(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for sizes, words in [([50, 50], "validation rows have no 0"), ([90, 10], "training.* 1")]:
            with pytest.raises(ValueError, match=f"sorted by class.*{words}"):
                estimator.fit(support.table(100)[0], np.repeat([0, 1], sizes))
        estimator.classes_ = np.arange(4)
        for _ in range(50):
            estimator._split(rng.permutation(np.repeat(range(4), [1, 5, 20, 100])))


@pytest.mark.slow
def test_the_users_own_loss_metric_and_layer_survive_pickle_in_another_process(tmp_path):
    def squared(target, prediction):
        return keras.ops.mean(keras.ops.square(target - prediction), -1)

    def largest(target, prediction):
        return keras.ops.max(keras.ops.abs(target - prediction), -1)

    class Halved(keras.Layer):
        def call(self, x):
            return x / 2

    def build(X, y):
        model = support.mlp(Halved(), keras.layers.Dense(8, "relu"), keras.layers.Dense(1))
        model.compile("adam", squared, metrics=[largest, quartic])
        return model

    x, y = support.table()
    fitted = Regressor(build, head_kwargs=HEAD).fit(x, y).set_params(model=network)
    np.testing.assert_array_equal(copy.deepcopy(fitted).predict(x), fitted.predict(x))
    scores = fitted.model_.evaluate(x, y, verbose=0)
    (tmp_path / "kept").write_bytes(pickle.dumps((fitted, x, y, fitted.predict(x), scores)))
    script = """
import pickle, sys, numpy as np
fitted, x, y, mean, scores = pickle.load(open(sys.argv[1], "rb"))
assert np.allclose(fitted.predict(x), mean, atol=1e-5)
assert np.allclose(fitted.model_.evaluate(x, y, verbose=0), scores)
"""
    support.run_python("-c", script, tmp_path / "kept")


def test_random_validation_rows_are_stratified_and_spare_a_lone_row():
    strata = np.repeat([0, 1, 2], [1, 40, 160])
    train, rest = classifier()._split(strata)
    assert np.bincount(strata[rest]).tolist() == [0, 6, 24]
    assert sorted([*train, *rest]) == list(range(201))


@pytest.mark.parametrize("make", [regressor, classifier])
@pytest.mark.parametrize(
    "check",
    [
        "check_no_attributes_set_in_init",
        "check_get_params_invariance",
        "check_set_params",
        "check_estimators_unfitted",
        "check_estimators_empty_data_messages",
        "check_complex_data",
        "check_fit1d",
        "check_requires_y_none",
        "check_supervised_y_no_nan",
    ],
)
def test_the_quick_checks_of_scikit_learn(make, check):
    getattr(estimator_checks, check)(make.__name__, make())


def test_mistakes_get_a_remedy(monkeypatch):
    x, y = support.table(30)
    for estimator, target, words in [
        (Regressor(support.mlp()), y, "must be a function"),
        (Regressor(lambda X, y: support.mlp()), y, "not compiled"),
        (regressor(validation_fraction=1), y, "validation_fraction"),
        (regressor(fit_kwargs={"validation_split": 0.2}), y, "Leave out validation_split"),
        (regressor(model_kwargs={"outputs": 2}), y, "y.shape"),
        (classifier(outputs=2), np.arange(30) % 3, "one-hot"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            estimator.fit(x, target)
    monkeypatch.setitem(sys.modules, "sklearn.utils.validation", None)
    with pytest.raises(ImportError, match=r"\[sklearn\]"):
        importlib.reload(keras_nnip.sklearn)


if __name__ == "__main__":
    for make in (regressor, classifier):
        for _, check in estimator_checks.estimator_checks_generator(make()):
            name = getattr(check, "func", check).__name__
            try:
                # Only these ask for a good score.
                check(make(15 if name.endswith("_train") or "classes" in name else 1))
                print(make.__name__, name, "passed", flush=True)
            except Exception as error:
                print(make.__name__, name, "FAILED", repr(error)[:300], flush=True)
