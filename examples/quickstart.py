"""Error bars for a small network on scikit-learn's diabetes data.

Usage: python examples/quickstart.py [picture.png]
"""

import argparse

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold

from keras_nnip import SparseGPHead, UncertaintyCallback, plots, report

# One split of 442 patients would be too small a test, so each patient is held out once.
FOLDS = KFold(5, shuffle=True, random_state=0)


def fitted(x: np.ndarray, y: np.ndarray) -> keras.Model:
    normalise = keras.layers.Normalization(mean=x.mean(0), variance=x.var(0))
    model = keras.Sequential([keras.Input(x.shape[1:]), normalise, keras.layers.Dense(64, "relu")])
    model.add(SparseGPHead())
    model.compile("adam", "mse")
    model.fit(x, y, epochs=40, callbacks=[UncertaintyCallback()], verbose=0)
    return model


def print_scores(name: str, errors: np.ndarray, sd: np.ndarray) -> None:
    nll, coverage = -stats.norm.logpdf(errors, 0, sd).mean(), np.mean(np.abs(errors) <= 1.96 * sd)
    print(f"{name:<44}{nll:>8.3f}{coverage:>14.1%}")


def save_picture(model: keras.Model, x: np.ndarray, y: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    dist = model(x)
    mean, sd = dist.mean().numpy()[:, 0], dist.stddev().numpy()[:, 0]
    rank = mean.argsort().argsort()
    left.errorbar(rank, mean, 1.96 * sd, fmt="_", ecolor="#a5bfdc", label="95% interval")
    left.scatter(rank, y, s=8, color="black", zorder=3, label="observed")
    left.set(xlabel="The last fold's patients, by prediction", ylabel="Progression (standardised)")
    left.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    plots.reliability(model, x, y, ax=right)
    figure.savefig(path, dpi=110)


def main(path: str) -> None:
    keras.utils.set_random_seed(0)
    x, y = (part.astype("float32") for part in load_diabetes(return_X_y=True))
    y = (y - y.mean()) / y.std()
    errors, ours, from_training, from_other_folds = np.zeros((4, len(y)))
    for train, test in FOLDS.split(x):
        model = fitted(x[train], y[train])
        dist = model(x[test])
        errors[test], ours[test] = y[test] - dist.mean()[:, 0], dist.stddev()[:, 0]
        from_training[test] = np.sqrt(model.evaluate(x[train], y[train], verbose=0))
    for others, test in FOLDS.split(x):
        from_other_folds[test] = np.sqrt(np.mean(errors[others] ** 2))

    print(f"The last fold's report:\n{report(model)}\n")
    print(f"{f'{len(y)} test rows, standardised target':<44}{'NLL':>8}{'95% coverage':>14}")
    print_scores("SparseGPHead", errors, ours)
    print_scores("Constant, from training residuals", errors, from_training)
    print_scores("Constant, from the other folds' test errors", errors, from_other_folds)
    print("All three have the same mean.")
    save_picture(model, x[test], y[test], path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="quickstart.png", help="where to save the plot")
    main(parser.parse_args().path)
