"""Trains the metric that ships with each pretrained backbone, and writes `tfsgen/bundled/metrics`.

It sees only classes that every benchmark trains on, and synthetic ones.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

import tfsgen
from benchmarks import common
from benchmarks.build import synthetic_domains
from tfsgen.data.catalog import load_dataset
from tfsgen.data.episodes import Episode
from tfsgen.data.sampler import normalize_rows
from tfsgen.layers.construction import seed_initializers, use_dtype_policy
from tfsgen.layers.optimizers import FusedAdam, create_learning_rate_schedule
from tfsgen.serialization import backbones
from tfsgen.serialization.feature_cache import cache_features
from tfsgen.utils.arrays import save_arrays

BACKBONES = flags.DEFINE_list(
    "backbones", list(backbones.HUB_CHECKPOINTS), "Whose metrics to train."
)
STEPS, LEARNING_RATE = 2000, 3e-3
QUERIES = 4
# Chosen on the pools of `photo_sets`, as the baselines' weight of that block is.
FIRST_BLOCK_BIASES = {"vit": 0.5, "mobilenet": 1.5, "resnet": 0.5}


def load_training_classes(*benchmarks: str, images: int, max_classes: int) -> np.ndarray:
    """uint8 [class, image, ...], of the classes that all those splits of one data set train on."""
    splits = [load_dataset(x, common.DATA_DIR.value).split("train") for x in benchmarks]
    common_classes = splits[0].select(
        sorted(set.intersection(*(set(x.names) for x in splits)))[:max_classes]
    )
    return np.stack([common_classes.images[rows[:images]] for rows in common_classes.members])


def iter_domains() -> Iterator[tuple[str, int, np.ndarray]]:
    """Each one's name, how often it is drawn, and its images."""
    rng = np.random.default_rng(0)
    cifar = load_training_classes("fc100", "cifar_fs", images=200, max_classes=100)
    letters = load_training_classes("omniglot", "omniglot_lake", images=10, max_classes=160)
    glyphs = load_training_classes("glyphs", images=10, max_classes=40)
    backgrounds = cifar[:, 100:].reshape(-1, *cifar.shape[2:])
    yield "cifar", 4, synthetic_domains.upsample_classes(cifar[:, :20])
    yield "off centre", 1, synthetic_domains.render_off_centre(cifar[:, 20:30], rng)
    yield (
        "objects",
        2,
        synthetic_domains.render_objects(
            cifar[:5, 30:42].reshape(60, 32, 32, 3), backgrounds, rng, 1
        ),
    )
    yield (
        "shelves",
        2,
        synthetic_domains.render_objects(
            cifar[5:10, 30:40].reshape(50, 32, 32, 3), backgrounds, rng, 4
        ),
    )
    yield "omniglot", 1, synthetic_domains.upsample_classes(letters[:50])
    yield (
        "emnist",
        1,
        synthetic_domains.upsample_classes(
            load_training_classes("emnist", images=10, max_classes=28)
        ),
    )
    yield "badges", 1, synthetic_domains.render_badges(letters[100:140, 0], backgrounds, rng, 0.5)
    yield "dim badges", 2, synthetic_domains.render_badges(glyphs[:, 0], backgrounds, rng, 1.0)
    yield "textures", 1, synthetic_domains.render_textures(40, rng, 2)
    yield "coloured textures", 1, synthetic_domains.render_textures(30, rng, 20)


def embed_domains(model: Any) -> list[np.ndarray]:
    """Features [class, image, feature], each domain as many times as it is drawn."""
    embed, domain_features = (
        cache_features(model.config.spec.feature_cache_key, model.embed_pixels),
        [],
    )
    for _, repeat_count, images in iter_domains():
        features = embed(images.reshape(-1, *images.shape[2:]))
        domain_features += [features.reshape(*images.shape[:2], -1)] * repeat_count
    return domain_features


def perturb_task(
    task: np.ndarray, block_sizes: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Shrinks the classes and groups them into similar families, as a user's often are.

    Otherwise the network learns to recognize each domain by its statistics.
    """
    means = task.mean(1, keepdims=True)
    family_centres = means[rng.integers(len(task), size=len(task) // 3 + 1)]
    families = family_centres[rng.integers(len(family_centres), size=len(task))]
    separation = rng.uniform(0.3, 1) if rng.random() < 0.6 else 1
    task = families + separation * (means - families + rng.uniform(0.5, 1.1) * (task - means))
    blocks = np.split(task, np.cumsum(block_sizes)[:-1], -1)
    return (
        np.concatenate([*map(normalize_rows, blocks)], -1)
        * (sum(block_sizes) / len(block_sizes)) ** 0.5
    )


def sample_episode(
    features: np.ndarray, block_sizes: Sequence[int], rng: np.random.Generator
) -> Episode:
    """Two to all of the classes. A third of the tasks have unequal shots."""
    classes, images, _ = features.shape
    ways = classes if rng.random() < 0.4 else round(np.exp(rng.uniform(0.6, np.log(classes))))
    shots = min(rng.choice([1, 1, 1, 2, 3, 5, 5, 6, 12]), images - QUERIES)
    task = perturb_task(features[rng.permutation(classes)[:ways]], block_sizes, rng)
    task = task[None, :, rng.permutation(images)[: shots + QUERIES]]
    counts = rng.integers(1, shots + 1, (ways, 1)) if rng.random() < 1 / 3 else [[shots]] * ways
    mask = (np.arange(shots) < counts).astype(np.float32)[None]
    query_mask, unused = np.ones((1, ways, QUERIES), np.float32), np.float32(0)
    return Episode(task[:, :, :shots], mask, task[:, :, shots:], query_mask, unused, unused, unused)


def train_metric(config: Any, features: list[np.ndarray], steps: int) -> dict[str, np.ndarray]:
    with use_dtype_policy("float32"), seed_initializers(0):
        model = config.model_class(config)
    model.head.hypernetwork.first_block_bias.assign(FIRST_BLOCK_BIASES[config.network])
    optimizer = FusedAdam(create_learning_rate_schedule("cosine", LEARNING_RATE, steps, 1))
    model.compile(optimizer)
    rng, call_hypernetwork = np.random.default_rng(0), model.head.hypernetwork.call
    # Noise on what the network reads, in place of the paper's Eq. 3, keeps its function smooth.
    tf.random.set_seed(0)
    noise_stddev = np.float32([0.3] * 4 + [0] * 4)
    model.head.hypernetwork.call = lambda x, *other_inputs: call_hypernetwork(
        x + noise_stddev * tf.random.normal(x.shape), *other_inputs
    )
    rows, mask = (tf.TensorSpec([1, None, None, *x]) for x in ([model.feature_size], []))
    episode_spec = Episode(rows, mask, rows, mask, *[tf.TensorSpec([])] * 3)
    step = tf.function(model.train_step, input_signature=[episode_spec], autograph=False)
    for index in range(steps):
        step(sample_episode(features[index % len(features)], model.head.block_sizes, rng))
    weights = model.get_named_weights().items()
    return {name: x.numpy() for name, x in weights if not name.startswith("embedding/")}


def main(_: list[str]) -> None:
    for name in BACKBONES.value:
        model = tfsgen.load(name)
        weights = train_metric(model.config, embed_domains(model), common.STEPS.value or STEPS)
        save_arrays(backbones.get_shipped_metric_file(model.config.network), weights)
        print(f"Trained {name}'s metric. Increment _CACHE_VERSION in serialization/backbones.py.")


if __name__ == "__main__":
    app.run(main)
