"""The subprocess of the train and export commands."""

import multiprocessing
import os
import time
from functools import partial

import pytest

from tfsgen.utils.errors import InputError, require_at_least
from tfsgen.utils.messages import log
from tfsgen.utils.processes import run_in_subprocess


def test_returns_result_and_forwards_output(capsys):
    with (
        run_in_subprocess(os.getpid) as wait_for_pid,
        run_in_subprocess(partial(log, "Replaced it.")) as wait_for_log,
    ):
        assert wait_for_pid() not in (None, os.getpid())
        wait_for_log()
    assert capsys.readouterr().err == "Replaced it.\n"


@pytest.mark.parametrize(
    ("function", "expected_error"),
    [(partial(require_at_least, "ways", 1, 2), InputError), (partial(os._exit, 9), OSError)],
)
def test_failure_raises_an_exception_that_commands_report(function, expected_error):
    with run_in_subprocess(function) as wait_for_result, pytest.raises(expected_error):
        wait_for_result()


def test_subprocess_is_killed_when_the_block_raises():
    with pytest.raises(InputError), run_in_subprocess(partial(time.sleep, 3600)):
        require_at_least("ways", 1, 2)
    assert multiprocessing.active_children() == []
