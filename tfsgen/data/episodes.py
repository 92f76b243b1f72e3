"""Seeded tf.data batches. The batch of a step depends on (seed, step) and nothing else."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfsgen.data.augment import augment, make_pose_matrices
from tfsgen.data.dataset import Split
from tfsgen.data.phases import Phase
from tfsgen.data.sampler import BatchSampler, SuperclassSampler, TaskSampler
from tfsgen.layers.ops import to_unit_range

RESIDENT_BYTES = 2**30  # Larger splits stay on disk and are gathered by the input pipeline.
_PLANS_PER_CALL = 16


class Episode(NamedTuple):
    """A batch of tasks. Images are floats in [-1, 1]; a query's label is its index on `way`.

    From a split that holds features in place of images, each image is one `feature` axis. All
    tensors are float32, except for the integers `classes` and `seed`.
    """

    support: tf.Tensor  # [task, way, shot, height, width, channels]
    support_mask: tf.Tensor  # [task, way, shot], 1 for an image and 0 for padding
    query: tf.Tensor  # [task, way, query, height, width, channels]
    query_mask: tf.Tensor  # [task, way, query]
    classes: tf.Tensor  # [task, way], the index among the training classes, or -1
    noise: tf.Tensor  # [task, way, noise], standard normal
    seed: tf.Tensor  # [task, 2], for dropout


class LabelledBatch(NamedTuple):
    """A batch for ordinary classification."""

    images: tf.Tensor  # [image, height, width, channels]
    labels: tf.Tensor  # [image]


class EpisodePipeline:
    """One phase's batches, in two stages.

    `create_plans` chooses rows on the host. `assemble` runs where the training step does, and
    gathers and augments there, so only indices cross to a GPU.
    """

    def __init__(self, split: Split, phase: Phase) -> None:
        self.phase = phase
        self._resident = None
        if split.sizes.sum() * split.images[0].nbytes <= RESIDENT_BYTES:
            split = split.compact()
            self._resident = tf.Variable(split.images, trainable=False)
        self._split = split
        self._sampler = TaskSampler(split, self.phase.task) if self.phase.task else None
        self._batches = (SuperclassSampler if phase.contrasts else BatchSampler)(
            split, phase.batch_size
        )

    def dataset(self, start: int | None = None) -> tf.data.Dataset:
        """Returns the batches from step `start`, or from the phase's first, for `Model.fit`."""
        return self.create_plans(start).map(self.assemble)

    def create_plans(self, start: int | None = None) -> tf.data.Dataset:
        """Returns the inputs of `assemble`, from step `start` or from the phase's first."""
        example = self._make_plan(0)

        def stack_plans(steps: np.ndarray) -> list[np.ndarray]:
            plans = list(map(self._make_plan, steps))
            return [np.stack([plan[name] for plan in plans]) for name in example]

        def make_plans(steps: tf.Tensor) -> dict[str, tf.Tensor]:
            values = tf.numpy_function(stack_plans, [steps], [x.dtype for x in example.values()])
            pairs = zip(example.items(), values, strict=True)
            return {name: tf.ensure_shape(value, [None, *x.shape]) for (name, x), value in pairs}

        first = self.phase.start if start is None else start
        options = tf.data.Options()
        # There is nothing to tune, and closing an iterator waits up to a minute for the tuner.
        options.autotune.enabled = False
        steps = tf.data.Dataset.range(first, self.phase.stop)
        # A call into Python costs more than a plan of indices does.
        plans_per_call = 1 if self._resident is None else _PLANS_PER_CALL
        plans = steps.batch(plans_per_call).map(make_plans).prefetch(2).unbatch()
        # `Model.fit` shows its progress only for a dataset of known length.
        plans = plans.apply(tf.data.experimental.assert_cardinality(len(steps)))
        return plans.with_options(options)

    def _make_plan(self, step: int) -> dict[str, np.ndarray]:
        size = self.phase.batch_size
        rng = np.random.default_rng([self.phase.seed, step])
        plan: dict[str, np.ndarray] = {"seed": rng.integers(2**30, size=(size, 2), dtype=np.int32)}
        if self._sampler:
            tasks = [self._sampler.draw(rng) for _ in range(size)]
            plan |= {name: np.stack([getattr(t, name) for t in tasks]) for name in tasks[0]._fields}
            rows = np.concatenate([plan.pop("support"), plan.pop("query")], 2)
            noise_shape = (*rows.shape[:2], self.phase.noise_size)
            plan["noise"] = rng.standard_normal(noise_shape, np.float32)
        else:
            plan["classes"], rows, plan["poses"] = self._batches.draw(rng)
        if self._resident is None:
            return plan | {"pixels": np.asarray(self._split.images[rows])}
        return plan | {"rows": rows}

    def assemble(self, plan: dict[str, tf.Tensor]) -> Episode | LabelledBatch:
        """Gathers and augments the images of one element of `create_plans`."""
        phase = self.phase
        pixels = plan["pixels"] if "pixels" in plan else tf.gather(self._resident, plan["rows"])
        if self._split.holds_features:
            return self._make_episode(pixels, plan)
        images = tf.reshape(to_unit_range(pixels), [-1, *self._split.images.shape[1:]])
        seed = plan["seed"][0]
        if self._sampler is None:
            labels, matrix = plan["classes"], None
            if phase.quarter_turns:
                labels, matrix = (
                    labels * self._batches.POSES + plan["poses"],
                    make_pose_matrices(plan["poses"]),
                )
            return LabelledBatch(augment(images, phase.augment, seed, matrix), labels)
        return self._make_episode(
            tf.reshape(augment(images, phase.augment, seed), pixels.shape), plan
        )

    def _make_episode(self, images: tf.Tensor, plan: dict[str, tf.Tensor]) -> Episode:
        shots = plan["support_mask"].shape[2]
        return Episode(
            support=images[:, :, :shots],
            support_mask=plan["support_mask"],
            query=images[:, :, shots:],
            query_mask=plan["query_mask"],
            classes=plan["classes"],
            noise=plan["noise"],
            seed=plan["seed"],
        )
