"""Resolves a backbone's name, directory or Keras model to config fields and weights.

A converted checkpoint is cached as a stored model: a DAM with the metric that ships for it.
"""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from tfsgen.backbones import NETWORKS, describe_keras_model, list_hub_checkpoints
from tfsgen.data.cache import compute_fingerprint
from tfsgen.models import make_config
from tfsgen.models.config import Config, DatasetInfo
from tfsgen.serialization.checkpoints import convert_checkpoint
from tfsgen.serialization.migrations.backbone_cache import compute_0_5_0_cache_key
from tfsgen.serialization.model_directory import (
    BUNDLED_DIRECTORY,
    FORMAT_VERSION,
    ModelDirectory,
    ModelInfo,
)
from tfsgen.utils.arrays import Arrays, compute_weights_id, load_arrays
from tfsgen.utils.downloads import download_hub_file
from tfsgen.utils.errors import InputError, make_unknown_name_error
from tfsgen.utils.files import (
    PathLike,
    compute_short_hash,
    get_cache_directory,
    lock_file,
    write_directory_atomically,
)
from tfsgen.utils.messages import log

DEFAULT_IMAGE_SIZE = 224
HUB_CHECKPOINTS = list_hub_checkpoints()
# The config fields that a backbone determines.
BACKBONE_FIELDS = (
    "channels",
    "network",
    "widths",
    "residual_blocks",
    "architecture",
    "backbone_digest",
)
WEIGHT_PREFIX = "embedding/backbone/"  # Of the names of a backbone's weights in a classifier.
_CONFIG_FILE, _WEIGHTS_FILE = "config.json", "model.safetensors"
_CACHE_VERSION = 3  # Increment it when a shipped metric or a converter changes.
_PLACEHOLDER_DATASET = DatasetInfo(classes=5)  # For the config of a model that never trained.


class ResolvedBackbone(NamedTuple):
    """What a backbone contributes to a classifier.

    Attributes:
        fields: Config fields.
        weights: The backbone's weights, by their names in a classifier.
        metric: The weights of the default DAM's head, if training starts from shipped ones.
    """

    fields: dict[str, Any]
    weights: Arrays
    metric: Arrays


def find_backbone_name(backbone: PathLike) -> str | None:
    """Finds a registered name, also from spellings such as ResNet-18 and hf://timm/resnet18.a1_in1k.

    Args:
        backbone: What the user gave.

    Returns:
        A key of `HUB_CHECKPOINTS`, or None.
    """
    text = str(backbone).lower().removeprefix("hf://")
    without_separators = str.maketrans("", "", "-_")
    for name, checkpoint in HUB_CHECKPOINTS.items():
        is_name = text.translate(without_separators) == name.translate(without_separators)
        if is_name or text == checkpoint.repository:
            return name
    return None


def is_backbone(model: PathLike) -> bool:
    """Checks whether a model argument denotes a pretrained backbone.

    Args:
        model: What the user gave.

    Returns:
        True for a registered name, or a directory with a checkpoint.
    """
    return bool(find_backbone_name(model)) or Path(model, _WEIGHTS_FILE).expanduser().exists()


def open_backbone(backbone: Any, image_size: int | None) -> ResolvedBackbone:
    """Resolves the `backbone` argument of `train`.

    Args:
        backbone: A registered name, a checkpoint's directory, or a Keras model. A Keras model
            trains with the head, unless it has no trainable weights.
        image_size: The requested input size, or None for the backbone's default.

    Returns:
        Its config fields and weights.
    """
    if hasattr(backbone, "layers"):
        fields = describe_keras_model(backbone, image_size)
        return ResolvedBackbone(fields, _read_keras_weights(backbone), metric={})
    directory = prepare_pretrained_classifier(backbone, image_size or DEFAULT_IMAGE_SIZE)
    config = directory.read_info().config
    fields = {name: getattr(config, name) for name in (*BACKBONE_FIELDS, "backbone", "image_size")}
    weights = {
        name: x for name, x in directory.read_weights().items() if name.startswith(WEIGHT_PREFIX)
    }
    return ResolvedBackbone(
        fields, weights, load_arrays(get_shipped_metric_file(fields["network"]))
    )


def create_keras_classifier(model: Any) -> tuple[Config, Arrays]:
    """Combines a pretrained Keras model with the shipped metric, into a DAM that needs no training.

    Args:
        model: A model that `describe_keras_model` accepts. It counts as frozen. If its input has
            no fixed size, images have `DEFAULT_IMAGE_SIZE`.

    Returns:
        The DAM's config, and a copy of all its weights by name.
    """
    fields = describe_keras_model(model, DEFAULT_IMAGE_SIZE, frozen=True)
    config = make_config("dam", "default", _PLACEHOLDER_DATASET, **fields, memory=0)
    return config, load_arrays(get_shipped_metric_file(fields["network"])) | _read_keras_weights(
        model
    )


