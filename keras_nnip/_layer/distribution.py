"""What a model with a head returns."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from keras_nnip import _private
from keras_nnip._core.layout import Layout
from keras_nnip._core.rows import align
from keras_nnip._gp.scaling import temper
from keras_nnip._graph.reading import Reading
from keras_nnip._inference.prediction import PARTS, Part
from keras_nnip._inference.schema import packing
from keras_nnip._layer.decisions import Decisions
from keras_nnip._layer.status import Status, complain
from keras_nnip._likelihoods import LIKELIHOODS
from keras_nnip._likelihoods.protocol import Likelihood, Setup

# The blocks that a distribution keeps, since its decisions depend on them.
TABLES = ("reference", "correlation", "conformal", "alarms", "tracking")


@dataclass(frozen=True, eq=False)
class Source:
    """Where a distribution gets all but its mean, when it is asked."""

    part: Callable[[str], Part]  # each tensor has the mean's shape, or 1 on the last axis
    table: Callable[[str], tf.Tensor]
    status: Callable[[], tf.Tensor]
    status_now: Callable[[], int] | None = None  # the status while a graph is being traced
    # The call that made it, unless it has since been sliced or has left a graph.
    head: Any = None
    reading: Reading | None = None
    training: bool = False

    def tensors(self) -> dict[str, Any]:
        parts, tables = {n: self.part(n) for n in PARTS}, {n: self.table(n) for n in TABLES}
        return {"parts": parts, "tables": tables, "status": self.status()}

    @classmethod
    def of(cls, tensors: dict[str, Any]) -> "Source":
        return cls(
            tensors["parts"].__getitem__, tensors["tables"].__getitem__, lambda: tensors["status"]
        )


class PredictiveNormal(tfp.distributions.Normal, Decisions):
    """A Normal over a new target, or over a classifier's logits, of batch shape `(..., outputs)`.

    Wherever a tensor is wanted it acts as the network's own output. It is a snapshot: later calls
    on the model do not change it. `sample` and `log_prob` treat rows and outputs as independent;
    `multivariate`, `total` and `joint` do not.
    Get one from `model(x)` or `predict`; its constructor is private.

    >>> dist = calibrated_model(x)
    >>> low, high = dist.quantile(0.025), dist.quantile(0.975)
    >>> bool(tf.reduce_all(dist.epistemic_variance() <= dist.variance()))
    True
    """

    # Keeps Keras from converting the distribution before a loss sees it.
    is_tensor_like = True

    def __init__(
        self,
        loc: tf.Tensor,
        network_output: tf.Tensor,
        spread: Source | dict[str, Any],
        kind: str,
        sizes: tuple[Any, ...],
        picked: tf.Tensor | None = None,
        name: str = "PredictiveNormal",
    ) -> None:
        # TFP rebuilds it at a graph's edge from the attributes that have these arguments' names.
        source = spread if isinstance(spread, Source) else Source.of(spread)
        self.__dict__.update(_loc=loc, _network_output=network_output, _source=source)
        self.__dict__.update(_kind=kind, _sizes=tuple(sizes), _picked=picked)
        # Not Normal's constructor, which would need the scale now.
        tfp.distributions.Distribution.__init__(
            self, loc.dtype, tfp.distributions.FULLY_REPARAMETERIZED, False, True, {}, name=name
        )

    @classmethod
    def _of(cls, reading: Reading, source: Source, setup: Setup) -> "PredictiveNormal":
        output, dtype = reading.output, reading.mean.dtype
        widened = output if output.dtype == dtype else tf.cast(output, dtype)
        dist = cls(reading.mean, widened, source, setup.likelihood.name, setup.layout)
        _private.copy_annotations(output, dist, logits=widened is output)
        return dist

    @property
    def _spread(self) -> dict[str, Any]:
        return self._source.tensors()

    @property
    def _likelihood(self) -> Likelihood:
        return LIKELIHOODS[self._kind]

    @property
    def _layout(self) -> Layout:
        return Layout(*self._sizes)

    @property
    def _regions(self) -> str | None:
        return self._likelihood.regions(self._layout.outputs)

    @property
    def _outputs(self) -> tf.Tensor:
        """Which of the network's outputs each entry is. It broadcasts against `mean()`."""
        return tf.range(self._layout.outputs) if self._picked is None else self._picked

    def _whole(self, value: tf.Tensor) -> tf.Tensor:
        if value.shape.rank == self.loc.shape.rank and value.shape[-1:] == self.loc.shape[-1:]:
            return value
        return value + tf.zeros_like(self.loc, value.dtype)

    @tf.autograph.experimental.do_not_convert
    def _part(self, name: str) -> Part:
        """Every request for an error bar comes through here, and is checked."""
        source = self._source
        status = source.status_now() if source.status_now else source.status()
        if not tf.is_symbolic_tensor(status):
            # A graph only warns: XLA drops asserts, and the graph may run after calibration.
            complain(int(status), [Status.UNCALIBRATED] if tf.executing_eagerly() else [])
        return source.part(name)

    def _table(self, name: str) -> Any:
        """A block in `TABLES`, in the distribution's dtype."""
        places = packing(name, self._layout, self._likelihood)
        return places.unpack(self._source.table(name), self.dtype)

    @classmethod
    def _parameter_properties(cls, dtype: Any, num_classes: Any = None) -> dict[str, Any]:
        return tfp.distributions.Normal.parameter_properties(dtype)

    def _parameter_control_dependencies(self, is_init: bool) -> list[Any]:
        return []

    @property
    def parameters(self) -> dict[str, Any]:
        """Those of the plain Normal."""
        rest = {"validate_args": False, "allow_nan_stats": True, "name": self.name}
        return {"loc": self.loc, "scale": self.scale, **rest}

    def copy(self, **overrides: Any) -> Any:
        """Itself again; or with other `parameters`, a plain Normal."""
        if overrides:
            return tfp.distributions.Normal(**self.parameters | overrides)
        return self._with(lambda value: value)

    @property
    def scale(self) -> tf.Tensor:
        """The standard deviation."""
        return tf.sqrt(self._variance())

    def epistemic_variance(self) -> tf.Tensor:
        """The part of the variance that comes from not knowing the function."""
        return self._whole(self._part("normal")["epistemic"])

    def noise_variance(self) -> tf.Tensor:
        """The part that more data would not remove. It is 0 for a classifier."""
        return self._whole(self._part("normal")["noise"])

    def novelty(self) -> tf.Tensor:
        """How unlike the training rows each row is, from 0 to 1."""
        return self._whole(self._part("novelty")["novelty"])

    def probs(self) -> tf.Tensor:
        """A classifier's calibrated probabilities. They keep the arg-max of `mean()`."""
        normal = self._part("normal")
        return self._likelihood.probs(temper(self.loc, normal["epistemic"], normal["temperature"]))

    def predictive(self) -> Any:
        """The best TFP distribution of the target that we can give. It may leave `mean()`."""
        parameters = self._part("predictive").items()
        return self._likelihood.predictive(**{name: self._whole(p) for name, p in parameters})

    def _batch_shape(self) -> tf.TensorShape:
        return self.loc.shape

    def _batch_shape_tensor(self, **_: Any) -> tf.Tensor:
        return tf.shape(self.loc)

    def _mean(self) -> tf.Tensor:
        return self.loc

    def _mode(self) -> tf.Tensor:
        return self.loc

    def _variance(self) -> tf.Tensor:
        normal = self._part("normal")
        return self._whole(normal["epistemic"] + normal["noise"])

    def _stddev(self) -> tf.Tensor:
        return self.scale

    def _log_prob(self, x: tf.Tensor) -> tf.Tensor:
        return super()._log_prob(align(x, self.loc))

    def _z(self, x: tf.Tensor, scale: tf.Tensor | None = None) -> tf.Tensor:
        return super()._z(align(x, self.loc), scale)

    @property
    def shape(self) -> tf.TensorShape:
        return self.loc.shape

    @property
    def ndim(self) -> int:
        return self.loc.shape.rank

    def numpy(self) -> np.ndarray:
        """The network's own output."""
        return self._network_output.numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.cast(self._network_output, dtype or self.dtype)

    def __len__(self) -> int:
        return len(self.loc)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self)))

    def __float__(self) -> float:
        return self.numpy().item()

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Else `np.mean` would call the distribution's own `mean`."""
        args, kwargs = tf.nest.map_structure(_as_array, (args, kwargs))
        return function(*args, **kwargs)

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        fixed = self._kind, self._sizes, self._picked
        return PredictiveNormal, (self.loc, self._network_output, self._spread, *fixed)

    def __getitem__(self, index: Any) -> "PredictiveNormal":
        return self._with(lambda value: value[index])

    def _with(self, change: Callable[[tf.Tensor], tf.Tensor]) -> "PredictiveNormal":
        """With `change` applied to everything that has the mean's shape."""

        def part(name: str) -> Part:
            return {
                key: change(self._whole(value)) for key, value in self._source.part(name).items()
            }

        source = replace(self._source, part=part, head=None, reading=None)
        tensors = change(self.loc), change(self._network_output)
        picked = change(self._whole(self._outputs))
        return PredictiveNormal(*tensors, source, self._kind, self._sizes, picked)


