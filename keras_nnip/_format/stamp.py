"""The block "stamp", which tells whether a calibration still belongs to its network."""

import zlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.types import Array
from keras_nnip._likelihoods.protocol import Bounds

PROBE_ROWS, PROBE_SIZE = 8, 20
FLOAT32_TOLERANCE = 1e-3


class Stamp(NamedTuple):
    """What a calibration belongs to. Its shapes are the same under every layout."""

    likelihood: Array  # its number in `LIKELIHOODS`, from 1; 0 while uncalibrated
    checksum: Array  # of the network's weights
    ordered: Array  # 1 if the checksum depends on the weights' order
    float32_error: Array  # the largest relative error that float32 makes in the GP's sd
    rows: Array  # how many the calibration has seen
    probe: Array  # what the network and the kernel compute from the block "probe"
    precise: Array  # 1 if `probe` was computed in full precision
    lookups: Array  # how many vocabularies and sets of bins the network has, and their hash
    settings: Array  # hashes of the layers' other settings, or zeros if they are not known
    bounds: Array  # a hash of the head's bounds
    glance: Array  # a quick hash of the weights, for graphs; if it is 0 they use the checksum
    version: Array | int = 0  # a hash of the other blocks

    @property
    def float32_suffices(self) -> Array:
        return (self.float32_error > 0) & (self.float32_error < FLOAT32_TOLERANCE)


def hash_of_bounds(bounds: Bounds) -> int:
    ends = np.array(bounds, float) + 0.0
    return 1 + zlib.crc32(ends.tobytes()) if np.isfinite(ends).any() else 0


def probe_inputs(width: int) -> np.ndarray:
    """Fixed random inputs. Files keep them, since a later TensorFlow may draw others."""
    return tf.random.stateless_normal([PROBE_ROWS, width], (0, 5), dtype=tf.float64).numpy()
