"""`predictive()` for counts and bounded targets, made from the regression sets."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from scipy import optimize, stats

import keras_nnip
from benchmarks import common
from benchmarks.regression import networks, ours, scoring
from benchmarks.regression.data import Split, load_split, read_table
from keras_nnip._predictive.scoring import share_inside

COUNT_FOLDS = range(3)
# The least and the greatest target are bounds, and many rows lie on them.
BOUNDED = {"MedExp": (True, False), "pol": (True, True)}


def _with_targets(split: Split, change: Any) -> Split:
    parts = {part: getattr(split, part) for part in ("train", "validation", "test")}
    return replace(split, **{k: (x, change(y).astype("float32")) for k, (x, y) in parts.items()})


def _trained(path: Path, split: Split, activation: str, loss: str, **fit_args: Any) -> keras.Model:
    if not path.exists():
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Dense(*each) for each in [(64, "relu"), (64, "relu"), (1, activation)]
        ]
        model = keras.Sequential([keras.Input(split.train[0].shape[1:]), *layers])
        model.compile("adam", loss, steps_per_execution=27)
        model.fit(*split.train, batch_size=128, verbose=0, **fit_args)
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return keras.saving.load_model(path)


def counts(root: Path, cache: Path, fold: int) -> list[float]:
    """Test NLL of the visits in NMES1988, around a network that was trained by the Poisson loss."""
    raw = load_split(root, "NMES1988", "random", fold)
    split = _with_targets(raw, lambda y: np.abs(np.round(raw.target_mean + raw.target_sd * y)))
    stop = keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True)
    training = {"epochs": 60, "validation_data": split.validation, "callbacks": [stop]}
    path = cache / "networks" / f"counts-{fold}.keras"
    plain, (x, y) = _trained(path, split, "softplus", "poisson", **training), split.test

    def negative_binomial(log_size: float, x: np.ndarray, y: np.ndarray) -> float:
        size = np.exp(log_size)
        return -stats.nbinom.logpmf(y, size, size / (size + plain(x).numpy())).mean()

    best = optimize.minimize_scalar(negative_binomial, bounds=(-5, 10), args=split.validation).x
    dist = ours.calibrated(plain, split)(x)
    return [
        -stats.poisson.logpmf(y, plain(x)).mean(),
        -np.mean(dist.log_prob(y)),
        negative_binomial(best, x, y),
        -np.mean(dist.predictive().log_prob(y)),
        100 * share_inside(*dist.predictive()._scores(y), 0.9).mean(),
    ]


def bounded(root: Path, cache: Path, name: str) -> list[float]:
    split, plain = networks.load(root, cache, name)
    targets = read_table(root, name)[1]
    ends = (np.array([targets.min(), targets.max()]) - split.target_mean) / split.target_sd
    bounds = tuple(
        float(end) if given else None for end, given in zip(ends, BOUNDED[name], strict=True)
    )
    x, y = split.test
    free, held = (
        ours.calibrated(plain, split, bounds=b)(x).predictive() for b in ((None, None), bounds)
    )
    crps = [scoring.score(split, scoring.of_distribution(split, d))["crps"] for d in (free, held)]
    shares = [share_inside(*held._scores(y), level) for level in (0.5, 0.9)]
    return [*crps, *100 * np.mean([y == held.low, held.prob(held.low), *shares], (1, 2))]


def main() -> None:
    arguments = common.parser(__doc__).parse_args()
    warnings.simplefilter("ignore", keras_nnip.UncertaintyWarning)
    on_bound = ["On the lower bound (%)", "Predicted", "50% coverage", "90% coverage"]
    tables = [
        (
            "Counts: test NLL",
            ["Fold", "Poisson", "Normal", "Negative binomial", "predictive()", "90% coverage"],
            counts,
            COUNT_FOLDS,
        ),
        ("Bounds", ["Set", "CRPS without", "CRPS with", *on_bound], bounded, BOUNDED),
    ]
    for title, header, job, cases in tables:
        rows = [[c, *(f"{v:.4g}" for v in job(arguments.data, arguments.cache, c))] for c in cases]
        common.print_table(title, header, rows)


if __name__ == "__main__":
    main()
