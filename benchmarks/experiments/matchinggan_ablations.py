"""MatchingGAN's Tables 4 and 5, on EMNIST, with the `paper` preset narrowed and cut short."""

from typing import Any

import numpy as np
from absl import app

from benchmarks import common
from tfsgen.data.catalog import load_dataset
from tfsgen.evaluation.generation import augmented, augmenters, quality
from tfsgen.evaluation.generation.config import EvaluationConfig
from tfsgen.evaluation.generation.context import MODEL_ROW, EvaluationContext

STEPS = 800
NARROW_FIELDS = {
    "widths": (16, 16, 32, 32),
    "block_layers": 1,
    "discriminator_widths": (8, 16, 32, 64, 128),
    "discriminator_blocks": 1,
    "learning_rate": 1e-3,  # At the paper's 1e-4, so short a run has not yet learned to draw.
    "validations": 1,
    "fit": "pad",  # EMNIST as published, in white on black.
}
# Run name -> (config fields, published accuracy / FID / IS on VGGFace)
TABLE_5 = {
    "printed": ({}, "40.95 / 108.56 / 8.32"),
    "r0.01": ({"reconstruction_weight": 0.01}, "35.62 / 112.16 / 7.89"),
    "r1": ({"reconstruction_weight": 1}, "33.89 / 107.16 / 9.17"),
    "r10": ({"reconstruction_weight": 10}, "30.12 / 106.12 / 11.04"),
    "m0": ({"feature_weight": 0}, "28.98 / 111.4 / 7.56"),
    "random": ({"coefficients": "random"}, "38.12 / 110.98 / 7.92"),
    "two_encoders": ({"shared_encoder": False}, "40.98 / 107.98 / 8.56"),
    "skips1": ({"skips": 1}, "38.67 / 113.21 / 7.09"),
    "skips3": ({"skips": 3}, "34.12 / 106.12 / 9.14"),
}
INPUT_COUNTS = (3, 5, 7, 9)
TABLE_4 = (  # Published accuracy on EMNIST, [inputs when generating][inputs in training].
    (95.91, 95.72, 94.89, 93.96),
    (94.01, 96.11, 95.79, 95.08),
    (92.89, 93.89, 96.92, 96.16),
    (88.42, 90.12, 92.21, 97.11),
)
REAL_IMAGE_COUNT = 10


def train_variant(name: str, **fields: Any) -> Any:
    steps = common.STEPS.value or STEPS
    return common.train_paper("matchinggan", "emnist", name, steps=steps, **NARROW_FIELDS | fields)


def measure_low_data_accuracy(context: EvaluationContext, row: str) -> str:
    classes, repeats = range(len(context.split.names)), range(context.config.repeats)
    runs = (
        augmented.compute_accuracies(
            context, classes, REAL_IMAGE_COUNT, repeat, ["resnet"], rows=[row]
        )
        for repeat in repeats
    )
    return common.format_mean([run["resnet"][row] for run in runs])


def measure_scores(context: EvaluationContext, judge: quality.Judge, row: str) -> list[str]:
    repeats = range(context.config.repeats)
    judge_scores = [judge.compute_scores(repeat, [row])[row] for repeat in repeats]
    distances = [
        quality.compute_inception_scores(context, repeat, [row])[row]["fid"] for repeat in repeats
    ]
    columns = (("class_score", 1), ("identity", 2), ("diversity", 2))
    return [
        measure_low_data_accuracy(context, row),
        common.format_mean(distances, 0),
        *(common.format_mean([x[name] for x in judge_scores], digits) for name, digits in columns),
    ]


def main(_: list[str]) -> None:
    variants = {name: train_variant(name, **fields) for name, (fields, _) in TABLE_5.items()}
    models_by_input_count = [
        variants["printed"],
        *(train_variant(f"k{shots}", shots=shots) for shots in INPUT_COUNTS[1:]),
    ]
    dataset = load_dataset("emnist", common.DATA_DIR.value, for_generation=True, fit="pad")
    context = EvaluationContext(
        dataset, dataset.split("test"), EvaluationConfig(), augmenters.repeat_inputs
    )
    judge = quality.Judge(context)

    rows = []
    for name, (fields, published) in TABLE_5.items():
        context.rows[MODEL_ROW] = augmenters.wrap_generator(variants[name], INPUT_COUNTS[0])
        title = ", ".join(f"`{key}={str(value).lower()}`" for key, value in fields.items())
        rows.append(
            [
                title or "the printed design, narrowed",
                *measure_scores(context, judge, MODEL_ROW),
                published,
            ]
        )
    rows += [
        [f"control: {row}", *measure_scores(context, judge, row), ""]
        for row in ("copies", "mixup", "classic")
    ]
    rows.append(["no augmentation", measure_low_data_accuracy(context, "none"), *[""] * 5])
    measures = ["Accuracy", "FID", "IS", "Identity", "Diversity"]
    common.print_table(["Variant", *measures, "Printed accuracy / FID / IS"], rows)

    table = np.empty((len(INPUT_COUNTS),) * 2, object)
    for (row, column), published in np.ndenumerate(TABLE_4):
        context.rows[MODEL_ROW] = augmenters.wrap_generator(
            models_by_input_count[column], INPUT_COUNTS[row]
        )
        table[row, column] = f"{measure_low_data_accuracy(context, MODEL_ROW)} ({published})"
    rows = [[f"K2 = {shots}", *cells] for shots, cells in zip(INPUT_COUNTS, table, strict=True)]
    common.print_table(["", *(f"K1 = {shots}" for shots in INPUT_COUNTS)], rows)


if __name__ == "__main__":
    app.run(main)
