"""Finds the data of a run of format 1 or 2 again.

Those formats named a class by its whole path, as in train/cat. They scaled each image by its own
bit depth, and put every transparent image on white.
"""

from collections.abc import Callable, Collection, Mapping, Sequence

from tfsgen.data.cache import compute_data_digest
from tfsgen.data.dataset import Dataset
from tfsgen.data.reader import parse_split

_LAST_FORMAT_WITH_PREFIXES = 2


def upgrade_split(
    stored_split: Mapping[str, Sequence[str]], labels: Collection[str]
) -> dict[str, list[str]]:
    """Gives a run's classes the labels that the reader gives them.

    Args:
        stored_split: The content of the run's split.json, of any format.
        labels: Those of the run's dataset.

    Returns:
        Each split's labels.
    """
    known = set(labels)
    return {split: [_find_label(x, known) for x in names] for split, names in stored_split.items()}


def reload_run_dataset(
    load: Callable[..., Dataset],
    format_version: int,
    digest: str,
    stored_split: Mapping[str, Sequence[str]],
) -> Dataset | None:
    """Opens a dataset as it was when a run began.

    Args:
        load: `load_dataset`, with the dataset and the run's data options bound.
        format_version: The format in which the run began.
        digest: The run's `data_digest`.
        stored_split: The content of its split.json.

    Returns:
        The dataset with the run's split, or None if its images or labels have changed.
    """
    is_current = format_version > _LAST_FORMAT_WITH_PREFIXES
    dataset = load() if is_current else load(background="white", infer_white_levels=False)
    if dataset.digest != digest and (
        is_current or _compute_prefixed_digest(dataset, stored_split) != digest
    ):
        return None
    return dataset.apply_split(upgrade_split(stored_split, dataset.all_classes.names))


def strip_split_prefix(name: str) -> str:
    """Returns the label for a stored class name, where the dataset is not at hand."""
    return "/".join(part for part in name.split("/") if not parse_split(part)) or name


def _find_label(name: str, labels: set[str]) -> str:
    parts = name.split("/")
    suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
    return next((suffix for suffix in suffixes if suffix in labels), name)


def _compute_prefixed_digest(
    dataset: Dataset, stored_split: Mapping[str, Sequence[str]]
) -> str | None:
    labels = set(dataset.all_classes.names)
    names = sorted(name for names in stored_split.values() for name in names)
    if sorted(_find_label(name, labels) for name in names) != sorted(labels):
        return None
    rows = {name: dataset.get_class_rows(_find_label(name, labels)) for name in names}
    chunks = (dataset.all_classes.images[members].tobytes() for members in rows.values())
    return compute_data_digest(chunks, [name for name, members in rows.items() for _ in members])
