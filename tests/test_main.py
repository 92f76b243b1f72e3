"""What the entry point does for every verb: help, output encoding and the native log."""

import os
import subprocess
import sys
import textwrap

import pytest
from absl import flags

from tfsgen.cli import demo
from tfsgen.cli.main import run


def run_as_verb(body, **environment):
    """Runs statements in place of a verb's `run`, in a new process with piped output."""
    script = (
        "import os, sys\n"
        "from tfsgen.cli import demo, main\n"
        f"def run(values, output):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
        "demo.run = run\n"
        "main.main()"
    )
    inherited = {name: value for name, value in os.environ.items() if "TF_CPP" not in name}
    return subprocess.run(
        [sys.executable, "-c", script, "demo"], env=inherited | environment, capture_output=True
    )


@pytest.mark.parametrize("define_flag", [flags.DEFINE_string, flags.DEFINE_multi_string])
def test_help_prints_the_whole_text_of_a_flag(define_flag, monkeypatch, capsys):
    text = "A directory; repeatable; never a file."
    monkeypatch.setattr(demo, "define", lambda values: define_flag("path", None, text, values))
    assert run(["demo", "--help"]) == 0
    assert capsys.readouterr().out.endswith(f" {text}\n")


@pytest.mark.parametrize("code_page", ["cp1252", "cp932", "ascii"])
def test_piped_output_is_utf_8_whatever_the_code_page(code_page):
    result = run_as_verb("print('猫 кот é', file=output)", PYTHONIOENCODING=code_page)
    assert (result.returncode, result.stdout.decode().strip()) == (0, "猫 кот é")


def test_piped_output_keeps_the_bytes_of_an_undecodable_file_name():
    result = run_as_verb(r"print('caf\udce9.png', file=output)", PYTHONIOENCODING="cp1252")
    assert result.stdout.strip() == os.fsencode("caf\udce9.png")


def test_the_native_log_is_shown_only_after_an_unexpected_error():
    log_a_line = r"os.write(2, b'native detail\n')"
    assert run_as_verb(log_a_line).stderr == b""
    assert b"native detail" in run_as_verb(f"{log_a_line}; raise RuntimeError").stderr


def test_gpu_errors_name_the_missing_library_once():
    prefix = "0000 00:00:1799588184.267001    9651"
    missing_library = "Could not load dynamic library 'libcudnn.so.9'; dlerror: no such file"
    log = (
        f"I{prefix} cpu_feature_guard.cc:227] This TensorFlow binary is optimized.\n"
        f"I{prefix} dso_loader.cc:62] Successfully opened dynamic library libcuda.so.1\n"
        f"I{prefix} dso_loader.cc:73] {missing_library}; LD_LIBRARY_PATH: /lib\n"
        f"I{prefix} dso_loader.cc:73] {missing_library}; LD_LIBRARY_PATH: /lib\n"
        f"W{prefix} gpu_device.cc:2342] Cannot dlopen some GPU libraries.\n"
    )
    result = run_as_verb(f"""
        from tfsgen.utils.native_log import read_gpu_errors
        os.write(2, {log.encode()!r})
        print(*read_gpu_errors(), sep="\\n", file=output)
    """)
    expected = [missing_library, "Cannot dlopen some GPU libraries."]
    assert result.stdout.decode().splitlines() == expected


@pytest.mark.slow
def test_gpu_errors_are_found_in_the_real_log_of_tensorflow():
    """With every device hidden, a CUDA build always logs why it has none."""
    body = """
        import tensorflow as tf
        from tfsgen.utils.native_log import read_gpu_errors
        tf.config.list_physical_devices("GPU")
        print(tf.test.is_built_with_cuda(), bool(read_gpu_errors()), file=output)
    """
    result = run_as_verb(body, CUDA_VISIBLE_DEVICES="-1")
    is_cuda_build, has_errors = result.stdout.split()
    assert (has_errors, result.stderr) == (is_cuda_build, b"")
