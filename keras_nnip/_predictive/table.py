"""The table of left-out errors, to which every scale and shape is fitted."""

import numpy as np

from keras_nnip._core.rounding import is_on
from keras_nnip._core.rows import Rows
from keras_nnip._gp.process import Moments
from keras_nnip._predictive.fit_scale import Errors, Targets
from keras_nnip._predictive.regression import LocationScale, Terms, latent, normal_parameters

# The fields of `LocationScale` for ordinary rows, for known inputs, and for new categories.
POPULATIONS = ("scale_model", "repeated", "new_ids")


def population_of(moments: Moments) -> np.ndarray:
    """`[N]`: each row's place in `POPULATIONS`."""
    return np.where(np.any(moments.unknown, 1), 2, np.ravel(moments.repeated)).astype(int)


def errors_of(
    block: LocationScale, rows: Rows, gp: Moments, terms: Terms, counts: bool, bounds: np.ndarray
) -> Errors:
    """The `terms` must not have seen the rows' own targets. The weights are the rows'."""
    y, half = rows.target, 0.5 * counts
    low, middle, high = (block.standardise(latent(y + d, counts)).numpy() for d in (-half, 0, half))
    y, (least, most), width = y.numpy(), block.edges.within(bounds), np.mean(high - middle, 0)
    low = np.where(((y <= least) | is_on(y, least)) & rows.exact, -np.inf, low)
    high = np.where(((y >= most) | is_on(y, most)) & rows.exact, np.inf, high)
    floor = np.where(rows.floor < least, -np.inf, block.standardise(rows.floor))
    covariates = block.covariates(terms, normal_parameters(rows, gp, counts)[1], gp).numpy()
    targets = Targets(low, middle, high, floor, rows.weight.numpy(), width)
    return Errors(np.asarray(terms.centre), covariates, targets)
