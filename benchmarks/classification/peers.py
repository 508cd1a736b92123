"""The usual detectors of unknown inputs, and the usual remedies for overconfidence."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import linalg, optimize, special
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from benchmarks.classification import scoring
from benchmarks.classification.scoring import Arrays, Scores
from benchmarks.classification.tasks import Task
from keras_nnip._likelihoods.classifier import odds_against

_NEIGHBOURS = (1, 5, 50)
_SHRINKAGE = 1e-3


class Reading(NamedTuple):
    """What one network makes of each set of inputs."""

    features: Arrays  # what its first Dense layer reads
    units: Arrays  # what its last one reads
    logits: Arrays  # in float64, since float32's probabilities round to 1 and would tie

    @classmethod
    def of(cls, network: keras.Model, task: Task) -> "Reading":
        dense = [layer for layer in network.layers if isinstance(layer, keras.layers.Dense)]
        inner = keras.Model(network.inputs[0], [dense[0].input, dense[-1].input])
        kernel, bias = dense[-1].get_weights()
        sets = {"train": task.train[0], "validation": task.validation[0], "test": task.test[0]}
        result = cls({}, {}, {})
        for name, x in (sets | task.unknown).items():
            features, units = inner.predict(x, batch_size=512, verbose=0)
            result.features[name], result.units[name] = features, units
            result.logits[name] = units.astype("float64") @ kernel + bias
        return result


def _detection(sets: Arrays, measure: Callable[[np.ndarray], np.ndarray]) -> Scores:
    reported = (name for name in sets if name not in ("train", "validation"))
    return scoring.detection({name: measure(sets[name]) for name in reported})


def _directions(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)


def _neighbours(sets: Arrays) -> dict[str, Scores]:
    """The k-th nearest of all training rows, by cosine (Sun et al., 2022)."""
    train, most = _directions(sets["train"]), max(_NEIGHBOURS)
    nearest = {
        name: np.sort(np.partition(-_directions(x) @ train.T, most, 1)[:, :most], 1)
        for name, x in sets.items()
        if name not in ("train", "validation")
    }
    return {f"k = {k}": _detection(nearest, lambda d, k=k: d[:, k - 1]) for k in _NEIGHBOURS}


def _mahalanobis(x: np.ndarray, labels: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The squared distance to the nearest class mean, under one covariance (Lee et al., 2018)."""
    means = np.stack([x[labels == c].mean(0, "float64") for c in range(labels.max() + 1)])
    covariance = np.cov(x - means[labels], rowvar=False)
    covariance += _SHRINKAGE * np.diag(covariance).mean() * np.eye(x.shape[1])
    whitening = linalg.inv(linalg.cholesky(covariance))
    means = means @ whitening

    def distance(rows: np.ndarray) -> np.ndarray:
        rows = rows @ whitening
        return np.sum(rows**2, 1) + np.min(np.sum(means**2, 1) - 2 * rows @ means.T, 1)

    return distance


def _entropy(log_probs: np.ndarray) -> np.ndarray:
    return -np.sum(np.exp(log_probs) * log_probs, -1)


def _mixture(log_probs: np.ndarray) -> np.ndarray:
    return special.logsumexp(log_probs, 0, b=1 / len(log_probs))


def _temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    def cost(temperature: float) -> float:
        return scoring.fit(special.log_softmax(logits / temperature, 1), labels)["NLL"]

    return optimize.minimize_scalar(cost, bounds=(0.05, 20)).x


def rescaled(known: np.ndarray, labels: np.ndarray, logits: np.ndarray) -> Arrays:
    """Log probabilities from three maps of the `logits`, each fitted to `known` ones.

    Platt's and the isotonic map take each class against the rest, as scikit-learn does.
    """
    odds, known_odds = (np.clip(-odds_against(tf.constant(z)), -50, 50) for z in (logits, known))
    platt, isotonic = np.zeros((2, *logits.shape))
    for k, (new, old) in enumerate(zip(odds.T, known_odds.T, strict=True)):
        fitted = LogisticRegression(C=100).fit(old[:, None], labels == k)
        platt[:, k] = fitted.predict_proba(new[:, None])[:, 1]
        isotonic[:, k] = IsotonicRegression(out_of_bounds="clip").fit(old, labels == k).predict(new)
    # An isotonic map gives 0, and so an infinite loss, unless it is allowed half a row.
    isotonic += 0.5 / len(labels) / logits.shape[1]
    return {
        "Temperature scaling": special.log_softmax(logits / _temperature(known, labels), 1),
        "Platt scaling": special.log_softmax(np.log(platt + 1e-300), 1),
        "Isotonic": special.log_softmax(np.log(isotonic), 1),
    }


def of_network(task: Task, reading: Reading) -> dict[str, Scores]:
    """Scores by "method" or "method: variant"."""
    logits, labels = reading.logits, task.test[1]
    maps = rescaled(logits["validation"], task.validation[1], logits["test"])
    scores = {
        "Softmax": scoring.fit(special.log_softmax(logits["test"], 1), labels),
        **{name: scoring.fit(each, labels) for name, each in maps.items()},
        "Top probability": _detection(logits, lambda z: -special.log_softmax(z, 1).max(1)),
        "Energy": _detection(logits, lambda z: -special.logsumexp(z, 1)),
    }
    for layer, sets in (("features", reading.features), ("units", reading.units)):
        scores |= {f"Neighbours: {layer}, {k}": s for k, s in _neighbours(sets).items()}
        by_class, overall = (_mahalanobis(sets["train"], c * task.train[1]) for c in (1, 0))
        scores[f"Mahalanobis: {layer}"] = _detection(sets, by_class)
        # Ren et al., 2021.
        relative = _detection(sets, lambda x, a=by_class, b=overall: a(x) - b(x))
        scores[f"Relative Mahalanobis: {layer}"] = relative
    return scores


def of_ensemble(task: Task, readings: list[Reading]) -> dict[str, Scores]:
    members = {
        name: special.log_softmax([reading.logits[name] for reading in readings], 2)
        for name in ("test", *task.unknown)
    }
    measures = {
        "top probability": lambda p: -_mixture(p).max(1),
        "entropy": lambda p: _entropy(_mixture(p)),
        "mutual information": lambda p: _entropy(_mixture(p)) - _entropy(p).mean(0),
    }
    scores = {f"Ensemble: {name}": _detection(members, f) for name, f in measures.items()}
    return scores | {"Ensemble": scoring.fit(_mixture(members["test"]), task.test[1])}
