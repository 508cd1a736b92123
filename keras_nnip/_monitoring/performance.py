"""How often the network's own prediction is right, and the decisions that rest on it."""

from collections import Counter
from typing import TypeAlias

import numpy as np

from keras_nnip._conformal.histogram import Histogram
from keras_nnip._layer.decided import decided, named
from keras_nnip._monitoring.evidence import Promise
from keras_nnip._monitoring.judging import Asked, Entries, share, true_classes
from keras_nnip._monitoring.page.verdict import judge_each
from keras_nnip._predictive.scoring import expected_errors

Figures: TypeAlias = dict[str, float | None]  # None where there is no row to measure it on


class Errors:
    """A regression's errors. `factors` scale the expected ones to those of the validation rows."""

    def __init__(self, factors: tuple[float, float]) -> None:
        self.confusion, self._factors = Counter[tuple[int, int]](), np.array([*factors, 1])
        self._expected, self._observed = np.zeros((2, 3))  # each has the arguments of `_figures`

    def add(self, entries: Entries) -> None:
        mean = np.asarray(entries.dist.mean(), float)
        squared, absolute = expected_errors(entries.dist.predictive(), mean)[:, entries.finite]
        self._expected += self._factors * [squared.sum(), absolute.sum(), squared.size]
        if entries.scored.any():
            errors = np.abs(entries.target - mean)[~np.isnan(entries.target)]
            self._observed += np.sum(errors**2), errors.sum(), errors.size

    @staticmethod
    def _figures(squared: float, absolute: float, count: float) -> Figures:
        rmse = float(np.sqrt(squared / count)) if count else None
        return {"rmse": rmse, "mae": share(absolute, count)}

    def figures(self) -> tuple[Figures, Figures]:
        """`Audit.expected` and `Audit.observed`."""
        return self._figures(*self._expected), self._figures(*self._observed)


class Guesses:
    """A classifier's guesses. With several labels a row, each label is a guess of its own."""

    def __init__(self, binary: bool) -> None:
        self._binary, self.confusion = binary, Counter[tuple[int, int]]()  # by truth and guess
        self._expected, self._observed = np.zeros((2, 5))  # each has the arguments of `_figures`
        self._margins = Histogram(2)

    @staticmethod
    def _sums(logits: np.ndarray, truth: np.ndarray) -> tuple[float, ...]:
        """`truth` is one-hot, or has the classes' probabilities."""
        guess = logits.argmax(1)[:, None] == np.arange(logits.shape[1])
        guessed, true = guess[:, 1], truth[:, 1]
        return np.vdot(guess, truth), len(guess), guessed @ true, guessed.sum(), true.sum()

    def add(self, entries: Entries) -> None:
        dist, target, _, _, finite, scored = entries
        own, calibrated = (np.asarray(each, float) for each in dist._logits("audit"))
        probs = np.array(dist._classifier("audit").probs(calibrated))
        if dist._layout.outputs == 1:
            probs[:, 0] = 1 - probs[:, 1]
        true = true_classes(dist, target[scored]) if scored.any() else np.zeros_like(own[:0], bool)
        own, probs, judged = own[finite], probs[finite], own[scored]
        if dist._multi_label:
            if scored.any():
                judged, true = (each[~np.isnan(target[scored])] for each in (judged, true))
            own, judged = (np.c_[0 * each.ravel(), each.ravel()] for each in (own, judged))
            probs = np.c_[1 - probs.ravel(), probs.ravel()]
            true = np.c_[~true.ravel(), true.ravel()]
        self._expected += self._sums(own, probs)
        self._observed += self._sums(judged, true.astype(float))
        classes = own.shape[1]
        cells = np.unique(classes * true.argmax(1) + judged.argmax(1), return_counts=True)
        for cell, count in np.transpose(cells).tolist():
            self.confusion[divmod(cell, classes)] += count
        if self._binary:
            self._margins.add(true[:, 1], judged[:, 1] - judged[:, 0], 1.0)

    def _figures(self, right: float, rows: float, hits: float, said: float, true: float) -> Figures:
        """The last three count class 1: rightly guessed, guessed, and true."""
        of_class_1 = {"precision": share(hits, said), "recall": share(hits, true)}
        return {"accuracy": share(right, rows)} | (of_class_1 if self._binary else {})

    def _auc(self) -> float | None:
        """The chance that a row of class 1 outranks one of class 0. Ties count for half."""
        classes, margins, counts, _ = self._margins.bins()
        place = np.unique(margins, return_inverse=True)[1]
        zeros, ones = (np.bincount(place, counts * (classes == each)) for each in (0, 1))
        return share(np.dot(ones, np.cumsum(zeros) - zeros / 2), ones.sum() * zeros.sum())

    def figures(self) -> tuple[Figures, Figures]:
        """`Audit.expected` and `Audit.observed`."""
        auc = {"auc": self._auc()} if self._binary else {}
        return self._figures(*self._expected), self._figures(*self._observed) | auc


class Decisions:
    """How many rows `accept` and `select` take, and how often they are right."""

    def __init__(self, asked: Asked) -> None:
        self._asked, self._rows = asked, 0
        self._levels = {named("accept", error): 1 - error for error in asked.errors}
        self._levels |= {named("select", precision): precision for precision in asked.precisions}
        # [3] or [3, classes]: the rows taken, the scored ones among them, and the right ones.
        self._sums: dict[str, np.ndarray] = {}

    def add(self, entries: Entries) -> None:
        dist, target, row, _, _, scored = entries
        weight = 1 / np.bincount(row)[row]  # As in the guarantees, each sequence counts once.
        self._rows += int(row.max()) + 1
        for name, marks in decided(dist, self._asked.errors, self._asked.precisions).items():
            taken = right = np.asarray(marks)
            known = scored if taken.ndim == 1 else scored[:, None]
            if scored.any():
                true, guess = true_classes(dist, target), np.argmax(dist._logits("audit")[0], 1)
                right = taken & (true if taken.ndim > 1 else true[range(len(guess)), guess])
                known = ~np.isnan(target) if dist._multi_label else known
            sums = [weight @ taken, weight @ (known & taken), weight @ (known & right)]
            self._sums[name] = self._sums.get(name, 0) + np.array(sums)

    def warnings(self) -> list[str]:
        broken = [each.promise for each in judge_each(self.promises) if each.state == "short"]
        idle = [name for name, sums in self._sums.items() if not sums[0].any()]
        return [
            f"{each.name} was right on only {each.kept:.1%} of its rows, where {each.level:.1%} "
            "was promised. Conformalize on recent rows."
            for each in broken
        ] + [f"{name} takes no rows. Conformalize on more, or ask for less." for name in idle]

    @property
    def figures(self) -> dict[str, dict[str, object]]:
        """`Audit.decisions`."""
        found: dict[str, dict[str, object]] = {}
        for name, (taken, scored, right) in self._sums.items():
            shares = (taken / self._rows).tolist()
            if taken.ndim:
                found[name] = {"taken": tuple(shares), "right": tuple(map(share, right, scored))}
            else:
                found[name] = {"taken": shares, "right": share(right, scored)}
        return found

    @property
    def promises(self) -> tuple[Promise, ...]:
        """Each `accept` makes one promise, and each `select` one for each class."""
        found = []
        for name, sums in self._sums.items():
            for i, (taken, scored, right) in enumerate(sums.reshape(3, -1).T.tolist()):
                label, kept = name + f" for class {i}" * (sums.ndim > 1), share(right, scored)
                found.append(Promise(label, self._levels[name], kept, scored, taken / self._rows))
        return tuple(found)
