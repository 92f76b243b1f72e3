"""MatchingGAN as a Keras model: a generator and a discriminator, trained by Eq. 8."""

from typing import Any

import keras
import tensorflow as tf

from tfsgen.data.episodes import Episode
from tfsgen.layers.ops import merge_leading_axes, shape_of
from tfsgen.layers.optimizers import FusedAdam, apply_gradients, create_learning_rate_schedule
from tfsgen.layers.signature import Tensors
from tfsgen.models.generator.model import Synthesizer, require_one_way
from tfsgen.models.matchinggan import losses
from tfsgen.models.matchinggan.config import MatchingConfig
from tfsgen.models.matchinggan.discriminator import Discriminator, DiscriminatorOutput
from tfsgen.models.matchinggan.generator import GeneratorNetwork, GeneratorOutput, restore_set_axis
from tfsgen.models.matchinggan.morphing import MorphingGenerator
from tfsgen.models.matchinggan.paper import PaperGenerator
from tfsgen.models.matchinggan.splicing import SplicingGenerator
from tfsgen.models.matchinggan.unet import INFERENCE, CallMode
from tfsgen.models.model import KERAS_PACKAGE, unpack_batch
from tfsgen.utils.errors import InputError, make_unknown_name_error

# By `config.design`.
_GENERATOR_CLASSES: dict[str, type[GeneratorNetwork]] = {
    "paper": PaperGenerator,
    "splicing": SplicingGenerator,
    "morphing": MorphingGenerator,
}
_LOG_NAMES = (
    "discriminator_hinge",
    "discriminator_class",
    "generator_hinge",
    "generator_class",
    "reconstruction",
    "feature_matching",
)


