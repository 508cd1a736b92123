"""Rows, columns and labels go by their names, in pandas, polars and Arrow alike."""

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import tensorflow as tf
from keras import layers

import keras_nnip as kn
from keras_nnip._core import names
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
each_library = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


def table(seed):
    x = support.table(120, seed=seed)[0]
    y = x[:, :2] * [1, 3] + 0.1 * support.table(120, 2, seed=seed + 50)[0]
    columns = dict(zip(["Age", "Net income", "size"], x.T, strict=True))
    return columns, {"low": y[:, 0], "high": y[:, 1]}


def untidy(columns):
    return {f" {name.upper().replace(' ', '  ')}": columns[name] for name in reversed(columns)}


def matrix(columns):
    return np.column_stack(list(columns.values()))


def _regression():
    model = support.mlp(support.head(2))
    kn.calibrate(model, *map(pa.table, table(0)))
    return model


model = support.restoring(_regression)
X, Y = table(1)


@each_library
def test_another_order_case_or_spacing_gives_the_same_answers(model, make, untraced):
    x, y, wanted = make(untidy(X)), make(untidy(Y)), kn.predict(model, matrix(X)).stddev()
    for given in (x, iter([(x[:50],), (make(X)[50:],)])):
        np.testing.assert_allclose(kn.predict(model, given).stddev(), wanted, 1e-4)
    shares = kn.explain(model, x)
    assert type(shares) is type(x) and names.columns_of(shares) == list(untidy(X))
    np.testing.assert_allclose(np.asarray(shares)[:, ::-1], kn.explain(model, matrix(X)), 1e-5)
    start = model.get_weights()
    for change in (kn.conformalize, kn.track, kn.update):
        change(model, matrix(X), matrix(Y))
        wanted = model(matrix(X)).interval()
        model.set_weights(start)
        change(model, x, y)
        np.testing.assert_array_equal(model(matrix(X)).interval(), wanted)
        model.set_weights(start)


@each_library
def test_audit_and_plots_name_the_column_that_is_meant(model, make, untraced):
    moved = make(untidy(X | {"Age": X["Age"] + 5}))
    assert kn.audit(model, moved).columns == (" AGE",)
    assert kn.plots.explanation(model, moved).get_yticklabels()[0].get_text() == " AGE"
    pairs = (matrix(X), matrix(Y)), (make(untidy(X)), make(untidy(Y)))
    curves = (kn.plots.reliability(model, *pair).lines[1].get_ydata() for pair in pairs)
    np.testing.assert_array_equal(*curves)


