"""Places where rows were seen, but one output was never measured.

For that output they lie beyond the data. So a mean of the smoother learns how much farther they are
from its known rows than they would be had its targets gone missing by chance.
"""

import numpy as np

from keras_nnip._core.distances import distances
from keras_nnip._gp.problem import Problem
from keras_nnip._gp.process import Features
from keras_nnip._predictive.ridge import RidgeSearch


def fit_unmeasured(problem: Problem, features: Features, search: RidgeSearch) -> np.ndarray:
    """The weights `[F, K]` of that distance, as `Smoother.beyond` has it. Elsewhere it is < 0."""
    rows, smoother, recipe = problem.training_rows, search.basis.smoother, problem.recipe
    missing, found = rows.missing, np.zeros(rows.target.shape)
    if not missing.any():
        return np.zeros((smoother.ramp_count + len(smoother.vacant), found.shape[1]))
    at = np.asarray(features.embed(rows.inputs) @ smoother.transform)
    apart = distances(smoother.used, at).astype("float32")
    owner, chance = apart.argmin(0), np.random.default_rng(0).permutation(missing)

    def nearest(lacking: np.ndarray) -> np.ndarray:
        """From each row to the nearest point that stands for a known one."""
        return apart[np.unique(owner[~lacking])].min(0)

    for k in np.flatnonzero(missing.any(0)):
        usual = nearest(chance[:, k])[chance[:, k]]
        radius = np.quantile(usual, recipe.predictive.smoother.radius_quantile)
        excess = nearest(missing[:, k]) - max(radius, float(smoother.radius))
        if np.mean(excess[missing[:, k]] > 0) > recipe.ranges.far_share:
            found[:, k] = excess * float(smoother.inverse_norm)
    return search.fit(found, power=2).weights
