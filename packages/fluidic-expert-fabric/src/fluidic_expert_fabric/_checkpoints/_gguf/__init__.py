"""GGUF files as transformers' configs, tokenizers and parameters. docs/gguf.md says what is read."""

from fluidic_expert_fabric._checkpoints._gguf._lazy import GgufTensor
from fluidic_expert_fabric._checkpoints._gguf._model import GgufModel

__all__ = ["GgufModel", "GgufTensor"]
