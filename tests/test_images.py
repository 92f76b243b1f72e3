"""Files as people really save them give the pixels of a clean one."""

import math
import shutil
import subprocess
import sys
from dataclasses import replace

import image_encodings
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from PIL import Image, ImageOps
from tiny import make_oversized_png, make_photo

import tfsgen
from tfsgen import InputError
from tfsgen.data.catalog import load_dataset
from tfsgen.data.inputs import list_examples
from tfsgen.data.reader import list_image_files, read_classes
from tfsgen.preprocessing import loading
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.utils import noise

COLOUR, GREY = ImageSpec(16, 3), ImageSpec(16, 1, "pad")
PHOTO = make_photo()


def preprocess(source, spec):
    return preprocess_images([source], spec)[0]


def assert_same(source, clean, spec=COLOUR, levels=0):
    assert_allclose(preprocess(source, spec).astype(int), preprocess(clean, spec), atol=levels)


@pytest.mark.parametrize(
    ("name", "format", "mode", "levels"),
    [
        ("a.png", "PNG", "RGB", 0),
        ("a.PNG", "PNG", "RGBA", 0),
        ("really-png.jpg", "PNG", "RGB", 0),
        ("no extension", "PNG", "RGB", 0),
        ("фото 猫.bmp", "BMP", "RGB", 0),
        ("a.tif", "TIFF", "RGB", 0),
        ("cmyk.tif", "TIFF", "CMYK", 0),
        ("a.JPG", "JPEG", "RGB", 4),
        ("cmyk.jpg", "JPEG", "CMYK", 4),
        ("a.webp", "WEBP", "RGB", 4),
        ("a.HEIC", "HEIF", "RGB", 4),
        ("a.jp2", "JPEG2000", "RGB", 0),
        ("a.gif", "GIF", "P", 0),
        ("palette.png", "PNG", "P", 0),
    ],
)
def test_formats_and_modes(tmp_path, name, format, mode, levels):
    saved = PHOTO.convert(mode)
    saved.save(tmp_path / name, format, **({"quality": 95} if levels else {}))
    (file,) = list_image_files(tmp_path)
    assert_same(file, saved.convert("RGB") if mode == "P" else PHOTO, levels=levels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "heic"])
def test_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    options = {} if suffix == "tiff" else {"quality": 95}
    PHOTO.rotate(90, expand=True).save(tmp_path / f"a.{suffix}", exif=exif.tobytes(), **options)
    assert_same(tmp_path / f"a.{suffix}", PHOTO, levels=4)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_16_bit_grey(tmp_path, suffix):
    grey = PHOTO.convert("L")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / f"a.{suffix}")
    assert_same(tmp_path / f"a.{suffix}", grey, GREY)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_ink_on_a_transparent_canvas_is_ink_on_white(tmp_path, mode):
    ink = np.eye(32, dtype=np.uint8) * 255
    canvas = Image.fromarray(np.dstack([np.zeros((32, 32, 3), np.uint8), ink]))
    canvas.convert(mode).save(tmp_path / "a.png")
    assert_same(tmp_path / "a.png", 255 - ink, GREY)


def test_arrays_of_every_usual_type():
    pixels = np.asarray(PHOTO)
    for array in (pixels / 255, (pixels / 255).astype(np.float16), pixels.astype(np.int64)):
        assert_same(array, PHOTO)
    assert_same(pixels.astype(np.float32), PHOTO)
    assert_same(pixels.transpose(2, 0, 1), PHOTO)
    assert_same(pixels[..., 0], pixels[..., :1], GREY)
    assert_same((pixels > 127).astype(np.uint8), pixels > 127)
    batch = np.stack([preprocess(PHOTO, COLOUR) > 127] * 2)
    assert np.array_equal(preprocess_images(batch.astype(np.uint8), COLOUR), 255 * batch)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("uint16", 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        *(("int32", white) for white in (255, 4095, 65535, 2**31 - 1)),
        *(
            ("uint32", 2**32 - 1),
            ("int16", 4095),
            ("int16", 32767),
            ("float32", 255),
            ("float32", 1),
        ),
    ],
)
def test_a_tiff_of_any_depth(tmp_path, dtype, white):
    grey = np.asarray(ImageOps.autocontrast(PHOTO.convert("L")))
    values = grey / 255 * white
    image_encodings.write_tiff(
        tmp_path / "a.tif", (values if "f" in dtype else values.round()).astype(dtype)
    )
    assert_same(tmp_path / "a.tif", grey, GREY, levels=1)


def test_every_saved_form_gives_the_clean_image(tmp_path):
    for file, clean in image_encodings.write_encodings(tmp_path):
        assert_allclose(
            preprocess(file, COLOUR).astype(int),
            preprocess(clean, COLOUR),
            atol=5,
            err_msg=file.name,
        )


