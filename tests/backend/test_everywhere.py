"""What must hold on each backend, and between them."""

import importlib.util
import os
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import keras_nnip
from keras_nnip import UncertaintyCallback, calibrate, losses, metrics, predict
from keras_nnip._backend import backend
from tests import support
from tests.support import head, mlp, only_on

X, Y = support.table()
foreign = only_on("jax", "torch")


@pytest.fixture(scope="module")
def model():
    return support.calibrated()


def _scoring(model, **arguments):
    model.compile("sgd", losses.GaussianNLL(), metrics=[metrics.IntervalWidth()], **arguments)
    return model


@pytest.mark.parametrize("adopts", [True, False])
def test_fit_gives_the_same_weights_with_a_head_that_calibrates_each_epoch(adopts):
    found = []
    for with_head in (False, True):
        keras.utils.set_random_seed(0)
        body = [layers.BatchNormalization(), layers.Dropout(0.3)]
        last = [layers.Dense(1)] * (adopts or not with_head) + [head()] * with_head
        model = mlp(*body, *last)
        start = np.random.default_rng(0)
        for weight in model.trainable_weights:
            weight.assign(start.normal(size=weight.shape))
        model.compile("adam", "mse")
        keras.utils.set_random_seed(1)
        model.fit(X, Y, epochs=2, verbose=0, callbacks=[UncertaintyCallback(every=1)] * with_head)
        found.append([weight.numpy() for weight in model.trainable_weights])
    np.testing.assert_equal(*found)


