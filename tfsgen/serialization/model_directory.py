"""The one format of bundled models, backbones and runs. It stores each weight once.

run.json     the format version and the config
weights.npz  the weights, by name
graphs.npz   ONNX graphs that refer to those weights, for inference without TensorFlow
seen.npz     perceptual hashes of the images that the model trained and validated on
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tfsgen.data.seen import TrainingClassRecord
from tfsgen.models.config import Config
from tfsgen.serialization import migrations
from tfsgen.serialization.descriptions import read_description, read_seen, write_seen
from tfsgen.serialization.migrations.runs import get_initial_format_version, upgrade_graph_index
from tfsgen.utils.arrays import Arrays, compute_weights_id, load_arrays, save_arrays
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import read_json, write_json

FORMAT_VERSION = 3
BUNDLED_DIRECTORY = Path(__file__).parents[1] / "bundled"
_REQUIRED_KEYS = frozenset({"config", "data_digest", "data_dir", "init", "seen"})
_GRAPH_INDEX_KEY = "index.json"


@dataclass(frozen=True)
class ModelInfo:
    """The content of run.json and seen.npz.

    Attributes:
        config: The model's config.
        seen: The classes that it trained and validated on, including those of `init`.
        data_digest: Identifies the images of its dataset.
        data_dir: The directory of the benchmarks' files when it was trained.
        init: The name or the path of the model that it was fine-tuned from.
        overridden_fields: The names of the config fields that the user set.
        initial_format_version: The run format in which its training began. Resuming keeps it.
    """

    config: Config
    seen: TrainingClassRecord = field(default_factory=TrainingClassRecord)
    data_digest: str = ""
    data_dir: str | None = None
    init: str | None = None
    overridden_fields: tuple[str, ...] = ()
    initial_format_version: int = FORMAT_VERSION


class Graphs(NamedTuple):
    """ONNX graphs without their weights.

    Attributes:
        contents: The serialized graph of each signature.
        uses: The names of the weights that each signature's graph refers to.
    """

    contents: Mapping[str, bytes]
    uses: Mapping[str, list[str]]


class ModelDirectory:
    """Reads and writes the files of a stored model.

    Args:
        path: The directory. It need not exist yet.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.info_file = path / "run.json"
        self.weights_file = path / "weights.npz"
        self.graphs_file = path / "graphs.npz"

    def read_info(self) -> ModelInfo:
        """Returns the content of run.json and seen.npz, in any format version."""
        description = read_description(self.info_file, FORMAT_VERSION, _REQUIRED_KEYS)
        description = migrations.upgrade_run(description, self.path)
        return ModelInfo(
            migrations.read_config(description["config"]),
            read_seen(self.path, description),
            data_digest=description["data_digest"],
            data_dir=description["data_dir"],
            init=description["init"],
            overridden_fields=tuple(description["asked"]),
            initial_format_version=get_initial_format_version(description),
        )

    def write_info(self, info: ModelInfo) -> None:
        """Writes `info` as run.json and seen.npz, in the current format."""
        description = {
            "format_version": FORMAT_VERSION,
            "initial_format_version": info.initial_format_version,
            "config": info.config.to_dict(),
            "data_digest": info.data_digest,
            "data_dir": info.data_dir,
            "init": info.init,
            "asked": info.overridden_fields,
            **write_seen(self.path, info.seen),
        }
        write_json(self.info_file, description)

    def read_weights(self) -> Arrays:
        """Returns the float16 or float32 weights by stored name."""
        if not self.weights_file.exists():
            raise InputError(
                f"{self.path} has no validated weights yet. Run its train command again to resume."
            )
        return load_arrays(self.weights_file)

    def write_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Replaces weights.npz with `weights`, by stored name."""
        save_arrays(self.weights_file, weights)

    def read_graphs(self, weights: Arrays) -> Graphs | None:
        """Reads the graphs, if they are valid for the model as it is stored now.

        Args:
            weights: From `read_weights`.

        Returns:
            The graphs. None if there are none, or if they were converted for another config or
            for other weight shapes.
        """
        if not self.graphs_file.exists():
            return None
        contents = {name: array.tobytes() for name, array in load_arrays(self.graphs_file).items()}
        stored_index = json.loads(contents.pop(_GRAPH_INDEX_KEY, b"{}"))
        stored_config = read_json(self.info_file)["config"]
        shapes = {name: array.shape for name, array in weights.items()}
        index = upgrade_graph_index(stored_index, stored_config, shapes)
        if index is None:
            return None
        # Comparing parsed configs ignores field order, and gives a later field its default.
        if migrations.read_config(index["config"]) != migrations.read_config(stored_config):
            return None
        graph_shapes = {name: tuple(shape) for name, shape in index["weight_shapes"].items()}
        return Graphs(contents, index["uses"]) if graph_shapes == shapes else None

    def write_graphs(self, graphs: Graphs, weights: Arrays) -> None:
        """Stores graphs for the config in run.json.

        Args:
            graphs: The graphs.
            weights: The weights with which their outputs were compared with Keras.
        """
        index = {
            "config": self.read_info().config.to_dict(),
            "weight_shapes": {name: array.shape for name, array in weights.items()},
            "weights_id": compute_weights_id(weights),
            "uses": graphs.uses,
        }
        contents = {**graphs.contents, _GRAPH_INDEX_KEY: json.dumps(index).encode()}
        arrays = {name: np.frombuffer(content, np.uint8) for name, content in contents.items()}
        save_arrays(self.graphs_file, arrays)
