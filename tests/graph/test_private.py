"""One test for each private name that we rely on, so that an upgrade's break has a name."""

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
from keras import layers

from keras_nnip import _private
from tests import support

X, Y = support.table(8)


def _plain():
    model = support.mlp(layers.Dense(1))
    model.compile("sgd", "mse", loss_weights=[2.0], metrics=["mae"])
    return model


def test_keras_history_inbound_nodes_and_node_arguments():
    inputs, dense = keras.Input((3,)), layers.Dense(2)
    dense(keras.Input((3,)))
    node = _private.producer(dense(inputs))
    assert node.operation is dense and _private.arguments(node)[0][0] is inputs
    assert _private.producer(inputs) is None


def test_index_lookup_its_table_and_its_idf_weights():
    words = layers.TextVectorization(output_mode="tf_idf")
    words.adapt(["a b", "b"])
    table, idf = _private.adapted_parts(words)
    assert isinstance(table, tf.lookup.StaticHashTable) and table.size() == 2 and len(idf) == 3


def test_the_constants_of_bare_ops():
    inputs = keras.Input((3,))
    inner = keras.Model(inputs, layers.Dense(1)(inputs / 255) + 3)
    ops = _private.all_operations(keras.Sequential([inner]))
    assert [number for op in ops for number in _private.constants_of(op)] == [255, 3]


def test_flatten_layers():
    inner = _plain()
    assert inner.layers[0] in _private.all_layers(keras.Sequential([inner]))


def test_functional_inputs_struct_and_outputs_struct():
    graph = _private.functional_of(_plain())
    assert _private.input_structure(graph).shape == (None, 3)
    assert _private.output_structure(graph).shape == (None, 1)


def test_keras_mask_and_keras_logits():
    source, target = (
        layers.Activation("softmax")(layers.Masking()(np.ones((2, 3, 4)))),
        tf.zeros([1]),
    )
    _private.copy_annotations(source, target, logits=True)
    assert _private.mask_of(target).shape == (2, 3) and target._keras_logits.shape == (2, 3, 4)


def test_the_names_of_nan_to_num_and_of_a_recurrent_layers_state():
    assert _private.fills_nan(_private.producer(keras.ops.nan_to_num(keras.Input((1,)))).operation)
    layer = layers.GRU(2, stateful=True)
    layer(np.ones((1, 2, 3)))
    assert _private.is_recurrent_state(layer.states[0])


def test_autocast_scope():
    class Reader(layers.Dense):
        def call(self, x):
            with _private.uncast_weights():
                whole = tf.convert_to_tensor(self.kernel)
            return whole, tf.convert_to_tensor(self.kernel)

    assert [t.dtype for t in Reader(1, dtype="mixed_float16")(X)] == [tf.float32, tf.float16]


def test_symbolic_build():
    model, building = _plain(), []
    model.compile("sgd", lambda y, p: building.append(_private.calling()[1]) or p)
    model._symbolic_build(data_batch=(X, Y))
    assert building == [_private.Phase.FIT]


def test_tracker_and_untrack_variable():
    layer = _plain().layers[0]
    new = _private.replace_weights(layer, [layer.bias], lambda: layer.add_weight(shape=(2,)))
    assert [id(w) for w in layer.weights] == [id(layer.kernel), id(new)]


def test_compile_metrics_and_compile_loss():
    expected = {"loss_weights": [2.0], "metrics": ["mae"], "weighted_metrics": None}
    assert _private.compiled_metrics(_plain()) == expected


def test_get_data_adapter():
    assert [len(x) for x, _ in _private.numpy_batches((X, Y, None), 5)] == [5, 3]


def test_the_names_of_a_models_methods_on_the_stack():
    seen = []

    def spy(tensor):
        running = _private.evaluating()
        seen.append((*_private.calling(), running and (running.model, running.in_fit)))
        return tensor

    model = support.mlp(layers.Dense(1), layers.Lambda(spy, lambda shape: shape))
    model.compile("sgd", "mse", run_eagerly=True)
    for phase, evaluating, use in [
        ("CALL", None, lambda: model(X)),
        ("CALL", None, lambda: support.in_graph(model)(X)),
        ("FIT", None, lambda: model.fit(X, Y, verbose=0)),
        ("TEST", (model, True), lambda: model.fit(X, Y, validation_split=0.5, verbose=0)),
        ("TEST", (model, False), lambda: model.evaluate(X, Y, verbose=0)),
        ("SERVE", None, lambda: model.predict(X, verbose=0)),
    ]:
        use()
        models, found, x, running = seen[-1]
        assert models[-1] is model and (found, running) == (_private.Phase[phase], evaluating)
        assert phase != "CALL" or x.shape[1:] == (3,)


