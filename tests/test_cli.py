"""The commands, from the command line."""

import csv
import errno
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tfsgen.cli.main import VERBS, run

BIN = Path(__file__).parents[1] / "bin"


def run_command(capsys, line):
    status = run(shlex.split(line))
    return status, *capsys.readouterr()


def test_help_does_not_import_tensorflow():
    code = (
        "import sys; from tfsgen.cli.main import VERBS, run\n"
        "assert not any(run([verb, '--help']) for verb in VERBS) and not run([])\n"
        "assert not {'tensorflow', 'numpy'} & sys.modules.keys()"
    )
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "--run_dir" in finished.stdout
    assert all((BIN / verb).exists() for verb in VERBS)


def test_json_is_alone_on_stdout_and_stderr_has_no_noise(dam, task_directory):
    arguments = [f"--model={dam.path}", "--support=labelled", "--query=unlabelled", "--json"]
    finished = subprocess.run(
        [sys.executable, "-m", "tfsgen", "classify", *arguments],
        cwd=task_directory,
        capture_output=True,
        text=True,
    )
    predictions = json.loads(finished.stdout)
    assert [prediction.keys() for prediction in predictions] == [
        {"file", "label", "probability"}
    ] * 12
    assert sum(Path(a["file"]).name.startswith(a["label"]) for a in predictions) >= 9
    assert finished.stderr.splitlines() == [
        f"Next: tfsgen export --model={dam.path} --support=labelled"
    ]


