"""The bundled generators beside the controls, on classes that they have not seen."""

from dataclasses import replace
from typing import Any

import numpy as np
from absl import app, flags

import tfsgen
from benchmarks import common
from tfsgen.data.catalog import load_dataset
from tfsgen.evaluation.generation import augmented, augmenters, pixels, quality
from tfsgen.evaluation.generation.config import EvaluationConfig
from tfsgen.evaluation.generation.context import (
    MODEL_ROW,
    EvaluationContext,
    choose_classes,
    shuffle_class_rows,
)

# For flowers102, --data_dir must hold the photos at 128 px or more.
MODELS = dict.fromkeys(("omniglot", "emnist"), "matchinggan-omniglot")
MODELS |= dict.fromkeys(("flowers102", "cifar_grocery"), "matchinggan-photos")
DATASETS = flags.DEFINE_list("datasets", list(MODELS), "Which of them to run.")
PARTS = flags.DEFINE_list("parts", ["judge", "low_data", "fid"], "Which tables to print.")
SPLIT = flags.DEFINE_string("split", "test", "Or validation, to tune on.")
FID_CLASSES = 6  # But all of Flowers', as LoFGAN's protocol has it.
LOFGAN_INPUTS = 10
FID_SAMPLES_PER_CLASS = 128


def print_judge_table(context: EvaluationContext) -> None:
    judge, names = quality.Judge(context), ("identity", "diversity", "novelty")
    judge_scores, pixel_scores = (
        [judge.compute_scores(repeat) for repeat in range(3)],
        pixels.compute_pixel_scores(context),
    )
    rows = [
        [
            row,
            *(common.format_mean([x[row][name] for x in judge_scores], 2) for name in names),
            *(
                f"{pixel_scores[row][x]:.2f}" if x in pixel_scores[row] else ""
                for x in ("second_source", "pixel_identity")
            ),
        ]
        for row in context.rows
    ]
    common.print_table(["", *names, "second source", "in pixels"], rows)


def print_low_data_table(context: EvaluationContext) -> None:
    """Errors with 5 real images a class. Embedding 512 more photos of each would take an hour."""
    network: Any = "scratch" if context.spec.channels == 1 else "mobilenet"
    names, classes = (
        ("none", "classic", MODEL_ROW, augmented.MODEL_AND_CLASSIC_ROW),
        range(len(context.split.names)),
    )
    if network == "mobilenet":
        context.config = replace(context.config, generated=32)
    runs = [
        augmented.compute_accuracies(context, classes, 5, repeat, [network], rows=names)
        for repeat in range(3)
    ]
    common.print_table(
        names, [[common.format_mean([100 - x[network][name] for x in runs]) for name in names]]
    )


def print_fid_table(context: EvaluationContext, is_lofgan: bool) -> None:
    """At Inception's full size. The reference is the images that are not inputs."""
    split, input_count = context.split, LOFGAN_INPUTS if is_lofgan else 3
    groups = [split.images[shuffle_class_rows(split, i, 0)] for i in range(len(split.names))]
    summarise, rng = context.inception.summarize, np.random.default_rng(0)
    reference = summarise([x for group in groups for x in group[input_count:]], keep=True)[0]
    classic, rows = context.classic_for_fid, []
    for name, augmenter in {
        "copies": augmenters.repeat_inputs,
        "classic": classic,
        MODEL_ROW: context.model,
    }.items():
        triples = (
            x[rng.permutation(input_count)[:3]]
            for x in groups
            for _ in range(FID_SAMPLES_PER_CLASS)
        )
        samples = (augmenter("", x, 1, rng)[0] for x in triples)
        distances = quality.compute_distances(summarise(samples, keep=False)[0], reference)
        rows.append([name, f"{distances['fid']:.1f}", f"{1000 * distances['kid']:.1f}"])
    common.print_table(["", "FID", "KID x 1000"], rows)
    print(f"Classic: strength {classic.strength}\n")


def create_context(
    name: str, model: Any, classes: int | None, selection: EvaluationConfig
) -> EvaluationContext:
    dataset = load_dataset(name, common.DATA_DIR.value, **model.config.spec.dataset_options)
    split = choose_classes(dataset.split(SPLIT.value), classes, selection.seed)
    return EvaluationContext(
        dataset, split, selection, augmenters.wrap_generator(model, selection.shots), True
    )


def main(_: list[str]) -> None:
    for name in DATASETS.value:
        model = tfsgen.load(MODELS[name])
        print(f"{name}\n", flush=True)
        context = create_context(name, model, 20, EvaluationConfig())
        if "judge" in PARTS.value:
            print_judge_table(context)
        if "low_data" in PARTS.value:
            print_low_data_table(context)
        if "fid" in PARTS.value:
            is_lofgan = name == "flowers102"
            classes = None if is_lofgan else FID_CLASSES
            print_fid_table(
                create_context(name, model, classes, EvaluationConfig(samples=16, resolution=299)),
                is_lofgan,
            )


if __name__ == "__main__":
    app.run(main)
