"""Networks as people write them: a head reads them rightly, and never changes their predictions."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops
from scipy import special

from keras_nnip import SparseGPHead, _private, attach, calibrate
from keras_nnip._graph import probe
from keras_nnip._graph.losses import LossKind
from keras_nnip._graph.sources import lost_mask_carrier
from keras_nnip._graph.wiring import ADOPT_BY_NAME, wire
from tests import support
from tests.support import array

RNG = np.random.default_rng(0)
X, Y = support.table(40)
STEPS = RNG.normal(size=(40, 5, 2)).astype("float32")
KEEP = np.arange(5) < RNG.integers(1, 5, (40, 1))
CLASSES = RNG.integers(3, size=40)


def _assert_same(model, plain, x):
    np.testing.assert_array_equal(model(x, training=False), array(plain(x, training=False)))


def _then(*functions, width=3, activation=None):
    """A small network, and the same one up to its logits."""
    inputs = keras.Input((3,))
    hidden, readout = layers.Dense(4, "tanh")(inputs), layers.Dense(width, activation)
    output = readout(hidden)
    for function in functions:
        output = function(output)
    logits = ops.matmul(keras.Model(inputs, hidden)(X), readout.kernel)
    return keras.Model(inputs, output), array(logits)


class Tempered(layers.Layer):
    def build(self, shape):
        self.temperature = self.add_weight(shape=(), initializer=keras.initializers.Constant(2))

    def call(self, x):
        return ops.softmax(x / self.temperature)


def _spelt_out_softmax(x):
    return ops.exp(x) / ops.sum(ops.exp(x), -1, keepdims=True)


SOFTMAXES = {
    "own backend": lambda: _then(
        activation=tf.nn.softmax if support.BACKEND == "tensorflow" else ops.softmax
    ),
    "keras.ops": lambda: _then(activation=ops.softmax),
    "function": lambda: _then(activation=_spelt_out_softmax),
    "Activation": lambda: _then(layers.Activation(ops.softmax)),
    "axis=1": lambda: _then(layers.Softmax(axis=1)),
    "Lambda": lambda: _then(layers.Lambda(ops.softmax)),
    "op": lambda: _then(ops.softmax),
    "ops": lambda: _then(_spelt_out_softmax),
    "clipped": lambda: _then(lambda p: ops.clip(p, 1e-7, 1.0), activation="softmax"),
    "nested": lambda: _then(keras.Sequential([layers.Lambda(ops.softmax)])),
    "log": lambda: _then(activation="log_softmax"),
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_a_softmax_is_known_however_it_is_written(name):
    plain, logits = SOFTMAXES[name]()
    model = keras.Model(plain.input, SparseGPHead(num_points=8)(plain.output))
    _assert_same(model, plain, X)
    expected = special.log_softmax(logits, 1) if name == "log" else logits
    np.testing.assert_allclose(model(X).mean(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "scale"),
    [
        (lambda: _then(width=1, activation=ops.sigmoid), 1),
        (lambda: _then(lambda x: 1 / (1 + ops.exp(-x)), width=1), 1),
        (lambda: _then(layers.Lambda(lambda x: ops.sigmoid(3 * x)), width=2), 3),
        (lambda: _then(lambda p: 1 - p, width=1, activation="sigmoid"), -1),
    ],
)
def test_so_is_a_sigmoid(build, scale):
    plain, logits = build()
    assert wire(plain.output, "full", None, True).link == "bernoulli"
    np.testing.assert_allclose(attach(plain, num_points=8)(X).mean(), scale * logits, atol=1e-5)


def test_a_softmax_with_a_learnt_temperature_calibrates_on_the_tempered_logits():
    plain, logits = _then(Tempered())
    model = attach(plain, num_points=8)
    calibrate(model, X, CLASSES)
    np.testing.assert_allclose(model(X).mean(), special.log_softmax(logits / 2, 1), atol=1e-5)
    np.testing.assert_array_equal(np.argmax(model(X).mean(), 1), logits.argmax(1))


def test_a_masked_softmax_leaves_the_masked_classes_no_mass():
    inputs = [keras.Input((3,)), keras.Input((5,), dtype="bool")]
    plain = keras.Model(inputs, layers.Softmax()(layers.Dense(5)(inputs[0]), mask=inputs[1]))
    logits = attach(plain, num_points=8)([X, KEEP]).mean()
    np.testing.assert_allclose(special.softmax(logits, 1), array(plain([X, KEEP])), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "adopts", "linear"),
    [
        (lambda x: 10 * x + 5, True, True),
        (layers.Activation(ops.copy), True, True),
        (lambda x: 100 * ops.softmax(x), True, False),
        (lambda x: x * ops.sigmoid(x), False, True),
        (lambda x: ops.clip(x, -100, 100), False, True),
        (layers.Lambda(ops.sigmoid), False, True),
    ],
)
def test_what_else_may_follow_a_dense_layer(function, adopts, linear):
    wiring = wire(_then(function)[0].output, "full", None, None)
    assert (wiring.adopts, wiring.linear, wiring.link) == (adopts, linear, None)


def test_a_function_that_mixes_rows_is_no_activation():
    with pytest.raises(ValueError, match="mix the rows"):
        attach(_then(lambda x: x - ops.mean(x, 0))[0])


@pytest.mark.parametrize("activation", [ops.softmax, ops.sigmoid, ops.copy, "log_softmax"])
def test_a_head_from_format_1_keeps_the_readout_that_it_added(activation):
    output = _then(activation=activation)[0].output
    assert wire(output, "full", "bernoulli", None).adopts
    assert not wire(output, "full", "bernoulli", ADOPT_BY_NAME).adopts


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (layers.Activation(ops.relu), 0),
        (lambda x: ops.maximum(x, 0.1 * x), 0.1),
        (layers.Lambda(ops.leaky_relu), 0.2),
        (layers.Activation(ops.relu6), None),
        (layers.PReLU(), None),
    ],
)
def test_a_relu_is_known_however_it_is_written(function, slope):
    assert wire(_then(function)[0].output, "units", None, False).relu_slope == slope


def test_a_mask_is_recovered_behind_a_lambda():
    masked = layers.Dense(3)(layers.Masking()(keras.Input((5, 2))))
    (carrier,) = lost_mask_carrier(ops.softmax(masked))
    assert carrier is masked


def _quantise(mode):
    def change(model):
        if mode == "int4" and keras.version().startswith("3.6."):
            pytest.skip("Keras 3.6 has no int4")
        model.quantize(mode)

    return change


def _lora(model):
    for layer in model.layers:
        layer.enable_lora(2)
        layer.lora_kernel_b.assign(RNG.normal(size=layer.lora_kernel_b.shape))


@pytest.mark.parametrize("change", [*map(_quantise, ["int8", "int4", "float8"]), _lora])
def test_quantised_and_lora_layers_give_their_real_weights_and_logits(change):
    plain = support.mlp(layers.Dense(1, "sigmoid"), width=4)
    plain.layers[0].bias.assign([0.5, -0.5, 1, 0])
    plain.layers[1].bias.assign([30.0])
    change(plain)
    weights = wire(plain.outputs[0], "units", None, True).relu_weights().numpy()
    hidden = np.maximum(np.c_[X, np.ones(40)] @ weights.T, 0)
    np.testing.assert_allclose(hidden, array(plain.layers[0](X)), atol=0.15)
    logits = attach(plain, num_points=8)(X).mean()
    assert plain.layers[1].activation is keras.activations.sigmoid
    plain.layers[1].activation = keras.activations.linear
    np.testing.assert_allclose(logits, array(plain(X)), rtol=1e-6)


class NeedsMask(layers.Layer):
    def call(self, x, mask=None):
        return ops.sum(x * ops.cast(mask, x.dtype)[..., None], 1)


MASKED = {
    "LSTM": lambda x, keep: layers.LSTM(2)(x, mask=keep),
    "attention": lambda x, keep: layers.Flatten()(
        layers.MultiHeadAttention(1, 2)(x, x, attention_mask=keep[:, None, :])
    ),
    "constant": lambda x, keep: layers.GlobalAveragePooling1D()(
        layers.MultiHeadAttention(1, 2)(x, x, attention_mask=np.tri(5, dtype=bool)[None]), mask=keep
    ),
    "derived": lambda x, keep: layers.GlobalAveragePooling1D()(x, mask=keep | (x[..., 0] > 0)),
    "own": lambda x, keep: NeedsMask()(x, mask=keep),
}


def _steps_and_mask():
    return [keras.Input((5, 2)), keras.Input((5,), dtype="bool")]


@pytest.mark.parametrize("name", MASKED)
def test_an_explicit_mask_in_a_nested_model_is_kept(name):
    inner, outer = _steps_and_mask(), _steps_and_mask()
    top = keras.Model(inner, layers.Dense(1)(MASKED[name](*inner)))
    plain = keras.Model(outer, top(outer))
    _assert_same(attach(plain, num_points=8), plain, [STEPS, KEEP])
    wiring = wire(plain.output, "full", None, True)
    sources = wiring.as_sources(tf.ones((2, wiring.input_width)))
    assert wiring.run([keras.ops.convert_to_tensor(s.numpy()) for s in sources])[0].shape == (2, 1)


def test_a_mask_given_to_the_nested_model_itself_survives_a_reload(tmp_path):
    top = keras.Sequential([keras.Input((5, 2)), layers.GlobalAveragePooling1D(), layers.Dense(1)])
    inputs = _steps_and_mask()
    plain = keras.Model(inputs, top(inputs[0], mask=inputs[1]))
    attach(plain, num_points=8).save(tmp_path / "model.keras")
    _assert_same(keras.saving.load_model(tmp_path / "model.keras"), plain, [STEPS, KEEP])


def test_a_nested_model_keeps_its_training_argument_and_its_casts():
    body = [layers.Rescaling(2.0), layers.Dense(4), layers.Dropout(0.5), layers.Dense(1)]
    top, inputs = keras.Sequential([keras.Input((1,), dtype="int32"), *body]), keras.Input((1,))
    plain = keras.Model(inputs, top(inputs, training=False))
    np.testing.assert_array_equal(attach(plain)(3 * X[:, :1]), array(plain(3 * X[:, :1])))


def _own_call(after, base=keras.Model):
    class Own(base):
        def call(self, inputs, training=None):
            return after(super().call(inputs, training=training))

    if base is keras.Sequential:
        return Own([keras.Input((3,)), layers.Dense(4, "relu"), layers.Dense(1)])
    inputs = keras.Input((3,))
    return Own(inputs, layers.Dense(1)(layers.Dense(4, "relu")(inputs)))


@pytest.mark.parametrize("base", [keras.Model, keras.Sequential])
@pytest.mark.parametrize("after", [lambda y: 10 * y + 5, lambda y: ops.minimum(y, 0.1)])
def test_a_subclasss_own_call_is_kept(base, after, tmp_path):
    plain = _own_call(after, base)
    attach(plain, num_points=8).save(tmp_path / "model.keras")
    _assert_same(keras.saving.load_model(tmp_path / "model.keras"), plain, X)
    _assert_same(keras.Sequential([keras.Input((3,)), plain, SparseGPHead()]), plain, X)


def _on_real_tensors(y):
    assert ops.is_tensor(y)
    return y


def test_an_own_call_that_cannot_be_traced_is_refused_only_if_it_matters():
    plain = _own_call(_on_real_tensors)
    _assert_same(attach(plain), plain, X)
    plain = _own_call(lambda y: _on_real_tensors(y) + 0.01)
    with pytest.raises(ValueError, match=r"change the predictions of 'own.*by up to 0\.01"):
        attach(plain)
    with pytest.raises(ValueError, match="change the predictions"):
        keras.Sequential([keras.Input((3,)), plain, SparseGPHead()])


@pytest.mark.parametrize(
    ("shape", "dtype", "first"),
    [
        ((None,), "int32", lambda: [layers.Embedding(2, 2), layers.GlobalAveragePooling1D()]),
        ((2,), "float32", lambda: [layers.Embedding(2, 2), layers.Flatten()]),
        ((None, None, 1), "uint8", lambda: [layers.Rescaling(1.0), *_large_convolution()]),
        pytest.param(
            (1,),
            "string",
            lambda: [layers.StringLookup(vocabulary=["a"], output_mode="one_hot")],
            marks=support.about_tensorflow,
        ),
        ((2,), "bool", lambda: [layers.Rescaling(1.0)]),
    ],
)
def test_the_guard_finds_rows_for_any_input(shape, dtype, first):
    inputs = keras.Input(shape, dtype=dtype)
    output = keras.Sequential([*first(), layers.Dense(1)])(inputs)
    plain, shifted = keras.Model(inputs, output), keras.Model(inputs, output + 1)
    assert probe.difference(plain, plain, inputs) == 0
    assert probe.difference(plain, shifted, inputs) == pytest.approx(1)


def _large_convolution():
    return [layers.Conv2D(1, 20), layers.GlobalMaxPooling2D()]


@support.about_tensorflow
def test_the_guard_lets_through_a_random_model_and_one_that_it_cannot_run():
    noise = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)))
    check = layers.Lambda(lambda x: tf.debugging.check_numerics(tf.sqrt(-1 - x * x), "no"))
    for first in (noise, check):
        assert attach(support.mlp(first, layers.Dense(1))).output_shape == (None, 1)


def test_the_guard_moves_no_state_and_no_seed():
    inputs, dropout = keras.Input(batch_shape=(2, 5, 2)), layers.Dropout(0.5, seed=1)
    output = layers.Dense(1)(dropout(layers.GRU(2, stateful=True)(inputs), training=True))
    plain = keras.Model(inputs, output)
    plain(STEPS[:2])
    before = [variable.numpy() for variable in plain.variables]
    attach(plain)
    for variable, value in zip(plain.variables, before, strict=True):
        np.testing.assert_array_equal(variable.numpy(), value)


def _generated(rng, any_output):
    """A model of steps and a mask: random blocks, cut at random into nested models."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def per_step(x, keep):
        return pick(
            lambda: layers.Dense(3, pick("relu", ops.gelu))(x),
            lambda: x + layers.MultiHeadAttention(1, 2)(x, x, attention_mask=keep[:, None, :]),
            lambda: layers.MultiHeadAttention(1, 2)(x, x, use_causal_mask=True),
            lambda: layers.Masking()(x * ops.cast(keep, "float32")[..., None]),
            lambda: layers.Conv1D(2, 2, padding="causal")(x),
        )()

    def pool(x, keep):
        layer = pick(layers.GlobalAveragePooling1D, lambda: layers.SimpleRNN(2, unroll=True))()
        return layer(x, **pick({}, {"mask": keep}))

    def per_row(x, keep):
        return pick(
            layers.Dense(4, "tanh"),
            layers.BatchNormalization(),
            layers.Dropout(0.5),
            lambda x: layers.Concatenate()([x, ops.square(x)]),
        )(x)

    def readout(x, keep):
        return layers.Dense(3, pick(None, None, "softmax", ops.softmax))(x)

    def merged(x, keep):
        first, second, plain = readout(x, keep), readout(x, keep), ops.cast(keep[:, :1], "float32")
        return pick(
            lambda: pick(layers.Add, layers.Average, layers.Multiply)()([first, second]),
            lambda: ops.concatenate([first[:, :1], layers.Dot(1)([first, second])], 1),
            lambda: first * plain,
            lambda: ops.exp(first + plain) + second,
        )()

    def closing(x, keep):
        return pick(ops.softmax, layers.Softmax(), layers.Rescaling(3, 1), lambda x: 2 * x)(x)

    def model_of(blocks, shape):
        inputs = {"x": keras.Input(shape, name=f"x{len(blocks)}"), "keep": _steps_and_mask()[1]}
        x, cut = inputs["x"], rng.integers(1, len(blocks) + 2)
        for block in blocks[:cut]:
            x = block(x, inputs["keep"])
        if blocks[cut:]:
            inner = model_of(blocks[cut:], x.shape[1:])
            x = inner([x, inputs["keep"]], **pick({}, {"training": False}))
        return keras.Model(list(inputs.values()), x)

    blocks = [*rng.integers(3) * [per_step], pool, *rng.integers(3) * [per_row]]
    blocks += [merged if any_output else readout]
    return model_of(blocks + rng.integers(2) * [closing], (5, 2))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_no_generated_architecture_has_its_predictions_changed(seed):
    plain = _generated(np.random.default_rng(seed), any_output=seed >= 8)
    plain.set_weights(
        [RNG.uniform(0.1, 1, w.shape) * w.std() + w + 0.1 for w in plain.get_weights()]
    )
    added = seed < 8 and not seed % 2
    model = keras.Model(plain.input, SparseGPHead()(plain.output)) if added else attach(plain)
    _assert_same(model, plain, [STEPS, KEEP])
    if seed >= 8:
        last = attach(plain, columns=-1)([STEPS, KEEP])
        np.testing.assert_array_equal(last, array(plain([STEPS, KEEP]))[:, -1:])


