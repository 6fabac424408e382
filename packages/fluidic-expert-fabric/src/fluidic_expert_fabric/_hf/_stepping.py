"""Running a model's forward pass as a step, behind transformers' own arguments and results, wherever that is right."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode
from transformers import DynamicCache
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from fluidic_expert_fabric._core import Fabric, require_names
from fluidic_expert_fabric._model import NativeStep, NotCovered, PagedCache, PagePool, patch
from pim_moe_core.torch import Ragged

_STEPPER = "_fluidic_step"
_POSITIONAL = "input_ids", "attention_mask", "position_ids"
_KNOWN = {*_POSITIONAL, "cache", "past_key_values", "use_cache", "logits_to_keep"}
# What the other arguments may be, beside None.
_NEUTRAL = {
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
    "return_dict": True,
}


Step: TypeAlias = Callable[[Ragged, PagePool], Tensor]


def check_native(native: object) -> bool:
    if not isinstance(native, bool):
        raise TypeError(f"native is {native!r}. Pass True or False.")
    return native


def steppers_of(model: nn.Module) -> list["Stepper"]:
    return [vars(part)[_STEPPER] for part in model.modules() if _STEPPER in vars(part)]


def prepare_steps(model: nn.Module, native: bool) -> None:
    """Describe and check the model now, so that its first call need not."""
    for stepper in steppers_of(model):
        stepper.native = native
        stepper.why_not()


def why_not_native(model: nn.Module) -> str | None:
    steppers = steppers_of(model)
    return steppers[0].why_not() if steppers else f"a {type(model).__name__} does not generate text"


class Stepper:
    """Stands before the forward of a model that generates. It is made before that is patched.

    Attributes:
        back_end: gives the step for the model as it is now, or raises NotCovered.
    """

    def __init__(self, model: Any, fabric: Fabric) -> None:
        self.native, self._model, self._is_plain = True, model, "forward" not in vars(model)
        self.back_end: Callable[[], Step] = NativeStep(model, fabric).current
        self._latest: str | None = None
        require_names(model, "_prepare_cache_for_generation")
        patch(model, _STEPPER, self)
        patch(
            model,
            "_prepare_cache_for_generation",
            functools.partial(self._prepare_cache, model._prepare_cache_for_generation),
        )

    def why_not(self) -> str | None:
        """What keeps the model from the native step now, or else what kept its latest forward pass from it."""
        try:
            self._step()
        except NotCovered as error:
            return str(error)
        return self._latest

    @torch.compiler.disable
    def forward(self, serves: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's output, or None if its own forward must run."""
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if type(cache) is PagedCache:
            _refuse_shown_padding(cache, kwargs.get("attention_mask", args[1] if len(args) > 1 else None))
        if not serves or torch.is_grad_enabled():
            self._latest = "the latest call had gradients on, or trained"
            return None
        self._latest = None
        try:
            step = self._step()
        except NotCovered:
            return None
        try:
            if torch.is_autocast_enabled("cpu"):
                raise NotCovered("ran under autocast")
            return self._run(step, **_arguments(args, kwargs))
        except NotCovered as error:
            self._latest = f"the latest call {error}"
            return None

    def _step(self) -> Step:
        if not self.native:
            raise NotCovered("it was loaded with native=False")
        if not self._is_plain:
            raise NotCovered("the model has a forward of its own")
        modes = [mode for mode in _get_current_function_mode_stack() if not isinstance(mode, DeviceContext)]
        if modes or _get_current_dispatch_mode() is not None or torch._C._get_tracing_state():
            raise NotCovered("something is watching torch's operations")
        return self.back_end()

    def _prepare_cache(
        self, prepare: Callable[..., Any], config: Any, keywords: dict[str, Any], *rest: Any, **more: Any
    ) -> Any:
        is_given = keywords.get("cache") is not None
        result = prepare(config, keywords, *rest, **more)
        cache = keywords.get("cache")
        if not is_given and type(cache) is DynamicCache and not cache.offloading:
            try:
                self._step()
                keywords["cache"] = PagedCache.over(cache)
            except NotCovered:
                pass
        return result

    def _run(
        self,
        step: Step,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        use_cache: Any = None,
        logits_to_keep: Any = 0,
    ) -> Any:
        config = self._model.config
        if not (_is_whole_numbers(input_ids) and input_ids.numel()):
            raise NotCovered("had no input_ids [batch, tokens]")
        if type(logits_to_keep) is not int or logits_to_keep < 0:
            raise NotCovered("had a logits_to_keep that is no count")
        (count, new), keeps_cache = (
            input_ids.shape,
            cache is not None or (config.use_cache if use_cache is None else use_cache),
        )
        paged = PagedCache.over(DynamicCache(config=config)) if cache is None else cache
        if type(paged) is not PagedCache or (sequences := paged.sequences) is None:
            raise NotCovered("had a cache that the step did not make, or whose layers were read")
        if sequences.columns and count != len(sequences.lengths):
            raise NotCovered("had a cache of another batch size")
        past, wanted = sequences.columns, min(logits_to_keep or new, new)
        lengths = _lengths(attention_mask, (count, past + new), wanted)
        if past and [max(0, each - new) for each in lengths] != list(sequences.lengths):
            raise NotCovered("hid tokens that are in the cache")
        if position_ids is None:
            position_ids = torch.arange(past, past + new, device=input_ids.device)[None]
        elif not _is_whole_numbers(position_ids) or position_ids.shape not in ((1, new), (count, new)):
            raise NotCovered("had position_ids of another shape")
        elif not keeps_cache and attention_mask is None and (position_ids.diff() != 1).any():
            raise NotCovered("had several sequences in one row")
        batch, longer = sequences.extended(input_ids, position_ids.expand(count, new), lengths, wanted)
        logits = step(batch, sequences.pool)
        paged.sequences = longer
        return MoeCausalLMOutputWithPast(logits=logits.view(count, wanted, -1), cache=paged if keeps_cache else None)


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = dict(zip(_POSITIONAL, args, strict=False))
    for name, value in kwargs.items():
        if value is None or value is _NEUTRAL.get(name):
            continue
        if name not in _KNOWN or (key := "cache" if name == "past_key_values" else name) in given:
            raise NotCovered(f"had {name}")
        given[key] = value
    if len(args) > len(_POSITIONAL):
        raise NotCovered(f"had {len(args)} positional arguments")
    return given


