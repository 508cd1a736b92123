"""What can be checked of a GPU without one, and the tests that need one."""

import traceback
from contextlib import contextmanager
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels as registry
from tensorflow.python.framework import op_callbacks, op_def_registry, ops
from tensorflow.python.ops import gen_math_ops

from keras_nnip import (
    UncertaintyCallback,
    attach,
    calibrate,
    conformalize,
    kernels,
    predict,
    track,
    update,
)
from keras_nnip._api.predict import as_ready
from keras_nnip._core.arithmetic import Arithmetic
from keras_nnip._core.linalg import cast
from keras_nnip._core.rows import Rows
from keras_nnip._format import packing
from keras_nnip._gp.sparse import Sums
from keras_nnip._layer import evaluation, fingerprint
from keras_nnip._layer.evaluation import Serving
from tests import support

X, Y = support.table(1000, 8)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The units explain")]
needs_gpu_kernels = pytest.mark.skipif(
    not tf.test.is_built_with_gpu_support(), reason="This TensorFlow lists no GPU kernels."
)


def _in(arithmetic, model, x):
    return as_ready(model(x), Serving(arithmetic, arithmetic))


def _model(method="full", **head_args):
    model = support.mlp(support.head(method=method, num_points=128, **head_args), columns=8)
    calibrate(model, X, Y)
    return model


def _functions(model):
    state = model.layers[-1]._state
    features, family = state.blocks()["process"].features, state.setup.family

    def statistics(x):
        rows = Rows(x, model.layers[0](x), x[:, :1], x[:, :1], tf.ones_like(x[:, :1]), x[:, 0])
        return features.statistics(rows, family).gram

    def smoother_sums(x):
        x = tf.cast(x, tf.float64)
        sums = Sums.of(basis.design(features.embed(x)), x[:, :1], tf.ones_like(x[:, :1]))
        return basis.gp.finished(sums).gram

    def prediction(arithmetic):
        def sd(x):
            dist = _in(arithmetic, model, x)
            return tf.concat([dist.stddev(), dist.novelty(), *dist.interval(), dist.p_value()], 1)

        return sd

    found = [statistics, prediction(Arithmetic.SPLIT), prediction(Arithmetic.FLOAT64)]
    if state.setup.layout.full:
        basis = state.blocks()["predictive"].smoother.in_use(many_rows=True)
        found += [smoother_sums]
    return found


def _gpu_kernels(op, types):
    def fits(kernel):
        rules = (rule for rule in kernel.constraint if rule.name in types)
        return all(types[rule.name] in rule.allowed_values.list.type for rule in rules)

    kernels = registry.get_registered_kernels_for_op(op).kernel
    return [each for each in kernels if each.device_type in ("GPU", "DEFAULT") and fits(each)]


def _is_type(op, attribute):
    return any(a.name == attribute and a.type == "type" for a in op_def_registry.get(op).attr)


def _types(node):
    return {name: attr.type for name, attr in node.attr.items() if attr.type}


class Op(NamedTuple):
    name: str
    types: dict
    placed_on_cpu: bool
    largest: int  # the entries of its largest tensor, where that is known
    callers: set


@contextmanager
def _ops_run():
    """Those that the package runs or traces. A function that is traced already shows none."""
    found = []

    def note(op, inputs, attrs, outputs, op_name=None, graph=None):
        op = tf.compat.as_str(op)
        frames = (frame for frame, _ in traceback.walk_stack(None))
        callers = {f.f_code.co_name for f in frames if "keras_nnip" in f.f_globals["__name__"]}
        if not callers or not outputs or not op_def_registry.get(op):
            return
        if tf.is_symbolic_tensor(outputs[0]):
            types, scope = _types(outputs[0].op.node_def), outputs[0].device
        else:
            pairs = zip(attrs[::2], attrs[1::2], strict=True) if attrs else ()
            types = {k: int(getattr(v, "as_datatype_enum", v)) for k, v in pairs if _is_type(op, k)}
            scope = context.context().device_name
        sizes = [tensor.shape.num_elements() or 0 for tensor in (*inputs, *outputs)]
        found.append(Op(op, types, "CPU" in scope, max(sizes), callers))

    evaluation._traced.cache_clear()
    op_callbacks.add_op_callback(note)
    try:
        yield found
    finally:
        op_callbacks.remove_op_callback(note)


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
        assert not {(n.op, n.attr["T"].type) for n in nodes if not _gpu_kernels(n.op, _types(n))}


def _with_ids(outputs):
    numbers, ids = keras.Input((8,)), keras.Input((1,), dtype="int32")
    joined = layers.Concatenate()([numbers, layers.Flatten()(layers.Embedding(6, 2)(ids))])
    return keras.Model([numbers, ids], layers.Dense(outputs)(layers.Dense(16, "relu")(joined)))


