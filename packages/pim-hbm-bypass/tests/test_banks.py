import pytest
import torch

from pim_hbm_bypass.torch import banks_of, empty_like_stack


@pytest.mark.quick
def test_each_bank_points_at_its_matrix():
    stack, spare = torch.zeros(6, 4, 3, dtype=torch.bfloat16), torch.zeros(1, 4, 3, dtype=torch.bfloat16)
    banks = banks_of([stack[1::2], stack[:0], spare])
    assert list(banks.addresses) == [matrix.data_ptr() for matrix in (stack[1], stack[3], stack[5], spare)]
    assert list(banks_of(spare.expand(2, 4, 3)).addresses) == [spare.data_ptr()] * 2
    assert (len(banks), banks.shape, banks.dtype) == (4, (4, 3), "bfloat16")


def test_transposed_stacks_are_used_in_place():
    stack = torch.zeros(4, 3, 5).mT
    banks = banks_of([torch.zeros(0, 5, 3), stack[::2]])
    assert (banks.shape, banks.transposed) == ((5, 3), True)
    assert list(banks.addresses) == [stack[0].data_ptr(), stack[2].data_ptr()]
    assert not banks_of(stack.mT).transposed


def test_a_new_stack_has_the_layout_without_the_gaps():
    stack = torch.zeros(4, 3, 5)
    assert empty_like_stack(stack[::2]).stride() == stack.stride()
    assert empty_like_stack(stack[::2].mT).stride() == stack.mT.stride()


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([torch.zeros(2, 4, 3).mT, torch.zeros(2, 3, 4)], ValueError, "neither all row-major nor all transposed"),
        (torch.zeros(2, 4, 6)[..., :3], ValueError, "neither all row-major nor all transposed"),
        (torch.zeros(4, 3), ValueError, "experts, outputs, inputs"),
        (torch.zeros(2, 0, 3), ValueError, "not empty"),
        ([], ValueError, "empty list"),
        ([torch.zeros(1, 4, 3), torch.zeros(1, 3, 4)], ValueError, r"\[experts, 4, 3\]"),
        ([torch.zeros(1, 4, 3), torch.zeros(1, 4, 3).half()], TypeError, "float16"),
        (torch.zeros(1, 4, 3, device="meta"), ValueError, "meta"),
    ],
)
def test_unusable_weights_are_refused(weights, error, message):
    with pytest.raises(error, match=message):
        banks_of(weights)
