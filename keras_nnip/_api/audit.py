"""`audit`."""

import datetime
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._api.monitoring import names
from keras_nnip._api.monitoring.drift import InputCounts, Standard
from keras_nnip._api.monitoring.outcomes import OutcomeSums
from keras_nnip._conformal import guarantees
from keras_nnip._conformal.groups import group_keys
from keras_nnip._core.names import is_frame
from keras_nnip._core.rows import row_keys
from keras_nnip._data.frames import column_named
from keras_nnip._data.models import by_head, ready_heads
from keras_nnip._data.new_rows import new_rows
from keras_nnip._data.reader import Chunk, Labelled, Reader
from keras_nnip._data.streams import is_stream
from keras_nnip._format.released import FORMAT_VERSION
from keras_nnip._graph.origins import origins_of
from keras_nnip._layer.audit import Audit
from keras_nnip._layer.checks import check_share
from keras_nnip._layer.distribution import PredictiveNormal
from keras_nnip._layer.head import SparseGPHead
from keras_nnip._page.evidence import Evidence
from keras_nnip._version import __version__


class Seen(NamedTuple):
    """One head on some rows. Each position in time or space has an entry."""

    dist: PredictiveNormal
    inputs: Any
    target: Any
    weight: Any
    key: Any  # a hash of the inputs


def _measure(labelled: Labelled) -> Seen:
    rows = labelled.rows
    key = row_keys(rows.inputs, rows.target[:, :0], labelled.head._view.wiring.raw)
    return Seen(labelled.distribution(), rows.inputs, labelled.given, rows.weight[:, 0], key)


def _counted(chunk: Chunk) -> tuple[Seen, np.ndarray]:
    """The entries and their rows, less the padding and the rows of weight 0."""
    dist, keep = chunk.values.dist, np.flatnonzero(chunk.values.weight)
    if len(keep) < len(chunk.row):
        dist = dist[keep]
    return Seen(dist, *(np.asarray(each)[keep] for each in chunk.values[1:])), chunk.row[keep]


def _standard(model: keras.Model, head: SparseGPHead, x: Any, batch: Any, seen: Seen) -> Standard:
    blocks, notes, wiring = head._state.blocks(), head._state.notes(), head._view.wiring
    origins = origins_of(model, wiring, batch, np.asarray(seen.inputs))
    leaves = names.leaves_of(model, None if is_stream(x) else x, batch)
    unseen = [
        np.asarray(blocks["process"].features.categories.unseen)[slot.vocabulary]
        for slot in wiring.slots
    ]
    steps = [step for origin in origins for step in origin.steps]
    fitted = head._view.within(model, head._setup()).unchecked_parameters > 0
    fitted |= any(isinstance(step, keras.layers.TextVectorization) for step in steps)
    reference = blocks["reference"]
    return Standard(
        blocks["columns"].arrays(),
        names.columns_of(wiring, origins, leaves),
        unseen,
        np.asarray(reference.novelties)[: int(reference.count)],
        notes["rows"],
        notes["validation_rows"],
        fitted,
    )


def _labels(by: Any, x: Any, rows: int | None) -> np.ndarray | None:
    if by is None:
        return None
    if isinstance(by, str):
        column = column_named(x, by) if is_frame(x) else x.get(by) if hasattr(x, "keys") else None
        if column is None:
            raise ValueError(
                f"x has no column {by!r}, or has several. Pass `by` as a label for each row."
            )
        by = column.to_native() if is_frame(x) else column
    if isinstance(by, np.ndarray) and by.dtype.kind in "mM":
        # As objects, an array's nanoseconds would become integers.
        by = list(by.ravel() if by.shape[1:] == (1,) else by)
    labels = np.asarray(by.numpy() if tf.is_tensor(by) else by, object)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if labels.ndim != 1 or len(labels) != (len(labels) if rows is None else rows):
        raise ValueError(f"`by` must have one label for each row of x. Got shape {labels.shape}.")

    def plain(label: Any) -> Any:
        if isinstance(label, np.datetime64 | np.timedelta64) and isinstance(label.item(), int):
            label = label.astype(f"{label.dtype.kind}8[us]")
        label = label.item() if isinstance(label, np.generic) else label
        missing = str(label) in ("nan", "<NA>", "NaT") and not isinstance(label, str)
        return None if missing else label.decode() if isinstance(label, bytes) else label

    return np.frompyfunc(plain, 1, 1)(labels)


def _are_groups(head: SparseGPHead, labels: np.ndarray | None) -> tuple[bool, list[str]]:
    """Whether `conformalize` was given all these labels, or `track` any; and the warnings."""
    blocks, distinct = head._state.blocks(), list(dict.fromkeys([] if labels is None else labels))
    try:
        known = guarantees.have_own(blocks, group_keys(distinct))
    except ValueError:  # Segments may have labels that groups may not.
        return False, []
    if known.all() or not known.any() or guarantees.in_force(blocks)[0] == "tracked":
        return bool(known.any()), []
    return False, [
        f"The segment {distinct[known.argmin()]!r} was no group of conformalize, so all segments "
        "were judged by the overall guarantee. To judge the groups' own, leave out its rows."
    ]


