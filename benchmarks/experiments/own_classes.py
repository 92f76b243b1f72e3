"""Each pretrained backbone on all the classes of three sets of photos, beside tuned baselines."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
from absl import app, flags
from scipy import optimize, special

import tfsgen
from benchmarks import common
from benchmarks.experiments import photo_sets
from tfsgen.evaluation.own_classes.baselines import score_by_prototypes, score_by_ridge
from tfsgen.evaluation.presentation import format_interval
from tfsgen.evaluation.statistics import compute_calibration, compute_mean_interval
from tfsgen.models.dam.pairs import compute_support_statistics, summarize_blocks
from tfsgen.serialization.backbones import HUB_CHECKPOINTS

BACKBONES = flags.DEFINE_list("backbones", list(HUB_CHECKPOINTS), "Which to measure.")
FIRST_BLOCK_WEIGHTS = (1, 2, 4)  # The baselines may weight the first block by one of these.
type Task = tuple[np.ndarray, np.ndarray]  # Support and queries, each [class, image, feature].
type Scorer = Callable[[Task], np.ndarray]


def score_discriminant(
    rows: np.ndarray, labels: np.ndarray, query: np.ndarray, shrinkage: float
) -> Any:
    means = np.stack([rows[labels == x].mean(0) for x in range(labels.max() + 1)])
    offsets = rows - means[labels]
    weights = np.linalg.solve(offsets.T @ offsets + shrinkage * np.eye(rows.shape[1]), means.T)
    return query @ weights - np.sum(means.T * weights, 0) / 2


def score_logistic(rows: np.ndarray, labels: np.ndarray, query: np.ndarray, penalty: float) -> Any:
    targets = np.eye(labels.max() + 1)[labels]

    def compute_loss_and_gradient(vector: np.ndarray) -> tuple[float, np.ndarray]:
        weights = vector.reshape(rows.shape[1], -1)
        log_probabilities = special.log_softmax(rows @ weights, 1)
        gradient = rows.T @ (np.exp(log_probabilities) - targets) + penalty * weights
        return penalty / 2 * vector @ vector - np.sum(log_probabilities * targets), gradient.ravel()

    start = np.zeros(rows.shape[1] * targets.shape[1])
    best = optimize.minimize(
        compute_loss_and_gradient, start, jac=True, method="L-BFGS-B", tol=1e-5
    ).x
    return query @ best.reshape(rows.shape[1], -1)


BASELINES = {
    "ridge": (score_by_ridge, (0.03, 0.1, 0.3, 1, 3)),
    "shrunk discriminant analysis": (score_discriminant, (0.1, 0.3, 1, 3)),
    "logistic regression": (score_logistic, (0.003, 0.03, 0.3)),
}


def flatten_groups(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.concatenate(groups), np.repeat(range(len(groups)), groups.shape[1])


def project_onto_support(
    task: Task, first_block: slice, first_block_weight: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Centres and scales the features, and projects them onto the support's principal axes.

    The baselines' predictions stay the same, and take less time.
    """
    (rows, labels), query = flatten_groups(task[0]), flatten_groups(task[1])[0]
    gains = np.ones(rows.shape[1], np.float32)
    gains[first_block] = first_block_weight**0.5
    rows, query = ((x - rows.mean(0)) * gains for x in (rows, query))
    eigenvalues, axes = np.linalg.eigh((rows @ rows.T).astype(float))
    axes = (axes[:, 1:] / np.sqrt(np.maximum(eigenvalues[1:], 1e-3) * eigenvalues.mean())).astype(
        np.float32
    )
    return rows @ rows.T @ axes, labels, query @ rows.T @ axes


def tune_baselines(tasks: list[Task], first_block: slice) -> Iterator[tuple[str, Scorer]]:
    """Yields each baseline with the hyperparameters that score best on `tasks`."""
    projections = {
        first_block_weight: [
            project_onto_support(task, first_block, first_block_weight) for task in tasks
        ]
        for first_block_weight in FIRST_BLOCK_WEIGHTS
    }
    for name, (fit, penalties) in BASELINES.items():
        scores = {
            (first_block_weight, penalty): sum(
                score_predictions(fit(*x, penalty), task).mean()
                for x, task in zip(projections[first_block_weight], tasks, strict=True)
            )
            for first_block_weight, penalty in product(FIRST_BLOCK_WEIGHTS, penalties)
        }
        best = max(scores, key=scores.__getitem__)
        yield (
            name,
            lambda task, fit=fit, best=best: fit(
                *project_onto_support(task, first_block, best[0]), best[1]
            ),
        )


