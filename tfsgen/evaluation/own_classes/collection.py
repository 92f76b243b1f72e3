"""A user's embedded images, divided so that no query has a copy in its support set."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from tfsgen.evaluation.comparison import predict_with_baseline
from tfsgen.evaluation.own_classes.duplicates import compute_sketch, group_duplicates
from tfsgen.evaluation.own_classes.registration import THUMBNAIL_SIZE
from tfsgen.inference.classifier import Classifier
from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.utils.errors import InputError

MAX_LEAVE_ONE_OUT = 200  # With more distinct examples than this, k-fold validation is used.
FOLD_COUNT = 10
_LEARNING_CURVE_SHOTS = (1, 2, 3, 5, 10, 20, 50)
_DRAWS_PER_SHOT_COUNT = 3


class Partition(NamedTuple):
    """A support set and its queries, as int arrays of rows of an `ImageCollection`."""

    support: np.ndarray
    query: np.ndarray


@dataclass(frozen=True)
class ImageCollection:
    """The examples, followed by any test images. A row is an index into all of them."""

    classes: list[Any]
    sources: list[Any]
    labels: np.ndarray  # int [row], indices into `classes`
    features: np.ndarray  # float32 [row, feature]
    groups: np.ndarray  # int [row], equal for the copies of one image
    example_count: int
    spec: ImageSpec  # With the examples' white levels.

    @classmethod
    def from_sources(
        cls, classifier: Classifier, sources: list[Any], labels: list[Any], example_count: int
    ) -> Self:
        """Embeds the images and groups their duplicates. The examples come first in `sources`."""
        classes = sorted(set(labels[:example_count]))
        class_indices = {label: index for index, label in enumerate(classes)}
        if unknown := [label for label in labels if label not in class_indices]:
            raise InputError(
                f"The test class {unknown[0]} has no examples in --support. Add some, or remove it."
            )
        classifier.config.spec.check_task_size(len(classes), 1)
        spec = fit_white_levels(classifier.config.image, sources[:example_count])
        # A rotation about the center keeps its form in a central square, whatever the model's fit.
        thumbnail_spec = replace(spec, size=THUMBNAIL_SIZE, channels=1, fit="crop")
        embedded, sketches, thumbnails = [], list[np.ndarray](), []
        for batch in classifier.iter_image_batches(sources):
            pixels = preprocess_images(batch, spec)
            embedded.append(classifier.embed_pixels(pixels))
            sketches += map(compute_sketch, pixels)
            thumbnails.append(preprocess_images(batch, thumbnail_spec)[..., 0])
        features = np.concatenate(embedded)
        indices = np.array([class_indices[label] for label in labels])
        groups = group_duplicates(features, np.array(sketches), np.concatenate(thumbnails), indices)
        return cls(classes, sources, indices, features, groups, example_count, spec)

    @property
    def has_tests(self) -> bool:
        return self.example_count < len(self.labels)

    @property
    def distinct_rows(self) -> np.ndarray:
        """The first row of each group under each of its labels."""
        return np.sort(np.unique([self.groups, self.labels], return_index=True, axis=1)[1])

    def get_test_partition(self) -> Partition:
        """All examples, and the distinct test images that copy none of them."""
        support = np.arange(self.example_count)
        return Partition(support, self._exclude_copies(self.distinct_rows, support))

    def iter_folds(self) -> Iterator[Partition]:
        """Cross-validation, stratified by class. A group is held out whole.

        A class's only image is never a query.
        """
        rows = np.arange(self.example_count)
        groups, first_rows = np.unique(self.groups[rows], return_index=True)
        ranks = np.empty(self.groups.max() + 1, int)  # Of each group, sorted by class.
        ranks[groups[np.lexsort([first_rows, self.labels[first_rows]])]] = np.arange(len(groups))
        fold_count = FOLD_COUNT if len(groups) > MAX_LEAVE_ONE_OUT else len(groups)
        folds = ranks[self.groups[rows]] % fold_count
        for fold in np.unique(folds):
            support, held_out = rows[folds != fold], rows[folds == fold]
            query = held_out[np.isin(self.labels[held_out], self.labels[support])]
            if len(query) and len(set(self.labels[support])) > 1:
                yield Partition(support, query)

    def sample_learning_curve(self, seed: int) -> Iterator[tuple[int, list[Partition]]]:
        """Yields (shots, random partitions) for each shot count that the median class allows."""
        rows, rng = self.distinct_rows, np.random.default_rng(seed)
        rows = rows[rows < self.example_count]
        class_rows = [rows[self.labels[rows] == label] for label in range(len(self.classes))]
        reserved = 0 if self.has_tests else 1  # Examples of a class that are left as queries.
        max_shots = np.median([len(members) for members in class_rows]) - reserved

        def sample_partition(shots: int) -> Partition:
            counts = [max(1, min(shots, len(members) - reserved)) for members in class_rows]
            support = np.concatenate(
                [rng.permutation(x)[:count] for x, count in zip(class_rows, counts, strict=True)]
            )
            if self.has_tests:
                return Partition(support, self.get_test_partition().query)
            return Partition(support, self._exclude_copies(rows, support))

        for shots in (shots for shots in _LEARNING_CURVE_SHOTS if shots <= max_shots):
            partitions = [sample_partition(shots) for _ in range(_DRAWS_PER_SHOT_COUNT)]
            if all(len(partition.query) for partition in partitions):
                yield shots, partitions

    def predict(self, classifier: Classifier, partition: Partition) -> np.ndarray:
        """Returns float32 [query, class] probabilities, 0 for a class that the support lacks."""
        present, labels = np.unique(self.labels[partition.support], return_inverse=True)
        task = classifier.adapt_groups(
            [self.features[partition.support[labels == index]] for index in range(len(present))]
        )
        probabilities = np.zeros((len(partition.query), len(self.classes)), np.float32)
        probabilities[:, present] = task.predict_features(self.features[partition.query])
        return probabilities

    def predict_with_baselines(
        self, baselines: Mapping[str, Any], partition: Partition
    ) -> np.ndarray:
        """Returns int [query, baseline] class indices."""
        present, labels = np.unique(self.labels[partition.support], return_inverse=True)
        support, query = self.features[partition.support], self.features[partition.query]
        predictions = [
            predict_with_baseline(name, baseline, support, labels, query)
            for name, baseline in baselines.items()
        ]
        return np.asarray(present[np.stack(predictions, axis=1)])

    def _exclude_copies(self, rows: np.ndarray, support: np.ndarray) -> np.ndarray:
        return np.asarray(rows[~np.isin(self.groups[rows], self.groups[support])])