IDS = np.arange(len(X))[:, None] // 200
WIDE = support.table(len(X), 140)[0]
KINDS = {
    "ids and outputs": (lambda: _with_ids(2), {}, [X, IDS], np.c_[Y, X[:, 1]]),
    "counts": (
        lambda: support.mlp(layers.Dense(1, "softplus"), columns=140),
        {"likelihood": "poisson"},
        WIDE,
        np.round(Y + 2).clip(0),
    ),
    "units": (lambda: support.mlp(layers.Dense(1), columns=8), {"method": "units"}, X, Y),
    "classes": (lambda: support.mlp(layers.Dense(3, "softmax"), columns=8), {}, X, IDS % 3),
    "bernoulli": (lambda: support.mlp(layers.Dense(1, "sigmoid"), columns=8), {}, X, 1.0 * (Y > 0)),
}


@needs_gpu_kernels
@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_each_op_of_each_step_has_a_gpu_kernel_or_is_placed_on_the_cpu(kind):
    network, arguments, x, y = KINDS[kind]
    model = attach(network(), num_points=20, **arguments)

    def rows(start, stop):
        return tf.nest.map_structure(lambda each: each[start:stop], (x, y))

    with _ops_run() as run:
        calibrate(model, *rows(0, 500), validation_data=rows(500, 700))
        update(model, *rows(700, 800))
        conformalize(model, *rows(800, 1000), groups=IDS[:200])
        if kind not in ("classes", "bernoulli"):
            track(model, *rows(800, 1000))
    free = [op for op in run if not op.placed_on_cpu]
    distinct = {(op.name, tuple(op.types.items())) for op in free}
    assert not [(name, types) for name, types in distinct if not _gpu_kernels(name, dict(types))]

    on_device = set().union(*(op.callers for op in free))
    on_cpu = set().union(*(op.callers for op in run if op.placed_on_cpu))
    assert {"statistics_of", "moments"} <= on_device and "statistics_of" not in on_cpu
    small_fits = {
        "condition",
        "maximise_evidence",
        "fit_metric",
        "fit_noise_shape",
        "fit_temperature",
    }
    assert small_fits & on_cpu and not small_fits & on_device


@needs_gpu_kernels
@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
@pytest.mark.parametrize("classes", [False, True])
def test_the_sums_of_many_rows_stay_on_the_device(classes, monkeypatch):
    (x, y), read, to_host = support.table(3 * 4096, 8), [], ops.EagerTensor._numpy
    y, last = (1 * (y > 0), layers.Dense(2, "softmax")) if classes else (y, layers.Dense(1))
    model = attach(support.mlp(last, columns=8), num_points=20)

    def noting(tensor, *_, **__):
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if tensor.shape.rank == 2 and len(tensor) > 1000 and {"sums", "samples"} & callers:
            read.append(tensor.shape[1])
        return to_host(tensor)

    # NumPy reads a CPU's tensors as buffers, which no method would see.
    def watched(function):
        return lambda v, *a, **k: function(noting(v) if tf.is_tensor(v) else v, *a, **k)

    monkeypatch.setattr(ops._EagerTensorBase, "numpy", noting)
    for name in ("asarray", "array", "isfinite"):
        monkeypatch.setattr(np, name, watched(getattr(np, name)))
    with _ops_run() as found:
        calibrate(model, x[:8192], y[:8192], validation_data=(x[-200:], y[-200:]))
        update(model, x[4000:-200] * 1.01, y[4000:-200])
    monkeypatch.undo()
    # Only what is hashed and screened is read on the host: inputs, outputs, targets and weights.
    assert set(read) <= {1, 8, model.outputs[0].shape[1]}
    summing = [op for op in found if {"design", "gram_matrix", "finished"} & op.callers]
    summing = [op for op in summing if not {"fit_noise_shape", "_best_length"} & op.callers]
    assert {"design", "gram_matrix"} <= set().union(*(op.callers for op in summing))
    assert not [op for op in summing if op.placed_on_cpu or not _gpu_kernels(op.name, op.types)]


