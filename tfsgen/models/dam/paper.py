"""DAM as published in "Meta-Generating Deep Attentive Metric for Few-shot Classification".

The encoder turns cross-class pairs into one Gaussian for each class (Eq. 1-2). Codes sampled from
those (Eq. 3) generate the weights (Eq. 4-5) of three layers that compare a query with each example
(Eq. 6-8). The loss (Eq. 9) is the cross-entropy that every classifier has.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers import ops
from tfsgen.layers.container import ContainerLayer
from tfsgen.layers.convolutions import create_conv
from tfsgen.layers.ops import compute_masked_mean, l2_normalize, shape_of
from tfsgen.layers.signature import Tensors
from tfsgen.layers.stateful import BatchNorm
from tfsgen.models.classifier.embedding import Embedding
from tfsgen.models.classifier.head import Head, TaskState
from tfsgen.models.dam.gaussian import Gaussian, fit_gaussian

type MapShape = tuple[int, int, int]  # Height, width and channels of a square feature map.

SUPPORT, QUERY = 0, -1  # Indices on the image axis of the generated attention and kernel.
_ENCODER_BLOCK_COUNT = 3


class PaperHead(Head):
    """Generates an attention layer, a convolution and a dense layer for each task.

    Args:
        encoder: Computes the Gaussians of Eq. 2.
        hypernetwork: Generates the weights of Eq. 4.
        **kwargs: Arguments of `Head`.
    """

    def __init__(
        self, encoder: DiscrepancyEncoder, hypernetwork: WeightHypernetwork, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.encoder, self.hypernetwork = encoder, hypernetwork
        self.map_shape = encoder.map_shape

    @classmethod
    def create(cls, config: Any, embedding: Embedding) -> Head:
        encoder = DiscrepancyEncoder(
            embedding.feature_shape,
            config.model.noise_size,
            cross_class_pairs=config.model.cross_class_pairs,
            data_variance=config.model.data_variance,
            multimodal=config.model.multimodal,
        )
        hypernetwork = WeightHypernetwork(
            embedding.feature_shape,
            config.model.metric_filters,
            pairwise=config.model.metric == "attentive",
            attention=config.model.attention,
        )
        return cls(encoder, hypernetwork)

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        """Algorithm 1, up to the support examples' half of Eq. 6-7."""
        gaussian = self.encoder(support, mask, training=episode is not None)
        codes = gaussian.sample(episode.noise if episode else None)
        weights = self.hypernetwork(codes, tf.reduce_max(mask, 2))
        response = compute_response(support, weights, SUPPORT, self.map_shape)
        return {"reference_mask": mask, "response": response, **weights}

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        response = compute_response(tf.expand_dims(query, 1), state, QUERY, self.map_shape)
        scores = score_pairs(state, response, self.hypernetwork.pairwise)
        return compute_class_logits(scores, state["reference_mask"])

    def sample_weights(self, support: tf.Tensor, mask: tf.Tensor, noise: tf.Tensor) -> Tensors:
        codes = self.encoder(support, mask).sample(noise)
        return {**self.hypernetwork(codes, tf.ones(codes.shape[:2])), "codes": codes}


