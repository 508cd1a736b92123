"""Keras pickles only the names of a user's loss and layers, so an estimator adds the objects."""

import pickle

import cloudpickle
import keras

from keras_nnip._backend.own_objects import functions_named, own_objects


class Pickled:
    """Wraps a model for pickling. Unpickling gives the model itself, with no wrapper."""

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def __reduce__(self) -> tuple[object, ...]:
        with functions_named(self.model):
            found, model = own_objects(self.model), pickle.dumps(self.model)
        registered = keras.saving.get_custom_objects()
        objects = {name: each for name, each in found.items() if name not in registered}
        # What was defined inside a function needs cloudpickle. Plain pickle can name the rest.
        inner = {name: objects.pop(name) for name in [*objects] if "<" in found[name].__qualname__}
        return load, (objects, cloudpickle.dumps(inner), model)


def load(objects: dict[str, object], inner: bytes, model: bytes) -> keras.Model:
    """Released pickles name this function, so it must stay here."""
    with keras.saving.custom_object_scope(objects | pickle.loads(inner)):
        return pickle.loads(model)
