"""A generator's results as tables."""

from typing import Any

from tfsgen.evaluation.generation.config import FEW_SHOT_EPISODES
from tfsgen.evaluation.presentation import Table, format_interval

# Metric -> (heading, factor, digits). Other columns are accuracies, headed by their own name.
_COLUMN_FORMATS = {
    "identity": ("Identity", 1, 2),
    "diversity": ("Diversity", 1, 2),
    "novelty": ("Novelty", 1, 2),
    "second_source": ("Second source, %", 100, 0),
    "pixel_identity": ("Identity in pixels", 1, 2),
    "class_score": ("IS, unseen classes", 1, 1),
    "judge_accuracy": ("Judge's accuracy, %", 1, 1),
    "fid": ("FID", 1, 1),
    "kid": ("KID x 1000", 1000, 1),
    "inception_score": ("IS, ImageNet", 1, 2),
}


def make_tables(result: dict[str, Any]) -> list[Table]:
    """Returns one table for each protocol that was run."""
    config = result["selection"]
    samples = f"{config['samples']} samples a class from {config['shots']} inputs."
    enlarged = f"Accuracy in % with {config['generated']} more images a class, at equal steps."
    texts = {
        "judge": (
            "Identity, diversity and novelty",
            f"{samples} The first three are ratios to held-out real images, so 1 is "
            "ideal. Second source is the fraction of a sample from its second most used input.",
        ),
        "inception": (
            f"FID, KID and Inception Score: {result.get('inception_network')}",
            f"{samples} Lower FID and KID are better. They are not comparable with published "
            "figures or across settings; with few real images, trust KID. The real row "
            "compares two halves of the held-out images, so only its KID is on the others' scale.",
        ),
        "low_data": ("Low-data accuracy, small classifier from scratch", enlarged),
        "low_data_resnet": ("Low-data accuracy, ResNet-18 pretrained on seen classes", enlarged),
        "low_data_mobilenet": ("Low-data accuracy, linear classifier on mobilenet", enlarged),
        "few_shot": (
            "Few-shot accuracy, ResNet-18 pretrained on seen classes",
            f"{enlarged} {FEW_SHOT_EPISODES} episodes.",
        ),
    }
    return [_make_table(*text, result[name]) for name, text in texts.items() if name in result]


def _make_table(title: str, caption: str, rows: dict[str, dict[str, Any]]) -> Table:
    measured = list(rows["generated"])
    metrics = [name for name in _COLUMN_FORMATS if name in measured] or measured
    formats = {name: _COLUMN_FORMATS.get(name, (name, 1, 1)) for name in metrics}

    def format_cell(scores: dict[str, Any], metric: str) -> str:
        if metric not in scores:
            return ""
        _, factor, digits = formats[metric]
        mean, ci95 = scores[metric]["mean"], scores[metric]["ci95"]
        return format_interval(factor * mean, ci95 and factor * ci95, digits)

    header = ["", *(heading for heading, _, _ in formats.values())]
    cells = [[row, *(format_cell(scores, x) for x in metrics)] for row, scores in rows.items()]
    return Table(title, caption, header, cells)
