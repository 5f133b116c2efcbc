"""Products for which the device picks the method, from the lengths of the rows."""

import pytest
import torch
from support.checks import assert_equal, assert_same_bits, each_mm_strategy
from support.large import expected_product, with_random_columns
from support.matrices import whole_numbers

import torch_csr

pytestmark = pytest.mark.cuda

COLS = 2000


def matrix(rows, even):
    """Either way 200 entries a row on average."""
    lengths = torch.tensor([190, 210, 200, 200] if even else [10, 700, 0, 90]).repeat(rows // 4)
    return with_random_columns(lengths, COLS, torch.float32, torch.int64)


@pytest.mark.parametrize("even", [True, False])
def test_the_kernel_follows_the_rows(even):
    """The two kernels add in different orders, so the bits tell which one ran."""
    a = matrix(4000, even)
    a.values().normal_()
    b = torch.randn(COLS, 128, device="cuda")
    results = {strategy: torch_csr.mm(a, b) for strategy in each_mm_strategy("cuda")}
    assert_same_bits(results["auto"], results["rows_or_merge"])
    assert torch.equal(results["auto"], results["merge"]) != even


@pytest.mark.parametrize("n", [8, 128])
@pytest.mark.parametrize(("rows", "suits_rows"), [(12_000, True), (20_000, False)], ids=["oblong", "square"])
def test_the_device_chooses_for_a_sparser_matrix_unless_it_is_square(rows, suits_rows, n):
    a = with_random_columns(torch.full([rows], 300), 20_000, torch.float32, torch.int64)
    a.values().normal_()
    b = torch.randn(20_000, n, device="cuda")
    results = {strategy: torch_csr.mm(a, b) for strategy in each_mm_strategy("cuda")}
    assert_same_bits(results["auto"], results["rows_or_merge" if suits_rows else "merge"])
    assert not torch.equal(results["rows_or_merge"], results["merge"])


@pytest.mark.parametrize(("dtype", "n"), [(torch.float32, 24), (torch.bfloat16, 31), (torch.float64, 12)], ids=str)
def test_a_full_row_that_the_sample_misses(dtype, n):
    lengths = torch.full([6000], 400)
    lengths[-1] = 6000
    a, b = with_random_columns(lengths, 6000, dtype, torch.int32), whole_numbers((6000, n), dtype, "cuda")
    assert_equal(torch_csr.mm(a, b), expected_product(a, b))


def test_a_sparser_matrix_never_gets_the_rows_kernel_unchecked():
    """The rows are uneven, and at this width the workspace leaves no room for the device's choice."""
    a = with_random_columns(torch.tensor([10, 50]).repeat(100_000), COLS, torch.float32, torch.int32)
    a.values().normal_()
    b = torch.randn(COLS, 2048, device="cuda")
    results = {strategy: torch_csr.mm(a, b)[1::50].clone() for strategy in each_mm_strategy("cuda")}
    assert not torch.equal(results["auto"], results["rows"])


@pytest.mark.parametrize("even", [True, False])
def test_teams_take_whole_rows_where_those_are_even(even):
    """Ones that are added singly to 2**24 are lost, so the result tells which rows were cut."""
    lengths = torch.tensor([30, 30, 30, 30] if even else [5, 5, 5, 105]).repeat(50_000)
    a = with_random_columns(lengths, 8000, torch.float32, torch.int64)  # Too sparse for the Rows kernel.
    a.values().fill_(1).index_fill_(0, a.crow_indices()[:-1], 2**24)
    result = torch_csr.mm(a, torch.ones(8000, 128, device="cuda"))
    # A tile has over 60 rows. Teams cut one of them, and equal shares eight.
    assert (float(result.ne(2**24).float().mean()) < 1 / 30) == even


@pytest.mark.parametrize("rows", [4000, 40_000])
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
def test_a_pattern_that_changes_between_calls(rows, captured):
    """Exactly one kernel adds to the total, after the write of `crow` and before the next one."""
    a = matrix(rows, even=True)
    pointers = [a.crow_indices().clone(), matrix(rows, even=False).crow_indices()]
    b, total = whole_numbers((COLS, 96), device="cuda"), torch.zeros(rows, 96, device="cuda")
    dense = sum(
        torch.zeros(a.shape, dtype=torch.float64, device="cuda").index_put_(
            (torch.repeat_interleave(crow.diff()), a.col_indices()), a.values().double(), accumulate=True
        )
        for crow in pointers
    )

    def add_both():
        for crow in pointers:
            torch.add(crow, 0, out=a.crow_indices())  # A kernel, where copy_ would be a transfer.
            torch_csr.addmm(total, a, b, out=total)

    add_both()
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            add_both()
    for _ in range(19):
        graph.replay() if captured else add_both()
    assert_equal(total, (20 * dense @ b.double()).float())
