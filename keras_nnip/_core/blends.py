"""Points that stand for rows in a saved head, and are no rows.

Each is a random blend of a row and its four nearest, so an input that came five times stays as it
is. The weights come from a hash of the row that no file holds, so the same rows give the same
blends, and no stored map undoes them.
"""

import hashlib

import numpy as np
from scipy import stats

from keras_nnip._core.distances import farthest, nearest_rows
from keras_nnip._core.rows import Rows

BLENDED_ROWS = 5
_CONCENTRATION = 3.0  # of the Dirichlet weights; with less, one row would often rule a blend
_REACH_QUANTILE = 0.9
_LEAST_REACH = 0.01  # of the rows' typical norm
_SECRET_COLUMNS = 32
_UNGUESSABLE_ROWS = 32  # the ranks of fewer could be found by trying


def _secrets(rows: Rows) -> np.ndarray:
    """Whole numbers for each row, which no file holds. Ranks stay the same in other units."""
    inputs, target = np.asarray(rows.inputs), np.nan_to_num(rows.target)
    telling = np.argsort(np.sum(inputs == inputs.min(0), 0), kind="stable")[:_SECRET_COLUMNS]
    values = np.c_[inputs[:, telling], target[:, :_SECRET_COLUMNS]]
    if rows.size >= _UNGUESSABLE_ROWS:
        return stats.rankdata(values, "min", axis=0).astype("int64")
    # Among few, the values' leading bits join the key, of which a file lacks only a little.
    return np.c_[rows.key, values.astype("float32").view("uint32") >> 16]


def _generators(secrets: np.ndarray, use: str) -> list[np.random.Generator]:
    """Two blends of one row with the same draws would give it away, so each `use` has its own."""
    digests = [hashlib.sha256(use.encode() + secret.tobytes()).digest() for secret in secrets]
    shared = {digest: np.random.default_rng(int.from_bytes(digest, "little")) for digest in digests}
    return [shared[digest] for digest in digests]


def blends(
    rows: Rows,
    coordinates: np.ndarray,
    chosen: np.ndarray,
    use: str,
    reach: float | None = None,
    mirrored: bool = False,
) -> np.ndarray:
    """One for each of the `chosen` rows, in their `coordinates`.

    No neighbour counts as farther than `reach`, or a lone row's blend would lie in a gap, and make
    that seem known. By default it is about as far as neighbours usually are. Blends draw in
    from the data's edges, unless a random half are `mirrored` in their rows.
    """
    own, (count, width) = coordinates[chosen], coordinates.shape
    if not len(own):
        return own
    nearest = nearest_rows(own, coordinates, min(BLENDED_ROWS, count), among=False)
    steps = coordinates[nearest] - own[:, None]
    lengths = np.linalg.norm(steps, axis=2)
    size = np.sqrt(np.mean(np.sum(coordinates**2, 1))) or 1.0
    if reach is None:
        apart = lengths[lengths > 1e-6 * size]
        reach = np.quantile(apart, _REACH_QUANTILE) if len(apart) else size
    reach, generators = max(reach, _LEAST_REACH * size), _generators(_secrets(rows)[chosen], use)
    steps *= reach / np.maximum(lengths, reach)[..., None]
    if count < BLENDED_ROWS:
        made_up = np.array([each.normal(size=(BLENDED_ROWS - count, width)) for each in generators])
        made_up *= reach / np.linalg.norm(made_up, axis=2, keepdims=True)
        steps = np.concatenate([steps, made_up], 1)
    weights = np.array([each.dirichlet(BLENDED_ROWS * [_CONCENTRATION]) for each in generators])
    if mirrored:
        weights *= np.sign([[each.random() - 0.5] for each in generators])
    return own + np.einsum("nk,nke->ne", weights, steps)


def with_far_rows(
    points: np.ndarray, rows: Rows, coordinates: np.ndarray, count: int, use: str, radius: float = 0
) -> np.ndarray:
    """The points, and blends of up to `count` rows that lie beyond the `radius` of any."""
    far = farthest(coordinates, points, count, radius)
    return np.r_[points, blends(rows, coordinates, far, use, radius or None)]
