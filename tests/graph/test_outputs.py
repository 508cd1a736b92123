"""Outputs that are no single Dense layer: sums, products, slices, offsets and columns."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_nnip as kn
from keras_nnip._graph.wiring import wire
from tests import support
from tests.support import array

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")

RNG = np.random.default_rng(0)
ROWS = 120
X = {
    "x": support.table(ROWS)[0],
    "e": RNG.uniform(0.2, 3, (ROWS, 1)).astype("float32"),
    "user": RNG.integers(6, size=(ROWS, 1)).astype("int32"),
    "item": RNG.integers(6, size=(ROWS, 1)).astype("int32"),
    "steps": RNG.normal(size=(ROWS, 4, 2)).astype("float32"),
}


def _mlp(x, width=1, activation=None):
    return layers.Dense(width, activation)(layers.Dense(5, "tanh")(x))


def _member(x, place, *last):
    """As if built in a process of its own, so that all members' layers have the same names."""
    body = [layers.Dense(5, "tanh", name="dense"), layers.Dense(*last, name="dense_1")]
    return keras.Sequential([keras.Input((3,)), *body], name=f"member_{place}")(x)


def _vector(ids, width=4):
    return layers.Flatten()(layers.Embedding(8, width)(ids))


def _average(x, *last):
    return layers.Average()([_member(x, place, *last) for place in range(3)])


def _rescaled(x):
    mean, sd = ops.mean(x, 1, keepdims=True), ops.std(x, 1, keepdims=True) + 0.1
    return mean + sd * _mlp((x - mean) / sd, 2)


