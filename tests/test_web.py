"""The app in headless Chromium, at a phone's size and with touch input, compared with Python."""

import base64
import io
import os
import re
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import image_encodings
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from tiny import (
    SPECS,
    build,
    make_photo,
    make_stored_model,
    make_tiny_config,
    randomize_weights,
    write_photo_files,
)
from transparent_images import write_transparent_images

from tfsgen.cli.common import open_task
from tfsgen.data.reader import list_image_files, read_classes
from tfsgen.export.web import build_site
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.files import read_json

VIEWPORT = {"width": 375, "height": 740}
EXIF_CAMERA_MAKER = 0x010F
LETTER_POINTS = {
    "L": [(0.35, 0.2), (0.35, 0.8), (0.7, 0.8)],
    "Z": [(0.25, 0.25), (0.75, 0.25), (0.25, 0.75), (0.75, 0.75)],
    "V": [(0.25, 0.2), (0.5, 0.8), (0.75, 0.2)],
}
# Without a spec, it uses that of the site's generator, which holds the stroke extractor.
PREPARE_SCRIPT = """async ([base64, spec]) => {
    const { prepare } = await import("./images.js");
    if (!spec) {
        const { load } = await import("./models.js");
        const { models } = await (await fetch("site.json")).json();
        globalThis.generator ??= await load(models.find(({ kind }) => kind === "generator").folder);
    }
    const file = new Blob([Uint8Array.fromBase64(base64)]);
    return [...await prepare(file, spec ?? generator.manifest.image)];
}"""


