"""Moves the centre by new rows, by recursive least squares."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import blends
from keras_nnip._core.graphs import quickly
from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import gram_matrix, pad_to
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Features
from keras_nnip._gp.solver import Solver
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.regression import LocationScale, latent
from keras_nnip._predictive.ridge import RidgeSearch


def _measured(parts: tuple[LocationScale, Features], rows: Rows, counts: bool) -> list[tf.Tensor]:
    """The rows' coordinates, their weights, and what the smoother's means have yet to learn.

    At far rows, the two means' disagreement is fitted to 0, and `revisited` to 1. Where an output
    is missing, its centre stays, and so does the doubt about it.
    """
    (block, features), rows = parts, rows.in_float64()
    embedded = features.embed(rows.inputs)
    terms = block.terms(embedded, latent(rows.mean, counts))
    far = tf.cast(terms.nearest > block.smoother.radius, tf.float64)
    errors = block.standardise(latent(rows.target, counts)) - terms.centre
    known = tf.cast(rows.floor != -np.inf, tf.float64)
    exact = tf.cast(tf.math.is_nan(rows.floor), tf.float64)
    doubt = block.far[0] * block.smoother.beyond(terms.nearest)
    unmeasured = (1 - exact) * doubt - exact * terms.unmeasured
    wanted = [known * errors, -terms.disagreement * far, 0 * errors, unmeasured]
    wanted += [(1 - terms.revisited) * far]
    return [embedded, rows.sum_weight * features.weight_scale, tf.concat(wanted, 1)]


def _raised_ridge(
    solver: Solver, cross: tf.Tensor, ridge: np.ndarray, evidence: np.ndarray
) -> np.ndarray:
    """The least ridge from this one up that the rows' evidence allows, and its penalised residual.

    Few rows may be best interpolated, and more of them would then make the mean swing wildly. It
    never falls: the sums are of blends, which lack the fine detail that would then be fitted.
    """
    (residual, rows), values = evidence, solver.spectrum[0].numpy()[None]
    ridges = np.maximum(np.c_[list(RECIPE.common.ridges)], ridge)[:, None]  # [R, 1, K]
    explained = np.sum(np.square(solver.rotated(cross)) / (values + ridges), 1)
    residuals = np.maximum(residual + explained[0] - explained, 1e-300)
    costs = rows * np.log(residuals) + np.log1p(values / ridges).sum(1)
    in_all, for_a_row = RECIPE.smoother.evidence_margin
    best = np.argmax(costs <= costs.min(0) + in_all + for_a_row * rows, 0)
    return np.take_along_axis(np.stack([ridges[:, 0], residuals]), best[None, None], 1)[:, 0]


def _has_grown(before: float, now: float) -> bool:
    """Whether the count of rows has passed one of some marks, which are a tenth apart."""
    return bool(np.ptp(np.log([before, now]) // RECIPE.shares.minor))


class Absorbed(NamedTuple):
    block: LocationScale
    gram: tf.Tensor
    leverage: Callable[[np.ndarray], np.ndarray]  # `[n, K]`, of the rows at some places


class Absorber(NamedTuple):
    block: LocationScale
    features: Features
    counts: bool

    @classmethod
    def of(cls, setup: Setup, blocks: Blocks) -> "Absorber | None":
        """The absorber of a head's blocks, or None if the head has no centre of its own."""
        if setup.entries["gram"] is None:
            return None
        block, features = blocks["predictive"], blocks["process"].features
        return cls(block, features, setup.likelihood.counts) if np.any(block.target_sd) else None

    def sums(self, rows: Rows) -> Sums:
        """The smoother's sums over new rows, for when those are too many for one sample."""
        embedded, weight, errors = quickly(_measured, self[:2], rows, self.counts)
        return Sums.of(self.block.smoother.in_use(many_rows=True).design(embedded), errors, weight)

    def with_evidence(self, rows: Rows, total: float) -> LocationScale:
        """Records the penalised residual of a block that was just fitted to `total` such rows."""
        block, basis = self.block, self.block.smoother.in_use()
        errors = _measured(self[:2], rows, self.counts)[2][:, : len(block.ridge)]
        own = basis.coefficients(block.weights[:, : len(block.ridge)])
        residual = total * weighted_mean(tf.square(errors), rows.target_weight)
        residual += block.ridge * tf.reduce_sum(tf.square(own), 0)
        return block._replace(evidence=tf.stack([residual, total + 0 * residual]))

    def absorbed(
        self,
        gram: tf.Tensor,
        rows: Rows,
        sums: Sums | None = None,
        retunes: bool = False,
        seldom: Sequence[tuple[np.ndarray, RidgeSearch]] = (),
    ) -> Absorbed:
        """Moves the centre by `(G + G_new + ρI)⁻¹ Φᵀ r`, for the new rows' residuals `r`.

        `rows` are all the new ones, or else a sample of those in `sums`. Far ones bring points of
        their own. With `retunes`, the ridge may rise. `seldom` is `Centre.seldom_known`, without
        which such outputs move less than they should.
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
        solver, moved, count = Solver(gram + own.gram), (cross + own.cross)[:, :-1], len(ridge)
        means = solver.solve(moved, np.tile(ridge, 4)).numpy()
        for few, search in seldom:
            earlier = pad_to(search.solver.gram, *gram.shape)
            earlier += gram_matrix(basis.design(embedded), weight * rows.exact[:, few[:1]])
            means[:, few] = Solver(earlier).solve(tf.gather(moved, few, axis=1), ridge[few])
        (residual, before), total = np.asarray(block.evidence), sums or own
        residual = residual + total.squares[:count] - np.sum(means * moved, 0)[:count]
        evidence = np.stack([residual, before + total.rows]) * (before > 0)
        # The spectrum is slow, so the ridge is chosen again only when the rows have grown enough.
        if retunes and before[0] and _has_grown(before[0], evidence[1, 0]):
            was = basis.coefficients(block.weights[:, :count])
            now = was + means[:, :count]
            all_cross = solver.gram @ now + ridge * now
            ridge, evidence[0] = _raised_ridge(solver, all_cross, ridge, evidence)
            means[:, :count] = solver.solve(all_cross, ridge) - was
        # The Gram matrix and `revisited` would show a far row by itself, so they get the blends.
        gram, revisited = gram + hidden.gram, (cross + hidden.cross)[:, -1:]
        if np.any(revisited):
            revisited = Solver(gram).solve(revisited, ridge.max(keepdims=True))
        weights = block.weights + basis.weights(tf.concat([means, revisited], 1))
        fitted = {"ridge": tf.constant(ridge), "evidence": tf.constant(evidence)}

        def leverage(places: np.ndarray) -> np.ndarray:
            design = basis.design(tf.gather(embedded, places))
            return np.asarray(solver.spread(design, ridge) * tf.gather(weight, places))

        block = block._replace(smoother=basis.smoother, weights=weights, **fitted)
        return Absorbed(block, basis.placed_gram(gram), leverage)
