"""The batches that a method needs in each phase of a run."""

from dataclasses import dataclass
from typing import Literal

Augmentation = Literal["rotate", "shift", "flip", "colour", "affine", "crop", "bend"]


@dataclass(frozen=True)
class TaskShape:
    """The size of a few-shot task.

    Attributes:
        ways: The number of classes.
        shots: The number of support images of each class.
        queries: The maximum number of query images of each class.
        vary_shots: Each task draws its number of shots from 1 to `shots`.
        unequal_shots: With `vary_shots`, each class draws its own in half of the tasks.
    """

    ways: int
    shots: int
    queries: int
    vary_shots: bool = False
    unequal_shots: bool = False


@dataclass(frozen=True)
class Phase:
    """Steps [start, stop) of a run.

    Attributes:
        name: Such as "pretrain" or "episodes".
        start: Its first step.
        stop: The step after its last.
        batch_size: The number of tasks, or without a `task` of images.
        task: None for batches of labelled images.
        seed: With the step, it determines each batch.
        augment: Applied to each image independently.
        noise_size: The number of normal values for each class of a task.
        quarter_turns: Without a task: each rotation of a class is a class of its own.
        contrasts: Without a task: a batch has a few images each of classes of one superclass.
    """

    name: str
    start: int
    stop: int
    batch_size: int
    task: TaskShape | None
    seed: int
    augment: tuple[Augmentation, ...]
    noise_size: int = 0
    quarter_turns: bool = False
    contrasts: bool = False
