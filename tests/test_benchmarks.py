"""The benchmarks are too slow for the suite, so this checks that what they use exists."""

import ast
import importlib
import pkgutil
import re
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
BENCHMARK_FILES = sorted((ROOT / "benchmarks").rglob("*.py"))


@pytest.mark.parametrize("path", BENCHMARK_FILES, ids=lambda path: path.stem)
def test_every_name_that_a_benchmark_takes_from_tfsgen_exists(path):
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported_objects = {"tfsgen": importlib.import_module("tfsgen")}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "tfsgen":
            for alias in node.names:
                imported_object = pkgutil.resolve_name(f"{node.module}.{alias.name}")
                imported_objects[alias.asname or alias.name] = imported_object
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module = imported_objects.get(node.value.id)
            if isinstance(module, ModuleType):
                assert hasattr(module, node.attr), f"line {node.lineno}: {ast.unparse(node)}"


def test_reproduce_lists_existing_modules_and_every_documented_name():
    script = (ROOT / "benchmarks" / "reproduce").read_text(encoding="utf-8")
    modules = re.findall(r"\b(speed|experiments|build)\.(\w+)", script)
    assert {ROOT / "benchmarks" / group / f"{name}.py" for group, name in modules} <= {
        *BENCHMARK_FILES
    }
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    documented_names = set(re.findall(r"benchmarks/reproduce ([a-z_]+)", text))
    assert documented_names and documented_names <= {name for _, name in modules}
