"""What the recipe's priors and margins must achieve, judged against a known truth.

`benchmarks.ablation` shows what each mechanism buys. These are outcomes, whichever brings them.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats

from keras_nnip import attach, calibrate
from keras_nnip._gp.noise import gamma_regression

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
NOISE = 0.2


def _model(columns, **options):
    """It predicts its first column, plus a steep unit that turns on only beyond 4."""
    first = np.eye(columns, 1) * [1, -1, 1]
    network = keras.Sequential([keras.Input((columns,)), layers.Dense(3, "relu"), layers.Dense(1)])
    network.set_weights([first, np.array([0, 0, -4.0]), np.c_[[1, -1, 30.0]], np.zeros(1)])
    return attach(network, **{"num_points": 16} | options)


def _rows(seed, count, columns, noise=NOISE):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(count, columns)).clip(-3, 3).astype("float32")
    return x, x[:, :1] + noise * rng.normal(size=(count, 1))


def _covers(model, x, y, level=0.9):
    low, high = model(np.array(x, "float32")).interval(level)
    return np.mean((low <= y) & (y <= high))


def test_moves_that_the_network_never_learnt_are_novel_and_widen_the_error_bar():
    model, (x, y) = _model(3), _rows(0, 300, 3)
    calibrate(model, x * [1, 1, 0], y)
    # An ordinary row; then far along a column that the network ignores, and off a constant one.
    dist = model(np.array([[0, 0, 0], [0, 30, 0], [0, 0, 1]], "float32"))
    novelty, sd = np.ravel(dist.novelty()), np.ravel(dist.stddev())
    assert sd[0] == pytest.approx(NOISE, rel=0.25) and np.all(sd[1:] > 2 * NOISE)
    assert np.all(novelty[1:] > 5 * novelty[0])


def test_a_unit_that_no_training_row_turned_on_is_not_trusted():
    model = _model(2)
    calibrate(model, *_rows(0, 300, 2))
    dist = model(np.array([[4.5, 0]], "float32"))
    assert abs(float(dist.mean()[0, 0]) - 4.5) < 3 * float(dist.stddev()[0, 0])


def test_a_handful_of_exact_targets_is_no_proof_that_there_is_no_noise():
    model, (x, y) = _model(1), _rows(0, 3, 1, noise=0.0)
    calibrate(model, x, y)
    assert np.all(model(x).stddev() > 0.02 * y.std())


@pytest.mark.parametrize("rows", [15, 150])
def test_two_quiet_validation_rows_do_not_set_the_scale(rows):
    model = _model(2)
    calibrate(model, *_rows(0, rows, 2), validation_data=_rows(1, 2, 2, noise=0.0))
    assert _covers(model, *_rows(2, 2000, 2)) > 0.8


@pytest.mark.parametrize(("rows", "validation_rows", "nats"), [(150, 12, 0.15), (30, 0, 0.4)])
def test_few_rows_score_nearly_as_well_as_the_truth(rows, validation_rows, nats):
    model, (x, y), losses = _model(4), _rows(9, 2000, 4), []
    for seed in range(3):
        validation = _rows(seed + 3, validation_rows, 4) if validation_rows else None
        calibrate(model, *_rows(seed, rows, 4), validation_data=validation)
        best = stats.norm.logpdf(y, x[:, :1], NOISE)
        losses.append(np.mean(best - model(x).predictive().log_prob(y)))
    assert np.mean(losses) < nats


def test_one_loud_row_does_not_hide_how_the_noise_varies():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 3))
    squares = np.exp(features[:, :1]) * rng.chisquare(1, (1000, 1))
    squares[0] = 2000
    given = features - features.mean(0), squares / squares.mean(), np.ones_like(squares)
    slopes, _ = gamma_regression(*map(tf.constant, given))
    np.testing.assert_allclose(slopes[:, 0], [1, 0, 0], atol=0.2)
