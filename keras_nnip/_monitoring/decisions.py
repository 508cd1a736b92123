"""How many rows `accept` and `select` take, and how often they are right."""

from typing import Any

import numpy as np

from keras_nnip._layer.decided import decided, named
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._monitoring.evidence import Promise
from keras_nnip._monitoring.judging import Asked, true_classes
from keras_nnip._monitoring.performance import share


class DecisionSums:
    def __init__(self, asked: Asked) -> None:
        self._asked = asked
        self._levels = {named("accept", error): 1 - error for error in asked.errors}
        self._levels |= {named("select", precision): precision for precision in asked.precisions}
        # The entries that were taken, those of them that were scored, and those that were right.
        self._sums: dict[str, Any] = {}
        self._entries = self._rows = 0

    def add(self, dist: PredictiveNormal, target: np.ndarray, rows: int, scored: Any) -> None:
        self._entries, self._rows = self._entries + len(scored), self._rows + rows
        for name, marks in decided(dist, self._asked.errors, self._asked.precisions).items():
            taken = np.asarray(marks)
            right = taken[scored]
            if scored.any():
                true, guess = true_classes(dist, target), np.argmax(dist._logits("audit")[0], 1)
                right &= (true if taken.ndim > 1 else true[range(len(guess)), guess])[scored]
            sums = [taken.sum(0), taken[scored].sum(0), right.sum(0)]
            self._sums[name] = self._sums.get(name, 0) + np.array(sums)

    @property
    def figures(self) -> dict[str, dict[str, Any]]:
        """`Audit.decisions`."""
        return {
            name: {
                "taken": tuple((taken / self._entries).tolist())
                if taken.ndim
                else float(taken / self._entries),
                "right": tuple(map(share, right, scored)) if taken.ndim else share(right, scored),
            }
            for name, (taken, scored, right) in self._sums.items()
        }

    @property
    def promises(self) -> tuple[Promise, ...]:
        """One for each `accept`, and for each class of each `select`."""
        return tuple(
            Promise(
                name + f" for class {i}" * (sums.ndim > 1),
                self._levels[name],
                share(right, scored),
                float(scored * self._rows / self._entries),
                float(taken / self._entries),
            )
            for name, sums in self._sums.items()
            for i, (taken, scored, right) in enumerate(sums.reshape(3, -1).T)
        )
