"""Draws the pictures that open the README and the page on the method, into docs/images."""

from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure

from keras_nnip import SparseGPHead, UncertaintyCallback, plots

IMAGES = Path(__file__).parents[1] / "docs" / "images"
LIMITS = (-4.5, 4.5)


def fitted(x, y):
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((1,)), *hidden, SparseGPHead()])
    model.compile("adam", "mse")
    model.fit(x, y, epochs=200, callbacks=[UncertaintyCallback()], verbose=0)
    return model


keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
x = np.concatenate([rng.uniform(-3, -0.8, 200), rng.uniform(0.8, 3, 200)])[:, None]
noise = np.interp(x, [-1, 3], [0.06, 0.4])

y = np.sin(2 * x) + noise * rng.normal(size=x.shape)
figure = Figure(figsize=(7, 3), layout="constrained")
ax = plots.band(fitted(x, y), x, y, limits=LIMITS, ax=figure.subplots())
ax.legend(frameon=False, ncols=4, loc="upper center")
figure.savefig(IMAGES / "band.png", dpi=100)

y = np.sin(2 * x) + 1.5 * noise * rng.exponential(size=x.shape)
model, grid = fitted(x, y), np.linspace(*LIMITS, 400)[:, None]
figure = Figure(figsize=(9, 3.2), layout="constrained")
axes = figure.subplots(1, 3, sharex=True, sharey=True)
axes[0].plot(grid, model(grid).numpy(), color="#1f5fa8")
axes[0].scatter(x, y, s=4, color="#222222")
for ax, predictive in zip(axes[1:], (False, True), strict=True):
    plots.band(model, x, y, limits=LIMITS, level=0.9, predictive=predictive, ax=ax)
    ax.legend(frameon=False, loc="upper center", fontsize=8, ncols=2)
for ax, title in zip(axes, ("The network", "The Normal", "predictive()"), strict=True):
    ax.set(title=title, xticks=[], yticks=[], ylim=(-3, 5))
figure.savefig(IMAGES / "method.png", dpi=100)
