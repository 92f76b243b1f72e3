"""The shell scripts, with mock programs on PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT_FILES = (
    *("bin/_launch", "bin/test", ".ci/_programs"),
    *(".python-version", "setup.py", "pyproject.toml", "constraints.txt"),
)
PROJECT_PYTHON = f'exec {sys.executable} "$@"'
LIST_ONE_GPU = "echo GPU 0: NVIDIA H100"


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # It may be a link to a system program.
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    """A copy of the launcher and the files that it reads, under a path with a space."""
    directory = tmp_path / "my project"
    for name in PROJECT_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, directory / name)
    return directory


@pytest.fixture(params=["sh", "bash"])
def run_shell(request, project, tmp_path):
    """Runs a command after the launcher, as bin/train does, with only the given mock programs."""
    path_directory = tmp_path / "programs"
    path_directory.mkdir()
    for name in ("cat", "cksum", "dirname", "grep", "id", "mktemp", "rm", "tr"):
        (path_directory / name).symlink_to(shutil.which(name))
    environment = os.environ | {"PATH": str(path_directory), "XDG_CACHE_HOME": str(tmp_path)}
    for name in ("CUDA_VISIBLE_DEVICES", "TFSGEN_CHROMIUM"):
        environment.pop(name, None)

    def run(command, **mock_programs):
        for name, body in mock_programs.items():
            write_script(path_directory / name, body)
        script = f'. "$(dirname "$0")/_launch"; {command}'
        arguments = [shutil.which(request.param), "-c", script, project / "bin" / "train"]
        return subprocess.run(arguments, env=environment, cwd="/", capture_output=True, text=True)

    return run


@pytest.fixture
def mock_environment(project):
    """A .venv whose Python prints its arguments, and lacks TensorFlow for `--model=keras`."""
    write_script(
        project / ".venv" / "bin" / "python",
        'echo "$@"; case "${TFSGEN_PARTLY_INSTALLED-} $*" in 1*--model=keras) exit 3 ;; esac',
    )
    write_script(project / ".venv" / "bin" / "pip", ":")
    (project / ".venv" / "pyvenv.cfg").write_text("version = 3.14.0\n")


def test_every_command_declares_posix_sh():
    """ShellCheck then rejects all that bash 3.2, the shell of macOS, might not parse."""
    scripts = [
        path
        for directory in ("bin", ".ci", "benchmarks")
        for path in (ROOT / directory).rglob("*")
        if path.is_file() and path.suffix in ("", ".sh")
    ]
    first_lines = {path.read_text().splitlines()[0] for path in scripts}
    assert first_lines == {"#!/bin/sh", "# shellcheck shell=dash"}


def test_find_python_passes_over_another_version(run_shell):
    result = run_shell("find_python", python3="exit 1", python=PROJECT_PYTHON)
    assert result.stdout.strip() == sys.executable


def test_find_python_searches_every_path_directory(run_shell, tmp_path):
    write_script(tmp_path / "later programs" / "python3", PROJECT_PYTHON)
    result = run_shell(f'PATH="$PATH:{tmp_path}/later programs"; find_python', python3="exit 1")
    assert result.stdout.strip() == sys.executable


def test_find_python_falls_back_to_uv(run_shell):
    mock_uv = f'[ "$2" = install ] || echo {sys.executable}'
    assert run_shell("find_python", python3="exit 1", uv=mock_uv).stdout.strip() == sys.executable


def test_find_python_names_the_required_version(run_shell):
    result = run_shell("find_python", python3="exit 1")
    assert result.returncode and "needs Python 3.14" in result.stderr


@pytest.mark.parametrize("run_shell", ["sh"], indirect=True)
def test_an_environment_of_another_python_is_rebuilt(run_shell, project):
    environment = project / ".venv"
    (environment / "bin").mkdir(parents=True)
    (environment / "bin" / "python").symlink_to(sys.executable)
    (environment / "pyvenv.cfg").write_text("version = 3.11.7\n")
    (environment / "installed-all").write_text("stamp")
    is_installed = 'is_installed "$venv" all stamp'
    command = f'{is_installed} || install_packages "$venv" all stamp pip; {is_installed}'
    assert run_shell(command, python3=PROJECT_PYTHON).returncode == 0
    assert "version = 3.14" in (environment / "pyvenv.cfg").read_text()


@pytest.mark.usefixtures("mock_environment")
@pytest.mark.parametrize(
    ("platform", "nvidia_smi", "command", "installs_cuda"),
    [
        ("Linux x86_64", LIST_ONE_GPU, "launch train", True),
        ("Linux x86_64", LIST_ONE_GPU, "launch export", False),
        ("Linux x86_64", LIST_ONE_GPU, "CUDA_VISIBLE_DEVICES=-1; launch train", False),
        ("Linux x86_64", LIST_ONE_GPU, "CUDA_VISIBLE_DEVICES=; launch train", False),
        ("Linux x86_64", "echo No devices found.; exit 6", "launch train", False),
        ("Linux aarch64", LIST_ONE_GPU, "launch train", False),
        ("Darwin x86_64", LIST_ONE_GPU, "launch train", False),
    ],
)
def test_cuda_is_installed_only_where_it_can_run(
    run_shell, platform, nvidia_smi, command, installs_cuda
):
    result = run_shell(command, uname=f"echo {platform}", **{"nvidia-smi": nvidia_smi})
    assert ("[gpu]" in result.stderr) == installs_cuda
    assert result.stdout == f"-P -m tfsgen {command.split()[-1]}\n"


@pytest.mark.usefixtures("mock_environment")
@pytest.mark.parametrize(
    ("arguments", "needs_tensorflow"),
    [("classify", False), ("train --help", False), ("generate --model=keras", True)],
)
def test_tensorflow_is_installed_only_for_a_command_that_needs_it(
    run_shell, arguments, needs_tensorflow
):
    result = run_shell(f"launch {arguments}")
    assert result.returncode == 0
    assert "pyproject.toml:inference" in result.stderr
    assert ("--editable" in result.stderr) == needs_tensorflow
    assert len(result.stdout.splitlines()) == 1 + needs_tensorflow
    assert run_shell(f"launch {arguments}").stderr == ""


def test_bin_test_names_the_missing_programs(run_shell):
    result = run_shell('"$root/bin/test"', npm=":", npx=":", chromium=":")
    assert result.returncode == 1
    assert "not on PATH: kotlinc shellcheck." in result.stderr


@pytest.mark.parametrize(
    ("user_id", "expected_packages"),
    [
        (0, ["apt chromium", "apt shellcheck", "conda kotlin"]),
        (1000, ["conda kotlin", "conda shellcheck"]),
    ],
)
def test_missing_programs_are_installed(run_shell, tmp_path, user_id, expected_packages):
    def create_mock_installer(name):
        """Logs its last argument, and makes a program of that name."""
        return (
            '[ "$1" = update ] && exit; for package; do :; done; '
            f"echo {name} $package >>{tmp_path}/log; "
            f'{shutil.which("cp")} "$0" {tmp_path}/programs/$package'
        )

    mock_programs = {
        "id": f"echo {user_id}",
        "apt-get": create_mock_installer("apt"),
        "micromamba": create_mock_installer("conda"),
    }
    assert run_shell('. "$root/.ci/_programs"; install_programs', **mock_programs).returncode == 0
    assert (tmp_path / "log").read_text().splitlines() == expected_packages
