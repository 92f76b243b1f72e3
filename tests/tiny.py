"""Miniature configs, models and data for the tests."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from safetensors.numpy import save_file

from tfsgen.data.dataset import Split
from tfsgen.inference.engines import TensorFlowEngine
from tfsgen.inference.loading import StoredModel, create_keras_engine
from tfsgen.models import find_preset, make_config
from tfsgen.models.config import DatasetInfo
from tfsgen.preprocessing.grids import encode_png, save_png
from tfsgen.preprocessing.spec import ImageSpec

TINY_CLASSIFIER = {
    "widths": (8, 16, 32),
    "residual_blocks": (0, 0, 1),
    "noise_size": 8,
    "expansion": 24,
    "validation_episodes": 20,
    "queries": 3,
    "pretrain_batch_size": 32,
    "validations": 1,
}
TINY_GENERATOR = {
    "widths": (12, 8, 8),
    "discriminator_widths": (4, 8),
    "discriminator_blocks": 1,
    "noise_size": 8,
    "batch_size": 8,
    "validations": 1,
}
SPECS = [ImageSpec(28, 1, "pad"), ImageSpec(32, 3, "crop"), ImageSpec(56, 3, "stretch", "bicubic")]
CLASSES, SIZE = 8, 20
PAPER_ABLATIONS = [
    {"cross_class_pairs": False, "data_variance": False, "multimodal": False},
    {"data_variance": False},
    {"multimodal": False},
    {"metric": "matching"},
    {"attention": False},
]


def make_tiny_fields(method, preset, **fields):
    """Those of the miniature settings that the preset's design has."""
    base = TINY_GENERATOR if method == "matchinggan" else TINY_CLASSIFIER
    base = base | ({"metric_filters": 4, "expansion": 0} if preset == "paper" else {})
    known = find_preset(method, preset).config_class.get_field_names()
    return {name: value for name, value in base.items() if name in known} | fields


def make_tiny_config(method, preset, drawings=True, **fields):
    dataset_info = DatasetInfo(
        "synthetic", ImageSpec(SIZE, 1), CLASSES, 100, shows_drawings=drawings
    )
    return make_config(
        method, preset, dataset_info, **make_tiny_fields(method, preset, **{"steps": 100} | fields)
    )


def make_stored_model(model):
    """A Keras model, as if it had been loaded."""
    weights = copy_values(model.get_named_weights())
    return StoredModel(
        Path("synthetic"),
        model.config,
        create_keras_engine(model),
        weights=weights,
        keras_model=model,
    )


def load_with_keras_engine(loaded):
    """The same model, running on TensorFlow."""
    import tfsgen

    copy = tfsgen.load(loaded.path)
    assert copy.keras and isinstance(copy.stored.engine, TensorFlowEngine)
    return copy


def build(config, seed=0):
    from tfsgen.layers.construction import seed_initializers

    with seed_initializers(seed):
        return config.model_class(config)


def randomize_weights(model, seed=0):
    """Moves every weight off its start, where zeros and ones could hide a mistake."""
    rng = np.random.default_rng(seed)
    for name, weight in model.get_named_weights().items():
        if name not in ("temperature", "memory/filled"):
            change = rng.normal(0, 0.1, weight.shape).astype(np.float32)
            weight.assign(weight.numpy() + (np.abs(change) if "variance" in name else change))
    if hasattr(model, "memory"):
        model.remember(
            rng.standard_normal((model.config.seen_classes, 2, model.feature_size), "f4")
        )
    return model


def make_split(groups):
    """One uint8 [image, height, width, channels] array a class -> a Split."""
    sizes = np.cumsum([len(group) for group in groups])
    members = tuple(np.split(np.arange(sizes[-1]), sizes[:-1]))
    names = tuple(f"class{index}" for index in range(len(groups)))
    return Split("the synthetic split", np.concatenate(groups), names, members)


