"""Products for which the device picks the kernel, from the lengths of the rows."""

import pytest
import torch
from support.checks import assert_equal, assert_same_bits, each_mm_strategy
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


@pytest.mark.parametrize("flaw", [None, "one hub", "many outliers"])
def test_a_mesh_goes_to_the_rows_kernel_unless_any_row_is_a_hub(flaw):
    lengths = torch.full([50_000], 30)
    if flaw == "one hub":
        lengths[31_415] = 2000
    if flaw == "many outliers":
        lengths[::5] = 3
    crow = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cuda()
    a, b = matrix(crow, torch.randn(int(crow[-1]), device="cuda")), torch.randn(COLS, 128, device="cuda")
    results = {strategy: torch_csr.mm(a, b) for strategy in each_mm_strategy("cuda")}
    assert torch.equal(results["auto"], results["merge"]) == (flaw is not None)
    torch.testing.assert_close(results["auto"], results["merge"], rtol=1e-4, atol=1e-3)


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
