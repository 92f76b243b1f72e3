"""Whole evaluations, and their reports."""

import base64
import io
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import make_patterns, make_tiny_fields, write_classes

import tfsgen
from tfsgen import InputError
from tfsgen.evaluation.generation import config, context, evaluate
from tfsgen.evaluation.target import open_samples_target
from tfsgen.layers.stateful import BatchNorm


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.images, self.text = set(), {}, ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        assert "href" not in attributes
        if "src" in attributes:
            data = base64.b64decode(
                attributes["src"].removeprefix("data:image/png;base64,"), validate=True
            )
            self.images[attributes["alt"]] = Image.open(io.BytesIO(data))

    def handle_data(self, data):
        self.text += data + "\n"


def test_a_classifiers_report(dam, tmp_path, monkeypatch):
    embedded, engine = [], dam.stored.engine

    class RecordingEngine(type(engine)):
        def __call__(self, signature, /, **inputs):
            embedded.extend(image.tobytes() for image in inputs.get("images", ()))
            return super().__call__(signature, **inputs)

    monkeypatch.setattr(engine, "__class__", RecordingEngine)
    result = dam.evaluate(episodes=60, report=tmp_path / "report.html")
    assert 0 < len(embedded) == len(set(embedded))
    one, five = result["tasks"]
    assert (one["shots"], five["shots"], result["accuracy"]) == (1, 5, one["accuracy"])
    assert 60 < one["accuracy"] < five["accuracy"] <= 100
    assert 0 < result["ci95"] < 5
    assert "20-way task needs 20 classes" in result["notes"][0]
    confusion = result["confusion"]
    assert sum(sum(row.values()) for row in confusion.values()) == 60 * 5 * 15
    correct_count = sum(row.get(name, 0) for name, row in confusion.items())
    assert 100 * correct_count / (60 * 5 * 15) == pytest.approx(result["accuracy"])
    for name, row in confusion.items():
        accuracy = 100 * row.get(name, 0) / sum(row.values())
        assert result["per_class"][name]["accuracy"] == pytest.approx(accuracy)
    assert "5-way 5-shot" in str(result)
    page = Page(tmp_path / "report.html")
    assert {"Calibration", "Confusion"} <= page.images.keys()
    assert f"{result['accuracy']:.2f} ± {result['ci95']:.2f}" in page.text


@pytest.mark.slow
def test_a_report_plots_sampled_weights(tmp_path):
    run = Path(__file__).parent / "stored" / "v2" / "dam"
    tfsgen.load(run).evaluate("glyphs", shots=1, episodes=3, report=tmp_path / "report.html")
    assert "Generated weights" in Page(tmp_path / "report.html").images


def test_episodes_follow_the_seed(dam):
    scores = [dam.evaluate(shots=2, episodes=20, seed=seed)["accuracy"] for seed in (0, 0, 1)]
    assert scores[0] == scores[1] != scores[2]


@pytest.mark.slow
def test_20_way_on_another_dataset_with_markup_in_class_names(dam, tmp_path):
    write_classes(tmp_path / "data" / "test", make_patterns(20, 6), "<script>$\\frac$&")
    write_classes(tmp_path / "data" / "train", make_patterns(6, 2))
    result = dam.evaluate(tmp_path / "data", episodes=5, report=tmp_path / "report.html")
    assert [(t["ways"], t["shots"]) for t in result["tasks"]] == [(5, 1), (5, 5), (20, 1), (20, 5)]
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert "<script>$\\frac$&" in page.text


