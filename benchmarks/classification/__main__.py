"""Classifiers on text and images: novelty beside the usual detectors, and their probabilities."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import keras
import numpy as np

import keras_nnip
from benchmarks import common
from benchmarks.classification import networks, peers, scoring, tables, tasks
from benchmarks.classification.tables import OURS, PROBS, Run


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
    covered = 100 * np.asarray(found["test"].prediction_set(0.9))[range(len(y)), y].mean()
    return {
        OURS: scoring.detection(novelty) | {"Flagged": flagged, "Covered": covered},
        PROBS: scoring.fit(np.log(found["test"].probs().numpy().clip(1e-38)), y),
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


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks.NAMES, default=tasks.NAMES)
    parser.add_argument("--no-validation", action="store_true", help="calibrate without such rows")
    parser.add_argument("--by-set", type=Path, help="a CSV file, for each set's scores")
    arguments = parser.parse_args()
    results = {
        name: score(name, arguments.data, arguments.cache, not arguments.no_validation)
        for name in arguments.tasks
    }
    tables.print_summaries(results)
    if arguments.by_set:
        tables.write_by_set(results, arguments.by_set)


if __name__ == "__main__":
    main()
