"""A head's arguments: checked, and with our choices in place of `None`."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import keras
import numpy as np

from keras_nnip import kernels
from keras_nnip._core.layout import Layout
from keras_nnip._format.blocks import entries_of
from keras_nnip._format.packing import bytes_needed
from keras_nnip._gp.categories import vocabulary_size
from keras_nnip._gp.problem import METHODS, Setup
from keras_nnip._graph.losses import possible_likelihoods
from keras_nnip._graph.wiring import Wiring
from keras_nnip._layer.checks import check_count, require_memory
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._likelihoods.protocol import Bounds
from keras_nnip._tasks import task_of

_SMOOTHER_POINTS, _MOST_SMOOTHER_POINTS = 768, 2048
# These two are for an answer at each row, step or pixel. A head pays in full for each step or
# pixel, while the network shares its work among them, so those get fewer points.
_MOST_DEFAULT_POINTS = (math.inf, 128, 32)
_MOST_SMOOTHER_POINTS_EACH = (12, 3, 2)  # for each of `num_points`

# One side of `bounds`: a number, or one for each output. None leaves it open.
Bound: TypeAlias = float | Sequence[float | None] | np.ndarray | None


def _smoother_points(points: int, default: int, most_each: int) -> int:
    """The smoother's points grow as the root of `num_points`, since they cost their square."""
    wanted = round(_SMOOTHER_POINTS * max(points / default, 1) ** 0.5)
    return max(points, min(wanted, most_each * points, _MOST_SMOOTHER_POINTS))


def _check_bounds(bounds: Any) -> tuple[Bound, Bound]:
    """The bounds as nested tuples of floats, with None for an open end, which can be saved."""

    def side(given: Any, open_end: float) -> Any:
        if np.ndim(given) == 1:
            return tuple(side(each, open_end) for each in given)
        if isinstance(given, str) or np.ndim(given):
            raise TypeError
        return None if given is None or given == open_end else float(given)

    try:
        low, high = bounds
        checked = side(low, -math.inf), side(high, math.inf)
        if np.all(np.less(*_as_arrays(checked))):
            return checked
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "`bounds` must be (low, high), with low below high. Each is None, a number, or a list with "
        f"one for each output, as in (0, None). Got {bounds!r}."
    )


def _as_arrays(bounds: tuple[Bound, Bound] | None) -> list[np.ndarray]:
    return [
        np.array([end if each is None else each for each in np.atleast_1d(np.asarray(side))])
        for side, end in zip(bounds or (None, None), (-math.inf, math.inf), strict=True)
    ]


def _for_each_output(bounds: tuple[Bound, Bound] | None, outputs: int) -> Bounds:
    sides = _as_arrays(bounds)
    if any(len(side) not in (1, outputs) for side in sides):
        raise ValueError(
            f"The head has {outputs} outputs, which `bounds={bounds}` does not fit. Give each side "
            "one value, or one for each output."
        )
    low, high = (tuple(np.broadcast_to(side, outputs).tolist()) for side in sides)
    return low, high


def _check_noise(noise: object) -> str | float:
    if isinstance(noise, str) and noise in ("auto", "constant"):
        return noise
    is_flag = isinstance(noise, bool)
    if isinstance(noise, numbers.Real) and not is_flag and 0 <= float(noise) < math.inf:
        return float(noise)
    raise ValueError(f'`noise` must be "auto", "constant" or a standard deviation. Got {noise!r}.')


