"""How the columns vary together: a Gaussian with a few principal axes, and an even rest."""

from typing import NamedTuple

import numpy as np

from keras_nnip._core.devices import on_cpu
from keras_nnip._core.linalg import column_spreads, leading_axes
from keras_nnip._core.recipe import RECIPE

AXES = 32
LEADING_AXES = 8


def _units(inputs: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """What to divide each column by. A constant one gets a share of its own size."""
    units, reach = column_spreads(inputs - centre), RECIPE.first_gp.column_reach
    varies = units > 1e-6 * np.abs(centre) + 1e-30
    typical = np.median(units[varies]) if varies.any() else 1.0
    return np.where(varies, units, np.where(centre != 0, np.abs(centre) / reach, typical))


class PCA(NamedTuple):
    """`z = (x − centre) scale ~ N(0, Σ)`, with `Σ = A diag(v) Aᵀ + v_rest (I − A Aᵀ)`."""

    centre: np.ndarray  # [d]
    scale: np.ndarray  # [d]
    axes: np.ndarray  # [d, R], orthonormal
    variances: np.ndarray  # [R + 1], descending, and then that of the rest

    @classmethod
    @on_cpu
    def of(cls, inputs: np.ndarray, ids: int) -> "PCA":
        """The first `ids` columns are names, which have no distances."""
        centre, width = inputs.mean(0), inputs.shape[1]
        scale = (np.arange(width) >= ids) / _units(inputs, centre)
        standard, count = (inputs - centre) * scale, min(width, AXES)
        start = np.random.default_rng(0).normal(size=(width, count))
        axes = leading_axes(standard, start).numpy()
        along = standard @ axes
        squares, turn = np.linalg.eigh(along.T @ along / len(inputs))
        rest = (np.sum(standard**2) / len(inputs) - squares.sum()) / max(width - count, 1)
        return cls(
            centre,
            scale,
            axes @ turn[:, ::-1],
            np.append(squares[::-1], rest) + RECIPE.novelty.axis_ridge,
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """A few numbers for a whole row, which move when its columns stop fitting together.

        They are its leading principal components, its Mahalanobis length along all the axes, and
        the length of what those leave.
        """
        standard = (inputs - self.centre) * self.scale
        along = standard @ self.axes
        rest = np.sum(standard**2, 1) - np.sum(along**2, 1)
        lengths = np.stack([np.sum(along**2 / self.variances[:-1], 1), rest], 1)
        # Adding 1 makes values that are 0 but for rounding tie with each other.
        return 1 + np.hstack([along[:, :LEADING_AXES], lengths])

    def surprise(self, inputs: np.ndarray) -> np.ndarray:
        """`(Σ⁻¹z)ⱼ² / Σ⁻¹ⱼⱼ`: each column's squared distance, in sd, from what the others imply."""
        standard, rest = (inputs - self.centre) * self.scale, 1 / self.variances[-1]
        excess = 1 / self.variances[:-1] - rest
        solved = rest * standard + (standard @ self.axes * excess) @ self.axes.T
        return solved**2 / (rest + self.axes**2 @ excess)
