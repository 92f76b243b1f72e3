"""The config of a model, in three parts: preprocessing, training and the model itself.

Field names are unique across the parts. `--set`, keyword arguments, run.json and `Config.replace`
use them without a prefix, and `config.steps` reads `config.training.steps`.
"""

import dataclasses
import functools
import math
import pkgutil
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from tfsgen.data.phases import Augmentation
from tfsgen.models.fields import parse_field
from tfsgen.models.spec import ArchitectureSpec
from tfsgen.preprocessing.spec import OMNIGLOT_STROKE, Fit, ImageSpec
from tfsgen.utils.errors import make_unknown_name_error

PositiveInt = Annotated[int, 1, math.inf]
NonNegativeInt = Annotated[int, 0, math.inf]
NonNegativeFloat = Annotated[float, 0, math.inf]
PositiveFloat = Annotated[float, 1e-12, math.inf]
Fraction = Annotated[float, 0, 0.99]
Schedule = Literal["constant", "staircase", "cosine"]

# Each preprocessing field, and its name in `ImageSpec`.
IMAGE_FIELDS = {"image_size": "size"} | {
    name: name
    for name in ("channels", "fit", "stroke", "literal_levels", "white_levels", "background")
}


def _read_annotations(dataclass_type: Any) -> dict[str, Any]:
    annotations = typing.get_type_hints(dataclass_type, include_extras=True)
    return {field.name: annotations[field.name] for field in dataclasses.fields(dataclass_type)}


_get_annotations: Callable[[Any], dict[str, Any]] = functools.cache(_read_annotations)


@dataclass(frozen=True, kw_only=True)
class ConfigPart:
    """A group of fields. Each value is converted to its annotated type and checked."""

    def __post_init__(self) -> None:
        for name, annotation in _get_annotations(type(self)).items():
            object.__setattr__(self, name, parse_field(name, getattr(self, name), annotation))


