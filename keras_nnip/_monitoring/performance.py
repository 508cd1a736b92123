"""How good the network's own prediction is: as the head expects, and as the targets show."""

from collections import Counter
from typing import Any

import numpy as np

from keras_nnip._conformal.histogram import Histogram
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._monitoring.judging import true_classes
from keras_nnip._predictive.scoring import expected_errors

Figures = dict[str, float | None]  # None where no row tells


def share(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None


class Errors:
    """A regression's. The `factors` bring the expected ones to the size of the validation rows'."""

    def __init__(self, factors: tuple[float, float]) -> None:
        self.confusion, self._factors = Counter[tuple[int, int]](), factors
        self._expected, self._observed = np.zeros((2, 3))

    def add(self, dist: PredictiveNormal, target: np.ndarray, sound: Any, scored: Any) -> None:
        mean = np.asarray(dist.mean(), float)
        squared, absolute = (each[sound] for each in expected_errors(dist.predictive(), mean))
        self._expected += (
            self._factors[0] * squared.sum(),
            self._factors[1] * absolute.sum(),
            squared.size,
        )
        if scored.any():
            errors = np.abs(target - mean)[~np.isnan(target)]
            self._observed += np.sum(errors**2), errors.sum(), errors.size

    @staticmethod
    def _figures(squared: float, absolute: float, count: float) -> Figures:
        return {
            "rmse": float(np.sqrt(squared / count)) if count else None,
            "mae": share(absolute, count),
        }

    def figures(self) -> tuple[Figures, Figures]:
        return self._figures(*self._expected), self._figures(*self._observed)


class Guesses:
    """A classifier's. With several labels a row, each label is a guess of its own."""

    def __init__(self, binary: bool) -> None:
        self._binary, self.confusion = binary, Counter[tuple[int, int]]()  # by truth and guess
        self._expected, self._observed = np.zeros((2, 5))
        self._margins = Histogram(2)

    @staticmethod
    def _sums(guess: np.ndarray, truth: np.ndarray) -> tuple[float, ...]:
        """`truth` may be probabilities. The last three are about class 1."""
        guessed, true = guess[:, 1], truth[:, 1]
        return np.vdot(guess, truth), len(guess), guessed @ true, guessed.sum(), true.sum()

    def add(self, dist: PredictiveNormal, target: np.ndarray, sound: Any, scored: Any) -> None:
        own, logits = (np.asarray(each, float) for each in dist._logits("audit"))
        probs = np.array(dist._classifier("audit").probs(logits))
        if dist._layout.outputs == 1:
            probs[:, 0] = 1 - probs[:, 1]
        true = true_classes(dist, target[scored]) if scored.any() else np.zeros_like(own[:0], bool)
        own, probs, judged = own[sound], probs[sound], own[scored]
        if dist._multi_label:
            if scored.any():
                judged, true = (each[~np.isnan(target[scored])] for each in (judged, true))
            own, judged = (np.c_[0 * each.ravel(), each.ravel()] for each in (own, judged))
            probs, true = (
                np.c_[1 - probs.ravel(), probs.ravel()],
                np.c_[~true.ravel(), true.ravel()],
            )
        classes = np.arange(own.shape[1])
        self._expected += self._sums(own.argmax(1)[:, None] == classes, probs)
        self._observed += self._sums(judged.argmax(1)[:, None] == classes, true.astype(float))
        pairs, counts = np.unique(
            len(classes) * true.argmax(1) + judged.argmax(1), return_counts=True
        )
        self.confusion.update(
            {divmod(int(p), len(classes)): int(n) for p, n in zip(pairs, counts, strict=True)}
        )
        if self._binary:
            self._margins.add(true[:, 1], judged[:, 1] - judged[:, 0], 1.0)

    def _figures(
        self, right: float, rows: float, found: float, guessed: float, true: float
    ) -> Figures:
        of_class_1 = {"precision": share(found, guessed), "recall": share(found, true)}
        return {"accuracy": share(right, rows)} | (of_class_1 if self._binary else {})

    def _auc(self) -> float | None:
        """The chance that a row of class 1 outranks one of class 0. Ties count for half."""
        classes, margins, counts, _ = self._margins.bins()
        place = np.unique(margins, return_inverse=True)[1]
        others, own = (np.bincount(place, counts * (classes == each)) for each in (0, 1))
        return share(own @ (np.cumsum(others) - others / 2), own.sum() * others.sum())

    def figures(self) -> tuple[Figures, Figures]:
        auc = {"auc": self._auc()} if self._binary else {}
        return self._figures(*self._expected), self._figures(*self._observed) | auc
