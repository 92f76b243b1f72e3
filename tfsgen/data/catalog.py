"""The table of benchmarks, and `load_dataset`, which opens one of them or a user's dataset."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tfsgen.data import benchmark_files, glyphs, splits
from tfsgen.data.cache import Source, compute_fingerprint, decode_source
from tfsgen.data.dataset import Dataset
from tfsgen.data.memory import save_memory_dataset
from tfsgen.data.reader import list_image_files
from tfsgen.data.reader.table_formats import TABLE_SUFFIXES
from tfsgen.data.seen import get_path_origin
from tfsgen.data.sources import SourceImages
from tfsgen.data.tfds import TFDS_PREFIX, open_tfds
from tfsgen.data.user_datasets import open_user_dataset
from tfsgen.preprocessing.decoding import is_path
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import InputError, make_unknown_name_error
from tfsgen.utils.files import PathLike

_ARCHIVE_PATTERNS = ("*.zip", "*.tar", "*.tar.*", "*.tgz")


@dataclass(frozen=True)
class PublishedFiles:
    """Where a benchmark's images come from.

    Attributes:
        directory: The name of their directory in `data_dir`.
        open: Opens the files that match `patterns`.
        description: The files, as a message names them.
        patterns: Without any: the archives in `directory`, or else `directory` itself.
        tfds_name: What to fetch if there are no local files.
        pickled_pattern: A form that is published too, and is never read.
    """

    directory: str
    open: Callable[[Sequence[Path]], SourceImages]
    description: str = "its images, or a zip or tar of them,"
    patterns: tuple[str, ...] = ()
    tfds_name: str | None = None
    pickled_pattern: str = "*.pkl"


@dataclass(frozen=True)
class Benchmark:
    """A named dataset.

    Attributes:
        files: None for glyphs, which are rendered on demand.
        image: Its usual preprocessing.
        split: Assigns its classes to splits.
        generation_limit: The number of images a class on which a generator may train.
        has_light_strokes: Whether its drawings are white on black.
    """

    files: PublishedFiles | None
    image: ImageSpec
    split: splits.SplitRule
    generation_limit: int | None = None
    has_light_strokes: bool = False


_CIFAR = PublishedFiles(
    "cifar100",
    benchmark_files.open_cifar100,
    "cifar-100-binary.tar.gz",
    ("cifar-100-binary*",),
    "cifar100",
    "cifar-100-python*",
)
_CIFAR_GROCERY = PublishedFiles(
    "cifar100",
    benchmark_files.open_cifar_grocery,
    "grocery.zip in photos/, and cifar-100-binary.tar.gz",
    ("cifar-100-binary*", "../photos/grocery.zip"),
)
_OMNIGLOT = PublishedFiles(
    "omniglot",
    benchmark_files.open_omniglot,
    "images_background.zip and images_evaluation.zip",
    ("images_background.zip", "images_evaluation.zip", "images_background", "images_evaluation"),
    "omniglot",
)
_EMNIST = PublishedFiles(
    "emnist",
    benchmark_files.open_emnist,
    "gzip.zip, or its emnist-balanced files,",
    (benchmark_files.EMNIST_IMAGES, f"gzip/{benchmark_files.EMNIST_IMAGES}", "*gzip.zip"),
    "emnist/balanced",
)
_FLOWERS = PublishedFiles(
    "flowers102",
    benchmark_files.open_flowers,
    "102flowers.tgz and imagelabels.mat",
    (),
    "oxford_flowers102",
)
_THIN_STROKES, _THICK_STROKES = ImageSpec(28, 1, "ink"), ImageSpec(28, 1, "ink", stroke=0.082)
_TINY_PHOTO, _SMALL_PHOTO = ImageSpec(32, 3, "crop"), ImageSpec(84, 3, "crop")

BENCHMARKS = {
    "glyphs": Benchmark(None, _THICK_STROKES, splits.split_automatically),
    "omniglot": Benchmark(
        _OMNIGLOT, _THIN_STROKES, partial(splits.split_in_order, counts=(1200, 212, 211))
    ),
    "omniglot_lake": Benchmark(_OMNIGLOT, _THIN_STROKES, splits.split_by_alphabet),
    "emnist": Benchmark(
        _EMNIST,
        _THICK_STROKES,
        partial(splits.split_in_order, counts=(28, 9, 10)),
        100,
        has_light_strokes=True,
    ),
    "fc100": Benchmark(_CIFAR, _TINY_PHOTO, partial(splits.split_as_published, benchmark="fc100")),
    "cifar_fs": Benchmark(
        _CIFAR, _TINY_PHOTO, partial(splits.split_as_published, benchmark="cifar_fs")
    ),
    "cifar_grocery": Benchmark(_CIFAR_GROCERY, ImageSpec(128, 3, "crop"), splits.split_groceries),
    "flowers102": Benchmark(
        _FLOWERS, _SMALL_PHOTO, partial(splits.split_in_order, counts=(75, 10, 17))
    ),
    "vggface": Benchmark(
        PublishedFiles("vggface", benchmark_files.open_class_directories),
        ImageSpec(96, 3, "crop"),
        partial(splits.split_in_order, counts=(1802, 497, 96)),
        100,
    ),
    "figr8": Benchmark(
        PublishedFiles("figr8", benchmark_files.open_class_directories),
        ImageSpec(32, 1, "pad"),
        splits.split_in_proportion,
    ),
    **{
        name: Benchmark(
            PublishedFiles(name, benchmark_files.open_imagenet),
            _SMALL_PHOTO,
            partial(splits.split_as_published, benchmark=name),
        )
        for name in ("mini_imagenet", "tiered_imagenet")
    },
}


def resolve_dataset(dataset: Any) -> str:
    """Gives any form of dataset a name by which `load_dataset` opens it.

    Args:
        dataset: A benchmark's name, "tfds:NAME", a path, `(images, labels)`, or a
            `tf.data.Dataset` of such pairs. The last two are written to the cache directory.

    Returns:
        A benchmark's name, "tfds:NAME" or a path.
    """
    if isinstance(dataset, os.PathLike) and os.fspath(dataset) in BENCHMARKS:
        return str(Path(dataset).absolute())  # A `Path` never means a benchmark.
    return os.fspath(dataset if is_path(dataset) else save_memory_dataset(dataset))


def load_dataset(
    dataset: PathLike,
    data_dir: PathLike | None = None,
    *,
    for_generation: bool = False,
    keep_benchmark_size: bool = False,
    infer_white_levels: bool = True,
    **image: Any,
) -> Dataset:
    """Opens a dataset, and decodes it into the cache on first use.

    Args:
        dataset: A benchmark's name, "tfds:NAME", or the path of a directory, an archive, a table
            or a .npy file.
        data_dir: Where the benchmarks' files are.
        for_generation: Keep only as many images of a benchmark as a generator may train on.
        keep_benchmark_size: Ignore `image` for a benchmark.
        infer_white_levels: Raise `white_levels` until they hold the dataset's images.
        **image: Fields of `ImageSpec`. The benchmark, or the images, decide the others.

    Returns:
        The dataset, with its classes in splits.
    """
    if isinstance(dataset, str) and dataset in BENCHMARKS:
        overrides = {} if keep_benchmark_size else image
        return _load_benchmark(dataset, data_dir, for_generation, overrides)
    name, source = _find_user_source(dataset)
    spec = replace(ImageSpec(0, 0), **image)
    decoded = decode_source(source, Path(name).name, spec, infer_white_levels)
    origin, classes = get_origin(name), decoded.classes
    unsplit = Dataset(name, origin, decoded.image, decoded.digest, classes, decoded.image_hashes)
    return unsplit.apply_split(splits.split_automatically(classes.names, decoded.class_splits))


def get_origin(dataset: str) -> str:
    """Names the source of a dataset's classes.

    Args:
        dataset: A `Dataset.name`.

    Returns:
        Its `Dataset.origin`.
    """
    if dataset not in BENCHMARKS:
        return get_path_origin(Path(dataset.removeprefix(TFDS_PREFIX)))
    files = BENCHMARKS[dataset].files
    return files.directory if files else dataset


def resolve_data_dir(data_dir: PathLike | None) -> Path | None:
    """Finds the directory of the benchmarks' files.

    Args:
        data_dir: The user's choice. By default TFSGEN_DATA_DIR.

    Returns:
        An absolute path, or None if neither is set.
    """
    path = data_dir or os.environ.get("TFSGEN_DATA_DIR")
    return Path(path).expanduser().resolve() if path else None


def _find_user_source(dataset: PathLike) -> tuple[str, Source]:
    """Returns the `Dataset.name` and the source."""
    if isinstance(dataset, str) and dataset.startswith(TFDS_PREFIX):
        return dataset, Source(dataset, partial(open_tfds, dataset.removeprefix(TFDS_PREFIX)))
    path = Path(dataset).expanduser().resolve()
    if not path.exists():
        error = make_unknown_name_error("dataset", str(dataset), BENCHMARKS)
        raise InputError(f"{error} Or pass a path, or {TFDS_PREFIX}NAME.")
    is_table = path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
    files = [path, *map(Path, list_image_files(path) if is_table else ())]
    return str(path), Source(compute_fingerprint(files), partial(open_user_dataset, path))


def _load_benchmark(
    name: str, data_dir: PathLike | None, for_generation: bool, overrides: dict[str, Any]
) -> Dataset:
    """It keeps all its published images, duplicates too, so that figures stay comparable."""
    benchmark = BENCHMARKS[name]
    spec = replace(benchmark.image, **overrides)
    source = _find_benchmark_source(name, benchmark.files, data_dir)
    if spec.fit == "ink" and benchmark.image.channels == 3:
        raise InputError(f"{name} holds photos, and this model takes line drawings.")
    decoded = decode_source(source, name, spec.plain)
    classes, digest = decoded.classes, decoded.digest
    if benchmark.has_light_strokes and spec.fit == "ink":
        classes, digest = replace(classes, images=255 - classes.images), f"{digest}-dark"
    if for_generation and benchmark.generation_limit:
        classes = classes.limit(benchmark.generation_limit)
    unsplit = Dataset(name, get_origin(name), spec, digest, classes, None)
    return unsplit.apply_split(benchmark.split(classes.names))


def _find_benchmark_source(
    name: str, files: PublishedFiles | None, data_dir: PathLike | None
) -> Source:
    if files is None:
        return Source(f"glyphs {glyphs.CHARACTERS} {glyphs.SAMPLES}", glyphs.open_glyphs)
    root = resolve_data_dir(data_dir)
    if root and not root.is_dir():
        raise InputError(f"data_dir {root} is not a directory. Check the path.")
    if root and (paths := _find_local_files(root / files.directory, files.patterns)):
        return Source(compute_fingerprint(paths), partial(files.open, paths))
    shown_root = root or "DIR"
    advice = (
        f"Put {files.description} in {shown_root}/{files.directory}/ and pass "
        f"--data_dir={shown_root}."
    )
    if root and (pickled := [*root.glob(f"{files.directory}/{files.pickled_pattern}")]):
        raise InputError(f"{pickled[0]} is pickled, which is not safe to read. {advice}")
    if files.tfds_name is None:
        raise InputError(f"{name} cannot be downloaded and was not found. {advice}")
    return Source(f"tfds {files.tfds_name}", partial(open_tfds, files.tfds_name, advice))


def _find_local_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    """An archive and its extracted copy often lie side by side; only one of the two is read."""
    paths = sorted(path for x in patterns or _ARCHIVE_PATTERNS for path in directory.glob(x))
    if not paths and not patterns and directory.is_dir():
        return [directory]
    return list({path.name.split(".")[0]: path for path in paths}.values())
