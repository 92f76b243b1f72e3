"""A PNG's or JPEG's EXIF orientation and colour profile, read in a graph. TensorFlow skips both."""

import numpy as np
import tensorflow as tf

from tfsgen.layers.signature import check_condition

_HEADER_BYTES = 2**18  # Only this many bytes are searched. Both come before the pixels.
_MAX_TAG_COUNT = 100
_ORIENTATION_TAG, _TIFF_MAGIC = 0x0112, 42
# From the profiles' common XYZ under D50 to linear sRGB.
_TO_SRGB = np.array(
    [[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.2290, 1.4052]]
)


def _read_bytes(content: tf.Tensor) -> tf.Tensor:
    padded = tf.strings.join([tf.strings.substr(content, 0, _HEADER_BYTES), bytes(64)])
    return tf.cast(tf.io.decode_raw(padded, tf.uint8), tf.int64)


def _find_end(data: tf.Tensor, marker: bytes) -> tf.Tensor:
    """Returns the offset after the first `marker`, or else that of the zeros at the end."""
    ends = tf.size(data, tf.int64) - len(marker)
    matches = tf.reduce_all(
        [data[offset : ends + offset] == byte for offset, byte in enumerate(marker)], 0
    )
    return tf.reduce_min(tf.concat([tf.where(matches)[:, 0], [ends - 1]], 0)) + len(marker)


def _read_integer(
    data: tf.Tensor, offset: tf.Tensor, size: int, is_big_endian: tf.Tensor | bool = True
) -> tf.Tensor:
    offsets = tf.clip_by_value(
        tf.cast(offset, tf.int64)[..., None] + np.arange(size), 0, tf.size(data, tf.int64) - 1
    )
    powers = 256 ** np.arange(size)
    return tf.reduce_sum(
        tf.gather(data, offsets) * tf.where(is_big_endian, powers[::-1], powers), -1
    )


def read_orientation(file: tf.Tensor) -> tf.Tensor:
    """Returns the EXIF orientation of a string scalar: 1 to 8, or 0 if it has none."""
    data = _read_bytes(file)
    start = tf.cond(
        tf.io.is_jpeg(file), lambda: _find_end(data, b"Exif\0\0"), lambda: _find_end(data, b"eXIf")
    )
    is_big_endian = data[start] == ord("M")
    table = start + _read_integer(data, start + 4, 4, is_big_endian)
    entries = (
        table
        + 2
        + 12 * tf.range(tf.minimum(_read_integer(data, table, 2, is_big_endian), _MAX_TAG_COUNT))
    )
    is_match = (_read_integer(data, entries, 2, is_big_endian) == _ORIENTATION_TAG) & (
        _read_integer(data, start + 2, 2, is_big_endian) == _TIFF_MAGIC
    )
    is_long = _read_integer(data, entries + 2, 2, is_big_endian) == 4
    values = tf.where(
        is_long,
        _read_integer(data, entries + 8, 4, is_big_endian),
        _read_integer(data, entries + 8, 2, is_big_endian),
    )
    return tf.reduce_sum(tf.boolean_mask(values, is_match)[:1])


