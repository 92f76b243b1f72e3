"""A dataset that needs no download: a class is a character, a sample a font and a distortion."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tfsgen.data.sources import SourceImages

# All shapes differ: a Greek or Cyrillic homoglyph of a Latin letter would be in two splits.
CHARACTERS = (
    "ABCDEFGHJKLMNOPQRSTUVWXYZabdefghijkmnqrty23456789&?@#%$£¥§¶"
    "ΓΔΘΛΞΠΣΦΨΩαβγδεζθλμξπρστςχωБДЖИЛЦЧШЪЫЭЮЯЉЊЋЄßæðþŁĦŊŒ€¿±÷≠∞"
)
SAMPLES = 40
_FONTS = (
    *(f"DejaVuSans{style}" for style in ("", "-Bold", "-Oblique", "-BoldOblique")),
    *(f"DejaVuSansMono{style}" for style in ("", "-Bold", "-Oblique")),
    *(f"DejaVuSerif{style}" for style in ("", "-Bold")),
    *(f"STIXGeneral{style}" for style in ("", "Bol")),
)
_CANVAS_SIZE = 84


def open_glyphs() -> SourceImages:
    """Returns the source that renders `SAMPLES` images of each of `CHARACTERS`."""
    import matplotlib

    font_directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    fonts = [ImageFont.truetype(font_directory / f"{name}.ttf", 72) for name in _FONTS]

    def iter_items() -> Iterator[tuple[str, Image.Image]]:
        for character in CHARACTERS:
            rng = np.random.default_rng(ord(character))
            for font_index in rng.permutation(SAMPLES) % len(fonts):
                yield f"U+{ord(character):04X}", _render_glyph(character, fonts[font_index], rng)

    return SourceImages(iter_items, 28, len(CHARACTERS) * SAMPLES)


def _render_glyph(
    character: str, font: ImageFont.FreeTypeFont, rng: np.random.Generator
) -> Image.Image:
    """Black on white, scaled to fill most of the canvas, under a random affine map."""
    left, top, right, bottom = font.getbbox(character)
    glyph = Image.new("L", (int(right - left) + 4, int(bottom - top) + 4), 255)
    ImageDraw.Draw(glyph).text((2 - left, 2 - top), character, font=font, fill=0)
    zoom = max(glyph.size) / (_CANVAS_SIZE * rng.uniform(0.6, 0.78))
    matrix = zoom * (np.eye(2) + rng.normal(0, 0.08, (2, 2)))
    offset = np.array(glyph.size) / 2 - matrix @ (_CANVAS_SIZE / 2 + rng.normal(0, 2.5, 2))
    coefficients = np.column_stack([matrix, offset]).ravel().tolist()
    size, bilinear = (_CANVAS_SIZE, _CANVAS_SIZE), Image.Resampling.BILINEAR
    return glyph.transform(size, Image.Transform.AFFINE, coefficients, bilinear, fillcolor=255)
