"""The losses of the MatchingGAN paper, Eq. 4 to 7. Each returns a float32 scalar.

An L1 norm is a mean over elements, so that the loss weights suit any image size.
"""

import tensorflow as tf


def compute_reconstruction_loss(
    coefficients: tf.Tensor, inputs: tf.Tensor, samples: tf.Tensor
) -> tf.Tensor:
    """Computes Eq. 4, the weighted L1 distance from each sample to its inputs.

    Args:
        coefficients: float32 [set, input].
        inputs: float32 [set, input, height, width, channels].
        samples: float32 [set, height, width, channels].

    Returns:
        The mean over sets, a float32 scalar.
    """
    distances = tf.reduce_mean(tf.abs(inputs - samples[:, None]), [2, 3, 4])
    return tf.reduce_mean(tf.reduce_sum(coefficients * distances, 1))


def compute_discriminator_hinge_loss(
    real_scores: tf.Tensor, mask: tf.Tensor, fake_scores: tf.Tensor
) -> tf.Tensor:
    """Computes L_D of Eq. 5, from real scores and their mask [set, input] and fake scores [set]."""
    fake_loss = tf.reduce_mean(tf.nn.relu(1 + fake_scores))
    return fake_loss + _average_over_inputs(tf.nn.relu(1 - real_scores), mask)


def compute_generator_hinge_loss(fake_scores: tf.Tensor) -> tf.Tensor:
    """Computes L_GD of Eq. 5."""
    return -tf.reduce_mean(fake_scores)


def compute_classification_loss(
    logits: tf.Tensor, classes: tf.Tensor, mask: tf.Tensor
) -> tf.Tensor:
    """Computes Eq. 6, from logits [set, image, class], classes [set, 1] and a mask [set, image].

    A class index without a logit, such as -1, adds no loss and no gradient.
    """
    one_hot = tf.one_hot(classes, logits.shape[-1])
    cross_entropy = -tf.reduce_sum(one_hot * tf.nn.log_softmax(logits), -1)
    return _average_over_inputs(cross_entropy, mask)


def compute_feature_matching_loss(
    coefficients: tf.Tensor, real_features: tf.Tensor, fake_features: tf.Tensor
) -> tf.Tensor:
    """Computes Eq. 7, from features [set, input, feature] and [set, feature]."""
    fused_features = tf.reduce_sum(coefficients[..., None] * real_features, 1)
    return tf.reduce_mean(tf.abs(fused_features - fake_features))


def _average_over_inputs(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.reduce_sum(values * mask, 1) / tf.reduce_sum(mask, 1))
