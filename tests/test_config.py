"""The parts of a config, its flat field names, and the registry of methods."""

import dataclasses
import json
import pickle
import shutil
import subprocess
import sys
from dataclasses import dataclass

import pytest

import tfsgen
from tfsgen import InputError
from tfsgen.models import BUILT_IN_METHODS, METHODS, make_config
from tfsgen.models.config import DatasetInfo, Preset
from tfsgen.models.protonet.config import PaperConfig
from tfsgen.serialization.migrations.configs import RETIRED, read_config
from tfsgen.serialization.model_directory import BUNDLED_DIRECTORY

PRESETS = [(method, preset) for method in BUILT_IN_METHODS for preset in METHODS[method]]
PART_NAMES = ("preprocessing", "training", "model")


@dataclass(frozen=True, kw_only=True)
class ExternalConfig(PaperConfig):
    design = "external"

    margin: float = 0.5


@pytest.fixture
def restored_registry():
    methods = dict(METHODS)
    yield
    METHODS.clear()
    METHODS.update(methods)


@pytest.mark.parametrize("shows_drawings", [False, True])
@pytest.mark.parametrize(("method", "preset"), PRESETS)
def test_each_field_is_in_one_part_and_has_a_flat_name(method, preset, shows_drawings):
    config = make_config(method, preset, DatasetInfo(classes=9, shows_drawings=shows_drawings))
    parts = [dataclasses.asdict(getattr(config, name)) for name in PART_NAMES]
    items = [item for part in parts for item in part.items()]
    assert list(config.to_dict().items())[3:] == items
    assert all(getattr(config, name) == value for name, value in items)
    assert read_config(json.loads(json.dumps(config.to_dict()))) == config
    assert config.spec.phases
    assert pickle.loads(pickle.dumps(config)) == config


def test_replace_parses_text_and_updates_the_part_and_the_spec():
    config = make_config("dam", "default", DatasetInfo(classes=9))
    assert config.spec.phases[-1].stop == 20_000
    changed = config.replace(steps="10", image_size="32", widths="8,8", residual_blocks="0,1")
    assert (changed.training.steps, changed.spec.phases[-1].stop) == (10, 10)
    assert (changed.preprocessing.image_size, changed.image.size) == (32, 32)
    assert changed.model.widths == (8, 8)
    assert config.steps == 20_000
    assert not hasattr(config, "no_such_field")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"steps": 0}, "steps must be an integer of at least 1, got 0"),
        ({"image_size": "big"}, "image_size must be an integer from 8 to 512, got 'big'"),
        ({"white_levels": "4095,-1"}, "white_levels must be a number of at least 0, got '-1'"),
        ({"stepz": 5}, "Did you mean steps"),
        ({"attention": False}, "belongs to the paper preset"),
        ({"seen_classes": 3}, "counted from the dataset"),
        ({"network": "strokes", "mirror": True}, "got mirror=True"),
    ],
)
def test_invalid_field_is_reported_with_its_value(fields, message):
    with pytest.raises(InputError, match=message):
        make_config("dam", "default", DatasetInfo(), **fields)


def test_configs_and_specs_do_not_import_tensorflow():
    code = (
        "import sys, tfsgen; from tfsgen.serialization.migrations import configs;"
        "tfsgen.register_method; spec = tfsgen.load('dam-fc100').config.spec;"
        "spec.phases, spec.get_static_sizes(5, 5), spec.dataset_options, spec.supports_xla;"
        "sys.exit('tensorflow' in sys.modules or 'keras' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_no_preset_selects_a_retired_config():
    presets = [METHODS[method][preset] for method, preset in PRESETS]
    live_classes = {x for preset in presets for x in preset.config_classes}
    assert not any(issubclass(x, tuple(RETIRED.values())) for x in live_classes)


def test_registered_method_is_configured_and_its_stored_config_is_read(restored_registry):
    preset = Preset(ExternalConfig, lambda dataset, overrides: {"queries": dataset.classes})
    tfsgen.register_method("external", {"default": preset})
    config = tfsgen.configure("external", "glyphs", margin="0.25")
    assert (type(config), config.method) == (ExternalConfig, "external")
    assert (config.queries, config.margin) == (81, 0.25)
    assert read_config(config.to_dict()) == config


def test_model_of_an_unregistered_method_names_register_method(tmp_path):
    info_file = (
        shutil.copytree(BUNDLED_DIRECTORY / "matchinggan-photos", tmp_path / "run") / "run.json"
    )
    info_file.write_text(info_file.read_text().replace('"matchinggan"', '"external"'))
    with pytest.raises(InputError, match=r"tfsgen\.register_method\('external', presets\)"):
        tfsgen.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "presets", "message"),
    [
        ("dam", {"default": Preset(ExternalConfig)}, "built-in method, got 'dam'"),
        ("a/b", {"default": Preset(ExternalConfig)}, "letters, digits, _ and -, got 'a/b'"),
        ("external", {}, "presets must be a dict"),
        ("external", {"default": ExternalConfig}, "presets must be a dict"),
        ("external", {"default": Preset(dict)}, "presets must be a dict"),
        ("external", {"a": METHODS["dam"]["paper"], "b": Preset(PaperConfig)}, "its own design"),
    ],
)
def test_invalid_registration_is_rejected(restored_registry, name, presets, message):
    with pytest.raises(InputError, match=message):
        tfsgen.register_method(name, presets)
    assert list(METHODS) == list(BUILT_IN_METHODS)
