"""Generate more images of a class from a few.

  tfsgen generate --images=three_photos/ --count=64 --out=more/

Without --model, the inputs decide between the ready models for drawings and for photos.
Given a labelled dataset, it writes an enlarged one with one directory a class.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from absl import flags

from tfsgen.cli import common
from tfsgen.utils.errors import InputError
from tfsgen.utils.messages import log

if TYPE_CHECKING:
    import numpy as np

    from tfsgen.data.reader import ClassFiles

_DRAWING_MODEL, _PHOTO_MODEL = "matchinggan-omniglot", "matchinggan-photos"
_GRID_INPUTS, _GRID_SAMPLES = 5, 16  # Columns of the grid.
_GRID_SMALL_SIZE = 128
_GRID_SMALL_ROWS, _GRID_LARGE_ROWS = 50, 8  # For images up to that size, and for larger ones.


def define(values: flags.FlagValues) -> None:
    common.define_model(values)
    flags.DEFINE_multi_string(
        "images", [], "Image files, a directory, an archive or a table; repeatable.", values
    )
    flags.DEFINE_integer("count", 64, "New images a class.", 1, flag_values=values)
    flags.DEFINE_integer("seed", 0, "The same seed gives the same images.", 0, flag_values=values)
    flags.DEFINE_integer(
        "size", None, "In pixels, up to 512 [photos: the inputs' own].", flag_values=values
    )
    flags.DEFINE_string("out", "generated", "The output directory.", values)
    flags.DEFINE_string("grid", None, "Also write a PNG of inputs beside samples.", values)
    flags.DEFINE_boolean("json", False, "Print the list of new files as JSON.", values)


def run(values: flags.FlagValues, output: TextIO) -> None:
    from tfsgen.inference.enlarge import read_generator_inputs, write_samples
    from tfsgen.preprocessing.grids import GRID_FILE

    common.require_flags(values, "images")
    paths, out = common.parse_paths(values.images), Path(values.out).expanduser()
    grid_file = common.get_output_file(values, "grid", {".png": GRID_FILE})
    if any(out.resolve().is_relative_to(path.resolve()) for path in paths if path.is_dir()):
        raise InputError(
            f"--out={out} is inside --images, where the next run would take generated images for "
            "real ones. Choose a directory outside it."
        )
    # Every input is read before anything is written, so one bad file leaves no partial dataset.
    model_name, model, inputs = _load_inputs(
        values.model, read_generator_inputs(paths), values.size
    )
    files: list[Path] = []
    for name, pixels in inputs.items():
        files += write_samples(model, pixels, out / name, values.count, values.seed, bool(name))
    if values.json:
        print(json.dumps([str(file) for file in files]), file=output)
    if grid_file:
        GRID_FILE.write(grid_file, _draw_sample_grid(model, list(inputs.values()), values.seed))
    repeated = {
        "model": model_name,
        "images": paths,
        **common.get_given_flags(values, "count", "size"),
    }
    common.print_summary(
        [f"{len(files)} new images in {out}", *filter(None, [values.grid])],
        common.format_command("generate", **repeated, out=out, seed=values.seed + 1),
    )


def _load_inputs(
    model_name: str | None, classes: ClassFiles, size: int | None
) -> tuple[str, Any, dict[str, np.ndarray]]:
    """Returns the model's name, the model, and each class's preprocessed inputs."""
    from tfsgen.data.reader import flatten_classes
    from tfsgen.preprocessing.domain_detection import is_drawing_set

    def load(name: str) -> tuple[str, Any, dict[str, np.ndarray]]:
        model = common.load_model(name, "generator")
        inputs = model.preprocess_classes(classes, size)
        if not model_name:
            log(f"Using {name}, which suits these images.")
        return name, model, inputs

    if not model_name and is_drawing_set(flatten_classes(classes)[0]):
        # Detection samples the inputs. The drawing model checks each, and the other takes any.
        with suppress(InputError):
            return load(_DRAWING_MODEL)
    return load(model_name or _PHOTO_MODEL)


def _draw_sample_grid(model: Any, inputs: list[np.ndarray], seed: int) -> bytes:
    from tfsgen.preprocessing.grids import draw_grid, encode_png

    input_count = min(_GRID_INPUTS, *map(len, inputs))
    row_count = _GRID_SMALL_ROWS if inputs[0].shape[1] <= _GRID_SMALL_SIZE else _GRID_LARGE_ROWS
    rows = [
        model.generate_beside_inputs(x, input_count, _GRID_SAMPLES, seed)
        for x in inputs[:row_count]
    ]
    return encode_png(draw_grid(rows, input_count))
