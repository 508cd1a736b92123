"""An artifact holds only what it serves."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_nnip import SparseGPHead, calibrate, conformalize, export, update
from tests import support
from tests.export.runtimes import FORMATS

pytestmark = pytest.mark.slow

PRIVATE = (
    *("statistics.", "gram.", "columns."),
    *("reference.training.keys", "reference.validation.keys", "reference.inputs.keys"),
)


@pytest.fixture(scope="module")
def model():
    """A network of 4,545 weights, and a head with its defaults."""
    (x, y), body = support.table(1500, 4), [layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((4,)), *body, SparseGPHead()])
    calibrate(model, x[:1000], y[:1000], validation_data=(x[1000:1200], y[1000:1200]))
    update(model, x[1200:1205], y[1200:1205])
    conformalize(model, x[1205:], y[1205:])
    return model


def _share_found(values, held):
    """Of some of the distinct values, as float64 or, with their neighbour, as float32."""
    values = values.ravel()
    places = np.flatnonzero((np.abs(values - values.round(2)) > 1e-4) | (np.abs(values) > 1e6))
    places = places[places < len(values) - 1]
    places = places[:: max(len(places) // 20, 1)]
    pairs = ((values[i : i + 1], values[i : i + 2].astype("float32")) for i in places)
    return np.mean([any(each.tobytes() in held for each in pair) for pair in pairs] or 0)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.filterwarnings("ignore:LiteRT has only")
def test_it_is_small_and_holds_no_private_block(model, kind, tmp_path):
    export(model, tmp_path / "m", kind, levels=[0.9])
    held = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert len(held) < 3e6
    arrays = model.layers[-1]._state.now().arrays()
    # The columns' means and sds are also the kernel's own, so only larger arrays can tell.
    private = {name: a for name, a in arrays.items() if name.startswith(PRIVATE) and a.size > 16}
    assert all(any(name.startswith(start) for name in private) for start in PRIVATE)
    assert not [name for name, values in private.items() if _share_found(values, held) > 0.1]
    # The same search finds what is served.
    assert max(_share_found(values, held) for values in arrays.values()) > 0.9
