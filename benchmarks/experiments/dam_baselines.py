"""What DAM's metric adds over fixed ones, on the same features and the same test episodes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from absl import app, flags
from scipy import special

import tfsgen
from benchmarks import common
from tfsgen.data.sampler import normalize_rows
from tfsgen.evaluation.episodic import EmbeddedSplit
from tfsgen.evaluation.presentation import format_interval
from tfsgen.evaluation.statistics import compute_mean_interval
from tfsgen.evaluation.target import open_model_target

MODELS = flags.DEFINE_list("models", ["dam-fc100", "dam-cifar_fs"], "Bundled models or runs.")
# Support [task, way, shot, feature] and queries [task, query, feature] -> [task, query, way]
Metric = Callable[[np.ndarray, np.ndarray], np.ndarray]
_PENALTIES = (0.01, 0.1, 1.0, 10.0)
_TUNING_EPISODES = 200
_LOGISTIC_STEPS, _MOMENTUM = 300, 0.9


def create_cosine_metric(centre: np.ndarray | float) -> Metric:
    def score(support: np.ndarray, query: np.ndarray) -> np.ndarray:
        return (
            normalize_rows(query - centre)
            @ normalize_rows(normalize_rows(support - centre).mean(axis=2)).mT
        )

    return score


def create_logistic_metric(penalty: float) -> Metric:
    """Multinomial, with a bias. It is fitted in the dual, by descent with momentum."""

    def score(support: np.ndarray, query: np.ndarray) -> np.ndarray:
        tasks, ways, shots, _ = support.shape
        examples = normalize_rows(support).reshape(tasks, ways * shots, -1)
        gram, targets = examples @ examples.mT + 1, np.repeat(np.eye(ways), shots, axis=0)
        coefficients, velocity = np.zeros((2, tasks, ways * shots, ways))
        for _ in range(_LOGISTIC_STEPS):
            errors = (
                special.softmax(gram @ coefficients, axis=-1) - targets + penalty * coefficients
            )
            velocity = _MOMENTUM * velocity - errors / (ways * shots + penalty)
            coefficients += velocity
        return (normalize_rows(query) @ examples.mT + 1) @ coefficients

    return score


def create_memory_metric(model: Any, recall_weight: float) -> Metric:
    """Cosine prototypes with the metric's memory at a fixed recall weight."""

    def augment_features(x: np.ndarray) -> np.ndarray:
        memory = model.keras.memory
        recall_weights = np.full(
            (len(x), 1), recall_weight - memory.recall_offset.numpy(), np.float32
        )
        return normalize_rows(np.asarray(memory.augment(x, recall_weights)))

    return lambda support, query: (
        augment_features(query) @ augment_features(support.mean(axis=2)).mT
    )


def compute_accuracies(embedded: EmbeddedSplit, metric: Metric, tasks: Sequence[Any]) -> np.ndarray:
    support = embedded.features(np.stack([task.support for task in tasks]))
    query = embedded.features(np.stack([task.query.ravel() for task in tasks]))
    labels = np.repeat(np.arange(support.shape[1]), tasks[0].query.shape[1])
    return 100 * (metric(support, query).argmax(axis=-1) == labels).mean(axis=1)


def measure_columns(model: Any, images_per_class: int | None = None) -> list[dict[str, str]]:
    """At 1 and 5 shots. A baseline's hyperparameter is chosen on the validation classes."""

    def embed_split(split: str, limit: int | None) -> EmbeddedSplit:
        subject = open_model_target(model.stored, None, split, common.DATA_DIR.value, None, limit)
        return EmbeddedSplit(model, subject.split)

    test = embed_split("test", images_per_class)
    validation = embed_split("validation", model.config.cached_images)
    candidates = {
        # A model trained from scratch has already centred its features.
        "cosine prototypes": [
            create_cosine_metric(0.0),
            create_cosine_metric(model.keras.memory.centre.numpy()),
        ],
        "logistic regression": [create_logistic_metric(penalty) for penalty in _PENALTIES],
        "cosine with the memory": [
            create_memory_metric(model, x) for x in (-0.2, 0, 0.2, 0.4, 0.6)
        ],
    }
    columns = []
    for shots in (1, 5):
        tuning_tasks = validation.sample_tasks(5, shots, _TUNING_EPISODES, 1)
        tasks, scores = test.sample_tasks(5, shots, common.EPISODES.value, 0), {}
        for name, metrics in candidates.items():
            best = np.argmax(
                [compute_accuracies(validation, x, tuning_tasks).mean() for x in metrics]
            )
            scores[name] = compute_accuracies(test, metrics[best], tasks)
        baseline = max(scores["cosine prototypes"], scores["logistic regression"], key=np.mean)
        scores["DAM"] = test.run_tasks(tasks).episode_accuracies
        scores["DAM less the better of the first two"] = scores["DAM"] - baseline
        columns.append(
            {name: format_interval(*compute_mean_interval(x)) for name, x in scores.items()}
        )
    return columns


def print_columns(titles: Sequence[str], columns: Sequence[dict[str, str]]) -> None:
    header = [f"{title}, {shots}-shot" for title in titles for shots in (1, 5)]
    common.print_table(["", *header], [[row, *(x[row] for x in columns)] for row in columns[0]])


def main(_: list[str]) -> None:
    print_columns(
        MODELS.value, [x for name in MODELS.value for x in measure_columns(tfsgen.load(name))]
    )


if __name__ == "__main__":
    app.run(main)
