"""The peers from other libraries, which the extra `benchmarks` installs.

Each is imported where it runs, so that cached scores need none of them.
"""

import numpy as np

from benchmarks.regression.baselines import Prediction, last_layer
from benchmarks.regression.data import Split
from benchmarks.regression.networks import Weights
from benchmarks.regression.scoring import LEVELS, Forecast


def _flat(rows: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return rows[0], rows[1][:, 0].astype(float)


def _rescaled(split: Split, moments) -> list[Prediction]:
    """For the validation rows and the test rows.

    Boosting overfits its variance, so the validation rows set one factor on it.
    """
    found = [moments(x) for x, _ in (split.validation, split.test)]
    factor = np.mean((split.validation[1][:, 0] - found[0][0]) ** 2 / found[0][1])
    return [(mean[:, None], factor * variance[:, None]) for mean, variance in found]


def catboost(split: Split) -> list[Prediction]:
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(
        iterations=2000,
        learning_rate=0.05,
        loss_function="RMSEWithUncertainty",
        thread_count=1,
        allow_writing_files=False,
    )
    model.fit(
        *_flat(split.train),
        eval_set=_flat(split.validation),
        early_stopping_rounds=100,
        verbose=False,
    )
    return _rescaled(split, lambda x: model.predict(x).T)


def ngboost(split: Split) -> list[Prediction]:
    from ngboost import NGBRegressor

    model = NGBRegressor(
        n_estimators=500, learning_rate=0.04, minibatch_frac=0.5, verbose=False, random_state=0
    )
    model.fit(*_flat(split.train), *_flat(split.validation), early_stopping_rounds=30)

    def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        dist = model.pred_dist(x, max_iter=model.best_val_loss_itr + 1)
        return dist.loc, dist.scale**2

    return _rescaled(split, moments)


def mapie(weights: Weights, split: Split) -> Forecast:
    """Split conformal intervals around the network at every level, read as quantiles."""
    from mapie.regression import SplitConformalRegressor
    from sklearn.base import BaseEstimator, RegressorMixin

    class Network(RegressorMixin, BaseEstimator):
        fitted_ = True

        def fit(self, x, y):
            return self

        def predict(self, x):
            return last_layer(weights, x)[1][:, 0].astype(float)

    # MAPIE refuses levels that the validation rows are too few for.
    least = 1.01 / len(split.validation[0])
    levels = np.clip(np.abs(2 * LEVELS - 1), least, 1 - least)
    levels, index = np.unique(levels.round(6), return_inverse=True)
    model = SplitConformalRegressor(Network(), confidence_level=list(levels), prefit=True)
    mean, ends = model.conformalize(*_flat(split.validation)).predict_interval(split.test[0])
    return Forecast(mean[:, None], ends[:, (LEVELS > 0.5).astype(int), index], np.array(np.nan))
