"""A classifier's inference signatures, and the cases on which an export is compared with Keras."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from tfsgen.layers.ops import to_unit_range
from tfsgen.layers.signature import (
    Shapes,
    Signature,
    Tensors,
    add_task_axis,
    check_condition,
    check_range,
    remove_task_axis,
)
from tfsgen.models.classifier.config import ClassifierConfig
from tfsgen.models.classifier.spec import MAX_CLASSES
from tfsgen.models.model import STRING_VECTOR, Engine, ParityCase, Prepare
from tfsgen.models.spec import SignatureSizes

if TYPE_CHECKING:
    from tfsgen.models.classifier.model import FewShotClassifier

_MIN_CLASSES = 2
_FILE_CASE_CLASSES = 3


def create_pixel_signatures(
    model: FewShotClassifier, sizes: SignatureSizes
) -> dict[str, Signature]:
    """Creates the signatures that take uint8 images or features of one task.

    Args:
        model: The classifier.
        sizes: The fixed numbers of classes, shots and queries. None leaves an axis dynamic.

    Returns:
        `adapt`, `classify` and `predict`. Also `embed`, `adapt_features` and `classify_features`,
        for callers that embed an image once and use it in many tasks.
    """
    config = model.config

    def embed(images: tf.Tensor) -> tf.Tensor:
        return model.embed(to_unit_range(images))

    def adapt(features: tf.Tensor, mask: tf.Tensor) -> Tensors:
        return remove_task_axis(model.adapt(features[None], mask[None]))

    def classify(features: tf.Tensor, inputs: Tensors) -> Tensors:
        state = add_task_axis(inputs, "query", "features")
        return remove_task_axis(
            {"probabilities": model.compute_probabilities(state, features[None])}
        )

    task_shape = [config.spec.fixed_ways or sizes.ways, sizes.shots]
    images_spec = [sizes.batch, *config.image.shape], tf.uint8
    features_spec = [sizes.batch, model.feature_size], tf.float32
    mask: Shapes = {"mask": (task_shape, tf.float32)}
    support: Shapes = {"support": ([*task_shape, *config.image.shape], tf.uint8), **mask}
    adapt_features = Signature(
        lambda x: adapt(x["features"], x["mask"]),
        lambda: {"features": ([*task_shape, model.feature_size], tf.float32), **mask},
    )
    return {
        "adapt": Signature(lambda x: adapt(embed(x["support"]), x["mask"]), lambda: support),
        "classify": Signature(
            lambda x: classify(embed(x["query"]), x),
            lambda: {"query": images_spec, **adapt_features.get_output_shapes()},
            batch_input="query",
        ),
        "predict": Signature(
            lambda x: classify(embed(x["query"]), adapt(embed(x["support"]), x["mask"])),
            lambda: {**support, "query": images_spec},
            batch_input="query",
        ),
        "embed": Signature(
            lambda x: {"features": embed(x["images"])},
            lambda: {"images": images_spec},
            batch_input="images",
        ),
        "adapt_features": adapt_features,
        "classify_features": Signature(
            lambda x: classify(x["features"], x),
            lambda: {"features": features_spec, **adapt_features.get_output_shapes()},
            batch_input="features",
        ),
    }


def generate_pixel_cases(
    config: ClassifierConfig,
    engine: Engine,
    sizes: SignatureSizes,
    requested: SignatureSizes,
    images: np.ndarray,
) -> Iterator[ParityCase]:
    """Generates a case for each pixel signature, as `FewShotModel` describes."""
    way_count = config.spec.fixed_ways or requested.ways or _MIN_CLASSES
    shot_count = requested.shots or 1
    padded_shape = config.spec.fixed_ways or sizes.ways or way_count, sizes.shots or shot_count
    mask = np.zeros(padded_shape, np.float32)
    mask[:way_count, :shot_count] = 1
    mask[0, max(1, shot_count - 1) :] = 0  # The first class has one shot less than the others.
    rng = np.random.default_rng(mask.shape)
    support = rng.integers(len(images), size=mask.shape)
    query = rng.integers(len(images), size=sizes.batch or requested.batch or 1)
    features = engine("embed", images=images)["features"]
    state = engine("adapt_features", features=features[support], mask=mask)
    expected = engine("classify_features", features=features[query], **state)
    support_inputs = {"support": images[support], "mask": mask}
    yield ParityCase("adapt", support_inputs, state)
    yield ParityCase("classify", {"query": images[query], **state}, expected)
    yield ParityCase("predict", support_inputs | {"query": images[query]}, expected)
    yield ParityCase("embed", {"images": images[query]}, {"features": features[query]})
    yield ParityCase("adapt_features", {"features": features[support], "mask": mask}, state)
    yield ParityCase("classify_features", {"features": features[query], **state}, expected)


def create_file_signatures(model: FewShotClassifier, prepare: Prepare) -> dict[str, Signature]:
    """Creates the signatures that take encoded image files and string labels.

    Args:
        model: The classifier.
        prepare: Decodes and preprocesses the files.

    Returns:
        `predict_encoded`, `adapt_encoded` and `classify_encoded`.
    """
    on_pixels = create_pixel_signatures(model, SignatureSizes())

    def adapt(inputs: Tensors) -> Tensors:
        files, labels = inputs["support_bytes"], inputs["labels"]
        message = "give one label for each support image"
        files = check_condition(tf.size(labels) == tf.size(files), message, files)
        features = on_pixels["embed"].call_inline(images=prepare(files))["features"]
        classes, class_indices = tf.unique(labels[: tf.shape(features)[0]])
        support, mask = _group_by_class(model, features, class_indices, tf.size(classes))
        state = on_pixels["adapt_features"].call_inline(features=support, mask=mask)
        return state | {"classes": classes}

    def classify(inputs: Tensors) -> Tensors:
        state = {name: inputs[name] for name in on_pixels["adapt_features"].get_output_shapes()}
        outputs = on_pixels["classify"].call_inline(query=prepare(inputs["query_bytes"]), **state)
        labels = tf.gather(inputs["classes"], tf.argmax(outputs["probabilities"], 1))
        return outputs | {"label": labels, "classes": tf.identity(inputs["classes"])}

    support_inputs: Shapes = {"support_bytes": STRING_VECTOR, "labels": STRING_VECTOR}
    adapt_encoded = Signature(adapt, lambda: support_inputs)
    return {
        "predict_encoded": Signature(
            lambda x: classify(x | adapt(x)),
            lambda: {**support_inputs, "query_bytes": STRING_VECTOR},
        ),
        "adapt_encoded": adapt_encoded,
        "classify_encoded": Signature(
            classify, lambda: {"query_bytes": STRING_VECTOR, **adapt_encoded.get_output_shapes()}
        ),
    }


def _group_by_class(
    model: FewShotClassifier, features: tf.Tensor, class_indices: tf.Tensor, class_count: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Turns features [image, feature] into padded support [way, shot, feature] and its mask."""
    config, fixed_ways = model.config, model.config.spec.fixed_ways
    class_count = check_range(
        class_count, fixed_ways or _MIN_CLASSES, fixed_ways or MAX_CLASSES, "the number of classes"
    )
    membership = tf.one_hot(class_indices, class_count, dtype=tf.int32)
    shot_indices = tf.reduce_sum(tf.cumsum(membership, exclusive=True) * membership, 1)
    shot_indices %= (
        config.spec.max_support_rows // class_count
    )  # Past the limit, a row averages examples.
    shot_count = tf.reduce_max(shot_indices) + 1
    class_pair_count = tf.cast(class_count * (class_count - 1), tf.float32)
    pair_count = tf.cast(shot_count**2, tf.float32) * class_pair_count
    shot_count = check_condition(
        pair_count <= config.spec.max_pairs,
        f"over {config.spec.max_pairs} pairs of images",
        shot_count,
    )
    indices, shape = tf.stack([class_indices, shot_indices], 1), [class_count, shot_count]
    sums = tf.scatter_nd(indices, features, [*shape, model.feature_size])
    mask = tf.scatter_nd(indices, tf.ones_like(class_indices, tf.float32), shape)
    support = sums / tf.maximum(mask, 1.0)[..., None]
    return (
        tf.ensure_shape(support, [fixed_ways, None, model.feature_size]),
        tf.ensure_shape(mask, [fixed_ways, None]),
    )


def generate_file_cases(
    config: ClassifierConfig, engine: Engine, images: np.ndarray, files: np.ndarray
) -> Iterator[ParityCase]:
    """Generates a case for each file signature. The last class has one image, the others two."""
    way_count = config.spec.fixed_ways or _FILE_CASE_CLASSES
    rows = np.arange(2 * way_count).reshape(2, way_count) % len(images)
    mask = np.ones((way_count, 2), np.float32)
    mask[-1, -1] = 0
    state = engine("adapt", support=images[rows.T], mask=mask)
    expected = engine("classify", query=images, **state)
    classes = np.array([str(way).encode() for way in range(way_count)], object)
    support = {"support_bytes": files[rows.ravel()[:-1]], "labels": np.tile(classes, 2)[:-1]}
    yield ParityCase("predict_encoded", support | {"query_bytes": files}, expected)
    yield ParityCase("adapt_encoded", support, {})  # The padding in its state is unspecified.
    yield ParityCase(
        "classify_encoded", state | {"classes": classes, "query_bytes": files}, expected
    )
