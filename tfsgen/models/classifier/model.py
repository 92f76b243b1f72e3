"""A few-shot classifier: an embedding around a backbone, and a head that adapts to each task."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfsgen.data.dataset import Split
from tfsgen.data.episodes import Episode, LabelledBatch
from tfsgen.data.phases import Phase
from tfsgen.layers.construction import use_dtype_policy
from tfsgen.layers.ops import (
    compute_masked_mean,
    flatten_maps,
    merge_leading_axes,
    prevent_constant_folding,
    shape_of,
)
from tfsgen.layers.optimizers import FusedAdam, apply_gradients, create_learning_rate_schedule
from tfsgen.layers.signature import Signature, Tensors
from tfsgen.layers.stateful import add_state
from tfsgen.layers.weights import collect_named_weights
from tfsgen.models.classifier import phases, signatures
from tfsgen.models.classifier.config import ClassifierConfig, TwoPhaseConfig
from tfsgen.models.classifier.embedding import configure_backbone
from tfsgen.models.classifier.head import MAX_COUNTED_SHOTS, Head, TaskState
from tfsgen.models.classifier.memory import BaseClassMemory
from tfsgen.models.classifier.memory_callback import MemoryCallback, peek_batches
from tfsgen.models.classifier.pretraining import (
    BatchResult,
    ClassHead,
    compute_contrastive_loss,
    create_pretraining_optimizers,
    split_pretraining_variables,
)
from tfsgen.models.model import (
    KERAS_PACKAGE,
    Embed,
    Engine,
    FeatureCache,
    FewShotModel,
    ParityCase,
    Prepare,
    ValidationResult,
    unpack_batch,
)
from tfsgen.models.spec import SignatureSizes
from tfsgen.preprocessing.framing import resize_images
from tfsgen.utils.errors import InputError
from tfsgen.utils.parallel import iter_batches

_PIXELS_PER_CALL = 128 * 28 * 28
_MIN_IMAGES_PER_CALL = 4
_QUARTER_TURNS = 4
_EPISODE_FEATURES_RANK = 4  # [task, way, image, feature]. Images have rank 6.


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class FewShotClassifier(FewShotModel):
    """Embeds images with a backbone, and classifies the features with the config's head.

    Args:
        config: From `tfsgen.configure`. Its `head_class` is a subclass of `Head`.
        backbone: A Functional or Sequential model to use in place of the built-in network. It maps
            images in [-1, 1] to features or feature maps, and trains unless `trainable` is False.
        **kwargs: Arguments of `keras.Model`.

    Attributes:
        config: The given config, updated to describe `backbone` if there is one.
        embedding: The backbone and its pooling.
        head: Adapts to a task's support features, and scores its query features.
        class_head: The linear classifier of the pretraining phase, or None.
        temperature: Divides the logits at inference. It is fitted on validation classes.
        temperature_slope: The change in log(temperature) with 1 / shots, or None.
    """

    config: ClassifierConfig
    optimizer: Any

    def __init__(
        self, config: ClassifierConfig, backbone: keras.Model | None = None, **kwargs: Any
    ) -> None:
        super().__init__(config, **kwargs)
        if backbone is not None:
            self.config = config = configure_backbone(config, backbone)
        head_class: type[Head] = config.head_class
        # Initializers draw their seeds in the order in which these three are created.
        self.embedding = head_class.create_embedding(config, backbone)
        self.feature_size = self.embedding.feature_size
        self.class_head = self._create_class_head()
        with use_dtype_policy(
            "float32"
        ):  # Casting a head's weights costs more than bfloat16 saves.
            self.head = head_class.create(config, self.embedding)
        self.temperature = add_state(self, "temperature", (), "ones")
        self.temperature_slope = None
        if self.head.shot_calibration is not None:
            self.temperature_slope = add_state(self, "temperature_slope", (), "zeros")
        self.declare_logs("accuracy")
        self.episodes_train_embedding = not (
            isinstance(config, TwoPhaseConfig) and config.spec.has_frozen_backbone
        )
        self._pretraining_optimizers: dict[str, Any] = {}
        self._build_layers()

    @property
    def _pretraining_config(self) -> TwoPhaseConfig | None:
        config = self.config
        return config if isinstance(config, TwoPhaseConfig) and config.spec.pretrain_steps else None

    def _create_class_head(self) -> ClassHead | None:
        config = self._pretraining_config
        if (
            config is None or config.spec.uses_stroke_network
        ):  # The stroke network's loss is contrastive.
            return None
        class_count = config.training.seen_classes * (
            _QUARTER_TURNS if config.training.quarter_turn_classes else 1
        )
        return ClassHead(
            self.embedding.feature_shape[-1], class_count, config.training.label_smoothing
        )

    def _build_layers(self) -> None:
        """Calls the layers directly, so that a subclass can still add layers after `__init__`."""
        ways = self.config.training.ways
        maps = self.embedding(tf.zeros([ways, *self.config.image.shape]))
        support = tf.reshape(maps, [1, ways, 1, self.feature_size])
        self.head(support, tf.ones([1, ways, 1]), support[:, 0])
        self.built = True

    def embed(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Computes the features of images.

        Args:
            images: float32 [..., height, width, channels] in [-1, 1].
            training: Whether the backbone runs in training mode.

        Returns:
            float32 [..., feature].
        """
        leading_shape = shape_of(images)[:-3]
        maps = self.embedding(merge_leading_axes(images, len(leading_shape)), training=training)
        return tf.reshape(flatten_maps(maps), [*leading_shape, self.feature_size])

    def adapt(
        self, support: tf.Tensor, mask: tf.Tensor, episode: Episode | None = None
    ) -> TaskState:
        """Builds a classifier for each task from its support features.

        Args:
            support: float32 [task, way, shot, feature].
            mask: float32 [task, way, shot]: 1 for an example, and 0 for padding.
            episode: In a training step, the batch. Otherwise None.

        Returns:
            Named tensors for `score`, each with a leading task axis.
        """
        return self.head.adapt(support, mask, episode)

    def score(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        """Scores each query independently of the other queries.

        Args:
            state: The result of `adapt`.
            query: float32 [task, query, feature].

        Returns:
            Logits, float32 [task, query, way].
        """
        return self.head.score(state, query)

    def compute_probabilities(self, state: TaskState, query: tf.Tensor) -> tf.Tensor:
        """Computes the softmax of `score` at the calibrated temperature.

        Args:
            state: The result of `adapt`.
            query: float32 [task, query, feature].

        Returns:
            float32 [task, query, way].
        """
        logits = self.score(state, query) / self.temperature
        if self.temperature_slope is None:
            return tf.nn.softmax(logits)
        inverse_shot_counts = state["scarcity"]
        class_mask = tf.minimum(inverse_shot_counts * MAX_COUNTED_SHOTS, 1.0)
        task_mean = compute_masked_mean(inverse_shot_counts, class_mask, 1)
        logit_scale = tf.exp(-task_mean * prevent_constant_folding(self.temperature_slope))
        return tf.nn.softmax(logits * tf.reshape(logit_scale, [-1, 1, 1]))

    def call(self, inputs: Episode | Tensors) -> tf.Tensor:
        """Classifies the queries of a batch of tasks.

        Args:
            inputs: An `Episode`, whose queries are flattened class by class. Or a dict with the
                images `support` [task, way, shot, ...] and `query` [task, query, ...] in [-1, 1],
                and `support_mask` [task, way, shot].

        Returns:
            Probabilities, float32 [task, query, way].
        """
        if isinstance(inputs, Episode):
            support, query = self._embed_episode(inputs, training=False)
            mask = inputs.support_mask
        else:
            support, query = self.embed(inputs["support"]), self.embed(inputs["query"])
            mask = inputs["support_mask"]
        return self.compute_probabilities(self.adapt(support, mask), query)

    @property
    def memory(self) -> BaseClassMemory | None:
        """The head's base-class memory, or None if it has none."""
        return self.head.memory

    def remember(self, groups: Sequence[np.ndarray]) -> None:
        """Fills the head's base-class memory, if it has one. `fit` and `tfsgen.train` call this.

        Args:
            groups: One float32 [image, feature] array for each training class.
        """
        if self.memory is not None:
            self.memory.remember(groups)

    def compile(self, optimizer: Any = None, *args: Any, **kwargs: Any) -> None:
        """Configures the model for `fit` and `evaluate`.

        Args:
            optimizer: Trains on episodes. The default is Adam with the config's schedule.
                Pretraining always uses the config's optimizers.
            *args: As for `FewShotModel.compile`.
            **kwargs: Likewise. `metrics` receive integer labels [query] and probabilities
                [query, way].
        """
        config = self.config
        if optimizer is None:
            step_count = config.spec.phases[-1].stop - config.spec.phases[-1].start
            optimizer = FusedAdam(
                create_learning_rate_schedule(
                    config.training.schedule,
                    config.training.learning_rate,
                    step_count,
                    config.training.batch_size,
                )
            )
        super().compile(optimizer, *args, **kwargs)
        self.build_compiled_metrics(tf.zeros([1], tf.int32), tf.zeros([1, config.training.ways]))
        if not self.optimizer.built:
            self.optimizer.build(self._list_episode_variables())
        if pretraining_config := self._pretraining_config:
            variables = self._group_pretraining_variables(pretraining_config)
            self._pretraining_optimizers.update(
                create_pretraining_optimizers(pretraining_config, variables, self.compute_dtype)
            )

    def get_compile_config(self) -> dict[str, Any]:
        config = dict(super().get_compile_config())
        return config and config | {"episodes_train_embedding": self.episodes_train_embedding}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        config = dict(config)
        self.episodes_train_embedding |= config.pop("episodes_train_embedding", False)
        super().compile_from_config(config)

    @property
    def optimizers(self) -> dict[str, Any]:
        return {"episodes": self.optimizer, **self._pretraining_optimizers}

    def _list_episode_variables(self) -> list[Any]:
        excluded = self.list_class_specific_weights()
        if not self.episodes_train_embedding:
            excluded += self.embedding.weights
        excluded_ids = {id(variable) for variable in excluded}
        # A checkpoint indexes the optimizer's state in this order: the head's own weights first.
        head_weights = collect_named_weights(self.head)
        own_ids = {id(weight) for name, weight in head_weights.items() if "/" not in name}
        ordered = sorted(self.trainable_variables, key=lambda variable: id(variable) not in own_ids)
        return [variable for variable in ordered if id(variable) not in excluded_ids]

    def _group_pretraining_variables(self, config: TwoPhaseConfig) -> dict[str, list[Any]]:
        variables = [*self.embedding.trainable_variables, *self.list_class_specific_weights()]
        return split_pretraining_variables(config, variables)

    def fit(self, x: Any = None, *args: Any, callbacks: Any = None, **kwargs: Any) -> Any:
        """Trains as `keras.Model.fit` does, and leaves the model ready to adapt.

        Episodes train the head and fill its base-class memory. They also train the backbone, unless
        it is frozen or has been pretrained.

        Args:
            x: Batches from `tfsgen.episodes`, or an `Episode` that holds every task.
            *args: Other arguments of `keras.Model.fit`.
            callbacks: A list of Keras callbacks.
            **kwargs: Other arguments of `keras.Model.fit`.

        Returns:
            A `keras.callbacks.History`.
        """
        x, first_batch, batches = peek_batches(x)
        self._validate_batch(first_batch)
        if isinstance(first_batch, Episode):
            if (
                self.compiled
                and self.embedding.needs_training
                and not self.episodes_train_embedding
            ):
                self._unfreeze_embedding()
            if self.memory is not None:
                # It comes first, so that a checkpoint callback saves an up-to-date memory.
                callbacks = [MemoryCallback(self, batches), *keras.tree.flatten(callbacks or [])]
        return super().fit(x, *args, callbacks=callbacks, **kwargs)

    def _unfreeze_embedding(self) -> None:
        """A built optimizer takes no new variables, so a copy of it replaces it."""
        self.episodes_train_embedding = True
        with self.distribute_strategy.scope():
            self.optimizer = type(self.optimizer).from_config(self.optimizer.get_config())
            self.optimizer.build(self._list_episode_variables())
        self.make_train_function(force=True)

    def _validate_batch(self, batch: Any) -> None:
        if isinstance(batch, LabelledBatch) and self._pretraining_config is None:
            raise InputError(
                "This model has no pretraining phase, so it expects Episode batches, got "
                'those of phase="pretrain".'
            )
        if not isinstance(batch, Episode | LabelledBatch):
            raise InputError(
                f"x must hold Episode batches, from tfsgen.episodes(config) or "
                f"model.create_episode(support, query), got {type(batch).__name__}."
            )

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Episode | LabelledBatch) -> Tensors:
        """Updates the weights on one batch.

        Args:
            data: An `Episode`, or the labelled images of the pretraining phase.

        Returns:
            This batch's `loss` and `accuracy`, and the result of each compiled metric.
        """
        batch = unpack_batch(data)
        with tf.GradientTape() as tape:
            result = self._run_batch(batch, training=True)
        if isinstance(batch, LabelledBatch) and (config := self._pretraining_config):
            variables = self._group_pretraining_variables(config)
            updates = [(self.optimizers[name], group) for name, group in variables.items()]
        else:
            updates = [(self.optimizer, self._list_episode_variables())]
        apply_gradients(tape, result.logs["loss"], *updates)
        return self.track_logs(result.logs, tf.shape(batch[0])[0], result.get_predictions)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Episode | LabelledBatch) -> Tensors:
        """Evaluates one batch. Its argument and result are those of `train_step`."""
        batch = unpack_batch(data)
        result = self._run_batch(batch, training=False)
        return self.track_logs(result.logs, tf.shape(batch[0])[0], result.get_predictions)

    def _run_batch(self, batch: Episode | LabelledBatch, training: bool) -> BatchResult:
        self._validate_batch(batch)
        if isinstance(batch, Episode):
            return self.compute_episode_loss(batch, training)
        features = self.embedding.pool(batch.images, training)
        if self.class_head is None:
            return compute_contrastive_loss(features, batch.labels)
        return self.class_head.compute_loss(features, batch.labels)

    def compute_episode_loss(self, episode: Episode, training: bool) -> BatchResult:
        """Computes the cross-entropy of the queries (DAM's Eq. 9) and their accuracy.

        Args:
            episode: A batch of tasks, of images or of features.
            training: Whether this is a training step.

        Returns:
            The means over the tasks, and the predictions for the queries that are not padding.
        """
        task_count, way_count, query_count = shape_of(episode.query_mask)
        support, query = self._embed_episode(episode, training and self.episodes_train_embedding)
        state = self.adapt(support, episode.support_mask, episode if training else None)
        logits = self.score(state, query)
        labels = tf.repeat(tf.range(way_count), query_count)
        labels = tf.broadcast_to(labels, [task_count, way_count * query_count])
        mask = tf.reshape(episode.query_mask, [task_count, -1])
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        correct = tf.cast(tf.argmax(logits, -1, tf.int32) == labels, tf.float32)
        logs = {
            "loss": tf.reduce_mean(compute_masked_mean(losses, mask, 1)),
            "accuracy": tf.reduce_mean(compute_masked_mean(correct, mask, 1)),
        }
        return BatchResult(logs, lambda: (labels[mask > 0], tf.nn.softmax(logits[mask > 0])))

    def _embed_episode(self, episode: Episode, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns support [task, way, shot, feature] and query [task, way * query, feature]."""
        task_count, way_count, query_count = shape_of(episode.query_mask)
        shot_count = shape_of(episode.support_mask)[2]
        features = tf.concat([episode.support, episode.query], 2)
        if features.shape.rank > _EPISODE_FEATURES_RANK:
            features = self.embed(features, training)
        query_shape = [task_count, way_count * query_count, self.feature_size]
        return features[:, :, :shot_count], tf.reshape(features[:, :, shot_count:], query_shape)

    def get_named_weights(self) -> dict[str, Any]:
        """Returns every weight by its stored name, which omits the name of the head itself."""
        head_weights = collect_named_weights(self.head)
        prefix = f"{self.head.name}/"
        others = {
            name: weight
            for name, weight in collect_named_weights(self).items()
            if not name.startswith(prefix)
        }
        for name in head_weights.keys() & others.keys():
            raise InputError(f"The head has a weight {name!r}, as the classifier does. Rename it.")
        return head_weights | others

    def list_class_specific_weights(self) -> list[Any]:
        return [] if self.class_head is None else list(self.class_head.weights)

    def create_embedder(self, cache: FeatureCache) -> Embed:
        """Creates a function that embeds NumPy images with the weights at the time of each call.

        Args:
            cache: Stores the features if they do not depend on training.

        Returns:
            A function from uint8 [image, height, width, channels] of any size to [image, feature].
        """
        spec = self.config.image
        batch_size = max(_MIN_IMAGES_PER_CALL, _PIXELS_PER_CALL // spec.size**2)

        def embed(images: np.ndarray) -> np.ndarray:
            batches = (resize_images(batch, spec) for batch in iter_batches(images, batch_size))
            return np.concatenate([self._embed_signature(images=x)["features"] for x in batches])

        return cache(self.config.spec.feature_cache_key, embed)

    @cached_property
    def _embed_signature(self) -> Signature:
        return self.create_signatures(SignatureSizes())["embed"]

    def begin_phase(self, phase: Phase, train: Split, cache: FeatureCache) -> Split:
        return phases.begin_phase(self, phase, train, cache)

    def create_validator(
        self, train: Split, validation: Split, cache: FeatureCache
    ) -> Callable[[int], ValidationResult]:
        return phases.create_validation_function(self, train, validation, cache)

    def create_signatures(self, sizes: SignatureSizes) -> dict[str, Signature]:
        return signatures.create_pixel_signatures(self, sizes)

    def generate_parity_cases(
        self, engine: Engine, sizes: SignatureSizes, requested: SignatureSizes, images: np.ndarray
    ) -> Iterator[ParityCase]:
        return signatures.generate_pixel_cases(self.config, engine, sizes, requested, images)

    def create_encoded_signatures(self, prepare: Prepare) -> dict[str, Signature]:
        return signatures.create_file_signatures(self, prepare)

    def generate_encoded_parity_cases(
        self, engine: Engine, images: np.ndarray, files: np.ndarray
    ) -> Iterator[ParityCase]:
        return signatures.generate_file_cases(self.config, engine, images, files)

    def sample_weights(self, support: tf.Tensor, mask: tf.Tensor, noise: tf.Tensor) -> Tensors:
        """Samples the generated weights of one task. See `Head.sample_weights`."""
        return self.head.sample_weights(support, mask, noise)
