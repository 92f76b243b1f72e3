"""What a task can do beyond `predict`: "none of these", generated support, and sibling classes."""

import csv
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tiny import make_patterns, make_split

import tfsgen
from tfsgen import InputError
from tfsgen.cli.main import run
from tfsgen.data.dataset import Split
from tfsgen.data.phases import TaskShape
from tfsgen.data.seen import KnownClasses, TrainingClassRecord
from tfsgen.evaluation.episodic import sample_same_superclass_tasks
from tfsgen.inference.open_set import OpenSetDetector
from tfsgen.preprocessing.grids import save_png
from tfsgen.utils.arrays import compute_weights_id


def test_the_threshold_lies_between_members_and_unknown_images():
    rng = np.random.default_rng(0)
    groups = [rng.normal(rng.normal(size=9), 0.5, (count, 9)) for count in (4, 1, 2)]
    normalized = [group / np.linalg.norm(group, axis=1, keepdims=True) for group in groups]
    members = [
        np.mean([a @ b for i, a in enumerate(own) for j, b in enumerate(own) if i != j])
        for own in normalized
        if len(own) > 1
    ]
    negatives = [
        np.mean([max(np.mean(other @ a) for other in normalized if other is not own) for a in own])
        for own in normalized
    ]
    expected = (np.mean(members) + np.mean(negatives)) / 2
    assert OpenSetDetector.fit(groups).threshold == pytest.approx(expected, abs=1e-6)


def test_none_of_these_keeps_members_and_refuses_unknown_images(dam, unseen, tmp_path):
    task = dam.adapt(np.concatenate(unseen[:6, :5]), np.repeat(range(6), 5))
    task.save(tmp_path / "task.npz")
    for opened in (task, dam.load_task(tmp_path / "task.npz")):
        refused = [
            np.mean([label is None for label, _ in opened.classify(np.concatenate(x), True)])
            for x in (unseen[:6, 5:], unseen[6:, 5:])
        ]
        assert refused[0] < 0.35 and refused[1] > 0.65
    assert None not in {label for label, _ in task.classify(unseen[6:, 0])}
    with pytest.raises(InputError, match="two or more examples"):
        next(dam.adapt(unseen[:6, 0], range(6)).classify(unseen[0], none_of_these=True))


def test_the_command_writes_no_label_for_an_unknown_image(
    dam, task_directory, unseen, tmp_path, capsys
):
    for index, image in enumerate(np.concatenate([unseen[4:, 0], unseen[0, :1]])):
        save_png(tmp_path / "queries" / f"{index:02d}.png", image)
    files = [f"--out={tmp_path}/out.csv", f"--sheet={tmp_path}/sheet.html"]
    task = [f"--support={task_directory}/labelled", f"--query={tmp_path}/queries"]
    assert run(["classify", f"--model={dam.path}", *task, *files, "--none_of_these", "--json"]) == 0
    predictions = json.loads(capsys.readouterr().out)
    assert predictions[-1]["label"] == "ant"
    assert sum(x["label"] is None and x["probability"] is None for x in predictions) >= 5
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as stream:
        assert [x["label"] for x in csv.DictReader(stream)] == [
            x["label"] or "" for x in predictions
        ]
    assert "(none of these)" in (tmp_path / "sheet.html").read_text()


def test_a_generator_enlarges_each_class_from_its_own_images(dam, gan, unseen):
    support, labels, queries = np.concatenate(unseen[:3, :2]), [0, 0, 1, 1, 2, 2], unseen[:3, 5]
    enlarged = dam.adapt(support, labels, generator=gan.path, generated=6).predict(queries)
    rows = [
        np.concatenate([dam.embed(x), dam.embed_pixels(gan.generate(x, 6))]) for x in unseen[:3, :2]
    ]
    # Generated images are no new evidence, so confidence stays that of two shots.
    expected = dam.adapt_features(np.stack(rows), np.full((3, 8), 2 / 8, np.float32))
    assert_allclose(expected.state["scarcity"], 1 / 2)
    assert_allclose(enlarged, expected.predict(queries), rtol=1e-2)
    assert np.abs(np.log(enlarged / dam.adapt(support, labels).predict(queries))).max() > 0.1
    with pytest.raises(InputError, match="is a classifier"):
        dam.adapt(support, labels, generator=dam)


def test_evaluating_with_a_generator_leaves_out_what_it_has_seen(dam, gan, glyphs, monkeypatch):
    known = KnownClasses.from_split(
        glyphs, glyphs.split("test").select(glyphs.split("test").names[:1])
    )
    monkeypatch.setattr(gan.stored, "seen", gan.stored.seen.merge(TrainingClassRecord(known)))
    result = dam.evaluate(shots=1, episodes=10, generator=gan, generated=4)
    assert result["classes"] == 17
    assert result["accuracy"] > 50


def test_sibling_tasks_stay_within_a_directory_that_is_large_enough():
    flat = make_split(list(make_patterns(9, 3)))
    names = tuple(f"{parent}/{index}" for index, parent in enumerate("aaabbcccc"))
    split = Split(flat.title, flat.images, names, flat.members)
    tasks = list(sample_same_superclass_tasks(split, TaskShape(3, 1, 2), 20, 0))
    assert {"".join(names[c][0] for c in task.classes) for task in tasks} == {"aaa", "ccc"}
    assert all(np.array_equal(task.support[:, 0] // 3, task.classes) for task in tasks)
    with pytest.raises(InputError, match="No directory"):
        next(sample_same_superclass_tasks(split, TaskShape(5, 1, 2), 1, 0))


def test_a_task_opens_only_under_the_weights_that_made_it(dam, dist, unseen, tmp_path):
    dam.adapt(unseen[:3, 0], range(3)).save(tmp_path / "task.npz")
    other = tfsgen.load(dam.path)
    assert other.keras and other.load_task(tmp_path / "task.npz").classes == (0, 1, 2)
    assert tfsgen.load(dist / "dam" / "onnx").load_task(tmp_path / "task.npz").classes == (0, 1, 2)
    bias = other.keras.get_named_weights()["generators/for_task/bias"]
    bias.assign(bias + 1e-5)  # Too little for its predictions to show.
    with pytest.raises(InputError, match="made with another model"):
        other.load_task(tmp_path / "task.npz")


def test_the_id_of_weights_ignores_their_names_order_and_type():
    first, second = np.float16([1.5, 2]), np.float16([[3]])
    same = compute_weights_id({"x": second.astype(np.float32), "y": first})
    assert (
        compute_weights_id({"a": first, "b": second})
        == same
        != compute_weights_id({"a": first, "b": -second})
    )
