"""The methods as Keras models. Importing this module lets Keras open their .keras files."""

from tfsgen.models.dam.model import DAM
from tfsgen.models.matchinggan.model import MatchingGAN
from tfsgen.models.protonet.model import ProtoNet
from tfsgen.serialization.migrations.keras_files import register_legacy_classes

__all__ = ["DAM", "MatchingGAN", "ProtoNet"]

register_legacy_classes()
