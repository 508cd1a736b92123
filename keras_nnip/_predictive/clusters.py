"""Rows that come in clusters, such as the years of each country, which no column need name.

Left-out rows, and random validation rows, then have their cluster-mates to lean on, and a row of a
new cluster does not. Leaving out a block `B` of rows gives the errors `(I - H_BB)⁻¹ r_B`, with `H`
the smoother's hat matrix. The blocks are the pieces into which the rows fall when each is joined to
its few nearest neighbours: ordinary rows stay in one.

Validation rows from other clusters do show the errors of a new one. But they err together, so
`design_effect` says how many they are worth.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf
from scipy import sparse, special, stats

from keras_nnip._core.distances import distances, nearest_rows, squared_distances, usual_distances
from keras_nnip._core.recipe import RECIPE
from keras_nnip._core.repeats import codes
from keras_nnip._gp.extrapolation import STEPS, Widening
from keras_nnip._gp.sparse import left_out, left_out_together
from keras_nnip._predictive.fit_centre import CentreSmoothing


class LeftOut(NamedTuple):
    """Rows whose cluster was left out."""

    cluster: np.ndarray  # [N], for each of the sample's rows; -1 for the others
    moves: np.ndarray  # [n, K], of the mean, from where it is without the row's own input
    own_errors: np.ndarray  # [n, K], of that mean


def _clusters(neighbours: np.ndarray, share: float) -> np.ndarray | None:
    """Each row's connected piece, or -1 if that is large. None unless most are in small ones."""
    size, count = neighbours.shape
    pairs = np.repeat(np.arange(size), count), np.ravel(neighbours)
    graph = sparse.coo_array((np.ones(size * count), pairs), (size, size))
    piece = sparse.csgraph.connected_components(graph, directed=False)[1]
    least = RECIPE.scale.least_clusters
    small = np.bincount(piece)[piece] <= 2 * size / least
    clusters = len(np.unique(piece[small]))
    least_rows = RECIPE.scale.least_cluster_rows * share * clusters
    many = clusters >= least and small.sum() >= least_rows
    return np.where(small, piece, -1) if many and small.mean() >= RECIPE.shares.most else None


def _left_out(smoothing: CentreSmoothing, cluster: np.ndarray) -> LeftOut:
    search, y = smoothing.on_sample, smoothing.y
    # One hat matrix serves all the outputs.
    ridge, root = np.exp(np.log(smoothing.sample_means.ridge).mean()), np.sqrt(search.weight)
    shrinkage = tf.math.rsqrt(search.solver.spectrum[0][:, 0] + ridge)
    half = root * np.asarray(search.rotated * shrinkage)  # H = half halfᵀ
    residual, errors = root * y - half @ (half.T @ (root * y)), np.zeros_like(y)
    for number in np.unique(cluster[cluster >= 0]):
        block = np.flatnonzero(cluster == number)
        errors[block] = (
            left_out_together(residual[block], half[block] @ half[block].T) / root[block]
        )
    own = left_out(residual / root, np.sum(half**2, 1, keepdims=True), search.repeats.total)
    return LeftOut(cluster, (errors - own)[cluster >= 0], own[cluster >= 0])


