"""Exports do not depend on what the machine that writes them has."""

import pytest

from tests import support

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
