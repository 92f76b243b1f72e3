"""Requests a second and p99 latency of Serving exports, through the C API that the server calls."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import c_api
import grpc_client
import numpy as np
import rest_client
from absl import app
from tiny import make_photo

import tfsgen
from benchmarks import common

DURATION_SECONDS = 3


def measure_load(session: Any, request: Any, caller_count: int) -> str:
    def call_until(deadline: float) -> list[float]:
        times = [time.perf_counter()]
        while times[-1] < deadline:
            session.run(request)
            times.append(time.perf_counter())
        return list(np.diff(times))

    start = time.perf_counter()
    with ThreadPoolExecutor(caller_count) as pool:
        times = np.concatenate(
            list(pool.map(call_until, [start + DURATION_SECONDS] * caller_count))
        )
    return (
        f"{len(times) / (time.perf_counter() - start):.1f}, {1000 * np.percentile(times, 99):.0f}"
    )


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as directory:
        small, large = Path(directory, "small.jpg"), Path(directory, "large.jpg")
        make_photo((640, 480)).save(small)
        make_photo((4000, 3000)).save(large, quality=95)
        exported = tfsgen.load("matchinggan-photos").export(directory, "serving")["serving"]
        session, rows = c_api.Session(exported), []
        for title, files in {
            "3 photos of 640 x 480": [small] * 3,
            "12 of 12 megapixels": [large] * 12,
        }.items():
            session.run(request := grpc_client.to_proto(rest_client.generate_request(files)))
            rows.append(
                [
                    title,
                    *(measure_load(session, request, caller_count) for caller_count in (1, 2, 8)),
                ]
            )
    common.print_table(["Requests a second, p99 in ms", "1 caller", "2", "8"], rows)


if __name__ == "__main__":
    app.run(main)
