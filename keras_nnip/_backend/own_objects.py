"""The user's classes and functions that a model's file names, and which loading it will need."""

import json
from collections.abc import Mapping
from typing import Any

import keras


def _held_by(thing: Any, found: dict[int, Any]) -> dict[int, Any]:
    """All that can be reached through containers, and through objects that Keras can save."""
    if id(thing) not in found:
        found[id(thing)] = thing
        inside = vars(thing) if hasattr(type(thing), "get_config") else thing
        inside = list(inside.values()) if isinstance(inside, Mapping) else inside
        for each in inside if isinstance(inside, list | tuple) else ():
            _held_by(each, found)
    return found


def own_objects(model: keras.Model, compiled: bool) -> dict[str, Any]:
    """As `custom_objects`. With `compiled`, also those of its loss, metrics and optimizer."""
    held = _held_by(model, {}).values()
    named = (each if hasattr(each, "__qualname__") else type(each) for each in held)
    found = {keras.saving.get_registered_name(each): each for each in named}
    configs = [model.get_config(), model.get_compile_config() if compiled else None]
    text = json.dumps(keras.saving.serialize_keras_object(configs), default=str)
    return {
        name: each
        for name, each in (found | keras.saving.get_custom_objects()).items()
        if (f'"{name}"' in text or each is type(model))
        and getattr(each, "__module__", "").partition(".")[0] not in ("keras", "builtins")
    }
