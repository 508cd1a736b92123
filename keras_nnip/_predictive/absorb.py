"""Moves the centre by new rows, by recursive least squares. The scale and the shape stay."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import blends
from keras_nnip._core.graphs import quickly
from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import pad_to
from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Features
from keras_nnip._gp.solver import Solver
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.regression import LocationScale, latent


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

    @classmethod
    def of(cls, setup: Setup, blocks: Blocks) -> "Absorber | None":
        """None for a head that has no centre of its own."""
        if setup.entries["gram"] is None:
            return None
        block, features = blocks["predictive"], blocks["process"].features
        return cls(block, features, setup.likelihood.counts) if np.any(block.target_sd) else None

    def sums(self, rows: Rows) -> Sums:
        """Of rows that are too many for a sample."""
        embedded, weight, errors = quickly(_measured, self[:2], rows, self.counts)
        return Sums.of(self.block.smoother.in_use(many_rows=True).design(embedded), errors, weight)

    def absorbed(
        self,
        gram: tf.Tensor,
        rows: Rows,
        sums: Sums | None = None,
        outputs: np.ndarray | bool = True,
    ) -> tuple[LocationScale, tf.Tensor]:
        """The block and the Gram matrix. Only the `outputs` that are True move.

        `rows` are all the new ones, or else a sample of those in `sums`. Far ones bring points.
        """
        block, old, ridge = self.block, self.block.smoother, np.asarray(self.block.ridge)
        embedded, weight, errors = quickly(_measured, self[:2], rows, self.counts)
        basis, radius = old.extended(embedded, rows).in_use(), float(old.radius)
        at, back = np.asarray(embedded @ old.transform), tf.linalg.inv(old.transform)
        blended = tf.matmul(blends(rows, at, np.arange(rows.size), "sums", radius), back)
        own, hidden = (Sums.of(basis.design(x), errors, weight) for x in (embedded, blended))
        gram, cross = tf.gather(tf.gather(gram, basis.places), basis.places, axis=1), 0
        if sums is not None:
            # Like the old rows, those outside the sample count for nothing at the new points.
            sums, size = old.in_use(many_rows=True).gp.finished(sums), len(sums.cross)
            gram += pad_to(sums.gram - own.gram[:size, :size], *gram.shape)
            cross = pad_to(sums.cross - own.cross[:size], *own.cross.shape)
        means = Solver(gram + own.gram).solve((cross + own.cross)[:, :-1], np.tile(ridge, 3))
        means *= np.r_[np.broadcast_to(outputs, ridge.shape), np.ones(2 * len(ridge))]
        # The Gram matrix and `revisited` would show a far row by itself, so they get the blends.
        gram, revisited = gram + hidden.gram, (cross + hidden.cross)[:, -1:]
        if np.any(revisited):
            revisited = Solver(gram).solve(revisited, ridge.max(keepdims=True))
        weights = block.weights + basis.weights(tf.concat([means, revisited], 1))
        return (
            block._replace(smoother=basis.smoother, weights=weights),
            basis.placed_gram(gram),
            None,
        )

    def with_evidence(self, *a):
        return self.block
