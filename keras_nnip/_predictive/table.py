"""The table of left-out errors, to which every scale and shape is fitted.

Each of its rows is one that the centre has not seen: a validation row, or a training row that was
left out of the smoother. It holds the centre, the target, and what may foretell the error's size.
"""

from typing import NamedTuple

import numpy as np

from keras_nnip._core.rounding import is_on
from keras_nnip._core.rows import Rows
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Moments
from keras_nnip._predictive.location_scale import LocationScale, Terms, latent, normal_parameters

# The fields of `LocationScale` for ordinary rows, for known inputs, and for new categories.
POPULATIONS = ("scale_model", "repeated", "new_ids")


def population_of(moments: Moments) -> np.ndarray:
    """`[N]`: each row's place in `POPULATIONS`."""
    return np.where(np.any(moments.unknown, 1), 2, np.ravel(moments.repeated)).astype(int)


class Targets(NamedTuple):
    """Each target as an interval of `W`, in standardised units. The first four are `[N, K]`."""

    low: np.ndarray  # -inf for a target on the lower bound
    middle: np.ndarray
    high: np.ndarray
    floor: np.ndarray  # as in `Rows`: unless it is NaN, the three above are of a stand-in
    weight: np.ndarray  # [N, 1]
    width: np.ndarray  # [K], half that of a usual count's interval; 0 for real targets

    def in_ranges(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """These ends for the exact targets, and all that lies above its floor for each other."""
        exact = np.isnan(self.floor)
        return np.where(exact, low, self.floor), np.where(exact, high, np.inf)


class Errors(NamedTuple):
    centre: np.ndarray  # [N, K]
    covariates: np.ndarray  # [N, K, COVARIATES]
    targets: Targets

    def weighted(self, factor: np.ndarray | float) -> "Errors":
        return self._replace(targets=self.targets._replace(weight=self.targets.weight * factor))


def errors_of(setup: Setup, block: LocationScale, rows: Rows, gp: Moments, terms: Terms) -> Errors:
    """The table of these rows. Their `terms` must not have seen their own targets."""
    counts, y = setup.likelihood.counts, rows.target.numpy()
    low, middle, high = (
        block.standardise(latent(rows.target + counts * step, counts)).numpy()
        for step in (-0.5, 0, 0.5)
    )
    (least, most), width = block.edges.within(setup.support), np.mean(high - middle, 0)
    low = np.where(((y <= least) | is_on(y, least)) & rows.exact, -np.inf, low)
    high = np.where(((y >= most) | is_on(y, most)) & rows.exact, np.inf, high)
    floor = np.where(rows.floor < least, -np.inf, block.standardise(rows.floor))
    covariates = block.covariates(terms, normal_parameters(rows, gp, counts)[1], gp).numpy()
    targets = Targets(low, middle, high, floor, rows.weight.numpy(), width)
    return Errors(np.asarray(terms.centre), covariates, targets)
