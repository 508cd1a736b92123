"""Error bars for a small network on scikit-learn's diabetes data.

Usage: python examples/quickstart.py [picture.png]
"""

import argparse

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import stats
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold, train_test_split

from keras_nnip import SparseGPHead, UncertaintyCallback, plots, report

EPOCHS = 40
FOLDS = 5


def network(x: np.ndarray) -> keras.Sequential:
    normalise = keras.layers.Normalization(mean=x.mean(0), variance=x.var(0))
    return keras.Sequential([keras.Input(x.shape[1:]), normalise, keras.layers.Dense(64, "relu")])


def cross_validated_sd(x: np.ndarray, y: np.ndarray) -> float:
    """The fair constant: a network's residuals on its own training rows are too small."""
    residuals = []
    for seen, unseen in KFold(FOLDS).split(x):
        model = network(x[seen])
        model.add(keras.layers.Dense(1))
        model.compile("adam", "mse")
        model.fit(x[seen], y[seen], epochs=EPOCHS, verbose=0)
        residuals.append(y[unseen] - model(x[unseen]).numpy()[:, 0])
    return np.sqrt(np.mean(np.concatenate(residuals) ** 2))


def print_scores(name: str, y: np.ndarray, mean: np.ndarray, sd: np.ndarray | float) -> None:
    nll = -stats.norm.logpdf(y, mean, sd).mean()
    coverage = np.mean(np.abs(y - mean) <= 1.96 * sd)
    print(f"{name:<44}{nll:>8.3f}{coverage:>14.1%}")


def save_picture(model: keras.Model, x: np.ndarray, y: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    dist = model(x)
    mean, sd = dist.mean().numpy()[:, 0], dist.stddev().numpy()[:, 0]
    rank = mean.argsort().argsort()
    left.errorbar(rank, mean, 1.96 * sd, fmt="_", ecolor="#a5bfdc", label="95% interval")
    left.scatter(rank, y, s=8, color="black", zorder=3, label="observed")
    left.set(xlabel="Test patients, by prediction", ylabel="Progression (standardised)")
    left.legend(frameon=False)
    plots.reliability(model, x, y, ax=right)
    figure.savefig(path, dpi=110)


def main(path: str) -> None:
    keras.utils.set_random_seed(0)
    x, y = (part.astype("float32") for part in load_diabetes(return_X_y=True))
    x, x_test, y, y_test = train_test_split(x, y, random_state=0)
    y, y_test = (y - y.mean()) / y.std(), (y_test - y.mean()) / y.std()

    model = network(x)
    model.add(SparseGPHead())
    model.compile("adam", "mse")
    model.fit(x, y, epochs=EPOCHS, callbacks=[UncertaintyCallback()], verbose=0)
    dist = model(x_test)
    print(report(model))

    mean, sd = dist.mean().numpy()[:, 0], dist.stddev().numpy()[:, 0]
    training_sd = np.sqrt(np.mean((y - model(x).numpy()[:, 0]) ** 2))
    print(f"\n{f'{len(y_test)} test rows, standardised target':<44}{'NLL':>8}{'95% coverage':>14}")
    print_scores("SparseGPHead", y_test, mean, sd)
    print_scores("Constant, from training residuals", y_test, mean, training_sd)
    print_scores(
        f"Constant, from {FOLDS}-fold cross-validation", y_test, mean, cross_validated_sd(x, y)
    )
    print("All three have the same mean, and were fitted on the training rows alone.")

    save_picture(model, x_test, y_test, path)
    print(f"\nSaved {path}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", nargs="?", default="quickstart.png", help="where to save the plot")
    main(parser.parse_args().path)
