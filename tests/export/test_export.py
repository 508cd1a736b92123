"""Exported artifacts, served by a process that has imported neither keras_nnip nor TFP."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf import saved_model_pb2

from keras_nnip import attach, calibrate, conformalize, export, kernels
from tests import support
from tests.export.runtimes import FORMATS, serve

pytestmark = pytest.mark.slow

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


@pytest.mark.parametrize("kind", FORMATS)
def test_an_artifact_returns_named_tensors_for_any_batch_size(models, kind, tmp_path):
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


def test_litert_warns_and_errs_on_the_wide_side_where_float32_is_too_coarse(tmp_path):
    x = np.linspace(-2, 2, 300)[:, None]
    model = support.mlp(support.head(num_points=64), columns=1)
    calibrate(model, x, np.sin(x))
    held_out, new = np.random.default_rng(0).uniform(-2, 2, (2, 500, 1)).astype("float32")
    low, high = model(new).interval()
    assert np.mean((low <= np.sin(new)) & (np.sin(new) <= high)) > 0.9  # down to rounding
    conformalize(model, held_out, np.sin(held_out))
    with pytest.warns(UserWarning, match="only float32.*wide side"):
        export(model, tmp_path / "m.tflite", format="litert", levels=[0.9])
    runner = tf.lite.Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    served = runner(**dict.fromkeys(runner.get_input_details(), x.astype("float32")))
    ratio = served["stddev"] / support.sd(model, x)
    assert ratio.min() > 0.98 and np.median(ratio) < 1.25
    served = runner(**dict.fromkeys(runner.get_input_details(), new))
    assert np.mean((served["lower_90"] <= np.sin(new)) & (np.sin(new) <= served["upper_90"])) > 0.87


def test_a_saved_model_with_no_levels_opens_where_float32_is_too_coarse(tmp_path):
    x = np.linspace(-2, 2, 300, dtype="float32")[:, None]
    model = support.mlp(support.head(num_points=64), columns=1)
    calibrate(model, x, np.sin(x))
    export(model, tmp_path / "m")
    loaded = tf.saved_model.load(str(tmp_path / "m"))
    np.testing.assert_allclose(loaded.serve(x)["stddev"], support.sd(model, x), rtol=0.01)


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


def test_onnx_takes_normalization_and_an_angle_in_float64(tmp_path):
    x, scaler = np.linspace(-2, 2, 300, dtype="float32")[:, None], layers.Normalization()
    scaler.adapt(x)
    body = [scaler, layers.Dense(8, "relu"), support.head(kernel=kernels.NTK(), num_points=64)]
    model = keras.Sequential([keras.Input((1,), name="x"), *body])
    calibrate(model, x, np.sin(x))
    export(model, tmp_path / "m.onnx", "onnx")
    assert any("/float64_" in node.name for node in onnx.load(tmp_path / "m.onnx").graph.node)
    served = serve("onnx", tmp_path / "m.onnx", x=2 * x)
    np.testing.assert_allclose(served["stddev"], support.sd(model, 2 * x), rtol=1e-3)


@pytest.mark.parametrize("kind", ["litert", "onnx"])
def test_several_inputs_reach_the_right_places(kind, tmp_path):
    inputs = [keras.Input((3,), name="Z-side"), keras.Input((3,), name="a")]
    model = keras.Model(inputs, support.head(1)(layers.Subtract()(inputs)))
    calibrate(model, [X, X[::-1]], Y)
    export(model, tmp_path / "new" / "m", kind)
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["m"]


def test_a_model_that_a_format_cannot_run_leaves_the_earlier_file(tmp_path):
    python = layers.Lambda(
        lambda x: tf.ensure_shape(tf.numpy_function(np.sin, [x], x.dtype), x.shape), lambda s: s
    )
    model = keras.Sequential(
        [keras.Input((3,)), python, layers.Dense(4, "relu"), support.head(method="units")]
    )
    calibrate(model, X, Y)
    path = tmp_path / "m.onnx"
    path.write_text("earlier")
    with pytest.raises(ValueError, match=r"does not run in the format 'onnx'.*PyFunc"):
        export(model, path, "onnx")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_an_artifact_that_runs_but_differs_is_not_written(tmp_path):
    shift = layers.Lambda(lambda x: x + 3.0 * (not tf.executing_eagerly()))
    model = support.mlp(shift, layers.Dense(1), support.head())
    calibrate(model, X, Y)
    with pytest.raises(ValueError, match="differs from the model in mean"):
        export(model, tmp_path / "served")
    assert not list(tmp_path.iterdir())


def test_a_saved_model_splits_its_products_only_away_from_the_cpu(tmp_path):
    model = support.mlp(layers.Dense(3, "softmax"), support.head())
    calibrate(model, X)
    export(model, tmp_path)
    saved = saved_model_pb2.SavedModel.FromString((tmp_path / "saved_model.pb").read_bytes())
    functions = {f.signature.name: f for f in saved.meta_graphs[0].graph_def.library.function}
    (case,) = [node for f in functions.values() for node in f.node_def if "Case" in node.op]
    branches = [functions[branch.name].node_def for branch in case.attr["branches"].list.func]
    assert [any(node.op == "Bitcast" for node in nodes) for nodes in branches] == [False, True]


@pytest.mark.parametrize("kind", ["litert", "onnx"])
@pytest.mark.filterwarnings("ignore:LiteRT has only")
def test_every_built_in_activation_exports(kind, tmp_path):
    others = {"get", "serialize", "deserialize", "threshold"}  # the last has no default arguments
    names = [name for name in dir(keras.activations) if name[0] != "_" and name not in others]
    inputs = keras.Input((3,), name="x")
    hidden = layers.Dense(4)(inputs)
    parts = [layers.Activation(name)(hidden) for name in names]
    looped = layers.SimpleRNN(2, "gelu", unroll=kind == "litert")(layers.Reshape((2, 2))(hidden))
    features = layers.Concatenate()([*parts, looped])
    model = keras.Model(inputs, [support.head(1, name="gp")(hidden), features])
    calibrate(model, X, [Y, Y])
    export(model, tmp_path / "m", kind)
    (served,) = (v for k, v in serve(kind, tmp_path / "m", x=X).items() if k.endswith("output"))
    np.testing.assert_allclose(served, support.array(model(X)[1]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), [("floor area", {}), ("Group", {"groups": [1]})])
def test_an_input_with_an_unfit_name_gets_a_remedy_that_works(name, options, tmp_path):
    inputs = keras.Input((3,), name=name)
    model = keras.Model({name: inputs}, support.head(1)(layers.Dense(4, "relu")(inputs)))
    calibrate(model, {name: X}, Y)
    held_out, targets = support.table(seed=1)
    conformalize(model, {name: held_out}, targets, groups=np.ones(len(targets), int))
    options = options | {"levels": [0.9] * bool(options)}
    with pytest.raises(ValueError, match=f"input named '{name}'.*input_signature"):
        export(model, tmp_path / "m", **options)
    assert not list(tmp_path.iterdir())
    signature = {name: tf.TensorSpec([None, 3], name="area")}
    export(model, tmp_path / "m", input_signature=signature, **options)
    rest = {"group": np.zeros(len(X), "int32")} if "groups" in options else {}
    served = serve("tf_saved_model", tmp_path / "m", area=X, **rest)
    np.testing.assert_allclose(served["stddev"], support.sd(model, {name: X}), rtol=1e-3)
