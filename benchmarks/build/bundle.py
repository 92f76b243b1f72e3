"""Writes `tfsgen/bundled`: trains the models, rounds and scores them, and converts the graphs."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from absl import app, flags

import tfsgen
from benchmarks import common
from tfsgen.export.onnx_graphs import add_graphs
from tfsgen.export.tflite import convert_to_tflite
from tfsgen.layers.ink import get_ink_signatures
from tfsgen.layers.private import to_onnx
from tfsgen.preprocessing import ink
from tfsgen.serialization import backbones
from tfsgen.serialization.model_directory import BUNDLED_DIRECTORY, ModelDirectory, ModelInfo
from tfsgen.utils.files import write_bytes, write_directory_atomically, write_json

_OMNIGLOT = "Omniglot, by Lake, Salakhutdinov and Tenenbaum (2015), MIT licence."
_CIFAR = "CIFAR-100, by Krizhevsky (2009), in the class split of {}."
_PHOTOS = (
    "CIFAR-100, by Krizhevsky (2009), and the Grocery Store Dataset, by Klasson, Zhang and "
    "Kjellström (2019), MIT licence."
)
_MEMORY = {"preset": "memory"}
# Name -> (method, dataset, fields that are set, credit)
MODELS = {
    "matchinggan-omniglot": ("matchinggan", "omniglot", {}, _OMNIGLOT),
    "matchinggan-photos": ("matchinggan", "cifar_grocery", {}, _PHOTOS),
    "dam-omniglot": ("dam", "omniglot_lake", {"image_size": 40}, _OMNIGLOT),
    "dam-fc100": ("dam", "fc100", _MEMORY, _CIFAR.format("Oreshkin et al. (2018)")),
    "dam-cifar_fs": ("dam", "cifar_fs", _MEMORY, _CIFAR.format("Bertinetto et al. (2019)")),
}
NAMES = flags.DEFINE_list("models", [*MODELS, "ink", "backbones"], "Which parts to write.")


def measure_test_scores(model: Any) -> dict[str, Any]:
    data_dir = common.DATA_DIR.value
    if model.config.kind == "generator":
        result = model.evaluate(protocols="judge", classes=50, data_dir=data_dir)
        judge_scores = result["judge"]["generated"]
        return {name: judge_scores[name] for name in ("identity", "diversity", "novelty")}
    tasks = model.evaluate(episodes=common.EPISODES.value, data_dir=data_dir)["tasks"]
    scores_by_task = {f"{task.pop('ways')}-way {task.pop('shots')}-shot": task for task in tasks}
    if model.config.dataset == "omniglot_lake":
        options = {"ways": 20, "shots": 1, "siblings": True, "episodes": common.EPISODES.value}
        (task,) = model.evaluate(data_dir=data_dir, **options)["tasks"]
        scores_by_task[f"{task.pop('ways')}-way {task.pop('shots')}-shot within an alphabet"] = task
    return scores_by_task


def write_model(name: str, info: ModelInfo, weights: dict[str, Any]) -> None:
    """A classifier's own images are square, and a user's photo is better stretched than cropped."""
    is_stretched = info.config.fit == "crop" and info.config.kind == "classifier"
    config = info.config.replace(fit="stretch") if is_stretched else info.config
    with write_directory_atomically(BUNDLED_DIRECTORY / name) as temporary_directory:
        directory = ModelDirectory(temporary_directory)
        directory.write_info(replace(info, config=config, data_dir=None))
        directory.write_weights({key: array.astype("float16") for key, array in weights.items()})
        add_graphs(directory)


def write_ink_graphs() -> None:
    for name, signature in get_ink_signatures().items():
        write_bytes(
            ink.GRAPH_DIRECTORY / f"{name}.onnx",
            to_onnx(signature.traced, name).SerializeToString(),
        )
    write_bytes(
        ink.GRAPH_DIRECTORY / "ink.tflite",
        convert_to_tflite(get_ink_signatures(), ink.GRAPH_DIRECTORY),
    )


def write_backbone_graphs() -> None:
    for name in backbones.HUB_CHECKPOINTS:
        directory = backbones.prepare_pretrained_classifier(name)
        directory.graphs_file.unlink(missing_ok=True)
        add_graphs(directory)
        backbones.get_shipped_graphs_file(name).parent.mkdir(exist_ok=True)
        shutil.copyfile(directory.graphs_file, backbones.get_shipped_graphs_file(name))


def main(_: list[str]) -> None:
    for name in NAMES.value:
        if name not in MODELS:
            {"ink": write_ink_graphs, "backbones": write_backbone_graphs}[name]()
            continue
        method, dataset, fields, credit = MODELS[name]
        run_dir = Path(common.RUNS.value, f"{method}-{dataset}-bundled")
        run = tfsgen.train(method, dataset, run_dir, data_dir=common.DATA_DIR.value, **fields)
        weights = run.stored.weights
        write_model(name, run.stored.run.read_info(), weights)
        flag_texts = (f" --{'' if k == 'preset' else 'set='}{k}={x}" for k, x in fields.items())
        settings = "".join(flag_texts)
        card = {
            "command": f"tfsgen train --method={method} --dataset={dataset}{settings}",
            "data": f"The {run.config.seen_classes} training classes of {dataset}.",
            "credit": credit,
            "parameters": sum(array.size for array in weights.values()),
            "test_scores": measure_test_scores(tfsgen.load(BUNDLED_DIRECTORY / name)),
        }
        write_json(BUNDLED_DIRECTORY / name / "card.json", card)
        print(name, card, flush=True)


if __name__ == "__main__":
    app.run(main)
