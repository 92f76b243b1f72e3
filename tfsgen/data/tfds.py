"""Opens the datasets that TensorFlow Datasets fetches."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from tfsgen.data.reader import parse_split
from tfsgen.data.sources import SIZE_PROBE_COUNT, SourceImages, choose_image_size
from tfsgen.preprocessing.decoding import ImageLike
from tfsgen.utils.downloads import call_with_retries
from tfsgen.utils.errors import InputError

TFDS_PREFIX = "tfds:"
_OMNIGLOT_PARTS = {"train": "background", "test": "evaluation"}


def _format_omniglot_label(split: str, example: Any, features: Any) -> str:
    alphabet = features["alphabet"].int2str(int(example["alphabet"]))
    return f"{_OMNIGLOT_PARTS[split]}/{alphabet}/character{example['alphabet_char_id'] + 1:02d}"


# From (split, example, features), the labels that the benchmarks' local files give.
_BENCHMARK_LABELS: dict[str, Callable[[str, Any, Any], str]] = {
    "omniglot": _format_omniglot_label,
    "emnist/balanced": lambda _, example, __: f"{example['label']:02d}",
    "oxford_flowers102": lambda _, example, __: f"{example['label'] + 1:03d}",
}


def open_tfds(name: str, advice: str = "") -> SourceImages:
    """Opens an image classification dataset, with its train, validation and test splits pooled.

    Args:
        name: As for `tfds.builder`.
        advice: What to do if the download fails.
    """
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name)
    except (ValueError, tfds.core.DatasetNotFoundError) as error:
        raise InputError(f"TensorFlow Datasets has no dataset named {name!r}.") from error
    features = builder.info.features
    image_key, label_key = builder.info.supervised_keys or ("image", "label")
    expected_types = {image_key: tfds.features.Image, label_key: tfds.features.ClassLabel}
    if not all(
        key in features and isinstance(features[key], x) for key, x in expected_types.items()
    ):
        raise InputError(f"{name} has the features {[*features]}. Expected an image and a label.")
    try:  # Complete files are not fetched again.
        call_with_retries(builder.download_and_prepare, name)
    except Exception as error:
        raise InputError(
            f"TensorFlow Datasets could not fetch {name} ({type(error).__name__}). {advice}"
        ) from error
    # Other splits, such as Omniglot's small1, repeat parts of these.
    splits = [x for x in ("train", "validation", "test") if x in builder.info.splits]
    splits = splits or [x for x in builder.info.splits if parse_split(x) != "unlabelled"]

    def format_label(split: str, example: Any) -> str:
        if name in _BENCHMARK_LABELS:
            return _BENCHMARK_LABELS[name](split, example, features)
        return str(features[label_key].int2str(int(example[label_key])))

    def iter_items() -> Iterator[tuple[str, ImageLike]]:
        for split in splits:
            for example in builder.as_dataset(split=split).as_numpy_iterator():
                if example[label_key] < 0:  # The label is withheld.
                    continue
                image = example[image_key]
                is_transposed = name.startswith("emnist")
                yield format_label(split, example), image.swapaxes(0, 1) if is_transposed else image

    size = choose_image_size(image for _, image in islice(iter_items(), SIZE_PROBE_COUNT))
    return SourceImages(iter_items, size, sum(builder.info.splits[x].num_examples for x in splits))
