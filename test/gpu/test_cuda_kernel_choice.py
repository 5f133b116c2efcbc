"""Products for which the device picks the method, from the lengths of the rows."""

import pytest
import torch
from support.checks import assert_equal, assert_same_bits, each_mm_strategy
from support.large import with_random_columns
from support.matrices import csr, whole_numbers

import torch_csr

pytestmark = pytest.mark.cuda

COLS = 2000


def row_pointers(rows, even):
    """Either way 200 entries a row on average."""
    lengths = torch.tensor([190, 210, 200, 200] if even else [10, 700, 0, 90]).repeat(rows // 4)
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cuda()


def matrix(crow, values):
    col = torch.randint(COLS, values.shape, device="cuda")
    return csr(crow, col, values, (len(crow) - 1, COLS), index_dtype=torch.int64, device="cuda")


@pytest.mark.parametrize("even", [True, False])
def test_the_kernel_follows_the_rows(even):
    """The two kernels add in different orders, so the bits tell which one ran."""
    a = matrix(row_pointers(4000, even), torch.randn(4000 * 200, device="cuda"))
    b = torch.randn(COLS, 128, device="cuda")
    results = {strategy: torch_csr.mm(a, b) for strategy in each_mm_strategy("cuda")}
    assert_same_bits(results["auto"], results["rows_or_merge"])
    assert torch.equal(results["auto"], results["merge"]) != even


@pytest.mark.parametrize(("rows", "suits_rows"), [(8000, True), (12_000, False)], ids=["oblong", "square"])
def test_the_device_chooses_for_a_sparser_matrix_unless_it_is_square(rows, suits_rows):
    a = with_random_columns(torch.full([rows], 200), 12_000, torch.float32, torch.int64)
    a.values().normal_()
    b = torch.randn(12_000, 128, device="cuda")
    results = {strategy: torch_csr.mm(a, b) for strategy in each_mm_strategy("cuda")}
    assert_same_bits(results["auto"], results["rows_or_merge" if suits_rows else "merge"])
    assert not torch.equal(results["rows_or_merge"], results["merge"])


@pytest.mark.parametrize("even", [True, False])
def test_teams_take_whole_rows_where_those_are_even(even):
    """Ones that are added singly to 2**24 are lost, so the result tells which rows were cut."""
    lengths = torch.tensor([30, 30, 30, 30] if even else [5, 5, 5, 105]).repeat(50_000)
    crow = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cuda()
    values = torch.ones(int(crow[-1]), device="cuda").index_fill_(0, crow[:-1], 2**24)
    result = torch_csr.mm(matrix(crow, values), torch.ones(COLS, 128, device="cuda"))
    # A tile has over 60 rows. Teams cut one of them, and equal shares eight.
    assert (float(result.ne(2**24).float().mean()) < 1 / 30) == even


@pytest.mark.parametrize("rows", [4000, 40_000])
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "graph"])
def test_a_pattern_that_changes_between_calls(rows, captured):
    """Exactly one kernel adds to the total, after the write of `crow` and before the next one."""
    pointers = [row_pointers(rows, even) for even in (True, False)]
    a = matrix(pointers[0].clone(), whole_numbers((rows * 200,), device="cuda"))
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
