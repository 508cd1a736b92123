"""`audit`: its tests against SciPy's, and what it tells a user."""

import re

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats

from keras_nnip import attach, audit, calibrate, conformalize, predict
from keras_nnip._core import two_sample
from keras_nnip._core.rows import Rows
from keras_nnip._core.sample import Sample
from keras_nnip._monitoring.column_tests import Counts, compare
from keras_nnip._sketch.columns import Sketch, _arrays
from tests import released, support
from tests.monitoring import monitored


def _sketch(values, weight=None):
    weight = np.ones(len(values)) if weight is None else weight
    keys = tf.bitcast(tf.fingerprint(values), tf.int64)
    rows = Rows(*map(tf.constant, [*4 * [values], weight[:, None]]), keys)
    return Sketch.of(*_arrays(Sample.of(rows)), 32)


def _p_values(sketch, values):
    counts = Counts(sketch)
    counts.add(values)
    return compare(sketch, counts.shares(len(values)), sketch.rows, len(values)).p_value


def test_the_scores_agree_with_scipy_under_ties():
    rng = np.random.default_rng(0)
    old, new = rng.poisson(3, 400), rng.poisson(3.3, 250)
    shares = [np.mean(rows[:, None] <= np.arange(20), 0) for rows in (old, new)]
    expected = stats.mannwhitneyu(new, old, use_continuity=False, alternative="greater").pvalue
    assert two_sample.rank_score(*shares, 400, 250) == pytest.approx(stats.norm.isf(expected), 2e-3)
    for old, new in [(40, 40), (4, 10), (200, 160), (0, 5)]:
        tails = stats.hypergeom(650, old + new, 250).sf([new, new - 1])
        found = two_sample.excess_p_value(np.array(old / 400), np.array(new / 250), 400, 250)
        assert tails[0] < found < 1.1 * tails[1]


@pytest.mark.parametrize("rows", [20, 500])
def test_each_kind_of_column_keeps_the_level(rows):
    rng = np.random.default_rng(rows)
    draws = [
        lambda *shape: rng.standard_cauchy(shape),
        lambda *shape: rng.poisson(1.5, shape) * 0.1,
        lambda *shape: np.maximum(rng.normal(size=shape), 0),
        lambda *shape: (rng.random(shape) < 0.01) * 1.0,
    ]
    rates = [np.mean(_p_values(_sketch(d(500, 500)), d(rows, 500)) < 0.05) for d in draws]
    assert max(rates) < 0.065 and rates[0] > 0.015


def test_copies_count_each_time_and_weights_may_mean_either():
    rng = np.random.default_rng(0)
    discrete = _sketch((rng.random((3000, 2)) < 0.2) * 1.0)
    assert _p_values(discrete, (rng.random((500, 2)) < [0.2, 0.35]) * 1.0).round(2)[1] == 0
    assert _p_values(discrete, (rng.random((500, 2)) < 0.2) * 1.0).min() > 0.01
    values = rng.normal(size=(2000, 1))
    weighted = _sketch(values, np.exp(0.5 * values[:, 0]))
    found = [_p_values(weighted, rng.normal(mean, size=(500, 1)))[0] for mean in (0, 0.5, -0.4, 1)]
    assert min(found[:2]) > 0.05 and max(found[2:]) < 1e-4


def test_a_row_with_many_copies_is_no_drift():
    rng = np.random.default_rng(0)

    def draw(rows):
        return rng.normal(size=(rows, 1)) * (rng.random((rows, 1)) < 0.7) + 1

    sketch = _sketch(draw(60000))
    assert 1 in sketch.quantiles and _p_values(sketch, draw(2000))[0] > 0.05


@pytest.fixture(scope="module")
def model():
    return monitored.table_model()


def test_clean_batches_seldom_raise_an_alarm(model):
    found = [audit(model, *monitored.table(n, seed)) for seed, n in enumerate([50, 500, 5000] * 4)]
    assert sum(bool(result.warnings) for result in found) <= 2
    last = found[-1]
    assert last.rows == 5000 and 0.02 < last.flagged < 0.09 and "not measurably" in str(last)


@pytest.mark.parametrize(
    "change, columns, words",
    [
        (lambda x: x.assign(age=x.age + 4), ("age",), "'age' is above"),
        (lambda x: x.assign(age=40.0), ("age",), "'age' is stuck at 40"),
        (lambda x: x.assign(height=x.height / 100), ("height",), "'height' is below"),
        (lambda x: x.assign(smoker=x.smoker * 0), ("smoker",), "'smoker' is stuck at 0"),
        (lambda x: x.assign(age=x.age.mask(x.index < 100)), ("age",), "100 rows give NaN"),
        (lambda x: x.assign(weight=x.weight.to_numpy()[::-1]), (), "as a whole"),
    ],
)
def test_a_fault_is_found_and_named(model, change, columns, words):
    result = audit(model, change(monitored.table(500, 1)[0]))
    assert result.drift_p_value < 1e-3 and result.columns == columns and words in str(result)


