"""What `levels`, `groups` and `errors` add to an artifact is what the live model says."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import special

from keras_nnip import UncertaintyWarning, _private, attach, calibrate, conformalize, export, track
from keras_nnip._export.special import FROM_BASIC_OPS
from keras_nnip._likelihoods.johnson_su import Warped, WarpedCount
from keras_nnip._predictive.edges import Edges
from tests import support
from tests.export.runtimes import FORMATS, serve

X, Y = support.table(600)
SHOPS = np.resize(["north", "south", "west"], 600)
# "south" is not listed, and neither -1 nor 2 is an index.
LISTED, INDEX = ["west", "north"], np.resize(np.int32([1, -1, 0, 2]), 600)


def test_the_special_functions_are_scipys():
    x = np.r_[-np.geomspace(1e-4, 30, 200), 0, np.geomspace(1e-4, 30, 200)].astype("float32")
    oracles = {"Erf": special.erf, "Erfc": special.erfc, "Expm1": np.expm1, "Asinh": np.arcsinh}
    oracles["Softsign"] = lambda x: tf.nn.softsign(x).numpy()
    for name, function in FROM_BASIC_OPS.items():
        at = x / 31 if name == "Atanh" else x
        expected = oracles.get(name, np.arctanh)(at.astype(float))
        np.testing.assert_allclose(function(tf.constant(at)), expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("kind", ["open", "bounded", "edge", "two edges", "counts", "rare counts"])
def test_the_mean_needs_no_float64(kind):
    rng, zeros = np.random.default_rng(0), np.zeros((500, 1), "float32")
    loc = rng.normal(size=(500, 1)) * (30 if kind == "counts" else 1) - (kind == "rare counts")
    tail = rng.uniform(-0.3, 1, (500, 1)).clip(0)
    shape = loc, np.exp(rng.uniform(-3, 0.5, (500, 1))), tail, rng.uniform(-0.9, 0.9, (500, 1))
    low, high = (0, 1) if kind == "bounded" else (0 if "counts" in kind else -np.inf, np.inf)
    arguments = [tf.constant(zeros + each, "float32") for each in (*shape, low, high)]
    dist = (WarpedCount if "counts" in kind else Warped)(*arguments)
    if "edge" in kind:
        present = tf.constant([[1.0], [float(kind == "two edges")]])
        edges = Edges(present * [[0], [1]], present, 0 * present)
        dist = dist.copy(**edges.arguments(dist, 0 * present))
    with _private.ops_replaced(FROM_BASIC_OPS):
        served = tf.function(lambda: dist._mean_in_own_dtype(), autograph=False)()
    apart = np.abs(served - dist.mean())
    assert (apart <= 1e-3 * (shape[1] + 0.1 * np.abs(dist.mean()))).all()


def _three_kinds():
    """A point mass, counts and classes. The shops' noise differs."""
    noisy = Y + (SHOPS == "west") * np.random.default_rng(1).normal(size=600)
    targets = [np.maximum(noisy, 0), np.round(np.exp(noisy)), X.argmax(1)]
    keras.utils.set_random_seed(0)
    inputs = keras.Input((3,), name="x")
    hidden = layers.Dense(8, "relu")(inputs)
    heads = [
        support.head(1, name="price"),
        support.head(1, likelihood="poisson", name="sales"),
        support.head(3, likelihood="categorical", name="kind"),
    ]
    model = keras.Model(inputs, [head(hidden) for head in heads])
    losses = ["mse", "mse", keras.losses.SparseCategoricalCrossentropy(from_logits=True)]
    model.compile(keras.optimizers.Adam(0.05), losses)
    model.fit(X[:300], [y[:300] for y in targets], epochs=5, verbose=0)
    calibrate(model, X[:300], [y[:300] for y in targets])
    return model, [y[300:] for y in targets]


@pytest.fixture(scope="module")
def guaranteed():
    model, targets = _three_kinds()
    conformalize(model, X[300:], targets, groups=SHOPS[300:])
    return model


def _by_index(answer):
    """`answer(groups)` in the listed groups, and the overall one in the other rows."""
    own = np.asarray(answer(np.take(LISTED, INDEX, mode="clip")))
    return np.where(np.isin(INDEX, [0, 1]).reshape(-1, *(own.ndim - 1) * [1]), own, answer(None))


