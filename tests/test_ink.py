"""Stroke extraction on degraded drawings, blank pages and photos."""

import degraded
import image_encodings
import numpy as np
import pytest
from image_encodings import EXAMPLES
from matplotlib import cbook
from PIL import Image

import tfsgen
from tfsgen import InputError
from tfsgen.inference.engines import OnnxEngine, TfliteEngine
from tfsgen.preprocessing import ink
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec

SPEC = ImageSpec(28, 1, "ink")
CLEAN_FILES = sorted(EXAMPLES.glob("*/**/*.png"))


@pytest.fixture(scope="module")
def task():
    return tfsgen.load("dam-omniglot").adapt(EXAMPLES / "labelled")


def predict_labels(task, images):
    return [label for label, _ in task.classify(images)]


def test_a_clean_drawing_is_only_padded():
    expected = preprocess_images(CLEAN_FILES, SPEC.plain)
    assert np.array_equal(preprocess_images(CLEAN_FILES, SPEC), expected)


@pytest.mark.parametrize("degrade", degraded.KINDS)
def test_a_degraded_drawing_is_classified_as_the_clean_one(task, degrade):
    files, rng = sorted(EXAMPLES.glob("unlabelled/*.png")), np.random.default_rng(1)
    images = [degrade(np.asarray(Image.open(file)), rng) for file in files]
    assert predict_labels(task, images) == [file.stem for file in files]
    mean_darkness = 255 - preprocess_images(images, SPEC).mean()
    assert 15 < mean_darkness < 30  # As in Omniglot.


def test_samples_of_a_degraded_drawing_keep_its_class(task, tmp_path):
    generator = tfsgen.load("matchinggan-omniglot")
    for file in image_encodings.write_drawings(tmp_path):
        labels = predict_labels(task, generator.generate(file, 16))
        assert labels.count(file.stem.split()[0]) >= 13


def test_drawing_files_from_other_sources_are_classified_correctly(task, real_data):
    files = sorted((real_data.parent / "cases" / "drawings").iterdir())
    assert predict_labels(task, files) == [file.stem.split("_")[0] for file in files]


@pytest.mark.parametrize(
    "degrade",
    [
        degraded.simulate_gray_background,
        degraded.simulate_shadow,
        degraded.simulate_specks,
        degraded.simulate_ruled_page,
    ],
)
def test_a_blank_page_is_refused(task, degrade):
    page = degrade(np.full((105, 105), 255, np.uint8), np.random.default_rng(0))
    with pytest.raises(InputError, match=r"blank|empty"):
        task.predict([page])


def test_a_drawing_model_refuses_photos():
    photo = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    photos = [photo, photo.rotate(90), photo.crop((100, 100, 400, 400))]
    with pytest.raises(InputError, match="takes line drawings"):
        tfsgen.load("dam-omniglot").adapt(photos, range(3))


def test_the_bundled_graphs_match_their_source_code():
    from tfsgen.layers.ink import get_ink_signatures

    clean = Image.open(CLEAN_FILES[0])
    ruled = degraded.simulate_ruled_page(np.asarray(clean), np.random.default_rng(0))
    images = {"is_clean": clean, "find_ink": ruled}
    scalars = {"aspect": 4 / 3, "stroke": 0.047}
    engines = (
        OnnxEngine(ink.GRAPH_DIRECTORY, {}, 1),
        TfliteEngine(ink.GRAPH_DIRECTORY / "ink.tflite", 1),
    )
    for name, signature in get_ink_signatures().items():
        image_spec, *scalar_specs = signature.specs
        inputs = {image_spec.name: np.asarray(images[name].resize(image_spec.shape))}
        inputs |= {spec.name: np.float32([scalars[spec.name]]) for spec in scalar_specs}
        for engine in engines:
            actual = engine(name, **inputs)
            for output_name, expected in signature(**inputs).items():
                error = np.abs(actual[output_name] - np.float32(expected)).mean()
                assert error < (0.5 if output_name == "drawing" else 1e-3)
