"""The block "novelty"."""

from typing import Any

import tensorflow as tf

from keras_nnip._likelihoods.protocol import Blocks, Likelihood, Problem, Setup
from keras_nnip._math.layout import Layout
from keras_nnip._math.linalg import Product
from keras_nnip._math.process import Moments
from keras_nnip._math.rows import Query, Rows

_LEFT_OUT_ROWS = 1024


def entries(layout: Layout, likelihood: Likelihood) -> Any:
    return None


def fit(problem: Problem, blocks: Blocks) -> Any:
    return None


def update(setup: Setup, blocks: Blocks, rows: Rows) -> Any:
    return None


def novelty(
    setup: Setup, blocks: Blocks, rows: Query | Rows, moments: Moments, product: Product = tf.matmul
) -> tf.Tensor:
    """`[N, 1]`, from 0 to 1."""
    return moments.novelty


def left_out(problem: Problem, blocks: Blocks) -> tf.Tensor:
    """`[n, 1]`: the novelty of some training rows, had they not been seen."""
    # The sample's last rows are the least likely to have been chosen as points.
    rows = problem.rows.part(-_LEFT_OUT_ROWS, problem.rows.size)
    return blocks["process"].left_out(problem.setup.family, rows)[1]


def left_out_of(setup: Setup, blocks: Blocks, rows: Rows) -> tf.Tensor:
    """`[n, 1]`: the novelty of rows that `update` has just added, had each not been."""
    return blocks["process"].left_out(setup.family, rows)[1]
