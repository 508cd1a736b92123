"""An error bar that does not belong to the present weights is never handed out quietly."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats

import keras_nnip
from keras_nnip import calibrate, losses, metrics
from tests import support

X, Y = support.table()
REQUESTS = [
    "stddev",
    "variance",
    "epistemic_variance",
    "noise_variance",
    "novelty",
    "sample",
    "entropy",
]


def _assert_entry_points_refuse(model, message, path):
    for call in (keras_nnip.predict, keras_nnip.joint, lambda m, x: keras_nnip.update(m, x, Y)):
        with pytest.raises(RuntimeError, match=message):
            call(model, X)
    with pytest.raises(RuntimeError, match=message):
        keras_nnip.export(model, path / "served")


def test_an_uncalibrated_head_gives_its_mean_and_nothing_else(tmp_path):
    model = support.compiled()
    for dist in (model(X), model(X)[:3], support.in_graph(model)(X)):
        assert np.isfinite(dist.mean()).all() and "batch_shape" in repr(dist)
        for request in REQUESTS:
            with pytest.raises(RuntimeError, match=r"not calibrated.*keras_nnip\.calibrate"):
                getattr(dist, request)()
    _assert_entry_points_refuse(model, "not calibrated", tmp_path)


@support.about_tensorflow
def test_a_graph_gives_nan_while_its_head_is_uncalibrated_or_stale():
    def answers(x):
        dist = model(x)
        found = dist.stddev(), dist.novelty(), dist.p_value(), dist.predictive().mean()
        return tf.stack([*found, *dist.interval(), *dist.total().interval()])

    model, early = support.compiled(), tf.function(answers)
    with pytest.warns(UserWarning, match="not calibrated.*NaN"):
        assert np.isnan(early(X)).all()
    calibrate(model, X, Y)
    compiled = tf.function(lambda x: model(x).interval(), jit_compile=True)
    functions, weights = [early, compiled], model.get_weights()
    handed_out = tf.function(model)
    assert all(np.isfinite(function(X)).all() for function in functions)
    support.assert_usable(handed_out(X))
    for weight in model.trainable_weights:
        weight.assign(weight + 1e-4)
        assert all(np.isnan(function(X)).all() for function in functions)
        with pytest.raises(RuntimeError, match="stale"):
            handed_out(X).stddev()
        model.set_weights(weights)
    assert all(np.isfinite(function(X)).all() for function in functions)


@support.about_tensorflow
def test_a_graph_sees_a_step_on_a_large_layer_alone():
    model = support.mlp(layers.Dense(8, "relu"), support.head(), width=2000)
    calibrate(model, X, Y)
    traced = tf.function(lambda x: model(x).stddev())
    assert np.isfinite(traced(X)).all()
    kernel = model.layers[1].kernel
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(X).mean()[:, 0] - Y))
    kernel.assign(kernel - 1e-3 * tape.gradient(loss, kernel.value))
    assert np.isnan(traced(X)).all()


@support.about_tensorflow
@pytest.mark.parametrize("loss", [losses.GaussianNLL(), lambda y, dist: -dist.log_prob(y)])
def test_a_traced_loss_without_error_bars_is_nan_and_spoils_no_weight(loss):
    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(loss(Y, model(X)))
        for weight, slope in zip(weights, tape.gradient(value, weights), strict=True):
            weight.assign_sub(0.01 * slope)
        return value

    model = support.calibrated_copy()
    weights = [weight.value for weight in model.trainable_weights]
    assert np.isfinite(step())
    before = model.get_weights()
    assert np.isnan(step())
    support.assert_same_weights(model, before)


def test_training_on_makes_the_head_stale_until_it_is_calibrated(tmp_path):
    model = support.calibrated_copy()
    keras_nnip.predict(model, X)
    model.fit(X, Y, verbose=0)
    for request in REQUESTS:
        with pytest.raises(RuntimeError, match=r"stale.*keras_nnip\.calibrate"):
            getattr(model(X), request)()
    if support.BACKEND == "tensorflow":
        with pytest.warns(UserWarning, match="stale"):
            assert np.isnan(tf.function(lambda x: model(x).stddev())(X)).all()
    assert np.isnan(float(metrics.Coverage()(Y, model(X))))
    _assert_entry_points_refuse(model, "stale", tmp_path)
    calibrate(model, X, Y)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        support.assert_usable(model(X))


def test_any_change_upstream_counts_and_undoing_it_too():
    base = keras.Sequential([keras.Input((3,)), layers.Dense(400), layers.BatchNormalization()])
    top = support.mlp(support.head(), columns=400, width=4)
    model = keras.Sequential([keras.Input((3,)), base, top])
    calibrate(model, X, Y, validation_data=support.table(seed=1))

    def last_bit(w):
        w = w.copy()
        w[-1, -1] = np.nextafter(w[-1, -1], np.float32(9))
        return w

    kernel, moving_mean = base.weights[0], base.weights[4]
    for variable, change in [
        (kernel, np.negative),
        (kernel, np.flipud),
        (kernel, last_bit),
        (top.weights[0], lambda w: np.r_[w[:-2], w[:-3:-1]]),
        (moving_mean, np.exp),
    ]:
        old = variable.numpy()
        variable.assign(change(old))
        with pytest.raises(RuntimeError, match="stale"):
            keras_nnip.predict(model, X)
        variable.assign(old)
        support.assert_usable(keras_nnip.predict(model, X))


def test_a_calibrated_model_stays_ready_inside_another():
    model = support.calibrated_copy()
    outer = keras.Sequential([keras.Input((3,)), layers.Dense(3), model])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        support.assert_usable(outer(X))


@pytest.mark.parametrize("method", ["full", "weights"])
@pytest.mark.parametrize(
    ("inner", "outer"),
    [("mixed_float16", "float32"), ("float32", "mixed_bfloat16"), ("mixed_float16",) * 2],
)
def test_mixed_precision_neither_fakes_a_change_nor_hides_one(inner, outer, method):
    x, y = support.table(columns=1)
    start = keras.Input((1,))
    units = layers.Dense(16, "relu", dtype=inner)(start)
    model = keras.Model(start, support.head(method=method, dtype=inner)(units))
    calibrate(model, x, y)

    class ScaleModel(keras.Model):
        def call(self, x):
            return model(x).stddev()

    spread, before = ScaleModel(dtype=outer, autocast=False), model.get_weights()
    expected = keras_nnip.predict(model, x).stddev()
    for call in (spread, *map(support.in_graph, [spread, lambda x: model(x).stddev()])):
        np.testing.assert_allclose(call(x), expected, rtol=1e-2)
    support.assert_same_weights(model, before)
    model.weights[0].assign(np.nextafter(before[0], np.float32(9)))
    with pytest.raises(RuntimeError, match="stale"):
        spread(x)


@support.about_tensorflow
def test_training_mode_gives_a_loss_and_no_error_bars():
    dist = support.compiled()(X, training=True)
    for request in (*REQUESTS, "interval"):
        with pytest.raises(RuntimeError, match="training=True"):
            getattr(dist, request)()
    expected = -stats.norm(dist.mean()[:, 0]).logpdf(Y).mean()
    with pytest.warns(UserWarning, match="suits training"):
        found = -np.mean(dist.log_prob(Y)), losses.GaussianNLL()(Y, dist)
    for loss in found:
        assert float(loss) == pytest.approx(expected, rel=1e-5)


def test_our_metrics_are_nan_until_the_head_is_ready_even_in_the_graph_that_fit_traced():
    model, kinds = support.compiled(), [getattr(metrics, name) for name in metrics.__all__]
    model.compile("adam", losses.GaussianNLL(), metrics=[kind() for kind in kinds])
    history = model.fit(X, Y, validation_split=0.2, verbose=0).history
    assert {name for name in history if np.isfinite(history[name])} == {"loss", "val_loss"}
    with pytest.warns(UserWarning, match="metrics are NaN.*calibrate"):
        loss, *rest = model.evaluate(X[160:], Y[160:], verbose=0)
    assert np.isnan(rest).all() and loss == pytest.approx(history["val_loss"][0], rel=1e-4)
    calibrate(model, X, Y)
    assert np.isfinite(model.evaluate(X[160:], Y[160:], verbose=0)).all()


@pytest.mark.parametrize("owned", [False, True])
@support.only_on(
    "tensorflow", "torch"
)  # JAX traces the step, so the teacher gives its plain output.
def test_a_teacher_keeps_its_error_bars_while_a_student_trains(owned):
    teacher = support.calibrated_copy()

    class Student(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return keras.ops.mean(keras.ops.add(teacher(x, training=False).stddev(), 0 * y_pred))

    student = Student([keras.Input((3,)), layers.Dense(1)])
    student.teacher = teacher if owned else None
    student.compile(keras.optimizers.SGD(0.0))
    loss = student.fit(X, Y, len(X), verbose=0).history["loss"]
    np.testing.assert_allclose(loss, support.sd(teacher, X).mean(), rtol=3e-3)


def test_a_head_serves_one_network():
    head = support.head()
    support.mlp(head)
    with pytest.raises(ValueError, match="built for another network"):
        support.mlp(head)


def _words(rows, seed=0):
    picks = np.random.default_rng(seed).integers(6, size=(rows, 2))
    return tf.constant([f"w{first} é{second}" for first, second in picks])


@pytest.mark.parametrize(
    ("make", "x", "other"),
    [
        pytest.param(
            lambda: layers.TextVectorization(13, output_mode="count"),
            _words(200),
            _words(90, 1),
            marks=support.about_tensorflow,
        ),
        pytest.param(
            lambda: layers.TextVectorization(13, output_mode="tf_idf"),
            _words(200),
            _words(90, 1),
            marks=[
                support.about_tensorflow,
                pytest.mark.skipif(
                    keras.version().startswith("3.6."), reason="Keras 3.6 cannot load this layer."
                ),
            ],
        ),
        (lambda: layers.IntegerLookup(output_mode="multi_hot"), X > 0, X < 1),
        (lambda: layers.Discretization(num_bins=4), X, X + 1),
    ],
    ids=["words", "idf", "integers", "bins"],
)
def test_adapting_again_makes_the_head_stale_and_a_reload_does_not(make, x, other, tmp_path):
    x, other = (v if v.dtype != bool else v.astype("int32") for v in (x, other))
    lookup, start = make(), keras.Input(x.shape[1:], dtype=tf.as_dtype(x.dtype).name)
    lookup.adapt(x)
    model = keras.Model(start, support.head()(layers.Dense(4, "relu")(lookup(start))))
    calibrate(model, x, Y)
    model.save(tmp_path / "m.keras")
    support.assert_usable(keras_nnip.predict(keras.saving.load_model(tmp_path / "m.keras"), x))
    if isinstance(lookup, layers.IntegerLookup):
        lookup.set_vocabulary(lookup.get_vocabulary(include_special_tokens=False)[::-1])
    else:
        lookup.adapt(other)
    with pytest.raises(RuntimeError, match=r"stale.*vocabularies"):
        keras_nnip.predict(model, x)


@pytest.mark.parametrize("way", ["calibrate", "callback", "weights"])
@pytest.mark.filterwarnings("ignore:The units explain", "ignore:With no data")
def test_a_new_calibration_reads_the_network_as_it_now_is(way):
    scaler, method = layers.Normalization(), "weights" if way == "weights" else "full"
    body = [scaler, layers.Dense(8, "relu"), support.head(method=method)]
    model = keras.Sequential([keras.Input((3,)), *body])
    for x in (X, 3 * X + 2):
        scaler.adapt(x)
        if way == "calibrate":
            calibrate(model, x, Y)
        elif way == "callback":
            model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
            model.fit(x, Y, len(x), callbacks=[keras_nnip.UncertaintyCallback()], verbose=0)
        found = keras_nnip.predict(model, x)
        np.testing.assert_allclose(found.mean(), model(x).mean(), atol=1e-5)
        if x is X:
            first = found.stddev()
    np.testing.assert_allclose(model(x).stddev(), first, rtol=0.05)


@support.about_tensorflow
def test_vocabularies_count_by_their_place_and_a_rollback_is_followed():
    words = [["a", "b", "c"], ["c", "a", "b"]]
    lookups = [layers.StringLookup(vocabulary=each) for each in words]
    inputs = [keras.Input((), dtype="string") for _ in words]
    ids = [lookup(start) for lookup, start in zip(lookups, inputs, strict=True)]
    joined = layers.Concatenate()([layers.Embedding(4, 2)(each) for each in ids])
    model = keras.Model(inputs, support.head()(layers.Dense(4, "tanh")(joined)))
    x = list(map(tf.constant, np.random.default_rng(0).choice(words[0], (2, 200))))

    def give(vocabularies):
        for lookup, each in zip(lookups, vocabularies, strict=True):
            lookup.set_vocabulary(each)

    calibrate(model, x, Y)
    weights, mean = model.get_weights(), model(x).mean()
    from_ids = keras.Model(ids, model.output)
    support.assert_usable(
        keras_nnip.predict(from_ids, [a(b) for a, b in zip(lookups, x, strict=True)])
    )
    give(words[::-1])
    with pytest.raises(RuntimeError, match="stale"):
        keras_nnip.predict(model, x)
    traced = tf.function(lambda x: model(x).stddev())
    with pytest.warns(UserWarning, match="stale"):
        assert np.isnan(traced(x)).all()
    calibrate(model, x, Y)
    keras_nnip.predict(model, x)
    assert np.isfinite(traced(x)).all()
    give(words)
    model.set_weights(weights)
    np.testing.assert_allclose(keras_nnip.predict(model, x).mean(), mean, atol=1e-6)


def _scaled(
    before=0.5, after=2.0, activations=("relu", "tanh"), mean=0.0, cap=None, more=(), **head
):
    """The kernel reads what the pooling gives, so the first layers are out of its sight."""
    first = [layers.Rescaling(before)] if before else []
    first += [layers.Normalization(None, mean, variance=1.0), layers.ReLU(cap), *more]
    body = [*(layers.Conv1D(3, 1, activation=a) for a in activations), layers.GlobalMaxPooling1D()]
    last = [layers.Dense(1), layers.Rescaling(after)]
    network = keras.Sequential([keras.Input((None, 3)), *first, *body, *last])
    return keras_nnip.attach(network, **{"num_points": 8, "bounds": (-9, None), **head})


@pytest.mark.filterwarnings("ignore:These targets", "ignore:The error bars may be")
def test_state_without_its_settings_is_stale():
    model, x = _scaled(), X[:, None]
    calibrate(model, x, Y)
    keras_nnip.conformalize(model, x + 1, Y + 0.1)
    changes = [{"bounds": each} for each in (None, (None, None), (-8, None), (-9, 9))]
    changes += [{"before": None}, {"before": 0.501, "more": [layers.Activation("linear")]}]
    changes += [{"activations": ("tanh", "relu")}, {"activations": (keras.ops.sigmoid, "tanh")}]
    changes += [{"more": [layers.Cropping1D((0, 1))]}, {"after": 2.001}, {"cap": 1}, {"mean": 0.01}]
    for change in changes:
        other = _scaled(**change)
        other.set_weights(model.get_weights())
        with pytest.raises(RuntimeError, match="stale"):
            keras_nnip.report(other)
        if change in (changes[0], changes[-1]):
            with pytest.raises(RuntimeError, match="stale"):
                support.in_graph(other)(x).interval()
    # No answer depends on these.
    same = _scaled(more=[layers.Dropout(0.5), layers.Activation("linear")], noise="constant")
    same.set_weights(model.get_weights())
    np.testing.assert_array_equal(same(x).interval(), model(x).interval())
    # Nor on where the preprocessing is done, or on what follows the head.
    graph = keras.Model(model.layers[1].output, [model.output, layers.Rescaling(3.0)(model.output)])
    found, expected = keras_nnip.predict(graph, x * 0.5)[0], keras_nnip.predict(model, x)
    np.testing.assert_array_equal(found.interval(), expected.interval())
    assert keras_nnip.report(same).guarantee == keras_nnip.report(graph).guarantee == "conformal"


@pytest.mark.filterwarnings("ignore:These targets")
def test_a_setting_that_changes_in_place_is_noticed_and_so_is_its_undoing():
    class Times(layers.Layer):
        factor = 1.0

        def call(self, x):
            return self.factor * x

    own, stock = Times(), layers.Rescaling(2.0)
    body = [own, layers.Dense(8, "relu"), layers.Dense(1), stock]
    model = keras_nnip.attach(keras.Sequential([keras.Input((3,)), *body]), num_points=8)
    calibrate(model, X, Y)
    weights, mean = model.get_weights(), keras_nnip.predict(model, X).mean()
    for layer, name, value in [(own, "factor", 2.0), (stock, "scale", 2.01)]:
        old = getattr(layer, name)
        setattr(layer, name, value)
        with pytest.raises(RuntimeError, match="stale"):
            keras_nnip.predict(model, X)
        setattr(layer, name, old)
        support.assert_usable(keras_nnip.predict(model, X))
    stock.scale = 3.0
    calibrate(model, X, Y)
    keras_nnip.predict(model, X)
    stock.scale = 2.0
    model.set_weights(weights)
    np.testing.assert_allclose(keras_nnip.predict(model, X).mean(), mean, atol=1e-6)


@pytest.mark.filterwarnings("ignore:These targets", "ignore:The error bars may be")
def test_constants_in_ops_and_lambdas_count_and_half_precision_does_not(tmp_path):
    def build(divisor=255, means=(1, 2, 3), shift=1000, dtype="float32", closure=True):
        start = keras.Input((None, 3))
        pooled = layers.GlobalMaxPooling1D()(layers.Conv1D(4, 1)(start / divisor - np.array(means)))
        output = layers.Dense(1, dtype=dtype)(layers.Dense(8, "relu", dtype=dtype)(pooled))
        output = layers.Lambda(lambda z: z + shift)(output) if closure else output
        return keras_nnip.attach(keras.Model(start, output), num_points=8)

    model, x = build(), X[:, None]
    calibrate(model, x, Y + 1000)
    for change in ({"divisor": 256}, {"means": (1, 2, 3.1)}, {"shift": 1003}):
        other = build(**change)
        other.set_weights(model.get_weights())
        with pytest.raises(RuntimeError, match="stale"):
            keras_nnip.report(other)
    model, half = build(closure=False), build(dtype="mixed_bfloat16", closure=False)
    calibrate(model, x, Y)
    model.save(tmp_path / "m.keras")
    half.set_weights(model.get_weights())
    for same in (half, keras.saving.load_model(tmp_path / "m.keras")):
        support.assert_usable(keras_nnip.predict(same, x))


@pytest.mark.filterwarnings("ignore:These targets")
def test_a_setting_outside_the_nested_model_that_has_the_head_counts():
    scaler = layers.Rescaling(2.0)
    model = keras.Sequential(
        [keras.Input((3,)), scaler, layers.Dense(3), support.mlp(support.head())]
    )
    calibrate(model, X, Y, validation_data=support.table(seed=1))
    scaler.scale = 2.001
    with pytest.raises(RuntimeError, match="stale"):
        keras_nnip.predict(model, X)