def score_predictions(scores: np.ndarray, task: Task) -> np.ndarray:
    return 100.0 * (scores.argmax(1) == flatten_groups(task[1])[1])


def create_mean_parameter_scorer(model: Any, tasks: list[Task]) -> Scorer:
    """Every task gets the mean of what is generated for these."""
    network = tfsgen.load(model.path).keras
    head = network.head
    inputs = [(support[None], np.ones((1, *support.shape[:2]), "f4")) for support, _ in tasks]
    parameters = [
        head.hypernetwork(*summarize_blocks(compute_support_statistics(*x), head.block_sizes))
        for x in inputs
    ]
    mean = type(parameters[0])(*(np.mean(x, 0) for x in zip(*parameters, strict=True)))
    head.hypernetwork.call = lambda *_: mean

    def score(task: Task) -> np.ndarray:
        state = network.adapt(task[0][None], np.ones((1, *task[0].shape[:2]), "f4"))
        return np.asarray(network.compute_probabilities(state, flatten_groups(task[1])[0][None])[0])

    return score


def print_backbone_table(name: str) -> None:
    model = tfsgen.load(name)
    feature_sets, first_block = (
        [photo_sets.embed_photo_set(model, x) for x in photo_sets.NAMES],
        model.config.spec.main_features,
    )
    # By classifier, then by shots and set: [draw, query], 100 where correct.
    rows: dict[str, list[np.ndarray]] = {}
    calibration_errors = []
    for shots in photo_sets.SHOTS:
        pool_tasks, final_tasks = (
            [[*x.iter_tasks(shots, is_final)] for x in feature_sets] for is_final in (False, True)
        )
        scorers = {
            "DAM": lambda x: model.adapt_groups(x[0]).predict_features(flatten_groups(x[1])[0]),
            "DAM with average weights": create_mean_parameter_scorer(
                model, [x for y in final_tasks for x in y]
            ),
            **dict(tune_baselines([x for y in pool_tasks for x in y], first_block)),
            "prototypes on the first block": lambda x: score_by_prototypes(
                *flatten_groups(x[0][..., first_block]), flatten_groups(x[1][..., first_block])[0]
            ),
        }
        for (title, score), draws in product(scorers.items(), final_tasks):
            predictions = [score(task) for task in draws]
            rows.setdefault(title, []).append(
                np.array([*map(score_predictions, predictions, draws, strict=True)])
            )
            if title == "DAM":
                labels = np.tile(flatten_groups(draws[0][1])[1], len(draws))
                calibration_errors.append(
                    f"{compute_calibration(np.concatenate(predictions), labels)[0]:.1f}"
                )
    table = [
        [
            title,
            *format_cells([f"{x.mean():.1f}" for x in row], row),
            format_paired_difference(rows["DAM"], row),
        ]
        for title, row in rows.items()
    ]
    table.append(["DAM's calibration error", *format_cells(calibration_errors, None), ""])
    common.print_table([f"`{name}`", *photo_sets.NAMES, "Mean", "DAM's lead"], table)


def format_cells(figures: list[str], row: list[np.ndarray] | None) -> list[str]:
    """1 shot / 5 shots."""
    means = np.mean(np.reshape([x.mean() for x in row], (2, -1)), 1) if row else ()
    pairs = zip(figures[: len(figures) // 2], figures[len(figures) // 2 :], strict=True)
    return [*map(" / ".join, pairs), " / ".join(f"{x:.1f}" for x in means)]


def format_paired_difference(
    dam_scores: list[np.ndarray], baseline_scores: list[np.ndarray]
) -> str:
    """Paired, over the sets and both shots. The interval is over queries."""
    differences, count = (
        [(a - b).mean(0) for a, b in zip(dam_scores, baseline_scores, strict=True)],
        len(photo_sets.NAMES),
    )
    means, half_widths = np.transpose(
        [
            compute_mean_interval(np.mean(differences[set_index::count], 0))
            for set_index in range(count)
        ]
    )
    return (
        format_interval(means.mean(), np.linalg.norm(half_widths) / count, 1)
        if dam_scores is not baseline_scores
        else ""
    )


def main(_: list[str]) -> None:
    for name in BACKBONES.value:
        print_backbone_table(name)


if __name__ == "__main__":
    app.run(main)
