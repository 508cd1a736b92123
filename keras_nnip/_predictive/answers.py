"""A regression's two distributions at some rows: `predictive()`, and the Normal made from it."""

from functools import cached_property

import numpy as np
import tensorflow as tf

from keras_nnip._core.graphs import if_any
from keras_nnip._core.rows import Query, Rows
from keras_nnip._core.types import Distribution
from keras_nnip._gp.problem import Setup
from keras_nnip._gp.process import GaussianProcess, Moments
from keras_nnip._likelihoods.johnson_su import Warped, latent_variance, mean_less_median
from keras_nnip._predictive.location_scale import LocationScale, Terms, latent, normal_parameters
from keras_nnip._predictive.split import Spread


class Answers:
    """`predictive` and `normal` are computed when first read.

    A head with no `block` has only the first GP, whose Normal then serves as both.
    """

    def __init__(
        self,
        setup: Setup,
        process: GaussianProcess,
        block: LocationScale | None,
        rows: Query | Rows,
        gp: Moments | None = None,
        terms: Terms | None = None,
    ) -> None:
        """`gp` saves computing the first GP's moments again. `terms` are for rows left out."""
        self.setup, self.block, self.rows = setup, block, rows
        self._counts = setup.likelihood.counts
        self.gp = gp or process.moments(setup.family, rows)
        zeros = tf.zeros_like(rows.mean)
        low, high = (zeros + tf.constant(end, zeros.dtype) for end in setup.support)
        if block is None:
            loc, scale = normal_parameters(rows, self.gp, self._counts)
            shape = {"loc": loc, "scale": scale, "tail": zeros, "skew": zeros}
        else:
            rows = rows._replace(mean=block.believed_mean(rows.mean, self.gp, self._counts))
            mean = latent(rows.mean, self._counts)
            self.terms = terms or block.terms(process.features.embed(rows.inputs), mean)
            shape, self.near_share = block.shape(self.terms, rows, self.gp, self._counts)
        self.shape = shape | {"low": low, "high": high}

    def _with_edges(self, shape: dict[str, tf.Tensor], knees: tf.Tensor) -> dict[str, tf.Tensor]:
        assert self.block is not None
        return shape if self._counts else shape | self.block.edges.arguments(Warped(**shape), knees)

    @cached_property
    def parameters(self) -> dict[str, tf.Tensor]:
        """The arguments of `predictive()`'s distribution, with its tails and edges."""
        if self.block is None:
            return self.shape
        return self._with_edges(self.block.tails.added(self.shape), self.block.tails.scores)

    @cached_property
    def predictive(self) -> Distribution:
        return self.setup.likelihood.predictive(**self.parameters)

    @cached_property
    def spread(self) -> Spread:
        """The mean and variance of `predictive()`, without its tails of wild targets."""
        shape, block, mean = self.shape, self.block, self.rows.mean
        assert block is not None

        def by_quadrature() -> list[tf.Tensor]:
            given = self._with_edges(shape, tf.zeros_like(block.tails.scores))
            centre, variance = self.setup.likelihood.predictive(**given)._quick_moments()
            return [centre - mean, variance]

        def in_closed_form() -> list[tf.Tensor]:
            rest = shape["scale"], shape["tail"], shape["skew"]
            return [shape["loc"] - mean + mean_less_median(*rest), latent_variance(*rest)]

        bounded = np.isfinite(self.setup.support).any()
        offset, variance = (
            by_quadrature()
            if bounded
            else if_any(block.edges.shares, by_quadrature, in_closed_form)
        )
        return Spread(offset, variance * self.near_share, variance * (1 - self.near_share))

    @cached_property
    def normal(self) -> Moments:
        """The variance about the network's prediction, as noise and the network's own error."""
        if self.block is None:
            return self.gp
        return self.block.split.moments(self.gp, self.spread, self.setup.noise == "auto")
