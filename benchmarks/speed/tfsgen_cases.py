"""tfsgen's implementation of each case."""

import math
import subprocess
import sys
import time
from functools import cache
from itertools import count
from typing import Any

import numpy as np

import tfsgen
from benchmarks.speed.training import create_step_timer
from benchmarks.speed.worker import Timer, create_timer, open_serving_session, serve_cases
from tfsgen.training.hardware import choose_hardware, choose_threads


def set_up_step(method: str, dataset: str, fields: dict[str, Any]) -> Timer:
    config = tfsgen.configure(method, dataset, **fields)
    choose_threads(config)  # As in the `train` command.
    return create_step_timer(config.model_class, config, choose_hardware(config))


@cache
def load_conv4(format: str) -> Any:
    fields = {"preset": "paper", "steps": 1, "validation_episodes": 1}
    run = tfsgen.train("protonet", "fc100", "conv4", **fields)
    return run if format == "run" else tfsgen.load(run.export("conv4_dist", format)[format])


def set_up_evaluation(format: str) -> Timer:
    return create_timer(lambda: load_conv4(format).evaluate(ways=5, shots=1, episodes=600))


def set_up_query(format: str) -> Timer:
    images = np.load("fc100-test.npy")[:5, :2]
    task, image = load_conv4(format).adapt(images[:, 0], range(5)), images[0, 1]
    if format != "savedmodel":
        return create_timer(lambda: task.predict(image))
    session = open_serving_session(load_conv4(format).path)
    return create_timer(lambda: session("classify", query=image[None], **task.state))


def set_up_generation(format: str) -> Timer:
    model, images = tfsgen.load("matchinggan-omniglot"), np.load("glyphs.npy")
    if format != "run":
        model = tfsgen.load(model.export("gan_dist", format)[format])
    if format == "savedmodel":
        model.stored.engine = open_serving_session(model.path)
    return create_timer(lambda: model.generate(images, 512))


def measure_time_to_accuracy(
    dataset: str, target_accuracy: float, seed: int, max_seconds: float
) -> Any:
    """Times the shortest whole `train` command that reaches it, of 125, 177, 250 ... steps."""
    for steps in (round(125 * 2 ** (index / 2)) for index in count()):
        start, run = time.perf_counter(), f"{dataset}-{seed}-{steps}"
        train = f"train --method=dam --dataset={dataset} --preset=quick --steps={steps}"
        command = [
            sys.executable,
            "-m",
            "tfsgen",
            *train.split(),
            f"--run_dir={run}",
            f"--seed={seed}",
        ]
        subprocess.run(command, stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - start
        accuracy = tfsgen.load(run).evaluate(split="validation", shots=1, episodes=600)["accuracy"]
        print(f"{run}: {accuracy:.1f}% in {seconds:.0f} s.")
        if accuracy >= target_accuracy or seconds > max_seconds:
            break
    return lambda: seconds if accuracy >= target_accuracy else math.inf


if __name__ == "__main__":
    serve_cases(
        {
            "step": set_up_step,
            "evaluate": set_up_evaluation,
            "query": set_up_query,
            "generate": set_up_generation,
            "time_to_accuracy": measure_time_to_accuracy,
        }
    )
