"""Passes over the data: for a bounded sample of the rows, and for sums over all of them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import T
from keras_nnip._core.rows import Rows, require_known
from keras_nnip._core.sample import SAMPLE_SIZE, Sample, Sampler
from keras_nnip._data.batches import Batch, Batches
from keras_nnip._data.models import heads_of
from keras_nnip._data.reader import Reader, checked
from keras_nnip._data.workers import Workers
from keras_nnip._format.packing import bytes_needed
from keras_nnip._graph.losses import check_training_loss
from keras_nnip._layer.checks import require_memory

_MOST_NUMBERS = 2**26  # in a chunk


def shown(batches: Batches, verbose: int, title: str) -> Iterator[Batch]:
    """The batches, with a progress bar if `verbose`."""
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
        f"There are no {name} rows: the data is empty or used up, or all of it is masked, has "
        "weight 0 or has NaN targets. Pass data that has rows and can be gone through twice."
    )


def _require_targets(reader: Reader, chunk: list[Rows], name: str) -> None:
    for head, setup, rows in zip(reader.heads, reader.setups, chunk, strict=True):
        needed = name == "validation" or not setup.likelihood.takes_logits
        if needed and not rows.target.shape[1]:
            raise ValueError(
                f"{head.name!r} needs targets, and the {name} data has no targets for it. Pass y "
                "as you would to fit: one array for each output, or a data set of (x, y) batches."
            )


def _require_room(reader: Reader, rows: Iterable[int]) -> None:
    """Raises if a head's fits, which hold its sample many times over, would run out of memory."""
    for setup, count in zip(reader.setups, rows, strict=False):
        kind = "classes" if setup.likelihood.takes_logits else "outputs"
        require_memory(
            bytes_needed(setup.layout, setup.likelihood, count),
            f"Calibrating {setup.layout.outputs:,} {kind} on {count:,} rows or more",
            f"Use fewer rows or fewer {kind}: attach(network, columns=...) can pick some outputs.",
        )


def _chunks(reader: Reader, batches: Iterable[Batch], name: str) -> Iterator[list[Rows]]:
    """Each head's rows, less those that are masked or weigh 0."""
    chunk = None
    for read in reader.chunks(batches, _MOST_NUMBERS):
        chunk = list(map(checked, (each.values for each in read), reader.setups))
        _require_targets(reader, chunk, name)
        yield chunk
    if chunk is None:
        raise _no_rows(name)


def _worth_checking(batches: Iterable[Batch]) -> Iterator[Batch]:
    """The first batch, and each with NaN, infinity, or a new extreme of some target or weight."""
    seen = None
    for batch in batches:
        x, rest = ([np.asarray(leaf) for leaf in _numeric(part)] for part in (batch[0], batch[1:]))
        columns = [leaf.reshape(-1, leaf.shape[-1] if leaf.ndim > 1 else 1) for leaf in rest]
        both_signs = (np.c_[1.0 * column, -1.0 * column] for column in columns)
        ends = np.hstack([[], *(np.fmax.reduce(each, initial=-np.inf) for each in both_signs)])
        if seen is None or (ends > seen).any() or not all(np.isfinite(v).all() for v in x + rest):
            yield batch
        seen = ends if seen is None else np.fmax(seen, ends)


def _numeric(structure: object) -> list[tf.Tensor]:
    dense = (leaf for leaf in keras.tree.flatten(structure) if isinstance(leaf, tf.Tensor))
    return [leaf for leaf in dense if leaf.dtype.is_numeric]


def rehearse(model: keras.Model, batches: Batches, name: str) -> None:
    """Raises what calibration would, as far as that can be known cheaply before training.

    Reading a stream could change the order in which training gets it, so only its form is tried.
    """
    if not all(head._view for head in heads_of(model)):
        return
    reader = Reader.of(model)
    if batches.rows is not None:
        chunks = _chunks(reader, _worth_checking(batches), name)
    elif (batch := batches.example()) is not None:
        _require_targets(reader, made_up := reader.batch(batch), name)
        chunks = iter([made_up])
    else:
        return
    known: dict[int, np.ndarray] = {}
    for chunk in chunks:
        _require_room(reader, itertools.repeat(min(batches.rows or 0, SAMPLE_SIZE)))
        for i, rows in enumerate(chunk if name == "training" else ()):
            check_training_loss(reader.losses[i], rows.target.numpy(), reader.setups[i])
            known[i] = known.get(i, 0) + rows.exact.sum(0)
    for each in known.values() if batches.rows else ():
        require_known(each, "the training rows")


def grown(sampler: Sampler | None, rows: Rows) -> Sampler:
    return Sampler.start(rows) if sampler is None else sampler.plus(rows)


def samples(
    reader: Reader, batches: Iterable[Batch], workers: Workers, name: str, held: int = 0
) -> list[Sample]:
    """A sample for each head. `held` is the size of the samples that are in memory already."""
    found: dict[int, Sampler] = {}
    for chunk in _chunks(reader, batches, name):
        found = {i: grown(found.get(i), rows) for i, rows in enumerate(chunk)}
        _require_room(reader, (held + min(each.seen, SAMPLE_SIZE) for each in found.values()))
    pooled = list(map(workers.sample, found.values()))
    if not all(sample.seen for sample in pooled):
        raise _no_rows(name)
    return pooled


def sums(
    reader: Reader, batches: Iterable[Batch], workers: Workers, summand: Callable[[int, Rows], T]
) -> list[T]:
    """For each head `i`, the total of `summand(i, rows)`, a structure of tensors, over all rows."""
    totals, add = dict[int, T](), partial(tf.nest.map_structure, operator.add)
    for chunk in _chunks(reader, batches, "training"):
        for i, rows in enumerate(chunk):
            for start in range(0, max(rows.size, 1), SAMPLE_SIZE):
                more = summand(i, rows.part(start, start + SAMPLE_SIZE))
                totals[i] = add(totals[i], more) if i in totals else more
    return workers.total(list(totals.values()))
