"""Base kernels, for `SparseGPHead(kernel=...)`.

The built-in ones are zonal: with a 1 appended to the input, and that written as a radius `r` times
a direction `u`, they are `r r' κ(u·u')`.
"""

import math
from dataclasses import asdict, dataclass
from typing import Any

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip._gp import kernels as _zonal

__all__ = ["NTK", "RBF", "ArcCosine", "Kernel", "Matern"]

_LENGTHS = (0.25, 0.5, 1.0, 2.0, 4.0)
_MATERN = {0.5: _zonal.matern12, 1.5: _zonal.matern32, 2.5: _zonal.matern52}
_register = keras.saving.register_keras_serializable("keras_nnip")


class Kernel:
    """Subclass and register this to use a TFP kernel of your own.

    Under "full" the kernel sees inputs that are centred and have a mean squared norm of 1. Its
    amplitude is fitted. If the constructor takes arguments, return them from `get_config`.

    >>> @keras.saving.register_keras_serializable("my_project")
    ... class Quadratic(kernels.Kernel):
    ...     def to_tfp(self, dtype):
    ...         one = tf.ones([], dtype)
    ...         return tfp.math.psd_kernels.RationalQuadratic(one, one, one)
    >>> head = SparseGPHead(kernel=Quadratic())
    """

    def to_tfp(self, dtype: tf.DType) -> tfp.math.psd_kernels.PositiveSemidefiniteKernel:
        """The `tfp.math.psd_kernels` kernel on vectors, with its parameters in `dtype`."""
        raise NotImplementedError(f"{type(self).__name__} must define `to_tfp(self, dtype)`.")

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments, for saving."""
        return {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Kernel":
        """The kernel that `get_config` describes."""
        return cls(**config)

    def _family(self) -> _zonal.KernelFamily:
        return _zonal.KernelFamily(custom=self.to_tfp, compiles=False)


@dataclass(frozen=True)
class _Zonal(Kernel):
    def __post_init__(self) -> None:
        self._family()  # It checks the arguments.

    def to_tfp(self, dtype: tf.DType) -> tfp.math.psd_kernels.PositiveSemidefiniteKernel:
        family = self._family()
        return family.at(tf.constant(family.usual_length, dtype))

    def get_config(self) -> dict[str, Any]:
        return asdict(self)


def _lengths(length_scale: float | None) -> tuple[float, ...]:
    if length_scale is None:
        return _LENGTHS
    if not 0 < length_scale < math.inf:
        raise ValueError(f"`length_scale` must be positive, or None to fit it. Got {length_scale}.")
    return (float(length_scale),)


@_register
@dataclass(frozen=True)
class ArcCosine(_Zonal):
    """The kernel of one infinitely wide ReLU layer (Cho and Saul, 2009).

    >>> head = SparseGPHead(method="units", kernel=kernels.ArcCosine())
    """

    def _family(self) -> _zonal.KernelFamily:
        return _zonal.KernelFamily(_zonal.arc_cosine)


@_register
@dataclass(frozen=True)
class NTK(_Zonal):
    """The neural tangent kernel of one infinitely wide ReLU layer.

    >>> head = SparseGPHead(kernel=kernels.NTK())
    """

    def _family(self) -> _zonal.KernelFamily:
        return _zonal.KernelFamily(_zonal.neural_tangent)


@_register
@dataclass(frozen=True)
class Matern(_Zonal):
    """Matérn in the distance between directions, with `nu` 0.5, 1.5 or 2.5.

    With no `length_scale`, "full" fits one for regression and uses 2 for a classifier. The other
    methods use 1.

    >>> head = SparseGPHead(kernel=kernels.Matern(nu=1.5))
    """

    nu: float = 2.5
    length_scale: float | None = None

    def _family(self) -> _zonal.KernelFamily:
        if self.nu not in _MATERN:
            raise ValueError(f"`nu` must be one of {list(_MATERN)}. Got {self.nu!r}.")
        return _zonal.KernelFamily(_MATERN[self.nu], _lengths(self.length_scale))


@_register
@dataclass(frozen=True)
class RBF(_Zonal):
    """Squared exponential in the distance between directions; `length_scale` as for `Matern`.

    >>> head = SparseGPHead(kernel=kernels.RBF(length_scale=0.5))
    """

    length_scale: float | None = None

    def _family(self) -> _zonal.KernelFamily:
        return _zonal.KernelFamily(_zonal.rbf, _lengths(self.length_scale))