def _check_kernel(kernel: object) -> None:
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
    likelihood: str | None  # None leaves it to the read-out's activation and the loss
    kernel: kernels.Kernel | None
    num_points: int | None
    noise: str | float
    bounds: tuple[Bound, Bound] | None = None
    censored: bool = False
    smoother_points: int | None = None  # no argument: it follows from `num_points`

    def checked(self) -> "Choices":
        if self.method not in METHODS:
            raise ValueError(f"`method` must be one of {METHODS}. Got {self.method!r}.")
        if self.likelihood not in (None, *LIKELIHOODS):
            raise ValueError(
                f"`likelihood` must be None or one of {tuple(LIKELIHOODS)}. "
                f"Got {self.likelihood!r}."
            )
        if not isinstance(self.censored, bool | np.bool_):
            raise ValueError(
                f"`censored` must be True or False: the flags go in y. Got {self.censored!r}."
            )
        _check_kernel(self.kernel)
        if points := check_count("num_points", self.num_points):
            smallest = Layout("points", 1, 1, points, 1, 1, smoother_points=points)
            needed = bytes_needed(smallest, LIKELIHOODS["gaussian"])
            require_memory(needed, f"num_points={points:,}", "Use fewer points.")
        bounds = None if self.bounds is None else _check_bounds(self.bounds)
        found = replace(self, num_points=points, noise=_check_noise(self.noise), bounds=bounds)
        if self.censored and self.likelihood not in (None, "gaussian"):
            raise ValueError(
                f"censored=True is for a real target, not a {self.likelihood!r} one. Leave one out."
            )
        likelihood = "gaussian" if self.censored else self.likelihood
        return replace(found, censored=bool(self.censored), likelihood=likelihood)

    def resolved(self, wiring: Wiring, outputs: int) -> "Choices":
        """These choices, with the defaults that suit this network in place of None."""
        if self.censored and outputs > 1:
            raise ValueError(
                f"censored=True is for one output, and this head has {outputs}. Give each censored "
                "output a Dense(1) and a head of its own."
            )
        tasks = list(map(task_of, possible_likelihoods(self.likelihood, wiring, outputs)))
        if all(refusals := [task.refusal(self.noise, self.bounds) for task in tasks]):
            raise ValueError(refusals[0])
        # The shapes are fixed before the loss is known, and several linear outputs may be logits.
        default = (max if outputs > 2 else min)(task.default_points for task in tasks)
        axes = min(len(wiring.output.shape) - 2, 2)
        default = int(min(default, _MOST_DEFAULT_POINTS[axes]))
        points = self.num_points or default
        smoother_points = _smoother_points(points, default, _MOST_SMOOTHER_POINTS_EACH[axes])
        kernel = kernels.Matern() if wiring.relu_slope is None else kernels.ArcCosine()
        return replace(
            self,
            kernel=self.kernel or kernel,
            num_points=points,
            smoother_points=self.smoother_points or smoother_points,
        )

    def setups(
        self, wiring: Wiring, outputs: int, saved_route: str | None = None
    ) -> dict[str, Setup]:
        """A `Setup` for each likelihood that the head may turn out to have."""
        assert self.kernel is not None and self.num_points and self.smoother_points
        family, setups = self.kernel._family(), {}
        spectral = wiring.relu_slope is not None and family.profile is not None
        # A file's arrays belong to the route that it took.
        spectral &= saved_route != "nodes"
        for likelihood in possible_likelihoods(self.likelihood, wiring, outputs):
            layout = Layout(
                route="points" if self.method == "full" else "spectral" if spectral else "nodes",
                inputs=wiring.input_width,
                units=wiring.unit_count,
                points=self.num_points,
                outputs=outputs,
                variances=task_of(likelihood).variances(outputs),
                ids=len(wiring.slots),
                vocabulary=vocabulary_size(wiring.slots),
                smoother_points=self.smoother_points,
                others=len(wiring.other_columns),
                offsets=wiring.offsets is not None,
            )
            require_memory(
                bytes_needed(layout, likelihood),
                f"A head with {layout.units:,} units, {layout.points:,} points and "
                f"{outputs:,} outputs",
                "Put a narrower Dense or a pooling layer before the read-out, or use fewer points.",
            )
            bounds = _for_each_output(self.bounds, layout.variances if not self.bounds else outputs)
            setups[likelihood.name] = Setup(
                layout,
                likelihood,
                family,
                self.method,
                self.noise,
                bounds,
                entries_of(layout, likelihood),
                self.bounds != (None, None),
                self.censored,
            )
        return setups

    def config(self) -> dict[str, object]:
        return vars(self) | {"kernel": keras.saving.serialize_keras_object(self.kernel)}

    def with_saved(self, config: dict[str, Any]) -> "Choices":
        """A file's choices fill in for our defaults, but never replace the user's."""
        saved: dict[str, Any] = {name: config.get(name) for name in vars(self)}
        saved["kernel"] = keras.saving.deserialize_keras_object(config["kernel"])
        saved["bounds"] = saved["bounds"] and _check_bounds(saved["bounds"])
        for name, value in vars(self).items():
            theirs = saved[name]
            if name == "kernel" and value is not None:
                value, theirs = ((type(k).__name__, k.get_config()) for k in (value, theirs))
            if None not in (value, theirs) and value != theirs and name != "smoother_points":
                raise ValueError(
                    f"The file holds a SparseGPHead with {name}={theirs!r}, and this one has "
                    f"{name}={value!r}. Build the head with the arguments that it was saved with."
                )
        known = {name: value for name, value in saved.items() if value is not None}
        return replace(self, **known).checked()
