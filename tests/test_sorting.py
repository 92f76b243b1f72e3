"""Where `classify --sort_into` and `generate` put files, and the commands that they suggest."""

import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfsgen.cli.main import run
from tfsgen.utils.paths import make_label_paths

EXAMPLES = Path(__file__).parents[1] / "examples"
SORT = "classify --model=dam-omniglot --support=labelled"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES / "labelled", "labelled")
    shutil.copytree(EXAMPLES / "unlabelled", "library/inbox")


def run_command(capsys, line):
    assert run(shlex.split(line)) == 0
    return capsys.readouterr().err


def list_sorted(directory):
    files = Path(directory).rglob("*")
    return sorted(x.relative_to(directory).as_posix() for x in files if x.is_file())


def list_expected():
    return sorted(f"{x.stem}/{x.name}" for x in (EXAMPLES / "unlabelled").iterdir())


@pytest.mark.parametrize("query", ["library/inbox", "library", "library/inbox,labelled/star/1.png"])
def test_queries_inside_the_output_directory_are_sorted_once(capsys, query):
    for _ in range(2):
        run_command(capsys, f"{SORT} --query={query} --sort_into=library")
        copies = [x for x in list_sorted("library") if not x.startswith(("inbox", "star/1"))]
        assert copies == list_expected()


def test_an_interrupted_run_leaves_no_partial_copy(capsys, monkeypatch):
    line = f"{SORT} --query=library/inbox --sort_into=sorted"

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt)
        assert run(shlex.split(line)) != 0
    assert list(Path("sorted").rglob("*.png")) == []
    Path("sorted/fish").mkdir()
    Path("sorted/fish/fish.png").touch()
    run_command(capsys, line)
    assert list_sorted("sorted") == list_expected()
    assert Path("sorted/fish/fish.png").read_bytes() == Path("library/inbox/fish.png").read_bytes()


def test_sorting_with_other_examples_puts_no_image_in_two_classes(capsys):
    line = f"{SORT} --query=library/inbox --sort_into=sorted"
    run_command(capsys, line)
    Path("labelled/fish").rename("labelled/trout")
    assert "sorted/fish/fish.png is now predicted as trout" in run_command(capsys, line)
    assert list_sorted("sorted") == list_expected()


def test_a_link_that_loops_does_not_stop_the_other_queries(capsys):
    Path("library/inbox/loop.png").symlink_to("loop.png")
    assert run(shlex.split(f"{SORT} --query=library/inbox --sort_into=sorted")) == 1
    assert "loop.png" in capsys.readouterr().err
    assert list_sorted("sorted") == list_expected()


def test_generate_keeps_any_label_inside_its_output_directory(capsys):
    Path("labels.csv").write_text("labelled/fish/1.png,..\nlabelled/star/1.png,/a/b")
    run_command(capsys, "generate --images=labels.csv --count=1 --out=out/inner")
    assert {Path(x).parent.as_posix() for x in list_sorted("out")} == {"inner/__", "inner/__a__b"}


def test_the_next_generate_command_repeats_the_inputs_and_the_size(capsys):
    images = "--images=labelled/fish/1.png --images=labelled/fish/2.png"
    messages = run_command(capsys, f"generate {images} --size=32 --count=1")
    assert f"{images} --count=1 --size=32 --out=generated --seed=1\n" in messages


@given(st.lists(st.text("./\\: aA\0é", max_size=5) | st.just("é" * 300), max_size=6), st.booleans())
def test_label_paths_are_distinct_and_stay_inside(labels, nested):
    paths = make_label_paths(labels, nested)
    assert len({path.casefold() for path in paths}) == len(labels)
    for part in (part for path in paths for part in path.split("/")):
        assert part.strip(". ") == part != ""
        assert not {"\\", ":", "\0"} & set(part)
        assert len(part.encode()) <= 255
