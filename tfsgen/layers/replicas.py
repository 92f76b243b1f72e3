"""Ops that make several replicas compute the same as one device with the global batch."""

import tensorflow as tf


def count_replicas() -> int:
    """Counts the replicas of the current `tf.distribute` strategy.

    Returns:
        Their number, which is 1 outside a strategy's scope.
    """
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def average_over_replicas(replica_mean: tf.Tensor) -> tf.Tensor:
    """Averages a tensor over the replicas.

    Args:
        replica_mean: A float mean over this replica's part of the batch, of any shape.

    Returns:
        The mean over the global batch, of the same shape and dtype.
    """
    context = tf.distribute.get_replica_context()
    if context and count_replicas() > 1:
        return context.all_reduce("MEAN", replica_mean)
    return replica_mean


def gather_global_batch(rows: tf.Tensor) -> tf.Tensor:
    """Concatenates a tensor over the replicas.

    Args:
        rows: [per-replica batch, ...].

    Returns:
        [global batch, ...], of the same dtype.
    """
    context = tf.distribute.get_replica_context()
    return context.all_gather(rows, 0) if context and count_replicas() > 1 else rows


def apply_dropout(x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
    """Applies dropout. Each replica uses its own rows of the global batch's mask.

    Args:
        x: Float [per-replica batch, ...], with a static shape.
        rate: The fraction of the elements to drop.
        seed: Integer [2], the same on every replica.

    Returns:
        A tensor of the same shape and dtype, scaled by 1 / (1 - rate).
    """
    if count_replicas() == 1:
        return tf.nn.experimental.stateless_dropout(x, rate, seed)
    ones = tf.ones([count_replicas(), *x.shape], x.dtype)
    replica_id = tf.distribute.get_replica_context().replica_id_in_sync_group
    return x * tf.nn.experimental.stateless_dropout(ones, rate, seed)[replica_id]