class Readout(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight(shape=(shape[-1], 1))

    def call(self, x):
        return x @ self.kernel


# The output, from the inputs that it names; its likelihood; its units, kernel inputs and offsets.
KINDS = {
    "wide and deep": (lambda x: layers.Dense(1)(x) + _mlp(x), "gaussian", (8, 3, False)),
    "average": (lambda x: _average(x, 1), "gaussian", (15, 3, False)),
    "stacked": (
        lambda x: ops.mean(ops.stack([_mlp(x, 2), _mlp(x, 2)], 1), 1),
        "gaussian",
        (10, 3, False),
    ),
    "softmaxes": (lambda x: _average(x, 3, "softmax"), "categorical", (15, 3, False)),
    "sigmoids": (lambda x: _average(x, 1, "sigmoid"), "bernoulli", (15, 3, False)),
    "softmax of a sum": (
        lambda x: ops.softmax(_mlp(x, 3) + _mlp(x, 3)),
        "categorical",
        (10, 3, False),
    ),
    "product": (
        lambda x: _mlp(x, 1, "sigmoid") * _mlp(x, 1, "softplus"),
        "gaussian",
        (10, 3, False),
    ),
    "slice": (lambda x: _mlp(x, 3)[:, 1:], "gaussian", (5, 3, False)),
    "dot": (
        lambda user, item: layers.Dot(1)([_vector(user), _vector(item)]) + _vector(item, 1),
        "gaussian",
        (5, 12, False),
    ),
    "towers": (
        lambda user, x: layers.Activation("sigmoid")(
            ops.sum(_vector(user) * _mlp(x, 4), 1, keepdims=True)
        ),
        "bernoulli",
        (4, 8, False),
    ),
    "exposure": (lambda x, e: _mlp(x, 1, "exponential") * e, "poisson", (5, 3, True)),
    "log exposure": (lambda x, e: ops.exp(_mlp(x) + ops.log(e)), "poisson", (5, 3, True)),
    "packed exposure": (
        lambda x: _mlp(x[:, :2], 1, "softplus") * ops.abs(x[:, 2:]),
        "poisson",
        (5, 2, True),
    ),
    "last value": (lambda x, e: layers.Add()([e, _mlp(x, 2)]), "gaussian", (5, 3, True)),
    "clipped last value": (lambda x, e: ops.relu(e + _mlp(x)), "gaussian", (5, 3, True)),
    "rescaled window": (_rescaled, "gaussian", (5, 3, True)),
    "per step": (lambda steps: steps[..., :1] + _mlp(steps), "gaussian", (5, 2, True)),
    "switched off": (lambda x, e: ops.where(e > 1, _mlp(x), 0), "gaussian", (5, 3, True)),
    "normalised": (
        lambda x, e: layers.BatchNormalization()(_mlp(x) * e),
        "gaussian",
        (5, 4, False),
    ),
    "capped": (lambda x, e: ops.minimum(_mlp(x) + e, 5000), "gaussian", (5, 4, False)),
    "entangled": (lambda x, e: ops.softplus(_mlp(x) + e), "gaussian", (5, 4, False)),
    "prior odds": (lambda x, e: ops.sigmoid(_mlp(x) + e), "bernoulli", (5, 4, False)),
    "reshaped": (lambda x: layers.Reshape((4, 2))(_mlp(x, 8)), "gaussian", (2, 2, False)),
    "columns": (lambda x: _mlp(x, 3), "gaussian", (5, 3, False)),
    "columns and last value": (lambda x, e: e + _mlp(x, 3), "gaussian", (5, 3, True)),
}
IN_EACH_FORMAT = ("softmaxes", "log exposure", "columns and last value")


def _network(function):
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    inputs = {n: keras.Input(X[n].shape[1:], dtype=X[n].dtype.name, name=n) for n in names}
    return keras.Model(inputs, function(**inputs)), {name: X[name] for name in names}


def _attached(name):
    function, likelihood, _ = KINDS[name]
    plain, x = _network(function)
    arguments = {"columns": [1]} if "columns" in name else {}
    if likelihood == "poisson":
        plain.compile("adam", "poisson")
    output = array(plain(x))[..., arguments.get("columns", slice(None))]
    rng = np.random.default_rng(1)
    y = {
        "gaussian": lambda: rng.normal(output, 0.2),
        "poisson": lambda: rng.poisson(output),
        "bernoulli": lambda: rng.random(output.shape) < output,
        "categorical": lambda: np.argmax(np.log(output) + rng.gumbel(size=output.shape), 1),
    }[likelihood]()
    return kn.attach(plain, num_points=8, **arguments), x, y.astype("float32"), output


@pytest.mark.parametrize("name", KINDS)
def test_the_units_and_offsets_are_found_and_predictions_stay(name):
    (model, x, _, output), (_, likelihood, sizes) = _attached(name), KINDS[name]
    np.testing.assert_array_equal(model(x), output)
    setup = model.layers[-1]._setup()
    assert (setup.layout.units, setup.layout.inputs, setup.layout.offsets) == sizes
    assert setup.likelihood.name == likelihood.replace("poisson", "gaussian")


def _answers(dist):
    region = dist.prediction_set() if dist._likelihood.takes_logits else dist.interval()
    return [dist.numpy(), dist.stddev(), dist.novelty(), np.array(region, float)]


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "softmaxes" else pytest.mark.slow) for n in KINDS]
)
def test_each_kind_works_with_the_rest_of_the_package(name, tmp_path):
    model, x, y, output = _attached(name)
    first, second, third = (
        keras.tree.map_structure(lambda v, i=i: v[i : i + 40], (x, y)) for i in (0, 40, 80)
    )
    kn.calibrate(model, *first, validation_data=second)
    assert model.layers[-1]._setup().likelihood.name == KINDS[name][1]
    kn.update(model, *second)
    assert kn.conformalize(model, *third).guarantee == "conformal"
    assert 0.75 < kn.audit(model, x, y).coverage <= 1
    shares = sum(part.reshape(ROWS, -1).sum(1) for part in kn.explain(model, x).values())
    np.testing.assert_allclose(shares, 1, rtol=1e-5)
    model.save(tmp_path / "model.keras")
    loaded, dist = keras.saving.load_model(tmp_path / "model.keras"), kn.predict(model, x)
    np.testing.assert_array_equal(loaded(x), output)
    for found, expected in zip(_answers(loaded(x)), _answers(dist), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)
    if name not in IN_EACH_FORMAT:
        kn.export(loaded, tmp_path / "served", levels=[0.9])
        served = tf.saved_model.load(str(tmp_path / "served"))
        np.testing.assert_allclose(served.serve(x)["stddev"], dist.stddev(), rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tf_saved_model", "litert", "onnx"])
@pytest.mark.parametrize("name", IN_EACH_FORMAT)
def test_the_new_mathematics_runs_in_each_format(name, kind, tmp_path, recwarn):
    """`export` compares the artifact with the model, and raises or warns if they differ."""
    model, x, y, _ = _attached(name)
    kn.calibrate(model, x, y)
    kn.export(model, tmp_path / "served", kind, levels=[0.9])
    assert (tmp_path / "served").exists()
    assert not [w for w in recwarn if "came out differently" in str(w.message)]


def test_a_sigmoid_on_a_dot_product_has_that_product_as_its_logits():
    plain, x = _network(KINDS["towers"][0])
    plain.set_weights([30 * w for w in plain.get_weights()])
    logits = array(keras.Model(plain.input, plain.layers[-1].input)(x))
    assert np.max(np.abs(logits)) > 30
    np.testing.assert_array_equal(kn.attach(plain, num_points=8)(x).mean(), logits)


def test_members_with_the_same_names_share_their_weights_and_keep_their_names():
    plain, x = _network(KINDS["average"][0])
    model = kn.attach(plain, num_points=8)
    plain.set_weights([w + 1 for w in plain.get_weights()])
    np.testing.assert_array_equal(model(x), array(plain(x)))
    assert {member.layers[0].name for member in plain.layers[1:4]} == {"dense"}


def test_a_level_that_the_network_never_sees_is_kept_from_the_kernel():
    plain, x = _network(lambda x: x[:, -1:] + _mlp(x[:, -1:] - x[:, :2]))
    model = kn.attach(plain, num_points=8)
    kn.calibrate(model, x, np.random.default_rng(0).normal(array(plain(x))))
    np.testing.assert_allclose(model({"x": X["x"] + 100}).stddev(), model(x).stddev(), 1e-2)


def test_a_readout_of_ones_own_has_its_inputs_as_units():
    plain, _ = _network(lambda x: Readout()(layers.Dense(5, "tanh")(x)))
    assert wire(plain.output, "full", None, True).unit_count == 5


def test_an_output_without_a_last_axis_gets_one():
    plain, x = _network(lambda user, item: ops.sum(_vector(user) * _vector(item), 1))
    np.testing.assert_array_equal(kn.attach(plain, num_points=8)(x), array(plain(x))[:, None])


def test_a_new_id_widens_a_recommenders_error_bars():
    model, x, *_ = _attached("dot")
    rng = np.random.default_rng(0)
    for table in model.trainable_weights:
        table.assign(rng.normal(size=table.shape))
    kn.calibrate(model, x, rng.normal(model(x).numpy(), 0.2))
    new = kn.predict(model, x | {"user": 0 * x["user"] + 7})
    assert np.mean(new.stddev()) > 2 * np.mean(model(x).stddev())


@pytest.mark.parametrize("columns", [3, -4, [0, 0], [], 0.5, True, "median", [[0]]])
def test_columns_that_the_output_lacks_are_refused(columns):
    with pytest.raises(ValueError, match="`columns` must be an integer from 0 to 2"):
        kn.attach(support.mlp(layers.Dense(3)), columns=columns)


def test_columns_come_in_their_order_and_the_model_is_not_compiled():
    plain = support.mlp(layers.Dense(4))
    plain.compile("adam", "mse")
    model = kn.attach(plain, columns=[-1, 0], num_points=8)
    np.testing.assert_array_equal(model(X["x"]), array(plain(X["x"]))[:, [3, 0]])
    assert not model.compiled
    with pytest.raises(ValueError, match=r"attach\(network, columns=0\)"):
        kn.calibrate(kn.attach(plain, num_points=8), *support.table(40))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lambda x: 2 * x, {}, "no trained layer"),
        (lambda x: _mlp(x) + _mlp(x), {"method": "units"}, 'several layers. Use method="full"'),
        (lambda x: ops.cumsum(_mlp(x) + _mlp(x), 0), {}, "mix the rows"),
        (
            lambda steps: layers.Conv1D(2, 1, data_format="channels_first")(steps),
            {},
            "channels_last",
        ),
    ],
)
def test_an_output_that_cannot_have_error_bars(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        kn.attach(_network(function)[0], **arguments)


def test_adding_a_head_after_a_merge_points_to_attach():
    plain, _ = _network(KINDS["wide and deep"][0])
    with pytest.raises(ValueError, match=r"no Dense layer.*keras_nnip.attach"):
        kn.SparseGPHead()(plain.output)
