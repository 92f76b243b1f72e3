"""The `memory` preset on a pretrained backbone, beside plain prototypes on the same features."""

from pathlib import Path

from absl import app, flags

import tfsgen
from benchmarks import common
from benchmarks.experiments.dam_baselines import measure_columns, print_columns

BACKBONE = flags.DEFINE_string("backbone", "dinov2-small", "A name or a directory.")
DATASETS = flags.DEFINE_list("datasets", ["fc100", "cifar_fs", "flowers102"], "Where to train.")
IMAGES_PER_CLASS = flags.DEFINE_integer("images_per_class", None, "Test images a class [all].", 20)


def main(_: list[str]) -> None:
    columns = []
    for dataset in DATASETS.value:
        run_dir = Path(common.RUNS.value, f"dam-{dataset}-memory-{Path(BACKBONE.value).name}")
        model = tfsgen.train(
            "dam",
            dataset,
            run_dir,
            preset="memory",
            backbone=BACKBONE.value,
            data_dir=common.DATA_DIR.value,
        )
        columns += measure_columns(model, IMAGES_PER_CLASS.value)
    print_columns(DATASETS.value, columns)


if __name__ == "__main__":
    app.run(main)
