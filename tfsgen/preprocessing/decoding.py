"""Opens image files with Pillow, within tfsgen's limits, and names the file in each error."""

import os
import struct
import threading
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeIs

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageSequence, PngImagePlugin, UnidentifiedImageError

from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

pillow_heif.register_heif_opener()

type ImageLike = PathLike | Image.Image | np.ndarray

# A closed list: Pillow hands some other formats to external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "HEIF", "AVIF", "PPM", "JPEG2000")
MAX_PIXELS = 2**28  # Above the 200 megapixels of the largest phone cameras.
LARGE_IMAGE_PIXELS = 2**25
RAW_SUFFIXES = frozenset(
    ".3fr .arw .cr2 .cr3 .crw .dng .erf .iiq .nef .nrw .orf .pef .raf .raw .rw2 .sr2 .srw".split()  # noqa: SIM905
)
DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, struct.error)
_SIZE_ERRORS = (Image.DecompressionBombError, Image.DecompressionBombWarning)
# Held while a large image is open, so that memory does not grow with the number of threads, and
# while Pillow's global limits are raised.
_large_image_lock = threading.RLock()


def read_image_file[Result](path: PathLike, use: Callable[[Image.Image], Result]) -> Result:
    """Opens an image file lazily.

    Args:
        path: The file.
        use: Called with the open image. Only its header has been read.

    Returns:
        What `use` returns.

    Raises:
        InputError: The file cannot be decoded, here or in `use`.
    """

    def open_and_use() -> Result:
        with Image.open(path, formats=FORMATS) as image:
            pixel_count = image.width * image.height
            if pixel_count > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A JPEG is decoded at a fraction of its size.
            is_large = pixel_count > LARGE_IMAGE_PIXELS and image.format not in ("JPEG", "MPO")
            with _large_image_lock if is_large else nullcontext():
                return use(image)

    try:
        try:
            return open_and_use()
        except (ValueError, *_SIZE_ERRORS) as error:
            if not (isinstance(error, _SIZE_ERRORS) or "MAX_TEXT_CHUNK" in str(error)):
                raise
        return _call_with_raised_limits(open_and_use)
    except FileNotFoundError as error:
        raise InputError(f"The image {path} does not exist. Check the path.") from error
    except _SIZE_ERRORS as error:
        raise InputError(f"{path} has more than {MAX_PIXELS:,} pixels. Downscale it.") from error
    except MemoryError:
        raise InputError(f"There is not enough memory to decode {path}. Downscale it.") from None
    except UnidentifiedImageError as error:
        cause = f"it is damaged, or in none of the formats {', '.join(FORMATS)}"
        raise InputError(f"Cannot read the image {path}: {cause}.") from error
    except DECODING_ERRORS as error:
        verb = "use" if isinstance(error, InputError) else "read"
        raise InputError(f"Cannot {verb} the image {path}: {error}.") from error


def _call_with_raised_limits[Result](function: Callable[[], Result]) -> Result:
    """Pillow's limits belong to the host program, so they change only for a file that needs it."""
    with _large_image_lock:
        previous = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        Image.MAX_IMAGE_PIXELS = MAX_PIXELS
        PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
        try:
            return function()
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = previous


def check_single_frame(image: Any, path: PathLike) -> None:
    """Refuses a RAW file or an animation. An MPO, HEIC or TIFF with previews has a main image."""

    def is_preview(page: Any) -> bool:
        return image.format == "TIFF" and bool(page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1)

    is_dng = image.format == "TIFF" and ExifTags.Base.DNGVersion in image.tag_v2
    if is_dng or is_preview(image) or Path(path).suffix.lower() in RAW_SUFFIXES:
        raise InputError("it is a camera RAW file, and only its thumbnail is plain; export a JPEG")
    if getattr(image, "is_animated", False) and image.format not in ("MPO", "HEIF"):
        if any(page.tell() and not is_preview(page) for page in ImageSequence.Iterator(image)):
            raise InputError("it has several pages or frames; save each as a file of its own")
        image.seek(0)


def is_path(source: object) -> TypeIs[PathLike]:
    """Tells a file from an image in memory.

    Args:
        source: Any object.

    Returns:
        Whether it is a string or an `os.PathLike`.
    """
    return isinstance(source, str | os.PathLike)
