"""Results as plain-text tables, and as a self-contained HTML page."""

import base64
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from tfsgen.preprocessing.preparation import preprocess_images
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.serialization.migrations import is_untagged_page
from tfsgen.utils.files import PathLike
from tfsgen.utils.outputs import OutputFile

_THUMBNAIL_SPEC = ImageSpec(160, 3, "pad")
_THUMBNAIL_QUALITY = 80
_HEAD_LENGTH = 4096  # The characters of a page that are searched for its generator tag.

type GalleryRow = tuple[str, Sequence[tuple[PathLike, str]]]


@dataclass(frozen=True)
class Table:
    """A section of formatted cells.

    Args:
        title: The section's heading.
        caption: A sentence under the heading, in HTML only.
        header: One heading a column.
        rows: The cells, row by row.
        text_column_count: How many leading columns hold names, which wrap in HTML.
    """

    template: ClassVar[str] = "table.html"

    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1

    def format_text(self) -> str:
        """Returns the title and aligned columns, for a terminal."""
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)])
            for row in rows
        ]
        return "\n".join([self.title, *lines])


@dataclass(frozen=True)
class Figure:
    """A section with one image, given as the bytes of a PNG file."""

    template: ClassVar[str] = "figure.html"

    title: str
    caption: str
    png: bytes


@dataclass(frozen=True)
class Gallery:
    """A section of labelled thumbnails.

    Args:
        title: The section's heading.
        caption: A sentence under the heading.
        rows: (heading, [(image file, label), ...]) for each row. A heading may be empty.
        root: The absolute directory that paths are shown relative to. By default the files'
            common parent.
        white_levels: The scale of high bit depth files, as in `ImageSpec`.
    """

    template: ClassVar[str] = "gallery.html"

    title: str
    caption: str
    rows: Sequence[GalleryRow]
    root: Path | None = None
    white_levels: tuple[float, ...] = ()

    def get_root(self) -> Path:
        """Returns the directory that paths are shown relative to."""
        parents = [
            Path(str(file)).absolute().parent for _, images in self.rows for file, _ in images
        ]
        return self.root or Path(os.path.commonpath(parents or [Path()]))


type Section = Table | Figure | Gallery


def format_interval(mean: float, half_width: float | None, digits: int = 2) -> str:
    """Formats a mean and its confidence interval.

    Args:
        mean: The estimate.
        half_width: Half the interval's width, or None if there is no interval.
        digits: Decimal places.

    Returns:
        Text such as "81.20 ± 0.45".
    """
    return f"{mean:.{digits}f}" + ("" if half_width is None else f" ± {half_width:.{digits}f}")


def _format_title(result: dict[str, Any]) -> str:
    return (
        f"{result['model']} ({result['method']}) on {result['classes']} {result['split']} "
        f"classes of {result['dataset']}"
    )


class Results(dict[str, Any]):
    """An evaluation's JSON-serializable results, which print as the main tables."""

    def __init__(self, result: dict[str, Any], tables: Sequence[Table], title: str = "") -> None:
        super().__init__(result)
        self.tables, self.title = tables, title or _format_title(result)

    def __repr__(self) -> str:
        tables = [table.format_text() for table in self.tables]
        return "\n\n".join([self.title, *tables, *self["notes"]])


def make_page_output(purpose: str) -> OutputFile:
    """Declares a kind of HTML output.

    Args:
        purpose: A noun phrase such as "a report". It is stored in the page's generator tag.

    Returns:
        An output that overwrites only pages written for the same purpose.
    """

    def is_own_page(path: Path) -> bool:
        with path.open(errors="replace") as stream:
            head = stream.read(_HEAD_LENGTH)
        if 'name="generator"' in head:
            return f'<meta name="generator" content="tfsgen: {purpose}">' in head
        return is_untagged_page(head, purpose)

    return OutputFile(purpose, is_own_page)


REPORT_FILE = make_page_output("a report")


def check_report(path: PathLike | None) -> None:
    """Fails before an evaluation starts if its report could not be written.

    Args:
        path: The report's file, or None for no report.

    Raises:
        InputError: `path` exists and is not a report from tfsgen.
    """
    if path:
        REPORT_FILE.check(Path(path).expanduser())


def write_report(path: PathLike, result: dict[str, Any], sections: Sequence[Section]) -> None:
    """Writes a benchmark's report, and records its path in `result["report"]`."""
    notes = [f"Seed {result['seed']}. Every ± is a 95% interval.", *result["notes"]]
    write_page(REPORT_FILE, path, _format_title(result), notes, sections)
    result["report"] = str(path)


def write_page(
    output: OutputFile,
    path: PathLike,
    title: str,
    notes: Sequence[str],
    sections: Sequence[Section],
) -> None:
    """Writes one HTML file with its images inline. All text is escaped.

    Args:
        output: The kind of page, which decides what may be overwritten.
        path: The file to write.
        title: The page's title.
        notes: Paragraphs under the title.
        sections: The page's content, in order.
    """
    template = _get_environment().get_template("page.html")
    page = template.render(purpose=output.purpose, title=title, notes=notes, sections=sections)
    # A file name that is not valid UTF-8 contains surrogates.
    output.write(Path(path).expanduser(), page.encode(errors="backslashreplace"))


@cache
def _get_environment() -> Any:
    import jinja2  # `classify` imports this module, and seldom writes a page.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tfsgen.evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        base64=lambda content: base64.b64encode(content).decode(),
        thumbnail=_encode_thumbnail,
        relative_to=lambda file, root: Path(str(file)).absolute().relative_to(root).as_posix(),
    )
    return environment


def _encode_thumbnail(file: PathLike, white_levels: tuple[float, ...]) -> bytes:
    stream = io.BytesIO()
    (pixels,) = preprocess_images([file], replace(_THUMBNAIL_SPEC, white_levels=white_levels))
    Image.fromarray(pixels).save(stream, "JPEG", quality=_THUMBNAIL_QUALITY)
    return stream.getvalue()
