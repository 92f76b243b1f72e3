"""Classification with an enlarged training set: the paper's Tables 2 and 3."""

from collections.abc import Sequence

import numpy as np

from tfsgen.data.dataset import stack_classes
from tfsgen.evaluation.generation.context import MODEL_ROW, EvaluationContext, Network

MODEL_AND_CLASSIC_ROW = "generated + classic"
ROWS = ("none", "copies", "mixup", "classic", MODEL_ROW, MODEL_AND_CLASSIC_ROW)


def compute_accuracies(
    context: EvaluationContext,
    classes: Sequence[int],
    shots: int,
    repeat: int,
    networks: Sequence[Network],
    same_inputs: bool = False,
    rows: Sequence[str] = ROWS,
) -> dict[Network, dict[str, float]]:
    """Trains classifiers on real plus augmented images, and tests them on other real images.

    Every row of a repeat has the same real images, initial weights and number of steps.

    Args:
        context: The evaluation's classes and augmenters.
        classes: Indices into the split's names.
        shots: Real training images a class.
        repeat: Decides the real images, the noise and the initial weights.
        networks: The feature extractors to train a classifier on.
        same_inputs: Whether every repeat uses the real images of repeat 0.
        rows: The augmenters to run. "generated + classic" must directly follow "generated".

    Returns:
        Network -> row -> accuracy in percent.
    """
    if list(networks) == ["scratch"]:
        context = context.downsampled
    partitions = [context.split_class(x, shots, 0 if same_inputs else repeat) for x in classes]
    real = [inputs for inputs, _ in partitions]
    test_images, test_labels = stack_classes([held_out for _, held_out in partitions])
    count, seed = context.config.generated, int(context.make_rng(repeat).integers(2**30))
    added = [inputs[:0] for inputs in real]
    results: dict[Network, dict[str, float]] = {network: {} for network in networks}
    for row in rows:
        for label, class_index in enumerate(classes):
            name, rng = context.split.names[class_index], context.make_rng(class_index, repeat)
            if row == MODEL_AND_CLASSIC_ROW:  # It augments the previous row's samples.
                added[label] = context.classic_on_samples(name, added[label], count, rng)
            elif row != "none":
                added[label] = context.rows[row](name, real[label], count, rng)
        images, labels = stack_classes([np.concatenate(x) for x in zip(real, added, strict=True)])
        for network in networks:
            encode = context.get_encoder(network)
            encoded = encode(images)
            probe = context.get_probe(len(classes), encoded.shape[1] if encoded.ndim == 2 else 0)
            probe.fit(encoded, labels, seed)
            results[network][row] = probe.compute_accuracy(encode(test_images), test_labels)
    return results
