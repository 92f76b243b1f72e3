"""How well "none of these" works, and whether generated images help a support set."""

import numpy as np
from absl import app

import tfsgen
from benchmarks import common
from tfsgen.evaluation.episodic import EmbeddedSplit
from tfsgen.evaluation.presentation import format_interval
from tfsgen.evaluation.statistics import compute_mean_interval
from tfsgen.evaluation.target import open_model_target
from tfsgen.inference.generator import SupportAugmenter
from tfsgen.inference.open_set import OpenSetDetector

OPEN_SET_CASES = (("dinov2-small", "cifar_fs"), ("dam-cifar_fs", None), ("dam-omniglot", None))


def measure_open_set_detection(name: str, dataset: str | None) -> list[str]:
    """Tasks of 5 classes, with the queries of 5 others as out-of-distribution queries."""
    model = tfsgen.load(name)
    split = open_model_target(model.stored, dataset, "test", common.DATA_DIR.value, None, 50).split
    embedded, cells = EmbeddedSplit(model, split), []
    for shots in (2, 5):
        tasks = embedded.sample_tasks(10, shots, 50, 0)
        supports, queries = (
            embedded.features(np.stack([getattr(x, part) for x in tasks]))
            for part in ("support", "query")
        )
        accepted_fractions = np.array(
            [
                OpenSetDetector.fit(support[:5])
                .is_known(np.concatenate(query))
                .reshape(2, -1)
                .mean(axis=1)
                for support, query in zip(supports, queries, strict=True)
            ]
        )
        cells += [
            format_interval(*compute_mean_interval(100 * x), 0)
            for x in (accepted_fractions[:, 0], 1 - accepted_fractions[:, 1])
        ]
    return [f"`{name}` on {dataset or model.config.dataset}", *cells]


def measure_generated_support() -> list[str]:
    dam, gan = tfsgen.load("dam-omniglot"), tfsgen.load("matchinggan-omniglot")
    subject = open_model_target(
        dam.stored, None, "test", common.DATA_DIR.value, gan.stored.seen.trained
    )
    real_only, augmented = (
        EmbeddedSplit(dam, subject.split, augmenter, True).run(20, 1, 100, 0).episode_accuracies
        for augmenter in (None, SupportAugmenter(gan, 16))
    )
    scores = (
        format_interval(*compute_mean_interval(x))
        for x in (real_only, augmented, augmented - real_only)
    )
    return [str(len(subject.split.names)), *scores]


def main(_: list[str]) -> None:
    header = [
        f"{k} shots: {measure}"
        for k in (2, 5)
        for measure in ("known accepted", "unknown rejected")
    ]
    common.print_table(
        ["%", *header], [measure_open_set_detection(*case) for case in OPEN_SET_CASES]
    )
    common.print_table(
        ["Classes", "Real support", "With generated", "Difference"], [measure_generated_support()]
    )


if __name__ == "__main__":
    app.run(main)
