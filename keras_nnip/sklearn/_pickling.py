"""Keras pickles only the names of a user's loss and layers, so an estimator adds the objects."""

import pickle
from typing import Any

import cloudpickle
import keras

from keras_nnip._backend.own_objects import own_objects


class Pickled:
    """Stands for a model in a pickle, and comes out of it as that model."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model

    def __reduce__(self) -> tuple[Any, ...]:
        # Cloudpickle also carries a function that another function has defined.
        objects = cloudpickle.dumps(own_objects(self._model, compiled=True))
        return load, (objects, pickle.dumps(self._model))


def load(objects: bytes, model: bytes) -> keras.Model:
    """Released pickles name this function, so it must stay here."""
    with keras.saving.custom_object_scope(pickle.loads(objects)):
        return pickle.loads(model)
