"""The configs and declarations of ProtoNet. Its backbones and its training are DAM's."""

from dataclasses import dataclass
from functools import cached_property

from tfsgen.models.classifier.config import ClassifierConfig, TwoPhaseConfig
from tfsgen.models.classifier.spec import ClassifierSpec, TwoPhaseSpec


class PaperSpec(ClassifierSpec):
    uses_class_means = True


@dataclass(frozen=True, kw_only=True)
class PaperConfig(ClassifierConfig):
    """Euclidean distances to prototypes, trained on episodes only."""

    design = "paper"
    model_class_path = "tfsgen.models.protonet.model:ProtoNet"
    head_class_path = "tfsgen.models.protonet.heads:EuclideanHead"
    spec = cached_property(PaperSpec)


class CosineSpec(TwoPhaseSpec):
    uses_class_means = True


@dataclass(frozen=True, kw_only=True)
class CosineConfig(TwoPhaseConfig):
    """Cosine similarities to prototypes, on a pretrained backbone."""

    design = "cosine"
    model_class_path = "tfsgen.models.protonet.model:ProtoNet"
    head_class_path = "tfsgen.models.protonet.heads:CosineHead"
    spec = cached_property(CosineSpec)
