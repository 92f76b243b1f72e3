"""`tfsgen VERB --flag=value ...`"""

import contextlib
import faulthandler
import importlib
import io
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from absl import flags

from tfsgen import __version__
from tfsgen.cli.common import get_help_text
from tfsgen.utils.errors import InputError, ParityError, make_unknown_name_error
from tfsgen.utils.native_log import capture_native_log, read_native_log
from tfsgen.utils.processes import reduce_garbage_collection

VERBS = ("train", "evaluate", "generate", "classify", "export", "web", "demo")

_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_MISSING_LIBRARIES = 3  # bin/_launch installs them, and runs the command again.
_EXIT_INTERRUPTED = 130
_NATIVE_LOG_TAIL_LINE_COUNT = 20


def main() -> NoReturn:
    """Sets up the process, runs the command in `sys.argv` and exits with its status."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    _configure_stdout_encoding()
    if not os.environ.get("TFSGEN_VERBOSE"):
        _silence_libraries()
    reduce_garbage_collection()
    try:
        sys.exit(run(sys.argv[1:]))
    except Exception as error:
        if log_lines := read_native_log().splitlines()[-_NATIVE_LOG_TAIL_LINE_COUNT:]:
            error.add_note("\n".join(["\nThe end of the native libraries' log:", *log_lines]))
        raise


def run(arguments: Sequence[str]) -> int:
    """Runs one command, and reports a user's mistake on standard error.

    Args:
        arguments: The verb, followed by its flags.

    Returns:
        The exit status.
    """
    try:
        _dispatch_command(arguments)
    except flags.Error as error:
        return _report_error(f"{str(error).rstrip('.')}. See --help.", _EXIT_USAGE_ERROR)
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, ParityError, OSError) as error:
        return _report_error(str(error), _EXIT_FAILURE)
    except ModuleNotFoundError:
        if not os.environ.get("TFSGEN_PARTLY_INSTALLED"):
            raise
        return _EXIT_MISSING_LIBRARIES
    except KeyboardInterrupt:
        advice = " Run the same command to resume." if arguments[0] in ("train", "demo") else ""
        return _report_error(f"Interrupted.{advice}", _EXIT_INTERRUPTED)
    return 0


def _report_error(message: str, exit_status: int) -> int:
    print(f"tfsgen: {message}", file=sys.stderr)
    return exit_status


def _dispatch_command(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("--help", "-h", "help"):
        _print_usage()
        return
    verb = arguments[0]
    if verb == "--version":
        print(__version__)
        return
    if verb not in VERBS:
        raise make_unknown_name_error("command", verb, VERBS)
    module = importlib.import_module(f"tfsgen.cli.{verb}")
    flag_values = flags.FlagValues()
    module.define(flag_values)
    if {"--help", "-h"} & set(arguments):
        _print_verb_help(verb, flag_values)
        return
    if positional_arguments := flag_values(list(arguments))[1:]:
        raise InputError(
            f"Unexpected argument {positional_arguments[0]!r}. Write --flag=value; see --help."
        )
    output = sys.stdout
    with contextlib.redirect_stdout(sys.stderr):  # What libraries print is not the result.
        module.run(flag_values, output)


def _print_usage() -> None:
    print("Usage: tfsgen VERB [--help] [--flag=value ...]\n")
    for verb in VERBS:
        print(f"  {verb:9} {_get_description(verb).splitlines()[0]}")


def _print_verb_help(verb: str, flag_values: flags.FlagValues) -> None:
    print(f"{_get_description(verb)}\n")
    # A flag with a short name is listed under both names.
    for flag in dict.fromkeys(flag_values[name] for name in flag_values):
        default_text = "" if flag.default in (None, False, []) else f" [{flag.default}]"
        print(f"  --{flag.name:16} {get_help_text(flag)}{default_text}")


def _get_description(verb: str) -> str:
    return str(importlib.import_module(f"tfsgen.cli.{verb}").__doc__).strip()


def _configure_stdout_encoding() -> None:
    """Makes standard output accept every label and file name.

    Python encodes a pipe or a file in the locale's code page, which on Windows lacks most
    scripts. They get UTF-8, as every file that tfsgen writes does. A terminal keeps its encoding.
    """
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.isatty():
        sys.stdout.reconfigure(errors="backslashreplace")
    else:
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.getfilesystemencodeerrors())


def _silence_libraries() -> None:
    """Hides the libraries' logs. Progress, messages and tracebacks still reach standard error."""
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    capture_native_log()
    faulthandler.enable(sys.stderr)
    for name in ("tensorflow", "absl", "tf2onnx", "huggingface_hub", "matplotlib"):
        logging.getLogger(name).addFilter(lambda record: False)
    logging.getLogger().addHandler(logging.NullHandler())
    logging.captureWarnings(True)
