"""A head's arguments: checked, and with our choices in place of `None`."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import Any

import keras

from keras_nnip import kernels
from keras_nnip._graph.wiring import Wiring
from keras_nnip._layer import likelihood as likelihoods
from keras_nnip._layer.checks import require_memory
from keras_nnip._math.categories import vocabulary_size
from keras_nnip._math.layout import Layout

METHODS = ("full", "units", "weights")
REGRESSION_POINTS = 256
CLASSIFICATION_POINTS = 512


def check_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"`{name}` must be a positive integer or None. Got {value!r}.")
    return int(value)


def _check_noise(noise: Any) -> str | float:
    if isinstance(noise, str) and noise in ("auto", "constant"):
        return noise
    if (
        isinstance(noise, numbers.Real)
        and not isinstance(noise, bool)
        and 0 <= float(noise) < math.inf
    ):
        return float(noise)
    raise ValueError(f'`noise` must be "auto", "constant" or a standard deviation. Got {noise!r}.')


def _check_kernel(kernel: Any) -> None:
    if kernel is not None and not isinstance(kernel, kernels.Kernel):
        raise TypeError(
            f"`kernel` must come from keras_nnip.kernels, as in kernels.Matern(). Got {kernel!r}. "
            "A TFP kernel cannot be saved, so wrap it in a registered kernels.Kernel subclass."
        )
    if kernel is not None and ">" not in keras.saving.get_registered_name(type(kernel)):
        raise TypeError(
            f"The kernel {type(kernel).__name__} is not registered, so the model could not be "
            "loaded again. Decorate it with @keras.saving.register_keras_serializable()."
        )


@dataclass(frozen=True)
class Choices:
    method: str
    likelihood: str | None
    kernel: kernels.Kernel | None
    num_points: int | None
    noise: str | float

    def checked(self) -> "Choices":
        if self.method not in METHODS:
            raise ValueError(f"`method` must be one of {METHODS}. Got {self.method!r}.")
        if self.likelihood not in (None, *likelihoods.LIKELIHOODS):
            raise ValueError(
                f"`likelihood` must be None or one of {likelihoods.LIKELIHOODS}. "
                f"Got {self.likelihood!r}."
            )
        _check_kernel(self.kernel)
        points = check_count("num_points", self.num_points)
        if points:
            needed = Layout("points", 1, 1, points, 1).bytes_needed()
            require_memory(needed, f"num_points={points:,}", "Use fewer points.")
        return replace(self, num_points=points, noise=_check_noise(self.noise))

    def resolved(self, wiring: Wiring, outputs: int) -> "Choices":
        likelihood = likelihoods.from_wiring(self.likelihood, wiring, outputs)
        if likelihood not in (None, "gaussian") and not isinstance(self.noise, str):
            raise ValueError('A classifier has no noise sd. Leave `noise` at "auto".')
        # The shapes are fixed before the loss is known, and several linear outputs may be logits.
        classifies = likelihood != "gaussian" and (likelihood is not None or outputs > 2)
        points = CLASSIFICATION_POINTS if classifies else REGRESSION_POINTS
        kernel = kernels.Matern() if wiring.relu_slope is None else kernels.ArcCosine()
        return Choices(
            self.method, likelihood, self.kernel or kernel, self.num_points or points, self.noise
        )

    def layout(self, wiring: Wiring, outputs: int) -> Layout:
        assert self.kernel is not None and self.num_points is not None
        spectral = wiring.relu_slope is not None and self.kernel._family().profile is not None
        layout = Layout(
            route="points" if self.method == "full" else "spectral" if spectral else "nodes",
            inputs=wiring.input_width,
            units=wiring.units.shape[-1],
            points=self.num_points,
            outputs=outputs if self.likelihood in (None, "gaussian") else 1,
            ids=len(wiring.slots),
            vocabulary=vocabulary_size(wiring.slots),
        )
        require_memory(
            layout.bytes_needed(),
            f"A head with {layout.units:,} units, {layout.points:,} points and {outputs:,} outputs",
            "Put a narrower Dense or a pooling layer before the read-out, or use fewer points.",
        )
        return layout

    def config(self) -> dict[str, Any]:
        return vars(self) | {"kernel": keras.saving.serialize_keras_object(self.kernel)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Choices":
        values = {name: config[name] for name in cls.__dataclass_fields__}
        return cls(**values | {"kernel": keras.saving.deserialize_keras_object(config["kernel"])})

    def check_allows(self, saved: "Choices") -> None:
        """A file's choices replace ours, but never the user's."""
        for name, value in vars(self).items():
            theirs = getattr(saved, name)
            if name == "kernel" and value is not None:
                value, theirs = ((type(k).__name__, k.get_config()) for k in (value, theirs))
            if value is not None and theirs is not None and value != theirs:
                raise ValueError(
                    f"The file holds a SparseGPHead with {name}={theirs!r}, and this one has "
                    f"{name}={value!r}. Build the head with the arguments that it was saved with."
                )