def test_stored_models_keep_their_literal_levels(tmp_path):
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save(tmp_path / "a.png")
    assert preprocess(tmp_path / "a.png", ImageSpec(8, 1, literal_levels=True)).max() == 16


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.tif", {"save_all": True, "append_images": [PHOTO]}, "several pages"),
        (
            "a.gif",
            {"save_all": True, "append_images": [PHOTO.rotate(9)]},
            "several pages or frames",
        ),
        ("a.nef", {"format": "TIFF"}, "camera RAW"),
        ("a.tif", {"tiffinfo": {50706: b"\1\4\0\0"}}, "camera RAW"),
    ],
)
def test_a_file_with_no_one_main_image_is_refused(tmp_path, name, options, message):
    PHOTO.copy().save(tmp_path / name, **options)
    with pytest.raises(InputError, match=message):
        preprocess_images(list_image_files(tmp_path), COLOUR)


@pytest.mark.parametrize("name", ["a.mpo", "a.heic"])
def test_a_phones_file_has_a_main_image(tmp_path, name):
    PHOTO.copy().save(tmp_path / name, save_all=True, append_images=[PHOTO.rotate(90)], quality=95)
    assert_same(tmp_path / name, PHOTO, levels=4)


def test_pillows_limits_stay_the_hosts(tmp_path):
    code = f"""
from PIL import Image, PngImagePlugin
Image.new("L", (64, 64), 99).save({str(tmp_path / "a.png")!r})
Image.MAX_IMAGE_PIXELS, before = 100, PngImagePlugin.MAX_TEXT_CHUNK
import tfsgen
tfsgen.load("dam-fc100").embed({str(tmp_path)!r})
assert (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == (100, before)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.full((8, 8), 3.5), "unclear which is white"),
        (np.full((8, 8), -1.0), "unclear which is black"),
        (np.full((8, 8), -1000, np.int16), "unclear which is black"),
        (np.full((8, 8), np.nan), "unclear"),
        (np.zeros((6, 8, 8), np.uint8), "up to 4 channels"),
        (np.array([["a"]]), "must hold numbers"),
    ],
)
def test_ambiguous_arrays_are_refused(array, message):
    with pytest.raises(InputError, match=message):
        preprocess(array, COLOUR)


@given(
    width=st.integers(1, 200),
    height=st.integers(1, 200),
    fit=st.sampled_from(["crop", "pad", "stretch"]),
    level=st.integers(2, 255),
)
def test_a_plain_image_of_any_shape_stays_plain(width, height, fit, level):
    assert (
        preprocess(Image.new("L", (width, height), level), ImageSpec(16, 3, fit)) == level
    ).all()


def test_a_subject_at_one_end_of_a_wide_photo_is_kept():
    wide = np.zeros((20, 100, 3), np.uint8)
    wide[:, :20] = 255
    assert preprocess(wide, tfsgen.load("dam-fc100").config.image)[:, 0].min() == 255


def test_one_image_or_many():
    shapes = {
        (9, 9): 1,
        (9, 9, 3): 1,
        (2, 9, 9): 2,
        (2, 9, 9, 1): 2,
        (2, 16, 16, 3): 2,
        (2, 3, 9, 9): 2,
    }
    for shape, count in shapes.items():
        assert preprocess_images(list_examples(np.zeros(shape), 3), COLOUR).shape == (
            count,
            16,
            16,
            3,
        )
    planes = np.stack([np.asarray(PHOTO.convert("L"))] * 3)
    for channels in (1, 3):
        with pytest.raises(InputError, match="channels first"):
            list_examples(planes, channels)


@pytest.mark.parametrize("background", [0, 255])
def test_padding_keeps_the_whole_drawing_and_its_polarity(background):
    wide = np.full((16, 64), background, np.uint8)
    wide[4:12, :4] = wide[4:12, -4:] = 255 - background
    pixels = preprocess(wide, GREY)[..., 0].astype(int)
    assert (pixels[:5] == background).all()
    assert (np.abs(pixels[8, [0, -1]] - background) > 100).all()


@pytest.mark.parametrize("keep", [0, 10, 300])
def test_a_broken_image_is_named(tmp_path, keep):
    PHOTO.save(tmp_path / "good.png")
    (tmp_path / "broken.png").write_bytes((tmp_path / "good.png").read_bytes()[:keep])
    with pytest.raises(InputError, match=r"broken\.png"):
        preprocess_images(list_image_files(tmp_path), COLOUR)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [17_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, size):
    (tmp_path / "huge.png").write_bytes(make_oversized_png(size))
    with pytest.raises(InputError, match=r"huge\.png has more than 268,435,456 pixels"):
        preprocess(tmp_path / "huge.png", COLOUR)


def write_12_bit_classes(directory):
    """Two classes of noise that differ only in exposure. The dark one would fit in 10 bits."""
    rng = np.random.default_rng(0)
    for label, peak in (("bright", 3600), ("dark", 900)):
        (directory / label).mkdir(parents=True)
        for index in range(3):
            values = rng.integers(peak // 2, peak, (32, 32)).astype(np.uint16)
            values[5, 5] = 65535 if index == 0 else values[5, 5]  # A hot pixel.
            Image.fromarray(values).save(directory / label / f"{index}.png")
    return directory


@pytest.mark.parametrize("channels", [1, 3])
def test_hot_pixels_do_not_change_the_bit_depth(tmp_path, channels):
    clean = np.asarray(PHOTO)[..., :channels].squeeze()
    values = np.rint(clean / 255 * 4095).astype(int)
    values[3, 4] = values[:, 50] = 65535
    image_encodings.write_png(tmp_path / "a.png", values, 16)
    assert_same(tmp_path / "a.png", clean, levels=16)


def test_a_small_bright_object_is_no_hot_pixel():
    values = np.full((100, 100), 200, np.uint16)
    values[:3, :3] = 4000
    assert fit_white_levels(GREY, [values]).white_levels == (4095, 0, 0)


def test_a_task_has_one_scale_and_stores_it(tmp_path):
    model, support = tfsgen.load("dam-fc100"), write_12_bit_classes(tmp_path / "support")
    model.adapt(support).save(tmp_path / "task.npz")
    task = model.load_task(tmp_path / "task.npz")
    assert task.image.white_levels == (4095, 0, 0)
    assert task.predict(support).argmax(1).tolist() == [0, 0, 0, 1, 1, 1]
    dark = np.asarray(Image.open(support / "dark/1.png"))
    assert_allclose(task.predict(dark), task.predict(np.rint(dark / 4095 * 255).astype("u1")))
    assert task.add([dark // 8], ["darker"]).image == task.image
    with pytest.raises(InputError, match="white is 4095 in the examples"):
        task.predict(dark * 64)


def test_a_dataset_and_a_generator_have_one_scale(tmp_path):
    classes = read_classes(write_12_bit_classes(tmp_path))
    inputs = tfsgen.load("matchinggan-photos").preprocess_classes(classes, None)
    assert inputs["bright"].mean() / inputs["dark"].mean() == pytest.approx(4, rel=0.05)
    shutil.copytree(tmp_path / "dark", tmp_path / "other")
    dataset = load_dataset(tmp_path)
    assert dataset.image.white_levels == (4095, 0, 0)
    means = [dataset.all_classes.images[rows].mean() for rows in dataset.all_classes.members]
    assert means[0] / means[1] == pytest.approx(4, rel=0.05)


def test_a_dark_float_image_takes_the_scale_of_its_set():
    images = [np.full((16, 16), level) for level in (200.0, 8.0, 1.0)]
    assert preprocess_images(images, fit_white_levels(GREY, images))[:, 0, 0, 0].tolist() == [
        200,
        8,
        1,
    ]


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_white_on_transparent_is_white_on_black(mode):
    shape = np.tri(32, dtype=np.uint8) * 255
    image = Image.fromarray(np.dstack([np.full((32, 32, 3), 255, np.uint8), shape])).convert(mode)
    assert_same(image, shape)
    assert preprocess(image, replace(COLOUR, background="white")).min() == 255


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
@pytest.mark.parametrize("size", [(60_000, 1), (1, 60_000)])
def test_a_strip_of_one_pixel(fit, size):
    assert (preprocess(Image.new("L", size, 99), ImageSpec(16, 1, fit)) == 99).all()
    with pytest.raises(InputError, match="it is blank"):
        preprocess(Image.new("L", size, 99), ImageSpec(28, 1, "ink"))


@pytest.mark.parametrize("mode", ["RGBA", "P", "L"])
def test_a_large_image_is_reduced_in_strips(monkeypatch, mode):
    image = make_photo((600, 410)).convert(mode)
    expected = preprocess(image, COLOUR).astype(int)
    monkeypatch.setattr(loading, "LARGE_IMAGE_PIXELS", 2**16)
    monkeypatch.setattr(loading, "_REDUCED_PIXELS", 2**14)
    assert_allclose(preprocess(image, COLOUR), expected, atol=3)


def test_noise_follows_its_description_in_plain_integers():
    def mix(x):
        x &= 0xFFFFFFFF
        x = (x ^ x >> 16) * 0x85EBCA6B & 0xFFFFFFFF
        x = (x ^ x >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
        return x ^ x >> 16

    for seed, image, index in ((0, 0, 0), (7, 2, 3), (2**32 - 1, 70_000, 5)):
        u, v = (
            (mix(mix(mix(seed) + image) + n * 0x9E3779B9) + 0.5) / 2**32
            for n in (2 * index + 1, 2 * index + 2)
        )
        expected = math.sqrt(-2 * math.log(u)) * math.cos(2 * math.pi * v)
        assert noise.sample_normal(seed, 1, 6, image)[0, index] == pytest.approx(expected, rel=1e-6)


def test_noise_is_standard_normal_and_uncorrelated():
    draws = np.hstack([noise.sample_normal(seed, 20_000, 4) for seed in (0, 1)])
    assert_allclose(draws.mean(0), 0, atol=0.03)
    assert_allclose(np.cov(draws.T), np.eye(8), atol=0.04)
    assert np.abs(noise.sample_normal(0, 1, 128)).max() < 4.5
