"""A torch module's experts on the mesh, always with their current values."""

from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from fluidic_expert_fabric._experts import ExpertStore, Fp8Store, sample_of
from fluidic_expert_fabric._jax._host import Stack
from fluidic_expert_fabric._jax._tower import FngFabricShardingTower
from fng.bridge import to_jax
from fng.torch import dtype_name

_SAMPLED = 1024


def as_numpy(tensor: Tensor) -> np.ndarray:
    """Through JAX, which knows bfloat16."""
    dtype_name(tensor.dtype)
    return np.asarray(to_jax(tensor.cpu().contiguous()))


def as_tensor(array: np.ndarray) -> Tensor:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class MeshWeights:
    """One stack. Devices share its memory where they can. A copy lasts only from one serving call to the next."""

    def __init__(self, store: ExpertStore, index: int, tower: FngFabricShardingTower) -> None:
        self._store, self._index, self._tower = store, index, tower
        self._held: tuple[Stack, list[Tensor], Any, list[Tensor] | None] | None = None
        weight = store.sources(index)[0]
        if weight.is_cpu and weight.data_ptr() % tower.config.alignment:
            weight.data = weight.data.clone()  # a mapped checkpoint may start anywhere

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def on_mesh(self, dtype: torch.dtype, training: bool) -> Stack:
        sources, converted = self._store.sources(self._index), isinstance(self._store, Fp8Store)
        identity = dtype, [(each.data_ptr(), each.shape, each.stride(), each.dtype) for each in sources]
        keeps_copy = converted or not training  # FP8 weights do not train
        if self._held is not None:
            stack, _, held_identity, sample = self._held
            if held_identity == identity and (
                sample is None or (keeps_copy and all(map(torch.equal, sample, _sample(sources))))
            ):
                return stack
        self._held = None
        host = as_numpy(self._store.matrices(self._index, dtype))
        stack = Stack.of(self._tower, self._store.matrix_names[self._index], host)
        shared = stack.shared and host.ctypes.data == sources[0].data_ptr()
        if shared or keeps_copy:
            # The sources are kept, so that no other tensor can get their address.
            self._held = stack, [each.detach() for each in sources], identity, None if shared else _sample(sources)
        return stack


def _sample(tensors: list[Tensor]) -> list[Tensor]:
    """A tensor's version misses fused optimizers and `.data`, so some of its values go with it."""
    samples = []
    for each in tensors:
        samples.append(sample_of(each, _SAMPLED).clone(memory_format=torch.contiguous_format).view(torch.uint8))
        samples.append(torch.tensor(0 if each.is_inference() else each._version))
    return samples
