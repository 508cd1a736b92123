"""`Audit.to_html`, and `to_dict`."""

import dataclasses
import json
import pickle
import re
import sys
from html.parser import HTMLParser

import keras
import numpy as np
import pytest
from scipy import stats

from keras_nnip import Audit, attach, audit, calibrate, conformalize, predict, report
from tests import support
from tests.monitoring import monitored


class Page(HTMLParser):
    def __init__(self, result):
        super().__init__()
        self.tags, self.attributes, self.text, self.html = set(), set(), "", result.to_html()
        self.feed(self.html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= set(dict(attributes))

    def handle_data(self, data):
        self.text += data * (self.lasttag != "style")


@pytest.fixture(scope="module")
def model():
    return monitored.table_model()


def test_the_verdict_follows_the_outcomes(model):
    x, y = monitored.table(2000, 5)
    rare = np.arange(2000) < 100
    for result, words in [
        (audit(model, x, y), "The error bars held on these rows."),
        (audit(model, x[:20], y[:20]), "too few outcomes to tell"),
        (audit(model, x, y + monitored.NOISE), "did not hold on these rows"),
        (audit(model, x, y + rare / 3, by=rare), "did not hold in 1 of 2 segments"),
        (audit(model, x.assign(smoker=0), y), "held overall, but there are findings"),
        (audit(model, x, y, by=np.arange(2000) % 200), "held overall. For"),
        (audit(model, *monitored.table(1500, 100)), "has seen these rows before"),
        (audit(model, x), "no change that matters. The error bars were not tested"),
        (audit(model, x.assign(age=40), by=rare), "findings to look into. The error bars were not"),
    ]:
        assert words in Page(result).text


def test_the_figures_and_their_sampling_error(model):
    x, y = monitored.table(600, 2)
    result, dist = audit(model, x, y, by="smoker"), predict(model, x)
    text = Page(result).text
    for figures in (result, *result.segments.values()):
        hits = figures.coverage * figures.rows
        low, high = stats.beta(hits + 0.5, figures.rows - hits + 0.5).interval(0.95)
        assert re.search(f"{figures.coverage:.1%}: [a-z ]+from {low:.1%} to {high:.1%}", text)
    for level in (0.2, 0.7):
        low, high = (np.ravel(end) for end in dist.interval(level))
        assert f"Promised {level:.1%}, found {np.mean((low <= y) & (y <= high)):.1%}" in text
    assert "No guarantee is in force" in text and f"Keras {keras.version()}" in text


def test_a_column_is_drawn_with_its_true_shares(model):
    training, x = monitored.table(1500, 100)[0], monitored.table(500, 1)[0]
    x = x.assign(age=(x.age + 8).mask(x.index < 50), children=x.children + 1)
    age, children = (each.bars for each in audit(model, x)._evidence.moved)
    assert age[-1] == ("missing", 0, 0.1) and len(age) > 5
    for bar in age[1:-2]:
        low, high = map(float, bar.label.split(" to "))
        shares = [rows.age.between(low, high).mean() for rows in (training, x)]
        np.testing.assert_allclose(bar[1:], shares, atol=0.01)
    for count, bar in enumerate(children[:3]):
        assert bar.label == str(count)
        np.testing.assert_allclose(bar[1:], [np.mean(r.children == count) for r in (training, x)])


def test_a_classifier_with_a_guarantee_and_names_that_stay_text():
    name, label = "<script>alert(1)</script>", '"><img src=x> {{ 7 * 7 }} $é$'
    keras.utils.set_random_seed(0)
    x, _ = monitored.table(1500, 0)
    x = ((x - x.mean()) / x.std()).rename(columns={"age": name})
    y = np.digitize(x[name] + np.random.default_rng(0).normal(size=1500), [-0.5, 0.5])
    model = attach(support.mlp(keras.layers.Dense(3, "softmax"), columns=5), num_points=16)
    calibrate(model, x[:500], y[:500])
    by = np.resize([label, "plain"], 500)
    conformalize(model, x[500:1000], y[500:1000], groups=by)
    new = x[1000:].assign(**{name: x[name] + 1})
    page = Page(audit(model, new, y[1000:], by=by))
    assert name in page.text and label in page.text and page.html.isascii()
    assert not page.tags & {"script", "img", "link", "iframe", "a"}
    assert not page.attributes & {"src", "href"} and not re.search(r"url\(|@import", page.html)
    assert "from 500 held-out rows" in page.text and "in each segment" in page.text
    probs = predict(model, new).predictive().probs_parameter().numpy()
    tenth = (10 * probs.max(1)).astype(int)
    rows = tenth == np.bincount(tenth).argmax()
    right = np.mean(probs.argmax(1)[rows] == y[1000:][rows])
    assert f"Promised {probs.max(1)[rows].mean():.1%}, found {right:.1%}" in page.text


@pytest.mark.parametrize("encoding", ["embedding", "one_hot"])
@support.about_tensorflow
def test_categories_are_drawn_by_name(encoding):
    x, _ = monitored.records(1000, 1)
    x["city"][:500] = "Lima"
    (moved,) = audit(monitored.dict_model(encoding), x)._evidence.moved
    shares = [np.mean(rows["city"] == "Lima") for rows in (monitored.records(600, 100)[0], x)]
    assert moved.bars[0].label == "'Lima'"
    np.testing.assert_allclose(moved.bars[0][1:], shares)


@pytest.mark.filterwarnings("ignore:A guarantee at level")
def test_neither_endless_intervals_nor_other_outputs_hide_a_failure():
    def draw(rows, seed):
        x, y = support.table(rows, seed=seed)
        return x, np.stack([y, -y], 1)

    model = support.mlp(support.head(2))
    calibrate(model, *draw(300, 0))
    conformalize(model, *draw(600, 1), groups=np.arange(600) < 5)
    x, y = draw(2000, 2)
    assert "only because they rule nothing out" in Page(audit(model, x, y + 50, level=0.999)).text
    by = np.arange(2000) < 500
    text = Page(audit(model, x, y + 50 * by[:, None], by=by)).text
    assert "100.0%: rules nothing out" in text and "For 1 of 2 segments (True), these" in text
    assert "segment 2 was no group" in str(audit(model, x, y, by=np.arange(2000) % 3))
    centre = predict(model, x).predictive().mean().numpy()
    result = audit(model, x, centre + (y - centre) * [0, 1.35])
    assert result.coverage > 0.88 and "of the targets of output 1" in str(result)
    assert "did not hold in 1 of 2 outputs" in Page(result).text


def test_among_many_segments_the_worst_are_shown(model):
    (x, y), by = monitored.table(2000, 5), np.char.add("shop ", (np.arange(2000) % 100).astype(str))
    text = Page(audit(model, x, y + (by == "shop 99"), by=by)).text
    assert "did not hold in 1 of 100" in text and "40 worst of 100" in text
    assert re.search(r"shop 99 20 rows, \d+% unusual [\d.]+%: too low", text)


def test_a_page_needs_only_the_audit_and_the_extra(model, monkeypatch):
    result = audit(model, *monitored.table(200, 1))
    assert pickle.loads(pickle.dumps(result)).to_html() == result._repr_html_()
    bare = Audit(100, 0.5, ("a",), 0.05, (), 0.9, coverage=0.5, score=1.0)
    assert "did not hold" in Page(bare).text
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert result._repr_html_() is None
    with pytest.raises(ImportError, match=r"\[plots\]"):
        result.to_html()


def test_dicts_are_strict_json(model):
    x, y = monitored.table(200, 1)
    result = audit(model, x.assign(age=40), y, by=[1, "1", None, 2.5] * 50)
    summary = dataclasses.replace(report(model), nll=float("inf"), edges=((0, np.float32(1), 0.5),))
    for found in (result.to_dict(), summary.to_dict()):
        assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert summary.to_dict()["nll"] is None and summary.to_dict()["rows"] == 1500
    found = result.to_dict()
    assert found["columns"] == ["age"] and found["coverage"] == result.coverage
    assert len(found["segments"]) == 4 and found["segments"]["2.5"]["rows"] == 50
    assert not [name for name in found if name.startswith("_")]
