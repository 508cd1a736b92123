"""Opens the data that is given to a calibrated model."""

from collections.abc import Iterable

import keras
import numpy as np

from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import SAMPLE_SIZE
from keras_nnip._data import naming, streams
from keras_nnip._data.batches import Batch, Batches
from keras_nnip._data.models import heads_of
from keras_nnip._data.reader import Chunk, Reader
from keras_nnip._data.rounds import row_hashes
from keras_nnip._screening.labels import require_network_order


def _is_shuffled(stream: Iterable) -> bool:
    """Whether the stream was built to shuffle, or two passes start with different rows."""
    if streams.is_generator(stream):
        return False
    if streams.has_shuffling_stage(stream):
        return True
    starts = []
    for _ in range(2):
        x, y, _ = keras.utils.unpack_x_y_sample_weight(next(streams.one_pass(stream), None))
        starts.append(row_hashes(x if y is None else y))
    return not np.array_equal(starts[0], starts[1])


def require_fixed_order(x: object, reason: str) -> None:
    if streams.is_stream(x) and _is_shuffled(x):
        raise ValueError(
            f"This data set is shuffled, so {reason}. Leave out the shuffling, or pass arrays."
        )


def _some(chunk: Chunk) -> Rows:
    """All of a chunk's rows at the start of the data, and ever fewer of later chunks'."""
    step = 1 + chunk.row[0] // SAMPLE_SIZE if len(chunk.row) else 1
    return chunk.values.take(np.flatnonzero(chunk.values.weight)[::step])


def _classifies(model: keras.Model) -> bool:
    return any(head._setup().likelihood.takes_logits for head in heads_of(model))


def check_guessed_classes(model: keras.Model, batches: Batches) -> None:
    """Checks the classes' guessed order, on rows from all over the data, which may be sorted."""
    if not _classifies(model):
        return
    reader = Reader.of(model)
    parts = [list(map(_some, chunks)) for chunks in reader.chunks(batches)]
    for head, own in zip(reader.heads, zip(*parts, strict=True), strict=False):
        require_network_order(head._setup(), Rows.concat(own))


def new_rows(
    model: keras.Model,
    data: Batch,
    batch_size: int | None = None,
    steps: int | None = None,
    *,
    beside: object = None,
    once: bool = True,
    labelled: bool = True,
) -> Batches:
    """Opens data by the calibration's names. `beside` has a label for each row, such as a group."""
    if beside is not None:
        naming.require_plain_rows(*data, beside)
        reason = "a value for each row, as in `groups`, `weights` or `by`, would go to another row"
        require_fixed_order(data[0], reason)
    x, names = data[0], naming.Names.of(model)
    if labelled and streams.is_stream(x) and not names.targets and _classifies(model):
        # Only a batch shows whether the labels are names. Checking their order takes another pass.
        x, first = streams.peek(x)
        names.as_targets(model, keras.utils.unpack_x_y_sample_weight(first)[1])
        once &= not names.guessed
    data = x, data[1], data[2]
    batches = Batches(model, data, batch_size, steps, once=once, names=names, labelled=labelled)
    if names.guessed:
        check_guessed_classes(model, batches)
    return batches