class Clusters(NamedTuple):
    found: list[LeftOut]  # for each number of neighbours that showed them
    embedded: np.ndarray  # [N, E], the sample's rows

    def widening(self, points: np.ndarray, transform: np.ndarray) -> Widening:
        """The sd that new clusters add, as a function of the distance to the nearest point.

        It starts where the rows of known clusters give way, and rises through each third of the
        left-out rows, by their distance, to the sd that covers that third's moves.
        """
        shares, apart = RECIPE.shares, distances(self.embedded @ transform, points)
        owner, gaps = apart.argmin(0), []
        for cluster in (each.cluster for each in self.found):
            others = cluster[:, None] != cluster[owner]
            gaps += [apart.min(1, where=others, initial=apart.max())[cluster >= 0]]
        gap, moves = np.concatenate(gaps), np.concatenate([each.moves for each in self.found])
        limits = np.quantile(usual_distances(apart), [0.5, shares.ordinary])
        knots = [np.clip(np.quantile(gap, 1 - shares.ordinary), *limits)]
        sds = [np.zeros(moves.shape[1])]
        for part in np.array_split(np.argsort(gap), STEPS):
            start = np.quantile(gap[part], 1 - shares.bulk)
            knots += [max(start, RECIPE.common.small_margin * knots[-1])]
            level = RECIPE.scale.kept_level
            sd = np.quantile(np.abs(moves[part]), level, axis=0) / special.ndtri((1 + level) / 2)
            sds += [np.maximum(sd, sds[-1])]
        return Widening(tf.constant(knots), tf.constant(np.diff(sds, axis=0)))

    def figures(self) -> dict[str, float]:
        cluster, moves, errors = self.found[-1]
        growth = np.abs(moves + errors).mean() / (np.abs(errors).mean() + 1e-12)
        return {"count": len(np.unique(cluster[cluster >= 0])), "growth": float(growth)}


def design_effect(
    training: np.ndarray, held_out: np.ndarray, errors: np.ndarray, chance: float, share: float
) -> float:
    """How many validation rows tell as much as one independent row: Kish's `1 + mates ρ`.

    A row's mates are the other validation rows that lie nearer to it than any training row. A
    random split gives it about `chance` of them, so only those beyond a few times that count. `ρ`
    is the correlation of mates' errors, taken about 0, so that an error which all share counts too.

    `held_out` is a sample, of this `share` of the validation rows. Unknown `errors` are NaN.
    """
    apart = squared_distances(held_out, held_out)
    np.fill_diagonal(apart, np.inf)
    are_mates = apart < squared_distances(held_out, training).min(1, keepdims=True)
    found = are_mates.sum(1).mean()
    mates = found / share - RECIPE.common.gap * chance
    if mates <= 0:
        return 1.0
    sizes = stats.rankdata(np.abs(errors), axis=0, nan_policy="omit")
    ranks = np.nan_to_num(np.sign(errors) * sizes)
    correlation = np.sum(ranks * (are_mates @ ranks)) / (found * np.sum(ranks**2) + 1e-12)
    return float(1 + mates * np.clip(correlation, 0, 1))


def find_clusters(smoothing: CentreSmoothing) -> Clusters | None:
    """The clusters that matter. None if the validation rows already come from other ones."""
    problem, smoother = smoothing.problem, smoothing.on_sample.basis.smoother
    counts, inputs = RECIPE.scale.cluster_neighbours, problem.training_rows.inputs
    _, first, group = np.unique(codes(inputs), return_index=True, return_inverse=True)
    # Many ids name their clusters, and new ones have a scale of their own.
    ids = inputs.numpy().T[: problem.setup.layout.ids]
    least = RECIPE.scale.least_clusters
    named = any(len(np.unique(column)) >= least for column in ids)
    if named or len(first) <= least * max(counts):
        return None
    embedded, transform = smoothing.features.embed(inputs).numpy(), smoother.transform.numpy()
    rows, found = embedded @ transform, []
    neighbours = nearest_rows(rows[first], rows[first], max(counts), among=True)
    for count in counts:
        cluster = _clusters(neighbours[:, :count], problem.training.share)
        if cluster is not None:
            each = _left_out(smoothing, cluster[group])
            move, error = np.abs(each.moves).mean(), np.abs(each.own_errors).mean()
            if move > max(RECIPE.common.margin * error, RECIPE.scale.least_cluster_move):
                found.append(each)
    if found and problem.validation_rows is not None:
        held_out = smoothing.features.embed(problem.validation_rows.inputs).numpy() @ transform
        usual = np.quantile(usual_distances(distances(rows, smoother.used)), RECIPE.shares.bulk)
        if np.median(distances(held_out, smoother.used).min(1)) > usual:
            return None
    return Clusters(found, embedded) if found else None
