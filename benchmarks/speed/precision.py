"""The sd that LiteRT serves in float32, over the live one, on nearly noiseless data."""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

import keras_nnip
from benchmarks import common
from benchmarks.regression import networks

SETS = ("energy", "yacht", "naval")


def main() -> None:
    arguments, rows = common.parser(__doc__).parse_args(), []
    for name in SETS:
        split, network = networks.load(arguments.data, arguments.cache, name)
        model, x = keras_nnip.attach(network), split.test[0]
        keras_nnip.calibrate(model, *split.train, validation_data=split.validation)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.tflite"
            keras_nnip.export(model, path, "litert", levels=[0.9])
            runner = tf.lite.Interpreter(str(path)).get_signature_runner()
            served = runner(**dict.fromkeys(runner.get_input_details(), x))
        dist = keras_nnip.predict(model, x)
        low, high = dist.interval(0.9)
        ratios = (
            served["stddev"] / dist.stddev(),
            (served["upper_90"] - served["lower_90"]) / (high - low),
        )
        rows.append([name, *(f"{q:.2f}" for r in ratios for q in np.quantile(r, [0, 0.5, 1]))])
    header = [f"{what}: {q}" for what in ("sd", "90% width") for q in ("least", "median", "most")]
    common.print_table("LiteRT over the live model", ["Set", *header], rows)


if __name__ == "__main__":
    main()