def make_patterns(classes=CLASSES, samples=10, size=SIZE, seed=0):
    """Each class is a pattern of blocks, and each sample that pattern with noise."""
    rng = np.random.default_rng(seed)
    blocks = rng.integers(2, size=(classes, 1, 4, 4, 1)).repeat(size // 4, 2).repeat(size // 4, 3)
    noise = rng.integers(0, 60, (classes, samples, size, size, 1))
    return (blocks * 195 + noise).astype(np.uint8)


def make_line_drawings(classes, samples, size=SIZE):
    """Each class is a black polyline on white, and each sample that line with jittered points."""
    rng, canvas_size = np.random.default_rng(0), 8 * size
    points = rng.uniform(0.15, 0.85, (classes, 1, 4, 2)) + rng.normal(
        0, 0.02, (classes, samples, 4, 2)
    )
    drawings = []
    for polyline in points.reshape(-1, 8) * canvas_size:
        canvas = Image.new("L", (canvas_size, canvas_size), 255)
        ImageDraw.Draw(canvas).line(polyline.tolist(), 0, width=canvas_size // 14, joint="curve")
        drawings.append(np.asarray(canvas.reduce(8)))
    return np.reshape(drawings, (classes, samples, size, size, 1))


def write_classes(root, array, prefix="class"):
    for label, images in enumerate(array):
        for index, image in enumerate(images):
            save_png(root / f"{prefix}{label}" / f"{index}.png", image)
    return root


def get_first_batch(config, phase=None):
    from tfsgen.data.episodes import EpisodePipeline

    return next(
        iter(
            EpisodePipeline(
                make_split(list(make_patterns())), phase or config.spec.phases[-1]
            ).dataset()
        )
    )


def copy_values(variables):
    return {name: variable.numpy().copy() for name, variable in variables.items()}


def find_changed(before, after):
    return {name for name in before if not np.array_equal(before[name], after[name])}


def make_photo(size=(300, 200)):
    blocks = np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size, Image.Resampling.BICUBIC)


def write_photo_files(directory):
    """Upright PNG and JPEG files of several sizes, shapes and modes."""
    transparent = make_photo((41, 90))
    transparent.putalpha(make_photo((41, 90)).getchannel("G"))
    images = {
        "wide.png": make_photo(),
        "small.png": make_photo((13, 18)),
        "large.jpg": make_photo((1500, 2001)),
        "grey.jpg": make_photo().convert("L"),
        "palette.png": make_photo().convert("P"),
        "transparent.png": transparent,
    }
    for name, image in images.items():
        image.save(directory / name, quality=95)
    return [directory / name for name in images]


def make_oversized_png(size):
    """A small file whose header claims `size` x `size` pixels."""
    data = bytearray(encode_png(np.zeros((4, 4), np.uint8)))
    data[16:24] = struct.pack(">II", size, size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def write_dinov2(directory, seed=0, width=64):
    """Random weights, in the files and under the names that Hugging Face uses."""
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.mask_token": (1, width),
        "embeddings.position_embeddings": (1, 10, width),
    }
    layers = {"embeddings.patch_embeddings.projection": (width, 3, 14, 14), "layernorm": (width,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        shapes |= {f"{block}.layer_scale{index}.lambda1": (width,) for index in (1, 2)}
        layers |= {f"{block}.norm{index}": (width,) for index in (1, 2)}
        layers |= {f"{block}.mlp.fc1": (4 * width, width), f"{block}.mlp.fc2": (width, 4 * width)}
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            layers[f"{block}.attention.{name}"] = (width, width)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    config = {"model_type": "dinov2", "image_size": 42, "patch_size": 14, "hidden_size": width}
    return _write_backbone(directory, shapes, config | {"num_hidden_layers": 2}, seed)


def write_resnet(directory, seed=0, width=4):
    convs = {("conv1", "bn1"): (width, 3, 7, 7)}
    for stage in range(4):
        wide, before = width << stage, width << max(0, stage - 1)
        for index in range(2):
            block = f"layer{stage + 1}.{index}"
            convs[f"{block}.conv1", f"{block}.bn1"] = (wide, wide if index else before, 3, 3)
            convs[f"{block}.conv2", f"{block}.bn2"] = (wide, wide, 3, 3)
        if stage:
            convs[tuple(f"layer{stage + 1}.0.downsample.{x}" for x in (0, 1))] = (
                wide,
                before,
                1,
                1,
            )
    return _write_backbone(directory, _add_norm_shapes(convs), {"architecture": "resnet18"}, seed)


def write_mobilenet(directory, seed=0):
    from tfsgen.backbones.mobilenet import STAGES, round_width

    convs, gates, before = {("conv_stem", "bn1"): (8, 3, 3, 3)}, {}, 8
    for stage, (kernel, _, gated, _, expansions) in enumerate(STAGES):
        for index, expansion in enumerate(expansions):
            block, inner, after = (
                f"blocks.{stage}.{index}",
                round_width(before * expansion),
                8 + stage // 2 * 8,
            )
            parts = {"pw": (inner, before, 1, 1)} if stage else {}
            parts |= {
                "dw": (inner, 1, kernel, kernel),
                "pwl" if stage else "pw": (after, inner, 1, 1),
            }
            for position, (name, shape) in enumerate(parts.items(), 1):
                convs[f"{block}.conv_{name}", f"{block}.bn{position}"] = shape
            narrow, before = round_width(inner / 4), after
            for name, shape in (
                {"reduce": (narrow, inner), "expand": (inner, narrow)}.items() if gated else ()
            ):
                gates[f"{block}.se.conv_{name}.weight"] = (*shape, 1, 1)
                gates[f"{block}.se.conv_{name}.bias"] = shape[:1]
    convs["blocks.6.0.conv", "blocks.6.0.bn1"] = (32, before, 1, 1)
    config = {"architecture": "mobilenetv3_large_100"}
    return _write_backbone(directory, _add_norm_shapes(convs) | gates, config, seed, by_fan_in=True)


def _add_norm_shapes(convs):
    shapes = {f"{conv}.weight": shape for (conv, _), shape in convs.items()}
    for (_, norm), shape in convs.items():
        shapes |= {
            f"{norm}.{x}": shape[:1] for x in ("weight", "bias", "running_mean", "running_var")
        }
    return shapes


def _write_backbone(directory, shapes, config, seed, by_fan_in=False):
    rng = np.random.default_rng(seed)
    weights = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for name, array in weights.items():
        array += array.ndim == 1 and not name.endswith(("bias", "mean"))
        if by_fan_in and array.ndim == 4:  # Or a deep network would forget its input.
            array *= 12 / array[0].size ** 0.5
    directory.mkdir()
    save_file(weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    return directory
