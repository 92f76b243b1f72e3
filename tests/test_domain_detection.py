"""`generate` and `train` tell drawings from photos by one test."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import simulated_images
from degraded import KINDS
from matplotlib import cbook
from PIL import Image
from scipy import ndimage

import tfsgen
from tfsgen.cli.main import run
from tfsgen.preprocessing import stroke_statistics
from tfsgen.preprocessing.domain_detection import is_drawing_set

EXAMPLES = Path(__file__).parents[1] / "examples" / "labelled"


def simulate_class(simulate, images, label):
    """The seeds differ from those that the classifier was fitted with."""
    make_rng = np.random.default_rng
    return [simulate(x, make_rng(label), make_rng([label, i + 1])) for i, x in enumerate(images)]


@pytest.fixture(scope="module")
def drawings():
    """Three grey images of each class, at Omniglot's size."""
    return [
        [Image.open(file).convert("L").resize((105, 105)) for file in sorted(path.iterdir())[:3]]
        for path in sorted(EXAMPLES.iterdir())
    ]


@pytest.fixture(scope="module")
def photos():
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    return [photo.crop((x, x, x + 300, x + 300)) for x in (50, 120, 200)]


@pytest.mark.parametrize("degrade", KINDS)
def test_degraded_drawings_are_drawings(drawings, degrade):
    rng = np.random.default_rng(0)
    assert is_drawing_set([degrade(np.asarray(image), rng) for image in drawings[1]])


@pytest.mark.parametrize("name", ["colored_pen", "transparent", "chalk", "tight_crop", "doodle"])
def test_other_inks_and_framings_are_drawings(drawings, name):
    simulate = getattr(simulated_images, f"simulate_{name}")
    for label, images in enumerate(drawings):
        assert is_drawing_set(simulate_class(simulate, images, label))


@pytest.mark.parametrize("name", ["product", "surface", "texture"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_products_on_white_and_grey_surfaces_are_photos(photos, name, mode):
    simulate = getattr(simulated_images, f"simulate_{name}")
    for label in range(8):
        assert not is_drawing_set(
            [x.convert(mode) for x in simulate_class(simulate, photos, label)]
        )


@pytest.mark.slow
def test_traffic_signs_are_photos(real_data):
    with zipfile.ZipFile(real_data / "photos" / "signs.zip") as archive:
        for label in range(43):
            files = [f"train/{label:02d}/{index:02d}.jpg" for index in range(1, 20, 4)]
            assert not is_drawing_set([Image.open(archive.open(file)) for file in files]), label


def test_blank_and_unreadable_images_are_not_drawings(drawings, tmp_path):
    (damaged := tmp_path / "damaged.png").write_bytes(b"not an image")
    assert not is_drawing_set([])
    assert not is_drawing_set([damaged])
    assert not is_drawing_set([Image.new("L", (50, 50), level) for level in (0, 128, 255)])
    assert is_drawing_set([damaged, drawings[0][0]])


@pytest.mark.parametrize("radius", [1, 5, 24])
def test_dilation_matches_scipy(radius):
    image = np.random.default_rng(0).integers(256, size=(60, 70), dtype=np.uint8)
    expected = ndimage.maximum_filter(image, 2 * radius + 1, mode="nearest")
    assert np.array_equal(stroke_statistics._dilate(image, radius), expected)


@pytest.mark.parametrize(("name", "design"), [("surface", "splicing"), ("colored_pen", "morphing")])
def test_train_chooses_its_architecture_by_the_same_test(drawings, tmp_path, name, design):
    simulate = getattr(simulated_images, f"simulate_{name}")
    for label, images in enumerate(drawings * 2):
        (directory := tmp_path / f"class{label}").mkdir()
        for index, image in enumerate(simulate_class(simulate, images * 2, label)):
            image.save(directory / f"{index}.png")
    assert tfsgen.configure("matchinggan", tmp_path).design == design


def test_generate_never_refuses_its_own_choice(drawings, tmp_path, capsys):
    """The set is one of drawings, but the drawing model would reject its last image."""
    (inputs := tmp_path / "inputs").mkdir()
    images = [*drawings[0], *drawings[1], Image.new("L", (105, 105), 255)]
    for index, image in enumerate(images):
        image.save(inputs / f"{index}.png")
    assert is_drawing_set(images)
    assert run(["generate", f"--images={inputs}", f"--out={tmp_path}/out", "--count=2"]) == 0
    assert "Using matchinggan-photos" in capsys.readouterr().err
