"""A Dense or convolutional layer, with all that follows it unit by unit.

An activation that is not one of Keras' own is told from the numbers that it returns.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import keras
import numpy as np
from keras import activations, layers
from scipy import special

from keras_nnip import _private
from keras_nnip._backend import Native
from keras_nnip._graph import probe, sources
from keras_nnip._graph.nesting import unnest
from keras_nnip._graph.subgraph import Subgraph, inputs_of, masks_of
from keras_nnip._private import Node

Transform = Callable[[Native], Native]


class Activation(NamedTuple):
    """What an activation does. `kind` is a likelihood's name, "relu", "linear" or "other".

    It is "linear" if the output could be logits.
    """

    kind: str
    exact: bool = False  # the plain softmax or sigmoid, whose input is therefore the logits
    slope: float | None = None  # of a ReLU, below zero


_NO_ACTIVATIONS = (*sources.AFFINE, *sources.NORMALISATIONS)
_PASS_THROUGH = (*sources.ACTIVATIONS, *_NO_ACTIVATIONS)
_SCALING = (
    layers.BatchNormalization,
    layers.Normalization,
    layers.Rescaling,
    *sources.NORMALISATIONS,
)
_LINKS = ("categorical", "bernoulli")
_NAMED = {
    activations.softmax: Activation("categorical", exact=True),
    activations.sigmoid: Activation("bernoulli", exact=True),
    activations.relu: Activation("relu", slope=0.0),
    activations.leaky_relu: Activation("relu", slope=0.2),
}


def _grid(like: keras.KerasTensor) -> np.ndarray:
    """Rows such as `like`, of eighths from -4 to 4, which every float type holds exactly."""
    middle, width = [min(size or 3, 3) for size in like.shape[1:-1]], like.shape[-1] or 3
    return np.random.default_rng(0).integers(-32, 33, [8 + 64 // width, *middle, width]) / 8


def _apply(function: Transform, x: np.ndarray, dtype: str) -> np.ndarray:
    """`function(x)` as `[rows and positions, width]`; all NaN if it fails or changes the size."""
    dtype = dtype if "float" in dtype else "float32"
    found = probe.quietly(lambda: function(keras.ops.convert_to_tensor(x, dtype)))
    fits = found is not None and found.size == x.size and found.dtype.kind not in "OSU"
    values = found.astype(float) if fits else np.full(x.shape, np.nan)
    return values.reshape(-1, x.shape[-1])


def _acts_on_each_position(function: Transform, like: keras.KerasTensor) -> bool:
    """Whether the function treats each row, and each step or pixel, apart from the others."""
    x = np.abs(_grid(like)) + 1 / 8
    apart = x.reshape(-1, *(x.ndim - 2) * [1], x.shape[-1])
    half = len(apart) // 2
    together, alone = _apply(function, x, like.dtype), _apply(function, apart[:half], like.dtype)
    close = np.allclose(together[:half], alone, rtol=1e-2, atol=1e-4, equal_nan=True)
    return close and bool(np.isfinite(alone).any())


def _is_affine(x: np.ndarray, y: np.ndarray, tolerance: float) -> bool:
    """Whether each column of `y` is `a x + b` with `a` not 0."""
    x, y = x - x.mean(0), y - y.mean(0)
    fitted = x * (x * y).sum(0) / (x * x).sum(0)
    return bool((np.abs(y - fitted).max(0) < tolerance * np.abs(fitted).max(0)).all())


def _classify(function: Transform, like: keras.KerasTensor, half_precision: bool) -> Activation:
    """What `function` does to tensors such as `like`."""
    tolerance = 5e-2 if half_precision else 1e-4
    grid = _grid(like)
    x, y = grid.reshape(-1, grid.shape[-1]), _apply(function, grid, like.dtype)

    def equals(expected: np.ndarray, found: np.ndarray = y) -> bool:
        return np.allclose(found, expected, rtol=tolerance, atol=0)

    with np.errstate(all="ignore"):
        if x.shape[1] > 1 and (y > 0).all() and equals(np.ones(1), y.sum(1)):
            return Activation("categorical", equals(special.softmax(x, 1)))
        if x.shape[1] > 1 and equals(np.ones(1), np.exp(y).sum(1)):
            return Activation("linear")  # log-probabilities are logits
        if equals(special.expit(x)):
            return Activation("bernoulli", exact=True)
        # A scaled sigmoid is tried near 0, where even a steep one has not yet rounded to 1.
        if _is_affine(x, special.logit(_apply(function, grid / 4, like.dtype)), tolerance / 2):
            far = _apply(function, 16 * grid, like.dtype)
            if ((far >= 0) & (far <= 1)).all():
                return Activation("bernoulli")
        # A cap, as in ReLU6, shows only far out.
        stretch = 2.0**5 if half_precision else 2.0**20
        far = _apply(function, stretch * grid, like.dtype)
        if _is_affine(x, y, tolerance) and _is_affine(x, far, tolerance):
            return Activation("linear")
        slope = float(np.median(y[x < 0] / x[x < 0]))
        relu = np.where(x > 0, x, slope * x)
        if equals(relu) and equals(stretch * relu, far):
            return Activation("relu", slope=round(slope, 7) + 0.0)
    return Activation("other")


def inner_layer(node: Node | None) -> keras.Operation:
    """The node's layer or op, taken out of any TimeDistributed; None if there is no node."""
    layer = getattr(node, "operation", None)
    return layer.layer if isinstance(layer, layers.TimeDistributed) else layer


