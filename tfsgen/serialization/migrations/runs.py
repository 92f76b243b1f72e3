"""Fields of run.json and of the graph index that run formats 1 and 2 do not have."""

from collections.abc import Mapping
from typing import Any

from tfsgen.utils.files import compute_short_hash

_COMMON_FIELDS = """design method preset dataset seen_classes image_size channels fit stroke
    literal_levels seed steps batch_size shots vary_shots augment learning_rate schedule validations
    precision"""
_CLASSIFIER_FIELDS = """ways queries validation_episodes calibrate widths residual_blocks
    pool_before_norm last_pool expansion mirror backbone network architecture backbone_digest
    pretrain_fraction pretrain_batch_size pretrain_learning_rate weight_decay muon_learning_rate
    muon_weight_decay label_smoothing quarter_turn_classes cached_images shot_aware noise_size
    embedding cross_class_pairs data_variance multimodal attention metric metric_filters task_code
    compare cosine_residual memory"""
_GENERATOR_FIELDS = """noise_size adam_betas widths discriminator_widths discriminator_blocks
    discriminator_stem_pool reconstruction_weight feature_weight class_weight block_layers skips
    dropout shared_encoder coefficients temperature deformation_size pixel_skip photos reflect_edges
    variation second_share"""


def get_initial_format_version(description: Mapping[str, Any]) -> int:
    """Returns the run format in which the training of the model in a run.json began."""
    return int(description.get("initial_format_version", description["format_version"]))


def upgrade_graph_index(
    index: dict[str, Any],
    stored_config: Mapping[str, Any],
    weight_shapes: Mapping[str, tuple[int, ...]],
) -> dict[str, Any] | None:
    """Converts the index of a graphs.npz to the current format.

    Formats 1 and 2 store one hash of the config's fields, in order, and of the weights' shapes.

    Args:
        index: The stored index, in any format.
        stored_config: The `config` of the run.json next to the graphs, in any format.
        weight_shapes: The shape of each array of the weights.npz next to the graphs.

    Returns:
        The index with `config` and `weight_shapes`, or None if its hash is that of another model.
    """
    if "config" in index:
        return index
    own_fields = _CLASSIFIER_FIELDS if "ways" in stored_config else _GENERATOR_FIELDS
    format_2_order = f"{_COMMON_FIELDS} {own_fields}".split()
    values = {name: tuple(x) if isinstance(x, list) else x for name, x in stored_config.items()}
    format_2_values = {name: values[name] for name in format_2_order if name in values}
    hashes = [compute_short_hash(x, dict(weight_shapes)) for x in (values, format_2_values)]
    if index.get("made_for") not in hashes:
        return None
    return index | {"config": stored_config, "weight_shapes": weight_shapes}
