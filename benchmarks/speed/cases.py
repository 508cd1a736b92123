"""Each case returns rows of the table: what was measured, our figure and its yardstick."""

import resource
from functools import partial

import keras
import numpy as np
import tensorflow as tf

import keras_nnip
from benchmarks.common import median_seconds, seconds
from benchmarks.speed import workloads
from benchmarks.speed.workloads import COLUMNS, mlp, table
from keras_nnip._api.predict import as_ready

WIDE_UNITS = 2048
Row = tuple[str, float, float, str]


def _peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _timed(name: str, ours, yardstick, repeats: int) -> Row:
    return (name, *(1000 * s for s in median_seconds([ours, yardstick], repeats)), "ms")


def _moments(model: keras.Model, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    dist = model(x)
    return dist.mean(), dist.variance()


def training_step() -> list[Row]:
    rows, data = [], tf.data.Dataset.from_tensors(table(256)).repeat()
    for xla in (False, True):
        steps = []
        for model in (keras_nnip.attach(mlp()), mlp()):
            model.compile("adam", "mse", jit_compile=xla)
            model.fit(data, steps_per_epoch=1, shuffle=False, verbose=0)
            steps.append(partial(model.train_function, iter(data)))
        rows.append(_timed(f"Training step{', XLA' * xla} / no head", *steps, 1000))
    return rows


def _calibration(rows: int, epochs: int) -> list[Row]:
    plain, (x, y) = mlp(), table(rows)
    fitting = seconds(lambda: plain.fit(x, y, epochs=epochs, verbose=0))
    model = keras_nnip.attach(plain)
    calibrating = seconds(lambda: keras_nnip.calibrate(model, x, y))
    return [(f"First calibration, {rows:,} rows / {epochs} epochs", calibrating, fitting, "s")]


def small_calibration() -> list[Row]:
    return _calibration(1000, 20)


def large_calibration() -> list[Row]:
    return _calibration(100_000, 2)


def cnn_prediction() -> list[Row]:
    plain, x = workloads.cnn(), np.random.default_rng(0).random((1024, 32, 32, 3), "float32")
    model, batch = keras_nnip.attach(plain), tf.constant(x[:64])
    keras_nnip.calibrate(model, x)
    ours, forward = tf.function(partial(_moments, model)), tf.function(lambda x: plain(x))

    @tf.function
    def decisions(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        dist = model(x)
        return dist.novelty(), dist.probs()

    return [
        _timed(
            f"{name}, CNN, 64 images / forward pass",
            partial(job, batch),
            partial(forward, batch),
            40,
        )
        for name, job in (("Mean and variance", ours), ("Novelty and probabilities", decisions))
    ]


def mlp_prediction() -> list[Row]:
    plain, x = mlp(), tf.constant(table(1024, seed=1)[0])
    plain.fit(*table(5000), epochs=10, verbose=0)
    model = keras_nnip.attach(plain)
    large = keras_nnip.attach(plain, num_points=256)
    for each in (model, large):
        keras_nnip.calibrate(each, *table(5000))
    shapes = [(COLUMNS, COLUMNS), (COLUMNS, 64), (64, 64), (128, 129), (64, 129)]
    axes, points, rotation, factor, overlap = map(tf.random.normal, shapes)

    def bare(x: tf.Tensor) -> list[tf.Tensor]:
        """The network and the head's five large products, with no kernel function or sums."""
        units = plain.layers[1](plain.layers[0](x))
        features = x @ axes @ points @ rotation
        return [plain.layers[2](units), units @ factor, features @ overlap]

    def graph(function, xla: bool = False):
        return partial(tf.function(function, jit_compile=xla), x)

    ours, forward = partial(_moments, model), graph(lambda x: plain(x))
    unchecked = partial(_moments, lambda x: as_ready(model(x)))
    name, many = "Mean and variance, MLP, 1,024 rows", table(10_240)[0]
    means = (partial(m.predict, many, batch_size=1024, verbose=0) for m in (model, plain))
    return [
        _timed(f"{name} / bare products", graph(ours), graph(bare), 200),
        _timed(f"{name} / bare products, XLA", graph(ours, True), graph(bare, True), 200),
        _timed(f"{name} / forward pass", graph(ours), forward, 200),
        _timed(f"{name}, 256 points / forward pass", graph(partial(_moments, large)), forward, 200),
        _timed("Bare products / forward pass", graph(bare), forward, 200),
        _timed(
            "`interval` / mean and variance", graph(lambda x: model(x).interval()), graph(ours), 200
        ),
        _timed(
            f"{name} / the same with no check for staleness", graph(ours), graph(unchecked), 200
        ),
        _timed("`model.predict` / no head", *means, 20),
    ]


def one_row() -> list[Row]:
    plain, (x, y) = mlp(), table(5000)
    model, row = keras_nnip.attach(plain), x[:1]
    keras_nnip.calibrate(model, x, y)
    eager = lambda: model(row).stddev(), lambda: plain(row)
    update = lambda: keras_nnip.update(model, row, y[:1]), lambda: keras_nnip.predict(model, row)
    return [
        _timed("Eager sd, MLP, one row / forward pass", *eager, 300),
        _timed("`update` / `predict`, one row", *update, 50),
    ]


def large_joint() -> list[Row]:
    model, x = keras_nnip.attach(mlp()), table(10_000, seed=1)[0]
    keras_nnip.calibrate(model, *table(5000))
    ours = seconds(lambda: keras_nnip.joint(model, x))
    matrix = tf.eye(len(x), dtype=tf.float64) + 0.5
    name = "`joint`, 10,000 rows / float64 Cholesky"
    return [(name, ours, seconds(lambda: tf.linalg.cholesky(matrix)), "s")]


def streaming() -> list[Row]:
    """The long stream comes second, since a process's peak memory never falls."""
    model, figures = keras_nnip.attach(mlp()), []
    keras_nnip.calibrate(model, *table(5000))
    for rows in (100_000, 1_000_000):
        spent = seconds(partial(keras_nnip.calibrate, model, workloads.stream(rows)))
        figures.insert(0, (spent, _peak_gb()))
    (times, peaks), name = zip(*figures, strict=True), "1,000,000 streamed rows / 100,000"
    return [(f"{name}, time", *times, "s"), (f"{name}, peak memory", *peaks, "GB")]


def wide_layer() -> list[Row]:
    model, (x, y) = keras_nnip.attach(mlp(WIDE_UNITS)), table(50_000)
    ours, peak = seconds(lambda: keras_nnip.calibrate(model, x, y)), _peak_gb()
    block = tf.random.normal([5000, WIDE_UNITS], dtype=tf.float64)

    def bare() -> None:
        tf.linalg.cholesky(sum(tf.matmul(block, block, transpose_a=True) for _ in range(10)))

    name = f"{WIDE_UNITS:,} units, 50,000 rows"
    return [
        (f"{name} / float64 Gram product and Cholesky", ours, seconds(bare), "s"),
        (f"{name}, peak memory / 4 GB", peak, 4, "GB"),
    ]


def many_classes() -> list[Row]:
    plain, x = mlp(512, outputs=3000), table(25_000)[0]
    plain.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    held_out, x = np.split(x, [len(x) // 5])
    labels = plain(held_out).numpy().argmax(1)
    keras_nnip.calibrate(keras_nnip.attach(plain), x, validation_data=(held_out, labels))
    return [("3,000 classes on 512 units, peak memory / 2 GB", _peak_gb(), 2, "GB")]


CASES = {
    case.__name__: case
    for case in (
        training_step,
        small_calibration,
        large_calibration,
        cnn_prediction,
        mlp_prediction,
        one_row,
        large_joint,
        streaming,
        wide_layer,
        many_classes,
    )
}