def _as_array(value: Any) -> Any:
    return value.numpy() if isinstance(value, PredictiveNormal) else value


@dataclass(frozen=True)
class _Rows:
    tensors: Any


def rows_of(output: Any) -> Any:
    """A distribution without its tables, of which each batch has its own copy under XLA."""
    if not isinstance(output, PredictiveNormal):
        return output
    return _Rows((output.loc, output._network_output, output._spread["parts"], output._picked))


def concatenate(first: PredictiveNormal, rest: Sequence[_Rows]) -> PredictiveNormal:
    if not rest:
        return first
    loc, output, parts, picked = tf.nest.map_structure(
        lambda *values: None if values[0] is None else tf.concat(values, 0),
        *(rows.tensors for rows in (rows_of(first), *rest)),
    )
    spread = first._spread | {"parts": parts}
    return PredictiveNormal(loc, output, spread, first._kind, first._sizes, picked)


def _on_output(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: PredictiveNormal, *others: Any) -> Any:
        operands = [self._network_output, *others]
        return function(*(operands[::-1] if reflected else operands))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"):
    setattr(PredictiveNormal, f"__r{_name}__", _on_output(getattr(operator, _name), reflected=True))
    setattr(PredictiveNormal, f"__{_name}__", _on_output(getattr(operator, _name)))
for _name in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(PredictiveNormal, f"__{_name}__", _on_output(getattr(operator, _name)))
