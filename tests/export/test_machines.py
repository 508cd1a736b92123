"""Exports do not depend on what the machine that writes them has."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from keras_nnip import calibrate, export
from keras_nnip._export import trial
from tests import support
from tests.export.runtimes import serve

pytestmark = pytest.mark.slow

WITHOUT_LITE = """
import sys, keras, pytest, tensorflow_probability
sys.modules.update({name: None for name in sys.modules if name.startswith("tensorflow.lite")})
import keras_nnip
from tests import support
model = support.calibrated()
keras_nnip.export(model, sys.argv[1])
with pytest.raises(ImportError, match="needs tf.lite"):
    keras_nnip.export(model, sys.argv[1] + "/m.tflite", "litert")
"""


def test_only_litert_needs_tf_lite(tmp_path):
    support.run_python("-c", WITHOUT_LITE, tmp_path)


@support.about_tensorflow
def test_recurrent_layers_from_a_gpu_machine_serve_on_a_cpu(tmp_path, monkeypatch):
    x, y = support.table(100, 6)
    both = layers.Bidirectional(layers.LSTM(2, return_sequences=True))
    nested = keras.Sequential([layers.GRU(4)])
    body = [layers.Reshape((3, 2)), both, nested, support.head(1)]
    model = keras.Sequential([keras.Input((6,), name="x"), *body])
    calibrate(model, x, y)
    with monkeypatch.context() as patch:
        patch.setattr("keras.src.backend.tensorflow.rnn._is_gpu_available", lambda: True)
        patch.setattr(trial, "_row_makers", lambda *_: ())  # The live model would need the GPU.
        export(model, tmp_path)
    served = serve("tf_saved_model", tmp_path, x=x)
    np.testing.assert_allclose(served["stddev"], support.sd(model, x), rtol=1e-2)
    assert both.forward_layer.use_cudnn == nested.layers[0].use_cudnn == "auto"


@support.about_tensorflow
def test_channels_first_is_traced_as_for_a_cpu(tmp_path, monkeypatch):
    x, y = support.table(100, 18)
    convolution = layers.DepthwiseConv2D(2, data_format="channels_first")
    body = [layers.Reshape((2, 3, 3)), convolution, layers.Flatten(), support.head(1)]
    model = keras.Sequential([keras.Input((18,), name="x"), *body])
    calibrate(model, x, y)
    with monkeypatch.context() as patch:
        patch.setattr(tf.config, "get_visible_devices", lambda kind: [kind])
        export(model, tmp_path)
    served = serve("tf_saved_model", tmp_path, x=x)
    np.testing.assert_allclose(served["stddev"], support.sd(model, x), rtol=1e-2)