def _assert_served(served, expected):
    for name, value in expected.items():
        found, value = served[name], np.asarray(value)
        assert (found.dtype, found.shape) == (value.dtype, value.shape), name
        # LiteRT has no infinity, and rounding may tip a count, a rank or a member of a set over.
        found, value = (np.clip(np.asarray(v, float), -1e30, 1e30) for v in (found, value))
        close = np.isclose(found, value, rtol=1e-2, atol=2e-3)
        assert close.all() if "predictive" in name else close.mean() > 0.97, name


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_guarantees_by_group_accept_and_the_best_answer(guaranteed, kind, tmp_path):
    # A shop's 100 rows are too few for the second level, whose guaranteed ends are then open.
    export(
        guaranteed,
        tmp_path / "m",
        kind,
        levels=[0.9, 0.995],
        groups=LISTED,
        errors=[0.05],
        precisions=[0.8],
    )
    served = serve(kind, tmp_path / "m", x=X, group=INDEX)
    price, sales, classes = guaranteed(X)
    expected = {
        "price_predictive_mean": price.predictive().mean(),
        "sales_predictive_mean": sales.predictive().mean(),
        "kind_predictive_probs": classes.predictive().probs_parameter(),
        "kind_probs": classes.predictive().probs_parameter(),
        "kind_accept_5": classes.accept(0.05),
        "kind_select_80": classes.select(0.8),
    }
    assert 0.1 < np.mean(expected["kind_accept_5"]) < 1 and np.any(expected["kind_select_80"])
    expected |= {"price_p_value": price.p_value(), "kind_p_value": classes.p_value()}
    for level, name in ((0.9, "90"), (0.995, "99_5")):
        found = _by_index(lambda groups, level=level: classes.prediction_set(level, groups=groups))
        expected[f"kind_set_{name}"] = found
        for output, dist in (("price", price), ("sales", sales)):
            for i, end in enumerate(("lower", "upper")):
                found = _by_index(lambda g, d=dist, a=level, i=i: d.interval(a, groups=g)[i])
                expected[f"{output}_{end}_{name}"] = found
    assert np.mean(expected["price_upper_90"] != price.interval(0.9)[1].numpy()) > 0.3
    _assert_served(served, expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.filterwarnings("ignore:LiteRT has only")
def test_tracked_groups_of_sequences_with_bounds(kind, tmp_path):
    x = np.stack([X, X[::-1]], 1)
    y = np.clip(x[..., :2] * np.where(SHOPS == "west", 4, 1)[:, None, None], -1, None)
    body = [layers.Dense(8, "relu"), support.head(2, bounds=(-1, None))]
    model = keras.Sequential([keras.Input((2, 3), name="x"), *body])
    calibrate(model, x[:300], y[:300])
    track(model, x[300:], y[300:], groups=SHOPS[300:])
    with pytest.warns(UncertaintyWarning, match="1 of the labels in `groups`, such as 'East'"):
        export(model, tmp_path / "m", kind, levels=0.8, groups=[*LISTED, "East"])
    dist = model(x)
    upper = _by_index(lambda groups: dist.interval(0.8, groups=groups)[1])
    assert np.mean(upper != dist.interval(0.8)[1].numpy()) > 0.3
    expected = {"upper_80": upper, "predictive_mean": dist.predictive().mean()}
    _assert_served(serve(kind, tmp_path / "m", x=x, group=INDEX), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", FORMATS)
def test_multi_label_sets_are_served(kind, tmp_path):
    body = [layers.Dense(16, "relu"), layers.Dense(3, "sigmoid")]
    tags = attach(keras.Sequential([keras.Input((3,), name="x"), *body]), num_points=8)
    calibrate(tags, X[:200])
    for step in (lambda: None, lambda: conformalize(tags, X[200:], 1.0 * (X[200:] > 0))):
        step()
        export(tags, tmp_path / "served", kind, levels=[0.7])
        served, dist = serve(kind, tmp_path / "served", x=X), tags(X)
        assert np.mean(served["set_70"] != dist.prediction_set(0.7).numpy()) < 0.01
        _assert_served(served, {"predictive_probs": dist.predictive().probs_parameter()})


@pytest.mark.slow
def test_requests_that_cannot_be_served(tmp_path):
    regressor, classifier = support.calibrated_copy(), support.mlp(layers.Dense(3, "softmax"))
    calibrate(classifier := attach(classifier, num_points=8), X)
    for model, options, words in [
        (regressor, {"levels": [90]}, "between 0 and 1"),
        (classifier, {"errors": [5]}, "between 0 and 1"),
        (regressor, {"errors": [0.05]}, "no such output"),
        (classifier, {"errors": [0.05]}, "conformalize"),
        (regressor, {"groups": LISTED, "levels": [0.9]}, "has no groups"),
        (regressor, {"groups": LISTED}, "Pass `levels` too"),
        (regressor, {"groups": "west", "levels": [0.9]}, "must list the labels"),
        (regressor, {"groups": SHOPS, "levels": [0.9]}, "each label once"),
        (regressor, {"groups": ["a", 1], "levels": [0.9]}, "all integers or all strings"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=words):
            export(model, tmp_path, **options)
    assert not list(tmp_path.iterdir())
    conformalize(regressor, *support.table(seed=1), groups=200 * ["north"])
    with pytest.warns(UncertaintyWarning, match="such as 'west', have no guarantee"):
        export(regressor, tmp_path, levels=[0.9], groups=LISTED)
    loaded = tf.saved_model.load(str(tmp_path))
    served = loaded.serve(X, INDEX)["upper_90"].numpy()
    expected = regressor(X).interval(0.9, groups=600 * ["north"])[1].numpy()
    np.testing.assert_allclose(served[INDEX == 1], expected[INDEX == 1], 1e-3, 1e-3)
    assert np.isinf(served[INDEX == 0]).all()
