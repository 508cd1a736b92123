"""What each kind of target does for the rest of the package."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_nnip._conformal.fit import HeldOut
from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._gp.sparse import Sums
from keras_nnip._predictive.smoothing import Agree, Smoothing


class Answered(NamedTuple):
    """The two distributions at some rows. Each tensor is `[N, K]` or `[N, 1]`."""

    parameters: dict[str, tf.Tensor]  # of `predictive()`
    normal: Moments


class Findings(NamedTuple):
    """A likelihood's part of the report."""

    figures: dict[str, Any]  # by the names of `Report`'s fields
    warnings: tuple[str, ...] = ()  # the error bars are useless: raised as well as reported
    hints: tuple[str, ...] = ()  # only reported


class Judgement(NamedTuple):
    """For `audit`, with a row for each entry. Where a target is not finite it means nothing."""

    tried: np.ndarray  # [N], the entry's weight in coverage
    score: np.ndarray  # [N]
    size: np.ndarray  # [N], the intervals' mean width, or how many classes the set has
    open: np.ndarray  # [N], the share of its intervals or sets that rule nothing out
    covered: np.ndarray  # [N, K] or [N, 1], how much of `tried`
    rank: np.ndarray  # the same shape: its targets' mid-ranks


class Likelihood(ABC):
    """A method with a body here is one that a kind of target may have no use for."""

    name: str
    takes_logits: bool  # whether `mean()` is the network's logits, rather than its output
    needs_targets: bool  # of the training rows
    default_points: int
    copies_held: int  # of a sample's outputs in float64, at the peak of calibration
    counts = False  # whether its targets are whole numbers from 0 up
    regions: str  # what it gives at a level: "intervals" or "sets"
    exported: tuple[str, ...]  # the distribution's methods that an export always serves

    @abstractmethod
    def variances(self, outputs: int) -> int:
        """How many outputs the GP has."""

    def refusal(self, noise: str | float, bounds: Any) -> str | None:
        """Why these arguments of the head do not suit it, if they do not."""
        return None

    def check_width(self, width: int, outputs: int, advice: str = ".") -> None:
        """Raises unless targets that are `width` wide suit the head's outputs."""
        if width != outputs:
            raise ValueError(
                f"The target has {width} values a row, but the head has {outputs} outputs. "
                f"Reshape y, or give the model a read-out that is {width} wide{advice}"
            )

    @abstractmethod
    def check_targets(self, setup: Setup, target: tf.Tensor) -> None:
        """Raises unless the finite values `[N, width]` are of this kind."""

    @abstractmethod
    def regressed(self, rows: Rows) -> Rows:
        """The rows with only those targets that the GP regresses on."""

    @abstractmethod
    def fit_process(
        self, problem: Problem, features: Features, statistics: Sums, smoothed: Any
    ) -> GaussianProcess:
        """The posterior, and the factors that turn its variance into error bars."""

    @abstractmethod
    def smoothing(self, problem: Problem, features: Features, agree: Agree) -> Smoothing | None:
        """The smoother that `predictive()` will use, if any."""

    @abstractmethod
    def fit_predictive(self, problem: Problem, blocks: Blocks) -> dict[str, Any]:
        """The block "predictive" and what comes with it, by name. None leaves a block out."""

    def class_count(self, outputs: int) -> int:
        return 0

    def memberships(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a row and a class that it has, as two arrays of indices."""
        return np.zeros(0, int), np.zeros(0, int)

    @abstractmethod
    def diagnose(self, problem: Problem, blocks: Blocks, rows: Rows, moments: Moments) -> Findings:
        """Its part of the report. `rows` are some training rows, and `moments` are theirs."""

    @abstractmethod
    def answers(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, gp: Moments | None = None
    ) -> Any:
        """With the fields of `Answered`. `gp` are the first GP's moments, if they are at hand."""

    @abstractmethod
    def predictive(self, **parameters: tf.Tensor) -> Any:
        """The TFP distribution of the target, from parameters that all have one shape."""

    @abstractmethod
    def probs(self, logits: tf.Tensor) -> tf.Tensor:
        """The inverse link of a classifier."""

    def multi_label(self, outputs: int) -> bool:
        """Whether a row may be in several classes, or in none."""
        return False

    def bounds(self, setup: Setup) -> np.ndarray:
        """`[2, K]`."""
        return np.array(setup.bounds) + np.zeros(setup.layout.outputs)

    @abstractmethod
    def region(self, dist: Any, level: float, groups: Any) -> dict[str, tf.Tensor]:
        """The interval or the set of a `PredictiveNormal`, by the names that an export uses."""

    @abstractmethod
    def best_answer(self, predictive: Any, widely: bool) -> dict[str, tf.Tensor]:
        """What an export serves of `predictive`. Only `widely` may it compute in float64."""

    @abstractmethod
    def held_out(self, outputs: int) -> type[HeldOut]:
        """How `conformalize` scores its outcomes."""

    @abstractmethod
    def judge(
        self,
        setup: Setup,
        dist: Any,
        target: np.ndarray,
        row: np.ndarray,
        level: float,
        groups: Any,
    ) -> Judgement:
        """`row` is each entry's sequence."""

    @abstractmethod
    def promises(self, dist: Any, target: np.ndarray, groups: Any) -> tuple[Any, np.ndarray]:
        """For a reliability curve: stated chances, and how far each came true, as `[N, any]`."""
