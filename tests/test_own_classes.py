"""`evaluate --support`: accuracy on a user's own classes, and its report."""

import json
import shlex

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import write_classes

from tfsgen import InputError
from tfsgen.cli.main import run
from tfsgen.data.catalog import load_dataset
from tfsgen.data.reader import read_support_and_test
from tfsgen.evaluation.own_classes import baselines, collection
from tfsgen.evaluation.presentation import REPORT_FILE, make_page_output, write_page
from tfsgen.preprocessing.grids import save_png


@pytest.fixture
def labelled(unseen, tmp_path):
    return write_classes(tmp_path / "labelled", unseen[:4, :6])


@pytest.fixture
def all_distinct(monkeypatch):
    """Some glyphs are near-duplicates, in all but the same font."""
    monkeypatch.setattr(
        collection, "group_duplicates", lambda features, *_: np.arange(len(features))
    )


@pytest.mark.usefixtures("all_distinct")
def test_train_is_the_support_test_is_the_query_and_training_pools_them(dam, unseen, tmp_path):
    write_classes(tmp_path / "training_set", unseen[:8, :3])
    write_classes(tmp_path / "test_set", unseen[:8, 3:5], "Class")
    examples, tests = read_support_and_test([tmp_path], [])
    assert examples.keys() == tests.keys()
    assert {file.parts[-3] for files in examples.values() for file in files} == {"training_set"}
    result = dam.evaluate(support=tmp_path)
    assert (result["classes"], result["examples"], result["scored"]) == (8, 24, 16)
    predicted = dam.adapt(tmp_path).predict(np.concatenate(unseen[:8, 3:5])).argmax(1)
    assert result["accuracy"] == pytest.approx(100 * np.mean(predicted == np.repeat(range(8), 2)))
    assert load_dataset(tmp_path).all_classes.sizes.tolist() == [5] * 8


@pytest.mark.usefixtures("all_distinct")
def test_each_example_is_scored_against_the_rest(dam, labelled, unseen):
    images, labels = np.concatenate(unseen[:4, :6]), np.repeat(range(4), 6)
    tasks = (
        dam.adapt(np.delete(images, index, 0), np.delete(labels, index)) for index in range(24)
    )
    is_correct = (
        np.array([x.predict(images[index]).argmax() for index, x in enumerate(tasks)]) == labels
    )
    result = dam.evaluate(support=labelled)
    assert result["accuracy"] == pytest.approx(100 * is_correct.mean())
    assert result["per_class"]["class2"]["accuracy"] == pytest.approx(
        100 * is_correct[12:18].mean()
    )
    assert sum(sum(row.values()) for row in result["confusion"].values()) == 24
    assert [x["shots"] for x in result["growth"]] == [1, 2, 3, 5]
    assert result["compared"].keys() == {"ridge", "prototypes"}


def test_a_wrong_label_is_the_first_suspect_and_names_are_escaped(labelled, tmp_path, capsys):
    (markup_class := labelled / "<b>&").mkdir()
    for file in [*(labelled / "class3").iterdir()]:
        file.rename(markup_class / file.name)
    (labelled / "class3").rmdir()
    wrong = (labelled / "class0" / "0.png").rename(markup_class / "wrong.png")
    command = (
        f"evaluate --model=dam-omniglot --support={labelled} --json --report={tmp_path}/a.html"
    )
    assert run(shlex.split(command)) == 0
    suspect = {"file": str(wrong), "label": "<b>&", "suggested": "class0"}
    assert json.loads(capsys.readouterr().out)["suspects"][0] == suspect
    page = (tmp_path / "a.html").read_text()
    assert "Labelled &lt;b&gt;&amp;, looks like class0" in page
    assert "<b>" not in page


def test_classes_that_cannot_be_scored_are_named(dam, labelled, unseen, tmp_path):
    save_png(labelled / "alone" / "0.png", unseen[9, 0])
    assert "No image of alone could" in dam.evaluate(support=labelled)["notes"][-1]
    with pytest.raises(InputError, match="test class other0 has no examples"):
        dam.evaluate(support=labelled, query=write_classes(tmp_path / "q", unseen[:1, :1], "other"))
    with pytest.raises(InputError, match="needs two different images"):
        dam.evaluate(support=write_classes(tmp_path / "single", unseen[:3, :1]))


@pytest.mark.parametrize("size", [4, 40])
def test_the_ridge_baseline_solves_its_normal_equations(size):
    rows, labels = np.random.default_rng(0).normal(size=(12, size)), np.arange(12) % 3
    centered = rows - rows.mean(0)
    shift = 0.3 * np.mean(np.sum(centered**2, 1)) * np.eye(size)
    weights = np.linalg.solve(centered.T @ centered + shift, centered.T @ np.eye(3)[labels])
    assert_allclose(baselines.score_by_ridge(rows, labels, rows), centered @ weights, atol=1e-5)


def test_a_report_replaces_only_an_earlier_report(tmp_path):
    path = tmp_path / "page.html"
    tagged = '<head><meta charset="utf-8"><meta name="generator" content="tfsgen: a report"><title>'
    untagged = "<title>Results</title><style>.scroll { overflow: auto; max-height: 32rem; }</style>"
    for earlier in (tagged, untagged):
        path.write_text(earlier)
        for title in ("First", "Second"):
            write_page(REPORT_FILE, path, title, [], [])
        assert "<h1>Second</h1>" in path.read_text()
    with pytest.raises(InputError, match="is not a contact sheet"):
        write_page(make_page_output("a contact sheet"), path, "Sheet", [], [])
    path.write_text("<h1>My own page</h1>")
    with pytest.raises(InputError, match="is not a report"):
        write_page(REPORT_FILE, path, "Third", [], [])
