"""Keeps the preprocessor that a keras-hub task holds beside its graph."""

import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.utils import pack_x_y_sample_weight, unpack_x_y_sample_weight

from keras_nnip import _private
from keras_nnip._backend import Nested
from keras_nnip._private import Batch


def preprocessor_of(model: keras.Model) -> keras.Layer | None:
    return getattr(model, "preprocessor", None) if hasattr(model, "preprocess_samples") else None


def as_arrays(x: Any) -> Any:
    """Raw inputs as tensors. A list of strings or of numbers is one array, as in keras-hub."""
    if isinstance(x, dict):
        return {name: as_arrays(part) for name, part in x.items()}
    if isinstance(x, tuple):
        return tuple(map(as_arrays, x))
    if x is None or tf.is_tensor(x):
        return x
    return tf.convert_to_tensor(np.asarray(x) if hasattr(x, "__array__") else x)


def preprocess(model: keras.Model, batch: Batch) -> Batch:
    """A raw `(x, y, sample_weight)` as `model(x)` takes it. Most models have nothing to do."""
    if preprocessor_of(model) is None:
        return batch
    return unpack_x_y_sample_weight(model.preprocess_samples(*batch))


@keras.saving.register_keras_serializable("keras_nnip")
class PreprocessingModel(keras.Model):
    """As in keras-hub, `fit`, `evaluate` and `predict` take raw inputs, and `model(x)` does not."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        # Every version of Keras saves a subclass's graph if its constructor has this signature.
        super().__init__(*args, **kwargs)
        self.preprocessor: keras.Layer | None = None

    def preprocess_samples(
        self, x: object, y: object = None, sample_weight: object = None
    ) -> Nested[tf.Tensor]:
        structure = _private.input_structure(self)
        tokenised = isinstance(x, dict) and isinstance(structure, dict) and {*x} == {*structure}
        if self.preprocessor is None or (tokenised and len(structure) > 1):
            return pack_x_y_sample_weight(x, y, sample_weight)
        call = getattr(self.preprocessor, "call", self.preprocessor)
        if "sample_weight" in inspect.signature(call).parameters:
            return self.preprocessor(x, y=y, sample_weight=sample_weight)
        return pack_x_y_sample_weight(self.preprocessor(x), y, sample_weight)

    def _batches(self, data: Batch, batch_size: int | None) -> tf.data.Dataset:
        batches = data[0]
        if not isinstance(batches, tf.data.Dataset):
            rows = pack_x_y_sample_weight(*as_arrays(data))
            batches = tf.data.Dataset.from_tensor_slices(rows).batch(batch_size or 32)
        elif data[1] is not None or data[2] is not None:
            raise ValueError("With a data set, targets and weights come in its batches.")
        return batches.map(self.preprocess_samples).prefetch(tf.data.AUTOTUNE)

    def fit(
        self,
        x: object = None,
        y: object = None,
        batch_size: int | None = None,
        sample_weight: object = None,
        validation_data: object = None,
        validation_split: float | None = None,
        **kwargs: object,
    ) -> keras.callbacks.History:
        data = (x, y, sample_weight)
        if validation_split and validation_data is None:
            data, validation_data = _private.split_for_validation(as_arrays(data), validation_split)
        if validation_data is not None:
            validation_data = self._batches(unpack_x_y_sample_weight(validation_data), batch_size)
        batches = self._batches(data, batch_size)
        return super().fit(batches, validation_data=validation_data, **kwargs)

    def evaluate(
        self,
        x: object = None,
        y: object = None,
        batch_size: int | None = None,
        sample_weight: object = None,
        **kwargs: object,
    ) -> Nested[float]:
        if not _private.reuses_validation_data(kwargs):
            x = self._batches((x, y, sample_weight), batch_size)
        return super().evaluate(x, **kwargs)

    def predict(
        self, x: object, batch_size: int | None = None, **kwargs: object
    ) -> Nested[np.ndarray]:
        return super().predict(self._batches((x, None, None), batch_size), **kwargs)

    def train_on_batch(
        self, x: object, y: object = None, sample_weight: object = None, **kwargs: object
    ) -> Nested[float]:
        return super().train_on_batch(*preprocess(self, as_arrays((x, y, sample_weight))), **kwargs)

    def test_on_batch(
        self, x: object, y: object = None, sample_weight: object = None, **kwargs: object
    ) -> Nested[float]:
        return super().test_on_batch(*preprocess(self, as_arrays((x, y, sample_weight))), **kwargs)

    def predict_on_batch(self, x: object) -> Nested[np.ndarray]:
        return super().predict_on_batch(preprocess(self, (as_arrays(x), None, None))[0])

    def get_config(self) -> dict[str, object]:
        preprocessor = keras.saving.serialize_keras_object(self.preprocessor)
        return {**super().get_config(), "preprocessor": preprocessor}

    @classmethod
    def from_config(
        cls, config: dict[str, object], custom_objects: dict[str, object] | None = None
    ) -> "PreprocessingModel":
        config = dict(config)
        preprocessor = keras.saving.deserialize_keras_object(config.pop("preprocessor"))
        model = super().from_config(config, custom_objects)
        model.preprocessor = preprocessor
        return model
