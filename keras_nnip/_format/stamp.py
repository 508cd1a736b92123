"""The block "stamp"."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._likelihoods.protocol import Bounds

PROBE_ROWS, PROBE_SIZE = 8, 20
FLOAT32_TOLERANCE = 1e-3


class Stamp(NamedTuple):
    """What a calibration belongs to. Its shapes are the same under every layout."""

    likelihood: Any  # its number in `LIKELIHOODS`, from 1; 0 while uncalibrated
    checksum: Any  # of the network's weights
    ordered: Any  # 1 if the checksum counts their order
    float32_error: Any  # the largest relative one in the GP's sd
    rows: Any
    probe: Any  # what the network and the kernel compute from the block "probe"
    precise: Any  # 1 if that was in full precision
    lookups: Any  # the number of its vocabularies and bins, and their hash
    settings: Any  # hashes of its layers' other settings, or zeros if they are not known
    bounds: Any  # a hash of the head's
    glance: Any  # a quick hash of the weights, for graphs; with 0 they use the checksum
    version: Any = 0  # a hash of the other blocks

    @property
    def float32_suffices(self) -> Any:
        return (self.float32_error > 0) & (self.float32_error < FLOAT32_TOLERANCE)


def hash_of_bounds(bounds: Bounds) -> int:
    ends = np.array(bounds, float) + 0.0
    return 1 + zlib.crc32(ends.tobytes()) if np.isfinite(ends).any() else 0


def probe_inputs(width: int) -> np.ndarray:
    """Files keep these, since a later TensorFlow may draw others."""
    return tf.random.stateless_normal([PROBE_ROWS, width], (0, 5), dtype=tf.float64).numpy()
