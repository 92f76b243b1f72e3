"""The description of a model's input images."""

from dataclasses import dataclass, replace
from typing import Literal, Self

Fit = Literal["crop", "pad", "stretch", "ink"]
Filter = Literal["bilinear", "bicubic"]

OMNIGLOT_STROKE = 0.047


@dataclass(frozen=True)
class ImageSpec:
    """How any image is converted to a model's uint8 [size, size, channels] input.

    Attributes:
        size: The input's height and width, in pixels.
        channels: 1 for grey, or 3 for RGB.
        fit: How an image is made square. "ink" extracts a drawing's strokes, and then pads.
        filter: The resampling filter, which is antialiased.
        stroke: For "ink", the stroke width as a fraction of `size`.
        literal_levels: Apply no colour profile, and infer no bit depth or mask from the values.
        white_levels: The value of white in 16-bit integer, wider integer and float images. An
            image of a type whose level is 0 or absent is scaled by its own values.
        background: What shows through transparent pixels. "auto" is white, or black for an image
            that would be blank on white.
    """

    size: int
    channels: int
    fit: Fit = "stretch"
    filter: Filter = "bilinear"
    stroke: float = OMNIGLOT_STROKE
    literal_levels: bool = False
    white_levels: tuple[float, ...] = ()
    background: Literal["auto", "white"] = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "white_levels", tuple(self.white_levels))  # JSON gives a list.

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.size, self.size, self.channels)

    @property
    def plain(self) -> Self:
        """The spec for images that are known to be clean, and at most need another size."""
        return replace(self, fit="pad" if self.fit == "ink" else self.fit, literal_levels=True)
