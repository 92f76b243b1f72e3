"""Copies of an image are grouped, so that they cannot inflate `evaluate --support`."""

import zipfile

import numpy as np
import pytest
from augmented_copies import AUGMENTATIONS, rotate_freely
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

import tfsgen
from tfsgen.data.sampler import normalize_rows
from tfsgen.evaluation.own_classes import collection
from tfsgen.evaluation.own_classes.duplicates import compute_sketch, group_duplicates


def make_texture(seed, resolution=10):
    pixels = np.random.default_rng(seed).integers(30, 200, (resolution, resolution, 3), np.uint8)
    return Image.fromarray(pixels).resize((96, 96), Image.Resampling.BICUBIC)


def compute_groups(images, labels=None, features=None):
    """By default the images are of one class, and no two have similar features."""
    thumbnails = np.stack([ImageOps.fit(image.convert("L"), (64, 64)) for image in images])
    sketches = np.stack([compute_sketch(thumbnail) for thumbnail in thumbnails])
    features = np.eye(len(images)) if features is None else features
    labels = np.zeros(len(images), int) if labels is None else np.array(labels)
    return group_duplicates(features, sketches, thumbnails, labels).tolist()


def save_image(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)


@pytest.fixture(scope="module")
def photo_model():
    return tfsgen.load("dam-cifar_fs")


@pytest.mark.parametrize("augment", AUGMENTATIONS)
def test_augmented_copies_are_grouped_with_their_original(augment):
    rng, originals = np.random.default_rng(0), [make_texture(seed) for seed in range(6)]
    copies = [augment(image, rng) for image in originals * 2]
    assert compute_groups(originals + copies) == [*range(6)] * 3


def test_all_eight_orientations_of_a_drawing_in_a_corner_are_one_group():
    drawing = Image.new("L", (96, 96), 255)
    ImageDraw.Draw(drawing).line([(2, 2), (20, 4), (4, 14)], 0, 2)
    assert compute_groups([drawing, *map(drawing.transpose, Image.Transpose)]) == [0] * 8


@pytest.mark.parametrize("transpose", Image.Transpose)
def test_classes_that_are_reorientations_of_each_other_stay_apart(transpose):
    """The signs are nearly symmetric, and a flip-invariant model gives both the same features."""
    sign = Image.new("L", (96, 96), 255)
    ImageDraw.Draw(sign).circle((47.5, 47.5), 40, 0)
    ImageDraw.Draw(sign).line([(52, 30), (66, 36), (56, 42)], 255, 3)
    images = [sign, sign.transpose(transpose), sign]
    assert compute_groups(images, labels=[0, 1, 2], features=np.ones((3, 4))) == [0, 1, 0]


def test_rendered_shapes_are_not_copies_of_each_other():
    rng, images = np.random.default_rng(0), [Image.new("L", (256, 256), 255) for _ in range(10)]
    for image in images:
        circle = (*rng.uniform(118, 138, 2), rng.uniform(70, 90))
        ImageDraw.Draw(image).regular_polygon(circle, 3, rng.uniform(0, 120), fill=0)
    assert compute_groups(images) == [*range(10)]


def test_images_from_a_fixed_camera_are_not_copies_of_each_other():
    rng, images = np.random.default_rng(0), [make_texture(0) for _ in range(20)]
    for index, image in enumerate(images):
        ImageDraw.Draw(image).circle((28 + index % 5 * 10, 33 + index // 5 * 10), 3, "black")
    features = normalize_rows(1 + 0.03 * rng.normal(size=(20, 400)))
    images[7], features[7] = images[3], features[3]
    assert (
        np.bincount(compute_groups(images, features=features)).tolist() == [1, 1, 1, 2] + [1] * 15
    )


@pytest.mark.parametrize("name", ["omniglot/images_evaluation.zip", "photos/aerial.zip"])
def test_distinct_real_images_are_not_grouped(real_data, name):
    with zipfile.ZipFile(real_data / name) as archive:
        files = sorted(file for file in archive.namelist() if not file.endswith("/"))[:60]
        images = [Image.open(archive.open(file)).copy() for file in files]
    labels = np.unique([file.split("/")[-2] for file in files], return_inverse=True)[1]
    assert compute_groups(images, labels) == [*range(60)]


@pytest.mark.parametrize("max_leave_one_out", [200, 5])
def test_copies_do_not_inflate_the_accuracy(photo_model, tmp_path, monkeypatch, max_leave_one_out):
    """The labels are random, so only a copy could reveal one."""
    monkeypatch.setattr(collection, "MAX_LEAVE_ONE_OUT", max_leave_one_out)
    rng = np.random.default_rng(0)
    for index in range(24):
        image, directory = make_texture(index, 5), tmp_path / f"class{index % 4}"
        save_image(image, directory / f"{index}.png")
        darker = ImageEnhance.Brightness(image).enhance(0.95).resize((70, 70))
        darker.save(directory / f"{index}.jpg", quality=95)
        ImageOps.mirror(image).save(directory / f"{index}_mirrored.png")
        rotate_freely(image, rng).save(directory / f"{index}_rotated.png")
    result = photo_model.evaluate(support=tmp_path)
    assert result["scored"] == 24
    assert [len(files) for files in result["duplicates"]] == [4] * 24
    assert result["accuracy"] < 55


def test_a_query_that_copies_an_example_is_not_scored(photo_model, tmp_path):
    rng, support, query = np.random.default_rng(0), tmp_path / "support", tmp_path / "query"
    for index, augment in enumerate(AUGMENTATIONS):
        image, name = make_texture(index), f"class{index % 2}/{index}.png"
        save_image(image, support / name)
        save_image(augment(image, rng), query / name)
    with pytest.raises(tfsgen.InputError, match="Every test image is a copy"):
        photo_model.evaluate(support=support, query=query)
    save_image(make_texture(99), query / "class0" / "new.png")
    assert photo_model.evaluate(support=support, query=query)["scored"] == 1
