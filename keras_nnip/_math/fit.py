"""Calibration in order: features from a sample, then the posterior, then noise and scale."""

from dataclasses import dataclass

import tensorflow as tf

from keras_nnip._math import features as build
from keras_nnip._math import scaling
from keras_nnip._math.categories import fit_categories
from keras_nnip._math.evidence import Hyperparameters, maximise_evidence
from keras_nnip._math.kernels import KernelFamily, diagonal
from keras_nnip._math.linalg import squared_norm
from keras_nnip._math.model import Features, Model
from keras_nnip._math.noise import NoiseShape
from keras_nnip._math.posterior import condition
from keras_nnip._math.rows import Rows
from keras_nnip._math.statistics import Spectrum, Statistics

# A classifier's σ²/s². The labels' evidence gave about this, and novelty hardly depends on it.
_CLASSIFIER_RIDGE = 0.01
_STAND_IN_ROWS = 1024


@dataclass(frozen=True)
class Recipe:
    method: str
    likelihood: str
    family: KernelFamily
    num_points: int
    noise: str | float
    unit_share: float = build.UNIT_SHARE

    @property
    def regression(self) -> bool:
        return self.likelihood == "gaussian"

    def fitted_targets(self, rows: Rows) -> Rows:
        """A classifier's variance does not depend on its labels."""
        return rows if self.regression else rows._replace(target=rows.target[:, :0])


def choose_features(recipe: Recipe, network: build.Network, sample: Rows) -> Features:
    rows = recipe.fitted_targets(sample).in_float64()
    if recipe.method != "full":
        return build.unit_features(recipe.family, network, rows, recipe.num_points)
    choose = build.regression_features if recipe.regression else build.classification_features
    categories = fit_categories(
        network.slots, rows.inputs, lambda x: network.run(x)[1], not recipe.regression
    )
    features = choose(recipe.family, network, rows, recipe.num_points, recipe.unit_share)
    return features._replace(categories=categories)


def _least_ridge(recipe: Recipe, features: Features, rows: Rows) -> float:
    """Units that explain little would get a huge s², as this evidence is blind to `k - Q`."""
    if recipe.method == "full":
        return 0.0
    prior = diagonal(recipe.family.at(features.inducing.length), rows.inputs)
    explained = squared_norm(features.inducing.features(recipe.family, rows.inputs))
    return float(tf.reduce_mean(prior - explained))


def _unscaled_model(
    recipe: Recipe, features: Features, statistics: Statistics, rows: Rows | None
) -> Model:
    spectrum = Spectrum.of(statistics, features.inducing.whitening.shape[1])
    outputs = len(features.target_scale)
    if rows is not None and recipe.regression:
        noise = recipe.noise
        known = None if isinstance(noise, str) else tf.square(noise / features.target_scale)
        hyperparameters, _ = maximise_evidence(
            spectrum, known, _least_ridge(recipe, features, rows)
        )
    else:
        ones = tf.ones([outputs], tf.float64)
        hyperparameters = Hyperparameters(ones, _CLASSIFIER_RIDGE * ones)
    posterior = condition(features.inducing.whitening, statistics, spectrum, hyperparameters.ridge)
    shape = NoiseShape.constant(len(posterior.rotation), len(features.unit_scale), outputs)
    return Model(features, hyperparameters, posterior, shape, scaling.plain_scaling(outputs))


def _as_method(recipe: Recipe, model: Model) -> Model:
    """The paper's approximation leaves out the posterior's own term."""
    if recipe.method != "weights":
        return model
    remaining = tf.zeros_like(model.posterior.remaining)
    return model._replace(posterior=model.posterior._replace(remaining=remaining))


def fit_model(
    recipe: Recipe,
    network: build.Network,
    features: Features,
    statistics: Statistics,
    sample: Rows,
    validation: Rows | None,
) -> Model:
    trust = scaling.trust_in_training_residuals(network.parameters, float(statistics.rows))
    rows, held_out = sample.in_float64(), None if validation is None else validation.in_float64()
    if features.categories is not None:
        categories = features.categories.given(network.slots, statistics.categories)
        features = features._replace(categories=categories)
    model = _unscaled_model(recipe, features, statistics, rows)
    family, full = recipe.family, recipe.method == "full"
    if not recipe.regression:
        model = _as_method(recipe, model)
        return scaling.fit_classifier_scaling(
            model, family, rows, held_out, trust, recipe.likelihood
        )
    model = scaling.fit_regression_scaling(model, family, rows, trust, recipe.noise, full)
    model = _as_method(recipe, model)
    if held_out is None:
        return model
    return scaling.fit_validation_scale(model, family, held_out, not isinstance(recipe.noise, str))


def recondition(recipe: Recipe, model: Model, statistics: Statistics) -> Model:
    """The posterior under new statistics, which the GP learns from and the network does not."""
    if recipe.regression and recipe.method == "units":
        disagreement = tf.ones([], tf.float64)
        model = model._replace(scaling=model.scaling._replace(disagreement=disagreement))
    whitening = model.features.inducing.whitening
    spectrum = Spectrum.of(statistics, whitening.shape[1])
    posterior = condition(whitening, statistics, spectrum, model.hyperparameters.ridge)
    return _as_method(recipe, model._replace(posterior=posterior))


def stand_in_rows(recipe: Recipe, network: build.Network, width: int) -> Rows:
    """Standard normal inputs with the network's own outputs as targets, for want of data."""
    inputs = tf.random.stateless_normal([_STAND_IN_ROWS, width], (0, 4), dtype=tf.float64)
    units, mean = network.run(inputs)
    keys = tf.range(_STAND_IN_ROWS, dtype=tf.int64)
    return Rows(inputs, units, mean, mean, tf.ones_like(inputs[:, :1]), keys)


def fit_from_weights(
    recipe: Recipe, network: build.Network, rows: Rows
) -> tuple[Model, Statistics]:
    """The paper's variance with no data: `s²` is the spread of the outputs on `stand_in_rows`."""
    features = choose_features(recipe, network, rows)
    nothing = features.statistics(recipe.family, recipe.fitted_targets(rows).part(0, 0))
    model = _as_method(recipe, _unscaled_model(recipe, features, nothing, None))
    if recipe.regression and not isinstance(recipe.noise, str):
        noise = tf.square(recipe.noise / features.target_scale)
        model = model._replace(scaling=model.scaling._replace(noise=noise))
    return model, nothing
