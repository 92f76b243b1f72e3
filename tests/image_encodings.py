"""Writes one image in the file formats and encodings that programs and phones use."""

import struct
import zlib
from pathlib import Path

import degraded
import numpy as np
from PIL import Image, ImageOps, PngImagePlugin
from tiny import make_photo

EXAMPLES = Path(__file__).parents[1] / "examples"
# Display P3's primaries under D50, and sRGB's.
_P3 = np.array([[0.5151, 0.2412, -0.0011], [0.2920, 0.6922, 0.0419], [0.1571, 0.0666, 0.7841]])
_SRGB = np.array([[0.4361, 0.2225, 0.0139], [0.3851, 0.7169, 0.0971], [0.1431, 0.0606, 0.7141]])
_INVERSE_TRANSPOSES = {
    2: 0,
    3: 3,
    4: 1,
    5: 5,
    6: 2,
    7: 6,
    8: 4,
}  # EXIF orientation -> Pillow's Transpose.


def _pack_s15_fixed16(*values):
    return struct.pack(f">{len(values)}i", *(round(x * 65536) for x in values))


def make_p3_profile(curve):
    """Returns the ICC profile of P3 with a gamma of 1.8. `curve` is power, formula or table."""
    table = np.uint16(np.linspace(0, 1, 256) ** 1.8 * 65535).astype(">u2").tobytes()
    curves = {
        "power": b"curv" + struct.pack(">IIHH", 0, 1, 461, 0),
        "formula": b"para" + struct.pack(">IHH", 0, 3, 0) + _pack_s15_fixed16(1.8, 1, 0, 0, 0),
        "table": b"curv" + struct.pack(">II", 0, 256) + table,
    }
    tags = {b"wtpt": b"XYZ " + bytes(4) + _pack_s15_fixed16(0.9642, 1, 0.8249)}
    for colour, primary in zip((b"r", b"g", b"b"), _P3, strict=True):
        tags |= {
            colour + b"XYZ": b"XYZ " + bytes(4) + _pack_s15_fixed16(*primary),
            colour + b"TRC": curves[curve],
        }
    index, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        index, body = (
            index + name + struct.pack(">II", start + len(body), len(content)),
            body + content,
        )
    header = (
        struct.pack(">II", start + len(body), 0) + b"\4\0\0\0mntrRGB XYZ " + bytes(12) + b"acsp"
    )
    return (
        (header.ljust(68, b"\0") + _pack_s15_fixed16(0.9642, 1, 0.8249)).ljust(128, b"\0")
        + index
        + body
    )


def convert_to_p3(image):
    x = np.asarray(image) / 255
    linear = np.where(x <= 0.04045, x / 12.92, ((x + 0.055) / 1.055) ** 2.4)
    p3_values = (linear @ _SRGB @ np.linalg.inv(_P3)).clip(0, 1) ** (1 / 1.8)
    return Image.fromarray(np.uint8(np.rint(255 * p3_values)))


def write_png(path, values, bits):
    """Writes grey or RGB `values` at bit depths that Pillow does not write."""
    height, width = values.shape[:2]
    bit_shifts = np.arange(bits)[::-1]
    rows = np.packbits(
        (values.reshape(height, -1, 1) >> bit_shifts & 1).reshape(height, -1), axis=1
    )
    header = struct.pack(">IIBBBBB", width, height, bits, 2 * (values.ndim == 3), 0, 0, 0)
    chunks = (
        b"IHDR" + header,
        b"IDAT" + zlib.compress(np.pad(rows, [(0, 0), (1, 0)]).tobytes()),
        b"IEND",
    )
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_tiff(path, values):
    """Writes grey `values` in any of NumPy's types."""
    (height, width), kind = values.shape, " uif".index(values.dtype.kind)
    tags = {
        256: width,
        257: height,
        258: 8 * values.itemsize,
        262: 1,
        273: 8,
        279: values.nbytes,
        339: kind,
    }
    index = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = b"II*\0" + struct.pack("<I", 8 + values.nbytes)
    path.write_bytes(start + values.tobytes() + struct.pack("<H", len(tags)) + index + bytes(4))


def write_encodings(directory):
    """Writes PNG and JPEG files, and returns each with the image that it should decode to."""
    image = make_photo().point(lambda level: 40 + 0.7 * level)
    grey, files = ImageOps.autocontrast(make_photo().convert("L")), []

    def register_file(name, expected):
        files.append((directory / name, expected))
        return directory / name

    for orientation, transpose in _INVERSE_TRANSPOSES.items():
        exif = Image.Exif()
        exif[0x0112], exif.endian = orientation, "<>"[orientation % 2]
        file = register_file(
            f"orientation {orientation}.{'png' if orientation == 8 else 'jpg'}", image
        )
        image.transpose(transpose).save(file, exif=exif.tobytes(), quality=95)
    # The second tag, a resolution, holds text.
    mistyped_exif = b"Exif\0\0MM\0*" + struct.pack(
        ">IHHHIHHHHI4sI", 8, 2, 0x0112, 3, 1, 6, 0, 0x011A, 2, 3, b"72", 0
    )
    image.transpose(_INVERSE_TRANSPOSES[6]).save(
        register_file("odd exif.jpg", image), exif=mistyped_exif, quality=95
    )
    image.save(register_file("broken exif.jpg", image), exif=b"Exif\0\0nonsense", quality=95)
    for curve, suffix in (("power", "jpg"), ("formula", "jpg"), ("table", "png")):
        file = register_file(f"{curve} profile.{suffix}", image)
        convert_to_p3(image).save(file, icc_profile=make_p3_profile(curve), quality=95)
    (text := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    image.save(register_file("large xmp.png", image), pnginfo=text)
    for bits in (1, 2, 4):
        values = np.asarray(grey) >> 8 - bits
        write_png(register_file(f"{bits} bit.png", values / (2**bits - 1)), values, bits)
    palette = image.quantize(16)
    palette.save(register_file("small palette.png", palette.convert("RGB")), bits=4)
    for name, expected in (("grey", grey), ("colour", make_photo())):
        for bits in (12, 16):
            values = np.rint(np.asarray(expected) / 255 * (2**bits - 1)).astype(int)
            write_png(register_file(f"{name} in {bits} bits.png", expected), values, 16)
    mask = np.asarray(grey) > 127
    Image.fromarray(np.uint8(mask)).save(register_file("mask.png", mask))
    return files


def write_png_and_jpeg_files(directory):
    return [file for file, _ in write_encodings(directory)]


def write_drawings(directory):
    """Writes the example drawings, one for each degradation. A name starts with its class."""
    files, drawing_files = [], sorted(EXAMPLES.glob("unlabelled/*.png"))
    for index, kind in enumerate(degraded.KINDS):
        expected = drawing_files[index % len(drawing_files)]
        files.append(directory / f"{expected.stem} {kind.__name__}.png")
        kind(np.asarray(Image.open(expected)), np.random.default_rng(index)).save(files[-1])
    return files