@pytest.mark.parametrize("rows", [1, 15])
def test_a_column_that_turns_nan_in_a_few_rows_is_named(model, rows):
    x = monitored.table(300, 1)[0]
    result = audit(model, x.assign(weight=x.weight.mask(x.index < rows), age=x.age + 5))
    assert result.columns == ("weight", "age")
    assert f"'weight' has NaN or infinity in {'5' if rows == 15 else '0.3'}% of" in str(result)


def test_no_warning_rests_on_a_difference_too_small_to_matter():
    def draw(rows, seed, shift=0.0, rare=0.002):
        rng = np.random.default_rng(seed)
        x = np.c_[rng.normal(shift, size=rows), rng.normal(size=rows), rng.random(rows) < rare]
        return x.astype("float32"), rng.normal(size=rows)

    model = support.compiled()
    calibrate(model, *draw(4000, 0))
    slight = audit(model, draw(4000, 1, rare=0.014)[0])
    assert slight.drift_p_value < 1e-3 and "too little to matter" in str(slight)
    assert not slight.warnings and not slight.columns
    # The largest gap is then chance, and the one that matters is in the tail.
    assert "above 0 in 4% of" in str(audit(model, draw(4000, 1, rare=0.04)[0]))
    for seed, shift in enumerate(np.linspace(0.04, 0.2, 5)):
        said = " ".join(audit(model, draw(4000, seed + 1, shift)[0]).warnings)
        pairs = np.array(re.findall(r"([\d.]+)% of the rows, against ([\d.]+)%", said), float)
        assert (np.abs(np.diff(pairs)) >= 2).all()
    assert len(pairs)


@pytest.mark.parametrize("form", [np.asarray, pd.Series, list, lambda d: d.astype("M8[D]")])
def test_dates_as_segments_print_as_dates(model, form):
    (x, y), days = monitored.table(400, 1), np.array(["2026-03-01", "2026-03-02"], "M8[ns]")
    result = audit(model, x, y + 9 * (np.arange(400) % 2), by=form(np.tile(days, 200)))
    assert "  2026-03-01: 200 rows" in str(result) and "segment '2026-03-02'," in str(result)
    assert list(result.to_dict()["segments"]) == ["2026-03-01", "2026-03-02"]


def test_names_come_from_the_saved_model(model, tmp_path):
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    swapped = monitored.table(500, 1)[0].to_numpy("float32")[:, [1, 0, 2, 3, 4]]
    assert set(audit(loaded, swapped).columns) == {"age", "height"}
    assert audit(loaded, swapped) == audit(model, swapped)


def test_the_figures_are_those_of_the_distribution(model):
    x, y = monitored.table(600, 2)
    result, dist = audit(model, x, y, by="smoker", level=0.8), predict(model, x)
    low, high = (np.ravel(end) for end in dist.interval(0.8))
    grid = np.linspace(y.min() - 5, y.max() + 5, 2001, dtype="float32")
    cdf = dist.predictive().cdf(grid[:, None, None]).numpy()[..., 0]
    crps = np.sum((cdf - (grid[:, None] >= y)) ** 2, 0) * (grid[1] - grid[0])
    everything = np.ones(600, bool)
    for found, rows in [(result, everything), (result.segments[1], x.smoker.to_numpy() == 1)]:
        assert found.rows == rows.sum()
        assert found.coverage == pytest.approx(np.mean(((low <= y) & (y <= high))[rows]))
        assert found.flagged == pytest.approx(np.mean(dist.p_value().numpy()[rows] <= 0.05))
        assert found.score == pytest.approx(crps[rows].mean(), 0.01)


def test_a_stream_gives_what_arrays_do(model):
    x, y = monitored.table(2500, 3)
    x, by = x.to_numpy("float32"), np.arange(2500) // 1000
    stream = ((x[i : i + 300], y[i : i + 300]) for i in range(0, 2500, 300))
    whole, streamed = audit(model, x, y, by=by), audit(model, stream, by=by)
    assert streamed.drift_p_value == pytest.approx(whole.drift_p_value)
    np.testing.assert_allclose(*(list(r.segments.values()) for r in (whole, streamed)), 1e-4)


def test_moved_targets_get_a_warning_overall_and_by_segment(model):
    x, y = monitored.table(1000, 4)
    text = str(audit(model, x, y + monitored.NOISE))
    assert "lie above the predictions" in text and "intervals hold only" in text
    by = np.where(np.arange(1000) < 100, "$new$", "old")
    result = audit(model, x, np.where(by == "old", y, y * 0 + 9), by=by)
    assert [w for w in result.warnings if "segment '$new$'" in w] and "'old'" not in str(result)
    late = audit(model, x, np.where(by == "old", y, np.nan), by=by)
    assert late.segments["$new$"].coverage is None and late.coverage > 0.8


def test_conformal_groups_are_judged_by_their_own_intervals(model, request):
    by, weights = np.arange(1000) % 2, model.get_weights()
    request.addfinalizer(lambda: model.set_weights(weights))
    (x, y), (x_new, y_new) = (monitored.table(1000, seed) for seed in (1, 2))
    conformalize(model, x, y + 9 * by, groups=by)
    segments = audit(model, x_new, y_new + 9 * by, by=by).segments
    assert all(0.85 < segment.coverage < 0.95 for segment in segments.values())
    assert audit(model, x_new, y_new + 9 * by, by=by + 0.5).segments[0.5].coverage == 1


