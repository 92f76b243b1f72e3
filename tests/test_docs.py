"""The reference is complete, the links resolve, and every config field is explained."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import tfsgen
from tfsgen.models import METHODS, get_presets
from tfsgen.serialization import backbones

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
API = runpy.run_path(str(ROOT / "docs" / "write_api.py"))


def test_the_reference_is_that_of_the_docstrings():
    assert API["PAGE"].read_text() == API["format_page"](), "Run docs/write_api.py."


def test_every_public_function_describes_each_argument():
    functions = [getattr(tfsgen, name) for name in tfsgen.__all__ if name.islower()]
    for cls in API["CLASSES"]:
        functions += filter(inspect.isfunction, API["list_members"](cls).values())
    for function in functions:
        text = inspect.getdoc(function)
        described = re.findall(r"^    \**(\w+): ", text.split("Returns:")[0], re.MULTILINE)
        assert described == [x.name for x in API["list_parameters"](function)], function
        assert "Returns:" in text or function.__name__ == "save", function


def test_every_config_field_is_in_the_manual():
    manual = (ROOT / "docs" / "training.md").read_text()
    fields = {
        x
        for m in METHODS
        for preset in get_presets(m).values()
        for x in preset.config_class.get_field_names()
    }
    derived = {
        "method",
        "preset",
        "dataset",
        "seen_classes",
        "backbone",
        *backbones.BACKBONE_FIELDS,
    }
    assert [name for name in fields - derived if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
