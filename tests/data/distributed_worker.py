"""Run by `test_distribute.py`, since a strategy must be set up before TensorFlow starts."""

import sys

import keras
import numpy as np
import tensorflow as tf

from keras_nnip import UncertaintyCallback, calibrate, conformalize, losses, metrics, report, track
from tests import support

X, Y = support.table(5000)
VALID = support.table(200, seed=1)


def build():
    model = support.mlp(support.head())
    for index, variable in enumerate(model.trainable_weights):
        variable.assign(np.random.default_rng(index).normal(size=variable.shape) / 3)
    return model


def save(model, path):
    gram = model.layers[-1]._state.blocks()["statistics"].gram
    np.savez(path, gram=gram, sd=support.sd(model, X[:50]), rows=report(model).rows)


def mirrored(path):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, 2 * [tf.config.LogicalDeviceConfiguration()])
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = build()
        model.compile(keras.optimizers.SGD(0.0), losses.GaussianNLL(), metrics=[metrics.NLL()])
    model.fit(X, Y, 500, validation_data=VALID, callbacks=[UncertaintyCallback()], verbose=0)
    save(model, path)
    rows = tf.data.Dataset.from_tensor_slices((X, Y)).batch(1000)
    calibrate(model, strategy.experimental_distribute_dataset(rows), validation_data=VALID)
    save(model, path.replace("result", "distributed"))


def worker(path):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    first = strategy.cluster_resolver.task_id == 0
    with strategy.scope():
        model = build()
    shard, held = (slice(0, 1200), slice(0, 50)) if first else (slice(1200, None), slice(50, None))

    def broken():
        yield X[:10], Y[:10]
        raise OSError("The disk is gone.")

    # The second worker's data fails in a pass, before any, and in a generator.
    for bad in [(X, Y * np.inf), (X, Y[:5]), (broken(),)]:
        try:
            calibrate(model, *((X, Y) if first else bad))
        except (ValueError, RuntimeError, OSError) as error:
            print(error)
    calibrate(model, X[shard], Y[shard], validation_data=[part[held] for part in VALID])
    save(model, path)
    (x, y), groups = support.table(999, seed=4), np.repeat(["a", "b", "c"], 333)
    own = slice(0, 400) if first else slice(400, None)
    assert conformalize(model, x[own], y[own], groups=groups[own]).conformal_rows == 999
    low, high = model(x).interval(groups=groups)
    inside = (low[:, 0] <= y) & (y <= high[:, 0])
    assert np.all(np.reshape(inside, (3, -1)).sum(1) == 301)
    population = np.concatenate([x[x[:, 0] > 1], x[:100]]) + 1e-3 if first else x[:20] + 1e-3
    assert conformalize(model, x[own], y[own], population=population).effective_rows < 600
    weights = np.where(groups == "a", 4.0, 1.0)
    summary = conformalize(model, x[own], y[own], weights=weights[own])
    assert np.isclose(summary.effective_rows, weights.sum() ** 2 / (weights @ weights))
    y = y + 3 * (groups == "c")
    track(model, x[own], y[own], groups=groups[own])
    widths = np.ptp(model(x[[0, 0, 0]]).interval(groups=["a", "b", "c"]), 0)[:, 0]
    assert 0.5 < widths[0] / widths[1] < 2 and widths[2] > 3 * widths[0]


if __name__ == "__main__":
    {"mirrored": mirrored, "worker": worker}[sys.argv[1]](sys.argv[2])
