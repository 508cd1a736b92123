"""The saved format: every block of a head's state, and the name and shape of each of its arrays.

In memory a block is one float64 vector, so that a snapshot of it is one read. A block that is
absent is all zeros, which each block takes to mean "as if I were not there".
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.guarantees import Alarms
from keras_nnip._core.devices import is_on_host
from keras_nnip._core.layout import MAX_AXES, Entry, Layout
from keras_nnip._drift import sketch
from keras_nnip._gp.categories import Categories
from keras_nnip._gp.inducing import Inducing
from keras_nnip._gp.metric import Metric
from keras_nnip._gp.noise import NoiseShape
from keras_nnip._gp.posterior import Hyperparameters, Posterior, Statistics
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import Features, GaussianProcess, Scaling
from keras_nnip._likelihoods.protocol import Likelihood
from keras_nnip._novelty import fit as novelty
from keras_nnip._novelty import reference

FORMAT_VERSION = 4
PROBE_SIZE = 20
FLOAT32_TOLERANCE = 1e-3
# TensorFlow slices without copying only at multiples of 64 bytes.
_ALIGNMENT = 8
_COPIED = 2**17  # Up to this many numbers, a copy is quicker than a slice.


class Stamp(NamedTuple):
    """What a calibration belongs to. Its shapes are the same under every layout."""

    likelihood: Any  # its number in `LIKELIHOODS`, from 1; 0 while uncalibrated
    checksum: Any  # of the network's weights
    ordered: Any  # 1 if the checksum counts their order, which format 1's does not
    float32_error: Any  # the largest relative one in the GP's sd
    rows: Any
    probe: Any  # what the network and the kernel compute from fixed inputs
    precise: Any  # 1 if that was in full precision
    lookups: Any  # the number of its vocabularies and bins, and their hash
    settings: Any  # hashes of its layers' other settings; formats 1 and 2 have none
    bounds: Any  # a hash of the head's
    glance: Any  # a quick hash of the weights, for graphs; with 0 they use the checksum
    version: Any = 0  # a hash of the other blocks

    @property
    def float32_suffices(self) -> Any:
        return (self.float32_error > 0) & (self.float32_error < FLOAT32_TOLERANCE)


def _stamp(layout: Layout, likelihood: Likelihood) -> Stamp:
    scalars = map(Entry, ("likelihood", "checksum", "ordered", "float32_error", "rows"))
    hashes = Entry("lookups", 2), Entry("settings", 3), *map(Entry, ("bounds", "glance", "version"))
    return Stamp._make([*scalars, Entry("probe", PROBE_SIZE), Entry("precise"), *hashes])


def _features(layout: Layout) -> Features:
    d, k, (m, h) = layout.inputs - layout.ids, layout.variances, layout.features
    metric = Metric(
        centre=Entry("metric.centre", d),
        scale=Entry("metric.scale", d),
        axes=Entry("metric.axes", d, min(d, MAX_AXES)),
        stretch=Entry("metric.stretch", layout.coordinates),
    )
    categories = Categories(
        offsets=Entry("categories.offsets", layout.ids),
        shares=Entry("categories.shares", layout.ids, k),
        unseen=Entry("categories.unseen", layout.vocabulary),
    )
    return Features(
        metric=metric if layout.full else None,
        inducing=Inducing(
            points=Entry(
                "inducing.points", layout.basis, layout.coordinates + (layout.degrees > 0)
            ),
            whitening=Entry("inducing.whitening", layout.basis, m),
            length=Entry("inducing.length"),
            terms=Entry("inducing.terms", layout.degrees),
        ),
        unit_centre=Entry("unit_centre", h - 1),
        unit_scale=Entry("unit_scale", h),
        target_centre=Entry("target_centre", k),
        target_scale=Entry("target_scale", k),
        weight_scale=Entry("weight_scale"),
        categories=categories if layout.ids else None,
    )


def _process(layout: Layout, likelihood: Likelihood) -> GaussianProcess:
    b, k, (m, h) = layout.basis, layout.variances, layout.features
    return GaussianProcess(
        features=_features(layout),
        hyperparameters=Hyperparameters(signal=Entry("signal", k), ridge=Entry("ridge", k)),
        posterior=Posterior(
            rotation=Entry("posterior.rotation", b, m),
            unit_factor=Entry("posterior.unit_factor", h, h),
            unit_overlap=Entry("posterior.unit_overlap", m, h),
            remaining=Entry("posterior.remaining", m, k + 1),
            point_mean=Entry("posterior.point_mean", m, k),
            unit_mean=Entry("posterior.unit_mean", h, k),
        ),
        noise_shape=NoiseShape(
            basis_weights=Entry("noise_shape.basis_weights", b, k),
            unit_weights=Entry("noise_shape.unit_weights", h, k),
            bias=Entry("noise_shape.bias", k),
            least=Entry("noise_shape.least", k),
            most=Entry("noise_shape.most", k),
        ),
        scaling=Scaling(
            noise=Entry("scaling.noise", k),
            within_cap=Entry("scaling.within_cap", k),
            beyond_cap=Entry("scaling.beyond_cap", k),
            cap=Entry("scaling.cap", k),
            unknown=Entry("scaling.unknown"),
            trust=Entry("scaling.trust"),
            disagreement=Entry("scaling.disagreement"),
            temperature=Entry("scaling.temperature"),
        ),
        extrapolation=likelihood.entries(layout).get("extrapolation"),
        known_inputs=likelihood.entries(layout).get("known_inputs"),
        other_columns=likelihood.entries(layout).get("other_columns"),
    )


def _statistics(layout: Layout, likelihood: Likelihood) -> Statistics:
    size, k = sum(layout.features), layout.variances
    return Statistics(
        gram=Entry("gram", size, size),
        cross=Entry("cross", size, k),
        squares=Entry("squares", k),
        rows=Entry("rows"),
        categories=Entry("categories", layout.vocabulary),
    )


# The first three are in every calibration. The others are optional.
BLOCKS: dict[str, Callable[[Layout, Likelihood], Any]] = {
    "stamp": _stamp,
    "process": _process,
    "statistics": _statistics,
    "predictive": lambda layout, likelihood: likelihood.entries(layout).get("predictive"),
    "gram": lambda layout, likelihood: likelihood.entries(layout).get("gram"),
    "exposure": lambda layout, likelihood: likelihood.entries(layout).get("exposure"),
    "counts": lambda layout, likelihood: likelihood.entries(layout).get("counts"),
    "novelty": novelty.entries,
    "reference": reference.entries,
    "correlation": lambda layout, likelihood: likelihood.entries(layout).get("correlation"),
    "columns": sketch.entries,
    "conformal": lambda layout, likelihood: likelihood.entries(layout).get("conformal"),
    "alarms": lambda layout, likelihood: Alarms.entries(),
    "tracking": lambda layout, likelihood: likelihood.entries(layout).get("tracking"),
    "tracked_groups": lambda layout, likelihood: likelihood.entries(layout).get("tracked_groups"),
}


class Packing:
    """Where a block's arrays lie in its vector."""

    def __init__(self, structure: Any) -> None:
        self._structure = structure
        self.starts: dict[Entry, int] = {}
        self.size = 0
        for entry in filter(None, tf.nest.flatten(structure)):
            self.starts[entry] = self.size
            self.size += -(-entry.size // _ALIGNMENT) * _ALIGNMENT

    def _filled(self, fill: Callable[[Entry], Any]) -> Any:
        return tf.nest.map_structure(lambda entry: entry and fill(entry), self._structure)

    def view(self, vector: np.ndarray, entry: Entry) -> np.ndarray:
        return vector[self.starts[entry] : self.starts[entry] + entry.size].reshape(entry.shape)

    def arrays(self, vector: np.ndarray) -> Any:
        return self._filled(lambda entry: self.view(vector, entry))

    def unpack(self, vector: tf.Tensor, dtype: tf.DType = tf.float64) -> Any:
        """The block. From an eager vector it is made of constants, also inside a graph."""
        if tf.is_symbolic_tensor(vector) or (tf.executing_eagerly() and not is_on_host(vector)):
            if 0 < self.size <= _COPIED:
                return self._split(vector, dtype)
            return self._filled(lambda entry: self._sliced(vector, entry, dtype))
        values = np.asarray(vector)
        shared = tf.executing_eagerly() and tf.is_tensor(vector) and dtype == tf.float64

        def part(entry: Entry) -> tf.Tensor:
            if shared and entry.size > _COPIED:
                return self._sliced(vector, entry, dtype)
            return tf.constant(self.view(values, entry), dtype)

        return self._filled(part)

    def table(self, vector: tf.Tensor) -> Any:
        """The block in float64. From an eager vector it is eager, also inside a graph."""
        with nullcontext() if tf.is_symbolic_tensor(vector) else tf.init_scope():
            return self.unpack(vector)

    def _split(self, vector: tf.Tensor, dtype: tf.DType) -> Any:
        """One cast and one split: a small network's prediction is mostly the ops' overhead."""
        sizes = [size for e in self.starts for size in (e.size, -e.size % _ALIGNMENT)]
        parts = dict(
            zip(self.starts, tf.split(tf.cast(vector[: self.size], dtype), sizes)[::2], strict=True)
        )
        return self._filled(lambda entry: tf.reshape(parts[entry], entry.shape))

    def _sliced(self, vector: tf.Tensor, entry: Entry, dtype: tf.DType) -> tf.Tensor:
        part = tf.slice(vector, [self.starts[entry]], [entry.size])
        return tf.reshape(tf.cast(part, dtype), entry.shape)

    def named(self, block: Any) -> dict[str, Any]:
        """The block's arrays, by their names in a file."""
        if block is None:
            return {}
        pairs = zip(tf.nest.flatten(self._structure), tf.nest.flatten(block), strict=True)
        return {entry.name: value for entry, value in pairs if entry}

    def pack(self, named: Mapping[str, Any], size: int) -> np.ndarray:
        """A vector of `size`, with zeros for the arrays that `named` lacks."""
        vector = np.zeros(size)
        for entry in (entry for entry in self.starts if entry.name in named):
            value = np.asarray(named[entry.name], np.float64)
            assert value.shape == entry.shape, entry
            self.view(vector, entry)[...] = value
        return vector


@lru_cache(maxsize=1024)
def packing(block: str, layout: Layout, likelihood: Likelihood) -> Packing:
    return Packing(BLOCKS[block](layout, likelihood))


def saved_entries(block: str, setup: Setup) -> dict[str, Entry]:
    """The arrays that a file holds of a block, by their names there."""
    entries = packing(block, setup.layout, setup.likelihood).starts
    return {f"{block}.{entry.name}": entry for entry in entries if entry.size}


def bytes_needed(layout: Layout, likelihood: Likelihood) -> int:
    """At the peak of calibration, which holds about four copies of the state."""
    return 4 * 8 * sum(packing(block, layout, likelihood).size for block in BLOCKS)
