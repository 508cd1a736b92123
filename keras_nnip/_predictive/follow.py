"""`update`'s rows move the centre, and then join the table of left-out errors."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.pull import robust_weights
from keras_nnip._core.recipe import RECIPE, rows_to_fit
from keras_nnip._core.repeats import Repeats
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import SAMPLE_SIZE, Sample
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.solver import left_out
from keras_nnip._gp.sparse import Sums
from keras_nnip._likelihoods.johnson_su import latent_variance, mean_less_median
from keras_nnip._predictive.absorb import Absorber
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.fit_scale import fit_scale
from keras_nnip._predictive.regression import Terms, latent
from keras_nnip._predictive.scale_model import ScaleModel
from keras_nnip._predictive.table import Errors, errors_of, population_of

_LEAST_ROWS = 0.01  # a smaller weight is not worth a fit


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
    for field, (model, member, seen) in populations.items():
        errors = table.errors.weighted(member)
        if (size := errors.targets.weight.sum()) > _LEAST_ROWS and np.all(model.present):
            firm, too_small = firmness(seen, judged), table.too_small(member, growth)
            block = block._replace(**{field: _refitted(model, errors, firm, too_small)})
            later_rows += (field == "later") * size / judged
    block = block._replace(later_rows=tf.constant(later_rows, tf.float64))
    known = table.rows._replace(weight=table.rows.weight * (1 - is_later))
    return {"predictive": block, "gram": gram, "left_out": (known, table.terms)}
