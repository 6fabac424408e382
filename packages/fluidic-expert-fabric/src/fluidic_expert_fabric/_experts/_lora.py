"""PEFT's LoRA adapters on experts, as low-rank factors for the kernels. Nothing here imports PEFT.

PEFT puts a `ParamWrapper` around the experts module for each adapted stack.
"""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from fluidic_expert_fabric._core import require_names
from fluidic_expert_fabric._experts._ffn import Factors
from fluidic_expert_fabric._experts._share import without_label
from fluidic_expert_fabric._experts._split import is_param_wrapper
from fluidic_expert_fabric._experts._store import ExpertStore
from fng import FabricError

_WRAPPER_NAMES = (
    "parameter_name", "lora_A", "lora_B", "r", "scaling", "merged_adapters", "update_layer", "get_delta_weight",
    "get_param", "merge", "unmerge",
)  # fmt: skip
_MOST_SEARCHED = 3
# Adapters' names, each with its scale on each of a layer's matrices.
_Scaled: TypeAlias = tuple[tuple[str, tuple[float, ...]], ...]


def wrappers_from(outermost: Any) -> list[Any]:
    wrappers = []
    # Every new submodule in the process comes here, and TorchScript's keep theirs in no dict.
    while isinstance(inner := vars(outermost).get("_modules"), dict) and inner.get("base_layer") is not None:
        wrappers.append(outermost)
        outermost = inner["base_layer"]
    return wrappers


def check_wrappers(wrappers: Sequence[Any], store: ExpertStore) -> None:
    for wrapper in wrappers:
        if type(wrapper).__module__.startswith("peft.tuners.lora."):
            require_names(wrapper, *_WRAPPER_NAMES)
        if not is_param_wrapper(wrapper):
            what = f"is wrapped in a {type(wrapper).__name__}"
        elif wrapper.parameter_name not in store.matrix_names:
            what = f"has an adapter on {wrapper.parameter_name}"
        else:
            continue
        raise ValueError(
            f"{type(store.module).__name__} {what}, which cannot be split by expert. "
            f"Adapt experts with LoRA, and only their {' and '.join(store.matrix_names)}."
        )


def adapters_in_effect(wrappers: Sequence[Any]) -> tuple[str, ...]:
    """The adapters that PEFT's forward would apply, merged or not. Like it, this unmerges disabled ones."""
    names: set[str] = set()
    for wrapper in wrappers:
        if not wrapper.disable_adapters:
            names.update(wrapper.merged_adapters or wrapper.lora_A.keys() & set(wrapper.active_adapters))
        elif wrapper.merged:
            wrapper.unmerge()
    return tuple(sorted(names))


def variant_of(wrappers: Sequence[Any]) -> int:
    """40 bits that stand between ranks for the adapters in effect and their scales, or 0 for none."""
    return _number_of(_scaled(wrappers, adapters_in_effect(wrappers)))


def factors_of(wrappers: Sequence[Any], store: ExpertStore, variant: int | None) -> dict[str, list[Factors]]:
    """What to add to each stack, by its name, for the adapters of `variant` or else for those in effect here."""
    names = adapters_in_effect(wrappers)
    if variant is not None and variant != _number_of(_scaled(wrappers, names)):
        names = _names_of(variant, _scaled(wrappers, sorted({name for each in wrappers for name in each.lora_A})))
    found: dict[str, list[Factors]] = {}
    for wrapper in wrappers:
        merged = wrapper.merged_adapters
        for name in dict.fromkeys([*names, *merged]):
            # A merged adapter that the rows' owner does not want is taken out again.
            if name in wrapper.lora_A and (sign := (name in names) - (name in merged)):
                # In the stack's dtype, as PEFT computes it.
                first, second = (part.to(store.dtype).contiguous() for part in _factors(wrapper, name, store))
                factors = Factors(first, second, sign * wrapper.scaling[name])
                found.setdefault(wrapper.parameter_name, []).append(factors)
    return found


def delta_weight(wrapper: Any, store: ExpertStore, name: str) -> Tensor:
    """What merging the adapter `name` adds to the wrapper's stack."""
    delta: Tensor = store.product(*_factors(wrapper, name, store)).mul_(wrapper.scaling[name]).to(wrapper.get_param())
    return delta


def _scaled(wrappers: Sequence[Any], names: Sequence[str]) -> _Scaled:
    return tuple((name, tuple(float(each.scaling[name]) for each in wrappers if name in each.lora_A)) for name in names)


@functools.lru_cache(maxsize=1024)
def _number_of(adapters: _Scaled) -> int:
    return int.from_bytes(hashlib.blake2b(repr(adapters).encode(), digest_size=5).digest()) if adapters else 0


@functools.lru_cache(maxsize=1024)
def _names_of(variant: int, known: _Scaled) -> tuple[str, ...]:
    for count in range(_MOST_SEARCHED + 1):
        for adapters in itertools.combinations(known, count):
            if _number_of(adapters) == variant:
                return tuple(name for name, _ in adapters)
    raise FabricError(
        f"A peer asked for experts with adapters that this rank lacks (it has {', '.join(dict(known)) or 'none'}), "
        f"that have another scale here, or for more than {_MOST_SEARCHED} that are not the active ones here. Add, "
        "scale and remove adapters alike on all ranks."
    )


def _factors(wrapper: Any, name: str, store: ExpertStore) -> tuple[Tensor, Tensor]:
    """Views. PEFT's code for this fails with one expert or none."""
    rank, a, b = wrapper.r[name], wrapper.lora_A[name].weight, wrapper.lora_B[name].weight
    a, b = without_label(a, store.held), without_label(b, store.held)
    banks = len(a) // rank
    return store.low_rank(a.unflatten(0, (banks, rank)), b.unflatten(1, (rank, banks)).permute(2, 0, 1))