def test_tensor_attributes_the_stateless_scope_and_the_call_context():
    seen = []

    def spy(tensor):
        seen.append((_private.is_stateless(), _private.in_training_call()))
        assert _private.tag_of(_private.tagged(tensor, "tag")) == "tag"
        return tensor

    model = support.mlp(layers.Lambda(spy, lambda shape: shape))
    model(X, training=True)
    model.stateless_call([v.value for v in model.trainable_variables], [], X)
    assert seen == [(False, True), (True, False)]


def test_convert_variables_to_tensors():
    @tf.function
    def function(x):
        normal = tfp.distributions.Normal(x, 1.0)
        _private.leave_graphs_as(normal, 2 * x)
        return normal

    assert function(tf.constant(1.0)) == 2


def test_the_names_of_loras_weights():
    model = keras.Sequential([keras.Input((1,)), layers.Embedding(3, 2), layers.Dense(2)])
    for layer in model.layers:
        layer.enable_lora(1, b_initializer="ones")
    merged = _private.effective_weights(model, model.weights)
    expected = [model.layers[0].embeddings, model.layers[1].kernel, model.layers[1].bias]
    np.testing.assert_equal(
        *(list(map(keras.ops.convert_to_numpy, each)) for each in (merged, expected))
    )


def test_the_locals_of_fit_the_generator_adapter_and_eval_epoch_iterator():
    model, seen, recorded = _plain(), [], []

    class Spy(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            seen.append(_private.running_fit(model))
            _private.watch_generator(seen[0].epoch_iterator, lambda b: recorded.append(b) or b)

        def on_test_begin(self, logs=None):
            seen.append(_private.validation_iterator(model))

    batches, spy = ((X[i : i + 2], Y[i : i + 2]) for i in range(0, 8, 2)), Spy()
    model.fit(
        batches,
        steps_per_epoch=4,
        validation_data=(X, Y),
        shuffle=False,
        callbacks=[spy],
        verbose=0,
    )
    assert seen[0].training[0] is batches and seen[0].validation[0] is X and seen[0].steps == 4
    assert seen[0].given == (batches, None, None)
    assert spy in seen[0].callbacks.callbacks and hasattr(seen[1], "data_adapter")
    np.testing.assert_array_equal(np.concatenate([x for x, _ in recorded]), X)


def test_an_optimisers_learning_rate():
    def rate():
        return 0.1

    assert _private.optimizer_config(keras.optimizers.SGD(rate))["learning_rate"] is rate


def test_the_inputs_of_a_data_set():
    source = tf.data.Dataset.range(3)
    assert source in list(_private.stages(source.shuffle(2).batch(2)))


def test_a_users_own_attribute_is_not_taken_for_a_data_sets_inputs():
    class Own(keras.utils.PyDataset):
        _inputs = X

    stream = Own()
    assert list(_private.stages(stream)) == [stream]


def test_tfps_normal_keeps_loc_and_standardises_in_z():
    """`PredictiveNormal` overrides and reads these as a subclass."""
    normal = tfp.distributions.Normal(1.0, 2.0)
    assert normal._loc == 1 and normal._z(5.0) == 2


def test_an_op_is_replaced_in_a_graph_and_its_loops_but_only_for_a_while():
    def twice(x):
        return tf.while_loop(lambda _: True, lambda x: [tf.sin(x)], [x], maximum_iterations=2)[0]

    with _private.ops_replaced({"Sin": lambda x: x + 1}):
        replaced, eager = tf.function(twice)(tf.zeros([])), tf.sin(0.0)
    assert (replaced, eager, tf.function(lambda x: twice(x))(tf.zeros([]))) == (2, 0, 0)
