"""The block "columns"."""

from typing import Any

from keras_nnip._likelihoods.protocol import Blocks, Likelihood, Problem, Setup
from keras_nnip._math.layout import Layout
from keras_nnip._math.rows import Rows


def entries(layout: Layout, likelihood: Likelihood) -> Any:
    return None


def fit(problem: Problem, blocks: Blocks) -> Any:
    return None


def update(setup: Setup, blocks: Blocks, rows: Rows) -> Any:
    return None