def test_train_then_evaluate(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "train --method=protonet --dataset=glyphs --preset=paper --steps=2 --ways=3 --shots=2"
    small = "--set=widths=4,4 --set=residual_blocks=0,0 --set=validation_episodes=5"
    status, _, err = run_command(capsys, f"{line} {small}")
    assert status == 0
    assert err.endswith("Next: tfsgen evaluate --model=runs/protonet-glyphs-paper\n")
    status, out, _ = run_command(
        capsys, "evaluate --model=runs/protonet-glyphs-paper --episodes=9 --json"
    )
    result = json.loads(out)
    assert (status, result["shots"], result["episodes"]) == (0, 2, 9)
    assert result["accuracy"] > result["ci95"] > 0
    assert Path(result["report"]).is_file()


def test_a_dry_run_prints_the_config_split_and_device_and_writes_nothing(
    capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    line = "train --method=dam --dataset=glyphs --steps=50 --dry_run"
    described = json.loads(run_command(capsys, f"{line} --json")[1])
    assert (described["config"]["steps"], described["phases"]) == (
        50,
        {"pretrain": 47, "episodes": 3},
    )
    assert described["split"]["test"]["classes"] == 18
    assert described["device"]["type"] in ("CPU", "GPU")
    assert "  train: 81 classes, 3240 images\n" in run_command(capsys, line)[1]
    assert (
        run_command(
            capsys, "evaluate --model=dam-omniglot --dataset=glyphs --shots=1 --episodes=3"
        )[0]
        == 0
    )
    assert not list(tmp_path.iterdir())


def test_bad_queries_are_named_and_the_others_classified(capsys, dam, task_directory, tmp_path):
    queries = shutil.copytree(task_directory / "unlabelled", tmp_path / "queries")
    (queries / "bee.png").write_text("not an image")
    (queries / "drawing.svg").write_text("<svg/>")
    Image.new("L", (300, 200), 250).save(queries / "blank.png")
    line = f"classify --model={dam.path} --support={task_directory}/labelled --json --query="
    status, out, err = run_command(
        capsys, f"{line}{queries} --out={tmp_path}/a.json --sheet={tmp_path}/a.html"
    )
    clean = json.loads(run_command(capsys, f"{line}{task_directory}/unlabelled")[1])
    assert status == 1
    assert [x["label"] for x in json.loads(out)] == [x["label"] for x in clean]
    assert json.loads((tmp_path / "a.json").read_text()) == json.loads(out)
    assert all(
        name in err for name in ("3 of 15", "bee.png", "drawing.svg", "blank.png: it is blank")
    )


def test_a_second_support_or_images_joins_the_first(capsys, dam, gan, task_directory, tmp_path):
    for part, names in (("one", ["ant", "bee"]), ("two", ["cat", "dog"])):
        for name in names:
            shutil.copytree(task_directory / "labelled" / name, tmp_path / part / name)
    (tmp_path / "one/dog").mkdir()
    shutil.move(tmp_path / "two/dog/0.png", tmp_path / "one/dog")
    line = f"classify --model={dam.path} --query={task_directory}/unlabelled"
    expected = run_command(capsys, f"{line} --support={task_directory}/labelled")[1]
    assert (
        run_command(capsys, f"{line} --support={tmp_path}/one --support={tmp_path}/two")[1]
        == expected
    )
    line = f"generate --model={gan.path} --images={tmp_path}/one --images={tmp_path}/two --count=1"
    run_command(capsys, f"{line} --out={tmp_path}/more")
    assert [len([*x.iterdir()]) for x in sorted((tmp_path / "more").iterdir())] == [4, 5, 6, 7]


@pytest.mark.parametrize("flag", ["out=a.csv", "out=a.json", "sheet=a.html", "save_task=a.npz"])
def test_only_its_own_output_is_replaced_and_it_says_so(
    capsys, dam, task_directory, tmp_path, monkeypatch, flag
):
    monkeypatch.chdir(tmp_path)
    line = f"classify --model={dam.path} --support={task_directory}/labelled"
    line += f" --query={task_directory} --{flag}"
    assert "Replaced" not in run_command(capsys, line)[2]
    assert "Replaced a." in run_command(capsys, line)[2]
    (file := Path(flag.split("=")[1])).write_text('["my,own"]')
    status, _, err = run_command(capsys, line)
    assert (status, file.read_text(), "would be overwritten" in err) == (1, '["my,own"]', True)


def test_a_cache_or_a_disk_that_cannot_be_written_gets_a_message(
    capsys, gan, task_directory, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TFSGEN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert (
        "set TFSGEN_CACHE_DIR"
        in run_command(capsys, "train --method=dam --dataset=glyphs --dry_run")[2]
    )

    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    line = f"generate --model={gan.path} --images={task_directory}/unlabelled --out={tmp_path}/more"
    assert f"Cannot write in {tmp_path}/more: No space left" in run_command(capsys, line)[2]
    assert not list((tmp_path / "more").iterdir())


def test_generate_writes_what_the_api_returns_and_replaces_nothing(
    capsys, gan, task_directory, tmp_path
):
    labelled = task_directory / "labelled"
    line = f"generate --model={gan.path} --count=5 --seed=2 --out={tmp_path} --json"
    line += f" --images={labelled}"
    files = json.loads(run_command(capsys, f"{line}/ant")[1])
    run_command(capsys, f"{line}/bee")
    assert len(list(tmp_path.iterdir())) == 10
    written = np.stack([Image.open(file) for file in files])[..., None]
    assert np.array_equal(written, gan.generate(labelled / "ant", 5, seed=2))


def test_generate_enlarges_class_directories_for_keras(capsys, gan, task_directory, tmp_path):
    import keras

    line = f"generate --model={gan.path} --images={task_directory}/labelled --count=4"
    assert run_command(capsys, f"{line} --out={tmp_path}/more --grid={tmp_path}/grid.png")[0] == 0
    dataset = keras.utils.image_dataset_from_directory(tmp_path / "more", image_size=(28, 28))
    assert dataset.class_names == ["ant", "bee", "cat", "dog"]
    names = [Path(path).name.split("_")[0] for path in dataset.file_paths]
    assert (names.count("real"), names.count("generated")) == (3 + 4 + 5 + 6, 16)
    assert (tmp_path / "grid.png").exists()


def test_the_api_enlarges_class_directories_as_a_dataset(gan, task_directory):
    dataset = gan.enlarge(task_directory / "labelled", count=4, seed=1)
    images, labels = next(dataset.batch(100).as_numpy_iterator())
    assert dataset.class_names == ["ant", "bee", "cat", "dog"]
    assert np.bincount(labels).tolist() == [7, 8, 9, 10]
    assert labels.tolist() != sorted(labels)
    bees = gan.generate(task_directory / "labelled" / "bee", 4, seed=1)
    assert set(map(bytes, bees)) <= set(map(bytes, images[labels == 1]))


def test_classify_keeps_names_as_text_and_reopens_a_task(
    capsys, dam, task_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(task_directory / "labelled", "labelled")
    Path("labelled/ant").rename("labelled/=1+1,<b>蟻")
    shutil.copytree(task_directory / "unlabelled", "@home")
    line = f"classify --model={dam.path} --query=@home --json"
    first = run_command(
        capsys, f"{line} --support=labelled --out=a.csv --sheet=a.html --save_task=a.npz"
    )[1]
    with Path("a.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    assert (len(rows), rows[0]["file"]) == (12, "'@home/ant0.png")
    assert "'=1+1,<b>蟻" in {row["label"] for row in rows}
    assert "=1+1,&lt;b&gt;蟻" in Path("a.html").read_text()
    assert "<b>" not in Path("a.html").read_text()
    shutil.rmtree("labelled")
    assert run_command(capsys, f"{line} --support=a.npz --out=b.json")[1] == first
    assert json.loads(Path("b.json").read_text()) == json.loads(first)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean train?"),
        ("train --dataset=glyphs", "Choose a method"),
        ("train --method=dam", "--dataset is needed"),
        ("train --method=dma --dataset=glyphs", "Unknown method 'dma'. Did you mean dam?"),
        (
            "train --method=dam --dataset=glyphs --preset=fast",
            "Choose from: default, quick, memory, paper",
        ),
        ("train --method=dam --dataset=nowhere/", "Unknown dataset 'nowhere/'"),
        ("train --method=dam --dataset=glyphs --stepz=3", "Did you mean: steps"),
        ("train --method=dam --dataset=glyphs --steps=many", "--steps=many"),
        (
            "train --method=dam --dataset=glyphs --steps=0",
            "steps must be an integer of at least 1",
        ),
        ("train --method=dam --dataset=glyphs --set=widht=3", "Did you mean widths?"),
        ("train --method=dam --dataset=glyphs --set=attention=true", "belongs to the paper preset"),
        ("train --method=dam --dataset=glyphs --preset=paper --set=memory=9", "--preset=default"),
        ("train --method=dam --dataset=glyphs --set=task_code=mean", "No preset has the field"),
        ("train --init=dam-omniglot --dataset=glyphs --set=metric=matching", "paper preset"),
        ("train --method=dam --dataset=glyphs --set=mirror=maybe", "Choose from: true, false"),
        ("train --method=dam --dataset=glyphs --set=learning_rate=nan", "learning_rate must be"),
        ("train --method=dam --dataset=glyphs --set=steps", "field=value"),
        ("train --method=dam --dataset=glyphs --ways=200", "200-way task needs 200 classes"),
        ("train --method=matchinggan --dataset=glyphs --ways=3", "Unknown config field 'ways'"),
        ("train --method=dam --dataset=task/labelled", "a classifier needs"),
        ("train --method=dam glyphs", "Unexpected argument 'glyphs'"),
        ("evaluate", "Give one of --model"),
        ("evaluate --model=nowhere", "The model nowhere does not exist"),
        ("evaluate --model={dam} --shots=40", "needs 41 images of each class"),
        ("evaluate --model={dam} --episodes=0", "episodes must be at least 1"),
        ("evaluate --model={dam} --full", "--full is for a generator"),
        ("evaluate --model={gan} --protocols=fdi", "Unknown protocol 'fdi'"),
        ("export --model={dam} --format=coreml", "Unknown format 'coreml'"),
        ("generate --model={dam} --images=task/unlabelled", "is a classifier, not a generator"),
        (
            "generate --model={gan} --images=task/labelled --out=task/labelled/more",
            "inside --images",
        ),
        (
            "generate --model={gan} --images=task/unlabelled --grid=task/unlabelled/ant0.png",
            "overwritten",
        ),
        (
            "generate --model={gan} --images=task/labelled/ant --images=task/labelled/bee",
            "one class or several",
        ),
        (
            "generate --model={gan} --images=task/labelled --images=task/unlabelled",
            "one class or several",
        ),
        (
            "classify --model={dam} --support=task --query=task/unlabelled",
            "queries are inside --support",
        ),
        (
            "classify --model={dam} --support=a --query=b --save_task={dam}/graphs.npz",
            "overwritten",
        ),
        (
            "classify --model={dam} --support=a --query=b --out={dam}/split.json",
            "overwritten",
        ),
        ("generate --model={gan} --images=broken.png", "Cannot read the image broken.png"),
        ("generate --model={gan} --images=task/unlabelled --out=broken.png", "broken.png"),
        ("generate --model={gan} --images=task/unlabelled --seed=99999999999", "seed must be"),
        (
            "classify --model={dam} --support=task/unlabelled --query=task",
            "not in a class directory",
        ),
        ("classify --model={dam} --support=task/labelled --query=broken.png", "broken.png"),
        ("classify --model={dam} --support=a --query=b --out=broken.png", "must end in .csv"),
        ("classify --model={dam} --support={dam}/weights.npz --query=task", "is not a task"),
        ("export --model={dam} --quantize=int4", "Unknown quantize 'int4'"),
        ("export --model={dam} --format=onnx --quantize=int8", "applies only to TFLite"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(
    capsys, dam, gan, task_directory, tmp_path, monkeypatch, line, message
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(task_directory, "task")
    Path("broken.png").write_text("not an image")
    before = set(tmp_path.rglob("*"))
    capsys.readouterr()
    status, out, err = run_command(capsys, line.format(dam=dam.path, gan=gan.path))
    assert status != 0
    assert out == ""
    assert message in err
    assert len(err.splitlines()) == 1
    assert set(tmp_path.rglob("*")) == before
