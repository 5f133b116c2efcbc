"""Operators that only the library calls, against plain references."""

import itertools

import pytest
import torch
from support.checks import assert_equal
from support.matrices import ORDERS, csr, entry_rows, parts, random_sparse, whole_numbers

ops = torch.ops.aten_csr


@pytest.mark.parametrize("size", [(0, 4), (4, 0), (1, 1), (300, 400)], ids=str)
@pytest.mark.parametrize("orders", list(itertools.product(ORDERS, repeat=2)), ids="+".join)
def test_merge_patterns(orders, size, index_dtype, device):
    a = random_sparse(*size, order=orders[0], index_dtype=torch.int32, device=device)
    b = random_sparse(*size, order=orders[1], index_dtype=index_dtype, device=device)
    crow, col, slots = ops._merge_patterns(*parts(a)[:2], *parts(b)[:2], size)
    keys = torch.cat([entry_rows(m.crow_indices()) * size[1] + m.col_indices() for m in (a, b)])
    distinct, inverse = keys.unique(return_inverse=True)
    assert (crow.dtype, col.dtype, len(crow)) == (index_dtype, index_dtype, size[0] + 1)
    assert_equal(entry_rows(crow) * size[1] + col, distinct)
    assert_equal(slots, inverse)


@pytest.mark.parametrize("first", [[0, 1], [1, 0]], ids=["sorted", "unsorted"])
def test_merge_patterns_checks_both_operands(first):
    a, bad = csr([0, 2], first, [1, 1], (1, 2)), csr([0, 1], [2], [1], (1, 2))
    for left, right in ((a, bad), (bad, a)):
        with pytest.raises(RuntimeError, match=r"col_indices\[0\] = 2"):
            ops._merge_patterns(*parts(left)[:2], *parts(right)[:2], (1, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [(0, 4, 3), (4, 0, 3), (4, 5, 0), (300, 40, 130)], ids=str)
def test_winners_backward(size, dtype, index_dtype, device):
    rows, cols, width = size
    a = random_sparse(rows, cols, skew=2, order="duplicates", dtype=dtype, index_dtype=index_dtype, device=device)
    b, grad = whole_numbers((cols, width), dtype, device), whole_numbers((width, rows), dtype, device).T
    winners = ops._mm_reduce(*parts(a), a.shape, b, "amax", True)[1]

    values, factor = (t.double().detach().requires_grad_() for t in (a.values(), b))
    row, column = (winners < a._nnz()).nonzero().unbind(1)
    entry = winners[row, column].long()
    (values[entry] * factor[a.col_indices()[entry], column] * grad[row, column]).sum().backward()
    for mask in itertools.product([False, True], repeat=2):
        found = ops._winners_backward(*parts(a), a.shape, b, grad, winners, mask)
        for wanted, actual, leaf in zip(mask, found, (values, factor)):
            assert_equal(actual, leaf.grad.to(dtype) if wanted else b.new_empty(0))


@pytest.mark.parametrize("tracked", [False, True])
def test_the_shortcut_is_mm(tracked, device):
    a, b = random_sparse(5, 4, device=device), whole_numbers((4, 3), device=device)
    args = (*parts(a)[:2], a.values().clone().requires_grad_(tracked), b)
    assert_equal(ops._csr_mm(*args).detach(), a.to_dense() @ b)
    assert ops._csr_mm(*args).requires_grad == tracked
    torch.library.opcheck(ops._csr_mm.default, args)
