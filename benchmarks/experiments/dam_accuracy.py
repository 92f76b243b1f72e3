"""DAM's Table 2: the `paper` preset and ProtoNet on FC100 and CIFAR-FS."""

from absl import app

from benchmarks import common

PUBLISHED_ACCURACY = {  # 5-way, 1 and 5 shots.
    ("fc100", "dam"): {1: "68.72", 5: "77.92"},
    ("fc100", "protonet"): {1: "35.3", 5: "48.6"},
    ("cifar_fs", "dam"): {1: "80.78", 5: "89.80"},
    ("cifar_fs", "protonet"): {1: "55.5", 5: "72.0"},
}


def main(_: list[str]) -> None:
    runs = [(*key, shots) for key in PUBLISHED_ACCURACY for shots in (1, 5)]
    models = [common.train_short(method, dataset, shots) for dataset, method, shots in runs]
    rows = []
    for model in [common.train_full(), *models] if common.FULL.value else models:
        config = model.config
        published = PUBLISHED_ACCURACY[config.dataset, config.method][config.shots]
        setting = [
            config.dataset,
            config.method,
            str(config.shots),
            common.format_episode_count(model),
        ]
        rows.append([*setting, common.measure_clean_accuracy(model), published])
    common.print_table(["Dataset", "Method", "Shots", "Episodes", "Measured", "Printed"], rows)


if __name__ == "__main__":
    app.run(main)
