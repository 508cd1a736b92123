"""A head's blocks, held in its non-trainable weights."""

import json
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._backend import backend
from keras_nnip._core import names
from keras_nnip._core.layout import Blocks
from keras_nnip._core.types import Array
from keras_nnip._format.blocks import BLOCKS
from keras_nnip._format.packing import Packing, packing, saved_entries
from keras_nnip._format.stamp import Stamp
from keras_nnip._gp.problem import Setup
from keras_nnip._inference.diagnostics import Notes
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._warnings import warn

Vectors = dict[str, Array]  # each block as one float64 vector, by its name

# No prediction reads these. All other blocks share one weight, which a graph reads in one step, so
# that it sees an old state or a new one and never a mixture.
_UNSERVED = ("probe", "statistics", "gram", "columns", "notes")
# Held only while a state is read or written.
_LOCK = threading.RLock()


def _packing(block: str, setup: Setup) -> Packing:
    return packing(block, setup.layout, setup.likelihood)


def sizes(setups: Mapping[str, Setup]) -> dict[str, int]:
    """Room for each block under any of the likelihoods, and for the notes."""
    found = {block: max(_packing(block, s).size for s in setups.values()) for block in BLOCKS}
    layout = max((setup.layout for setup in setups.values()), key=lambda each: each.variances)
    # The notes have a noise sd for each output, and a name for each column and each target.
    found["notes"] = 1024 + 3 * layout.variances + 8 * (min(layout.inputs, 8192) + layout.outputs)
    return {block: size for block, size in found.items() if size}


def _encoded(notes: Notes, size: int) -> np.ndarray:
    """The notes as compressed JSON, four bytes to a number, since weights must be floats."""
    data = zlib.compress(json.dumps(notes).encode())
    if len(data) > 4 * size:
        data = zlib.compress(json.dumps(notes | names.shortened(notes)).encode())
    if len(data) > 4 * size:
        raise ValueError(
            "The report is too long to store, for it quotes very long column names. Shorten them, "
            "or pass an array in place of the frame."
        )
    return np.frombuffer(data.ljust(4 * size, b"\0"), "<u4").astype(float)


def packed(
    setups: Mapping[str, Setup],
    setup: Setup,
    named: Mapping[str, Mapping[str, Array]],
    notes: Notes | None,
) -> Vectors:
    """A vector for each block in `named`, which holds each block's arrays by name."""
    room = sizes(setups)
    vectors = {b: _packing(b, setup).pack(named[b], room[b]) for b in room if b in named}
    return vectors if notes is None else vectors | {"notes": _encoded(notes, room["notes"])}


def versioned(vectors: Vectors, setup: Setup) -> Vectors:
    """Puts a hash of the other vectors into the stamp, by which `State.now` notices a change."""
    version = _packing("stamp", setup).arrays(vectors["stamp"]).version
    for vector in (vector for block, vector in vectors.items() if block != "stamp"):
        version[...] = zlib.crc32(vector.data, int(version))
    return vectors


def from_file(
    setups: Mapping[str, Setup], setup: Setup, arrays: Mapping[str, np.ndarray], notes: Notes
) -> Vectors:
    """The vectors of a file's `arrays`, whose names are "block.entry"."""
    named: dict[str, dict[str, Array]] = {block: {} for block in BLOCKS}
    for name, value in arrays.items():
        block, entry = name.split(".", 1)
        named.get(block, {})[entry] = value
    vectors = packed(setups, setup, named, notes)
    # A file's own version is kept, so that saving and loading changes no weight.
    return vectors if arrays.get("stamp.version") else versioned(vectors, setup)


class LazyBlocks(Blocks):
    """Unpacks each block when it is first asked for."""

    def __init__(self, setup: Setup, vectors: Mapping[str, Array], dtype: tf.DType = tf.float64):
        self._setup, self._vectors, self._dtype = setup, vectors, dtype
        self._unpacked: dict[str, object] = {}

    def __getitem__(self, block: str) -> Any:
        if block not in self._unpacked:
            vector = self._vectors.get(block, np.zeros(0))
            self._unpacked[block] = _packing(block, self._setup).unpack(vector, self._dtype)
        return self._unpacked[block]

    def __iter__(self) -> Iterator[str]:
        return iter(BLOCKS)

    def __len__(self) -> int:
        return len(BLOCKS)


