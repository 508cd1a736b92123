"""Centres of clusters of rows, as a summary of them whose size is fixed."""

import numpy as np
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial import distance


def _means(
    rows: np.ndarray, counts: np.ndarray, cluster: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the count of each cluster that has rows."""
    cluster = np.unique(cluster, return_inverse=True)[1]
    members = sparse.csr_array((counts, (cluster, np.arange(len(rows)))))
    totals = members.sum(1)
    return members @ rows / totals[:, None], totals


def k_means(rows: np.ndarray, count: int, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` centres and their counts, by Lloyd's steps from the first of the rows."""
    rough, centres, counts = rows.astype("float32"), rows[:count], np.ones(len(rows))
    totals = counts
    for _ in range(steps if len(rows) > count else 0):
        at = centres.astype("float32")
        nearest = np.argmax(rough @ at.T - np.sum(at**2, 1) / 2, 1)
        centres, totals = _means(rows, counts, nearest)
    return centres, totals


def merged(centres: np.ndarray, counts: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """At most `most` centres. The closest merge first, so a lone row far from all stays one."""
    if len(centres) <= most:
        return centres, counts
    gram = centres @ centres.T
    squares = np.maximum(np.diag(gram)[:, None] + np.diag(gram) - 2 * gram, 0)
    tree = hierarchy.ward(distance.squareform(np.sqrt(squares), checks=False))
    return _means(centres, counts, hierarchy.fcluster(tree, most, "maxclust"))
