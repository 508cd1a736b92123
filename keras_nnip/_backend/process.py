"""Opens a model on TensorFlow's backend, in another process: Keras picks its backend only once."""

import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import keras

from keras_nnip import _private
from keras_nnip._backend.interface import T
from keras_nnip._backend.own_objects import functions_named, own_objects

_MODEL, _JOB, _RESULT = "model.keras", "job", "result"


def _not_loaded(cause: str | Exception) -> ValueError:
    return ValueError(
        "Exports are written on TensorFlow's backend, which cannot open this model, so nothing was "
        "written. Write the model with Keras' layers and keras.ops alone, and give each layer of "
        f"your own a get_config. The cause: {' '.join(str(cause).split())[-400:]}"
    )


def call_on_tensorflow(model: keras.Model, function: Callable[[keras.Model], T]) -> T:
    """Calls `function(model)` there. Its errors and warnings come back as if it had run here."""
    for layer in _private.all_layers(model):
        if isinstance(layer, keras.layers.TorchModuleWrapper | keras.layers.JaxLayer):
            kind = type(layer).__name__
            raise _not_loaded(f"{layer.name!r} is a {kind}, which runs only on this backend.")
    environment = os.environ | {
        "KERAS_BACKEND": "tensorflow",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(entry for entry in sys.path if isinstance(entry, str)),
    }
    # An export needs no loss or optimiser, and Keras cannot save them all.
    uncompiled = [(each, False) for each in _private.all_models(model)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            with functions_named(model), _private.changed("compiled", uncompiled):
                objects = own_objects(model)
                model.save(folder / _MODEL)
            # Cloudpickle also carries a class that a script or a notebook has defined.
            job = cloudpickle.dumps((objects, function))
        except (NotImplementedError, TypeError, pickle.PicklingError) as error:
            raise _not_loaded(error) from error
        (folder / _JOB).write_bytes(job)
        command = [sys.executable, "-c", f"import {__name__} as p; p.work()", name]
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        if not (folder / _RESULT).exists():
            raise _not_loaded(done.stderr)
        result, raised, caught = pickle.loads((folder / _RESULT).read_bytes())
    if raised:
        raise raised
    for warning in caught:
        warnings.warn(warning, stacklevel=2)
    return result


def work() -> None:
    """What the other process runs. If the model does not load, it leaves no result."""
    folder, result, error = Path(sys.argv[1]), None, None
    objects, function = pickle.loads((folder / _JOB).read_bytes())
    # The file is the caller's own model, so the code in its Lambda layers is trusted.
    model = keras.saving.load_model(folder / _MODEL, objects, compile=False, safe_mode=False)
    with warnings.catch_warnings(record=True) as caught:
        try:
            result = function(model)
        except Exception as raised:
            error = raised
    ours = [w.message for w in caught if w.category.__module__.startswith("keras_nnip")]
    (folder / _RESULT).write_bytes(pickle.dumps((result, error, ours)))
