"""What can be checked of a GPU without one, and the tests that need one."""

import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.framework import kernels as registry
from tensorflow.python.ops import gen_math_ops

from keras_nnip import UncertaintyCallback, calibrate, conformalize, predict
from keras_nnip._api.predict import as_ready
from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.rows import Rows
from keras_nnip._inference.schema import FLOAT32_TOLERANCE
from keras_nnip._layer import evaluation
from keras_nnip._layer.evaluation import Serving
from tests import support

X, Y = support.table(1000, 8)
pytestmark = pytest.mark.filterwarnings("ignore:The units explain")


def _in(arithmetic, model, x):
    return as_ready(model(x), Serving(arithmetic, arithmetic))


def _model(method="full"):
    model = support.mlp(support.head(method=method, num_points=128), columns=8)
    calibrate(model, X, Y)
    return model


def _functions(model):
    state = model.layers[-1]._state
    features, family = state.blocks()["process"].features, state.setup.family

    def statistics(x):
        rows = Rows(x, model.layers[0](x), x[:, :1], x[:, :1], tf.ones_like(x[:, :1]), x[:, 0])
        return features.statistics(family, rows).gram

    def prediction(arithmetic):
        def sd(x):
            dist = _in(arithmetic, model, x)
            return tf.concat([dist.stddev(), dist.novelty(), *dist.interval(), dist.p_value()], 1)

        return sd

    return statistics, prediction(Arithmetic.SPLIT), prediction(Arithmetic.FLOAT64)


def _has_gpu_kernel(node):
    def fits(kernel):
        return kernel.device_type in ("GPU", "DEFAULT") and all(
            node.attr[rule.name].type in rule.allowed_values.list.type for rule in kernel.constraint
        )

    return any(map(fits, registry.get_registered_kernels_for_op(node.op).kernel))


def _classifier_functions():
    model = support.mlp(layers.Dense(3, "softmax"), support.head(), columns=8)
    calibrate(model, X[:500], X[:500, :3].argmax(1))
    conformalize(model, X[500:], X[500:, :3].argmax(1))

    def decisions(x):
        dist = _in(Arithmetic.SPLIT, model, x)
        chosen = tf.cast([dist.prediction_set()[:, 0], dist.accept(0.9)], tf.float32)
        shares = 0 * dist.probs()[:, :2] + tf.reduce_mean(chosen, 1)
        return tf.concat([dist.novelty(), dist.predictive().probs_parameter(), shares], 1)

    return [decisions]


@pytest.mark.parametrize("method", ["full", "units", "classifier"])
def test_statistics_and_prediction_compile_and_have_gpu_kernels(method):
    found = _classifier_functions() if method == "classifier" else _functions(_model(method))
    for function in found:
        compiled = tf.function(function, jit_compile=True)(X)
        np.testing.assert_allclose(compiled, function(X), rtol=2e-3, atol=1e-2)
        np.testing.assert_allclose(compiled[:, 0], function(X)[:, 0], rtol=2e-3, atol=1e-4)
        graph = (
            tf.function(function)
            .get_concrete_function(tf.TensorSpec([None, 8]))
            .graph.as_graph_def()
        )
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        assert not [node.op for node in nodes if "PyFunc" in node.op]
        if not tf.test.is_built_with_gpu_support():
            pytest.skip("This TensorFlow has no GPU kernels to look up. The rest passed.")
        assert not {(n.op, n.attr["T"].type) for n in nodes if not _has_gpu_kernel(n)}


def test_the_sd_holds_under_tf32_products(monkeypatch, request):
    request.addfinalizer(evaluation._traced.cache_clear)
    model, matmul = _model(), tf.raw_ops.MatMul
    assert model.layers[-1]._state.stamp().float32_error < FLOAT32_TOLERANCE
    exact = _in(Arithmetic.FLOAT64, model, X).stddev()

    def traced_anew():
        evaluation._traced.cache_clear()
        return tf.function(lambda x: model(x).stddev())(X)

    def rounded(tensor):
        if tensor.dtype != tf.float32:
            return tensor
        bits = tf.bitcast(tensor, tf.int32) + 2**12
        return tf.bitcast(tf.bitwise.bitwise_and(bits, -(2**13)), tf.float32)

    def tf32(a, b, transpose_a, transpose_b, **_):
        return matmul(a=rounded(a), b=rounded(b), transpose_a=transpose_a, transpose_b=transpose_b)

    monkeypatch.setattr(gen_math_ops, "mat_mul", tf32)
    unguarded = traced_anew()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    assert np.abs(traced_anew() / exact - 1).max() < 0.02 < np.abs(unguarded / exact - 1).max()


@pytest.mark.gpu
@pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="There is no GPU.")
def test_a_gpu_agrees_with_the_cpu():
    with tf.device("GPU"):
        model = support.mlp(support.head(num_points=128), columns=8)
        model.compile("adam", "mse")
        model.fit(X, Y, callbacks=[UncertaintyCallback()], verbose=0)
        found = predict(model, X).stddev()
    assert "GPU" in found.device
    with tf.device("CPU"):
        exact = _in(Arithmetic.FLOAT64, model, X).stddev()
    np.testing.assert_allclose(found, exact, rtol=0.02)
