"""Trains many small ReLU networks side by side in one XLA program.

The benchmark needs some 500 networks, which `fit` would take hours over on two cores.
The weights go into ordinary Keras models afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import tensorflow as tf

from benchmarks.regression.data import Split

CHECKPOINTS = 50
STEPS, LARGE_SET_STEPS = 8000, 12_000
MIN_VARIANCE = 1e-6
QUANTILES = (0.05, 0.95, 0.5)


@dataclass(frozen=True)
class Recipe:
    """AdamW with a cosine decay. `beta` is that of the beta-NLL loss (Seitzer et al. 2022)."""

    learning_rate: float
    weight_decay: float
    beta: float = 0.0


def forward(weights: Sequence[tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        x = tf.nn.relu(x @ kernel + bias)
    return x @ weights[-2] + weights[-1]


def mean_and_variance(outputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return outputs[..., :1], tf.nn.softplus(outputs[..., 1:]) + MIN_VARIANCE


def _loss(outputs: tf.Tensor, y: tf.Tensor, beta: tf.Tensor | float) -> tf.Tensor:
    """One figure a network: squared error for one output, Gaussian NLL for two, else pinball."""
    if outputs.shape[-1] == len(QUANTILES):
        return tf.reduce_mean((y - outputs) * QUANTILES + tf.nn.relu(outputs - y), (1, 2))
    if outputs.shape[-1] == 1:
        return tf.reduce_mean(tf.square(outputs - y), (1, 2))
    mean, variance = mean_and_variance(outputs)
    nll = (tf.math.log(variance) + tf.square(y - mean) / variance) / 2
    return tf.reduce_mean(nll * tf.stop_gradient(tf.exp(beta * tf.math.log(variance))), (1, 2))


def _glorot(count: int, widths: Sequence[int]) -> list[tf.Tensor]:
    rng, weights = np.random.default_rng(0), []
    for fan_in, fan_out in pairwise(widths):
        limit = np.sqrt(6 / (fan_in + fan_out))
        weights += [rng.uniform(-limit, limit, (count, fan_in, fan_out))]
        weights += [np.zeros((count, 1, fan_out))]
    return [tf.constant(w, tf.float32) for w in weights]


def _stack(parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    rows = min(len(x) for x, _ in parts)
    return [np.stack([part[i][:rows] for part in parts]) for i in (0, 1)]


def train(
    splits: Sequence[Split],
    recipes: Sequence[Recipe],
    hidden: Sequence[int],
    outputs: int,
    early_stopping: bool = True,
) -> tuple[list[np.ndarray], np.ndarray]:
    """Trains a network for each split and recipe; returns stacked weights and validation losses."""
    x, y = _stack([split.train for split in splits])
    x_valid, y_valid = map(tf.constant, _stack([split.validation for split in splits]))
    count, rows, features = x.shape
    batch, steps = (32, STEPS) if rows < 2000 else (128, LARGE_SET_STEPS)
    rate, decay, beta = (
        tf.constant([getattr(r, field) for r in recipes], tf.float32)[:, None, None]
        for field in ("learning_rate", "weight_decay", "beta")
    )
    table = tf.constant(np.concatenate([x, y], -1).reshape(count * rows, -1))

    @tf.function(jit_compile=True)
    def run(weights, first, second, step, table, batches):  # type: ignore[no-untyped-def]
        for i in tf.range(len(batches)):
            step += 1
            data = tf.gather(table, batches[i])
            with tf.GradientTape() as tape:
                tape.watch(weights)
                loss = _loss(forward(weights, data[..., :-1]), data[..., -1:], beta)
            gradients = tape.gradient(loss, weights)
            first = [0.9 * m + 0.1 * g for m, g in zip(first, gradients, strict=True)]
            second = [0.999 * v + 0.001 * g * g for v, g in zip(second, gradients, strict=True)]
            size = rate * (1 + tf.cos(np.pi * step / steps)) / 2
            debias = tf.sqrt(1 - 0.999**step) / (1 - 0.9**step)
            weights = [
                w - size * (debias * m * tf.math.rsqrt(v + 1e-14) + decay * w)
                for w, m, v in zip(weights, first, second, strict=True)
            ]
        return weights, first, second, step

    best = _glorot(count, [features, *hidden, outputs])
    zeros = [tf.zeros_like(w) for w in best]
    state, best_loss = (best, zeros, zeros, tf.constant(0.0)), np.full(count, np.inf)
    rng, offsets = np.random.default_rng(1), rows * np.arange(count)[:, None]
    for _ in range(CHECKPOINTS):
        batches = rng.integers(rows, size=(steps // CHECKPOINTS, count, batch)) + offsets
        state = run(*state, table, tf.constant(batches, tf.int32))
        loss = _loss(forward(state[0], x_valid), y_valid, 0.0).numpy()
        keep = (loss < best_loss) | (not early_stopping)
        best = [np.where(keep[:, None, None], w, b) for w, b in zip(state[0], best, strict=True)]
        best_loss = np.where(keep, loss, best_loss)
    return best, best_loss
