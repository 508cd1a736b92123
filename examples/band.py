"""Draws the README's picture, docs/band.png."""

from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_nnip import SparseGPHead, UncertaintyCallback, plots

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(-3, -0.8, 200), rng.uniform(0.8, 3, 200)])[:, None]
y = np.sin(2 * x) + np.interp(x, [-1, 3], [0.06, 0.4]) * rng.normal(size=x.shape)

hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
model = keras.Sequential([keras.Input((1,)), *hidden, SparseGPHead()])
model.compile("adam", "mse")
model.fit(x, y, epochs=200, callbacks=[UncertaintyCallback()], verbose=0)

figure = Figure(figsize=(7, 3), layout="constrained")
ax = plots.band(model, x, y, limits=(-4.5, 4.5), ax=figure.subplots())
ax.legend(frameon=False, ncols=4, loc="upper center")
figure.savefig(Path(__file__).parents[1] / "docs" / "band.png", dpi=100)
