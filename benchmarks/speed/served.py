"""The size of each export, and a SavedModel's time: `python -m benchmarks.speed.served`."""

import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_nnip
from benchmarks.speed import workloads

ROUNDS = 31


def _seconds(serve: tf.types.experimental.PolymorphicFunction, rows: tf.Tensor) -> float:
    calls = max(2, 30 // len(rows))
    start = time.process_time()
    for _ in range(calls):
        serve(rows)
    return (time.process_time() - start) / calls


def _print_sizes() -> None:
    x, y = workloads.table(2000)
    x, body = x[:, :4], [keras.layers.Dense(64, "relu") for _ in range(2)]
    plain = keras.Sequential([keras.Input((4,)), *body, keras.layers.Dense(1)])
    plain.compile("adam", "mse")
    plain.fit(x[:1000], y[:1000], epochs=5, verbose=0)
    model = keras_nnip.attach(plain)
    keras_nnip.calibrate(model, x[:1000], y[:1000])
    keras_nnip.conformalize(model, x[1000:], y[1000:])
    print(f"| {plain.count_params():,} weights | MB | With a level |\n| --- | --- | --- |")
    for kind in ("tf_saved_model", "litert", "onnx"):
        sizes = []
        for levels in ([], [0.9]):
            with tempfile.TemporaryDirectory() as folder:
                keras_nnip.export(model, Path(folder, "artifact"), kind, levels=levels)
                sizes += [sum(f.stat().st_size for f in Path(folder).rglob("*") if f.is_file())]
        print(f"| {kind} | {sizes[0] / 1e6:.2f} | {sizes[1] / 1e6:.2f} |")


def main() -> None:
    x, y = workloads.table(2000)
    plain = workloads.mlp()
    plain.fit(x, y, epochs=5, verbose=0)
    model = keras_nnip.attach(plain)
    keras_nnip.calibrate(model, x, y)
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        keras_nnip.export(model, ours)
        plain.export(theirs, verbose=False)
        loaded = [tf.saved_model.load(folder) for folder in (ours, theirs)]
    print("| Rows | CPU time over the plain network's |\n| --- | --- |")
    for count in (1, 1024):
        rows = tf.constant(x[:count])
        # Taking turns, so that a busy machine slows both alike.
        times = np.array([[_seconds(each.serve, rows) for each in loaded] for _ in range(ROUNDS)])
        print(f"| {count:,} | {np.median(times[:, 0] / times[:, 1]):.2f} |")
    _print_sizes()


if __name__ == "__main__":
    main()