def prepare_pretrained_classifier(
    backbone: PathLike, image_size: int = DEFAULT_IMAGE_SIZE
) -> ModelDirectory:
    """Returns the cached DAM of a pretrained backbone, and builds it if it is missing or damaged.

    Args:
        backbone: A registered name, or a checkpoint's directory.
        image_size: The height and width of the network's input.

    Returns:
        A directory in the cache, whose files are all readable.
    """
    path = Path(backbone).expanduser()
    name = None if (path / _CONFIG_FILE).exists() else find_backbone_name(backbone)
    source = HUB_CHECKPOINTS[name] if name else compute_fingerprint(_list_checkpoint_files(path))
    # With the format in the key, releases that share a cache do not overwrite each other's entries.
    keys = [compute_short_hash(_CACHE_VERSION, FORMAT_VERSION, source, image_size)]
    if name:
        keys.append(compute_0_5_0_cache_key(_CACHE_VERSION, HUB_CHECKPOINTS[name], image_size))
    root = get_cache_directory() / "backbones"
    entries = [ModelDirectory(root / key / (name or path.resolve().name)) for key in keys]
    graphs_file = (
        get_shipped_graphs_file(name) if name and image_size == DEFAULT_IMAGE_SIZE else None
    )
    if graphs_file and not graphs_file.exists():
        graphs_file = None
    for entry in entries:
        if _is_intact(entry, needs_graphs=graphs_file is not None):
            return entry
    entry = entries[0]
    with lock_file(entry.path.parent / ".lock"):
        if not _is_intact(entry, needs_graphs=graphs_file is not None):  # Another process built it.
            action = "Rebuilding the damaged cache of" if entry.path.exists() else "Preparing"
            log(f"{action} the backbone {entry.path.name} (once).")
            files = _download_checkpoint(name) if name else _list_checkpoint_files(path)
            _write_classifier(entry.path, files, image_size, graphs_file)
    return entry


def get_shipped_graphs_file(name: str) -> Path:
    """Returns the file of ONNX graphs with which a named backbone never needs TensorFlow.

    Args:
        name: A key of `HUB_CHECKPOINTS`.

    Returns:
        A path in the package. The graphs are for `DEFAULT_IMAGE_SIZE`.
    """
    return BUNDLED_DIRECTORY / "backbones" / f"{name}.npz"


def get_shipped_metric_file(network: str) -> Path:
    """Returns the file with the trained head of the default DAM.

    Args:
        network: The config field `network`.

    Returns:
        A path in the package. The head reads statistics, so it suits every size of the network.
    """
    return BUNDLED_DIRECTORY / "metrics" / f"{NETWORKS[network].metric}.npz"


def _is_intact(entry: ModelDirectory, needs_graphs: bool) -> bool:
    """Reads every file of a cache entry, which verifies the checksums of its arrays."""
    try:
        entry.read_info()
        weights = entry.read_weights()
        if needs_graphs or entry.graphs_file.exists():
            return entry.read_graphs(weights) is not None
    except Exception:  # Damaged bytes raise almost any type, in zipfile, zlib, NumPy or the config.
        return False
    return True


def _download_checkpoint(name: str) -> tuple[Path, Path]:
    repository, revision, config_sha256, weights_sha256 = HUB_CHECKPOINTS[name]
    advice = (
        f"Put {_CONFIG_FILE} and {_WEIGHTS_FILE} from huggingface.co/{repository} in a directory, "
        "and give that directory as --backbone."
    )
    return (
        download_hub_file(repository, revision, _CONFIG_FILE, config_sha256, advice),
        download_hub_file(repository, revision, _WEIGHTS_FILE, weights_sha256, advice),
    )


def _list_checkpoint_files(directory: Path) -> tuple[Path, Path]:
    if not directory.is_dir():
        unknown_name = make_unknown_name_error("backbone", str(directory), HUB_CHECKPOINTS)
        raise InputError(f"{unknown_name} Or give a checkpoint's directory.")
    files = directory / _CONFIG_FILE, directory / _WEIGHTS_FILE
    if not all(file.is_file() for file in files):
        raise InputError(
            f"{directory} is not a backbone. Expected {_CONFIG_FILE} and {_WEIGHTS_FILE} in it."
        )
    return files


def _write_classifier(
    target: Path, checkpoint_files: tuple[Path, Path], image_size: int, graphs_file: Path | None
) -> None:
    fields, weights = convert_checkpoint(*checkpoint_files, image_size)
    fields |= {"backbone": target.name, "backbone_digest": compute_weights_id(weights)}
    fields |= {"image_size": image_size, "channels": 3}
    config = make_config("dam", "default", _PLACEHOLDER_DATASET, **fields)
    metric = load_arrays(get_shipped_metric_file(fields["network"]))
    with write_directory_atomically(target) as temporary_directory:
        directory = ModelDirectory(temporary_directory)
        directory.write_info(ModelInfo(config))
        directory.write_weights(metric | {WEIGHT_PREFIX + name: x for name, x in weights.items()})
        if graphs_file:
            shutil.copyfile(graphs_file, directory.graphs_file)


def _read_keras_weights(model: Any) -> Arrays:
    from tfsgen.layers.weights import collect_named_weights, read_weight_values

    weights = read_weight_values(collect_named_weights(model))
    return {f"{WEIGHT_PREFIX}{model.name}/{name}": array for name, array in weights.items()}
