"""The one reader of users' datasets: a directory, an archive or a table -> records."""

from tfsgen.data.reader.dataset import list_image_files, read_dataset
from tfsgen.data.reader.files import walk_files
from tfsgen.data.reader.records import ClassFiles, ImageFile, Record, flatten_classes
from tfsgen.data.reader.selection import read_classes, read_support, read_support_and_test
from tfsgen.data.reader.split_names import parse_split

__all__ = [
    "ClassFiles",
    "ImageFile",
    "Record",
    "flatten_classes",
    "list_image_files",
    "parse_split",
    "read_classes",
    "read_dataset",
    "read_support",
    "read_support_and_test",
    "walk_files",
]
