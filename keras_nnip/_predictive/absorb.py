"""Moves the centre by new rows, by recursive least squares. The scale and the shape stay."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.graphs import quickly
from keras_nnip._core.rows import Rows
from keras_nnip._gp.process import Features
from keras_nnip._predictive.regression import LocationScale, latent
from keras_nnip._predictive.ridge import RECENT_ROWS, Sums, ridge_solve
from keras_nnip._predictive.smoother import padded


def _measured(parts: tuple[LocationScale, Features], rows: Rows, counts: bool) -> list[tf.Tensor]:
    """The rows' coordinates, their weights, and what the smoother's means have yet to learn.

    At far rows, the two means' disagreement is fitted to 0, and `revisited` to 1.
    """
    (block, features), rows = parts, rows.in_float64()
    embedded = features.embed(rows.inputs)
    terms = block.terms(embedded, latent(rows.mean, counts))
    far = tf.cast(terms.nearest > block.smoother.radius, tf.float64)
    errors = block.standardise(latent(rows.target, counts)) - terms.centre
    wanted = [errors, -terms.disagreement * far, 0 * errors, (1 - terms.revisited) * far]
    return [embedded, rows.weight * features.weight_scale, tf.concat(wanted, 1)]


class Absorber(NamedTuple):
    block: LocationScale
    features: Features
    counts: bool

    def _measure(self, rows: Rows) -> list[np.ndarray]:
        return list(map(np.asarray, quickly(_measured, self[:2], rows, self.counts)))

    def sums(self, rows: Rows) -> Sums:
        """Of rows that are too many for a sample."""
        embedded, weight, errors = self._measure(rows)
        return Sums.of(self.block.smoother.features(embedded), errors, weight)

    def absorbed(
        self,
        gram: np.ndarray,
        rows: Rows,
        sums: Sums | None = None,
        outputs: np.ndarray | bool = True,
    ) -> tuple[LocationScale, np.ndarray | None]:
        """The block, and the Gram matrix if it has changed. Only the `outputs` that are True move.

        `rows` are all the new ones, or else a sample of those in `sums`. Far ones become points.
        """
        block, (embedded, weight, errors) = self.block, self._measure(rows)
        smoother, root = block.smoother.extended(embedded), np.sqrt(weight)
        basis = root * smoother.features(embedded)
        cross = basis.T @ (root * errors)
        recent, changed = np.asarray(block.recent), None
        recent = recent[recent.any(1)]
        if sums is None and len(recent) + rows.size <= RECENT_ROWS:
            recent = np.r_[recent, padded(basis.T, len(gram)).T]
        else:
            added = basis.T @ basis
            if sums is not None:
                # Like the old rows, those outside the sample count for nothing at the new points.
                size = len(sums.cross)
                added[:size, :size], cross[:size] = sums
            changed = gram = gram + recent.T @ recent + np.pad(added, (0, len(gram) - len(added)))
            recent = recent[:0]
        ridge = np.asarray(block.ridge)
        step = smoother.weights(
            ridge_solve(gram, recent, cross, np.r_[np.tile(ridge, 3), ridge.max()])
        )
        step[:, : len(ridge)] *= outputs
        weights, recent = (
            tf.constant(v) for v in (block.weights + step, padded(recent, RECENT_ROWS))
        )
        return block._replace(smoother=smoother, weights=weights, recent=recent), changed
