"""Runs export/python/example.py in a process that cannot import tfsgen or TensorFlow."""

import subprocess
import sys
from pathlib import Path

_EXAMPLE = Path(__file__).parents[1] / "export" / "python" / "example.py"


def run_example(export_directory, files, working_directory):
    """Returns the program's standard output."""
    code = (
        "import runpy, sys; sys.modules.update(tfsgen=None, tensorflow=None); "
        f"runpy.run_path({str(_EXAMPLE)!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", code, export_directory, *files]
    return subprocess.check_output(command, cwd=working_directory)
