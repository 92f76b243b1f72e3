"""The one conversion from any image to a model's input, for training and for inference."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from tfsgen.preprocessing import ink
from tfsgen.preprocessing.color_profiles import build_srgb_transform
from tfsgen.preprocessing.decoding import ImageLike, is_path
from tfsgen.preprocessing.framing import fit_to_square, to_pixels
from tfsgen.preprocessing.loading import load_image
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.utils.errors import InputError
from tfsgen.utils.parallel import parallel_map

type Sources = Sequence[ImageLike] | np.ndarray

# JPEG can decode at a fraction of its size. Stopping this many times above the target size keeps
# the result within about three grey levels of a full decode.
_DRAFT_SCALE = 8
THUMBNAIL_SCALE = 2  # An image of up to this many times the model's size is a thumbnail.
_MIN_THUMBNAIL_CONTRAST = 127
_PHOTO_ADVICE = (
    "this model takes line drawings; for photos, use --backbone=dinov2-small, or to generate, "
    "matchinggan-photos"
)


class PreprocessedImage(NamedTuple):
    """One preprocessed image.

    Attributes:
        pixels: uint8 [size, size, channels].
        photo_score: For a drawing model, how much the image looks like a photo, from 0 to 1.
    """

    pixels: np.ndarray
    photo_score: float = 0.0


def preprocess_images(sources: Sources, spec: ImageSpec) -> np.ndarray:
    """Preprocesses images that belong together, such as one class's examples.

    Args:
        sources: Paths, PIL images or arrays.
        spec: The model's. Pass it through `fit_white_levels` to give a whole set one scale.

    Returns:
        uint8 [image, size, size, channels].

    Raises:
        InputError: An image cannot be used, or a drawing model was given photos.
    """
    if _is_preprocessed(sources, spec):
        return np.asarray(sources)
    results = []
    for result in try_preprocess_images(sources, spec):
        if isinstance(result, InputError):
            raise result
        results.append(result)
    photo_scores = [result.photo_score for result in results]
    if len(results) >= ink.MIN_SET_SIZE and np.median(photo_scores) > ink.MAX_MEDIAN_PHOTO_SCORE:
        worst = sources[int(np.argmax(photo_scores))]
        example = f", such as {worst}," if is_path(worst) else ""
        raise InputError(f"Most of these images{example} look like photos, and {_PHOTO_ADVICE}.")
    return np.array([result.pixels for result in results], np.uint8).reshape(-1, *spec.shape)


def try_preprocess_images(
    sources: Sources, spec: ImageSpec
) -> list[PreprocessedImage | InputError]:
    """Preprocesses each image independently, as queries are.

    Args:
        sources: Paths, PIL images or arrays.
        spec: The model's or the task's.

    Returns:
        For each image, the result or the reason why it cannot be used.
    """

    def try_preprocess(source: ImageLike) -> PreprocessedImage | InputError:
        try:
            return _preprocess_image(source, spec)
        except InputError as error:
            return error.with_traceback(None)  # Its frames would keep the decoded image alive.

    if _is_preprocessed(sources, spec):
        return list(map(PreprocessedImage, np.asarray(sources)))
    are_files = len(sources) > 1 and is_path(sources[0])
    return list((parallel_map if are_files else map)(try_preprocess, sources))


def _is_preprocessed(sources: Sources, spec: ImageSpec) -> bool:
    """Returns whether `sources` is a batch that preprocessing would not change."""
    if not isinstance(sources, np.ndarray) or sources.shape[1:] != spec.shape or spec.fit == "ink":
        return False
    if sources.dtype != np.uint8:
        return False
    return spec.literal_levels or bool(sources.max((1, 2, 3)).min() > 1)  # None is a 0/1 mask.


def _preprocess_image(source: ImageLike, spec: ImageSpec) -> PreprocessedImage:
    is_array = isinstance(source, np.ndarray)
    if isinstance(source, np.ndarray) and _is_preprocessed(source[None], spec):
        return PreprocessedImage(source)
    if spec.fit == "ink":
        extract = partial(_extract_drawing, spec=spec, is_array=is_array)
        return load_image(source, spec, ink.CANVAS_SIZE, extract)
    return load_image(source, spec, spec.size * _DRAFT_SCALE, partial(_resize_photo, spec=spec))


def _resize_photo(image: Image.Image, spec: ImageSpec) -> PreprocessedImage:
    is_light = spec.background == "auto" and _is_blank_on_white(image)
    opaque = _convert_to_srgb(image, spec, "black" if is_light else "white", resize=True)
    return PreprocessedImage(to_pixels(opaque, spec))


def _is_blank_on_white(image: Image.Image) -> bool:
    """Returns whether an image has transparent pixels, and only light ones beside them."""
    # An opaque image passes too, and is the same on either background.
    return image.has_transparency_data and bool(
        np.min(_composite(image, "white").getextrema()) > ink.LIGHT_INK_LEVEL
    )


def _composite(image: Image.Image, background: str) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))


def _convert_to_srgb(
    image: Image.Image, spec: ImageSpec, background: str, resize: bool
) -> Image.Image:
    """Returns an opaque image. The colour profile is applied last, to the fewest pixels."""
    profile_mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    profile = None if spec.literal_levels else image.info.get("icc_profile")
    transform = build_srgb_transform(profile, profile_mode)
    if image.has_transparency_data:
        image = _composite(image, background)
    mode = profile_mode if transform else "L" if spec.channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if resize:
        image = fit_to_square(image, spec)
    return transform.apply(image) if transform else image


def _extract_drawing(image: Image.Image, spec: ImageSpec, is_array: bool) -> PreprocessedImage:
    """A clean drawing is only padded. From any other, the strokes are extracted and redrawn."""

    def resize(drawing: Image.Image) -> np.ndarray:
        return to_pixels(fit_to_square(drawing, spec), spec)

    grey = _convert_to_srgb(image, spec, "white", resize=False).convert("L")
    if ink.is_clean(grey, spec.stroke):
        return PreprocessedImage(resize(grey))
    if image.has_transparency_data and np.asarray(grey).min() > ink.LIGHT_INK_LEVEL:
        grey = _convert_to_srgb(image, spec, "black", resize=False).convert("L")
    drawing, has_strokes, photo_score = ink.find_ink(grey, spec.stroke)
    # Strokes fill a thumbnail as a photo does. An array of that size is meant as it is.
    is_thumbnail = max(image.size) <= THUMBNAIL_SCALE * spec.size and image.mode in ("1", "L")
    if has_strokes and photo_score <= ink.MAX_PHOTO_SCORE:
        return PreprocessedImage(resize(drawing), 0.0 if is_thumbnail else photo_score)
    if is_thumbnail and (is_array or np.ptp(np.asarray(grey)) > _MIN_THUMBNAIL_CONTRAST):
        return PreprocessedImage(resize(grey))
    raise InputError(f"it is blank or a photo, and {_PHOTO_ADVICE}")
