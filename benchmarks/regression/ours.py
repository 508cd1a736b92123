"""The head's forecasts, with and without validation rows."""

import warnings
from typing import Any

import keras_nnip
from benchmarks.regression import scoring
from benchmarks.regression.data import Split
from benchmarks.regression.networks import Weights, as_keras

MAIN, UNVALIDATED, MORE_POINTS = "", ", no validation rows", ", 256 points"


def calibrated(plain: Any, split: Split, variant: str = MAIN, **head_args: Any) -> Any:
    model = keras_nnip.attach(plain, **head_args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
        validation = None if variant == UNVALIDATED else split.validation
        keras_nnip.calibrate(model, *split.train, validation_data=validation)
    return model


def score(variant: str, split: Split, weights: Weights) -> dict[str, dict[str, float]]:
    points = 256 if variant == MORE_POINTS else None
    model = calibrated(as_keras(weights), split, variant, num_points=points)
    dist = model(split.test[0])
    forecasts = {
        f"predictive(){variant}": scoring.of_distribution(split, dist.predictive()),
        f"Normal{variant}": scoring.normal(split, dist.mean(), dist.variance()),
    }
    return {name: scoring.score(split, forecast) for name, forecast in forecasts.items()}
