"""Normalizes the forms in which the Python API takes images and labels."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from tfsgen.data.reader import (
    flatten_classes,
    list_image_files,
    read_dataset,
    read_support,
)
from tfsgen.preprocessing.bit_depth import has_channels_first
from tfsgen.preprocessing.decoding import ImageLike, is_path
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

type Images = ImageLike | Iterable[ImageLike]


def iter_images(images: Images, channels: int) -> Any:
    """Converts any form of images to an iterable of single images, without consuming an iterator.

    Args:
        images: One image, a dataset's path, a batch array or an iterable of images.
        channels: The model's, which settles whether [3, height, width] is one image or three.

    Returns:
        An array with the images on its first axis, or an iterable of paths, PIL images or arrays.
    """
    if is_path(images):
        return list_image_files(images)
    if isinstance(images, Image.Image):
        return [images]
    if not hasattr(images, "__array__") or (array := np.asarray(images)).dtype.kind not in "biuf":
        return images
    if array.ndim <= 2 or (array.ndim == 3 and array.shape[2] <= 4):
        return array[None]
    if array.ndim == 3 and (len(array) == channels == 3 or has_channels_first(array)):
        raise InputError(
            f"An array of shape {array.shape} could be one colour image with its channels first, "
            "or several grey ones. Put the channels last, or pass a list of images."
        )
    return array


def list_examples(images: Images, channels: int) -> Any:
    """Like `iter_images`, but refuses an ambiguous directory.

    Among examples, a stray directory of thumbnails would otherwise count unnoticed.

    Args:
        images: As for `iter_images`.
        channels: As for `iter_images`.

    Returns:
        An array with the images on its first axis, or a list of images.
    """
    if is_path(images):
        read_dataset(images)
    examples = iter_images(images, channels)
    return examples if isinstance(examples, np.ndarray) else list(examples)


def list_labelled_examples(
    images: Images, labels: Iterable[Any] | None, channels: int
) -> tuple[Any, list[Any]]:
    """Converts a support set to parallel lists.

    Args:
        images: As for `iter_images`. Without `labels`, the path of a dataset, or a list of those.
        labels: One for each image.
        channels: As for `iter_images`.

    Returns:
        The images, as from `list_examples`, and their labels as Python values.
    """
    if labels is None:
        return flatten_classes(read_support(to_path_list(images)))
    examples = list_examples(images, channels)
    plain_labels = [np.asarray(label).item() for label in labels]
    if len(plain_labels) != len(examples):
        raise InputError(
            f"Got {len(examples)} images and {len(plain_labels)} labels. Expected one label each."
        )
    return examples, plain_labels


def to_path_list(paths: Any) -> list[PathLike]:
    """Validates an argument that takes one or more datasets.

    Args:
        paths: One path, or a list or tuple of paths.

    Returns:
        The paths.
    """
    path_list = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not all(map(is_path, path_list)):
        raise InputError("Pass labels, or the path of a directory of classes, a table or a zip.")
    return path_list
