"""Products with enough entries that every tile has its largest size, which small matrices never reach."""

import pytest
import torch
from support.checks import assert_equal, each_mm_strategy
from support.matrices import csr, entry_rows, whole_numbers

import torch_csr

pytestmark = pytest.mark.cuda


def mixed_rows(cols, dtype, index_dtype=torch.int64):
    """About four million entries, in runs of empty, short, middling and long rows."""
    longest = torch.tensor([0, 1, 3, 9, 60, 700]).repeat(20)
    lengths = (torch.rand(len(longest), 500) * (longest[:, None] + 1)).long().flatten()
    lengths[12_345] = 300_000
    crow = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cuda()
    nnz = int(crow[-1])
    col, values = torch.randint(cols, (nnz,), device="cuda"), whole_numbers((nnz,), dtype, "cuda")
    return csr(crow, col, values, (len(lengths), cols), index_dtype=index_dtype, device="cuda")


def expected_product(a, b, reduce="sum"):
    wide = torch.promote_types(b.dtype, torch.float32)
    rows = entry_rows(a.crow_indices().cpu().long()).cuda()
    out = b.new_zeros(a.shape[0], b.shape[1], dtype=wide)
    for columns, part in zip(b.to(wide).split(16, 1), out.split(16, 1), strict=True):
        terms = a.values().to(wide)[:, None] * columns[a.col_indices().long()]
        if reduce == "sum":
            part.index_add_(0, rows, terms)
        else:
            part.scatter_reduce_(0, rows[:, None].expand_as(terms), terms, reduce, include_self=False)
    return out.to(b.dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("n", [1, 2, 16, 47, 128])
def test_sums(n, dtype, index_dtype):
    a, b = mixed_rows(5000, dtype, index_dtype), whole_numbers((5000, n), dtype, "cuda")
    expected = expected_product(a, b)
    for strategy in each_mm_strategy("cuda"):
        assert_equal(torch_csr.mm(a, b), expected, strategy)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [1, 128])
def test_extremes(n, dtype):
    a, b = mixed_rows(5000, dtype), whole_numbers((5000, n), dtype, "cuda")
    assert_equal(torch_csr.mm(a, b, reduce="amax"), expected_product(a, b, "amax"))


def test_a_matrix_without_columns_gives_zeros():
    a = csr([0, 0, 0], [], [], (2, 0), dtype=torch.float32, index_dtype=torch.int64, device="cuda")
    for strategy in each_mm_strategy("cuda"):
        assert_equal(torch_csr.mm(a, torch.ones(0, device="cuda")), torch.zeros(2), strategy)