def _is_whole_numbers(rows: Any) -> bool:
    return type(rows) is Tensor and rows.ndim == 2 and rows.dtype in (torch.int64, torch.int32)


def _lengths(mask: Any, shape: tuple[int, int], wanted: int) -> list[int]:
    """Of the sequences. A step leaves padding out, which is right only where that has no effect."""
    if mask is None:
        return [shape[1]] * shape[0]
    if type(mask) is not Tensor or mask.shape != shape:
        raise NotCovered("had an attention_mask that is not [batch, all tokens]")
    shown = mask != 0
    lengths: list[int] = shown.sum(1).tolist()
    if min(lengths) < shape[1] and (shown[:, :-1] > shown[:, 1:]).any():
        raise NotCovered("had padding that is not on the left")
    if min(lengths) < wanted:
        raise NotCovered("wanted the logits of padding")
    return lengths


def _refuse_shown_padding(cache: PagedCache, mask: Any) -> None:
    """The pages lack it. In transformers it holds whatever attention makes of a token that sees nothing."""
    if (sequences := cache.sequences) is None or not (
        padding := [sequences.columns - each for each in sequences.lengths]
    ):
        return
    if mask is None:
        is_shown = any(padding)
    else:
        is_usual = isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == len(padding)
        is_shown = is_usual and any(count and mask[row, :count].any() for row, count in enumerate(padding))
    if is_shown:
        raise ValueError(
            "The cache was filled with padding, which this call's attention_mask does not hide. Pass the earlier mask "
            "again, with a 1 for each new token. If there was none, generate has hidden the pad tokens by itself."
        )
