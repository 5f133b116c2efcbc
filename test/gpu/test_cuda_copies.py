"""Products large enough that a dense operand or the result goes through a copy in a better layout."""

import pytest
import torch
from support.checks import Cases, assert_equal, each_mm_strategy
from support.large import expected_product, with_random_columns
from support.matrices import csr, parts, whole_numbers
from support.views import (
    aligned,
    assert_surroundings_untouched,
    column_major,
    oddly_padded,
    padded,
    padded_column_major,
    reversed_dims,
)

import torch_csr

pytestmark = pytest.mark.cuda

ROWS, COLS = 70_001, 30_003


def uneven(rows=ROWS, cols=COLS, dtype=torch.float32):
    lengths = torch.randint(7, (rows,))
    lengths[rows // 3] = 9000
    return with_random_columns(lengths, cols, dtype, torch.int32)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("n", [33, 171])
def test_column_major_operands_and_results(dtype, n):
    a, b = uneven(dtype=dtype), whole_numbers((COLS, n), dtype, "cuda")
    expected = expected_product(a, b)
    with Cases() as case:
        for b_view, out_view in (
            (column_major, column_major),
            (column_major, aligned),
            (aligned, padded_column_major),
            (padded_column_major, padded_column_major),
        ):
            with case(f"{b_view.__name__} into {out_view.__name__}"):
                out = out_view(torch.zeros_like(expected))
                assert_equal(torch_csr.mm(a, b_view(b), out=out), expected)
                assert_surroundings_untouched(out)


@pytest.mark.parametrize("n", [33, 171], ids=["one panel", "ragged panels"])
def test_a_column_major_result_gets_its_addend(n):
    a, x = uneven(), whole_numbers((n, COLS), device="cuda")
    bias, product = whole_numbers([ROWS], device="cuda"), expected_product(a, x.T).T
    for strategy in each_mm_strategy("cuda"):
        assert_equal(torch_csr.addmm(bias, x, a.t()), product + bias, strategy)
        total = product.clone(memory_format=torch.contiguous_format)
        assert_equal(torch_csr.addmm(total, x, a.t(), beta=3, alpha=2, out=total), 5 * product, strategy)


@pytest.mark.parametrize("n", [33, 34, 35])
def test_a_last_panel_of_a_few_columns(n):
    a, x = uneven(120_000, 120_000), whole_numbers((n, 120_000), device="cuda")
    expected = expected_product(a, x.T).T
    for strategy in each_mm_strategy("cuda"):
        assert_equal(torch_csr.mm(x, a.t()), expected, strategy)


@pytest.mark.parametrize("reduce", ["mean", "amax"])
def test_a_reduction_and_its_gradient_in_panels(reduce):
    a, b = uneven(dtype=torch.float64), whole_numbers((COLS, 171), torch.float64, "cuda").requires_grad_()
    in_panels, whole = (torch_csr.mm(a, each, reduce=reduce) for each in (b.T.contiguous().T, b))
    assert_equal(in_panels, expected_product(a, b.detach(), reduce), rtol=1e-12)
    grad = whole_numbers(whole.shape, torch.float64, "cuda")
    assert_equal(*(torch.autograd.grad(each, b, grad)[0] for each in (in_panels, whole)), atol=1e-9)


@pytest.mark.parametrize("view", [column_major, padded_column_major, reversed_dims])
@pytest.mark.parametrize("shared", ["a", "b", None])
def test_column_major_batches(shared, view):
    first = uneven()
    crow, col, values = parts(first)
    second = first if shared == "a" else csr(crow, col.flip(0), -values, first.shape)
    stacked = csr(*map(torch.stack, zip(parts(first), parts(second))), (2, *first.shape))
    b = whole_numbers((2, COLS, 70), device="cuda")
    b = column_major(b[0]).expand(b.shape) if shared == "b" else view(b)
    expected = torch.stack([expected_product(first, b[0]), expected_product(second, b[1])])
    out = view(torch.zeros_like(expected))
    assert_equal(torch_csr.mm(first if shared == "a" else stacked, b, out=out), expected)
    assert_surroundings_untouched(out)


def test_a_result_too_tall_for_a_copy():
    a, x = uneven(1_000_000, 300), whole_numbers((20, 300), device="cuda")
    assert_equal(torch_csr.mm(x, a.t()), expected_product(a, x.T).T)


@pytest.mark.parametrize(("dtype", "n"), [(torch.float32, 72), (torch.float32, 509), (torch.bfloat16, 200)], ids=str)
def test_a_tall_operand_whose_rows_split_cache_lines(dtype, n):
    a = with_random_columns(torch.randint(30, 40, (200_000,)), 200_000, dtype, torch.int32)
    b = whole_numbers((200_000, n), dtype, "cuda")
    expected = expected_product(a, b)
    for view in (aligned, padded, oddly_padded):
        assert_equal(torch_csr.mm(a, view(b)), expected, view.__name__)


def test_short_rows_against_a_tall_and_wide_operand():
    """Their tiles are shortened for the sake of L2."""
    a, b = uneven(1_000_000, 200_000), whole_numbers((200_000, 136), device="cuda")
    assert_equal(torch_csr.mm(a, b), expected_product(a, b))


@pytest.mark.parametrize(("dtype", "n"), [(torch.float32, 1024), (torch.float32, 771), (torch.bfloat16, 2048)], ids=str)
def test_a_small_matrix_against_more_slabs_than_l2_holds(dtype, n):
    a, b = uneven(30_000, dtype=dtype), whole_numbers((COLS, n), dtype, "cuda")
    assert_equal(torch_csr.mm(a, b), expected_product(a, b))
