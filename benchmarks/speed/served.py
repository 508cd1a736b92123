"""The cost of a SavedModel over the plain network's: `python -m benchmarks.speed.served`."""

import tempfile
import time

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


if __name__ == "__main__":
    main()
