"""`update`'s rows move the centre, and then join the table of left-out errors."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.pull import pull
from keras_nnip._core.recipe import Recipe, ScaleRecipe
from keras_nnip._core.repeats import Repeats
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.solver import left_out
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.absorb import Absorber
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.fit_scale import Errors, fit_scale, rows_to_fit
from keras_nnip._predictive.regression import latent
from keras_nnip._predictive.scale_model import ScaleModel
from keras_nnip._predictive.table import POPULATIONS, errors_of, population_of


class Arrival(NamedTuple):
    """The rows of one `update`."""

    sample: Sample
    sums: Sums | None  # the smoother's, if the sample is not all of them
    earlier: int  # how many rows the head had seen
    are_fresh: bool  # False if it has seen many of these, whose errors would then be too small


def firmness(recipe: ScaleRecipe, arrival: Arrival, judged: int) -> float:
    """How many times firmer than in a calibration the prior is, beside the `judged` rows.

    Older rows count for half, since they showed the errors of an older centre.
    """
    remembered = min(arrival.earlier / 2 * judged / arrival.sample.seen, recipe.remembered_rows)
    return max(remembered / recipe.level_prior, 1)


def _refitted(
    recipe: ScaleRecipe, model: ScaleModel, errors: Errors, firm: float, too_small: np.ndarray
) -> ScaleModel:
    """`too_small` is the log of a factor that the errors lack."""
    rows, (level, slack) = errors.targets.weight.sum(), recipe.kept_level
    share = rows / (rows + firm * recipe.level_prior)
    recipe = recipe._replace(
        settled=recipe.settled * share / firm, kept_level=(level, slack / share**2)
    )
    errors = errors._replace(covariates=np.clip(errors.covariates, model.least, model.most))
    found = fit_scale(recipe, errors.weighted(1 / firm), model, share * too_small)
    return found._replace(least=model.least, most=model.most)


def followed(setup: Setup, old: Blocks, new: Blocks, arrival: Arrival) -> dict[str, Any]:
    """The blocks; and as "left_out", some rows and their `Terms` had each not been seen."""
    if (absorber := Absorber.of(setup, old)) is None:
        return {}
    recipe, sample, counts = Recipe(), arrival.sample, setup.likelihood.counts
    scale, (new_rows, earlier) = recipe.predictive.scale, (sample.seen, arrival.earlier)
    retuning = recipe.predictive.smoother if arrival.are_fresh else None
    block, gram, leverage = absorber.absorbed(
        old["gram"], sample.rows, arrival.sums, recipe=retuning
    )
    # A head with no split has no scale that could follow.
    if not arrival.are_fresh or not np.any(block.split.factor):
        return {"predictive": block, "gram": gram}
    edges = block.edges.following(recipe, sample.rows.target.numpy(), new_rows, earlier)
    growth = np.sqrt(1 + new_rows / earlier)
    block = block._replace(edges=edges, split=block.split._replace(odds=block.split.odds / growth))

    count = min(sample.rows.size, rows_to_fit(scale, len(block.ridge)), scale.most_training_rows)
    rows: Rows = sample.rows.part(0, count)
    before = Answers(setup, old["process"], absorber.block, rows)
    after = Answers(setup, new["process"], block, rows)
    y, kind = block.standardise(latent(rows.target, counts)), population_of(after.gp)
    hat, repeats = leverage(np.arange(count)), Repeats.of(recipe.copies, sample._replace(rows=rows))
    residual = np.asarray(y - after.terms.centre)
    without_input = left_out(residual, hat, repeats.total)
    errors = np.where(kind[:, None] == 1, left_out(residual, hat), without_input)
    terms = after.terms._replace(centre=y - errors)
    # A far row counts only as far as other new rows explain it.
    familiar = np.maximum(before.near_share, 1 - np.minimum(repeats.total(hat), 1)).mean(1)
    weight = rows.relative_weight() * pull(recipe.wild, errors) * familiar[:, None]
    # Rows that are alike, as in one stretch of time, flatter each other. No fit gains more than
    # its rows have grown.
    sizes = (np.abs(e) * weight * before.near_share for e in (y - before.terms.centre, errors))
    was, now = (np.sum(each, 0) + 1e-100 for each in sizes)
    too_small = np.maximum(np.log(was / growth / now), 0)
    rows = rows._replace(weight=tf.constant(weight * np.where(kind[:, None], 1, repeats.once)))
    table = errors_of(block, rows, after.gp, terms, counts, setup.likelihood.bounds(setup))
    firm = firmness(scale, arrival, count)
    # The scale of new categories is for those that are yet to come.
    for place, field in enumerate(POPULATIONS[:2]):
        own, model = table.weighted(kind[:, None] == place), getattr(block, field)
        if own.targets.weight.sum() > 1e-3 and np.all(model.present):
            refitted: Any = _refitted(scale, model, own, firm, too_small)
            block = block._replace(**{field: refitted})
    return {"predictive": block, "gram": gram, "left_out": (rows, terms)}
