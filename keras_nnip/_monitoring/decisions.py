"""How many rows `accept` and `select` take, and how often they are right."""

from typing import Any

import numpy as np

from keras_nnip._layer.decided import decided, named
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._monitoring.evidence import Promise
from keras_nnip._monitoring.judging import Asked, true_classes
from keras_nnip._monitoring.page.verdict import broken
from keras_nnip._monitoring.performance import share


class DecisionSums:
    def __init__(self, asked: Asked) -> None:
        self._asked = asked
        self._levels = {named("accept", error): 1 - error for error in asked.errors}
        self._levels |= {named("select", precision): precision for precision in asked.precisions}
        # The rows that were taken, those of them that were scored, and those that were right.
        self._sums: dict[str, Any] = {}
        self._rows = 0

    def add(self, dist: PredictiveNormal, target: np.ndarray, row: np.ndarray, scored: Any) -> None:
        """As in the promises, each sequence `row` counts once, shared among its positions."""
        weight = 1 / np.bincount(row)[row]
        self._rows += row.max() + 1
        for name, marks in decided(dist, self._asked.errors, self._asked.precisions).items():
            taken = right = np.asarray(marks)
            if scored.any():
                true, guess = true_classes(dist, target), np.argmax(dist._logits("audit")[0], 1)
                right = taken & (true if taken.ndim > 1 else true[range(len(guess)), guess])
            known = scored if taken.ndim == 1 else scored[:, None]
            known = ~np.isnan(target) if dist._multi_label and scored.any() else known
            sums = [weight @ taken, weight @ (known & taken), weight @ (known & right)]
            self._sums[name] = self._sums.get(name, 0) + np.array(sums)

    def warnings(self) -> list[str]:
        idle = [name for name, sums in self._sums.items() if not sums[0].any()]
        return [
            f"{each.name} was right on only {each.kept:.1%} of its rows, where {each.level:.1%} "
            "was promised. Conformalize on recent rows."
            for each in broken(self.promises)
        ] + [f"{name} takes no rows. Conformalize on more, or ask for less." for name in idle]

    @property
    def figures(self) -> dict[str, dict[str, Any]]:
        """`Audit.decisions`."""
        return {
            name: {
                "taken": tuple((taken / self._rows).tolist())
                if taken.ndim
                else float(taken / self._rows),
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
                float(scored),
                float(taken / self._rows),
            )
            for name, sums in self._sums.items()
            for i, (taken, scored, right) in enumerate(sums.reshape(3, -1).T)
        )
