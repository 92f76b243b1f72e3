"""Compares two devices, and two workers on loopback, with one device with the same batch."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from tiny import TINY_CLASSIFIER, TINY_GENERATOR, make_patterns, make_tiny_fields, write_classes

import tfsgen
from tfsgen.serialization.run_directory import RunDirectory
from tfsgen.utils.arrays import load_arrays

SHORT_RUN = {"preset": "quick", "steps": 6, "precision": "float32"}
RUNS = {
    "dam": TINY_CLASSIFIER | SHORT_RUN | {"pretrain_fraction": 0.5},
    "protonet": make_tiny_fields("protonet", "quick", network="strokes", pretrain_fraction=0.5)
    | SHORT_RUN,
    "matchinggan": TINY_GENERATOR | SHORT_RUN,
}


@pytest.fixture(scope="module")
def reference_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("reference")
    write_classes(root / "shapes", make_patterns(15, 4))
    for method, fields in RUNS.items():
        tfsgen.train(method, root / "shapes", root / method, **fields)
    return root


def start_training(
    reference_root, output_directory, setup_code="", methods=tuple(RUNS), **environment
):
    shapes, runs = str(reference_root / "shapes"), str(output_directory)
    code = f"""
        import signal, tensorflow as tf, tfsgen
        from tfsgen.training import job, loop
        loop.CHECKPOINT_SECONDS, loop.plot_curves = -1, lambda *_: None
        job.add_graphs = lambda *_: None
        {setup_code}
        for method, fields in { {name: RUNS[name] for name in methods}!r}.items():
            tfsgen.train(method, {shapes!r}, {runs!r} + "/" + method, **fields)
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


def wait_for_processes(processes, timeout=400):
    try:
        return [process.communicate(timeout=timeout)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()


def assert_same_training(first, second, methods=tuple(RUNS)):
    for method in methods:
        histories = [
            RunDirectory(root / method).read_progress().history for root in (first, second)
        ]
        losses = [[row["loss"] for row in history] for history in histories]
        assert losses[0] == pytest.approx(losses[1], rel=2e-3, abs=2e-3)
        expected, actual = (load_arrays(root / method / "weights.npz") for root in (first, second))
        # Adam turns the rounding of a gradient near zero into a whole step, so a few may differ.
        differences = np.concatenate(
            [np.abs(expected[name] - actual[name]).ravel() for name in expected]
        )
        assert np.quantile(differences, 0.99) < 1e-4


def test_two_devices_match_one(reference_root, tmp_path):
    mirrored = (
        "cpu, half = tf.config.list_physical_devices('CPU')[0], "
        "tf.config.LogicalDeviceConfiguration(); "
        "tf.config.set_logical_device_configuration(cpu, [half, half]); "
        "both = tf.distribute.MirroredStrategy(['CPU:0', 'CPU:1']); "
        "tf.distribute.experimental_set_strategy(both)"
    )
    process = start_training(reference_root, tmp_path, mirrored)
    (log,) = wait_for_processes([process])
    assert process.returncode == 0, log[-3000:]
    assert_same_training(reference_root, tmp_path)


def start_workers(reference_root, output_directory, second_worker_code=""):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{x.getsockname()[1]}" for x in (a, b)]}
    tasks = ({"cluster": cluster, "task": {"type": "worker", "index": index}} for index in (0, 1))
    # A collective blocks one thread until another thread has run its part.
    return [
        start_training(
            reference_root,
            output_directory,
            setup_code,
            ["dam"],
            TF_CONFIG=json.dumps(task),
            TF_NUM_INTEROP_THREADS="4",
        )
        for task, setup_code in zip(tasks, ("", second_worker_code), strict=True)
    ]


@pytest.mark.slow
def test_two_workers_resume_after_one_is_killed_and_match_one_device(reference_root, tmp_path):
    kill_after_two_steps = (
        "loop.Monitor.record = lambda _, x: x['step'] < 2 or signal.raise_signal(signal.SIGKILL)"
    )
    first, second = start_workers(reference_root, tmp_path, kill_after_two_steps)
    logs = wait_for_processes([first, second])
    assert second.returncode == -signal.SIGKILL, logs[1][-3000:]
    assert "Another worker stopped responding" in logs[0], logs[0][-3000:]
    assert RunDirectory(tmp_path / "dam").read_progress().step in (1, 2)
    restarted = start_workers(reference_root, tmp_path)
    logs = wait_for_processes(restarted)
    assert [process.returncode for process in restarted] == [0, 0], logs[0][-3000:]
    assert "Resuming dam" in logs[1]
    assert_same_training(reference_root, tmp_path, ["dam"])
