"""How much accuracy comes from rotating all images of a class, with its queries, by one angle.

That protocol leaks a query's label through its angle. It exists in this file alone.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app

import tfsgen
from benchmarks import common
from tfsgen.data.augment import PAPER_ANGLES, make_rotation_matrices, transform
from tfsgen.data.catalog import load_dataset
from tfsgen.data.dataset import Split
from tfsgen.data.episodes import Episode, EpisodePipeline
from tfsgen.data.phases import Phase, TaskShape
from tfsgen.data.sampler import QUERIES, draw_tasks
from tfsgen.evaluation.episodic import EmbeddedSplit, EpisodePredictions
from tfsgen.evaluation.presentation import format_interval
from tfsgen.inference.classifier import Classifier
from tfsgen.inference.loading import StoredModel, create_keras_engine
from tfsgen.layers.ops import to_pixels, to_unit_range
from tfsgen.models.model import ValidationResult
from tfsgen.training.job import run_training
from tfsgen.training.loop import Trainer
from tfsgen.training.request import TrainingRequest, plan_training

DATASET = "fc100"
ANGLE_COUNT = len(PAPER_ANGLES)


def rotate_images(images: tf.Tensor, angle_indices: tf.Tensor) -> tf.Tensor:
    """As the paper preset's `rotate` does, with each image's angle given."""
    matrices = make_rotation_matrices(tf.gather(PAPER_ANGLES, angle_indices))
    return transform(images, matrices, tf.zeros_like(matrices[:, 0]), "CONSTANT")


class ClassAnglePipeline(EpisodePipeline):
    def assemble(self, plan: dict[str, tf.Tensor]) -> Episode:
        episode = super().assemble(plan)
        angle_indices = tf.random.stateless_uniform(
            episode.classes.shape, episode.seed[0], 0, ANGLE_COUNT, tf.int32
        )

        def rotate_by_class(images: tf.Tensor) -> tf.Tensor:
            flat = tf.reshape(images, [-1, *images.shape[3:]])
            return tf.reshape(
                rotate_images(flat, tf.repeat(angle_indices, images.shape[2])), images.shape
            )

        return episode._replace(
            support=rotate_by_class(episode.support), query=rotate_by_class(episode.query)
        )


class RotatedSplit:
    """A split at every angle. Its episodes have the same images as the clean ones of that seed."""

    def __init__(self, split: Split) -> None:
        self.upright = split.compact()
        images, self.image_count = to_unit_range(self.upright.images), len(self.upright.images)
        rotated = [
            to_pixels(rotate_images(images, tf.fill([self.image_count], angle_index)))
            for angle_index in range(ANGLE_COUNT)
        ]
        self.rotated = replace(self.upright, images=np.concatenate(rotated))

    def run(
        self, embedded: EmbeddedSplit, one_angle_per_class: bool, episodes: int, seed: int
    ) -> EpisodePredictions:
        rng, tasks = np.random.default_rng(seed), []
        for task in draw_tasks(self.upright, TaskShape(5, 1, QUERIES), episodes, seed):
            angle_indices = rng.integers(
                ANGLE_COUNT, size=(5, 1 if one_angle_per_class else 1 + QUERIES)
            )
            rows = np.hstack([task.support, task.query]) + angle_indices * self.image_count
            tasks.append(task._replace(support=rows[:, :1], query=rows[:, 1:]))
        return embedded.run_tasks(tasks)


class LeakyTrainer(Trainer):
    def create_pipeline(self, phase: Phase) -> EpisodePipeline:
        return ClassAnglePipeline(self.dataset.split("train"), replace(phase, augment=()))

    def create_validator(self) -> Any:
        rotated, episodes = (
            RotatedSplit(self.dataset.split("validation")),
            self.model.config.validation_episodes,
        )
        classifier = Classifier(
            StoredModel(self.run.path, self.config, create_keras_engine(self.model))
        )

        def validate(step: int) -> ValidationResult:
            outcomes = rotated.run(
                EmbeddedSplit(classifier, rotated.rotated), True, episodes, seed=1
            )
            return ValidationResult({"validation_accuracy": outcomes.summarize()["accuracy"]})

        return validate


def train_with_leak(method: str) -> Any:
    run_dir = Path(common.RUNS.value, f"{method}-{DATASET}-1shot-leak")
    request = TrainingRequest(
        method,
        DATASET,
        run_dir,
        "paper",
        common.DATA_DIR.value,
        fields=common.get_short_run_fields(),
    )
    run_training(plan_training(request), LeakyTrainer)
    return tfsgen.load(run_dir)


def main(_: list[str]) -> None:
    models = []
    for method in ("dam", "protonet"):
        models += [
            (train_with_leak(method), "a class"),
            (common.train_short(method, DATASET), "an image"),
        ]
    if common.FULL.value:
        models.insert(2, (common.train_full(), "an image"))
    test = RotatedSplit(load_dataset(DATASET, common.DATA_DIR.value).split("test"))
    rows = []
    for model, angle_scope in models:
        embedded = EmbeddedSplit(model, test.rotated)
        rotated = (
            test.run(embedded, one_angle_per_class, common.EPISODES.value, 0).summarize()
            for one_angle_per_class in (False, True)
        )
        scores = [
            common.measure_clean_accuracy(model),
            *(format_interval(x["accuracy"], x["ci95"], 1) for x in rotated),
        ]
        rows.append([model.config.method, angle_scope, common.format_episode_count(model), *scores])
    tests = ["Clean test", "Test, one angle an image", "Test, one angle a class"]
    common.print_table(["Method", "Trained with one angle", "Episodes", *tests], rows)


if __name__ == "__main__":
    app.run(main)
