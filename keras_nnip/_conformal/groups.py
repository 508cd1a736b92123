"""Group labels as numbers that a head can store."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from keras_nnip._conformal.thresholds import count_below
from keras_nnip._core import names
from keras_nnip._core.types import Array

# A prime that a float64 holds. Integers' keys lie below it, and strings' are negative.
KEY_LIMIT = 2**52 - 47


def _plain(label: object) -> object:
    return np.asarray(label).item() if isinstance(label, np.generic | tf.Tensor) else label


def _integers(labels: np.ndarray) -> np.ndarray | None:
    """The labels as int64, or None unless all are whole. One beyond 64 bits becomes its key."""
    if labels.dtype.kind in "iub":
        return labels.astype(np.int64)
    # Python's integers are exact at any size, as a float64 of them is not.
    listed = labels.ravel().tolist()
    if labels.dtype.kind not in "fO" or not all(
        isinstance(label, int | float) and label % 1 == 0 for label in listed
    ):
        return None
    wrapped = (n - 2**64 if 2**63 <= n < 2**64 else n for n in map(int, listed))
    within = [n if -(2**63) <= n < 2**63 else n % KEY_LIMIT for n in wrapped]
    return np.array(within, np.int64).reshape(labels.shape)


def _as_tensor(groups: Any) -> tf.Tensor:
    if tf.is_symbolic_tensor(groups):
        if not groups.dtype.is_floating:
            return groups
    elif not (np.ma.isMaskedArray(groups) and np.ma.is_masked(groups)):
        # NumPy would make floats of a list whose integers have no one dtype.
        labels = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
        if labels.dtype.kind in "OUST":
            labels = labels.astype(object)
            if labels.size and all(isinstance(label, str | bytes) for label in labels.flat):
                return tf.constant(labels, tf.string)
            labels = np.vectorize(_plain, [object])(labels)
        if (integers := _integers(labels)) is not None:
            return tf.constant(integers)
    raise ValueError(
        "`groups` must be all integers or all strings, with none missing. Put a continuous value "
        "into bins, and give the missing ones a label."
    )


def group_keys(groups: ArrayLike | tf.Tensor) -> tf.Tensor:
    """A float64 for each label, which is the same in every process."""
    labels = _as_tensor(groups)
    if labels.shape.rank == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype == tf.string:
        return -1 - tf.cast(tf.strings.to_hash_bucket_fast(labels, KEY_LIMIT), tf.float64)
    return tf.cast(tf.cast(labels, tf.int64) % KEY_LIMIT, tf.float64)


def place_among(known: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each key's place in the ascending `known`, and whether it is there at all."""
    place = tf.minimum(count_below(known, keys), known.shape[0] - 1)
    return place, tf.gather(known, place) == keys


def require_distinct(groups: ArrayLike, keys: np.ndarray) -> None:
    """Raises if two labels share a key, as integers do that differ by `KEY_LIMIT`."""
    if len(labels := np.unique(_as_tensor(groups))) > len(np.unique(keys)):
        raise ValueError(
            f"Two of the {len(labels):,} labels in `groups` would be stored as one. Number the "
            "groups from 0, or pass their labels as strings."
        )


def wrong_count(shape: Iterable[int | None], rows: int | None, name: str = "groups") -> ValueError:
    each = "each row" if rows is None else f"each of the {rows:,} rows"
    what = "label" if name == "groups" else "number"
    return ValueError(f"`{name}` must have one {what} for {each}. Got shape {tuple(shape)}.")


class ListedGroups(NamedTuple):
    """An export's groups. LiteRT has no float64 for keys, so each row gives a place in a list."""

    keys: np.ndarray  # [G]
    place: tf.Tensor  # each row's place among the keys; any other value means no group


Keys: TypeAlias = tf.Tensor | ListedGroups | None


def for_each_row(look_up: Callable[[Array | None], tf.Tensor], keys: Keys) -> tf.Tensor:
    """`look_up(keys)`, with the outputs or the classes on its last axis.

    An export looks up each of its groups as the file is written, and its rows index that table.
    """
    if not isinstance(keys, ListedGroups):
        return look_up(keys)
    own, count = look_up(keys.keys[:, None]), len(keys.keys)
    table = tf.concat([own, tf.broadcast_to(look_up(None), own[:1].shape)], 0)
    return tf.gather(table, tf.where((keys.place >= 0) & (keys.place < count), keys.place, count))


def keys_for_rows(
    groups: ArrayLike | ListedGroups | None, like: tf.Tensor, indexes: Sequence[object]
) -> Keys:
    """The keys of the user's `groups`, shaped to broadcast against `like`.

    `indexes` are pandas' for the rows of `like`. The groups must be in the same order.
    """
    if groups is None:
        return None
    names.require_one_order([*indexes, *names.indexes_of([groups])])
    if isinstance(groups, ListedGroups):
        return groups._replace(place=tf.reshape(groups.place, [-1, *(like.shape.rank - 2) * [1]]))
    keys, rank = group_keys(groups), like.shape.rank
    if keys.shape.rank == 0 and rank <= 1:
        return keys
    if not rank or not keys.shape.is_compatible_with(like.shape[:1]):
        raise wrong_count(keys.shape, like.shape[0] if rank else 1)
    return tf.reshape(keys, [tf.shape(like)[0], *(rank - 1) * [1]])