@keras.saving.register_keras_serializable(KERAS_PACKAGE)
class MatchingGAN(Synthesizer):
    """Generates images of a class from a few inputs. A subclassed Keras model.

    `fit`, `evaluate` and `predict` take `Episode` batches of one-way tasks, from `tfsgen.episodes`
    or from `create_episode`. Each task is one set of inputs, and yields one sample:

    - `support`, float32 [task, 1, shot, height, width, channels] in [-1, 1]: the inputs.
    - `support_mask`, float32 [task, 1, shot]: 1 for an input, and 0 for padding.
    - `query`, like `support`: other images of the class. Training and evaluating the default
      generator for drawings needs one. The other generators ignore them.
    - `classes`, int32 [task, 1]: the index among the training classes. -1 adds no class loss.
    - `noise`, float32 [task, 1, config.spec.total_noise_size]: standard normal values.
    - `seed`, int32 [task, 2]: the first row seeds dropout.

    `predict` also takes a dict of `images` and `noise`, for many samples of each set: see `call`.

    `fit` and `evaluate` report `loss`, the generator's loss of Eq. 8, and each term of both
    networks' losses. A metric from `compile(metrics=...)` compares each sample with the input that
    has the largest matching coefficient.

    Args:
        config: From `tfsgen.configure("matchinggan", ...)`. Its design selects the generator.
        **kwargs: Arguments of `keras.Model`.
    """

    method = "matchinggan"
    config: MatchingConfig

    def __init__(self, config: MatchingConfig, **kwargs: Any) -> None:
        super().__init__(config, **kwargs)
        self.generator = self.create_generator()
        self.discriminator = Discriminator(
            config.model.discriminator_widths,
            config.model.discriminator_blocks,
            config.model.discriminator_stem_pool,
            config.training.seen_classes,
        )
        self.declare_logs(*_LOG_NAMES, *self.generator.auxiliary_loss_names)
        blank = tf.zeros([1, *config.image.shape])
        noise = tf.zeros([1, 1, config.spec.total_noise_size])
        self.generator({"images": blank[None], "mask": tf.ones([1, 1]), "noise": noise})
        self.discriminator(blank)
        self.built = True

    def create_generator(self) -> GeneratorNetwork:
        """Creates the generator network. Override this to train a generator of your own."""
        if self.config.design not in _GENERATOR_CLASSES:
            raise make_unknown_name_error("design", self.config.design, _GENERATOR_CLASSES)
        return _GENERATOR_CLASSES[self.config.design].from_model_config(self.config)

    def encode(self, inputs: tf.Tensor) -> Tensors:
        return self.generator.encode(inputs)

    def decode(self, encoded: Tensors, mask: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
        return self.generator.decode(encoded, mask, noise)

    def list_class_specific_weights(self) -> list[Any]:
        return list(self.discriminator.class_head.weights)

    def compile(self, optimizer: Any = None, *args: Any, **kwargs: Any) -> None:
        """Configures the model for `fit` and `evaluate`.

        Args:
            optimizer: Trains the generator. A copy of it trains the discriminator. Defaults to
                Adam with the config's learning rate and schedule.
            *args: Other arguments of `keras.Model.compile`. `loss` must be None.
            **kwargs: Likewise.
        """
        if optimizer is None:
            training = self.config.training
            schedule = create_learning_rate_schedule(
                training.schedule, training.learning_rate, training.steps, training.batch_size
            )
            optimizer = FusedAdam(schedule, *training.adam_betas)
        super().compile(optimizer, *args, **kwargs)
        blank = tf.zeros([1, *self.config.image.shape])
        self.build_compiled_metrics(blank, blank)
        if not self.optimizer.built:
            self.optimizer.build(self.generator.trainable_variables)
        self.discriminator_optimizer = type(self.optimizer).from_config(self.optimizer.get_config())
        self.discriminator_optimizer.build(self.discriminator.trainable_variables)

    @property
    def optimizers(self) -> dict[str, Any]:
        return {"generator": self.optimizer, "discriminator": self.discriminator_optimizer}

    @tf.autograph.experimental.do_not_convert
    def train_step(self, data: Any) -> Tensors:
        """Updates the discriminator, then the generator against the updated discriminator.

        The generator does not change in between, so one forward pass serves both updates.
        """
        episode = self._unpack_episode(data)
        tape = tf.GradientTape()
        output = self.run_generator(episode, tape)
        logs = self.update_discriminator(episode, output)
        logs |= self.update_generator(episode, output, tape)
        return self._track_step(logs, output)

    @tf.autograph.experimental.do_not_convert
    def test_step(self, data: Any) -> Tensors:
        """Computes the losses of `train_step` in inference mode, and updates no weight."""
        episode = self._unpack_episode(data)
        output = self.generator.run_episode(episode, INFERENCE)
        logs = self._compute_discriminator_losses(episode, output, training=False)
        real_features = self._run_discriminator(output.real_images).features
        logs |= self._compute_generator_losses(episode, output, real_features)
        return self._track_step(logs, output)

    def run_generator(self, episode: Episode, tape: tf.GradientTape) -> GeneratorOutput:
        """Runs the generator in training mode, and records it on `tape`."""
        with tape:
            mode = CallMode(training=True, dropout_seed=episode.seed[0])
            return self.generator.run_episode(episode, mode)

    def update_discriminator(self, episode: Episode, output: GeneratorOutput) -> Tensors:
        """Takes one optimizer step on the discriminator, and returns its losses by log name."""
        with tf.GradientTape() as tape:
            logs = self._compute_discriminator_losses(episode, output, training=True)
            class_loss = self.config.training.class_weight * logs["discriminator_class"]
            loss = logs["discriminator_hinge"] + class_loss
        apply_gradients(
            tape, loss, (self.discriminator_optimizer, self.discriminator.trainable_variables)
        )
        return logs

    def update_generator(
        self, episode: Episode, output: GeneratorOutput, tape: tf.GradientTape
    ) -> Tensors:
        """Takes one optimizer step on the generator, whose forward pass `tape` has recorded."""
        real_features = self._run_discriminator(output.real_images).features
        with tape:
            logs = self._compute_generator_losses(episode, output, real_features)
            total_loss = sum(output.auxiliary_losses.values(), logs["loss"])
        apply_gradients(tape, total_loss, (self.optimizer, self.generator.trainable_variables))
        return logs

    def _unpack_episode(self, data: Any) -> Episode:
        episode = unpack_batch(data)
        if not isinstance(episode, Episode):
            raise InputError(
                "A batch must be an Episode, from tfsgen.episodes or model.create_episode, "
                f"got {type(episode).__name__}."
            )
        require_one_way(episode)
        target_count = self.config.spec.target_count
        if episode.query.shape[2] < target_count:
            raise InputError(
                f"query must have at least {target_count} image for each task of this "
                f"generator, got the shape {list(episode.query.shape)}."
            )
        return episode

    def _compute_discriminator_losses(
        self, episode: Episode, output: GeneratorOutput, training: bool
    ) -> Tensors:
        mask = episode.support_mask[:, 0]
        # Each set's sample follows its inputs.
        images = tf.concat([output.real_images, output.samples[:, None]], 1)
        scores, class_logits, _ = self._run_discriminator(images, training)
        return {
            "discriminator_hinge": losses.compute_discriminator_hinge_loss(
                scores[:, :-1], mask, scores[:, -1]
            ),
            "discriminator_class": losses.compute_classification_loss(
                class_logits[:, :-1], episode.classes, mask
            ),
        }

    def _compute_generator_losses(
        self, episode: Episode, output: GeneratorOutput, real_features: tf.Tensor
    ) -> Tensors:
        scores, class_logits, features = self._run_discriminator(output.samples[:, None])
        logs = {
            "generator_hinge": losses.compute_generator_hinge_loss(scores),
            "reconstruction": output.reconstruction_loss,
            "generator_class": losses.compute_classification_loss(
                class_logits, episode.classes, tf.ones_like(scores)
            ),
            "feature_matching": losses.compute_feature_matching_loss(
                output.coefficients, real_features, features[:, 0]
            ),
        }
        training = self.config.training
        logs["loss"] = (  # Eq. 8
            logs["generator_hinge"]
            + training.reconstruction_weight * logs["reconstruction"]
            + training.class_weight * logs["generator_class"]
            + training.feature_weight * logs["feature_matching"]
        )
        return logs | output.auxiliary_losses

    def _run_discriminator(self, images: tf.Tensor, training: bool = False) -> DiscriminatorOutput:
        """Runs the discriminator on [set, image, ...], and keeps those two axes in its outputs."""
        outputs = self.discriminator(merge_leading_axes(images, 2), training=training)
        return DiscriminatorOutput(*(restore_set_axis(values, images) for values in outputs))

    def _track_step(self, logs: Tensors, output: GeneratorOutput) -> Tensors:
        def get_predictions() -> tuple[tf.Tensor, tf.Tensor]:
            top_indices = tf.argmax(output.coefficients, 1)
            return tf.gather(output.real_images, top_indices, batch_dims=1), output.samples

        return self.track_logs(logs, shape_of(output.samples)[0], get_predictions)
