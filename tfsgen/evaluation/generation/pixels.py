"""Two metrics that need no trained judge: second source, and identity in pixels."""

from itertools import product

import numpy as np
from scipy.spatial.distance import cdist

from tfsgen.data.dataset import stack_classes
from tfsgen.evaluation.generation.augmenters import Augmenter, SampleDirectory
from tfsgen.evaluation.generation.context import MODEL_ROW, EvaluationContext
from tfsgen.evaluation.generation.quality import Scores, count_judge_images, sample_class
from tfsgen.layers.ops import to_pixels, to_unit_range
from tfsgen.layers.warp import CONTROL_GRID_SIZE, warp_images

_MAX_CLASSES = 20
_GALLERY_SIZE, _REAL_QUERY_COUNT = 10, 30  # Images a class.
_MAX_SHIFT = 3  # Pixels.
_NOISE_STDDEV = 3.0  # Grey levels.


def compute_pixel_scores(context: EvaluationContext) -> Scores:
    """Computes both metrics on the first repeat's inputs, for up to 20 classes.

    Args:
        context: The evaluation's classes and augmenters.

    Returns:
        Row -> `compute_second_source` and, for grey images, `pixel_identity`, where they apply.
    """
    config, classes = context.config, range(min(_MAX_CLASSES, len(context.split.names)))
    real = [sample_class(context, "copies", index, 0) for index in classes]
    results: Scores = {row: {} for row in context.rows}
    for row in ("mixup", MODEL_ROW):
        augmenter = context.rows[row]
        if config.shots > 1 and not isinstance(augmenter, SampleDirectory):
            fractions = [
                compute_second_source(augmenter, real[i].inputs, config.samples, i) for i in classes
            ]
            results[row]["second_source"] = float(np.median(fractions))
    if context.spec.channels == 1:
        real_queries, gallery = [], []
        for index in classes:
            held_out, reserved = np.split(real[index].others, [-count_judge_images(context, index)])
            real_queries.append(held_out[:_REAL_QUERY_COUNT])
            gallery.append(reserved[:_GALLERY_SIZE])
        real_accuracy = max(compute_pixel_accuracy(real_queries, gallery), 1e-9)
        for row in ("classic", MODEL_ROW):
            samples = [sample_class(context, row, index, 0).samples for index in classes]
            results[row]["pixel_identity"] = (
                compute_pixel_accuracy(samples, gallery) / real_accuracy
            )
    return results


def compute_second_source(
    augmenter: Augmenter, inputs: np.ndarray, count: int, seed: int
) -> np.ndarray:
    """Measures how much each sample depends on its second most influential input.

    Each input is perturbed in turn, and the samples are generated again from the same noise. Only
    the central half of a photo is compared, so a borrowed background does not count.

    Args:
        augmenter: The generator or control.
        inputs: uint8 [input, size, size, channels].
        count: The number of samples.
        seed: Decides the perturbations and the noise.

    Returns:
        float [count]: the second largest change of each sample, over the sum of its changes.
    """
    rng, size = np.random.default_rng(seed), inputs.shape[1]
    if inputs.shape[-1] == 1:
        field = rng.standard_normal(
            (len(inputs), CONTROL_GRID_SIZE * CONTROL_GRID_SIZE, 2), np.float32
        )
        field /= size * np.sqrt((field**2).sum(2).mean(1))[:, None, None]  # To one pixel, RMS.
        perturbed, margin = to_pixels(warp_images(to_unit_range(inputs), field)).numpy(), 0
    else:
        noisy = np.rint(inputs + rng.normal(0, _NOISE_STDDEV, inputs.shape))
        perturbed, margin = noisy.clip(0, 255).astype(np.uint8), size // 4

    def generate(images: np.ndarray) -> np.ndarray:
        samples = augmenter("", images, count, np.random.default_rng(seed))
        return samples[:, margin : size - margin, margin : size - margin].astype(np.int16)

    unperturbed, changes = generate(inputs), []
    for index in range(len(inputs)):
        images = inputs.copy()
        images[index] = perturbed[index]
        changes.append(np.abs(generate(images) - unperturbed).mean((1, 2, 3)))
    ranked = np.sort(changes, axis=0)
    return np.asarray(ranked[-2] / np.maximum(ranked.sum(0), 1e-9))


def compute_pixel_accuracy(queries: list[np.ndarray], gallery: list[np.ndarray]) -> float:
    """Classifies by the nearest gallery image in L1 distance, at its best shift of up to 3 px.

    Args:
        queries: One uint8 [image, size, size, channels] array a class.
        gallery: The same, with the classes in the same order.

    Returns:
        The fraction of the queries that are classified correctly.
    """
    query_images, expected = stack_classes(queries)
    gallery_images, labels = stack_classes(gallery)
    size, flat = gallery_images.shape[1], query_images.reshape(len(query_images), -1)
    padding = (_MAX_SHIFT, _MAX_SHIFT)
    padded = np.pad(gallery_images, [(0, 0), padding, padding, (0, 0)], "edge")
    distances = np.full((len(flat), len(padded)), np.inf)
    for top, left in product(range(2 * _MAX_SHIFT + 1), repeat=2):
        shifted = padded[:, top : top + size, left : left + size].reshape(len(padded), -1)
        distances = np.minimum(distances, cdist(flat, shifted, "cityblock"))
    return float(np.mean(labels[distances.argmin(1)] == expected))
