"""Small models saved in each released format, with their outputs. Never rewrite a folder.

`python -c "from tests import released; released.write()"` adds the folder of a new format. Run it
on the oldest supported Keras, since Keras does not open the files of its own later versions.
"""

from pathlib import Path

import keras
import numpy as np
from keras import layers

from keras_nnip import SparseGPHead, attach, calibrate, predict, update
from keras_nnip._layer.state import FORMAT_VERSION
from tests import support

FOLDER = Path(__file__).parent


def _stack(*body):
    return keras.Sequential([keras.Input((3,)), *body])


MODELS = {
    "full": lambda: _stack(layers.Dense(4, "relu"), SparseGPHead(num_points=8)),
    "spectral": lambda: _stack(layers.Dense(4, "relu"), SparseGPHead(method="units")),
    "nodes": lambda: _stack(
        SparseGPHead(method="weights", num_points=8, hidden=layers.Dense(4, "tanh"))
    ),
    "classifier": lambda: attach(
        _stack(layers.Dense(4, "relu"), layers.Dense(3, "softmax")), num_points=8
    ),
}


def outputs(model, x):
    dist = predict(model, x)
    found = {"mean": dist.mean(), "noise": dist.noise_variance(), "stddev": dist.stddev()}
    return (
        found | {"novelty": dist.novelty()} | ({"probs": dist.probs()} if dist.shape[1] > 1 else {})
    )


def write():
    folder = FOLDER / f"format_{FORMAT_VERSION}"
    folder.mkdir()
    x, y = support.table(400, noise=0)
    y += np.exp(x[:, 1]) * np.random.default_rng(1).normal(size=400) / 3
    for name, build in MODELS.items():
        keras.utils.set_random_seed(0)
        model, target = build(), x.argmax(1) if name == "classifier" else y
        calibrate(model, x[:300], target[:300], validation_data=(x[300:], target[300:]))
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        query = {"x": 2 * x[:10], "y": target[:10]}
        expected = outputs(model, query["x"])
        update(model, **query)
        np.savez(folder / name, **query, **expected, updated=model(query["x"]).novelty())
