"""The blocks that `conformalize` writes, and which promise is in force."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import special

from keras_nnip._conformal.groups import KEY_LIMIT, place_among
from keras_nnip._conformal.nonconformity import SIDES
from keras_nnip._conformal.thresholds import Thresholds
from keras_nnip._core.layout import Blocks
from keras_nnip._core.types import Array

# The blocks that an `update` clears.
ENDED_BY_UPDATE = ("conformal", "alarms")
MOST_GROUPS = 1024
ALARM_SCORES = 8192
MOST_SELECTED_CLASSES = 128
LABELS_AS_GROUPS = (
    "Each group has only one class, so the groups give the labels away. Those are unknown at "
    "prediction, and sets without `groups` keep the level only over all rows. For the level in "
    "each class, leave out `groups`, and pass by_class=True to prediction_set and to audit."
)


def side_slot(output: Array | int, side: str) -> Array:
    """The slot of an output's side. Output `K` is the sum, and `K + 1` a whole row's band."""
    return len(SIDES) * output + SIDES.index(side)


class Conformal(NamedTuple):
    """Thresholds for each slot (a side of an output, or a class) in each group of rows.

    Such a pair is a cell. Its number is `slots * group + slot`, where group 0 is all rows.
    """

    rows: Array  # [], how many were held out
    slots: Array  # [], how many each group has
    groups: Array  # [MOST_GROUPS], ascending: the labels' keys, and then a number above any key
    thresholds: Thresholds
    acceptance: Thresholds | None = None  # a classifier's, for `accept`
    selection: Thresholds | None = None  # and for `select`, with a cell for each class
    effective_rows: Array = 0  # [], Kish's count, if the rows had weights
    learnt: Array = 0  # [], 1 if those were learnt from a population
    censored: Array = 0  # [], how many targets were; with any, only lower bounds are promised

    @staticmethod
    def room(slots: int) -> int:
        """How many scores to keep: enough for `MOST_GROUPS` with one output, or a few with any."""
        return 56 * MOST_GROUPS + 56 * slots

    def has_all_sides(self) -> tf.Tensor:
        return self.censored == 0

    def has_groups(self) -> tf.Tensor:
        return (self.rows > 0) & (self.groups[0] < KEY_LIMIT)

    def at(
        self, level: Array | float, slots: Array | int, keys: tf.Tensor | None = None
    ) -> tf.Tensor:
        """The threshold of each slot, for the groups with these keys. It may be infinite."""
        cells = tf.cast(slots, tf.float64)
        if keys is not None:
            place, known = place_among(self.groups, keys)
            group = tf.where(known, place, MOST_GROUPS) + 1
            cells += self.slots * tf.cast(group, tf.float64)
        return self.thresholds.at(cells, level)


class Alarms(NamedTuple):
    """The held-out rows' novelties, among which `p_value` ranks a new row's."""

    rows: Array  # []
    novelties: Thresholds  # one cell


class InForce(NamedTuple):
    """The promise that a head's intervals or sets now make. `Report` describes the fields."""

    guarantee: str | None = None
    conformal_rows: int = 0
    effective_rows: float | None = None
    learnt: bool = False


def in_force(blocks: Blocks) -> InForce:
    if blocks["tracking"] and blocks["tracking"].rows:
        return InForce("tracked")
    conformal = blocks["conformal"]
    if not (rows := int(conformal.rows)):
        return InForce()
    if effective := float(conformal.effective_rows):
        return InForce("weighted", rows, effective, bool(conformal.learnt))
    return InForce("conformal", rows)


def have_own(blocks: Blocks, keys: np.ndarray) -> np.ndarray:
    """Which of these groups have their own thresholds or factors in force."""
    if in_force(blocks).guarantee == "tracked":
        groups = blocks["tracked_groups"]
        return np.isin(keys, groups.keys[groups.rows > 0])
    return np.isin(keys, blocks["conformal"].groups) & bool(blocks["conformal"].rows)


def widening(blocks: Blocks) -> np.ndarray:
    """`[K]`: about how many times wider than the estimate the widest group's intervals are."""
    logs, conformal = blocks["tracking"].log_factors, blocks["conformal"]
    if not in_force(blocks).conformal_rows:
        return np.exp(np.vstack([logs, blocks["tracked_groups"].log_factors]).max(0))[:-1]
    slots = side_slot(np.arange(len(logs) - 1), "both")
    keys = np.unique(conformal.groups)[:, None]
    limits = np.vstack([conformal.at(0.9, slots), conformal.at(0.9, slots, keys)])
    return np.where(np.isfinite(limits), limits, 0).max(0) / special.ndtri(0.95)


def ending(blocks: Blocks, cause: str) -> list[str]:
    """What to tell the user when `cause`, "calibrate" or "update", ends what is in force."""
    found = []
    # Every `conformalize` writes the alarms.
    if blocks["alarms"].rows:
        found += [
            f"`{cause}` has ended the guarantee from `conformalize`, so intervals, sets and "
            "p-values are estimates again. Call keras_nnip.conformalize on rows that nothing else "
            "has seen."
        ]
    if cause == "calibrate" and in_force(blocks).guarantee == "tracked":
        found += [
            "`calibrate` has reset the factors that `track` had learnt. Call keras_nnip.track on "
            "recent outcomes to learn them again."
        ]
    return found
