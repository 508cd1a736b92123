"""Two passes over the data, and then all results at once into the heads."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_nnip._data.batches import Batch, Batches
from keras_nnip._data.reader import Reader, row_keys
from keras_nnip._data.workers import Workers
from keras_nnip._layer import freshness
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._layer.report import grave_warnings
from keras_nnip._math import fit
from keras_nnip._math.layout import Calibration
from keras_nnip._math.model import Features
from keras_nnip._math.rows import SAMPLE_SIZE, Rows, Sample
from keras_nnip._math.statistics import Statistics
from keras_nnip._math.summary import summarise


def _shown(batches: Batches, verbose: int, title: str) -> Iterator[Batch]:
    if not verbose:
        yield from batches
        return
    print(title)
    bar, done = keras.utils.Progbar(batches.count, verbose=verbose, unit_name="batch"), 0
    for done, batch in enumerate(batches, 1):
        yield batch
        bar.update(done, finalize=False)
    bar.target = done
    if done:
        bar.update(done, finalize=True)


def _no_rows(name: str) -> ValueError:
    return ValueError(
        f"There are no {name} rows: the data is empty or used up, or all of it is masked or has "
        "weight 0. Pass data that has rows and can be gone through twice."
    )


def _samples(
    reader: Reader, batches: Iterable[Batch], workers: Workers, name: str, labels: bool
) -> list[Sample]:
    samples: list[Sample] = []
    with workers.together():
        for chunk in reader.chunks(batches):
            if not labels:
                chunk = list(map(_without_classes, chunk, reader.likelihoods))
            fresh = not samples
            samples = [
                Sample.of([rows], rows.size) if fresh else samples[i].plus(rows)
                for i, rows in enumerate(chunk)
            ]
        if not samples:
            raise _no_rows(name)
    samples = [workers.sample(sample) for sample in samples]
    if not all(sample.seen for sample in samples):
        raise _no_rows(name)
    return samples


def _without_classes(rows: Rows, likelihood: str) -> Rows:
    """A classifier's variance needs neither its labels nor its logits, which may be thousands."""
    if likelihood == "gaussian":
        return rows
    return rows._replace(mean=rows.mean[:, :1], target=rows.target[:, :0])


def _are_training_rows(validation: Sample, training: Sample, raw: bool) -> bool:
    """Whether most of them are, in data that has too few repeats of its own to explain that."""
    rows = validation.rows
    # A classifier's training rows may have come without labels.
    keys = (rows.key, row_keys(rows.inputs, rows.target[:, :0], raw))
    return max(map(training.share_seen, keys)) > 0.5 and training.distinct > 0.85 * training.seen


def sum_statistics(
    reader: Reader,
    batches: Iterable[Batch],
    workers: Workers,
    features: dict[SparseGPHead, Features],
) -> tuple[list[Statistics], list[int]]:
    """Each head's statistics, and how many rows went into them."""
    totals: dict[SparseGPHead, Statistics] = {}
    counts = dict.fromkeys(features, 0)
    with workers.together():
        for chunk in reader.chunks(batches):
            for head, likelihood, rows in zip(reader.heads, reader.likelihoods, chunk, strict=True):
                recipe = head._engine.recipe(likelihood)
                counts[head] += rows.size
                for start in range(0, max(rows.size, 1), SAMPLE_SIZE):
                    part = recipe.fitted_targets(rows).part(start, start + SAMPLE_SIZE)
                    more = features[head].statistics(recipe.family, part)
                    totals[head] = totals[head].plus(more) if head in totals else more
        if not totals:
            raise _no_rows("training")
    pooled = [workers.total((totals[h], tf.constant(counts[h], tf.int64))) for h in features]
    return [statistics for statistics, _ in pooled], [int(count) for _, count in pooled]


def commit(
    model: keras.Model, results: Sequence[tuple[SparseGPHead, str, Calibration]], workers: Workers
) -> None:
    """All heads change, or none does."""
    checksum = freshness.checksum(freshness.network_weights(model))
    states = [head._engine.state for head, _, _ in results]
    new = [
        head._engine.state.values_for(workers.first(calibration), likelihood, checksum)
        for head, likelihood, calibration in results
    ]
    old = [state.snapshot() for state in states]
    try:
        for state, values in zip(states, new, strict=True):
            state.assign(values)
    except BaseException:
        for state, values in zip(states, old, strict=True):
            state.assign(values)
        raise


def run(model: keras.Model, training: Batches, validation: Batches | None, verbose: int) -> None:
    reader, workers = Reader(model), Workers(model)
    first_pass = _shown(training, verbose, "Calibrating the error bars")
    samples = _samples(reader, first_pass, workers, "training", labels=False)
    held_out: list[Any] = len(samples) * [None]
    if validation is not None:
        held_out = _samples(reader, validation, workers, "validation", labels=True)
        if not all(sample.rows.target.shape[1] for sample in held_out):
            raise ValueError("The validation data has no targets. Pass it as (x, y).")
    heads, likelihoods = reader.heads, reader.likelihoods
    recipes = [head._engine.recipe(kind) for head, kind in zip(heads, likelihoods, strict=True)]
    networks = [head._engine.network(model) for head in heads]
    features = workers.first(
        list(map(fit.choose_features, recipes, networks, [s.rows for s in samples]))
    )
    if all(sample.is_whole for sample in samples):
        statistics = [
            f.statistics(r.family, s.rows)
            for f, r, s in zip(features, recipes, samples, strict=True)
        ]
    else:
        second_pass = _shown(training, verbose, "Summing their statistics")
        statistics, _ = sum_statistics(
            reader, second_pass, workers, dict(zip(heads, features, strict=True))
        )
    results = []
    for i, (head, likelihood) in enumerate(zip(heads, likelihoods, strict=True)):
        unseen, raw = held_out[i], head._engine.wiring.raw
        refused = unseen is not None and _are_training_rows(unseen, samples[i], raw)
        unseen = None if refused else unseen
        rows = None if unseen is None else unseen.rows
        fitted = fit.fit_model(
            recipes[i], networks[i], features[i], statistics[i], samples[i].rows, rows
        )
        unchecked = head._engine.unchecked_parameters(model, likelihood)
        summary = summarise(recipes[i], fitted, samples[i], unseen, unchecked, refused)
        results.append((head, likelihood, Calibration(fitted, statistics[i], summary)))
    for head, _, calibration in results:
        for message in grave_warnings(calibration.summary, head._engine.choices.method):
            freshness.warn(message)
    commit(model, results, workers)
