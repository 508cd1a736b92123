"""What a head is, and what the steps of its calibration read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._core.layout import Blocks, Layout, zeros_for
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.repeats import Repeats
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample
from keras_nnip._gp.categories import Slot
from keras_nnip._gp.kernels import KernelFamily
from keras_nnip._likelihoods.protocol import Bounds, Likelihood

METHODS = ("full", "units", "weights")


class Network(NamedTuple):
    """What the GP needs to know of the network between its `inputs` and its output."""

    run: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]  # inputs -> units, mean
    raw_inputs: bool
    parameters: int  # all that may have been fitted to the targets
    relu: tuple[tf.Tensor, float] | None  # weights [H, d + 1] and slope, if the units are ReLUs
    slots: Sequence[Slot] = ()  # the inputs start with one id for each
    unchecked_parameters: int = 0  # those that shape features which the GP takes on trust
    has_columns: bool = False  # some inputs are the user's own, each in its own units
    rectified: bool = False  # a ReLU follows its offsets
    offset_columns: np.ndarray | None = None  # [d], 1 where only a classifier's offset reads it


@dataclass(frozen=True)
class Setup:
    """All about a head that does not depend on data."""

    layout: Layout
    likelihood: Likelihood
    family: KernelFamily
    method: str
    noise: str | float
    bounds: Bounds
    entries: Blocks = field(compare=False)  # each block, with an `Entry` in place of each array
    finds_edges: bool = True
    censored: bool = False  # whether each target comes with a flag, which is 1 if it was observed

    @property
    def support(self) -> np.ndarray:
        """`[2, K]`: the least and the greatest target of each output."""
        return self.likelihood.support(self.bounds) + np.zeros(self.layout.outputs)

    def check_targets(self, target: tf.Tensor) -> None:
        """Raises unless the targets suit the likelihood and the bounds. NaN passes."""
        self.likelihood.check_targets(target, self.layout.outputs, self.bounds)

    def blank(self, block: str) -> Any:
        """The block of this name, filled with zeros, which mean that it is absent."""
        return zeros_for(self.entries[block])


class Wild(NamedTuple):
    """The rows of the two samples that were set aside for their targets."""

    rows: Rows | None = None  # an output that is not wild has the prediction as its target
    among: np.ndarray | int = 1  # how many targets of each output the samples had
    validation: Rows | None = None  # the wild validation rows, with their own targets


@dataclass(frozen=True)
class Problem:
    """What the steps of a calibration read."""

    setup: Setup
    network: Network
    training: Sample  # a classifier's may have no labels; with no data at all, `seen` is 0
    validation: Sample | None = None
    wild: Wild = Wild()  # noqa: RUF009 (it is a tuple)
    notes: Mapping[str, object] = field(default_factory=dict)  # figures for the report

    @cached_property
    def training_rows(self) -> Rows:
        return self.training.rows.in_float64()

    @cached_property
    def distinct_rows(self) -> Rows:
        """The training rows, with each one's copies merged into a heavier row."""
        return self.training.merged().rows.in_float64()

    @cached_property
    def first_copies(self) -> np.ndarray:
        """The places of the `distinct_rows` among the training rows."""
        return np.sort(np.unique(self.training.rows.key, return_index=True)[1])

    @cached_property
    def repeats(self) -> Repeats:
        return Repeats.of(self.training)

    @cached_property
    def seldom_known(self) -> list[np.ndarray]:
        """Sets of outputs that are missing in the same rows, and in too many for stand-ins."""
        missing = self.training_rows.missing
        outputs = np.flatnonzero(missing.mean(0) > RECIPE.shares.minor)
        patterns, kind = np.unique(missing[:, outputs].T, axis=0, return_inverse=True)
        rarest = np.argsort(-patterns.sum(1), kind="stable")[: RECIPE.common.most_columns]
        return [outputs[np.ravel(kind) == each] for each in rarest]

    @cached_property
    def is_censored(self) -> bool:
        return any(
            rows.censored.any() for rows in (self.training_rows, self.validation_rows) if rows
        )

    @property
    def independent_rows(self) -> float:
        return self.training.seen / self.training.rounds * self.repeats.independent_share

    @cached_property
    def validation_rows(self) -> Rows | None:
        return None if self.validation is None else self.validation.rows.in_float64()
