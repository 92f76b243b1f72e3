"""Executes a training plan, from an empty or interrupted run directory to a finished one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from tfsgen.export.onnx_graphs import add_graphs
from tfsgen.layers.construction import seed_initializers, use_dtype_policy
from tfsgen.layers.weights import assign_weights
from tfsgen.serialization.model_directory import Graphs
from tfsgen.training.callbacks import check_callbacks
from tfsgen.training.hardware import Hardware, choose_hardware, describe_unused_gpu
from tfsgen.training.loop import Trainer
from tfsgen.training.request import TrainingPlan
from tfsgen.utils.errors import InputError, ParityError
from tfsgen.utils.messages import log


def describe_plan(plan: TrainingPlan) -> dict[str, Any]:
    """Describes a run without starting it.

    Args:
        plan: From `plan_training`.

    Returns:
        JSON values under `run_dir`, `resumes_at`, `config`, `phases`, `split` and `device`.
    """
    config = plan.info.config
    splits = {
        name: {
            "classes": len(split.names),
            "images": int(split.sizes.sum()),
            "names": list(split.names),
        }
        for name, split in plan.dataset.splits.items()
    }
    return {
        "run_dir": str(plan.run.path),
        "resumes_at": plan.run.read_progress().step,
        "config": config.to_dict(),
        "phases": {phase.name: phase.stop - phase.start for phase in config.spec.phases},
        "split": splits,
        "device": _set_up_hardware(plan).to_dict(),
    }


def run_training(
    plan: TrainingPlan,
    trainer_class: type[Trainer] = Trainer,
    get_graphs: Callable[[], Graphs] | None = None,
    callbacks: Any = None,
) -> None:
    """Trains in the plan's directory, or resumes there. A finished run is not trained further.

    Args:
        plan: From `plan_training`.
        trainer_class: `Trainer`, or a subclass that changes the batches or the validation.
        get_graphs: Returns ONNX graphs of the plan's config that were converted elsewhere. By
            default they are converted after the training.
        callbacks: Keras callbacks.
    """
    config, run, callbacks = plan.info.config, plan.run, check_callbacks(callbacks)
    for note in plan.dataset.notes:
        log(note)
    hardware = _set_up_hardware(plan)
    with run.lock() if hardware.is_chief else nullcontext(), _synchronize_workers(hardware):
        if hardware.is_chief:
            run.initialize(plan.info, plan.class_names)
        hardware.wait_for_workers()
        if not run.info_file.exists():
            raise InputError(
                f"This worker cannot see the chief's files in {run.path}. Give every worker the "
                "same --run_dir, on a shared file system."
            )
        progress = run.read_progress()
        if progress.step == config.training.steps or progress.stopped_early:
            log(f"{run.path} is already trained.")
        else:
            action = f"Training {config.method}"
            if progress.step:
                action = f"Resuming {config.method} at step {progress.step}"
            log(f"{action}: {config.training.seen_classes} classes, on {hardware.to_text()}.")
            model = _build_model(plan, hardware)
            trainer_class(model, run, hardware, plan.dataset, callbacks).train()
        if hardware.is_chief:
            try:
                add_graphs(run, get_graphs)
            except ParityError:
                log(f"{run.path} will run on TensorFlow: its outputs differ on ONNX Runtime.")


def _set_up_hardware(plan: TrainingPlan) -> Hardware:
    hardware = choose_hardware(plan.info.config)
    if explanation := describe_unused_gpu():
        log(explanation)
    return hardware


def _build_model(plan: TrainingPlan, hardware: Hardware) -> Any:
    """Creates and compiles the model, and assigns the plan's initial weights."""
    config = plan.info.config
    scope = nullcontext() if tf.distribute.has_strategy() else hardware.strategy.scope()
    with scope, use_dtype_policy(hardware.precision), seed_initializers(config.training.seed):
        model = config.model_class(config)
        model.compile()
    if plan.initial_weights:
        variables = model.get_named_weights()
        names = model.get_transferable_weights() if plan.info.init else plan.initial_weights
        assign_weights(
            {name: variables[name] for name in names}, plan.initial_weights, plan.info.init
        )
    return model


@contextmanager
def _synchronize_workers(hardware: Hardware) -> Iterator[None]:
    """Keeps every worker in the block until the chief has written the run."""
    try:
        yield
        hardware.wait_for_workers()
    except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
        raise InputError(
            "Another worker stopped responding. Run the same command on every worker to resume."
        ) from error
