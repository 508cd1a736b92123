"""Small models saved in each released format, with their outputs. Never rewrite a released file.

Formats 1, 2 and 3 are those of commits 1376209, ea90edc and f2c6ec7, whose own tests passed on
these files. Format 4 is not released yet: when it changes, delete its folder and write it again.

To add the folder of a new format, run this on the oldest supported Keras, since Keras does not open
the files of its own later versions:

    python -c "from tests.released import answers, write; write(); answers.write()"
"""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from keras_nnip import SparseGPHead, attach, calibrate, conformalize, report, update
from keras_nnip._core import blends
from keras_nnip._format.released import FORMAT_VERSION
from keras_nnip._novelty import clusters
from keras_nnip._predictive import update as updating
from tests import support

FOLDER = Path(__file__).parent


def _stack(*body, shape=(3,)):
    return keras.Sequential([keras.Input(shape), *body])


def _attached(*body, shape=(3,)):
    return attach(_stack(*body, shape=shape), num_points=8)


def _two_outputs():
    ids = keras.Input((3,))
    hidden = _stack(layers.Dense(4, "relu"), shape=(6,))(layers.Flatten()(_embedding()(ids)))
    return attach(keras.Model(ids, [layers.Dense(1)(hidden) for _ in range(2)]), num_points=8)


def _words():
    counts = layers.TextVectorization(output_mode="count", vocabulary=[f"é{i}" for i in range(8)])
    body = [counts, layers.Dense(4, "relu"), layers.Dense(1)]
    return attach(keras.Sequential([keras.Input((), dtype="string"), *body]), num_points=8)


def _embedding(**arguments):
    return layers.Embedding(9, 2, **arguments)


MODELS = {
    "full": lambda: _stack(layers.Dense(4, "relu"), SparseGPHead(num_points=8)),
    "spectral": lambda: _stack(layers.Dense(4, "relu"), SparseGPHead(method="units")),
    "nodes": lambda: _stack(
        SparseGPHead(method="weights", num_points=8, hidden=layers.Dense(4, "tanh"))
    ),
    "image": lambda: _attached(
        layers.Conv2D(4, 3, strides=3),
        layers.Flatten(),
        layers.Dense(8, "relu"),
        layers.Dense(3, "softmax"),
        shape=(18, 18, 1),
    ),
    "steps": lambda: _attached(
        _embedding(mask_zero=True),
        # Keras 3.16 cannot open the default initializer as Keras 3.6 saves it, head or no head.
        layers.GRU(3, return_sequences=True, recurrent_initializer="glorot_uniform"),
        layers.Dense(1),
    ),
    "two_outputs": _two_outputs,
    "words": _words,
}


def _reports(model):
    return keras.tree.flatten(report(model))


def as_released(version, monkeypatch):
    """Up to format 3, `update` kept far rows as points. With those, its answers are the same."""
    if version < 4:
        for module in (blends, updating):
            monkeypatch.setattr(module, "blends", lambda rows, at, chosen, *_: at[chosen])
        monkeypatch.setattr(clusters, "BLENDED_ROWS", 0)


def outputs(model, x, version=FORMAT_VERSION):
    found, x = {}, tf.constant(x)
    for place, dist in enumerate(keras.tree.flatten(model(x))):
        names = ["mean", "noise_variance", "stddev", "novelty"] + (dist.shape[-1] > 1) * ["probs"]
        found |= {f"{name}_{place}": getattr(dist, name)() for name in names}
        if version >= 2:
            decision = dist.predictive().logits if dist.shape[-1] > 1 else np.stack(dist.interval())
            found |= {f"decision_{place}": decision}
            found |= {f"guaranteed_rows_{place}": _reports(model)[place].conformal_rows}
    return found


def updated(model, x, y):
    x = tf.constant(x)
    update(model, x, list(y) if len(model.outputs) > 1 else y)
    return keras.tree.flatten(model(x))[0].novelty()


def _data(name):
    """Inputs, targets and queries. The queries' ids go up to one that the inputs lack."""
    rng, (x, y) = np.random.default_rng(1), support.table(400, noise=0)
    y += np.exp(x[:, 1]) * rng.normal(size=400) / 3
    if name == "image":
        images = rng.normal(size=(400, 18, 18, 1)).astype("float32")
        return images, x.argmax(1), images[:10] + 1
    ids = rng.integers(8, size=(400, 3))
    if name == "words":
        texts = np.array([" ".join(f"é{i}" for i in row) for row in np.r_[ids, ids[:10] + 1]])
        return texts[:400], y, texts[400:]
    if name == "steps":
        return ids, x, ids[:10] + 1
    return (ids, np.stack([y, -y]), ids[:10] + 1) if name == "two_outputs" else (x, y, 2 * x[:10])


def write():
    folder = FOLDER / f"format_{FORMAT_VERSION}"
    folder.mkdir()
    for name, build in MODELS.items():
        keras.utils.set_random_seed(0)
        model, (x, y, query) = build(), _data(name)

        def targets(rows, y=y, several=name == "two_outputs"):
            return list(y[:, rows]) if several else y[rows]

        validation = x[250:330], targets(slice(250, 330))
        calibrate(model, x[:250], targets(slice(250)), validation_data=validation)
        conformalize(model, x[330:], targets(slice(330, None)))
        model.save(folder / f"{name}.keras")
        model.save_weights(folder / f"{name}.weights.h5")
        expected, new = outputs(model, query), targets(slice(10))
        np.savez(folder / name, x=query, y=new, **expected, updated=updated(model, query, new))
