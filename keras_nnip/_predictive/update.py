"""New rows move the centre by recursive least squares, and then their errors refit the scale."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.blends import blends
from keras_nnip._core.graphs import quickly
from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import gram_matrix, pad_to
from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.repeats import Repeats
from keras_nnip._core.robust import robust_weights
from keras_nnip._core.rows import Rows, weighted_mean
from keras_nnip._core.sample import SAMPLE_SIZE, Sample
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Features
from keras_nnip._gp.sparse import Solver, Sums, left_out
from keras_nnip._likelihoods.johnson_su import latent_variance, mean_less_median
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.fit_scale import fit_scale
from keras_nnip._predictive.location_scale import LocationScale, Terms, latent
from keras_nnip._predictive.scale_model import ScaleModel
from keras_nnip._predictive.smoothing import RidgeSearch, ridge_candidates
from keras_nnip._predictive.table import Errors, errors_of, population_of

_LEAST_ROWS = 0.01  # a smaller weight is not worth a fit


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
    ridges = np.maximum(ridge_candidates()[:, None], ridge)[:, None]  # [R, 1, K]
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


class Arrival(NamedTuple):
    """The rows of one `update`."""

    sample: Sample
    sums: Sums | None  # the smoother's, if the sample is not all of them
    earlier: int  # how many rows the head had seen
    are_fresh: bool  # False if it has seen many of these, whose errors would then be too small


def firmness(earlier: float, judged: float) -> float:
    """How many times firmer than in a calibration the prior is, if a share of new rows is `judged`.

    The `earlier` rows count for half, since they showed the errors of an older centre.
    """
    return max(min(earlier / 2 * judged, SAMPLE_SIZE) / RECIPE.scale.level_prior, 1)


def _refitted(model: ScaleModel, errors: Errors, firm: float, too_small: np.ndarray) -> ScaleModel:
    """Refits a model to new rows, under a prior that is `firm` times a calibration's.

    `too_small` is the log of a factor that their errors lack.
    """
    rows = errors.targets.weight.sum()
    share = rows / (rows + firm * RECIPE.scale.level_prior)
    errors = errors._replace(covariates=np.clip(errors.covariates, model.least, model.most))
    found = fit_scale(
        errors.weighted(1 / firm), model, share * too_small, settled=share / firm, slack=share**-2
    )
    # The centre has already given the rows their share in the mean. A drift only widens the scale.
    was, now = (m.offset + mean_less_median(1.0, m.tail, m.skew) for m in (model, found))
    wider = np.log1p((now - was) ** 2 / latent_variance(np.ones(1), found.tail, found.skew)) / 2
    return found.moved(was - now).wider(wider)._replace(least=model.least, most=model.most)


class _Table(NamedTuple):
    """Some of the new rows, each left out."""

    rows: Rows
    terms: Terms
    errors: Errors
    kind: np.ndarray  # [N, 1], its population
    near: np.ndarray  # [N, 1], the share of its variance that was near, before the update
    sizes: np.ndarray  # [2, N, K], of its errors before the update, and now

    def too_small(self, member: np.ndarray, growth: float) -> np.ndarray:
        """The log of a factor that the errors of some rows lack.

        Rows that are alike, as in one stretch of time, flatter each other. Near the data, no fit
        gains more than its rows have grown.
        """
        weight = member * self.errors.targets.weight
        was, now = np.sum(self.sizes * weight * self.rows.presence * self.near, 1) + 1e-100
        return np.maximum(np.log(was / growth / now), 0) * np.average(self.near, 0, weight[:, 0])


def _table(before: Answers, after: Answers, sample: Sample, hat: np.ndarray) -> _Table:
    """The table of the `sample`'s rows, whose leverages are `hat`."""
    block, rows, likelihood = after.block, sample.rows, after.setup.likelihood
    assert block is not None
    y, kind = block.standardise(latent(rows.target, likelihood.counts)), population_of(after.gp)
    kind, repeats = kind[:, None], Repeats.of(sample)
    residual = np.asarray(y - after.terms.centre)
    errors = np.where(kind == 1, left_out(residual, hat), left_out(residual, hat, repeats.total))
    terms, near = after.terms._replace(centre=y - errors), np.mean(before.near_share, 1)[:, None]
    # A far row counts only as far as other new rows explain it.
    familiar = np.maximum(near, 1 - np.minimum(repeats.total(hat), 1).mean(1, keepdims=True))
    weight = rows.relative_weight() * robust_weights(errors) * familiar
    rows = rows._replace(weight=tf.constant(weight * np.where(kind, 1, repeats.once)))
    table = errors_of(after.setup, block, rows, after.gp, terms)
    return _Table(rows, terms, table, kind, near, np.abs([y - before.terms.centre, errors]))


def followed(setup: Setup, old: Blocks, new: Blocks, arrival: Arrival) -> dict[str, object]:
    """The blocks after an `update`; and as "left_out", some new rows and their left-out terms."""
    if (absorber := Absorber.of(setup, old)) is None:
        return {}
    sample, earlier = arrival.sample, arrival.earlier
    block, gram, leverage = absorber.absorbed(
        old["gram"], sample.rows, arrival.sums, retunes=arrival.are_fresh
    )
    # A head with no split has no scale that could follow.
    if not arrival.are_fresh or not np.any(block.split.factor):
        return {"predictive": block, "gram": gram}
    target = np.where(sample.rows.missing, np.nan, sample.rows.target)
    edges = block.edges.following(target, sample.seen, earlier)
    growth = np.sqrt(1 + sample.seen / earlier)
    block = block._replace(edges=edges, split=block.split._replace(odds=block.split.odds / growth))

    count = min(sample.rows.size, rows_to_fit(len(block.ridge)), RECIPE.rows.fitted)
    rows, judged = sample.rows.part(0, count), count / sample.seen
    before = Answers(setup, old["process"], absorber.block, rows)
    after = Answers(setup, new["process"], block, rows)
    table = _table(before, after, sample._replace(rows=rows), leverage(np.arange(count)))
    is_later, later_rows = np.asarray(after.terms.is_later), float(block.later_rows)
    # The scale of new categories is for those that are yet to come.
    populations = {
        "scale_model": (block.scale_model, (table.kind == 0) * (1 - is_later), earlier),
        "repeated": (block.repeated, table.kind == 1, earlier),
        "later": (
            block.later if later_rows else block.scale_model,
            (table.kind == 0) * is_later,
            later_rows,
        ),
    }
    fitted: dict[str, Any] = {}
    for field, (model, member, seen) in populations.items():
        errors = table.errors.weighted(member)
        if (size := errors.targets.weight.sum()) > _LEAST_ROWS and np.all(model.present):
            firm, too_small = firmness(seen, judged), table.too_small(member, growth)
            fitted[field] = _refitted(model, errors, firm, too_small)
            later_rows += (field == "later") * size / judged
    block = block._replace(**fitted, later_rows=tf.constant(later_rows, tf.float64))
    known = table.rows._replace(weight=table.rows.weight * (1 - is_later))
    return {"predictive": block, "gram": gram, "left_out": (known, table.terms)}