@needs_gpu_kernels
def test_an_eager_answer_moves_no_weights_and_no_table_between_devices(monkeypatch):
    model = support.mlp(support.head(), columns=8, width=512)
    calibrate(model, X[:500], Y[:500])
    conformalize(model, X[500:], Y[500:])

    def answers():
        dist = model(X[:3])
        return [dist.stddev(), *dist.interval(), *dist.total().interval(), dist.p_value()]

    expected, read, asarray = answers(), [], np.asarray
    for module in (fingerprint, packing):
        monkeypatch.setattr(module, "is_on_host", lambda tensor: False)
    monkeypatch.setattr(np, "asarray", lambda v, *a, **k: read.append(v) or asarray(v, *a, **k))
    with _ops_run() as run:
        found = answers()
    monkeypatch.undo()
    np.testing.assert_array_equal(found, expected)
    assert all(tf.size(value) < 128 for value in read if tf.is_tensor(value))
    large = [op for op in run if op.largest > 1000 and op.name != "Shape"]
    assert any("checksum" in op.callers for op in large)
    for op in large:
        # A GPU's kernels for int32 work in the host's memory.
        on_host = {name for k in _gpu_kernels(op.name, op.types) for name in k.host_memory_arg}
        assert "Const" not in op.name and not on_host & {"output", "z"}, op


def _rounded_to_tf32(tensor):
    if tensor.dtype != tf.float32:
        return tensor
    bits = tf.bitcast(tensor, tf.int32) + 2**12
    return tf.bitcast(tf.bitwise.bitwise_and(bits, -(2**13)), tf.float32)


def _emulate_tf32(monkeypatch, request):
    def product(a, b, transpose_a, transpose_b, **_):
        a, b = map(_rounded_to_tf32, (a, b))
        return matmul(a=a, b=b, transpose_a=transpose_a, transpose_b=transpose_b)

    matmul = tf.raw_ops.MatMul
    monkeypatch.setattr(gen_math_ops, "mat_mul", product)
    evaluation._traced.cache_clear()
    request.addfinalizer(evaluation._traced.cache_clear)


@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
def test_totals_and_unseen_categories_hold_under_tf32_products(monkeypatch, request):
    model = attach(_with_ids(4), num_points=8)
    calibrate(model, [X, IDS], X[:, :4] + X[:, 4:5])
    dist = predict(model, [X, IDS])
    categories = cast(model.layers[-1]._state.blocks()["process"].features.categories, tf.float32)

    def figures():
        with Arithmetic.float32_here().in_use():
            share = categories.unknown_share(tf.fill([1, 1], 5.0))
        return dist.total().stddev(), share

    exact = figures()
    _emulate_tf32(monkeypatch, request)
    unguarded = figures()
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    for guarded, rough, right in zip(figures(), unguarded, exact, strict=True):
        assert np.abs(guarded / right - 1).max() < 2e-6 < np.abs(rough / right - 1).max()


def test_the_sd_holds_under_tf32_products(monkeypatch, request):
    model = _model(kernel=kernels.Matern(length_scale=1.5))
    assert model.layers[-1]._state.stamp().float32_suffices
    exact = _in(Arithmetic.FLOAT64, model, X).stddev()
    _emulate_tf32(monkeypatch, request)
    unguarded = tf.function(lambda x: model(x).stddev())(X)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
    guarded = tf.function(lambda x: model(x).stddev())(X)
    assert np.abs(guarded / exact - 1).max() < 0.02 < np.abs(unguarded / exact - 1).max()


no_gpu = pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="There is no GPU.")


@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=[pytest.mark.gpu, no_gpu])])
@pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
def test_from_fit_to_a_reloaded_file_a_device_agrees_with_the_cpu(device, tmp_path):
    x, y = support.table(16_000, 8)
    with tf.device(device):
        model = support.mlp(support.head(num_points=64), columns=8)
        model.compile("adam", "mse")
        model.fit(x[:9000], y[:9000], epochs=3, callbacks=[UncertaintyCallback()], verbose=0)
        update(model, x[9000:14_000], y[9000:14_000])
        conformalize(model, x[14_000:15_000], y[14_000:15_000])
        model.save(tmp_path / "m.keras")
        found = predict(model, x[15_000:])
        low, high = found.interval(0.9)
        assert device in found.stddev().device
    assert 0.86 < np.mean((low[:, 0] <= y[15_000:]) & (y[15_000:] <= high[:, 0])) < 0.94
    with tf.device("CPU"):
        loaded = keras.saving.load_model(tmp_path / "m.keras")
        exact = _in(Arithmetic.FLOAT64, loaded, x[15_000:])
        np.testing.assert_allclose(found.stddev(), exact.stddev(), rtol=0.02)
        np.testing.assert_allclose([low, high], exact.interval(0.9), atol=0.02)
        # The CPU's own sums give the same error bars.
        calibrate(loaded, x[:9000], y[:9000])
        update(loaded, x[9000:14_000], y[9000:14_000])
        assert np.median(np.abs(loaded(x[15_000:]).stddev() / found.stddev() - 1)) < 0.03