class DiscrepancyEncoder(ContainerLayer):
    """Eq. 1-2: maps support features [task, way, shot, feature] and their mask to a `Gaussian`.

    The keyword arguments are the ablations of the paper's Table 3.

    Args:
        map_shape: The shape of the feature map that a feature vector flattens.
        code_size: The length of a class code, and the width of the convolutions.
        cross_class_pairs: Encode pairs of images from two classes, instead of single images.
        data_variance: Take the deviation from the pairs' codes, instead of predicting it.
        multimodal: Fit one Gaussian for each class, instead of one for the task.
    """

    def __init__(
        self,
        map_shape: MapShape,
        code_size: int,
        *,
        cross_class_pairs: bool,
        data_variance: bool,
        multimodal: bool,
    ) -> None:
        super().__init__(name="encoder")
        self.map_shape, self.data_variance, self.multimodal = map_shape, data_variance, multimodal
        blocks = range(_ENCODER_BLOCK_COUNT)
        sizes = [
            _choose_kernel_size(ops.compute_halved_size(map_shape[0], block)) for block in blocks
        ]
        # A convolution over Eq. 1's concatenation is the sum of one convolution over each half, so
        # each image is convolved once instead of once for each pair.
        self.own_conv = create_conv(code_size, "own_conv", sizes[0])
        self.negative_conv = (
            create_conv(code_size, "rival_conv", sizes[0]) if cross_class_pairs else None
        )
        output_size = code_size if data_variance else 2 * code_size
        self.convs = [
            create_conv(code_size, "conv1", sizes[1]),
            create_conv(output_size, "conv2", sizes[2]),
        ]
        self.norms = [BatchNorm(name=f"norm{block}") for block in blocks]

    def call(self, support: tf.Tensor, support_mask: tf.Tensor, training: bool = False) -> Gaussian:
        task_count, way_count = shape_of(support_mask)[:2]
        codes, mask = self._encode_pairs(support, support_mask, training)
        if not self.multimodal:
            codes = tf.reshape(codes, [task_count, 1, -1, codes.shape[-1]])
            mask = tf.reshape(mask, [task_count, 1, -1])
        if self.data_variance:
            gaussian = fit_gaussian(codes, mask)
        else:
            gaussian = Gaussian(
                *tf.split(compute_masked_mean(codes, tf.expand_dims(mask, -1), 2), 2, -1)
            )
        if self.multimodal:
            return gaussian
        return Gaussian(*(tf.tile(parameter, [1, way_count, 1]) for parameter in gaussian))

    def _encode_pairs(
        self, support: tf.Tensor, mask: tf.Tensor, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns g(z) of Eq. 2 as [task, way, pair, code], and its mask [task, way, pair]."""
        task_count, way_count, shot_count = shape_of(mask)
        maps = tf.reshape(support, [-1, *self.map_shape])
        x = self.own_conv(maps)
        if self.negative_conv is not None:
            output_shape = x.shape[1:]
            flat_shape = [task_count, way_count, shot_count, output_shape.num_elements()]
            own = tf.reshape(ops.flatten_maps(x), flat_shape)
            negative = tf.reshape(ops.flatten_maps(self.negative_conv(maps)), flat_shape)
            pair_sums = tf.add(*_align_cross_class_pairs(own, negative))
            x = tf.reshape(pair_sums, [-1, *output_shape.as_list()])
            mask = tf.expand_dims(mask, -1)
            mask = tf.multiply(*_align_cross_class_pairs(mask, mask))
        x = tf.nn.relu(self.norms[0](x, training=training))
        for convolution, norm in zip(self.convs, self.norms[1:], strict=True):
            x = tf.nn.relu(norm(convolution(ops.apply_max_pooling(x)), training=training))
        codes = tf.reduce_mean(x, [1, 2])
        return (
            tf.reshape(codes, [task_count, way_count, -1, codes.shape[-1]]),
            tf.reshape(mask, [task_count, way_count, -1]),
        )


def _choose_kernel_size(map_size: int) -> int:
    """On a 1x1 map, only the centre of a 3x3 kernel would overlap the input."""
    return 3 if map_size > 1 else 1


def _align_cross_class_pairs(own: tf.Tensor, negative: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Reshapes two [task, way, shot, n] tensors so that they broadcast to the pairs of Eq. 1.

    The results are [task * way, shot, 1, n] and [task * way, 1, (way - 1) * shot, n].
    """
    task_count, way_count, _, size = shape_of(own)
    indices = tf.range(way_count - 1)[None]
    # [way, way - 1]: for each class, the indices of all the other classes.
    other_classes = indices + tf.cast(indices >= tf.range(way_count)[:, None], tf.int32)
    negatives = tf.gather(negative, tf.reshape(other_classes, [-1]), axis=1)
    negatives = tf.reshape(negatives, [task_count * way_count, 1, -1, size])
    return tf.expand_dims(ops.merge_leading_axes(own, 2), 2), negatives


class WeightHypernetwork(ContainerLayer):
    """Eq. 3-5: maps class codes [task, way, code] to the weights of each task's three layers.

    attention [task, way, image, feature], for the two images of a pair
    kernel    [task, image, window * channels, filter]
    dense     [task, position * filter, output]
    bias      [task, output]

    Args:
        map_shape: The shape of the feature map that a feature vector flattens.
        filter_count: The number of filters of the generated convolution.
        pairwise: False gives Table 3's matching net, whose image and way axes have size 1.
        attention: Whether to generate the attention layer.
    """

    def __init__(
        self, map_shape: MapShape, filter_count: int, *, pairwise: bool, attention: bool
    ) -> None:
        super().__init__(name="generators")
        map_size, _, channels = map_shape
        self.pairwise = pairwise
        image_count, output_count = (2, 1) if pairwise else (1, filter_count)
        window = _choose_kernel_size(map_size) ** 2
        self.attention_shape = (image_count, map_size**2 * channels)
        self.kernel_shape = (image_count, window * channels, filter_count)
        self.dense_shape = (
            map_size**2 * filter_count + 1,
            output_count,
        )  # The last row is the bias.

        def create_generator(shape: tuple[int, ...], name: str) -> Any:
            return keras.layers.Dense(math.prod(shape), name=name)

        self.attention = create_generator(self.attention_shape, "attention") if attention else None
        self.kernel = create_generator(self.kernel_shape, "kernel")
        self.dense = create_generator(self.dense_shape, "dense")

    def call(self, codes: tf.Tensor, class_mask: tf.Tensor) -> Tensors:
        task_count, way_count, code_size = shape_of(codes)
        task_code = tf.reshape(codes, [task_count, way_count * code_size])  # Eq. 3
        return self.generate_layers(task_code) | self.generate_attention(codes, class_mask)

    def generate_layers(self, task_code: tf.Tensor) -> Tensors:
        """Eq. 4-5: generates `kernel`, `dense` and `bias` from float32 [task, n]."""
        task_count = shape_of(task_code)[0]
        kernel = tf.reshape(self.kernel(task_code), [task_count, -1, self.kernel_shape[-1]])
        dense = tf.reshape(self.dense(task_code), [task_count, *self.dense_shape])
        return {  # Eq. 5: each filter and each hyperplane has unit length.
            "kernel": tf.reshape(l2_normalize(kernel, 1), [task_count, *self.kernel_shape]),
            "dense": l2_normalize(dense[:, :-1], 1),
            "bias": dense[:, -1],
        }

    def generate_attention(self, codes: tf.Tensor, class_mask: tf.Tensor) -> Tensors:
        """Eq. 4: generates `attention` from each class's code, or from their mean."""
        if self.attention is None:
            return {}
        task_count, way_count, code_size = shape_of(codes)
        if self.pairwise:
            inputs = tf.reshape(codes, [-1, code_size])
        else:
            inputs, way_count = compute_masked_mean(codes, tf.expand_dims(class_mask, -1), 1), 1
        attention = tf.sigmoid(self.attention(inputs))
        return {"attention": tf.reshape(attention, [task_count, way_count, *self.attention_shape])}


def apply_attention(features: tf.Tensor, weights: Tensors, role: int) -> tf.Tensor:
    """Computes one image's half of Eq. 6.

    Args:
        features: float32 [task, way or 1, image, feature].
        weights: From `WeightHypernetwork`.
        role: `SUPPORT` or `QUERY`.

    Returns:
        float32 [task, way or 1, image, feature].
    """
    if "attention" not in weights:
        return features
    return features * (tf.expand_dims(weights["attention"][:, :, role], 2) + 1)


def compute_response(
    features: tf.Tensor, weights: Tensors, role: int, map_shape: MapShape
) -> tf.Tensor:
    """Computes one image's half of Eq. 6 and of the convolution in Eq. 7.

    The convolution is a matmul over patches, because every task has its own kernel, and on-device
    runtimes cannot accelerate a convolution whose kernel is an input.

    Args:
        features: float32 [task, way or 1, image, feature].
        weights: From `WeightHypernetwork`.
        role: `SUPPORT` or `QUERY`.
        map_shape: The shape of the feature map that a feature vector flattens.

    Returns:
        float32 [task, way or 1, image, position * filter].
    """
    attended = apply_attention(features, weights, role)
    kernel, map_size = weights["kernel"][:, role], map_shape[0]
    task_count, way_count, image_count, _ = shape_of(attended)
    windows = ops.extract_patches(
        tf.reshape(attended, [-1, *map_shape]), _choose_kernel_size(map_size)
    )
    responses = tf.reshape(windows, [task_count, -1, windows.shape[-1]]) @ kernel
    response_size = map_size**2 * kernel.shape[-1]
    return tf.reshape(responses, [task_count, way_count, image_count, response_size])


def score_pairs(state: TaskState, response: tf.Tensor, pairwise: bool) -> tf.Tensor:
    """Computes the rest of Eq. 7.

    Args:
        state: Has the generated weights and the support examples' `response`.
        response: The result of `compute_response` for the queries.
        pairwise: As for `WeightHypernetwork`.

    Returns:
        float32 [task, way, shot, query].
    """

    def apply_dense(hidden: tf.Tensor) -> tf.Tensor:
        rows = tf.reshape(tf.nn.relu(hidden), [shape_of(hidden)[0], -1, hidden.shape[-1]])
        return rows @ state["dense"] + tf.expand_dims(state["bias"], 1)

    if pairwise:  # The layer is linear before its ReLU, so NK + NQ convolutions replace NKQ.
        scores = apply_dense(tf.expand_dims(state["response"], 3) + tf.expand_dims(response, 2))
    else:
        support_directions = l2_normalize(apply_dense(state["response"]))
        query_directions = l2_normalize(apply_dense(response))
        scores = tf.matmul(support_directions, query_directions, transpose_b=True)
    return tf.reshape(scores, [*shape_of(state["reference_mask"]), shape_of(response)[2]])


def compute_class_logits(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    """Computes the logits whose softmax is Eq. 8: the log-sum-exp of each class's scores.

    Args:
        scores: float32 [task, way, shot, query].
        mask: float32 [task, way, shot].

    Returns:
        float32 [task, query, way].
    """
    scores = ops.mask_logits(scores, tf.expand_dims(mask, -1))
    if scores.shape[2] == 1:
        return tf.transpose(scores[:, :, 0], [0, 2, 1])
    maximum = tf.stop_gradient(tf.reduce_max(scores, 2))
    total = tf.reduce_sum(tf.exp(scores - tf.expand_dims(maximum, 2)), 2)
    return tf.transpose(maximum + tf.math.log(total), [0, 2, 1])
