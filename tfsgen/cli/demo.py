"""Train both methods on the built-in glyphs, export them, and run the TFLite files.

tfsgen demo --out=runs/demo
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from absl import flags

import tfsgen
from tfsgen.cli import common
from tfsgen.utils.errors import InputError

if TYPE_CHECKING:
    from tfsgen.data.dataset import Split

# Short enough for a CPU without bfloat16 to finish in minutes.
_STEPS = {"dam": 800, "matchinggan": 1500}
_WAYS, _SHOTS, _SAMPLES_PER_ROW = 5, 3, 13


def define(values: flags.FlagValues) -> None:
    """Adds the command's flags to `values`."""
    flags.DEFINE_string("out", "runs/demo", "The directory to write to.", values)
    flags.DEFINE_integer("steps", None, "Steps for each method.", 1, flag_values=values)


def run(values: flags.FlagValues, output: TextIO) -> None:
    """Runs the command with the parsed flags `values`, and prints its result to `output`."""
    from tfsgen.data.catalog import load_dataset
    from tfsgen.utils.files import write_json

    directory = Path(values.out)
    if any(directory.glob("[!.]*")) and not (directory / "dam" / "run.json").exists():
        raise InputError(f"{directory} holds other files than a demo's. Choose another --out.")
    classifier, generator = (
        _train_and_export(method, values.steps or steps, directory)
        for method, steps in _STEPS.items()
    )
    test_split = load_dataset("glyphs").split("test")
    samples_file, accuracy_file = directory / "samples.png", directory / "accuracy.json"
    _write_samples(generator, test_split, samples_file)
    result = classifier.evaluate(ways=_WAYS, shots=1)
    write_json(accuracy_file, result)
    support_directory, query_directory = directory / "labelled", directory / "unlabelled"
    _write_example_task(test_split, support_directory, query_directory)

    print(
        f"DAM in TFLite, {_WAYS}-way 1-shot on unseen glyphs: {result['accuracy']:.1f}% "
        f"+- {result['ci95']:.1f}\nMatchingGAN in TFLite, on unseen glyphs: {samples_file}",
        file=output,
    )
    next_command = common.format_command(
        "classify", model=classifier.path, support=support_directory, query=query_directory
    )
    common.print_summary([samples_file, accuracy_file, directory / "dist"], next_command)


def _train_and_export(method: str, steps: int, directory: Path) -> Any:
    """Returns the loaded TFLite export of a new model."""
    model = tfsgen.train(method, "glyphs", directory / method, preset="quick", steps=steps)
    return tfsgen.load(model.export(directory / "dist" / method)["tflite"])


def _write_samples(generator: Any, split: Split, file: Path) -> None:
    from tfsgen.preprocessing.grids import draw_grid, save_png

    rows = [
        generator.generate_beside_inputs(inputs, _SHOTS, _SAMPLES_PER_ROW, seed)
        for seed, inputs in enumerate(split.sample_examples(_SHOTS, 0))
    ]
    save_png(file, draw_grid(rows, _SHOTS))


def _write_example_task(split: Split, support_directory: Path, query_directory: Path) -> None:
    from tfsgen.preprocessing.grids import save_png

    for name, indices in zip(split.names[:_WAYS], split.members[:_WAYS], strict=True):
        for shot in range(_SHOTS):
            save_png(support_directory / name / f"{shot}.png", split.images[indices[shot]])
        save_png(query_directory / f"{name}.png", split.images[indices[_SHOTS]])
