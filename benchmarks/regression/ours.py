"""The head's forecasts, with parts of its recipe taken away in turn."""

import warnings
from typing import Any

import numpy as np

import keras_nnip
from benchmarks.regression import scoring
from benchmarks.regression.baselines import reshaped
from benchmarks.regression.data import Split
from benchmarks.regression.networks import Weights, as_keras
from keras_nnip._api.calibration import run
from keras_nnip._core.recipe import PredictiveRecipe, Recipe, ScaleRecipe, SmootherRecipe
from keras_nnip._data.batches import Batches
from keras_nnip._data.workers import Workers


def _with(**predictive: Any) -> Recipe:
    return Recipe(predictive=PredictiveRecipe(**predictive))


MAIN, UNVALIDATED, MORE_POINTS = "", ", no validation rows", ", 256 points"
ABLATIONS = {
    ", relevance not learnt": _with(smoother=SmootherRecipe(relevance_steps=0)),
    ", no ramps": _with(smoother=SmootherRecipe(ramp_height=0)),
    ", constant scale": _with(scale=ScaleRecipe(scale_prior=1e9)),
    ", centre not shown the validation rows": _with(learn_from_validation=False),
}


def calibrated(plain: Any, split: Split, variant: str = MAIN, **head_args: Any) -> Any:
    model, recipe = keras_nnip.attach(plain, **head_args), ABLATIONS.get(variant)
    training, validation = (
        Batches(model, (*rows, None)) for rows in (split.train, split.validation)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
        validation = None if variant == UNVALIDATED else validation
        run(model, Workers(model), training, validation, recipe=recipe or Recipe())
    return model


def score(variant: str, split: Split, weights: Weights) -> dict[str, dict[str, float]]:
    points = 256 if variant == MORE_POINTS else None
    model = calibrated(as_keras(weights), split, variant, num_points=points)
    dist, valid = model(split.test[0]), model(split.validation[0])
    valid_moments, moments = (
        (np.asarray(d.mean()), np.asarray(d.variance())) for d in (valid, dist)
    )
    forecasts = {
        f"predictive(){variant}": scoring.of_distribution(split, dist.predictive()),
        f"Normal{variant}": scoring.normal(split, *moments),
    }
    if variant == MAIN:
        forecasts["Normal + shape"] = reshaped(split, valid_moments, moments)
    return {name: scoring.score(split, forecast) for name, forecast in forecasts.items()}
