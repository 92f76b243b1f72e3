"""The default DAM's metric beside the bundled models' own, on their frozen backbones."""

from typing import Any

import numpy as np
from absl import app, flags

import tfsgen
from benchmarks import common
from tfsgen.data.catalog import load_dataset
from tfsgen.data.dataset import Dataset
from tfsgen.data.episodes import EpisodePipeline
from tfsgen.evaluation.episodic import EmbeddedSplit
from tfsgen.inference.classifier import Classifier
from tfsgen.inference.loading import StoredModel, create_keras_engine
from tfsgen.layers.construction import seed_initializers, use_dtype_policy
from tfsgen.models.dam.config import RidgeConfig
from tfsgen.serialization.feature_cache import cache_features

MODELS = flags.DEFINE_list("models", ["dam-fc100", "dam-cifar_fs"], "Bundled `memory` models.")
SPLIT = flags.DEFINE_string("split", "test", "test or validation.")
TASK_SHAPES = ((5, 1), (5, 5), (20, 1), (20, 5))  # Ways and shots.


def train_default_metric(bundled: Any, dataset: Dataset) -> Classifier:
    """Runs the second phase of a `default` run, on the bundled backbone."""
    embed = cache_features(bundled.stored.weights_id, bundled.embed_pixels)
    config = RidgeConfig.from_dict(bundled.config.to_dict())
    with use_dtype_policy("float32"), seed_initializers(0):
        model = config.model_class(config)
    model.compile()
    for name, weight in model.get_named_weights().items():
        if name.startswith("embedding/"):
            weight.assign(bundled.stored.weights[name].astype(np.float32))
    phase, train = config.spec.phases[-1], dataset.split("train")
    features = model.begin_phase(phase, train, lambda *_: embed)
    model.fit(EpisodePipeline(features, phase).dataset(), shuffle=False, verbose=0)
    validate = model.create_validator(train, dataset.split("validation"), lambda *_: embed)
    validate(config.training.steps)  # This also fits the temperature.
    return Classifier(StoredModel(bundled.path, config, create_keras_engine(model)))


def main(_: list[str]) -> None:
    rows = []
    for name in MODELS.value:
        bundled = tfsgen.load(name)
        dataset = load_dataset(bundled.config.dataset, common.DATA_DIR.value)
        split = dataset.split(SPLIT.value)
        with_memory = EmbeddedSplit(bundled, split)
        with_default = EmbeddedSplit(train_default_metric(bundled, dataset), split)
        with_default.features = with_memory.features  # The backbone is the same.
        for ways, shots in TASK_SHAPES:
            if ways > len(split.names):
                continue
            outcomes = [
                embedded.run(ways, shots, common.EPISODES.value, 0)
                for embedded in (with_memory, with_default)
            ]
            summaries = [outcome.summarize() for outcome in outcomes]
            gains = outcomes[1].episode_accuracies - outcomes[0].episode_accuracies
            rows.append(
                [
                    f"`{name}`, {ways}-way {shots}-shot",
                    *(f"{summary['accuracy']:.2f}" for summary in summaries),
                    common.format_mean(gains, 2),
                    " / ".join(f"{summary['calibration_error']:.2f}" for summary in summaries),
                ]
            )
    common.print_table(["", "`memory`", "`default`", "Difference", "Calibration error"], rows)


if __name__ == "__main__":
    app.run(main)