def _versions() -> tuple[tuple[str, str], ...]:
    return (
        ("keras_nnip", f"{__version__} with saved format {FORMAT_VERSION}"),
        ("Keras", f"{keras.version()} on {keras.backend.backend()}"),
        ("TensorFlow", tf.__version__),
        ("TensorFlow Probability", tfp.__version__),
    )


class _Auditor:
    """One head's tallies."""

    def __init__(self, head: SparseGPHead, standard: Standard, level: float, labels: Any) -> None:
        self._setup, self._level, self._labels = head._setup(), level, labels
        self._grouped, self._notes = _are_groups(head, labels)
        self._known, self._repeats = head._state.blocks()["reference"].inputs, np.zeros(2)
        self._standard, self._guarantee = standard, guarantees.in_force(head._state.blocks())
        self._inputs = InputCounts(standard)
        checked = self._guarantee[1] or standard.validation_rows
        self._outcomes = OutcomeSums(self._setup, level, checked)
        self._rows = 0

    def add(self, seen: Seen, rows: np.ndarray) -> None:
        distinct, row = np.unique(rows, return_inverse=True)
        labels = None if self._labels is None else self._labels[rows]
        self._rows += len(distinct)
        self._repeats += self._known.repeats(seen.key)
        self._inputs.add(seen.inputs.astype(float), np.asarray(seen.dist.novelty())[:, 0])
        self._outcomes.add(seen.dist, seen.target, row, labels, self._grouped)

    def result(self, name: str) -> Audit:
        drift, overall = self._inputs.verdict(self._rows), self._outcomes.overall
        notes = [] if overall.coverage is None else self._notes
        warnings = drift.warnings + self._outcomes.warnings() + notes
        evidence = Evidence(
            *self._guarantee,
            self._grouped,
            self._standard.rows,
            self._standard.validation_rows,
            drift.moved,
            self._outcomes.curve,
            self._outcomes.trials,
            self._outcomes.output_coverages,
            self._known.beyond_chance(*self._repeats),
            f"{name}, audited on {datetime.date.today()}",
            _versions(),
        )
        return Audit(
            self._rows,
            drift.p_value,
            drift.columns,
            overall.flagged,
            tuple(warnings),
            self._level,
            overall.coverage,
            overall.score,
            self._outcomes.segments,
            self._setup.likelihood.takes_logits,
            not drift.warnings,
            evidence,
        )


def audit(
    model: keras.Model,
    x: Any,
    y: Any = None,
    *,
    by: Any = None,
    level: float = 0.9,
    batch_size: int | None = None,
    steps: int | None = None,
) -> Any:
    """Is this batch like the training rows, which columns moved, and do the intervals hold?

    It returns an `Audit`; with several heads, a dict of them by the heads' names. It needs only the
    calibrated model, which it leaves as it is, and goes through the rows once.

    Args:
        model: A calibrated model.
        x: New rows, in any form that `fit` takes. Each counts once, unless its weight is 0.
        y: Their targets, if they are known. Rows whose target is NaN are not scored.
        by: A label for each row, or the name of a column of `x`, for figures by segment. If
            the labels are groups of `conformalize` or `track`, each is judged by its own intervals.
        level: Of the intervals, or of a classifier's sets.
        batch_size: For arrays.
        steps: The most batches to take. Endless data needs it.

    >>> result = audit(calibrated_model, x, y, by=np.where(x[:, 0] > 0, "right", "left"))
    >>> result.columns, list(result.segments)
    ((), ['left', 'right'])
    """
    level = check_share("level", level, 0.9)
    heads = {head.name: head for head in ready_heads(model)}
    if not all(head._state.blocks()["columns"].each.rows for head in heads.values()):
        raise ValueError(
            "This model holds no summary of its training rows to compare with: it is from a format "
            "1 file, or has seen no rows. Call keras_nnip.calibrate(model, x, y) again."
        )
    batches = new_rows(model, (x, y, None), batch_size, steps, beside=by)
    labels, auditors = _labels(by, x, batches.rows), dict[str, _Auditor]()
    reader, read = Reader.of(model, _measure), 0
    for chunks in reader.chunks(batches):
        read = chunks[0].rows_read
        if labels is not None and read > len(labels):
            break
        for head, chunk in zip(reader.heads, chunks, strict=True):
            seen, rows = _counted(chunk)
            if not len(rows):
                continue
            if y is not None and not seen.target.shape[1] and len(heads) == 1:
                raise ValueError("y has no targets for the head. Pass it as you would to fit.")
            if head.name not in auditors:
                standard = _standard(model, head, x, *chunk.first)
                auditors[head.name] = _Auditor(head, standard, level, labels)
            auditors[head.name].add(seen, rows)
    if labels is not None and batches.rows is None and read != len(labels):
        raise ValueError(f"`by` must have one label for each row of x. Got {len(labels):,}.")
    if len(auditors) < len(heads):
        raise ValueError("There are no rows to audit: the data is empty, used up or all masked.")
    titles = {name: model.name + f" ({name})" * (len(heads) > 1) for name in heads}
    return by_head({name: auditors[name].result(titles[name]) for name in heads})