def apply_orientation(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Turns [height, width, channels] upright."""

    def is_one_of(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == values)

    transposed = tf.cond(
        is_one_of(5, 6, 7, 8), lambda: tf.transpose(image, [1, 0, 2]), lambda: image
    )
    flipped = tf.where([is_one_of(3, 4, 7, 8), is_one_of(2, 3, 6, 7)])[:, 0]
    return tf.ensure_shape(tf.reverse(transposed, flipped), [None, None, image.shape[-1]])


def to_srgb(image: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
    """Converts RGB in 0 to 255 by the file's ICC profile, which must be curves and a matrix."""
    profile = _read_profile(file)
    entries = 132 + 12 * tf.range(tf.minimum(_read_integer(profile, 128, 4), _MAX_TAG_COUNT))

    def find_tag(name: bytes) -> tf.Tensor:
        is_match = _read_integer(profile, entries, 4) == int.from_bytes(name)
        return tf.reduce_sum(tf.boolean_mask(_read_integer(profile, entries + 4, 4), is_match)[:1])

    def convert() -> tf.Tensor:
        is_grey = find_tag(b"kTRC") > 0
        usable = check_condition(
            is_grey | (find_tag(b"rXYZ") > 0), "convert an image with this profile to sRGB", image
        )
        curves = [
            tf.where(is_grey, find_tag(b"kTRC"), find_tag(x + b"TRC")) for x in (b"r", b"g", b"b")
        ]
        levels = tf.clip_by_value(usable / 255, 0, 1)
        linear = tf.stack(
            [_apply_curve(profile, offset, levels[..., i]) for i, offset in enumerate(curves)], -1
        )
        primaries = [
            _read_fixed_point(profile, find_tag(x + b"XYZ") + 8 + 4 * np.arange(3))
            for x in (b"r", b"g", b"b")
        ]
        matrix = tf.where(is_grey, tf.eye(3), tf.stack(primaries) @ _TO_SRGB.T.astype(np.float32))
        x = tf.clip_by_value(linear @ matrix, 0, 1)
        return 255 * tf.where(x <= 0.0031308, 12.92 * x, 1.055 * x ** (1 / 2.4) - 0.055)

    has_profile = _read_integer(profile, 36, 4) == int.from_bytes(b"acsp")
    return tf.ensure_shape(tf.cond(has_profile, convert, lambda: image), image.shape)


def _read_profile(file: tf.Tensor) -> tf.Tensor:
    data = _read_bytes(file)
    chunk = _find_end(data, b"iCCP")

    def decompress() -> tf.Tensor:
        start = chunk + _find_end(data[chunk:], b"\0") + 1  # After the profile's name, and a flag.
        # Past this many packed bytes, a hostile chunk could unpack to gigabytes.
        length = tf.minimum(chunk + _read_integer(data, chunk - 8, 4) - start, 2**16)
        return _read_bytes(tf.io.decode_compressed(tf.strings.substr(file, start, length), "ZLIB"))

    in_png = ~tf.io.is_jpeg(file) & (chunk < _find_end(data, b"IDAT"))
    return tf.cond(in_png, decompress, lambda: _slice_jpeg_profile(data))


def _slice_jpeg_profile(data: tf.Tensor) -> tf.Tensor:
    return tf.concat([data[_find_end(data, b"ICC_PROFILE\0\1") + 1 :], [0]], 0)


def _read_fixed_point(profile: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(_read_integer(profile, offset, 4), tf.int32), tf.float32) / 65536


def _apply_curve(profile: tf.Tensor, offset: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """Linearizes `x` by the tone curve at `offset`: a formula, a power or a table."""
    gamma, a, b, c, d = tf.unstack(_read_fixed_point(profile, offset + 12 + 4 * np.arange(5)), 5)
    piecewise = tf.where(x >= d, tf.nn.relu(a * x + b) ** gamma, c * x)
    formula = tf.where(_read_integer(profile, offset + 8, 2) >= 3, piecewise, x**gamma)
    count = _read_integer(profile, offset + 8, 4)
    power = x ** tf.where(
        count == 0, 1.0, tf.cast(_read_integer(profile, offset + 12, 2), tf.float32) / 256
    )
    position = x * tf.cast(count - 1, tf.float32)
    low, high = (
        tf.cast(
            _read_integer(profile, offset + 12 + 2 * tf.cast(end(position), tf.int64), 2),
            tf.float32,
        )
        / 65535
        for end in (tf.math.floor, tf.math.ceil)
    )
    table = tf.where(count < 2, power, low + (high - low) * (position - tf.floor(position)))
    return tf.where(_read_integer(profile, offset, 4) == int.from_bytes(b"para"), formula, table)
