"""Frames as users have them: text, categories, nullable columns and booleans."""

from collections import OrderedDict

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers

import keras_nnip as kn
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")

RNG = np.random.default_rng(0)
ARRAYS = {
    "area": RNG.choice(["north", "south"], 60),
    "age": RNG.normal(size=60).astype("float32"),
    "rooms": RNG.integers(4, size=60),
    "owner": RNG.random(60) < 0.5,
}
FRAME, LABELS = pd.DataFrame(ARRAYS).assign(note="unused"), RNG.integers(3, size=60)


NAMED = pd.Series(pd.Categorical.from_codes(LABELS, ["low", "middle", "high"]))


def _classifier(pack):
    dtypes = {"area": "string", "age": "float32", "rooms": "int64", "owner": "float32"}
    inputs = {name: keras.Input((1,), dtype=dtype, name=name) for name, dtype in dtypes.items()}
    area = layers.StringLookup(vocabulary=["north", "south"], output_mode="one_hot")(inputs["area"])
    rooms = layers.Flatten()(layers.Embedding(4, 2)(inputs["rooms"]))
    joined = layers.Concatenate()([area, rooms, inputs["age"], inputs["owner"]])
    network = keras.Model(pack(inputs), layers.Dense(3, "softmax")(joined))
    model = kn.attach(network, num_points=8)
    kn.calibrate(model, FRAME, NAMED)
    return model, pack(ARRAYS)


@pytest.fixture(scope="module", params=[dict, OrderedDict, lambda d: list(d.values())])
def classifier(request):
    if support.BACKEND != "tensorflow":
        pytest.skip("Keras runs a network of strings only on TensorFlow.")
    ordered = OrderedDict(b=0, a=1)
    if request.param is OrderedDict and keras.tree.pack_sequence_as(ordered, [0, 1]) != ordered:
        pytest.skip("Keras 3.6 swaps an OrderedDict's inputs, with or without a head.")
    return _classifier(request.param)


@pytest.mark.parametrize(
    "dtypes",
    [
        {"area": object},
        {"area": "category", "rooms": "category", "owner": "category"},
        {"area": "string", "age": "Float32", "rooms": "Int64", "owner": "boolean"},
    ],
)
def test_a_frame_goes_to_the_inputs_by_name(classifier, dtypes):
    (model, arrays), frame = classifier, FRAME.astype(dtypes)
    expected = kn.predict(model, arrays).probs()
    np.testing.assert_array_equal(kn.predict(model, frame[frame.columns[::-1]]).probs(), expected)
    assert kn.predict(model, frame[:0]).shape == (0, 3)


def test_findings_come_by_the_frames_columns(classifier):
    moved = FRAME.assign(age=FRAME.age + 9)
    shares = kn.explain(classifier[0], moved)
    assert list(shares) == list(FRAME) and set(shares.idxmax(axis=1)) == {"age"}
    result = kn.audit(classifier[0], moved, LABELS, by="note")
    assert result.columns == ("age",) and list(result.segments) == ["unused"]


def test_labels_may_be_categories(classifier):
    model = classifier[0]
    expected = kn.audit(model, FRAME, LABELS).score
    by_name, text = NAMED.astype(str).astype("category"), NAMED.astype(str)
    numbers = pd.Series(LABELS).astype(pd.CategoricalDtype([2, 0, 1]))
    for y in (NAMED, numbers, by_name, text.str.upper(), text.tolist(), pd.get_dummies(text)):
        assert kn.audit(model, FRAME, y).score == pytest.approx(expected)
    with pytest.raises(
        ValueError, match=r"\['least'\] do not each name one of the model's classes"
    ):
        kn.conformalize(model, FRAME, text.replace("low", "least"))


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (FRAME.drop(columns="age"), r"cannot fill \['age'\]"),
        (pd.concat([FRAME, FRAME.age], axis=1), r"cannot fill \['age'\]"),
        (FRAME.assign(age="old"), r"\['age'\] hold text"),
        (FRAME.assign(area=1), "takes text for the column 'area'"),
        (FRAME.assign(area=FRAME.area.shift()), "texts in the column 'area' are missing"),
        (FRAME.assign(rooms=FRAME.rooms.astype("Int64").shift()), "column 'rooms' are missing"),
        (FRAME.assign(age=pd.Timestamp("2020")), "column 'age' are datetime"),
    ],
)
def test_an_error_names_the_column(classifier, frame, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kn.predict(classifier[0], frame)


def test_a_mixed_frame_is_one_matrix_for_one_input_and_its_width_is_checked():
    model, frame = support.calibrated_copy(), FRAME[["age", "rooms", "owner"]]
    expected = kn.predict(model, frame.to_numpy(float)).stddev()
    for dtypes in ({}, {"age": "Float64", "rooms": "category", "owner": "boolean"}):
        np.testing.assert_allclose(kn.predict(model, frame.astype(dtypes)).stddev(), expected, 1e-5)
    with pytest.raises(TypeError, match=r"\['rooms'\] hold text"):
        kn.predict(model, frame.assign(rooms=FRAME.area.astype("category")))
    for call in (kn.predict, kn.explain, kn.audit):
        with pytest.raises(ValueError, match=r"rows of shape \(2,\), and the model takes \(3,\)"):
            call(model, np.zeros((6, 2)))
