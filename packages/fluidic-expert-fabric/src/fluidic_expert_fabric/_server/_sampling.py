"""Choosing one sequence's tokens from its logits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fluidic_expert_fabric._server._request import Sampling

Logits: TypeAlias = NDArray[np.float32]
_NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class Scores(NamedTuple):
    """By the model's own logits, before any setting."""

    logprob: float
    likeliest: list[tuple[int, float]]


def scores_of(logits: Logits, token: int, count: int) -> Scores:
    shifted = logits - _largest(logits)
    logprobs = np.maximum(shifted - np.log(np.exp(shifted).sum()), _LEAST_LOGPROB)
    best = np.argpartition(logprobs, -count)[-count:] if 0 < count < len(logits) else np.arange(len(logits))[:count]
    pairs = sorted(zip(best.tolist(), logprobs[best].tolist(), strict=True), key=lambda pair: (-pair[1], pair[0]))
    return Scores(float(logprobs[token]), pairs)


def with_defaults(sampling: Sampling, config: Any) -> Sampling:
    """What the request leaves open comes from the model's generation config."""
    own = {name: getattr(config, name, None) for name in _NEUTRAL if getattr(sampling, name) is None}
    return replace(sampling, **{name: _NEUTRAL[name] if value is None else value for name, value in own.items()})


class Sampler:
    """It has random numbers of its own, so that a seed gives one text whatever else is running."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], choice: int) -> None:
        self._settings = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else [sampling.seed % 2**64, choice])
        self._seen = set(prompt) if (sampling.repetition_penalty or 1) != 1 else None
        self._counts: Counter[int] = Counter()

    def choose(self, logits: Logits, allowed: NDArray[np.bool_] | None = None, banned: Sequence[int] = ()) -> int:
        _largest(logits)
        logits = self._penalized(logits)
        if allowed is not None:
            logits[~allowed] = -np.inf
        if allowed is None or allowed.sum() > allowed[list(banned)].sum():
            logits[list(banned)] = -np.inf
        token = self._draw(logits) if (self._settings.temperature or 0) > 1e-5 else int(logits.argmax())
        self._counts[token] += 1
        if self._seen is not None:
            self._seen.add(token)
        return token

    def _penalized(self, logits: Logits) -> Logits:
        settings, logits = self._settings, logits.copy()
        if self._seen:
            seen, penalty = np.fromiter(self._seen, np.int64), settings.repetition_penalty or 1
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if self._counts and (settings.presence_penalty or settings.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= settings.presence_penalty + settings.frequency_penalty * counts
        if settings.logit_bias:
            logits[list(settings.logit_bias)] += np.fromiter(settings.logit_bias.values(), np.float32)
        return logits

    def _draw(self, logits: Logits) -> int:
        """The filters come in transformers' order."""
        settings = self._settings
        ids = np.arange(len(logits))
        if 0 < (top_k := settings.top_k or 0) < len(logits):
            ids = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k])
            logits = logits[ids]
        shares = np.exp((logits - _largest(logits)) / np.float32(settings.temperature or 1))
        least = settings.min_p or 0.0
        if settings.top_p is not None and settings.top_p < 1:
            total = shares.sum(dtype=np.float64)
            # All smaller ones together are less than what is cut off, which spares sorting them.
            falling = -np.sort(-shares[shares >= (1 - settings.top_p) * total / len(shares) / 2])
            last = np.searchsorted(falling.cumsum(dtype=np.float64), settings.top_p * total)
            least = max(least, falling[min(last, len(falling) - 1)])
        if least:
            ids, shares = ids[kept := shares >= least], shares[kept]
        sums = shares.cumsum(dtype=np.float64)
        return int(ids[np.searchsorted(sums, self._random.random() * sums[-1], side="right")])


def _largest(logits: Logits) -> np.float32:
    if not np.isfinite(largest := logits.max()):
        raise FloatingPointError("The model's logits are not finite. Serve it in bfloat16 or float32.")
    return np.float32(largest)
