"""The block "correlation"."""

from typing import Any

from keras_nnip._likelihoods.protocol import Blocks, Likelihood, Problem
from keras_nnip._math.layout import Layout


def entries(layout: Layout, likelihood: Likelihood) -> Any:
    return None


def fit(problem: Problem, blocks: Blocks) -> Any:
    return None
