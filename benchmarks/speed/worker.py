"""The line protocol between the benchmark and each contestant's process. It needs no package."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

Timer = Callable[[], float]
_ROUND_SECONDS = 0.7


def create_timer(operation: Callable[[], object], unit_count: float = 1) -> Timer:
    """Warms `operation` up. Returns a function that measures the seconds of one of its units."""
    operation()

    def time_round() -> float:
        start, call_count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start) < _ROUND_SECONDS or not call_count:
            operation()
            call_count += 1
        return seconds / (call_count * unit_count)

    return time_round


def open_serving_session(directory: Path | str) -> Any:
    """A SavedModel behind TensorFlow's C API, which is what Serving calls."""
    import c_api

    return c_api.Session(Path(directory))


def serve_cases(cases: Mapping[str, Callable[..., Timer]]) -> None:
    """Each line is [case, *arguments]. The case is set up once, and each line runs a round."""
    result_stream, sys.stdout = sys.stdout, sys.stderr
    timers: dict[str, Any] = {}
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        if line not in timers:
            timers[line] = cases[name](*arguments)
        print(json.dumps(timers[line]()), file=result_stream, flush=True)
