"""`dam-omniglot` on degraded images of unseen characters, and the time of stroke extraction."""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
from absl import app, flags
from degraded import KINDS
from PIL import Image

import tfsgen
from benchmarks import common
from tfsgen.data.catalog import load_dataset
from tfsgen.preprocessing.preparation import preprocess_images, try_preprocess_images
from tfsgen.utils.errors import InputError
from tfsgen.utils.parallel import parallel_map

SPLIT = flags.DEFINE_string("split", "test", "test or validation.")
CLASS_COUNT, IMAGES_PER_CLASS, WAYS = 100, 4, 20
ORIGINAL_SIZE = 105


def embed_degraded(model: Any, images: np.ndarray, degrade: Callable[..., Any]) -> np.ndarray:
    """Returns features [image, feature]. A rejected image is embedded as a black one."""
    spec = model.config.image

    def preprocess(index: int) -> np.ndarray:
        degraded_image = degrade(images[index], np.random.default_rng(index))
        (result,) = try_preprocess_images([degraded_image], spec)
        return np.zeros(spec.shape, np.uint8) if isinstance(result, InputError) else result.pixels

    pixels = np.stack(list(parallel_map(preprocess, range(len(images)))))
    return np.asarray(model.embed_pixels(pixels))


def measure_accuracies(model: Any, features: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Takes [variant, class, image, feature], of which variant 0 is clean.

    Returns the 1-shot accuracy in percent, as [variant of the queries, episode]. A degraded query's
    support images are each degraded in one of the other ways.
    """
    variant_count = len(features)
    accuracies = np.zeros((variant_count, common.EPISODES.value))
    for episode in range(common.EPISODES.value):
        classes = rng.permutation(CLASS_COUNT)[:WAYS]
        support_index, *query_indices = rng.permutation(IMAGES_PER_CLASS)
        labels = np.repeat(range(WAYS), len(query_indices))
        for variant in range(variant_count):
            other_variants = [other for other in range(1, variant_count) if other != variant]
            support_variants = rng.choice(other_variants, WAYS) * bool(variant)
            task = model.adapt_groups(features[support_variants, classes, support_index][:, None])
            queries = np.concatenate(features[variant, classes][:, query_indices])
            predictions = task.predict_features(queries).argmax(1)
            accuracies[variant, episode] = 100 * np.mean(predictions == labels)
    return accuracies


def main(_: list[str]) -> None:
    model, rng = tfsgen.load("dam-omniglot"), np.random.default_rng(0)
    dataset = load_dataset("omniglot_lake", common.DATA_DIR.value, size=ORIGINAL_SIZE, fit="pad")
    examples = dataset.split(SPLIT.value).sample_examples(IMAGES_PER_CLASS, 0, CLASS_COUNT)
    images = np.concatenate(examples)[..., 0]
    features = {"clean": model.embed(list(images))}
    features |= {degrade.__name__: embed_degraded(model, images, degrade) for degrade in KINDS}
    shape = len(features), CLASS_COUNT, IMAGES_PER_CLASS, -1
    accuracies = measure_accuracies(model, np.stack(list(features.values())).reshape(shape), rng)
    rows = [[name, common.format_mean(x)] for name, x in zip(features, accuracies, strict=True)]
    common.print_table(["Queries", f"{WAYS}-way 1-shot, %"], rows)

    photo = KINDS[-1](images[0], rng).convert("RGB").resize((4000, 3000), Image.Resampling.BICUBIC)
    timer = timeit.Timer(lambda: preprocess_images([photo], model.config.image))
    seconds = min(timer.repeat(repeat=5, number=1))
    print(f"Stroke extraction from a decoded 12-megapixel photo: {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    app.run(main)
