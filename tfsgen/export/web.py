"""Builds the app that runs TFLite models in a browser, as a directory for any static host."""

import io
import shutil
import subprocess
import zipfile
from collections import Counter
from collections.abc import Sequence
from functools import partial
from importlib import resources
from pathlib import Path

from PIL import Image, ImageDraw

from tfsgen.data.reader import ClassFiles
from tfsgen.export.web_models import get_domain, write_web_model
from tfsgen.inference.loading import StoredModel
from tfsgen.preprocessing.domain_detection import is_drawing_set
from tfsgen.preprocessing.loading import load_image
from tfsgen.preprocessing.spec import ImageSpec
from tfsgen.preprocessing.white_levels import fit_white_levels
from tfsgen.utils.errors import InputError
from tfsgen.utils.files import (
    compute_short_hash,
    get_cache_directory,
    write_directory_atomically,
    write_json,
)
from tfsgen.utils.outputs import OutputDirectory, list_file_names

SITE = OutputDirectory("a site", "site.json", frozenset({"models", "files"}))

_STAGING_DIRECTORY = "new"
_CONTENT_ADDRESSED_DIRECTORY = "fixed"  # The service worker never revalidates what is in here.
_MAX_SUPPORT_IMAGE_SIZE = 512
_JPEG_QUALITY = 92
_ICON_SIZES = (192, 512)
_NPM_OPTIONS = ("--engine-strict", "--ignore-scripts", "--no-audit", "--no-fund")
_MAX_NPM_ERROR_LENGTH = 300


def build_site(models: Sequence[StoredModel], support: ClassFiles, output_directory: Path) -> None:
    """Writes the app, its models and LiteRT.js.

    Args:
        models: At most one generator and one classifier for drawings, and the same for photos.
        support: Image files by label, for a project that the app opens on its first visit. It
            may be empty.
        output_directory: A new directory, or an earlier site to replace.
    """
    SITE.check(output_directory)
    roles = Counter((model.config.kind, get_domain(model.config)) for model in models)
    for (kind, domain), count in roles.items():
        if count > 1:
            raise InputError(f"The page takes one {kind} for {domain}, but --model names {count}.")
    app_directory = Path(str(resources.files("tfsgen.deploy") / "web"))
    node_modules = _install_npm_packages(app_directory / "package.json")
    with SITE.write(output_directory) as site_directory:
        staging_directory = site_directory / _STAGING_DIRECTORY
        shutil.copytree(app_directory, site_directory, dirs_exist_ok=True)
        _copy_libraries(node_modules, site_directory)
        _write_icons(site_directory)

        initial_project = None
        if support:
            domain = _select_domain(support, {domain for _, domain in roles})
            _write_support_zip(support, domain, staging_directory / "start.zip")
            zip_url = f"{_move_to_content_address(staging_directory)}/start.zip"
            initial_project = {"file": zip_url, "domain": domain}

        shutil.copytree(node_modules / "@litertjs" / "core" / "wasm", staging_directory)
        runtime_url = f"{_move_to_content_address(staging_directory)}/"

        model_entries = []
        for model in models:
            entry = write_web_model(model, staging_directory)
            model_entries.append(entry | {"folder": _move_to_content_address(staging_directory)})

        index = {
            "models": model_entries,
            "runtime": runtime_url,
            "start": initial_project,
            "files": list_file_names(site_directory),
        }
        write_json(site_directory / SITE.index, index)


def _move_to_content_address(staging_directory: Path) -> str:
    """Renames a directory by the hash of its files, so that no cached copy can be stale.

    Returns its URL, relative to the site.
    """
    file_names = list_file_names(staging_directory)
    content_hash = compute_short_hash(*((staging_directory / x).read_bytes() for x in file_names))
    url = f"{_CONTENT_ADDRESSED_DIRECTORY}/{content_hash}"
    target = staging_directory.parent / url
    target.parent.mkdir(exist_ok=True)
    staging_directory.rename(target)
    return url