def _by_name(function: Transform | None) -> Activation | None:
    """Recognises Keras' own activations without probing, so that their slopes are not rounded."""
    if not isinstance(function, keras.Layer):
        return next((known for named, known in _NAMED.items() if named is function), None)
    if not sources.is_stock(function):
        return None
    if isinstance(function, layers.Activation):
        return _by_name(function.activation)
    if isinstance(function, layers.Softmax) and function.axis == -1:
        return _NAMED[activations.softmax]
    plain = (
        isinstance(function, layers.ReLU) and function.max_value is None and not function.threshold
    )
    if plain or isinstance(function, layers.LeakyReLU):
        return Activation("relu", slope=float(function.negative_slope))
    return None


def has_no_matrix(node: Node, width: int) -> bool:
    """Whether it is an activation, an op, a merge, or a layer with at most a parameter a unit."""
    layer = inner_layer(node)
    if isinstance(layer, (*sources.READOUTS, keras.Model, *_PASS_THROUGH)):
        return isinstance(layer, _PASS_THROUGH)
    return all(math.prod(weight.shape) <= width for weight in getattr(layer, "weights", []))


def keeps_positions(before: tuple[int | None, ...], after: tuple[int | None, ...]) -> bool:
    """Whether the leading axes stay the same, or a 1 × 1 image is flattened, as in MobileNet."""
    flattened = len(after) == 2 and set(before[1:-1]) == {1}
    return before[:-1] == after[:-1] or flattened


def _through_any_activation(output: keras.KerasTensor) -> Subgraph | None:
    """The graph back to a possible read-out, if every step on the way only transforms its units."""
    width = output.shape[-1] if len(output.shape) > 1 else None
    if width is None:
        return None
    tail = Subgraph.behind(output, lambda node: has_no_matrix(node, width), masks=False)
    start = tail.sources[0]
    found = isinstance(inner_layer(_private.producer(start)), (*sources.READOUTS, keras.Model))
    fits = start.shape[-1:] == (width,) and keeps_positions(start.shape, output.shape)
    if len(tail.sources) > 1 or not found or not fits:
        return None
    mixes = not _acts_on_each_position(lambda x: tail.run([x], [output], False)[0], start)
    return None if mixes else tail


def before_link(output: keras.KerasTensor, link: str) -> keras.KerasTensor | None:
    """The input of the last step, if that is the plain softmax or sigmoid, as a layer or an op."""
    node = _private.producer(output)
    given = inputs_of(node)
    if len(given) != 1 or given[0].shape != output.shape:
        return None
    step = Subgraph(given, [node])
    found = _classify(lambda x: step.run([x], [output], False)[0], given[0], "16" in output.dtype)
    return given[0] if found.exact and found.kind == link else None


