"""What a classifier does between the steps of a training run: feature caching and validation."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from tfsgen.data.dataset import Split
from tfsgen.data.phases import Phase
from tfsgen.models.classifier.config import TwoPhaseConfig
from tfsgen.models.classifier.validation import Validator
from tfsgen.models.model import FeatureCache, ValidationResult

if TYPE_CHECKING:
    from tfsgen.models.classifier.model import FewShotClassifier

_MAX_EMBEDDED_IMAGES = 100_000  # Over all classes.
_DEFAULT_IMAGES_PER_CLASS = 200  # For the memory, when `cached_images` is 0.


def begin_phase(model: FewShotClassifier, phase: Phase, train: Split, cache: FeatureCache) -> Split:
    """Fills the memory before the episodic phase, and chooses the data of a phase.

    Args:
        model: A compiled classifier.
        phase: The phase that starts or resumes.
        train: The training classes.
        cache: Stores features that do not depend on training.

    Returns:
        Precomputed features if the head trains on a frozen backbone, and otherwise `train`.
    """
    if phase.task is None:
        return train
    is_frozen = not model.episodes_train_embedding
    uses_features = is_frozen and _get_cached_image_count(model) > 0
    split = _embed_split(model, train, cache) if uses_features else train
    # If the backbone trains too, a resumed run keeps the memory of its checkpoint.
    if is_frozen or not model.optimizer.iterations.numpy():
        _fill_memory(model, split, cache)
    return split


def create_validation_function(
    model: FewShotClassifier, train: Split, validation: Split, cache: FeatureCache
) -> Callable[[int], ValidationResult]:
    """Creates the function that validates, tunes the memory, and calibrates the temperature.

    Args:
        model: A classifier.
        train: The training classes.
        validation: The validation classes.
        cache: Stores features that do not depend on training.

    Returns:
        A function of the step number.
    """
    if image_count := _get_cached_image_count(model):
        validation = validation.sample(max(image_count, model.config.training.shots + 1))
    validator = Validator(model, validation, model.create_embedder(cache))
    first_episode_step = model.config.spec.phases[-1].start
    is_frozen = not model.episodes_train_embedding

    def validate(step: int) -> ValidationResult:
        validator.embed(final=is_frozen and step >= first_episode_step)
        if model.memory is not None and step > first_episode_step:
            if not is_frozen:
                _fill_memory(model, train, cache)
            validator.tune_memory(model.memory)
        return validator.validate()

    return validate


def _get_cached_image_count(model: FewShotClassifier) -> int:
    return model.config.training.cached_images if isinstance(model.config, TwoPhaseConfig) else 0


def _embed_split(model: FewShotClassifier, split: Split, cache: FeatureCache) -> Split:
    max_images = max(model.config.training.shots + 1, _MAX_EMBEDDED_IMAGES // len(split.names))
    image_count = _get_cached_image_count(model) or _DEFAULT_IMAGES_PER_CLASS
    sample = split.sample(min(image_count, max_images))
    embed = model.create_embedder(cache)
    return sample.compact(lambda rows: np.concatenate([*map(embed, sample.read(rows))]))


def _fill_memory(model: FewShotClassifier, split: Split, cache: FeatureCache) -> None:
    if model.memory is not None:
        features = split if split.holds_features else _embed_split(model, split, cache)
        model.remember([features.images[rows] for rows in features.members])
