"""A change of a head is never seen half done, and never spoils it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from keras_nnip import calibrate, conformalize, predict, report, track, update
from keras_nnip._layer.state import commit
from tests import support

pytestmark = pytest.mark.filterwarnings("ignore::keras_nnip.UncertaintyWarning")
X, Y = support.table(200, seed=1)
model = support.restoring(support.calibrated)


def test_predictions_and_files_have_the_old_state_or_the_new(model, tmp_path):
    state, rows, done = model.layers[-1]._state, X[:6], threading.Event()
    traced = support.in_graph(lambda x: model(x).interval())

    def through_a_file():
        model.save_weights(path := tmp_path / "m.weights.h5")
        other.load_weights(path)
        return other(rows).interval()

    other = keras.models.clone_model(model)
    ways = [
        lambda: model(rows).interval(),
        lambda: predict(model, rows, batch_size=2).interval(),
        lambda: traced(rows),
        through_a_file,
    ]
    conformalize(model, X[:100], 2 * Y[:100])
    states, answers = [state.now().vectors], [[way() for way in ways]]
    update(model, X[100:], Y[100:])
    states, answers = [*states, state.now().vectors], [*answers, [way() for way in ways]]

    def switch():
        while not done.wait(1e-3):
            states.reverse()
            commit({state: states[0]})

    with ThreadPoolExecutor(1) as pool:
        switching = pool.submit(switch)
        try:
            for place, way in 12 * list(enumerate(ways)):
                found = way()
                assert any(np.array_equal(found, each[place]) for each in answers), place
        finally:
            done.set()
    switching.result()
    assert report(model).rows in (200, 300)


def test_changes_from_several_threads_all_count(model, untraced):
    with ThreadPoolExecutor(3) as pool:
        calls = [(change, i) for i in range(0, 60, 20) for change in (update, track)]
        list(pool.map(lambda call: call[0](model, *(v[call[1] :][:20] for v in (X, Y))), calls))
    state = model.layers[-1]._state
    assert report(model).rows == state.stamp().rows == 260 and state.blocks()["tracking"].rows == 60


def _in_another_order(y):
    return np.roll(y, len(y) // 2)


@pytest.mark.parametrize("rows", [6, 150])
@pytest.mark.parametrize(
    "spoil", [lambda y: 1.8 * y + 3, lambda y: 1e6 * y, np.negative, _in_another_order]
)
def test_update_refuses_targets_that_the_head_contradicts(model, spoil, rows, untraced):
    x = X[np.asarray(model(X).novelty())[:, 0] < report(model).usual_novelty]
    # Familiar rows from both ends, where a wrong sign or order is far from the truth.
    x = x[np.argsort(x[:, 0])[np.r_[: rows // 2, -rows // 2 : 0]]]
    before, y = model.get_weights(), np.sin(x[:, 0])
    with pytest.raises(ValueError, match=r"At familiar inputs.*`calibrate`.*`track`"):
        update(model, x, spoil(y))
    support.assert_same_weights(model, before)


def test_update_takes_new_regions_heavy_tails_and_a_change_that_the_intervals_allow_for(
    model, untraced
):
    rng = np.random.default_rng(0)
    update(model, X[:50] + 6, Y[:50] + 3)
    noisy = [(x, y + 0.15 * rng.standard_t(2, 200)) for x, y in map(support.table, [200] * 2)]
    calibrate(model, *noisy[0])
    update(model, *noisy[1])
    changed = X, Y + 2 * rng.normal(size=200)
    with pytest.raises(ValueError, match="At familiar inputs"):
        update(model, *changed)
    start = model.get_weights()
    for widen in (conformalize, track):
        model.set_weights(start)
        widen(model, X + 1e-3, changed[1])
        update(model, *changed)
    assert report(model).rows > 550
