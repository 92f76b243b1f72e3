"""Extracts a zip or tar into the cache directory, for as long as one of its files is in use."""

import lzma
import os
import shutil
import tarfile
import weakref
import zipfile
import zlib
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tfsgen.utils.errors import InputError
from tfsgen.utils.files import create_temporary_directory, get_cache_directory

MAX_ARCHIVE_BYTES = 256 * 2**30
MAX_ARCHIVE_FILES = 5_000_000
_ZIP_UTF8_FLAG = 0x800
_ARCHIVE_ERRORS = (
    tarfile.TarError,
    zipfile.BadZipFile,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    RuntimeError,  # An encrypted zip, or a compression that Python lacks.
)


class ExtractedArchive:
    """A temporary copy of an archive's content. It is deleted when this object is collected."""

    def __init__(self, archive: Path) -> None:
        self.archive = archive
        with ExitStack() as stack:
            self.directory = stack.enter_context(create_temporary_directory(get_cache_directory()))
            _extract_archive(archive, self.directory)
            weakref.finalize(self, stack.pop_all().close)

    def replace_paths(self, message: str) -> str:
        """Returns `message` with the archive's path in place of the temporary directory's."""
        return message.replace(str(self.directory), str(self.archive))


@dataclass(frozen=True)
class ArchiveMember(os.PathLike[str]):
    """A file of an archive. It opens as its extracted copy, and prints as ARCHIVE/MEMBER."""

    path: Path
    owner: ExtractedArchive = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return self.owner.replace_paths(str(self.path))


def _extract_archive(archive: Path, directory: Path) -> None:
    """Extracts a zip or tar. No member can be written outside `directory`.

    Args:
        archive: The file.
        directory: An existing, empty directory.

    Raises:
        InputError: The archive is damaged, unsafe, or past the limits on size and file count.
    """
    max_bytes = min(MAX_ARCHIVE_BYTES, shutil.disk_usage(directory).free)

    def check_limits(file_count: int, byte_count: int) -> None:
        if file_count > MAX_ARCHIVE_FILES or byte_count > max_bytes:
            raise InputError(
                f"{archive} unpacks to more than {max_bytes / 2**30:.0f} GiB or "
                f"{MAX_ARCHIVE_FILES:,} files, the limit in {get_cache_directory()}. Unpack it, "
                "and pass the directory."
            )

    try:
        if zipfile.is_zipfile(archive):
            with zipfile.ZipFile(archive) as zip_file:
                members = zip_file.infolist()
                check_limits(len(members), sum(member.file_size for member in members))
                for member in members:
                    member.filename = _decode_member_name(member)
                    zip_file.extract(member, directory)  # Strips ".." and leading slashes.
        else:
            with tarfile.open(archive) as tar_file:
                byte_count = 0
                for file_count, entry in enumerate(tar_file, 1):
                    byte_count += entry.size
                    check_limits(file_count, byte_count)
                    tar_file.extract(entry, directory, filter="data")
    except tarfile.FilterError as error:
        raise InputError(f"{archive} is not safe to unpack: {error}. Pack it again.") from error
    except _ARCHIVE_ERRORS as error:
        cause = str(error).splitlines()[0].rstrip(":")
        raise InputError(
            f"Cannot unpack {archive} ({cause}). Expected a complete zip or tar file."
        ) from error


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so; Windows may write "\\"."""
    name = member.filename.replace("\\", "/")
    if member.flag_bits & _ZIP_UTF8_FLAG:
        return name
    return name.encode("cp437").decode(errors="backslashreplace")