@pytest.mark.parametrize(
    "top",
    [
        lambda: [layers.Conv2D(3, 1), layers.Reshape((3,)), layers.Activation("softmax")],
        lambda: [layers.Conv2D(3, 1, activation="softmax"), layers.Flatten()],
    ],
    ids=["MobileNet", "fused"],
)
def test_a_convolution_on_a_pooled_image_is_a_readout(top, tmp_path):
    body = [layers.Conv2D(4, 3), layers.GlobalAveragePooling2D(keepdims=True), layers.Dropout(0.1)]
    plain = keras.Sequential([keras.Input((None, None, 1)), *body, *top()])
    model, images = attach(plain, num_points=8), RNG.normal(size=(40, 4, 4, 1))
    calibrate(model, images, CLASSES)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    _assert_same(loaded, plain, images)
    np.testing.assert_allclose(
        special.softmax(loaded(images).mean(), 1), array(plain(images)), rtol=1e-5
    )
    np.testing.assert_allclose(loaded(images).probs(), model(images).probs(), rtol=1e-4)


def test_the_private_names_that_open_a_model():
    inputs = [keras.Input((3,), name="a"), keras.Input((3,), name="b")]
    graph = keras.Model(inputs, layers.Add()(inputs))
    assert _private.flat_inputs(graph, {"b": inputs[1], "a": inputs[0]})[0] is inputs[0]
    assert not _private.has_own_call(graph) and _private.has_own_call(_own_call(tf.identity))
    assert len(_private.split_for_validation((X, Y, None), 0.25)[1][0]) == 10


