"""Opens a dataset in any form, and decides whether its directories or its tables label it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tfsgen.data.reader.archives import ArchiveMember, ExtractedArchive
from tfsgen.data.reader.directories import read_directory_layout
from tfsgen.data.reader.files import Directory, normalize_name, scan_directory
from tfsgen.data.reader.label_columns import NoLabelColumnError
from tfsgen.data.reader.records import ImageFile, Listing, Record
from tfsgen.data.reader.split_names import TRAIN, parse_split
from tfsgen.data.reader.table_formats import TABLE_SUFFIXES
from tfsgen.data.reader.tables import ImageTable, NoFileColumnError
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import PathLike

_ARCHIVE_SUFFIXES = frozenset(
    {".zip", ".tar", ".tgz", ".gz", ".bz2", ".tbz", ".tbz2", ".xz", ".txz", ".zst"}
)
_SPREADSHEET_SUFFIXES = frozenset({".xlsx", ".xlsm", ".xls", ".ods", ".numbers"})
_UNSUPPORTED_TABLES = _SPREADSHEET_SUFFIXES | {".json", ".xml"}
_UNSUPPORTED_SUFFIXES = _UNSUPPORTED_TABLES | {
    *(".7z", ".rar", ".h5", ".hdf5", ".mat", ".pkl", ".pt", ".tfrecord", ".arrow", ".feather"),
    *(".txt", ".yaml", ".db", ".sqlite", ".npz"),
}
# Hugging Face's and Roboflow's tables. They take precedence over the names of directories.
_CONVENTIONAL_TABLE_STEMS = ("metadata", "_classes")


def read_dataset(path: PathLike, strip_wrappers: bool = False) -> Listing:
    """Reads a dataset's images, labels and splits.

    Args:
        path: A directory, a zip or tar, a table or one image.
        strip_wrappers: Leave outer directories that hold every class out of the labels. In an
            archive they are always left out.

    Returns:
        At least one record. Those of an archive stay readable while they are referenced.

    Raises:
        InputError: `path` is missing, unsupported or ambiguous, or has no images.
    """
    path = _check_path(path)
    if path.is_dir():
        return _read_directory(scan_directory(path), strip_wrappers)
    if path.suffix.lower() in TABLE_SUFFIXES:
        return Listing(ImageTable(path).read_records())
    if not is_archive(path):
        return Listing([Record(path, None)])
    return read_extracted(ExtractedArchive(path))


def read_extracted(extracted: ExtractedArchive) -> Listing:
    """Returns what `read_dataset` does for the archive."""
    with _name_archive_in_errors(extracted):
        listing = _read_directory(scan_directory(extracted.directory), strip_wrappers=True)
    return Listing(
        [x._replace(file=ArchiveMember(Path(x.file), extracted)) for x in listing.records],
        tuple(map(extracted.replace_paths, listing.notes)),
        listing.no_label_cause and extracted.replace_paths(listing.no_label_cause),
    )


def list_image_files(path: PathLike) -> list[ImageFile]:
    """Lists a dataset's images without reading its labels, as for queries.

    Args:
        path: A directory, a zip or tar, a table or one image.

    Returns:
        At least one file. Those of a directory or an archive are sorted by path.
    """
    path = _check_path(path)
    if path.is_dir():
        return list(_list_directory_images(scan_directory(path)))
    if path.suffix.lower() in TABLE_SUFFIXES:
        return list(ImageTable(path).list_files())
    if not is_archive(path):
        return [path]
    with _name_archive_in_errors(extracted := ExtractedArchive(path)):
        files = _list_directory_images(scan_directory(extracted.directory))
    return [ArchiveMember(file, extracted) for file in files]


def is_archive(path: Path) -> bool:
    """Returns whether `path` is a file with the suffix of a zip or a tar."""
    return path.suffix.lower() in _ARCHIVE_SUFFIXES and path.is_file()


def _check_path(given: PathLike) -> Path:
    path = Path(given).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Expected an image, a directory or an archive.")
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES and path.is_file():
        raise InputError(_describe_unsupported(path))
    return path


def _describe_unsupported(path: Path) -> str:
    return (
        f"{path}: the {path.suffix.lower()} format is not supported. Expected a directory, a zip "
        "or tar, or a table as CSV, JSON Lines or parquet."
    )


@contextmanager
def _name_archive_in_errors(extracted: ExtractedArchive) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(extracted.replace_paths(str(error))) from None


def _list_directory_images(root: Directory) -> list[Path]:
    if images := root.list_images():
        return sorted(images, key=lambda file: [*map(normalize_name, file.parts)])
    shards = [file for file in root.list_files() if file.suffix.lower() == ".parquet"]
    if not shards:
        raise _make_no_images_error(root)
    return [file for shard in shards for file in ImageTable(shard).list_files()]


def _make_no_images_error(root: Directory) -> InputError:
    files = root.list_files()
    if archive := next(filter(is_archive, files), None):
        return InputError(f"{root.path} holds no images. For the archive in it, pass {archive}.")
    others = (
        f", only files in formats that tfsgen does not read, such as {files[0].name}"
        if files
        else ""
    )
    return InputError(f"{root.path} holds no images{others}. Expected JPEG, PNG or similar files.")


def _read_directory(root: Directory, strip_wrappers: bool) -> Listing:
    layout = read_directory_layout(root, strip_wrappers)
    listing = layout.listing
    has_classes = len({record.label for record in listing.records} - {None}) > 1
    tables = [
        file
        for file in root.list_files()
        if file.suffix.lower() in TABLE_SUFFIXES | _UNSUPPORTED_TABLES
        and (not has_classes or file.stem.lower() in _CONVENTIONAL_TABLE_STEMS)
        and "submission" not in file.stem.lower()  # Kaggle's sample has placeholder labels.
    ]
    from_tables = _read_tables(root, tables, listing.records, has_classes)
    if any(record.label is not None for record in from_tables.records):
        return from_tables
    spreadsheets = [table for table in tables if table.suffix.lower() in _SPREADSHEET_SUFFIXES]
    if spreadsheets and not has_classes:  # It probably has the labels.
        raise InputError(_describe_unsupported(spreadsheets[0]))
    if layout.errors:
        raise InputError(layout.errors[0])
    if not listing.records:
        raise InputError(from_tables.no_label_cause or str(_make_no_images_error(root)))
    return replace(listing, no_label_cause=from_tables.no_label_cause)


def _read_tables(
    root: Directory, tables: Iterable[Path], from_layout: list[Record], has_classes: bool
) -> Listing:
    """Joins the tables that have labels. Images that they do not list are unlabelled.

    If the directories give classes (`has_classes`), only an explicit label column overrides them.
    """
    layout_splits = {record.file: record.split for record in from_layout}
    records: dict[ImageFile, Record] = {}
    causes = []
    for table in tables:
        if table.suffix.lower() in _UNSUPPORTED_TABLES:
            causes.append(_describe_unsupported(table))
            continue
        # train.csv, train/_classes.csv, or a shard such as data/train-00000-of-00001.parquet
        names = [table.stem.split("-")[0], *reversed(table.relative_to(root.path).parts[:-1])]
        split = next(filter(None, map(parse_split, names)), None)
        try:
            listed = ImageTable(table).read_records(split, require_heading=has_classes)
        except NoLabelColumnError as error:
            causes.insert(0, str(error))
            continue
        except NoFileColumnError:
            continue
        for record in listed:
            record = record._replace(split=record.split or layout_splits.get(record.file))
            if (first := records.setdefault(record.file, record)).label != record.label:
                raise InputError(
                    f"The tables in {root.path} label {record.file} both {first.label} and "
                    f"{record.label}. Pass the path of one table."
                )
    unlisted = [record for record in from_layout if record.file not in records]
    skipped = [record.file for record in unlisted if record.split in (None, TRAIN)]
    notes = [
        f"Skipped {len(skipped)} images that no table lists, such as {x}." for x in skipped[:1]
    ]
    unlabelled = [record._replace(label=None) for record in unlisted]
    return Listing([*records.values(), *unlabelled], tuple(notes), next(iter(causes), None))
