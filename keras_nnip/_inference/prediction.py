"""All that is computed for each row, in three parts. The later two build on the first."""

from collections.abc import Callable

import tensorflow as tf

from keras_nnip._core.layout import Blocks
from keras_nnip._core.linalg import Product
from keras_nnip._core.rows import Query, Rows
from keras_nnip._gp.process import Moments
from keras_nnip._likelihoods.protocol import Setup
from keras_nnip._novelty import fit as novelty

Part = dict[str, tf.Tensor]  # each [N, K] or [N, 1]
# The blocks that the parts may read.
ROW_BLOCKS = ("process", "novelty", "predictive")


def _normal(setup: Setup, blocks: Blocks, rows: Query | Rows, _: None, product: Product) -> Part:
    return blocks["process"].moments(setup.family, rows, product)._asdict()


def _novelty(
    setup: Setup, blocks: Blocks, rows: Query | Rows, moments: Moments, product: Product
) -> Part:
    return {"novelty": novelty.novelty(setup, blocks, rows, moments, product)}


def _predictive(
    setup: Setup, blocks: Blocks, rows: Query | Rows, moments: Moments, product: Product
) -> Part:
    return setup.likelihood.parameters(setup, blocks, rows, moments, product)


PARTS: dict[str, Callable[..., Part]] = {
    "normal": _normal,
    "novelty": _novelty,
    "predictive": _predictive,
}
