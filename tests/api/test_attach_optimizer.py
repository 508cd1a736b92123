"""`attach` gives the new model a fresh optimiser with the old one's settings."""

import numpy as np
import pytest
from keras import layers, optimizers

from keras_nnip import attach
from tests import support
from tests.backend.test_own_objects import SavedWarmup, Warmup

X, Y = support.table(32)


class Damped(optimizers.SGD):
    def __init__(self, damping, learning_rate):
        super().__init__(learning_rate)
        self.damping = damping

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient * self.damping, variable, learning_rate)


class Renamed(optimizers.SGD):
    def __init__(self, rate=0.001):
        super().__init__(rate)


@pytest.mark.parametrize(
    "make",
    [
        lambda: optimizers.Adam(Warmup()),
        lambda: optimizers.Adam(SavedWarmup()),
        lambda: optimizers.Adam(lambda: 0.01),
        lambda: Renamed(0.1),
        lambda: Damped(0.5, Warmup()),
        lambda: optimizers.LossScaleOptimizer(Damped(0.5, Warmup()), initial_scale=4.0),
    ],
)
def test_the_new_model_trains_as_the_network_did(make):
    network = support.mlp(layers.Dense(1))
    network.compile(make(), "mse")
    start = network.get_weights()
    network.fit(X, Y, epochs=3, shuffle=False, verbose=0)
    trained, model = network.get_weights(), attach(network, num_points=8)
    network.set_weights(start)
    model.fit(X, Y, epochs=3, shuffle=False, verbose=0)
    for found, expected in zip(network.get_weights(), trained, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