@pytest.mark.slow
def test_classes_that_a_model_trained_on_are_never_tested(tmp_path):
    directory = write_classes(tmp_path / "pets", make_patterns(8, 4))
    model = tfsgen.train(
        "protonet",
        directory,
        tmp_path / "run",
        preset="quick",
        steps=2,
        **make_tiny_fields("protonet", "quick"),
    )
    split = model.stored.run.read_split()
    write_classes(directory, make_patterns(30, 4), "added")
    assert sorted(model.evaluate(episodes=20)["per_class"]) == sorted(split["test"])

    resplit = tmp_path / "renamed"
    for name in split["train"][:2] + split["test"]:
        shutil.copytree(directory / name, resplit / "test" / f"new name of {name}")
    write_classes(resplit / "train", make_patterns(8, 2, seed=1), "other")
    result = model.evaluate(resplit, episodes=20)
    assert result["classes"] == 2
    assert "Left out 2 classes" in result["notes"][0]
    for name in split["validation"]:
        shutil.copytree(directory / name, resplit / "test" / f"other name of {name}")
    result = model.evaluate(resplit, episodes=20)
    assert result["classes"] == 2
    assert "a model validated on them" in result["notes"][1]
    with pytest.raises(InputError, match="Unknown split 'train'"):
        model.evaluate(split="train")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_benchmarks_training_classes_are_known_as_a_renamed_directory(
    dam, glyphs, tmp_path, suffix
):
    for index, split in enumerate([glyphs.split("train")] * 4 + [glyphs.split("test")] * 3):
        (directory := tmp_path / "test" / f"mine{index}").mkdir(parents=True)
        for row in split.members[index][:12]:
            Image.fromarray(split.images[row, ..., 0]).save(
                directory / f"{row}.{suffix}", quality=95
            )
    write_classes(tmp_path / "train", make_patterns(6, 2))
    assert sorted(dam.evaluate(tmp_path, episodes=20)["per_class"]) == [
        f"mine{x}" for x in (4, 5, 6)
    ]


def test_the_classic_control_is_tuned_again_for_another_number_of_samples(glyphs, monkeypatch):
    monkeypatch.setattr(
        context.EvaluationContext, "_tune_strength", lambda self, *_: self.config.generated
    )
    configs = (config.EvaluationConfig(generated=count) for count in (3, 7))
    assert [context.EvaluationContext(glyphs, None, x, None).classic.strength for x in configs] == [
        3,
        7,
    ]


@pytest.mark.slow
@pytest.mark.usefixtures("inception_weights")
def test_a_generators_report_has_every_protocol_beside_the_controls(gan, tmp_path, monkeypatch):
    monkeypatch.setattr(context, "RESNET_STEPS", 5)
    monkeypatch.setattr(BatchNorm, "MOMENTUM", 0.5)  # So that a few steps settle its statistics.
    monkeypatch.setattr(evaluate, "FEW_SHOT_EPISODES", 2)
    monkeypatch.setattr(
        config,
        "_FULL_CONFIG",
        config.EvaluationConfig(config.PROTOCOLS[:5], sizes=(5, 40), generated=32),
    )
    result = gan.evaluate(
        full=True, classes=5, repeats=2, samples=8, resolution=75, report=tmp_path / "report.html"
    )
    controls = {"copies", "mixup", "classic", "generated"}
    assert result["judge"].keys() == result["inception"].keys() == controls | {"real"}
    for protocol in ("low_data", "low_data_resnet", "few_shot"):
        assert result[protocol].keys() == controls | {"none", "generated + classic"}
        for row in result[protocol].values():
            (cell,) = row.values()
            assert len(cell["values"]) == 2
            assert cell["mean"] == pytest.approx(np.mean(cell["values"]))
            assert cell["mean"] > 30, (protocol, result[protocol])
    assert [note[:18] for note in result["notes"]] == ["No low-data figure", "No 10-way 5-shot f"]
    page = Page(tmp_path / "report.html")
    assert page.images.keys() == {"Generated", "Classic", "Mixup"}
    assert all(
        word in page.text for word in ("KID", "Novelty", "ResNet-18", "inception_v3.tv_in1k")
    )


@pytest.mark.slow
def test_another_generators_directory_is_scored_like_a_row(tmp_path):
    """The other generator copies its inputs, so it must score exactly as the control does."""
    evaluate.save_inputs(
        open_samples_target("", "glyphs", "test", None), tmp_path / "inputs", classes=5
    )
    for file in (tmp_path / "inputs").glob("*/*.png"):
        (tmp_path / "theirs" / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "theirs" / file.parent.name / f"sample{file.stem[-1]}.png")
    result = tfsgen.evaluate_samples(
        tmp_path / "theirs", "glyphs", protocols="judge,low_data", repeats=1
    )
    assert result["classes"] == 5
    assert result["judge"]["generated"].pop("pixel_identity")["mean"] > 0
    assert result["judge"]["generated"] == result["judge"]["copies"]
    assert result["low_data"]["generated"] == result["low_data"]["copies"]
    shutil.move(next((tmp_path / "theirs").iterdir()), tmp_path / "theirs" / "zebra")
    with pytest.raises(InputError, match="zebra is not a class of this split"):
        tfsgen.evaluate_samples(tmp_path / "theirs", "glyphs")
