"""What a call may allocate, and the graphs, streams and devices that it must respect at full size."""

import gc

import pytest
import torch
from support import reference
from support.checks import Cases, assert_equal, each_mm_strategy, overridden
from support.large import with_random_columns
from support.matrices import from_lengths, parts, random_sparse, whole_numbers
from support.patterns import product_pattern
from support.reference import densify
from support.views import column_major, oddly_padded, padded, padded_column_major

import torch_csr

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _no_collection():
    """Freeing an earlier test's tensors would disturb the counts."""
    gc.disable()
    yield
    gc.enable()


def workspace(call):
    """The most bytes that `call` held beyond its result."""
    call()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.all.current"] - before in (0, result.nbytes)
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


@pytest.mark.parametrize("shape", [(1024, 1024), (4, 300_001), (200_000, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_to_dense_and_add_allocate_at_most_a_hundredth_beyond_their_result(shape, dtype, index_dtype):
    a = random_sparse(*shape, 0.1, dtype=dtype, index_dtype=index_dtype, device="cuda")
    x = torch.ones(shape, dtype=dtype, device="cuda")
    batch = x.repeat(2, 1, 1)
    with overridden():
        for name, call in {
            "to_dense": a.to_dense,
            "x + a": lambda: x + a,
            "a - x": lambda: a - x,
            "x += a": lambda: x.add_(a),
            "batch + a": lambda: batch + a,
            "row + a": lambda: x[0] + a,
        }.items():
            assert workspace(call) <= x.nbytes / 100, name


@pytest.mark.parametrize("shape", [(1024, 1024), (200_000, 8), (5000, 3, 5)], ids=str)
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_from_dense_allocates_about_a_quarter_of_its_input_beyond_its_result(shape, dtype):
    x = torch.ones(shape, dtype=dtype, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    a = torch_csr.from_dense(x)
    stats = torch.cuda.memory_stats()
    extra = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
    assert extra <= 1.01 * min(x.nbytes / 4, x.numel()) + 5 * a.crow_indices().numel()


@pytest.mark.parametrize("name", ["short rows", "only a long row", "mostly empty rows", "power law", "many rows"])
def test_a_products_workspace_is_smaller_than_its_operands(name):
    with Cases() as case, overridden():
        for dtype in (torch.bfloat16, torch.float32):
            a = product_pattern(name, dtype=dtype, index_dtype=torch.int32, device="cuda")
            for n in (1, 47, 512):
                b = torch.ones(a.shape[1], n, dtype=dtype, device="cuda")
                with case(f"{dtype} N={n}"):
                    assert workspace(lambda a=a, b=b: a @ b) < b.nbytes + sum(t.nbytes for t in parts(a))


@pytest.mark.parametrize("n", [3, 47, 130])
@pytest.mark.parametrize("length", [13, 140])
def test_a_padded_copy_and_the_workspace_are_smaller_than_the_operands(n, length):
    a = from_lengths([length] * 20_000, 20_000, index_dtype=torch.int32, device="cuda")
    b = torch.ones(20_000, n, device="cuda")
    assert workspace(lambda: torch_csr.mm(a, b)) < b.nbytes + sum(t.nbytes for t in parts(a))


def test_an_operand_too_large_to_copy_is_padded_in_panels():
    a = from_lengths([20] * 100_000, 100_000, index_dtype=torch.int32, device="cuda")
    b = whole_numbers((100_000, 401), device="cuda")
    assert b.nbytes / 3 < workspace(lambda: torch_csr.mm(a, b)) < b.nbytes * 3 / 4
    assert_equal(torch_csr.mm(a, b), a @ b)


def test_a_tall_operand_is_padded_to_cache_lines_if_its_rows_are_read_often():
    b = torch.ones(300_000, 72, device="cuda")
    often, seldom = (with_random_columns(torch.full([300_000], n), 300_000, b.dtype, torch.int32) for n in (40, 20))
    assert b.nbytes < workspace(lambda: torch_csr.mm(often, b)) < b.nbytes + sum(t.nbytes for t in parts(often))
    assert workspace(lambda: torch_csr.mm(seldom, b)) < b.nbytes / 10


@pytest.mark.parametrize("n", [128, 131])
def test_a_column_major_result_is_copied_in_panels(n):
    a = with_random_columns(torch.full([400_000], 12), 400_000, torch.float32, torch.int32)
    b, out = torch.ones(400_000, n, device="cuda"), torch.empty(n, 400_000, device="cuda").T
    assert b.nbytes / 3 < workspace(lambda: torch_csr.mm(a, b, out=out)) < b.nbytes
    x = b.T.contiguous()
    assert b.nbytes / 3 < workspace(lambda: torch_csr.mm(x, a.t())) < b.nbytes


@pytest.mark.parametrize(("tokens", "is_copied"), [(4, False), (16, True)])
def test_a_few_tokens_are_copied_once_their_reads_repay_the_launch(tokens, is_copied):
    a, x = from_lengths([22] * 4096, 11_008, device="cuda"), torch.ones(tokens, 11_008, device="cuda")
    assert (workspace(lambda: torch_csr.mm(x, a.t())) >= x.nbytes) == is_copied


def test_copies_for_small_operands_have_a_fixed_limit():
    a, x = from_lengths([2] * 50_000, 100, device="cuda"), torch.ones(1000, 100, device="cuda")
    assert 2**24 < workspace(lambda: torch_csr.mm(x, a.t())) < 2**26


def test_a_broadcast_operand_is_not_padded():
    """The gradient of a sum is one."""
    a, b = from_lengths([50] * 20_000, 20_000, device="cuda"), torch.ones(1, 1, device="cuda").expand(20_000, 128)
    assert workspace(lambda: torch_csr.mm(a, b)) < b.numel() * b.itemsize / 2


def test_a_batch_against_one_fairly_dense_matrix_needs_little_workspace():
    a, b = from_lengths([256] * 4096, 512, device="cuda"), torch.ones(256, 512, 32, device="cuda")
    assert workspace(lambda: torch_csr.mm(a, b)) < b.nbytes + sum(t.nbytes for t in parts(a))


@pytest.mark.parametrize("view", [padded, oddly_padded, column_major, padded_column_major])
def test_a_dense_operand_with_a_leading_dimension_is_not_copied(view):
    a, b = from_lengths([4] * 100, 50_000, device="cuda"), view(torch.ones(50_000, 32, device="cuda"))
    with overridden():
        assert workspace(lambda: a @ b) < b.nbytes / 2
        assert workspace(lambda: torch_csr.mm(a, b, backend="cusparse")) < b.nbytes / 2


def test_indices_are_not_copied(index_dtype):
    a = from_lengths([500] * 1000, 1000, index_dtype=index_dtype, device="cuda")
    b = torch.ones(1000, 4, device="cuda")
    with overridden():
        assert workspace(lambda: a @ b) < a._nnz()


def test_a_graph_replays_on_another_pattern():
    """Launches depend on shapes alone, and flags and carries start afresh in each replay."""
    lengths, cols = torch.tensor([9000, 0, 0, 3, 700, 1, 12_000]), 20_001
    a = from_lengths(lengths, cols, device="cuda")
    x, b = whole_numbers(a.shape, device="cuda"), whole_numbers((cols, 12), device="cuda")
    bt = whole_numbers((len(lengths), 12), device="cuda")

    def work():
        return a.to_dense(), x + a, x.clone().add_(a), a @ b, a.t() @ bt

    for strategy in each_mm_strategy("cuda"):
        graph = torch.cuda.CUDAGraph()
        with overridden():
            work()
            with torch.cuda.graph(graph):
                results = work()
        for order in ("duplicates", "sorted", "unsorted", "sorted"):
            for old, new in zip(
                parts(a), parts(from_lengths(lengths[torch.randperm(len(lengths))], cols, order=order))
            ):
                old.copy_(new)
            graph.replay()
            dense = densify(a)
            expected = dense, x.cpu() + dense, x.cpu() + dense, dense @ b.cpu(), dense.T @ bt.cpu()
            for name, actual, want in zip(("to_dense", "add", "add_", "mm", "transposed mm"), results, expected):
                assert_equal(actual, want, f"{strategy}: {order} {name}")


def test_to_dense_and_add_see_what_came_just_before_them():
    """Their kernel may start before the work ahead of it in the stream has ended."""
    a = from_lengths([300] * 2000, 20_001, device="cuda")
    pattern, x, ones = a.to_dense() != 0, torch.zeros(a.shape, device="cuda"), torch.ones_like(a.values())

    def work():
        a.values().copy_(ones)
        first = torch_csr.to_dense(a)
        a.values().mul_(2)
        second = torch_csr.add(torch_csr.add(torch_csr.to_dense(a), a), a)
        a.values().zero_()
        return first, second, torch_csr.add(x, a)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = work()
    graph.replay()
    for results in (replayed, work()):
        assert all(torch.equal(result, pattern * factor) for result, factor in zip(results, (1.0, 6.0, 0.0)))


def test_a_backward_pass_does_not_sync():
    a = product_pattern("power law", device="cuda").requires_grad_()
    b = whole_numbers((a.shape[1], 16), device="cuda").requires_grad_()
    with Cases() as case, overridden():
        for reduce in ((), ("sum",), ("mean",), ("amax",)):
            torch.cuda.set_sync_debug_mode("error")
            with case(f"reduce={reduce}"):
                torch.autograd.grad(torch.sparse.mm(a, b, *reduce).sum(), (a, b))
            torch.cuda.set_sync_debug_mode("default")


def test_tensors_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, b = random_sparse(50, 60, device="cuda:1"), whole_numbers((60, 8), device="cuda:1")
    with torch.cuda.device(0), overridden():
        assert_equal((a.to_dense() + a).to_sparse_csr() @ b, 2 * reference.product(a, b).float())
        with pytest.raises(RuntimeError, match="same device"):
            a @ b.to("cuda:0")
