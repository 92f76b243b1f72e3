"""Finds the image files that a table's cells refer to."""

from functools import cached_property
from pathlib import Path, PurePosixPath

from tfsgen.data.reader.files import IMAGE_SUFFIXES, normalize_name, scan_directory
from tfsgen.data.reader.split_names import TRAIN, parse_split
from tfsgen.data.reader.table_formats import Table


class FileLookup:
    """Resolves paths, file names and IDs without a suffix, near one table."""

    def __init__(self, table: Table) -> None:
        self._directory = table.path.parent
        self._split = parse_split(table.path.stem)
        # In order of precedence. The last is the working directory.
        bases = self._directory, table.path.with_suffix(""), self._directory / "images", Path()
        self._bases = [*filter(None, [table.image_directory]), *bases]

    def find_files(self, cell: str, split: str | None = None, label: str = "") -> list[Path]:
        """Returns the files that `cell` may mean. Its row's `split` and `label` break ties."""
        path = cell.replace("\\", "/")
        for base in self._bases:
            if (base / path).is_file():
                return [base / path]
        parts = PurePosixPath(path).parts
        matches = {
            file: directories
            for file, directories in self._index.get(parts[-1] if parts else "", ())
            if directories[len(directories) - len(parts) + 1 :] == parts[:-1]
        }
        split = split or self._split or (TRAIN if label else None)
        candidates = list(matches)
        in_split = [file for file in candidates if split in map(parse_split, matches[file])]
        candidates = (in_split if split else []) or candidates
        return [file for file in candidates if label in matches[file]] or candidates

    def is_known_id(self, cell: str) -> bool:
        """Returns whether an image below the table's directory has that name or stem."""
        return cell.replace("\\", "/").rpartition("/")[2] in self._index

    @cached_property
    def _index(self) -> dict[str, list[tuple[Path, tuple[str, ...]]]]:
        """Name or stem -> each image below the table's directory, with its parents' names."""
        index: dict[str, list[tuple[Path, tuple[str, ...]]]] = {}
        for directory in scan_directory(self._directory).walk():
            parents = tuple(map(normalize_name, directory.path.relative_to(self._directory).parts))
            for file in directory.files:
                if file.suffix.lower() in IMAGE_SUFFIXES:
                    for key in (file.name, file.stem):
                        index.setdefault(normalize_name(key), []).append((file, parents))
        return index