class Snapshot(NamedTuple):
    """A head's state at one moment. It shares each block with later ones until that changes."""

    stamp: Stamp
    setup: Setup | None
    vectors: Vectors

    def notes(self) -> Notes:
        data = np.asarray(self.vectors["notes"]).astype("<u4").tobytes()
        return json.loads(zlib.decompress(data))

    def arrays(self) -> dict[str, np.ndarray]:
        """The arrays of the blocks that are present, by their names in a file."""
        found: dict[str, np.ndarray] = {}
        for block in (block for block in BLOCKS if block in self.vectors):
            if self.setup and (vector := np.asarray(self.vectors[block])).any():
                for name, entry in saved_entries(self.setup, [block]).items():
                    found[name] = _packing(block, self.setup).view(vector, entry)
        return found


class State:
    """A head's weights, with room for its blocks under each of its possible `setups`."""

    def __init__(self, layer: keras.Layer, setups: Mapping[str, Setup]) -> None:
        self.setups, self.sizes = setups, sizes(setups)
        self._served = {name: size for name, size in self.sizes.items() if name not in _UNSERVED}
        # The stamp also has a weight to itself, which is quick to check for a change.
        self._apart = [name for name in self.sizes if name in ("stamp", *_UNSERVED)]
        weights = {name: self.sizes[name] for name in self._apart}
        self.store = backend.store(layer, weights | {"served": sum(self._served.values())})
        self._last: Snapshot | None = None
        self.changing = threading.RLock()  # held by a call that will commit, from its start

    def _read_served(self) -> Vectors:
        whole, vectors, start = self.store.read("served"), {}, 0
        for name, size in self._served.items():
            vectors[name] = tf.slice(whole, [start], [size])
            start += size
        return vectors

    def served(self) -> Vectors:
        """The blocks that predictions read. A graph reads them as it runs."""
        return self.now().vectors if tf.executing_eagerly() else self._read_served()

    @property
    def stamp_packing(self) -> Packing:
        return _packing("stamp", next(iter(self.setups.values())))

    def _snapshot(self, vectors: Vectors) -> Snapshot:
        stamp = self.stamp_packing.arrays(np.asarray(vectors["stamp"]))
        setup = self.setups.get(dict(enumerate(LIKELIHOODS, 1)).get(int(stamp.likelihood), ""))
        return Snapshot(stamp, setup, vectors)

    def now(self) -> Snapshot:
        """The present state, also while a graph is traced. A changed stamp has it read again."""
        if not tf.executing_eagerly():
            with tf.init_scope():
                return self.now()
        with _LOCK:
            stamp = self.store.read("stamp")
            if self._last is None or not np.array_equal(stamp, self._last.vectors["stamp"]):
                apart = {name: self.store.read(name) for name in self._apart}
                self._last = self._snapshot(self._read_served() | apart)
            return self._last

    @property
    def setup(self) -> Setup | None:
        """What the head was calibrated with; None if it was not."""
        return self.now().setup

    def stamp(self) -> Stamp:
        return self.now().stamp

    def blocks(self) -> Blocks:
        """The blocks of a calibrated head, in float64."""
        _, setup, vectors = self.now()
        assert setup is not None
        return LazyBlocks(setup, vectors)

    def notes(self) -> Notes:
        return self.now().notes()

    def packed(self, setup: Setup, blocks: Blocks, notes: Notes | None = None) -> Vectors:
        """The vectors for `commit`. A block that is None becomes absent; one left out stays."""
        named = {name: _packing(name, setup).named(block) for name, block in blocks.items()}
        vectors = {"stamp": np.array(self.now().vectors["stamp"])}
        vectors |= packed(self.setups, setup, named, notes)
        if not all(np.isfinite(vector).all() for vector in vectors.values()):
            raise ValueError(
                "Calibration gave numbers that are not finite. Look for extreme values in the "
                "data, and check that a kernel of your own is positive definite."
            )
        return versioned(vectors, setup)

    def _assign(self, changed: Vectors) -> None:
        changed = {name: tf.convert_to_tensor(vector) for name, vector in changed.items()}
        vectors, self._last = self.now().vectors | changed, None
        served = tf.concat([vectors[name] for name in self._served], 0)
        apart = {name: changed[name] for name in self._apart if name in changed}
        self.store.write(apart | {"served": served})
        self._last = self._snapshot(vectors)


def commit(results: Mapping[State, Vectors], warnings: Iterable[str] = ()) -> None:
    """The one way to change heads. All change, or none does: also if a warning is made an error."""
    for message in warnings:
        warn(message)
    with _LOCK:
        old = {state: state.now().vectors for state in results}
        try:
            for state, vectors in results.items():
                state._assign(vectors)
        except BaseException:
            for state, vectors in old.items():
                state._assign(vectors)
            raise
