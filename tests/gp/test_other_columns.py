"""A network's other columns inform the error bars, in whatever form they are written."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_nnip as kn

FORMS = {
    "log variance": lambda mean, sd: [2 * ops.log(sd)],
    "precision": lambda mean, sd: [sd**-2],
    "quantiles": lambda mean, sd: [mean - 1.64 * sd, mean + 1.64 * sd],
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_spread_too_intricate_for_the_gp_is_read_from_the_other_columns(form):
    x, readout = keras.Input((4,)), layers.Dense(2)
    both = readout(x)
    mean, sd = both[:, :1], ops.exp(ops.sin(both[:, 1:]))
    network = keras.Model(x, ops.concatenate([mean, *FORMS[form](mean, sd)], 1))
    readout.set_weights([np.array([[5, 4], [0, 4], [0, -4], [2, 4]]), np.zeros(2)])
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(3000, 4)).astype("float32")
    true_mean, true_sd = (np.asarray(v) for v in keras.Model(x, [mean, sd])(rows))
    y = rng.normal(true_mean, true_sd).astype("float32")
    model = kn.attach(network, columns=0, num_points=16)
    kn.calibrate(model, rows[:1200], y[:1200], validation_data=(rows[1200:1500], y[1200:1500]))
    dist, truth = model(rows[1500:]), np.log(true_sd[1500:, 0])
    low, high = dist.interval(0.9)
    for size in (dist.stddev(), (high - low) / 3.29):
        assert np.std(np.log(size[:, 0]) - truth) < 0.3 * np.std(truth)