@dataclass(frozen=True, kw_only=True)
class PreprocessingConfig(ConfigPart):
    """How an image file becomes the model's input. `ImageSpec` describes the fields."""

    image_size: Annotated[int, 8, 512] = 28
    channels: Literal[1, 3] = 1
    fit: Fit = "stretch"
    stroke: Annotated[float, 0.01, 0.12] = OMNIGLOT_STROKE
    literal_levels: bool = False
    white_levels: tuple[NonNegativeFloat, ...] = ()
    background: Literal["auto", "white"] = "auto"


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(ConfigPart):
    """The data, the batches and the optimization."""

    dataset: str = "glyphs"
    seen_classes: PositiveInt = 1  # The class count of the training split.
    seed: Annotated[int, 0, 2**31 - 1] = 0
    steps: PositiveInt
    batch_size: PositiveInt
    shots: PositiveInt
    vary_shots: bool = False
    augment: tuple[Augmentation, ...] = ()
    learning_rate: PositiveFloat
    schedule: Schedule = "constant"
    validations: PositiveInt = 10
    precision: Literal["auto", "float32", "mixed_bfloat16"] = "auto"


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ConfigPart):
    """The layers and their sizes."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """Base class of the config of one architecture.

    A subclass sets `design` and `model_class_path`, narrows the types of the parts to which it adds
    fields, and replaces `spec` if its declarations differ.

    Attributes:
        kind: "classifier" or "generator".
        design: The architecture's stored name, unique within its method.
        model_class_path: The Keras model's class as "module:Class". It is imported on first use.
        spec: What the architecture declares to training, inference and export.
        method: The method's name.
        preset: The name of the preset that the config was made from.
        preprocessing: The fields that define the input images.
        training: The fields that define the data and the optimization.
        model: The fields that define the layers.
    """

    kind: ClassVar[str]
    design: ClassVar[str]
    model_class_path: ClassVar[str]
    spec = functools.cached_property(ArchitectureSpec)

    method: str
    preset: str = "paper"
    preprocessing: PreprocessingConfig
    training: TrainingConfig
    model: ModelConfig

    @classmethod
    @functools.cache
    def _get_part_names(cls) -> dict[str, str | None]:
        """Maps each flat field name to the part that holds it, or to None for the config itself."""
        part_names: dict[str, str | None] = {}
        for name, annotation in _get_annotations(cls).items():
            if dataclasses.is_dataclass(annotation):
                part_names |= dict.fromkeys(_get_annotations(annotation), name)
            else:
                part_names[name] = None
        return part_names

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Returns the flat names of the fields of all parts."""
        return list(cls._get_part_names())

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Creates a config from flat fields.

        Args:
            values: Values by field name. A value may be text, as on a command line. A missing field
                has its default.

        Returns:
            The checked config.
        """
        part_names = cls._get_part_names()
        for name in values.keys() - part_names.keys() - {"design"}:
            raise make_unknown_name_error("config field", name, part_names)
        arguments: dict[str, Any] = {}
        for name, annotation in _get_annotations(cls).items():
            if isinstance(annotation, type) and dataclasses.is_dataclass(annotation):
                part_values = {key: x for key, x in values.items() if part_names.get(key) == name}
                arguments[name] = annotation(**part_values)
            elif name in values:
                arguments[name] = parse_field(name, values[name], annotation)
        return cls(**arguments)

    def to_dict(self) -> dict[str, Any]:
        """Returns `design` and the flat fields, as run.json stores them."""
        return {name: getattr(self, name) for name in ("design", *self.get_field_names())}

    def replace(self, **changes: Any) -> Self:
        """Returns a copy in which the flat fields `changes` have new values."""
        return self.from_dict(self.to_dict() | changes)

    def __getattr__(self, name: str) -> Any:
        if part_name := self._get_part_names().get(name):
            return getattr(getattr(self, part_name), name)
        raise AttributeError(f"{type(self).__name__} has no field {name!r}")

    @property
    def model_class(self) -> Any:
        """The class of the Keras model. Reading it imports TensorFlow."""
        return pkgutil.resolve_name(self.model_class_path)

    @property
    def image(self) -> ImageSpec:
        """The preprocessing fields, in the form that the image functions take."""
        values = {name: getattr(self.preprocessing, field) for field, name in IMAGE_FIELDS.items()}
        return ImageSpec(**values)


class DatasetInfo(NamedTuple):
    """The properties of a training split that a preset depends on.

    Attributes:
        name: The benchmark's name, or the dataset's path.
        image: The format of the loaded images.
        classes: The number of classes.
        images: The number of images.
        is_benchmark: If so, neither orientation nor colour distinguishes the classes.
        shows_drawings: Whether the images are line drawings.
    """

    name: str = ""
    image: ImageSpec = ImageSpec(28, 1)
    classes: int = 1
    images: int = 1
    is_benchmark: bool = False
    shows_drawings: bool = False

    def to_config_values(self) -> dict[str, Any]:
        """Returns the config fields that the dataset determines."""
        image_values = {field: getattr(self.image, name) for field, name in IMAGE_FIELDS.items()}
        return image_values | {"dataset": self.name, "seen_classes": self.classes}


class Preset(NamedTuple):
    """An architecture with settings.

    Attributes:
        config_class: The architecture's config.
        get_values: A function of the dataset and of the fields that the user set. It returns the
            fields that differ from the defaults of `config_class`.
        drawing_config_class: Replaces `config_class` on line drawings. It has the same fields.
    """

    config_class: type[Config]
    get_values: Callable[[DatasetInfo, Mapping[str, Any]], dict[str, Any]] = lambda *_: {}
    drawing_config_class: type[Config] | None = None

    @property
    def config_classes(self) -> list[type[Config]]:
        """Every config class that the preset can select."""
        return [self.config_class, *filter(None, [self.drawing_config_class])]