def test_the_backends_own_tensors_are_data():
    data = X, Y, np.ones_like(Y)
    native, plain = support.compiled(), support.compiled()
    plain.set_weights(native.get_weights())
    answers = []
    for model, (x, y, weight) in [(native, map(ops.convert_to_tensor, data)), (plain, data)]:
        held_out = x[150:], y[150:]
        calibrate(model, x[:150], y[:150], sample_weight=weight[:150], validation_data=held_out)
        keras_nnip.update(model, x[:5] + 1, y[:5])
        keras_nnip.conformalize(model, x + 0.1, y, groups=x[:, 0] > 0)
        keras_nnip.track(model, x[:20], y[:20])
        answers.append(
            [
                *predict(model, iter([x[:9], x[9:]])).interval(0.8, groups=x[:, 0] > 0),
                model(x)[x[:, 0] > 0].log_prob(Y[X[:, 0] > 0]),
                keras_nnip.joint(model, x[:5]).stddev(),
                keras_nnip.explain(model, x[:5]),
                keras_nnip.audit(model, x, y, by=x[:, 1] > 0).coverage,
            ]
        )
    for ours, theirs in zip(*answers, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_evaluate_follows_each_change_of_the_head_and_of_the_weights():
    model = _scoring(support.calibrated_copy())
    for change in (lambda: None, lambda: calibrate(model, X, 5 * Y)):
        change()
        width = 2 * 1.959964 * np.mean(model(X).stddev())
        for scores in (model.evaluate(X, Y, verbose=0), model.test_on_batch(X, Y)):
            assert scores[1] == pytest.approx(width, rel=1e-3)
    model.layers[0].bias.assign_add(np.ones(16))
    with pytest.warns(keras_nnip.UncertaintyWarning, match="variance of 1.*stale"):
        assert np.isnan(model.evaluate(X, Y, verbose=0)[1])


def test_the_loss_and_a_metric_in_a_function_of_your_own(model):
    metric = metrics.NLL()

    def score(x):
        dist = model(x)
        metric.update_state(Y, dist)
        return losses.GaussianNLL()(Y, dist)

    expected = -np.mean(model(X).log_prob(Y))
    np.testing.assert_allclose(support.array(support.in_graph(score)(X)), expected, 1e-4)
    np.testing.assert_allclose(support.array(metric.result()), expected, 1e-4)


def test_evaluate_leaves_out_padding():
    steps = np.tile(X[:, None], (1, 4, 1)) * np.tri(4)[np.arange(200) % 4, :, None]
    targets = np.where(steps.any(-1, keepdims=True), Y[:, None, None], 100)
    body = [layers.Masking(), layers.Dense(8, "relu"), head()]
    model = keras.Sequential([keras.Input((4, 3)), *body])
    model.compile("sgd", "mse", metrics=[metrics.NLL()])
    calibrate(model, steps, targets)
    expected = -np.mean(model(steps).log_prob(targets).numpy()[targets < 100])
    assert model.evaluate(steps, targets, verbose=0)[1] == pytest.approx(expected, rel=1e-3)


def test_a_variance_of_one_outside_fit_warns():
    model = _scoring(mlp(head()))
    with pytest.warns(keras_nnip.UncertaintyWarning, match="variance of 1.*not calibrated"):
        model.evaluate(X, Y, verbose=0)
    calibrate(model, X, Y)
    with pytest.warns(keras_nnip.UncertaintyWarning, match="variance of 1"):
        losses.GaussianNLL()(Y, model(X, training=True))


@foreign
def test_a_model_that_hides_its_layers_metrics_is_told_so():
    class Own(keras.Sequential):
        metrics = property(lambda self: [self._loss_tracker, self._compile_metrics])

    model = _scoring(Own([keras.Input((3,)), layers.Dense(8, "relu"), head()]))
    calibrate(model, X, Y)
    with pytest.warns(keras_nnip.UncertaintyWarning, match="variance of 1.*`metrics`"):
        model.evaluate(X, Y, verbose=0)


@pytest.mark.optimised
def test_ordinary_use_warns_of_nothing(tmp_path):
    x, y = support.table(400)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = _scoring(mlp(head()))
        model.fit(
            x, y, epochs=10, validation_split=0.2, verbose=0, callbacks=[UncertaintyCallback()]
        )
        model.evaluate(x, y, verbose=0)
        model.predict(x, verbose=0)
        model.save(tmp_path / "m.keras")
        predict(keras.saving.load_model(tmp_path / "m.keras"), x).interval()
        keras_nnip.explain(model, x[:3])
    assert not [str(w.message) for w in caught if issubclass(w.category, UserWarning)]


def test_an_answer_is_a_snapshot_of_the_inputs_and_of_the_weights():
    model, x = support.calibrated_copy(), X.copy()
    expected, dist = support.sd(model, X), model(x)
    x += 1
    model.fit(X, Y, verbose=0, callbacks=[UncertaintyCallback()])
    np.testing.assert_array_equal(dist.stddev(), expected)


@pytest.mark.optimised
def test_small_batches_of_changing_shapes_come_back_in_their_order():
    body = [layers.Dense(8, "relu"), layers.GlobalAveragePooling1D(), layers.Dense(8, "relu")]
    model = keras.Sequential([keras.Input((None, 1)), *body, head()])
    calibrate(model, X[..., None], Y)
    sizes = [(150, 3)] * 5 + [(7, 2), (7, 2), (1, 2), (7, 3)]
    rng = np.random.default_rng(0)
    batches = [rng.normal(size=(*size, 1)).astype("float32") for size in sizes]
    found = predict(model, ((x,) for x in batches))
    for part in ("mean", "stddev"):
        expected = np.concatenate([getattr(model(x), part)() for x in batches])
        np.testing.assert_allclose(getattr(found, part)(), expected, rtol=1e-4, atol=1e-6)


def test_a_layer_after_a_head_gets_the_networks_output(model):
    outer = keras.Sequential([keras.Input((3,)), model, layers.Rescaling(2.0)])
    np.testing.assert_array_equal(support.array(outer(X)), 2 * model(X).numpy())


@foreign
def test_training_true_and_arithmetic_give_native_tensors(model):
    dist = model(X)
    for native in (model(X, training=True), dist + 0, dist.reshape(-1, 1)):
        assert ops.is_tensor(native)
        np.testing.assert_array_equal(support.array(native), dist.mean())
    np.testing.assert_array_equal(ops.convert_to_tensor(dist.stddev().numpy()), dist.stddev())


def test_arithmetic_takes_error_bars_and_arrays(model):
    dist, mean = model(X), model.predict(X, verbose=0)
    upper = mean + 2 * dist.stddev().numpy()
    np.testing.assert_allclose((dist + 2 * dist.stddev()).numpy(), upper, atol=1e-6)
    np.testing.assert_allclose(support.array(dist - upper), mean - upper, atol=1e-6)


@pytest.mark.parametrize("name", ["std", "var"])
def test_the_spread_of_the_predictions_never_passes_for_an_error_bar(model, name):
    with pytest.raises(AttributeError, match=name):
        getattr(model(X), name)


def test_the_state_keeps_every_bit(model):
    other = support.compiled()
    other.set_weights(model.get_weights())
    ours, theirs = (each.layers[-1]._state.now().arrays() for each in (model, other))
    np.testing.assert_equal(ours, theirs)
    assert any(np.any(value != value.astype("float32")) for value in ours.values())


@foreign
def test_strings_get_a_clear_error(model):
    with pytest.raises(TypeError, match=r"no tensors of strings.*KERAS_BACKEND=tensorflow"):
        predict(model, np.array([["a", "b", "c"]]))


_OTHER_BACKEND = """
import sys, keras, numpy as np, keras_nnip
from tests import support
folder, (x, y) = sys.argv[1], support.table()
model = keras.saving.load_model(folder + "/here.keras", compile=False)
opened = keras_nnip.predict(model, x).stddev()
model.save_weights(folder + "/passed_on.weights.h5")
keras_nnip.calibrate(model, x, y)
model.save(folder + "/there.keras")
np.save(folder + "/sd.npy", [opened, keras_nnip.predict(model, x).stddev()])
"""


@foreign
@pytest.mark.parametrize("other", sorted({"tensorflow", "jax"} - {support.BACKEND}))
def test_files_move_and_another_backend_calibrates_alike(model, other, tmp_path):
    if importlib.util.find_spec(other) is None:
        pytest.skip(f"needs {other}")
    model.save(tmp_path / "here.keras")
    support.run_python("-c", _OTHER_BACKEND, tmp_path, env=os.environ | {"KERAS_BACKEND": other})
    (opened, calibrated), sd = np.load(tmp_path / "sd.npy"), support.sd(model, X)
    np.testing.assert_allclose(opened, sd, 1e-4)
    np.testing.assert_allclose(calibrated, sd, 5e-3)
    there = keras.saving.load_model(tmp_path / "there.keras", compile=False)
    np.testing.assert_allclose(support.sd(there, X), calibrated, 1e-4)
    there.load_weights(tmp_path / "passed_on.weights.h5")
    np.testing.assert_equal(*(each.layers[-1]._state.now().arrays() for each in (there, model)))


@foreign
def test_export_carries_a_layer_that_only_this_process_knows(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class Doubled(layers.Layer):
        def call(self, x):
            return ops.add(x, x)

    model = keras.Sequential([keras.Input((3,)), Doubled(), layers.Dense(8, "relu"), head()])
    calibrate(model, X, Y)
    keras_nnip.export(model, tmp_path / "m.onnx", "onnx", levels=[0.9])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    served = session.run(["stddev", "upper_90"], {session.get_inputs()[0].name: X})
    np.testing.assert_allclose(served, [model(X).stddev(), model(X).interval()[1]], 1e-3, 1e-4)


@foreign
def test_export_refuses_a_network_that_tensorflow_runs_otherwise(tmp_path):
    class Shifted(layers.Layer):
        def call(self, x):
            return ops.add(x, 3.0 * (keras.backend.backend() == "tensorflow"))

    model = keras.Sequential([keras.Input((3,)), Shifted(), head(hidden=layers.Dense(8, "relu"))])
    calibrate(model, X, Y)
    with pytest.raises(ValueError, match="predicts otherwise"):
        keras_nnip.export(model, tmp_path / "served")
    assert not list(tmp_path.iterdir())


@foreign
@pytest.mark.parametrize("limited", [None, "growth", "limit", "environment"])
def test_a_gpu_that_tensorflow_would_fill_warns_once(limited, monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["gpu"])
    monkeypatch.setattr(tf.config.experimental, "get_memory_growth", lambda _: limited == "growth")
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: limited == "limit")
    monkeypatch.setenv("TF_FORCE_GPU_ALLOW_GROWTH", str(limited == "environment").lower())
    backend.check.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        head(), head()
    told = [w for w in caught if 'set_visible_devices([], "GPU")' in str(w.message)]
    assert len(told) == (limited is None)
