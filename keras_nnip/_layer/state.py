"""A calibration held in a layer's non-trainable weights, and the format that they are saved in."""

import json
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_nnip._layer.freshness import STATE_PREFIX
from keras_nnip._layer.likelihood import LIKELIHOODS
from keras_nnip._math.layout import Calibration, Layout
from keras_nnip._math.linalg import pad_to
from keras_nnip._math.model import Model
from keras_nnip._math.summary import Summary

FORMAT_VERSION = 1


def check_format(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This SparseGPHead was saved in format {version}, and this keras_nnip reads formats "
            f"up to {FORMAT_VERSION}. Upgrade keras_nnip."
        )


def _named(structure: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of nested named tuples by their field names, which are the saved format."""
    if not hasattr(structure, "_asdict"):
        return {} if structure is None else {prefix: structure}
    parts = [
        _named(value, f"{prefix}.{field}".lstrip("."))
        for field, value in structure._asdict().items()
    ]
    return {name: leaf for part in parts for name, leaf in part.items()}


def _filled(template: Any, fill: Any, prefix: str = "") -> Any:
    if not hasattr(template, "_asdict"):
        return None if template is None else fill(prefix, template)
    fields = template._asdict().items()
    return type(template)(*(_filled(v, fill, f"{prefix}.{f}".lstrip(".")) for f, v in fields))


class State:
    """All in float64. A classifier in a layout made for regression uses the first columns."""

    def __init__(self, layer: keras.Layer, layout: Layout) -> None:
        self.layout = layout
        shapes = {name: tuple(shape) for name, shape in _named(layout.shapes()).items()}
        # The likelihood's number from 1, or 0 while uncalibrated; the network's checksum.
        shapes |= {"likelihood": (), "checksum": ()}
        # A Sequential with no Input builds while it is traced, and these are read at once.
        with tf.init_scope():
            self.variables = {
                name: layer.add_weight(
                    shape=shape,
                    initializer="zeros",
                    dtype="float64",
                    trainable=False,
                    autocast=False,
                    name=STATE_PREFIX + name.replace(".", "_"),
                )
                for name, shape in shapes.items()
                if 0 not in shape
            }

    def value(self, name: str) -> tf.Tensor:
        return tf.convert_to_tensor(self.variables[name].value)

    @property
    def likelihood(self) -> str | None:
        """What the head was calibrated with; None if it was not."""
        with tf.init_scope():
            number = int(self.value("likelihood"))
        return LIKELIHOODS[number - 1] if number else None

    def _read(self, part: str, likelihood: str, dtype: tf.DType) -> Any:
        def read(name: str, shape: tf.TensorShape) -> tf.Tensor:
            if name not in self.variables:
                return tf.zeros(shape, dtype)
            value = self.value(name)
            return tf.cast(value if value.shape == shape else value[..., : shape[-1]], dtype)

        layout = self.layout if likelihood == "gaussian" else self.layout._replace(outputs=1)
        shapes = layout.shapes()
        return _filled(getattr(shapes, part) if part else shapes, read, part)

    def model(self, likelihood: str, dtype: tf.DType) -> Model:
        return self._read("model", likelihood, dtype)

    def frozen_model(self, likelihood: str, dtype: tf.DType) -> Model:
        """As constants. None is all zeros, whose products LiteRT's converter folds wrongly."""
        with tf.init_scope():
            model = self.model(likelihood, dtype)

        def constant(value: tf.Tensor | None) -> tf.Tensor | None:
            if value is None:
                return None
            return tf.constant(value.numpy() + (0 if value.numpy().any() else 1e-30), dtype)

        return tf.nest.map_structure(constant, model)

    def summary(self) -> Summary:
        return self._read("summary", self.likelihood or "gaussian", tf.float64)

    def calibration(self) -> Calibration:
        return self._read("", self.likelihood or "gaussian", tf.float64)

    def snapshot(self) -> dict[str, tf.Tensor]:
        return {name: self.value(name) for name in self.variables}

    def values_for(
        self, calibration: Calibration, likelihood: str, checksum: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        number = tf.constant(LIKELIHOODS.index(likelihood) + 1, tf.float64)
        values = _named(calibration) | {"likelihood": number, "checksum": checksum}
        if not all(tf.reduce_all(tf.math.is_finite(value)) for value in values.values()):
            raise ValueError(
                "Calibration gave numbers that are not finite. Look for extreme values in the "
                "data, and check that a kernel of your own is positive definite."
            )
        return {
            name: pad_to(values[name], *variable.shape) if variable.ndim else values[name]
            for name, variable in self.variables.items()
        }

    def assign(self, values: dict[str, Any]) -> None:
        """Marks the head uncalibrated meanwhile, so that a half-written state never looks ready."""
        self.variables["likelihood"].assign(0.0)
        for name in sorted(self.variables, key=lambda name: name == "likelihood"):
            self.variables[name].assign(tf.convert_to_tensor(values[name], tf.float64))

    def save(self, store: Any, choices: dict[str, Any]) -> None:
        header = {"format": FORMAT_VERSION, "layout": self.layout._asdict(), **choices}
        store["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
        for name, variable in self.variables.items():
            store[name] = variable.numpy()


def read_header(store: Any) -> dict[str, Any]:
    if "header" not in store.keys():  # noqa: SIM118 (a Keras store is no dict)
        raise ValueError(
            "This file has no SparseGPHead state. Load it into the model without the head, "
            "then call keras_nnip.attach and keras_nnip.calibrate."
        )
    header = json.loads(np.asarray(store["header"]).tobytes())
    check_format(header["format"])
    return header
