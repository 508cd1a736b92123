"""Runs an artifact as each runtime's users do: by the names of its inputs."""

import numpy as np
import onnxruntime
import tensorflow as tf

FORMATS = ["tf_saved_model", "litert", "onnx"]


def serve(kind, path, **inputs):
    if kind == "onnx":
        session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, session.run(None, inputs), strict=True))
    if kind == "litert":
        return tf.lite.Interpreter(str(path)).get_signature_runner()(**inputs)
    loaded = tf.saved_model.load(str(path))
    served = loaded.signatures["serving_default"](**tf.nest.map_structure(tf.constant, inputs))
    return {name: np.asarray(value) for name, value in served.items()}
