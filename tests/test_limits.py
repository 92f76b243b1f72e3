"""Under a cap on memory: what is past a limit is refused, and what is below it fits."""

import subprocess
import sys
import textwrap
import zipfile

import pytest
from PIL import Image
from tiny import make_oversized_png

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA is Linux's")


def run_with_memory_limit(megabytes, code, directory):
    cap = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, ({megabytes} * 2**20,) * 2)"
    program = f"{cap}\nimport numpy as np, tfsgen\n{textwrap.dedent(code)}"
    return subprocess.run(
        [sys.executable, "-c", program], cwd=directory, capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "message"),
    [
        (
            "tfsgen.load('matchinggan-omniglot').generate('huge.png')",
            "more than 268,435,456 pixels",
        ),
        ("tfsgen.load('matchinggan-omniglot').generate(['huge.png'] * 1025)", "1 to 1,024 images"),
        ("tfsgen.load('dam-omniglot').adapt(['huge.png'] * 9999, range(9999))", "to 1,024 classes"),
        ("tfsgen.configure('dam', 'bomb.zip')", "unpacks to more than"),
    ],
)
def test_what_is_past_a_limit_is_refused(tmp_path, code, message):
    (tmp_path / "huge.png").write_bytes(make_oversized_png(17_000))
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w") as archive:
        archive.writestr("class/image.png", b"")
        archive.filelist[0].file_size = 2**40  # What its table of contents will claim.
    last_line = run_with_memory_limit(500, code, tmp_path).stderr.splitlines()[-1]
    assert "InputError" in last_line
    assert message in last_line


@pytest.mark.slow
def test_the_largest_transparent_image_needs_no_second_copy(tmp_path):
    with (tmp_path / "large.png").open("wb") as stream:
        Image.new("RGBA", (16_000, 16_000), (200, 0, 0, 128)).save(stream, "PNG", compress_level=1)
    code = "print(tfsgen.load('dam-fc100').embed(['large.png'] * 2).shape)"
    finished = run_with_memory_limit(1500, code, tmp_path)
    assert finished.stdout.strip() == "(2, 640)", finished.stderr
    last_line = run_with_memory_limit(500, code, tmp_path).stderr.splitlines()[-1]
    assert "InputError: There is not enough memory to decode large.png" in last_line


@pytest.mark.slow
def test_one_large_class_among_a_thousand_small_ones_fits(tmp_path):
    code = """
        labels = [*range(1000), *[0] * 500]
        images = np.random.default_rng(0).integers(256, size=(len(labels), 32, 32, 3), dtype="u1")
        print(tfsgen.load("dam-fc100").adapt(images, labels).predict(images[:50]).shape)
    """
    finished = run_with_memory_limit(1500, code, tmp_path)
    assert finished.stdout.strip() == "(50, 1000)", finished.stderr


@pytest.mark.slow
def test_a_thousand_classes_of_twenty_fit_in_a_gigabyte(tmp_path, ready):
    ready("dinov2-small")
    code = """
        model, rng = tfsgen.load("dinov2-small"), np.random.default_rng(0)
        centres = rng.standard_normal((1000, 3072), "f4") * 0.7
        groups = [x + 0.7 * rng.standard_normal((20, 3072), "f4") for x in centres]
        print((model.adapt_groups(groups).predict_features(centres).argmax(1) == range(1000)).sum())
    """
    finished = run_with_memory_limit(1024, code, tmp_path)
    assert finished.stdout.strip() == "1000", finished.stderr
