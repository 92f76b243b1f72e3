"""The static file against the GPU delegate's rules, and the Kotlin on the JVM against Python."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from gpu_delegate import list_unsupported_ops
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from tiny import SPECS, write_photo_files
from transparent_images import write_transparent_images

import tfsgen
from tfsgen.export.gpu_delegate_rewrites import rewrite_for_gpu_delegate
from tfsgen.export.tflite import convert_to_tflite
from tfsgen.layers.ink import DRAWING_SIZE
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.utils import noise

LIBRARY_DIRECTORY = Path(__file__).parents[1] / "export" / "mobile"


@pytest.mark.parametrize(("name", "signature"), [("gan", "decode"), ("dam", "classify")])
def test_the_gpu_delegate_supports_the_static_file(dist, name, signature):
    assert (
        list_unsupported_ops((dist / name / "tflite/static.tflite").read_bytes(), signature) == []
    )
    assert list_unsupported_ops((dist / name / "tflite/model.tflite").read_bytes(), signature)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "signature"), [("matchinggan-photos", "decode"), ("dam-omniglot", "classify")]
)
def test_the_gpu_delegate_supports_the_bundled_models(name, signature, tmp_path):
    model = tfsgen.load(name)
    functions = model.keras.create_signatures(model.config.spec.get_static_sizes(10, 10))
    content = convert_to_tflite({signature: functions[signature]}, tmp_path / "model")
    assert list_unsupported_ops(rewrite_for_gpu_delegate(content), signature) == []


def to_kotlin_literal(value):
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} to {to_kotlin_literal(item)}" for key, item in value.items())
        return f"mapOf<String, Any?>({', '.join(pairs)})"
    if isinstance(value, list):
        return f"listOf<Any?>({', '.join(map(to_kotlin_literal, value))})"
    return json.dumps(value)


def create_preprocessing_statements(files, specs, directory):
    """Returns Kotlin that prepares each file for each spec, and writes it to FILE-SPEC."""
    statements = []
    for spec_index, spec in enumerate(specs):
        entries = {
            "image": {"size": spec.size, "channels": spec.channels, "fit": spec.fit},
            "filter": spec.filter,
            "background": spec.background,
        }
        statements.append(f"val model{spec_index} = createPhotoModel({to_kotlin_literal(entries)})")
    for file_index, file in enumerate(files):
        with Image.open(file) as image:
            argb = np.asarray(image.convert("RGBA"))[..., [3, 0, 1, 2]]
        (directory / f"{file_index}.argb").write_bytes(argb.tobytes())
        read_expression = f"readArgbFile({file_index}, {image.width}, {image.height})"
        statements += [
            f'File("{file_index}-{spec_index}").writeBytes(model{spec_index}.prepare({read_expression}))'
            for spec_index in range(len(specs))
        ]
    return statements


def run_kotlin_check(statements, directory):
    """Compiles the library with Check.kt, which gets the statements, and runs it in `directory`."""
    assert shutil.which("kotlinc"), "kotlinc is not on PATH. Install Kotlin, or use bin/test."
    template = Path(__file__).with_name("Check.kt").read_text()
    (directory / "Check.kt").write_text(template.replace("// CASES", "\n".join(statements)))
    sources = [LIBRARY_DIRECTORY / f"{name}.kt" for name in ("Noise", "Picture", "Models")]
    compile_command = ["kotlinc", *sources, "Check.kt", "-Werror", "-d", "classes"]
    subprocess.run(compile_command, cwd=directory, check=True)
    subprocess.run(["kotlin", "-cp", "classes", "CheckKt"], cwd=directory, check=True)


@pytest.mark.slow
def test_the_kotlin_library_matches_python(dist, gan, tmp_path):
    """LiteRT has no JVM build, so a mock runner records the inputs of each signature."""
    assert f"DRAWING_SIZE = {DRAWING_SIZE} " in (LIBRARY_DIRECTORY / "Models.kt").read_text()
    files = [*write_photo_files(tmp_path), *write_transparent_images(tmp_path)]
    specs = [*SPECS, replace(SPECS[1], background="white")]
    statements = create_preprocessing_statements(files, specs, tmp_path)
    for name in ("gan", "dam"):
        manifest = json.loads((dist / name / "tflite/manifest.json").read_text())
        used_keys = manifest.keys() & {"kind", "image", "ink", "noise", "static", "ways"}
        literal = to_kotlin_literal({key: manifest[key] for key in used_keys})
        statements.append(f"val {name}Manifest = {literal}")
    run_kotlin_check(statements, tmp_path)

    def read_output(name, dtype=np.uint8):
        return np.fromfile(tmp_path / name, dtype)

    expected_noise = noise.sample_normal(2**32 - 5, 8, gan.config.spec.total_noise_size, 8)
    assert_allclose(read_output("decode-noise", "f4"), expected_noise.ravel(), atol=1e-5)
    assert_array_equal(read_output("decode-mask", "f4"), np.arange(10) < 2)
    expected_support = np.zeros((10, 10, 28 * 28), np.uint8)
    expected_support[0, :2], expected_support[1, 0] = [[1], [2]], 3
    assert_array_equal(read_output("adapt-support"), expected_support.ravel())
    assert_array_equal(read_output("adapt-mask", "f4"), expected_support[..., 0].ravel() > 0)
    for spec_index, spec in enumerate(specs):
        for file_index, expected in enumerate(preprocess_images(files, spec)):
            actual = read_output(f"{file_index}-{spec_index}").astype(int)
            assert_allclose(actual, expected.ravel(), atol=4, err_msg=files[file_index].name)
