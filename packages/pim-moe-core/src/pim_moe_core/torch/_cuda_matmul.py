"""The experts' matmuls on CUDA: our tiles, torch's grouped kernel, or else cuBLAS for each expert."""

from itertools import pairwise

import torch
from torch import Tensor

from fng.cuda import capability
from fng.torch import gpu
from pim_hbm_bypass.torch import empty_like_stack, lie_transposed
from pim_moe_core.torch import _cuda_tiles as tiles
from pim_moe_core.torch._cuda_kernels import expand
from pim_moe_core.torch._packed import Packed, is_packed


def grouped_matmul(rows: Tensor, offsets: Tensor, stacks: list[Tensor]) -> Tensor:
    """[P, N]: each expert's rows [P, M] by its matrix [N, M]. Rows from offsets[-1] on stay unwritten."""
    if _takes_tiles(rows, filled := [stack for stack in stacks if len(stack)]):
        return tiles.matmul(rows, offsets, filled)
    if is_packed(stacks):
        return _packed_matmul(rows, offsets, stacks)
    outputs, dtype = stacks[0].shape[1], rows.dtype
    stacks = [stack.detach() if torch.is_grad_enabled() else stack for stack in stacks if stack.shape[0]]
    if not stacks or not rows.numel():
        return rows.new_empty(len(rows), outputs)
    # With so few rows most experts are idle, and the loop casts only the others.
    sparing = stacks[0].dtype != dtype and 2 * len(rows) < len(offsets) and not gpu.is_capturing(rows.device)
    obstacle = _obstacle(stacks[0], rows) if len(stacks) == 1 else f"the experts lie in {len(stacks)} stacks"
    if not obstacle and not sparing:
        return torch._grouped_mm(rows, (stacks[0] if stacks[0].dtype == dtype else stacks[0].to(dtype)).mT, offsets[1:])

    out, bounds, first = rows.new_empty(len(rows), outputs), _read(offsets, obstacle), 0
    for stack in stacks:
        last = first + len(stack)
        start, end = bounds[first], bounds[last]
        if start < end and not sparing and not _obstacle(stack, rows):
            ends = offsets[first + 1 : last + 1] - start
            out[start:end] = torch._grouped_mm(rows[start:end], stack.to(dtype).mT, ends)
        else:
            for expert in range(first, last):
                start, end = bounds[expert], bounds[expert + 1]
                if start < end:
                    torch.mm(rows[start:end], stack[expert - first].to(dtype).T, out=out[start:end])
        first = last
    return out


def _takes_tiles(rows: Tensor, stacks: list[Tensor]) -> bool:
    """Where they are quicker, and in a graph that has no other way."""
    if not stacks or not all(tiles.reads(stack, len(rows), rows.dtype) for stack in stacks):
        return False
    if tiles.is_quicker(stacks[0], len(rows), sum(map(len, stacks))):
        return True
    return gpu.is_capturing(rows.device) and bool(is_packed(stacks) or len(stacks) > 1 or _obstacle(stacks[0], rows))


def _packed_matmul(rows: Tensor, offsets: Tensor, stacks: list[Packed]) -> Tensor:
    """Only the experts in use are expanded, one at a time."""
    out, bounds = rows.new_empty(len(rows), stacks[0].shape[1]), _read(offsets, "the experts are packed")
    banks = ((stack, bank) for stack in stacks for bank in range(len(stack)))
    for (stack, bank), (start, end) in zip(banks, pairwise(bounds), strict=True):
        if start < end:
            (matrix,) = expand((stack.mT if stack.transposed else stack)[bank : bank + 1], rows.dtype)
            torch.mm(rows[start:end], matrix if stack.transposed else matrix.T, out=out[start:end])
    return out


def grouped_outer(d_out: Tensor, rows: Tensor, offsets: Tensor, stack: Tensor, first: int) -> Tensor:
    """The gradient of `stack` [B, N, M], whose experts start at `first`, from d_out [P, N] and rows [P, M]."""
    if not len(stack) or not len(rows):
        return empty_like_stack(stack).zero_()
    offsets, transposed = offsets[first : first + len(stack) + 1], lie_transposed([stack])
    left, right = (rows, d_out) if transposed else (d_out, rows)
    # The grouped kernel's first group starts at row 0.
    obstacle = "the experts lie in several stacks" if first else _obstacle(stack, left, right)
    if not obstacle:
        sums = torch._grouped_mm(left.T, right, offsets[1:])
        sums.masked_fill_((offsets[1:] == offsets[:-1])[:, None, None], 0)  # a sum of no rows may be left unwritten
        return (sums.mT if transposed else sums).to(stack.dtype)

    gradient, bounds = empty_like_stack(stack), _read(offsets, obstacle)
    for expert, (start, end) in enumerate(pairwise(bounds)):
        matrix = gradient[expert].T if transposed else gradient[expert]
        if start == end:
            matrix.zero_()
        elif matrix.dtype == rows.dtype:
            torch.mm(left[start:end].T, right[start:end], out=matrix)
        else:  # with out=, autocast leaves the dtype alone
            matrix.copy_(torch.mm(left[start:end].T, right[start:end], out=rows.new_empty(matrix.shape)))
    return gradient


def _read(offsets: Tensor, obstacle: str | None) -> list[int]:
    if gpu.is_capturing(offsets.device):
        raise RuntimeError(
            f"Cannot capture this layer in a CUDA graph: {obstacle}, so the host must read each expert's row "
            "count. Run it outside the graph, or see which layers a graph can hold in docs/cuda.md."
        )
    return offsets.tolist()


def _obstacle(stack: Tensor, *rows: Tensor) -> str | None:
    """Why torch's grouped matmul is not one kernel for these, if it is not."""
    if rows[0].dtype != torch.bfloat16:
        return f"the dtype is {rows[0].dtype}"
    major, minor = capability(gpu.index_of(stack.device))
    if major not in (9, 10):
        return f"the GPU is sm_{major}{minor}"
    experts, outputs, inputs = stack.shape
    if (outputs | inputs | stack.stride(0)) % 8 or any(each.data_ptr() % 16 for each in (stack, *rows)):
        return f"the {outputs} x {inputs} matrices or their inputs are not aligned to 16 bytes"
    if experts >= 1024:
        return f"a stack holds {experts} experts, which is more than 1023"
    return None