def _install_npm_packages(package_file: Path) -> Path:
    """Returns the `node_modules` of a package.json, which is installed once into the cache."""
    directory = get_cache_directory() / "web" / compute_short_hash(package_file.read_bytes())
    if directory.exists():
        return directory / "node_modules"
    npm = shutil.which("npm")
    if npm is None:
        raise InputError("Building the page fetches LiteRT.js with npm. Install Node.js 26.")
    with write_directory_atomically(directory) as temporary_directory:
        shutil.copy(package_file, temporary_directory)
        command = [npm, "install", "--loglevel=error", *_NPM_OPTIONS]
        result = subprocess.run(command, cwd=temporary_directory, capture_output=True, text=True)
        if result.returncode:
            cause = result.stderr.strip()[:_MAX_NPM_ERROR_LENGTH]
            raise InputError(f"npm could not fetch LiteRT.js, which needs Node.js 26: {cause}")
    return directory / "node_modules"


def _copy_libraries(node_modules: Path, site_directory: Path) -> None:
    """Makes LiteRT.js's one package import relative, so that the app needs no bundler."""
    litert_source = (node_modules / "@litertjs/core/dist/index.js").read_bytes()
    litert_source = litert_source.replace(b"@litertjs/wasm-utils", b"./litert-utils.js")
    (site_directory / "litert.js").write_bytes(litert_source)
    for source, file_name in (
        ("@litertjs/wasm-utils/dist/index.js", "litert-utils.js"),
        ("fflate/esm/browser.js", "fflate.js"),
    ):
        shutil.copy(node_modules / source, site_directory / file_name)


def _select_domain(support: ClassFiles, model_domains: set[str]) -> str:
    """Returns the domain of the support images, unless the site has models of only one."""
    if len(model_domains) == 1:
        return next(iter(model_domains))
    files = [file for class_files in support.values() for file in class_files]
    return "drawings" if is_drawing_set(files) else "photos"


def _write_support_zip(support: ClassFiles, domain: str, path: Path) -> None:
    """A site may be published, so the zip has neither the images' names nor their EXIF tags."""
    encode = partial(_encode_without_metadata, is_drawing=domain == "drawings")
    all_files = [file for files in support.values() for file in files]
    spec = fit_white_levels(ImageSpec(_MAX_SUPPORT_IMAGE_SIZE, 3), all_files)
    path.parent.mkdir()
    with zipfile.ZipFile(path, "w") as archive:
        for label, files in support.items():
            directory_name = "".join(f"%{ord(x):02X}" if x in "%./\\" else x for x in str(label))
            for index, file in enumerate(files):
                suffix, content = load_image(file, spec, spec.size, encode)
                # A ZipInfo has a constant date, so the same images give the same content hash.
                archive.writestr(zipfile.ZipInfo(f"{directory_name}/{index:04d}.{suffix}"), content)


def _encode_without_metadata(image: Image.Image, is_drawing: bool) -> tuple[str, bytes]:
    """Returns the format's name and the file's content. Only the colour profile is kept."""
    is_lossless = is_drawing or image.has_transparency_data
    file_format, mode = ("png", "RGBA") if is_lossless else ("jpeg", "RGB")
    icc_profile = image.info.get("icc_profile") if image.mode.startswith("RGB") else None
    image = image.convert(mode)
    image.thumbnail((_MAX_SUPPORT_IMAGE_SIZE, _MAX_SUPPORT_IMAGE_SIZE))
    image.info = {}
    stream = io.BytesIO()
    image.save(stream, file_format, quality=_JPEG_QUALITY, icc_profile=icc_profile)
    return file_format, stream.getvalue()


def _write_icons(site_directory: Path) -> None:
    """Draws a 2x2 grid of tiles: three examples, and a generated one in another colour."""
    icon = Image.new("RGB", (1024, 1024), "#0b5cad")
    tile_size, corner_radius = 250, 50
    tiles = {(232, 232): "white", (542, 232): "white", (232, 542): "white", (542, 542): "#ffb454"}
    for (left, top), colour in tiles.items():
        bounds = (left, top, left + tile_size, top + tile_size)
        ImageDraw.Draw(icon).rounded_rectangle(bounds, corner_radius, colour)
    for size in _ICON_SIZES:
        resized_icon = icon.resize((size, size), Image.Resampling.LANCZOS)
        resized_icon.save(site_directory / f"icon-{size}.png")
