"""Running a step on a model in the best way that is right for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from fluidic_expert_fabric._hf import steppers_of
from fluidic_expert_fabric._model import NotCovered, PagePool, TorchStep, fabric_of
from fng import FabricError
from pim_moe_core.torch import PAGE_TOKENS, Ragged

_CHECKED = 12


class Runner:
    """By the native step, or the torch one, or else by the model's own forward for one sequence at a time.

    Attributes:
        description: which of them, in words.
        batches: whether it is a step.
        token_bytes: of the cache, or 0 if the model keeps its own.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._fabric = _without_wrapper(model), fabric_of(model)
        self._cache: Any = None
        self._step: Callable[[Ragged, PagePool], Tensor]
        if not (steppers := steppers_of(self._model)):
            raise ValueError(f"A {type(self._model).__name__} does not generate text. Use a causal language model.")
        self.batches, self.description = True, "the native step"
        try:
            if reason := steppers[0].why_not():
                self.description = f"the torch step, because {reason}"
                self._step = self._checked_torch_step()
            else:
                self._step = steppers[0].back_end()
        except NotCovered as error:
            self._step, self.batches = self._forward, False
            self.description = f"one request at a time, because {error}"
        self.vocabulary = self(_batch([0], 0), pool := _one_page()).shape[1]
        self.token_bytes = sum(each.page_bytes for each in pool.shapes.values()) // PAGE_TOKENS

    def __call__(self, batch: Ragged, pool: PagePool) -> Tensor:
        """The wanted logits, in float32 on the CPU."""
        with torch.no_grad(), self._fabric.serving():
            return self._step(batch, pool).float().cpu()

    def _forward(self, batch: Ragged, pool: PagePool) -> Tensor:
        """A prompt must come whole, since not every family can go on with several tokens."""
        if batch.positions[0] == 0:
            self._cache = None
        ids, positions = (each[None].to(self._model.device) for each in (batch.ids, batch.positions))
        wanted = len(batch.logit_rows)
        output = self._model(ids, position_ids=positions, cache=self._cache, use_cache=True, logits_to_keep=wanted)
        self._cache = output.cache
        logits: Tensor = output.logits[0, -wanted:]
        return logits

    def _checked_torch_step(self) -> TorchStep:
        _refuse_what_shows_late(self._model)
        ids = torch.randint(100, (_CHECKED,), generator=torch.Generator().manual_seed(0), device="cpu").tolist()
        try:
            step, pool = TorchStep(self._model), _one_page()
            with torch.no_grad(), self._fabric.serving():
                expected = self._model(torch.tensor([ids], device=self._model.device), cache=DynamicCache()).logits[0]
                # Behind another sequence, which must not show.
                other = pool.take(1)[0]
                found = [step(_batch(ids[:5], 0), pool), step(_batch(ids[5:], 5, (ids[:3], other)), pool)]
        except (NotCovered, FabricError):
            raise
        except Exception as error:
            raise NotCovered(f"its forward takes no pages ({error!r:.200})") from None
        errors = (torch.cat(found) - expected).float().norm(dim=1) / expected.float().norm(dim=1)
        # In 16 bits a near tie may send some tokens to other experts.
        if not errors[5:].median() <= (1e-3 if expected.dtype == torch.float32 else 0.1):
            raise NotCovered(f"its logits differ on pages by {errors[5:].median():.1%}")
        return step


def _without_wrapper(model: Any) -> Any:
    """LoRA lies in the model's own modules. Other adapters would be lost with PEFT's wrapper."""
    if not hasattr(model, "get_base_model"):
        return model
    config = model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("This adapter acts on the prompt, which a server cannot follow. Use a plain LoRA adapter.")
    return model.get_base_model()


def _refuse_what_shows_late(model: Any) -> None:
    """A few tokens would not show these."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise NotCovered(f"it has layers of the type {min(others)}")
    for name in "attention_chunk_size", "attn_temperature_tuning", "index_topk":
        if getattr(config, name, None):
            raise NotCovered(f"its config has {name}")
    kinds = repr([vars(module).get("rope_type") for module in model.modules()])
    if "dynamic" in kinds or "longrope" in kinds:
        raise NotCovered("its rotary embedding depends on the longest sequence")
    if not type(model).__module__.startswith("transformers.models."):
        raise NotCovered("it has code of its own")


def _one_page() -> PagePool:
    (pool := PagePool()).take(1)
    return pool


def _batch(ids: list[int], start: int, before: tuple[list[int], int] | None = None) -> Ragged:
    """Tokens for page 0 with all their logits, perhaps after another sequence's tokens and page."""
    others, page = before or ([], 0)
    count, end = len(others), start + len(ids)
    starts, lengths, table = [0, count, count + len(ids)], [count, end], [[page], [0]]
    narrow = [torch.tensor(each if before else each[1:], device="cpu").int() for each in (starts, lengths, table)]
    wide = others + ids, [*range(count), *range(start, end)], range(count, count + len(ids))
    tokens, positions, rows = (torch.tensor(each, device="cpu") for each in wide)
    return Ragged._make([tokens, positions, *narrow, rows])
