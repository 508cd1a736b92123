"""The user's classes and functions that a model's file names, and which loading it will need."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import FunctionType

import keras

from keras_nnip import _private


def _held_by(thing: object, found: dict[int, object]) -> dict[int, object]:
    """Adds to `found`, by id, all that `thing` holds in containers and in saveable objects."""
    if id(thing) not in found:
        found[id(thing)] = thing
        inside = vars(thing) if hasattr(type(thing), "get_config") else thing
        inside = list(inside.values()) if isinstance(inside, Mapping) else inside
        for each in inside if isinstance(inside, list | tuple) else ():
            _held_by(each, found)
    return found


def _is_own(thing: object) -> bool:
    return (getattr(thing, "__module__", "") or "").partition(".")[0] not in ("keras", "builtins")


def functions_named(model: keras.Model) -> AbstractContextManager[None]:
    """Gives each lambda and inner function a name of its own, so that `own_objects` carries it.

    Keras would save a lambda's code without its globals, and mix up functions of one name.
    """
    held = _held_by(model, {}).values()
    functions = [each for each in held if isinstance(each, FunctionType) and _is_own(each)]
    names = [(each, f"function_{id(each)}") for each in functions if "<" in each.__qualname__]
    return _private.changed("__name__", names)


def own_objects(model: keras.Model) -> dict[str, Callable]:
    """The `custom_objects` that load the model, and any loss, metrics and optimizer it has."""
    held = _held_by(model, {}).values()
    named = (each if hasattr(each, "__qualname__") else type(each) for each in held)
    found = {keras.saving.get_registered_name(each): each for each in named}
    configs = [model.get_config(), model.get_compile_config()]
    text = json.dumps(keras.saving.serialize_keras_object(configs), default=str)
    return {
        name: each
        for name, each in (found | keras.saving.get_custom_objects()).items()
        if (f'"{name}"' in text or each is type(model)) and _is_own(each)
    }
