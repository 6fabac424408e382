"""One layer's expert weights as an object. Only this folder knows how a model names and lays them out."""

from fluidic_expert_fabric._experts._checksum import byte_chunks, checksum
from fluidic_expert_fabric._experts._families import (
    block_name,
    check_experts,
    check_other_layers,
    check_sizes,
    find_experts,
    plain_name,
    shape_of,
    stack_names,
    top_k_of,
    unwrapped_name,
)
from fluidic_expert_fabric._experts._fp8 import Fp8Store, expand_fp8, is_fp8
from fluidic_expert_fabric._experts._lora import (
    check_wrappers,
    delta_weight,
    factors_of,
    variant_of,
    wrappers_from,
)
from fluidic_expert_fabric._experts._packed import (
    PackedWeight,
    expanded,
    layout_of,
    load_packed,
    memory_of,
    refuse_change,
    with_memory,
)
from fluidic_expert_fabric._experts._packing import (
    Choice,
    Wanted,
    cannot_pack,
    dense_choices,
    packed_dense,
    repacked,
    replace_parameters,
)
from fluidic_expert_fabric._experts._share import ExpertShare, label_of, with_label
from fluidic_expert_fabric._experts._source import CheckedSource, ExpertSource, fill
from fluidic_expert_fabric._experts._split import (
    Split,
    adapter_splits,
    keep_only,
    split_names,
    split_parameters,
    state_split,
)
from fluidic_expert_fabric._experts._store import ExpertStore, is_experts, our_ids

__all__ = [
    "CheckedSource",
    "Choice",
    "ExpertShare",
    "ExpertSource",
    "ExpertStore",
    "Fp8Store",
    "PackedWeight",
    "Split",
    "Wanted",
    "adapter_splits",
    "block_name",
    "byte_chunks",
    "cannot_pack",
    "check_experts",
    "check_other_layers",
    "check_sizes",
    "check_wrappers",
    "checksum",
    "delta_weight",
    "dense_choices",
    "expand_fp8",
    "expanded",
    "factors_of",
    "fill",
    "find_experts",
    "is_experts",
    "is_fp8",
    "keep_only",
    "label_of",
    "layout_of",
    "load_packed",
    "memory_of",
    "our_ids",
    "packed_dense",
    "plain_name",
    "refuse_change",
    "repacked",
    "replace_parameters",
    "shape_of",
    "split_names",
    "split_parameters",
    "stack_names",
    "state_split",
    "top_k_of",
    "unwrapped_name",
    "variant_of",
    "with_label",
    "with_memory",
    "wrappers_from",
]