def _weighted(target, logits):
    return 3 * target * ops.softplus(-logits) + (1 - target) * ops.softplus(logits)


def _sparse(target, logits):
    return -ops.take_along_axis(ops.log_softmax(logits), ops.cast(target[:, :1], "int32"), 1)


def _smoothed(target, logits):
    return keras.losses.categorical_crossentropy(target, logits, True, label_smoothing=0.2)


@pytest.mark.parametrize(
    ("loss", "outputs", "likelihood"),
    [
        (_weighted, 1, "bernoulli"),
        (_weighted, 3, "bernoulli"),
        (_sparse, 3, "categorical"),
        (_smoothed, 2, "categorical"),
        (lambda y, f: ops.square(y - f), 3, None),
        (lambda y, f: ops.maximum(0.99 * (y - f), 0.01 * (f - y)), 1, None),
        (lambda y, f: ops.exp(f) - y * f, 1, None),
        (lambda y, f: ops.var(y - f, -1), 3, None),
        (lambda y, f: y[:, 7], 1, None),
    ],
)
def test_a_users_loss_is_known_by_what_it_computes(loss, outputs, likelihood):
    assert LossKind.of(loss, outputs).likelihood == likelihood


def _named_like_a_classifiers():
    def binary_crossentropy_or_so(target, output):
        return ops.square(target - output)

    return binary_crossentropy_or_so


@pytest.mark.parametrize(
    ("readout", "loss", "y", "given", "classifies"),
    [
        ((1, None), _weighted, Y > 0, None, True),
        ((2, "softmax"), "binary_crossentropy", np.c_[Y > 0, Y <= 0], None, True),
        ((1, None), _named_like_a_classifiers(), Y, "gaussian", False),
        ((1, ops.sigmoid), "mse", special.expit(Y), None, False),
    ],
)
def test_the_loss_and_the_readout_decide_the_likelihood(readout, loss, y, given, classifies):
    plain = support.mlp(layers.Dense(*readout), width=4)
    plain.compile("sgd", loss)
    model = attach(plain, num_points=8, likelihood=given)
    calibrate(model, X, y.astype("float32"))
    _assert_same(model, plain, X)
    assert np.all(model(X).noise_variance() == 0) == classifies


@pytest.mark.parametrize(("mode", "method"), [("int8", "weights"), ("float8", "full")])
def test_a_quantised_model_calibrates(mode, method):
    plain = support.mlp(layers.Dense(1), width=4)
    plain.quantize(mode)
    model = attach(plain, num_points=8, method=method)
    calibrate(model, X, Y)
    _assert_same(model, plain, X)
    support.assert_usable(model(X))