@pytest.fixture(scope="module")
def site_url(dist, dam, tmp_path_factory):
    """Serves one TFLite export and one run with `tfsgen web`."""
    command = [sys.executable, "-m", "tfsgen", "web", "--port=0"]
    command += [f"--model={dist / 'gan/tflite'}", f"--model={dam.path}"]
    command += [f"--out={tmp_path_factory.mktemp('web') / 'site'}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(os.environ.get("TFSGEN_CHROMIUM") or "chromium")
    assert chromium, "Install Chromium, or set TFSGEN_CHROMIUM to Chrome's path."
    flags = ["--disable-quic", "--use-fake-device-for-media-stream"]
    flags += ["--use-fake-ui-for-media-stream"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


@contextmanager
def open_page(browser, site_url, init_script=""):
    """On exit, asserts that the page sent no data, raised no error and fits the viewport."""
    assert site_url.startswith("http://127.0.0.1:")
    context = browser.new_context(viewport=VIEWPORT, has_touch=True, is_mobile=True)
    page, requests, errors = context.new_page(), [], []
    context.on("request", lambda request: requests.append(request))
    page.on("pageerror", lambda error: errors.append(error))
    page.add_init_script(init_script)
    page.goto(site_url)
    wait_until_ready(page)
    yield page
    for request in requests:
        assert request.url.removeprefix("blob:").startswith(site_url) and request.method == "GET"
    assert errors == []
    assert page.evaluate("document.documentElement.scrollWidth") <= VIEWPORT["width"]
    context.close()


@pytest.fixture
def page(site_url, browser):
    with open_page(browser, site_url) as page:
        yield page


def wait_until_ready(page):
    expect(page.locator("#status")).to_contain_text("Ready", timeout=60_000)


def add_class(page, name, files=()):
    """Returns the locator of the class's card."""
    page.fill("#class-name", name)
    page.press("#class-name", "Enter")
    card = page.get_by_role("group", name=name, exact=True)
    expect(card).to_be_visible()
    if files:
        card.locator("[type=file]").set_input_files(files)
        expect(card.locator(".thumb")).to_have_count(min(10, len(files)), timeout=30_000)
    return card


def download_file(page, button_selector, path):
    with page.expect_download() as download:
        page.tap(button_selector)
    download.value.save_as(path)
    return path


def draw_letter(page, letter, x_offset=0.0):
    """Returns the image of the pad."""
    page.locator("#pad").scroll_into_view_if_needed()
    box, session = page.locator("#pad").bounding_box(), page.context.new_cdp_session(page)
    for index, (x, y) in enumerate(LETTER_POINTS[letter]):
        point = {"x": box["x"] + (x + x_offset) * box["width"], "y": box["y"] + y * box["height"]}
        event_type = "touchMove" if index else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    return read_canvases(page, "#pad")[0]


def read_canvases(page, selector):
    urls = page.eval_on_selector_all(selector, "all => all.map(canvas => canvas.toDataURL())")
    return [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]


def prepare_in_browser(page, files, spec):
    """Runs images.js in the app's worker. Returns uint8 [file, size, size, channels]."""
    js_spec = None if spec.fit == "ink" else vars(spec) | {"white_levels": list(spec.white_levels)}
    images = [
        page.workers[0].evaluate(
            PREPARE_SCRIPT, [base64.b64encode(file.read_bytes()).decode(), js_spec]
        )
        for file in files
    ]
    return np.uint8(images).reshape(-1, *spec.shape)


def assert_samples_match_python(page, generator, example_files, samples, seed):
    """Compares every pixel of the prepared examples, and of the samples generated from them."""
    spec = generator.config.image
    examples = prepare_in_browser(page, example_files, spec)
    # Pillow resizes with fixed-point weights, and images.js with floats. Stroke extraction
    # resizes twice.
    assert_allclose(examples.astype(int), generator.prepare(example_files), atol=2)
    # LiteRT.js and ONNX Runtime sum in different orders, which can flip the final rounding.
    expected = generator.generate_from_pixels(examples, len(samples), seed)
    assert_allclose(preprocess_images(samples, spec.plain).astype(int), expected, atol=1)


def test_drawn_examples_give_the_same_samples_as_python(page, gan, tmp_path):
    card = add_class(page, "zed")
    card.get_by_text("Add drawing").tap()
    expect(page.locator("#status")).to_have_text("Draw something first.")
    files = []
    for x_offset in (0.0, 0.05, -0.05):
        files.append(tmp_path / f"{len(files)}.png")
        draw_letter(page, "Z", x_offset).save(files[-1])
        card.get_by_text("Add drawing").tap()
        expect(card.locator(".thumb")).to_have_count(len(files))
    card.get_by_text("Generate").tap()
    page.tap("#more")
    expect(page.locator("#generated-title")).to_have_text("zed, seed 1")
    with zipfile.ZipFile(download_file(page, "#save-samples", tmp_path / "out.zip")) as archive:
        names = [name for name in archive.namelist() if name.endswith(".png")]
        samples = [Image.open(io.BytesIO(archive.read(name))) for name in names]
    assert len(samples) == 64
    assert_samples_match_python(page, gan, files, samples, seed=1)


def test_uploaded_drawings_get_the_same_stroke_extraction_as_in_python(page, gan, tmp_path):
    files = image_encodings.write_drawings(tmp_path)[:10]
    add_class(page, "ink", files).get_by_text("Generate").tap()
    expect(page.locator("#samples canvas")).to_have_count(64)
    assert_samples_match_python(page, gan, files, read_canvases(page, "#samples canvas"), seed=0)
    page.tap("#close-generated")
    Image.new("L", (300, 200), 240).save(tmp_path / "blank.png")
    page.get_by_label("Upload to ink").set_input_files(tmp_path / "blank.png")
    expect(page.locator("#status")).to_have_text(
        "Cannot use blank.png: it is blank or a photo, not a line drawing."
    )


def test_the_prediction_updates_when_the_examples_change(page):
    predictions = page.locator("#predictions")
    for letter in LETTER_POINTS:
        card = add_class(page, f"<i>{letter}")
        draw_letter(page, letter)
        card.get_by_text("Add drawing").tap()
        expect(card.locator(".thumb")).to_have_count(1)
    for letter in LETTER_POINTS:
        page.tap("#clear")
        draw_letter(page, letter, 0.02)
        expect(predictions).to_contain_text(f"<i>{letter}:")
    card.locator(".thumb").tap()
    expect(page.locator("#viewed")).to_be_visible()
    page.tap("#remove")
    expect(predictions).to_contain_text(re.compile("<i>[LZ]:"))
    page.tap("#undo")
    expect(predictions).to_contain_text("<i>V:")


def test_a_class_can_be_renamed_expanded_and_deleted(page, task_directory):
    card = add_class(page, "ant", list_image_files(task_directory / "unlabelled"))
    card.get_by_text("All 12").tap()
    expect(card.locator(".thumb")).to_have_count(12)
    add_class(page, "bee")
    page.get_by_label("Name of the class ant").fill("BEE")
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("There is a class named BEE already.")
    page.get_by_label("Name of the class ant").fill("wasp")
    page.keyboard.press("Enter")
    page.get_by_label("Delete the class wasp").tap()
    expect(page.locator("#status")).to_have_text("Deleted wasp.")
    expect(page.locator(".thumb")).to_have_count(0)


def test_the_pad_ignores_a_second_pointer(page):
    box, session = page.locator("#pad").bounding_box(), page.context.new_cdp_session(page)
    first, second = (
        {"x": box["x"] + x * box["width"], "y": box["y"] + 50, "id": pointer_id}
        for pointer_id, x in enumerate((0.2, 0.8))
    )
    for event_type, points in (
        ("touchStart", [first]),
        ("touchStart", [first, second]),
        ("touchMove", [first, second | {"y": box["y"] + 90}]),
        ("touchEnd", []),
    ):
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": points})
    left_half, right_half = np.hsplit(np.asarray(read_canvases(page, "#pad")[0].convert("L")), 2)
    assert (left_half.min(), right_half.min()) == (0, 255)


def test_predictions_match_python_online_offline_and_after_a_zip_round_trip(
    page, dam, task_directory, tmp_path
):
    queries = list_image_files(task_directory / "unlabelled")
    task = dam.adapt(task_directory / "labelled")
    is_known = task.open_set_detector.is_known(dam.embed(queries)[:, dam.config.spec.main_features])
    expected_probabilities = task.predict(queries)

    def assert_predictions_match():
        page.set_input_files("#query-files", queries)
        expect(page.locator("#predictions b")).to_have_count(len(queries))
        texts = np.array(page.locator("#predictions b").all_inner_texts())
        assert (texts != "None of these").tolist() == is_known.tolist()
        for text, row in zip(texts[is_known], expected_probabilities[is_known], strict=True):
            label, percent = text.rstrip("%").split(": ")
            assert label == task.classes[row.argmax()]
            assert int(percent) == pytest.approx(100 * row.max(), abs=0.6)

    for class_directory in sorted((task_directory / "labelled").iterdir()):
        add_class(page, class_directory.name, list_image_files(class_directory))
    assert_predictions_match()

    expect(page.locator("body")).to_have_attribute("data-offline", "true")
    page.context.set_offline(True)
    page.reload()
    wait_until_ready(page)
    assert_predictions_match()

    page.tap("#menu-button")
    archive = download_file(page, "#export", tmp_path / "project.zip")
    task_from_zip = open_task(dam, [archive], {})
    assert_allclose(task_from_zip.predict(queries), expected_probabilities, atol=1e-5)
    page.set_input_files("#import", archive)
    expect(page.locator("#status")).to_have_text("Added 18.")
    expect(page.locator("#projects option")).to_have_count(2)
    assert_predictions_match()

    (tmp_path / "broken.png").write_text("not an image")
    page.set_input_files("#query-files", tmp_path / "broken.png")
    expect(page.locator("#predictions")).to_contain_text("broken.png: this browser cannot read it")


def test_labels_round_trip_through_a_zip_without_path_traversal(page):
    labels = ["../up", "a/b", "100%41", "__proto__", "é: <b>?", "end."]
    script = """async (labels) => {
        const { packClasses, unpackClasses } = await import("./archive.js");
        const zip = await packClasses(labels.map((label) => [label, [new File(["x"], "a.png")]]));
        return [(await unpackClasses(zip)).map(([label]) => label), await zip.text()];
    }"""
    unpacked_labels, zip_content = page.evaluate(script, labels)
    assert unpacked_labels == labels and "../" not in zip_content


def test_a_storage_error_is_reported_and_the_examples_are_kept(site_url, browser, task_directory):
    exceed_quota = (
        "IDBObjectStore.prototype.put = () => { throw new DOMException('', 'QuotaExceededError') }"
    )
    with open_page(browser, site_url, exceed_quota) as page:
        add_class(page, "ant", list_image_files(task_directory / "labelled" / "ant"))
        expect(page.get_by_role("alert")).to_contain_text("Save as a zip")


@pytest.mark.slow
def test_a_photo_site_uses_the_camera_and_is_replaced_by_a_rebuild(browser, tmp_path):
    def build_model(seed):
        config = make_tiny_config("dam", "quick", channels=3)
        return make_stored_model(randomize_weights(build(config, seed), seed))

    def classify_file_and_list_models():
        page.set_input_files("#query-files", tmp_path / "photos/tall/secret.jpg")
        expect(page.locator("#predictions img")).to_have_count(1)
        return page.evaluate("async () => (await (await fetch('site.json')).json()).models")

    for label, size in (("wide", (300, 200)), ("tall", (100, 300))):
        (tmp_path / "photos" / label).mkdir(parents=True)
        exif = Image.Exif()
        exif[EXIF_CAMERA_MAKER] = "a private maker"
        make_photo(size).save(tmp_path / "photos" / label / "secret.jpg", exif=exif)
    site_directory = tmp_path / "site"
    build_site([build_model(0)], read_classes(tmp_path / "photos"), site_directory)
    support_zip = next(site_directory.rglob("start.zip")).read_bytes()
    assert b"secret" not in support_zip and b"private maker" not in support_zip

    handler = partial(SimpleHTTPRequestHandler, directory=site_directory)
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    Thread(target=server.serve_forever, daemon=True).start()
    with open_page(browser, f"http://127.0.0.1:{server.server_port}/") as page:
        expect(page.locator("#pad")).to_be_hidden()
        page.tap("#camera-button")
        expect(page.locator("#predictions b")).to_have_count(1)
        page.get_by_label("Add photo to wide").tap()
        expect(page.locator(".thumb")).to_have_count(3)
        expect(page.locator("body")).to_have_attribute("data-offline", "true")
        first_models = classify_file_and_list_models()

        build_site([build_model(1)], {}, site_directory)
        page.reload()
        wait_until_ready(page)
        second_models = classify_file_and_list_models()
        assert second_models != first_models
        expect(page.locator(".thumb")).to_have_count(3)

        build_site([build_model(2)], {}, site_directory)
        (third_model,) = read_json(site_directory / "site.json")["models"]
        (site_directory / third_model["folder"] / "static.tflite").unlink()
        page.reload()
        expect(page.locator("#status")).to_contain_text("Reload with a connection")
        assert not (site_directory / second_models[0]["folder"]).exists()
    server.shutdown()


@pytest.mark.parametrize("spec", SPECS)
def test_photo_preprocessing_matches_python(page, tmp_path, spec):
    files = [*write_photo_files(tmp_path), *image_encodings.write_png_and_jpeg_files(tmp_path)]
    for file, actual in zip(files, prepare_in_browser(page, files, spec), strict=True):
        # A browser keeps the high byte of 16 bits, which is 4 bits of 12-bit data. Its colour
        # management is not Little CMS.
        tolerance = 16 if "12 bits" in file.name else 7 if "profile" in file.name else 4
        (expected,) = preprocess_images([file], spec)
        assert_allclose(actual.astype(int), expected, atol=tolerance, err_msg=file.name)


@pytest.mark.parametrize("background", ["auto", "white"])
def test_light_content_on_a_transparent_canvas_gets_a_black_background(page, tmp_path, background):
    backgrounds = write_transparent_images(tmp_path)
    spec = ImageSpec(32, 3, background=background)
    actual = prepare_in_browser(page, backgrounds, spec)
    expected_corners = list(backgrounds.values()) if background == "auto" else [255] * len(actual)
    assert actual[:, 0, 0, 0].tolist() == expected_corners
    assert_allclose(actual.astype(int), preprocess_images(list(backgrounds), spec), atol=1)


def test_a_stored_white_level_scales_every_16_bit_image(page, tmp_path):
    values = np.full((32, 32), 2048, np.uint16)
    values[0, 0] = 65535  # A hot pixel must not change the scale.
    Image.fromarray(values).save(tmp_path / "hot pixel.png")
    spec = ImageSpec(32, 1, white_levels=(4095, 0, 0))
    (actual,) = prepare_in_browser(page, [tmp_path / "hot pixel.png"], spec)
    assert_allclose(actual[1:].astype(int), 128, atol=16)  # The high byte holds 4 of the 12 bits.


def test_a_large_transparent_file_is_stored_with_its_transparency(page, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(400, 400, 4), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "noise.webp", lossless=True)
    script = """async (base64) => {
        const { compressForStorage } = await import("./images.js");
        const file = new File([Uint8Array.fromBase64(base64)], "noise.webp");
        return (await compressForStorage(file)).type;
    }"""
    content = base64.b64encode((tmp_path / "noise.webp").read_bytes()).decode()
    assert page.evaluate(script, content) == "image/png"
