"""Exported artifacts, served by a process that has imported neither keras_nnip nor TFP."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import attach, calibrate, export
from tests import support

X, Y = support.table()
SERVE = """
import sys, numpy as np
kind, folder = sys.argv[1:]
def load(path):
    if kind == "onnx":
        import onnxruntime
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda x: dict(zip(names, session.run(None, {session.get_inputs()[0].name: x})))
    import tensorflow as tf
    if kind == "tf_saved_model":
        loaded = tf.saved_model.load(path)
        return lambda x: loaded.serve(x)
    runner = tf.lite.Interpreter(path).get_signature_runner()
    return lambda x: runner(**dict.fromkeys(runner.get_input_details(), x))
x = np.load(folder + "/x.npy")
for index in range(3):
    serve = load(f"{folder}/{index}.{kind}")
    parts = [serve(x[:1]), serve(x[1:])]
    np.savez(f"{folder}/{index}", **{k: np.concatenate([p[k] for p in parts]) for k in parts[0]})
assert not {"keras_nnip", "tensorflow_probability"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def models():
    classifier = support.mlp(layers.Dense(3, "softmax"), support.head())
    calibrate(classifier, X)
    with pytest.warns(UserWarning, match="explain only"):
        return support.calibrated(), classifier, support.calibrated(method="units")


@pytest.mark.parametrize("kind", ["tf_saved_model", "litert", "onnx"])
def test_an_artifact_returns_named_tensors_for_any_batch_size(models, kind, tmp_path):
    if kind == "onnx" and "onnx" not in inspect.getdoc(keras.Model.export):
        pytest.skip("This Keras has no ONNX exporter.")
    for index, model in enumerate(models):
        export(model, tmp_path / f"{index}.{kind}", format=kind)
    np.save(tmp_path / "x.npy", 2 * X)
    support.run_python("-c", SERVE, kind, tmp_path)
    for index, model in enumerate(models):
        served, dist = np.load(tmp_path / f"{index}.npz"), model(2 * X)
        assert set(served) == {"mean", "stddev", "novelty"} | ({"probs"} if index == 1 else set())
        for name in served:
            np.testing.assert_allclose(served[name], getattr(dist, name)(), rtol=5e-3, atol=1e-5)


def test_string_inputs_and_several_outputs(tmp_path):
    words = keras.Input((1,), dtype="string", name="word")
    hidden = layers.Dense(4, "relu")(
        layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")(words)
    )
    plain = keras.Model({"word": words}, [layers.Dense(1, name=name)(hidden) for name in "pq"])
    model, x = (
        attach(plain, outputs="p", num_points=4),
        {"word": tf.constant(np.c_[["a", "b"] * 100])},
    )
    calibrate(model, x, [Y, Y])
    export(model, tmp_path)
    loaded = tf.saved_model.load(str(tmp_path))
    served = loaded.serve(x)
    assert set(served) == {"p_mean", "p_stddev", "p_novelty", "q_output"}
    np.testing.assert_allclose(served["p_stddev"], model(x)[0].stddev(), rtol=1e-3)


def test_keras_own_export_gives_the_mean(models, tmp_path):
    models[0].export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(X), models[0](X), atol=1e-6)


def test_litert_warns_where_float32_is_too_coarse(tmp_path):
    x = np.linspace(-2, 2, 300)[:, None]
    model = support.mlp(support.head(num_points=64), columns=1)
    calibrate(model, x, np.sin(x))
    with pytest.warns(UserWarning, match="only float32"):
        export(model, tmp_path / "m.tflite", format="litert")


def test_an_unknown_format(models, tmp_path):
    with pytest.raises(ValueError, match="must be one of"):
        export(models[0], tmp_path, format="pickle")
    with pytest.raises(ValueError, match="Pass format='litert'"):
        export(models[0], tmp_path / "model.tflite")


def test_litert_takes_a_recurrent_layer_only_unrolled(tmp_path):
    x, path = X.reshape(50, 4, 3), tmp_path / "model.tflite"
    looped, unrolled = (
        keras.Sequential([keras.Input((4, 3)), layers.LSTM(4, unroll=unroll), support.head(1)])
        for unroll in (False, True)
    )
    for model in (looped, unrolled):
        calibrate(model, x, Y[:50])
    with pytest.raises(ValueError, match="unroll=True"):
        export(looped, path, format="litert")
    export(unrolled, path, format="litert")
    runner = tf.lite.Interpreter(str(path)).get_signature_runner()
    served = runner(**dict.fromkeys(runner.get_input_details(), x))
    np.testing.assert_allclose(served["stddev"], support.sd(unrolled, x), rtol=1e-2)
