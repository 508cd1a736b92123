"""Classifiers on text and images: novelty beside the usual detectors, and their probabilities."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import keras
import numpy as np
from scipy import special

import keras_nnip
from benchmarks import common
from benchmarks.classification import networks, peers, scoring, tasks
from benchmarks.classification.scoring import Scores

OURS = "`novelty()`"
DETECTORS = (
    "Top probability",
    "Energy",
    "Neighbours",
    "Mahalanobis",
    "Relative Mahalanobis",
    "Ensemble",
)
PROBABILITIES = ("Softmax", "Temperature scaling", "Ensemble", "`probs()`", "`predictive()`")

# By "method" or "method: variant".
Run = dict[str, Scores]


def score_peers(task: tasks.Task, cache: Path) -> list[Run]:
    readings = [peers.Reading.of(networks.trained(task, cache, s), task) for s in networks.SEEDS]
    ensemble = peers.of_ensemble(task, readings)
    return [peers.of_network(task, reading) | ensemble for reading in readings]


def score_head(task: tasks.Task, model: keras.Model, validate: bool) -> Run:
    x, y = task.test
    keras_nnip.calibrate(model, *task.train, validation_data=task.validation if validate else None)
    found = {
        name: keras_nnip.predict(model, rows, batch_size=512)
        for name, rows in {"test": x, **task.unknown}.items()
    }
    novelty = {name: dist.novelty().numpy()[:, 0] for name, dist in found.items()}
    flagged = 100 * np.mean(novelty["test"] > keras_nnip.report(model).usual_novelty)
    refined = found["test"].predictive().logits_parameter().numpy().astype("float64")
    return {
        OURS: scoring.detection(novelty) | {"Flagged": flagged},
        "`probs()`": scoring.fit(np.log(found["test"].probs().numpy().clip(1e-38)), y),
        "`predictive()`": scoring.fit(special.log_softmax(refined, 1), y),
    }


def score_heads(task: tasks.Task, cache: Path, validate: bool) -> Iterator[Run]:
    """One model takes each seed's weights in turn, so that it is traced once."""
    network = networks.trained(task, cache, networks.SEEDS[0])
    model = keras_nnip.attach(network)
    for seed in networks.SEEDS:
        network.set_weights(networks.trained(task, cache, seed).get_weights())
        yield score_head(task, model, validate)


def score(name: str, data: Path, cache: Path, validate: bool) -> list[Run]:
    """One run for each seed."""
    task = tasks.load(name, data, cache)
    runs = common.cached(cache / "peers" / f"{name}.json", partial(score_peers, task, cache))
    path = cache / "classification" / f"{name}{'' if validate else '-unvalidated'}.json"
    ours = common.cached(path, lambda: list(score_heads(task, cache, validate)))
    return [run | head for run, head in zip(runs, ours, strict=True)]


def values(runs: list[Run], method: str, figure: str) -> np.ndarray:
    return np.array([run[method][figure] for run in runs])


def best_variant(runs: list[Run], method: str, figure: str) -> np.ndarray:
    """Chosen on the test rows, for each figure apart, which favours the peer."""
    names = [name for name in runs[0] if name.split(":")[0] == method and figure in runs[0][name]]
    best = max if figure.startswith("AUROC") else min
    return best((values(runs, name, figure) for name in names), key=np.mean)


def print_detection(results: dict[str, list[Run]], figure: str, title: str) -> None:
    rows, leads, best = [], [], max if figure == "AUROC" else min
    for name, runs in results.items():
        for column in (column for column in runs[0][OURS] if column.startswith(figure)):
            theirs = [best_variant(runs, method, column) for method in DETECTORS]
            ours = values(runs, OURS, column)
            lead, error = common.mean_and_error(ours - best(theirs, key=np.mean))
            means = (f"{each.mean():.1f}" for each in (*theirs, ours))
            rows.append([f"{name},{column[len(figure) :]}", *means, f"{lead:+.2f} ± {error:.2f}"])
            leads.append(lead)
    common.print_table(title, ["Task", *DETECTORS, OURS, "Less the best peer"], rows)
    print(f"\nLess the best peer: {np.mean(leads):+.2f} in the mean.")


def print_probabilities(results: dict[str, list[Run]]) -> None:
    rows, methods = [], PROBABILITIES
    for name, runs in results.items():
        nll, accuracy = ({m: values(runs, m, f) for m in methods} for f in ("NLL", "Accuracy"))
        cells = (f"{nll[m].mean():.3f} ({accuracy[m].mean():.1f})" for m in methods)
        gap, error = common.mean_and_error(nll["`probs()`"] - nll["Temperature scaling"])
        rows.append([name, *cells, f"{gap:+.4f} ± {error:.4f}"])
    header = ["Task", *methods, "`probs()` less temperature scaling"]
    common.print_table("Test NLL, and accuracy (%)", header, rows)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks.NAMES, default=tasks.NAMES)
    parser.add_argument("--no-validation", action="store_true", help="calibrate without such rows")
    arguments = parser.parse_args()
    results = {
        name: score(name, arguments.data, arguments.cache, not arguments.no_validation)
        for name in arguments.tasks
    }
    print_detection(results, "AUROC", "AUROC (%) of telling unknown inputs from test rows")
    print_detection(results, "False alarms", "False alarms (%) at 95% recall")
    flagged = [f"{values(runs, OURS, 'Flagged').mean():.1f}" for runs in results.values()]
    common.print_table("Test rows (%) above `usual_novelty`", list(results), [flagged])
    print_probabilities(results)


if __name__ == "__main__":
    main()