@dataclass(frozen=True, eq=False)
class Stage:
    """A layer, and the activations, dropout and normalisation that follow it."""

    output: keras.KerasTensor
    node: Node | None
    after: list[Node]

    @classmethod
    def ending_at(cls, output: keras.KerasTensor, open_nested: bool) -> "Stage":
        start, after = output, list[Node]()
        while isinstance(inner_layer(node := _private.producer(start)), _PASS_THROUGH):
            start, after = inputs_of(node)[0], [node, *after]
        known = node is None or isinstance(inner_layer(node), (*sources.READOUTS, keras.Model))
        if not known and (tail := _through_any_activation(output)):
            start, after = tail.sources[0], tail.nodes
        opened = unnest(start) if open_nested else start
        if opened is start:
            return cls(output, _private.producer(start), after)
        return cls.ending_at(Subgraph([start], after).run([opened], [output])[0], open_nested)

    @property
    def layer(self) -> keras.Operation:
        return inner_layer(self.node)

    @property
    def nodes(self) -> list[Node]:
        return [self.node, *self.after] if self.node else []

    @property
    def is_readout(self) -> bool:
        if not isinstance(self.layer, sources.READOUTS):
            return False
        in_place = keeps_positions(inputs_of(self.node)[0].shape, self.output.shape)
        return in_place and getattr(self.layer, "data_format", None) != "channels_first"

    def _function(self, node: Node) -> Transform | None:
        """What may be an activation at this node: the first layer's own, or a later layer."""
        layer = inner_layer(node)
        own = getattr(layer, "activation", activations.linear)
        if node is self.node:
            return None if own is activations.linear else own
        plain = isinstance(layer, layers.Activation) and sources.is_stock(layer)
        none = isinstance(layer, _NO_ACTIVATIONS) or (plain and own is activations.linear)
        return None if none else layer

    @cached_property
    def activated(self) -> list[Node]:
        """The nodes that may apply an activation."""
        return [node for node in self.nodes if self._function(node) is not None]

    def _between(self, first: Node, last: Node) -> Activation:
        """What the nodes from `first` to `last` do together."""
        if first is last and (named := _by_name(self._function(last))):
            return named
        end = last.outputs[0]
        span = Subgraph.through(self.nodes[max(self.nodes.index(first), 1) :], end)
        if len(span.sources) > 1:
            return Activation("other")
        own = self._function(first) if first is self.node else None
        fused = activations.linear if own is None else own
        dtypes = {t.dtype for t in [*span.sources, *(node.outputs[0] for node in span.nodes)]}
        found = _classify(
            lambda x: span.run([fused(x)], [end], False)[0],
            span.sources[0],
            half_precision=bool(dtypes & {"float16", "bfloat16"}),
        )
        # Training may turn it into another function, though one of the same kind.
        if span.weights or getattr(fused, "weights", []):
            return Activation("other") if found.kind == "relu" else Activation(found.kind)
        return found

    @cached_property
    def _closing(self) -> tuple[Activation, Node | None]:
        """The activation, and the node at which it starts."""
        if not self.activated:
            return Activation("linear"), None
        first, last = self.activated[0], self.activated[-1]
        found, start = self._between(last, last), last
        if first is not last and not found.exact:
            found, start = self._between(first, last), first
        return found._replace(exact=found.exact and not masks_of(last)), start

    @property
    def linear(self) -> bool:
        return self._closing[0].kind == "linear"

    @property
    def link(self) -> str | None:
        """The likelihood that a closing softmax or sigmoid stands for."""
        kind = self._closing[0].kind
        rescaled = self.after and isinstance(self.after[-1].operation, layers.Rescaling)
        return kind if kind in _LINKS and not rescaled else None

    @property
    def distorted_by(self) -> str | None:
        """The name of a layer that changes the numbers after the last activation."""
        later = self.nodes[self.nodes.index(self.activated[-1]) + 1 :] if self.activated else []
        return next((n.operation.name for n in later if isinstance(inner_layer(n), _SCALING)), None)

    @property
    def link_by_name(self) -> str | None:
        """As `link`, but only for Keras' own two functions."""
        named = _by_name(self._function(self.activated[-1])) if self.activated else None
        return self.link if named and named.kind in _LINKS else None

    @property
    def has_softmax(self) -> bool:
        alone = (self._between(node, node).kind for node in self.activated)
        return self.link == "categorical" or "categorical" in alone

    @property
    def logits_enter(self) -> Node | None:
        """The node whose input is the logits of `link`. For the read-out, its product is."""
        found, start = self._closing
        return start if self.link and found.exact else None

    @property
    def before_relu(self) -> list[Node]:
        """The nodes between the layer and its first activation."""
        return self.nodes[1 : self.nodes.index(self.activated[0])] if self.activated else []

    @property
    def relu_slope(self) -> float | None:
        """The negative slope, if the stage is affine layers and then one (leaky) ReLU."""
        if self.node is None or self.layer is not self.node.operation:
            return None
        affine = all(isinstance(node.operation, sources.AFFINE) for node in self.before_relu)
        return self._closing[0].slope if affine else None

    def describe(self) -> str:
        if self.node is None:
            return "the model's input"
        return f"layer {self.node.operation.name!r} ({type(self.node.operation).__name__})"
