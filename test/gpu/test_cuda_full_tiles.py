"""Operands so large that every tile has its largest size, which small matrices never reach."""

import pytest
import torch
from support.checks import assert_equal, each_mm_strategy
from support.large import expected_product, with_random_columns
from support.matrices import csr, whole_numbers

import torch_csr

pytestmark = pytest.mark.cuda


def mixed_rows(cols, dtype, index_dtype=torch.int64):
    """About four million entries, in runs of empty, short, middling and long rows."""
    longest = torch.tensor([0, 1, 3, 9, 60, 700]).repeat(20)
    lengths = (torch.rand(len(longest), 500) * (longest[:, None] + 1)).long().flatten()
    lengths[12_345] = 300_000
    return with_random_columns(lengths, cols, dtype, index_dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("n", [1, 2, 16, 47, 128, 132])
def test_sums(n, dtype, index_dtype):
    a, b = mixed_rows(5000, dtype, index_dtype), whole_numbers((5000, n), dtype, "cuda")
    expected = expected_product(a, b)
    for strategy in each_mm_strategy("cuda"):
        assert_equal(torch_csr.mm(a, b), expected, strategy)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [13, 27, 32, 200])
def test_even_rows(length, dtype, index_dtype):
    """Where the width and the length allow, most tiles go to teams. Those with a hub do not."""
    lengths = length + torch.randint(-1, 2, (3_000_000 // length,))
    lengths[5000], lengths[7000:9000], lengths[::97] = 20_000, 0, 0
    a = with_random_columns(lengths, 60_000, dtype, index_dtype)  # Too sparse for the Rows kernel.
    for n in (2, 4, 16, 36, 47, 136, 264):
        b, c = whole_numbers((60_000, n), dtype, "cuda"), whole_numbers((len(lengths), n), dtype, "cuda")
        sums = expected_product(a, b.to(torch.promote_types(dtype, torch.float32)))
        assert_equal(torch_csr.mm(a, b), sums.to(dtype), f"N={n}")
        assert_equal(torch_csr.addmm(c, a, b, alpha=2), (2 * sums + c).to(dtype), f"N={n}")
    batch = torch.stack([b[:, :40], -b[:, :40]])
    assert_equal(torch_csr.mm(a, batch), torch.stack([sums[:, :40], -sums[:, :40]]).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [1, 128])
def test_extremes(n, dtype):
    a, b = mixed_rows(5000, dtype), whole_numbers((5000, n), dtype, "cuda")
    assert_equal(torch_csr.mm(a, b, reduce="amax"), expected_product(a, b, "amax"))


@pytest.mark.parametrize("rows", [1000, 4000])
@pytest.mark.parametrize("skew", [0, 3], ids=["even", "skewed"])
def test_fairly_dense_matrices(rows, skew):
    chance = torch.linspace(1, 0, rows, device="cuda")[:, None] ** skew * (0.9 if skew else 0.3)
    mask = torch.rand(rows, 3000, device="cuda") < chance
    dense = whole_numbers(mask.shape, torch.float64, "cuda") * mask
    a = torch_csr.from_dense(dense.float())
    for n in (1, 16, 36, 100, 132):
        b, x = whole_numbers((3000, n), device="cuda"), whole_numbers((rows, n), device="cuda")
        assert_equal(torch_csr.mm(a, b), (dense @ b.double()).float(), f"N={n}")
        assert_equal(torch_csr.sampled_mm(a, x, b.T).values(), (x.double() @ b.double().T)[mask].float(), f"N={n}")


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("cols", [1, 3, 8, 32])
def test_tiles_of_many_narrow_rows(cols, dtype):
    x = whole_numbers((300_001, cols), dtype, "cuda")
    for density in (0.2, 1):
        dense = torch.where(torch.rand(x.shape, device="cuda") < density, x, 0)
        a = torch_csr.from_dense(dense)
        assert_equal(torch_csr.to_dense(a), dense)
        assert_equal(torch_csr.add(x, a), x + dense)


def test_a_matrix_without_columns_gives_zeros():
    a = csr([0, 0, 0], [], [], (2, 0), dtype=torch.float32, index_dtype=torch.int64, device="cuda")
    for strategy in each_mm_strategy("cuda"):
        assert_equal(torch_csr.mm(a, torch.ones(0, device="cuda")), torch.zeros(2), strategy)