@pytest.mark.parametrize("encoding", ["embedding", "one_hot"])
@support.about_tensorflow
def test_categories_go_by_their_names(encoding):
    model, (x, y) = monitored.dict_model(encoding), monitored.records(2000, 1)
    clean = audit(model, x, y)
    assert clean.drift_p_value > 0.01
    logits = predict(model, x).predictive().logits_parameter().numpy()
    assert clean.score == pytest.approx(-np.mean(tf.nn.log_softmax(logits).numpy()[range(2000), y]))
    assert clean.coverage == np.mean(predict(model, x).prediction_set().numpy()[range(2000), y])
    for key, value, words in [
        ("city", "Lima", "'city' is 'Lima' in"),
        ("city", "Atlantis", "'city' has new categories"),
        ("size", 5, "'size[1]' is"),
    ]:
        changed = x[key].astype(object if key == "city" else "float32")
        changed[:500, -1] = value
        result = audit(model, x | {key: changed.astype(x[key].dtype.kind)})
        assert len(result.columns) == 1 and words in str(result)


@pytest.mark.parametrize("encoding", ["embedding", "one_hot"])
@support.about_tensorflow
def test_a_few_rows_in_a_new_category_are_named(encoding):
    x, _ = monitored.records(2000, 1)
    x["city"][:38] = "Rome"
    assert "'city' has new categories in 2%" in str(audit(monitored.dict_model(encoding), x))


def test_the_total_of_rare_counts_is_judged():
    def draw(seed, rate=0.2):
        return support.table(4000, seed=seed)[0], np.random.default_rng(seed).poisson(rate, 4000)

    last = layers.Dense(1, "exponential", kernel_initializer="zeros")
    model = attach(support.mlp(last), likelihood="poisson", num_points=16)
    last.bias.assign([np.log(0.2)])
    calibrate(model, *draw(0), validation_data=draw(1))
    assert not audit(model, *draw(2)).warnings
    x, y = draw(2, 0.1)
    assert f"The targets total {y.sum()}, where" in str(audit(model, x, y))


def test_images_are_tested_as_a_whole():
    model, images = monitored.image_model(), monitored.images(200, 1)
    assert audit(model, images).drift_p_value > 0.01
    result = audit(model, images * 1.3)
    assert result.drift_p_value < 1e-3 and not result.columns and "as a whole" in str(result)


def test_sequences_count_once_and_padding_not_at_all():
    def draw(seed):
        rng = np.random.default_rng(seed)
        x = (rng.normal(size=(150, 1, 2)) + 0.01 * rng.normal(size=(150, 40, 2))).astype("float32")
        return x, x[..., :1], (np.arange(40) < rng.integers(20, 40, (150, 1))).astype("float32")

    inputs = keras.Input((40, 2))
    hidden = layers.Dense(8, "relu")(inputs)
    outputs = [layers.Dense(1, name=name)(hidden) for name in "ab"]
    model, (x, y, weight) = attach(keras.Model(inputs, outputs), num_points=16), draw(0)
    calibrate(model, x, [y, y], sample_weight=[weight, weight])
    x, y, weight = draw(1)
    x[weight == 0] = 99
    results = audit(model, iter([(x, [y, y], weight)]))
    assert list(results) == ["a_gp", "b_gp"]
    assert all(result.rows == 150 and result.drift_p_value > 0.01 for result in results.values())
    assert audit(model, draw(1)[0] + [0, 1])["a_gp"].columns == (1,)


def test_a_table_with_few_different_rows_raises_no_alarm():
    def draw(seed):
        x = (np.random.default_rng(seed).random((2000, 3)) < [0.5, 0.2, 0.05]).astype("float32")
        return x, x.sum(1)

    model = support.compiled()
    calibrate(model, *draw(0))
    assert audit(model, draw(1)[0]).drift_p_value > 0.01


def test_bad_input_is_refused(model):
    x, y = monitored.table(50, 1)
    for arguments, words in [
        ({"level": 90}, "level"),
        ({"by": [1, 2]}, "one label for each row"),
        ({"by": "colour"}, "no column 'colour'"),
        ({"y": y[:5]}, "an entry for each"),
    ]:
        with pytest.raises(ValueError, match=words):
            audit(model, x, **arguments)
    for count in (49, 51):
        with pytest.raises(ValueError, match="one label for each row"):
            audit(model, iter([x.to_numpy()]), by=np.zeros(count))
    with pytest.raises(ValueError, match="no rows"):
        audit(model, x[:0])
    assert list(audit(model, x[:3], by=pd.Series(["a", None, "a"])).segments) == [None, "a"]
    old = keras.saving.load_model(released.FOLDER / "format_1" / "full.keras")
    with pytest.raises(ValueError, match="calibrate"):
        audit(old, np.zeros((5, old.input_shape[1])))
