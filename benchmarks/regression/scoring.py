"""Scores every method on one split."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import stats

import keras_nnip
from benchmarks.regression import baselines
from benchmarks.regression.baselines import Prediction
from benchmarks.regression.data import Split
from benchmarks.regression.networks import Weights, as_keras, keras_weights
from keras_nnip._layer import options

# Head arguments for each of our rows in the tables.
VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "full, no validation": {},
    "full, no units": {},
    "full, no units or validation": {},
    "full, constant noise": {"noise": "constant"},
    "units": {"method": "units"},
    "weights": {"method": "weights"},
}


def score(split: Split, predict: Callable[[], Prediction]) -> dict[str, float]:
    """In the target's own units."""
    start = time.perf_counter()
    mean, variance = predict()
    seconds = time.perf_counter() - start
    error, sd = (split.test[1] - mean) * split.target_sd, np.sqrt(variance) * split.target_sd
    z = np.asarray(error / sd, float)
    crps = sd * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    return {
        "nll": np.mean(np.log(sd) - stats.norm.logpdf(z)),
        "crps": np.mean(crps),
        "rmse": np.sqrt(np.mean(error**2)),
        "coverage": 100 * np.mean(np.abs(z) <= stats.norm.ppf(0.975)),
        "seconds": seconds,
    }


def score_baselines(
    split: Split, weights: Weights, members: list[Weights] | None
) -> dict[str, Any]:
    peers = {
        "constant": partial(baselines.constant, weights, split),
        "Laplace, evidence": partial(baselines.laplace, weights, split, True),
        "Laplace, validation": partial(baselines.laplace, weights, split, False),
    }
    if members:
        peers["ensemble"] = partial(baselines.ensemble, members, split, False, False)
        peers["ensemble, rescaled"] = partial(baselines.ensemble, members, split, True, False)
        peers["ensemble, one mean"] = partial(baselines.ensemble, members, split, True, True)
    return {name: score(split, predict) for name, predict in peers.items()}


class Ours:
    """One variant on the splits of one case, which share a model to save building it."""

    def __init__(self, variant: str, weights: Weights) -> None:
        self.plain: keras.Model = as_keras(weights)
        self.model = keras_nnip.attach(self.plain, **VARIANTS[variant])
        self.validates = "validation" not in variant
        if "no units" in variant:
            # The ablation `c = 0` has no public switch.
            self.model.layers[-1]._engine.unit_share = 0.0

    def score(self, split: Split, weights: Weights) -> dict[str, float]:
        self.plain.set_weights(keras_weights(weights))
        found = []

        def predict() -> Prediction:
            validation = split.validation if self.validates else None
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The units explain only")
                keras_nnip.calibrate(self.model, *split.train, validation_data=validation)
            found.append(self.model(split.test[0]))
            return found[0].mean().numpy(), found[0].variance().numpy()

        scores = score(split, predict)
        sds = {"default": found[0].stddev()}
        for dtype in (tf.float32, tf.float64):
            with options.using(dtype=dtype):
                sds[dtype.name] = self.model(split.test[0]).stddev()
        for name in ("default", "float32"):
            scores[f"{name} error"] = np.max(np.abs(sds[name] / sds["float64"] - 1))
        scores["explained"] = keras_nnip.report(self.model).explained
        return scores
