"""Each step of the recipe is needed: without it, what it is there for goes wrong.

The screening and a classifier's novelty are tested with real data and with novelty.
"""

import functools

import numpy as np
import pytest
import tensorflow as tf

from keras_nnip._core.recipe import Recipe
from keras_nnip._gp.noise import gamma_regression
from tests.core.fitted import Fitted, changed

pytestmark = pytest.mark.slow

KINKS = np.linspace(-2, 2, 9)


def _zigzag(x):
    units = tf.nn.relu(x[:, :1] - KINKS)
    return units, units @ np.c_[4.0 * (-1) ** np.arange(9)] - 2 * x[:, :1]


def _late_unit(x):
    return tf.concat([tf.tanh(x[:, :1]), 30 * tf.nn.relu(x[:, :1] - 4)], 1), tf.sin(x[:, :1])


def _novelty_along_an_ignored_column(recipe, **options):
    there, here = np.ravel(Fitted(recipe, **options).at([0, 8], [0, 0]).novelty)
    return there / here


def _growth_of_the_noise(recipe, **options):
    fitted = Fitted(recipe, 600, noise=lambda x: 0.2 * np.exp(np.sin(2 * x[:, :1])), **options)
    loud, quiet = fitted.noise([0.8, 0], [-0.8, 0])
    return loud / quiet


def _usual_novelty(recipe, **options):
    return np.median(Fitted(recipe, likelihood="bernoulli", **options).at().novelty)


def _far_variance(recipe, x, **options):
    return float(Fitted(recipe, **options).at(x).function[0, 0])


def _on_equal_targets(recipe):
    return Fitted(recipe, 3, 1, lambda x: 0.0, lambda x: (x, 0 * x + 1))


def _slope_error_after_one_loud_row(recipe):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 3))
    squares = np.exp(features[:, :1]) * rng.chisquare(1, (1000, 1))
    squares[0] = 2000
    given = features - features.mean(0), squares / squares.mean(), np.ones_like(squares)
    return abs(float(gamma_regression(recipe.scaling.noise, *map(tf.constant, given))[0][0, 0]) - 1)


# What to change, a figure that must be greater with the step than without, and by what factor.
CASES = {
    "a unit that no training row turned on widens the error bar": (
        {"unit_share": 0.0},
        lambda r: _far_variance(r, [4.5, 0], run=_late_unit),
        3,
    ),
    "the metric follows the network's gradient": (
        {"regression_isotropy": 1.0},
        lambda r: 1 / np.median(Fitted(r, 100, 12, lambda x: 0.05, parameters=10**4).sd()),
        1.5,
    ),
    "regression sees columns that the network ignores": (
        {"regression_isotropy": 1e-6},
        _novelty_along_an_ignored_column,
        5,
    ),
    "a classifier does so more": (
        {"classifier_isotropy": 0.05},
        lambda r: np.linalg.norm(
            Fitted(r, likelihood="bernoulli").process.features.embed(np.c_[0.0, 8])
        ),
        1.5,
    ),
    "a constant column counts heavily": (
        {"constant_stretch": 0.0},
        lambda r: Fitted(r, spread=np.array([1, 0])).sd([0, 1])[0],
        2,
    ),
    "a classifier's long kernel makes ordinary rows familiar": (
        {"classifier_length": 0.25},
        lambda r: 1 / _usual_novelty(r, columns=8),
        3,
    ),
    "and so does its small ridge": (
        {"classifier_ridge": 10.0},
        lambda r: 1 / _usual_novelty(r),
        10,
    ),
    "a handful of equal targets is no proof of a constant": (
        {"evidence_prior_rows": 1e-9},
        lambda r: float(_on_equal_targets(r).process.hyperparameters.signal[0]),
        1.5,
    ),
    "few rows take roughness for noise": (
        {"ridge_prior_power": 0.0},
        lambda r: np.prod(
            [
                Fitted(r, 10, 8, lambda x: 0.5, seed=s).process.hyperparameters.ridge
                for s in range(3)
            ]
        ),
        1.5,
    ),
    "far away the variance has a margin": (
        {"far_margin": 1.0},
        lambda r: _far_variance(r, [30, 30]),
        1.9,
    ),
    "clean validation rows shrink only the variance of ordinary rows": (
        {"cap_quantile": 1.0},
        lambda r: float(Fitted(r, validation=(500, lambda x: 0.01)).at([3, 0]).function[0, 0]),
        1.5,
    ),
    "and does not set the scale alone": (
        {"scale_prior_rows": 0.0},
        lambda r: _on_equal_targets(r).noise()[0],
        1.2,
    ),
    "nor do two validation rows": (
        {"validation_prior_rows": 0.0},
        lambda r: np.median(Fitted(r, validation=(2, lambda x: 0.01)).sd()),
        3,
    ),
    "some noise is left where the points miss much": (
        {"least_noise_share": 1e-9},
        lambda r: np.median(Fitted(r, 1000, 4, lambda x: 0.01, points=8).noise()),
        100,
    ),
    "the noise follows the GP's features": ({"noise_point_features": 1}, _growth_of_the_noise, 1.3),
    "and the units": (
        {"noise_unit_features": 1},
        lambda r: _growth_of_the_noise(r, points=2, run=lambda x: (_zigzag(x)[0], x[:, :1])),
        1.3,
    ),
    "one loud row does not hide the noise's shape": (
        {"noise_largest_ratio": 1e9},
        lambda r: 1 / _slope_error_after_one_loud_row(r),
        1.3,
    ),
    "chance gives it none": (
        {"noise_least_gain": -1.0},
        lambda r: 1 / (1e-9 + max(np.ptp(Fitted(r, seed=s).noise()) for s in range(4))),
        1.05,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_step_is_missed_when_it_is_gone(case):
    changes, figure, factor = CASES[case]
    assert figure(Recipe()) / figure(changed(Recipe(), **changes)) > factor


SITUATIONS = {
    "few validation rows": {"rows": 150, "validation": (12, lambda x: 0.2)},
    "few rows": {"rows": 30, "columns": 4, "parameters": 10**4},
    "a missed wave": {"columns": 6, "points": 64, "missed": lambda x: np.sin(2 * x[:, 1:2])},
}


@functools.cache
def _draws(situation):
    fits = [Fitted(Recipe(), seed=seed, **SITUATIONS[situation]) for seed in range(4)]
    return [(fitted, fitted.fresh()) for fitted in fits]


@functools.cache
def _nll(situation, recipe):
    return -np.mean(
        [f.predictive(recipe, new).log_prob(new.target) for f, new in _draws(situation)]
    )


@pytest.mark.parametrize(
    ("situation", "constant", "value", "loss"),
    [
        ("few validation rows", "centre_prior", 1e-3, 0.1),
        ("few validation rows", "level_prior", 1e-3, 0.04),
        ("few validation rows", "scale_prior", 1e-3, 1),
        ("few validation rows", "shape_prior", 1e-3, 0.1),
        ("few rows", "training_prior_share", 1e-4, 0.1),
        ("few rows", "smoother_start", 10.0, 0.01),
        ("few rows", "radius_quantile", 0.3, 0.02),
        ("a missed wave", "relevance_rows", 16, 0.1),
    ],
)
def test_the_predictive_distribution_loses_nats_without_a_constant(
    situation, constant, value, loss
):
    other = changed(Recipe(), **{constant: value})
    assert _nll(situation, other) - _nll(situation, Recipe()) > loss
