"""The steps of a calibration that differ between regression and classification."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.problem import Problem, Setup
from keras_nnip._gp.process import Features, GaussianProcess, Moments
from keras_nnip._predictive.answers import Answers
from keras_nnip._predictive.smoothing import Agree, Smoothing


class Answered(NamedTuple):
    """The two distributions at some rows. Each tensor is `[N, K]` or `[N, 1]`."""

    parameters: dict[str, tf.Tensor]  # of `predictive()`
    normal: Moments


class Findings(NamedTuple):
    """A likelihood's part of the report."""

    figures: dict[str, object]  # by the names of `Report`'s fields
    warnings: tuple[str, ...] = ()  # the error bars are useless: raised as well as reported
    hints: tuple[str, ...] = ()  # only reported


class Task(ABC):
    default_points: int
    copies_held: int  # of a sample's outputs in float64, at the peak of calibration

    @abstractmethod
    def variances(self, outputs: int) -> int:
        """How many outputs the GP has."""

    def refusal(self, noise: str | float, bounds: object) -> str | None:
        """Why these arguments of the head do not suit it, if they do not."""
        return None

    @abstractmethod
    def fit_process(self, problem: Problem, features: Features, blocks: Blocks) -> GaussianProcess:
        """The posterior, and the factors that turn its variance into error bars."""

    @abstractmethod
    def smoothing(self, problem: Problem, features: Features, agree: Agree) -> Smoothing | None:
        """The smoother that `predictive()` will use, if any."""

    @abstractmethod
    def fit_predictive(self, problem: Problem, blocks: Blocks) -> Blocks:
        """The block "predictive" and what comes with it, by name. None leaves a block out."""

    @abstractmethod
    def diagnose(self, problem: Problem, blocks: Blocks, rows: Rows, moments: Moments) -> Findings:
        """Its part of the report. `rows` are some training rows, and `moments` are theirs."""

    @abstractmethod
    def answers(
        self, setup: Setup, blocks: Blocks, rows: Query | Rows, gp: Moments | None = None
    ) -> Answered | Answers:
        """The two distributions at some rows. `gp` saves computing the first GP's moments again."""
