"""DAM's Table 3, on CIFAR-FS at 5-way 1-shot. The paper's is on mini-ImageNet."""

from absl import app

from benchmarks import common

# Title -> (run name, config fields, published accuracy)
ABLATIONS = {
    "DAM": ("", {}, "79.15"),
    "without cross-class pairs": (
        "no_pairs",
        {"cross_class_pairs": False, "data_variance": False, "multimodal": False},
        "78.53",
    ),
    "without data variance": ("no_variance", {"data_variance": False}, "78.39"),
    "without multi-modal distribution": ("unimodal", {"multimodal": False}, "78.30"),
    "with matching net": ("matching", {"metric": "matching"}, "68.33"),
    "without attention": ("no_attention", {"attention": False}, "78.60"),
}


def main(_: list[str]) -> None:
    rows = []
    for title, (name, fields, published) in ABLATIONS.items():
        model = common.train_short("dam", "cifar_fs", 1, name, **fields)
        settings = ", ".join(f"`{field}={str(value).lower()}`" for field, value in fields.items())
        measured = common.measure_clean_accuracy(model)
        rows.append([title, settings, common.format_episode_count(model), measured, published])
    common.print_table(["Variant", "Config", "Episodes", "Measured", "Printed"], rows)


if __name__ == "__main__":
    app.run(main)
