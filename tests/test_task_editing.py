"""Adding and removing a task's classes, and sorting queries into directories."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tfsgen import InputError
from tfsgen.cli.main import run
from tfsgen.preprocessing.grids import save_png


def test_adding_embeds_only_the_new_images_also_after_saving(dam, unseen, tmp_path, monkeypatch):
    first = dam.adapt(np.concatenate(unseen[:3, :2]), "aabbcc")
    first.save(tmp_path / "task.npz")
    opened, before, counts = dam.load_task(tmp_path / "task.npz"), first.predict(unseen[:, 9]), []
    expected = dam.adapt(unseen[[0, 0, 2, 2, 0, 3], [0, 1, 0, 1, 2, 2]], "aaccad")
    with monkeypatch.context() as patch:
        embed = dam.embed_pixels
        patch.setattr(dam, "embed_pixels", lambda x: counts.append(len(x)) or embed(x))
        tasks = [x.add(unseen[[0, 3], 2], "ad").without("b") for x in (first, opened)]
    assert counts == [2, 2]
    for task in tasks:
        assert task.classes == ("a", "c", "d")
        assert_allclose(task.predict(unseen[:, 9]), expected.predict(unseen[:, 9]), atol=1e-4)
    assert np.array_equal(first.predict(unseen[:, 9]), before)
    for change, message in (
        (lambda: first.without("z"), "Unknown class 'z'"),
        (lambda: first.without("a", "b"), "from 2 to 1,024 classes"),
        (lambda: first.add(unseen[0, :1], [7]), "task's own type"),
    ):
        with pytest.raises(InputError, match=message):
            change()


def test_sorting_never_moves_overwrites_or_loses_a_file(dam, unseen, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = ["../up", "/root", "Cat"]
    dam.adapt(np.concatenate(unseen[:3, :8]), np.repeat(names, 8)).save("task.npz")
    for directory, shot in (("a", 0), ("b", 1), ("c", 1)):
        for way in range(3):
            save_png(Path("new", directory, f"{way}.png"), unseen[way, shot])
    save_png(existing := Path("new/sorted/Cat/2.png"), unseen[9, 0])
    before = {file: file.read_bytes() for file in Path("new").rglob("*.png")}
    command = f"classify --model={dam.path} --support=task.npz --query=new --sort_into=new/sorted"
    for copies in (9, 0):
        assert run(shlex.split(command)) == 0
        assert f"Wrote {copies} copies" in capsys.readouterr().err
    assert all(file.read_bytes() == content for file, content in before.items())
    created = [
        x for x in Path().rglob("*") if x.is_file() and x not in before and x.suffix != ".npz"
    ]
    assert sorted(x.read_bytes() for x in created) == sorted(
        x for k, x in before.items() if k != existing
    )
    assert {x.parent.as_posix() for x in created} == {
        f"new/sorted/{x}" for x in ("__/up", "_/root", "Cat")
    }


def test_unfamiliar_images_are_sorted_apart_and_never_into_the_examples(tmp_path, capsys):
    examples = Path(__file__).parents[1] / "examples"
    support = shutil.copytree(examples / "labelled", tmp_path / "labelled")
    shutil.rmtree(support / "fish")
    command = f"classify --model=dam-omniglot --support={support} --query={examples}/unlabelled"
    assert run(shlex.split(f"{command} --none_of_these --sort_into={tmp_path}/sorted")) == 0
    assert (tmp_path / "sorted/none_of_these/fish.png").exists()
    assert (tmp_path / "sorted/star/star.png").exists()
    assert run(shlex.split(f"{command} --sort_into={support}")) != 0
    assert "inside --support" in capsys.readouterr().err
