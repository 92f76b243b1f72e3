"""Keeps a classifier's base-class memory filled during `fit`."""

import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.models.model import unpack_batch
from tfsgen.utils.parallel import iter_batches

if TYPE_CHECKING:
    from tfsgen.models.classifier.model import FewShotClassifier

_MAX_SAMPLED_BATCHES = 100
_MAX_SAMPLED_BYTES = 2**28
_MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS = 2, 50
_IMAGES_PER_CALL = 64


class MemoryCallback(keras.callbacks.Callback):
    """Fills the memory before training, and again after each epoch that changes the backbone.

    Args:
        classifier: The model that is being fitted.
        batches: Its training episodes. A sample of each class's images is kept from the first ones.
    """

    def __init__(self, classifier: FewShotClassifier, batches: Iterable[Episode]) -> None:
        super().__init__()
        self._classifier = classifier
        self._class_images = _sample_class_images(batches, classifier.config.training.seen_classes)
        self._embed = tf.function(classifier.embed, autograph=False, reduce_retracing=True)
        self._is_stale = True

    def on_train_begin(self, logs: Any = None) -> None:
        self._refresh()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._is_stale = self._classifier.episodes_train_embedding

    def on_test_begin(self, logs: Any = None) -> None:
        self._refresh()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._refresh()

    def _refresh(self) -> None:
        counts = [len(images) for images in self._class_images]
        if not (self._is_stale and any(counts)):
            return
        features = np.stack([image for images in self._class_images for image in images])
        if features.ndim > 2:  # Otherwise the episodes hold features already.
            batches = iter_batches(features, _IMAGES_PER_CALL)
            features = np.concatenate([self._embed(tf.constant(batch)) for batch in batches])
        self._classifier.remember(np.split(features, np.cumsum(counts)[:-1]))
        self._is_stale = False


def peek_batches(data: Any) -> tuple[Any, Any, Iterator[Any]]:
    """Reads the start of the data for `fit` without consuming it.

    Args:
        data: A dataset, a generator, or one batch of arrays.

    Returns:
        The data to pass to Keras, its first batch, and an iterator over its first batches.
    """
    batches: Iterable[Any] = [data]
    if isinstance(data, tf.data.Dataset | keras.utils.PyDataset):
        batches = data
    elif isinstance(data, Iterator):
        batches = list(itertools.islice(data, _MAX_SAMPLED_BATCHES))
        data = (batch for batch in itertools.chain(batches, data))  # Keras expects a generator.
    iterator = map(unpack_batch, itertools.islice(batches, _MAX_SAMPLED_BATCHES))
    first_batch = next(iterator, None)
    return data, first_batch, itertools.chain([first_batch], iterator)


def _sample_class_images(batches: Iterable[Episode], class_count: int) -> list[list[np.ndarray]]:
    """Collects the first images of each training class, within a memory budget."""
    class_images: list[list[np.ndarray]] = [[] for _ in range(class_count)]
    for episode in batches:
        images = np.concatenate([episode.support, episode.query], 2, dtype=np.float32)
        mask = np.concatenate([episode.support_mask, episode.query_mask], 2) > 0
        affordable = _MAX_SAMPLED_BYTES // (class_count * images[0, 0, 0].nbytes)
        limit = np.clip(affordable, _MIN_IMAGES_PER_CLASS, _MAX_IMAGES_PER_CLASS)
        for position, class_index in np.ndenumerate(np.asarray(episode.classes)):
            if 0 <= class_index < class_count:
                kept = class_images[class_index]
                kept.extend(images[position][mask[position]][: limit - len(kept)].copy())
        if all(len(kept) == limit for kept in class_images):
            break
    return class_images