@each_library
def test_a_missing_replaced_or_ambiguous_name_raises(model, make):
    age, *rest = X.values()
    others, before = dict(zip(list(X)[1:], rest, strict=True)), model.get_weights()
    for x, y, message in [
        (others, Y, r"lacks the training rows' columns \['Age'\]"),
        (others | {"years": age}, Y, r"\['Age'\], and has \['years'\] instead"),
        (others | {"age": age, "AGE": age}, Y, "cannot be told apart"),
        (X | {"id": age}, Y, r"lacked the frame's columns \['id'\]"),
        (X, {"low": age, "top": age}, r"targets' frame lacks .*\['high'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            kn.update(model, make(x), make(y))
    support.assert_same_weights(model, before)


def test_a_numbered_column_that_was_replaced_raises():
    assert names.order(["a", "b"], ["0", "1"]) == [0, 1]
    assert names.order([1, 0], ["0", "1"]) == [1, 0]
    with pytest.raises(ValueError, match="lacks"):
        names.order([2, 1, 5], ["0", "1", "2"])


def test_names_belong_to_inputs_and_outputs_whether_they_come_in_lists_or_dicts(untraced):
    z, a = keras.Input((2,), name="z"), keras.Input((2,), name="a")
    hidden = layers.Dense(8, "relu")(layers.Concatenate()([z, a]))
    outputs = [layers.Dense(2, name=name)(hidden) for name in ("price", "cost")]
    model = kn.attach(keras.Model([z, a], outputs), num_points=8)
    x = [pd.DataFrame(matrix(X)[:, :2] * k, columns=list(c)) for k, c in [(1, "uv"), (3, "vu")]]
    y = [pd.DataFrame(Y), 2 * pd.DataFrame(Y)[["high", "low"]]]
    kn.calibrate(model, x, y)
    wanted = {name: each.score for name, each in kn.audit(model, x, y).items()}
    swapped = x[0][["v", "u"]]
    # Keras 3.6 pairs a dict with a list of inputs alphabetically, with or without a head.
    named = [swapped, x[1]] if keras.version().startswith("3.6.") else {"z": swapped, "a": x[1]}
    for given, targets in [
        (named, {"price": y[0], "cost": y[1]}),
        ([x[0].to_numpy(), x[1][["u", "v"]]], {"price": y[0][["high", "low"]]}),
    ]:
        found = kn.audit(model, given, targets)
        for name in targets:
            assert found[f"{name}_gp"].score == pytest.approx(wanted[f"{name}_gp"])


def test_a_frame_that_keras_reads_by_position_gets_no_wrong_error_bars(model):
    frame = pd.DataFrame(X)
    support.assert_usable(model(frame.rename(columns=str.upper)))
    with pytest.raises(RuntimeError, match=r"by position.*keras_nnip\.predict"):
        model(frame[frame.columns[::-1]]).stddev()


def test_calibrating_again_keeps_the_order_that_the_network_knows(model):
    (x, y), wanted = table(0), model(matrix(X)).stddev()
    kn.calibrate(model, pl.DataFrame(untidy(x)), pl.DataFrame(untidy(y)))
    np.testing.assert_allclose(kn.predict(model, pd.DataFrame(X)).stddev(), wanted, 1e-4)
    kn.calibrate(model, pd.DataFrame(x), pd.DataFrame(y).add_prefix("new "))
    kn.update(model, matrix(X), pd.DataFrame(Y).add_prefix("new "))
    model.weights[0].assign(model.weights[0] + 0.1)
    with pytest.raises(ValueError, match="network has changed"):
        kn.calibrate(model, pl.DataFrame(untidy(x)), matrix(y))


def test_names_that_are_too_long_to_keep_still_match(model):
    x = {np.random.default_rng(i).bytes(6000).hex(): v for i, v in enumerate(X.values())}
    kn.calibrate(model, pd.DataFrame(x), matrix(Y))
    found = kn.predict(model, pd.DataFrame(untidy(x))).mean()
    np.testing.assert_allclose(found, model(matrix(X)).mean(), atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_any_order_of_any_names_is_undone(seed):
    rng = np.random.default_rng(seed)
    known = rng.choice(["a", "A", "b c", "ß", "0", "1", "=x", "é"], 5, replace=False).tolist()
    found = rng.permutation(known).tolist()
    assert [found[place] for place in names.order(found, known)] == known


def test_rows_that_an_index_a_shuffle_or_a_mask_pairs_otherwise_are_refused(model, untraced):
    x, y, groups = pd.DataFrame(X), pd.DataFrame(Y), pd.Series(np.arange(120) % 2)
    kn.conformalize(model, x[::-1], y[::-1].set_index(x.index + 500), groups=groups[::-1])
    rows, before = tf.data.Dataset.from_tensor_slices((matrix(X), matrix(Y))), model.get_weights()
    rng = np.random.default_rng(0)

    class Reshuffled(keras.utils.PyDataset):
        num_batches = 1

        def on_epoch_begin(self):
            self.order = rng.permutation(120)

        def __getitem__(self, index):
            return matrix(X)[self.order], matrix(Y)[self.order]

    for message, call in [
        ("different orders", lambda: kn.calibrate(model, x, y[::-1])),
        ("different orders", lambda: kn.update(model, x, y, sample_weight=1.0 + groups[::-1])),
        ("different orders", lambda: kn.track(model, x, y, groups=groups[::-1])),
        ("different orders", lambda: kn.audit(model, x, by=groups[::-1])),
        ("different orders", lambda: kn.predict(model, x).interval(groups=groups[::-1])),
        ("different orders", lambda: model(x).total().interval(groups=groups[::-1])),
        ("shuffled", lambda: kn.conformalize(model, rows.shuffle(9).batch(9), groups=groups)),
        ("shuffled", lambda: kn.audit(model, Reshuffled(), by=groups)),
        ("masked array", lambda: kn.predict(model, np.ma.masked_greater(matrix(X), 1))),
        ("masked array", lambda: kn.track(model, x, np.ma.masked_greater(matrix(Y), 1))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    support.assert_same_weights(model, before)


CLASSES = ["low", "mid", "cat"]


@pytest.fixture(scope="module")
def network():
    """Its class is the largest column."""
    network = keras.Sequential([keras.Input((3,)), layers.Dense(3), layers.Dense(3, "softmax")])
    network.set_weights([np.eye(3), np.zeros(3), 3 * np.eye(3), np.zeros(3)])
    return network


def labelled(seed):
    x = support.table(150, seed=seed)[0]
    return x, np.argmax(3 * x + np.random.default_rng(seed).gumbel(size=x.shape), 1)


def test_classes_in_an_order_that_contradicts_the_network_raise(network, untraced):
    model, (x, codes), (new, new_codes) = kn.attach(network, num_points=8), *map(labelled, (0, 1))
    text = np.array(CLASSES)[codes]
    for y in (pd.Series(text, dtype="category"), pd.get_dummies(text)):
        with pytest.raises(ValueError, match="contradicts the network"):
            kn.calibrate(model, x, y)
    with pytest.raises(ValueError, match="2 categories, and the model has 3 classes"):
        kn.calibrate(
            model,
            x,
            pd.Series(text, dtype=pd.CategoricalDtype(CLASSES)).cat.remove_categories("low"),
        )
    kn.calibrate(model, x, codes)
    text, wanted = np.array(CLASSES)[new_codes], kn.audit(model, new, new_codes).score
    for call in (kn.audit, kn.conformalize, kn.update, kn.plots.reliability):
        with pytest.raises(ValueError, match="contradicts the network"):
            call(model, new, pl.Series(text, dtype=pl.Enum(sorted(CLASSES))))
    with pytest.raises(ValueError, match="contradicts the network"):
        kn.conformalize(model, iter([(new, pd.get_dummies(text))]))
    assert kn.audit(model, iter([(new, pd.Categorical(text, CLASSES))])).score == wanted
    in_order = pa.DictionaryArray.from_arrays(new_codes, CLASSES)
    for y in (pl.Series(text, dtype=pl.Enum(CLASSES)), in_order, pd.get_dummies(text)[CLASSES]):
        assert kn.audit(model, new, y).score == pytest.approx(wanted)


def test_a_class_that_a_loss_function_ignores_is_left_out_or_the_error_names_a_way(network):
    x, codes = labelled(0)
    model = kn.attach(network, num_points=8)
    crossentropy = keras.losses.sparse_categorical_crossentropy
    model.compile("sgd", lambda y, p: crossentropy(y, p, ignore_class=0))
    assert kn.calibrate(model, x, codes).rows == np.sum(codes > 0)
    model.compile("sgd", lambda y, p: crossentropy(y, p, ignore_class=-1))
    with pytest.raises(ValueError, match=r"`sample_weight` of 0.*`ignore_class`"):
        kn.calibrate(model, x, codes - 1)


@support.about_tensorflow
@each_library
def test_large_ids_keep_every_digit(make):
    ids, size = keras.Input((1,), dtype="int64", name="id"), keras.Input((1,), name="size")
    values = 2**60 + np.arange(60) % 3
    lookup = layers.IntegerLookup(vocabulary=values[:3].tolist(), output_mode="one_hot")
    network = keras.Model([ids, size], layers.Dense(1)(layers.Concatenate()([lookup(ids), size])))
    model, arrays = kn.attach(network, num_points=8), [values[:, None], X["size"][:60, None]]
    frame = make({"Size": X["size"][:60], "ID": values})
    kn.calibrate(model, frame, X["Age"][:60])
    np.testing.assert_allclose(kn.predict(model, frame).mean(), network(arrays), atol=1e-6)
