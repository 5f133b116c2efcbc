"""`to_dense` and `add` where their work is divided: tile borders, vector stores, disorder and duplicates."""

import pytest
import torch
from support.checks import Cases, assert_equal, describe, overridden, soil_free_memory
from support.matrices import convert, csr, from_lengths, parts, random_sparse, whole_numbers
from support.patterns import fills, from_rows, tile_shapes, tile_size, untidy_rows
from support.reference import densify
from support.views import (
    STRIDED_VIEWS,
    aligned,
    assert_surroundings_untouched,
    broadcast,
    misaligned,
    sparse_view,
)

import torch_csr

ONE_PER_SIZE = (torch.int8, torch.bfloat16, torch.float32, torch.float64, torch.complex128)
each_size = pytest.mark.parametrize("dtype", ONE_PER_SIZE, ids=str)


def check(case, name, a, device, x_view=aligned, out_view=aligned, a_view=None):
    """Runs the CPU matrix `a` through each kernel that writes a dense result."""
    dense, x = densify(a), whole_numbers(a.shape, a.dtype)
    x = x_view(x.to(device))
    total, reverse = x.cpu() + 2 * dense, dense + 2 * x.cpu()
    a = convert(a, device) if a_view is None else sparse_view(convert(a, device), a_view)
    name = f"{name} {describe(a)} {parts(a)[0].dtype} indices"
    with case(f"to_dense, {name}"):
        soil_free_memory(dense, device)
        assert_equal(torch_csr.to_dense(a), dense)
    with case(f"add, {x_view.__name__} x, {name}"):
        soil_free_memory(dense, device)
        assert_equal(torch_csr.add(x, a, alpha=2), total)
    for what, expected, call in (
        ("to_dense", dense, lambda out: torch_csr.to_dense(a, out=out)),
        ("a + 2 * x", reverse, lambda out: torch.add(a, x, alpha=2, out=out)),
        ("in place", total, lambda out: out.add_(a, alpha=2)),
        ("a + 2 * x into x", reverse, lambda out: torch.add(a, out, alpha=2, out=out)),
    ):
        with case(f"{what}, {out_view.__name__} out, {name}"), torch_csr.enabled():
            out = out_view(x)
            call(out)
            assert_equal(out, expected)
            assert_surroundings_untouched(out)


@each_size
@pytest.mark.parametrize("part", range(2))
def test_shapes_around_tile_borders(device, dtype, part):
    with Cases() as case:
        for i, shape in enumerate(tile_shapes(dtype, device)[part::2]):
            for name, a in fills(*shape, dtype=dtype, index_dtype=(torch.int32, torch.int64)[i % 2]):
                check(case, name, a, device)


@each_size
@pytest.mark.parametrize("flaw", [None, "duplicates"])
def test_tiles_of_many_rows(device, dtype, flaw):
    """A GPU's tile takes all the rows that it can hold only if there are a few hundred tiles."""
    tile = tile_size(dtype, device)
    shapes = [((), 68_003, 3), ((4001,), 17, 2)]
    if device == "cuda":
        shapes += [((), 68_003, tile // 256), ((), 17_001, tile // 64 - 1), ((), 2200, tile // 8 + 1)]
    with Cases() as case:
        for batch, rows, cols in shapes:
            lengths = torch.randint(min(cols, 6) + 1, (rows,))
            lengths[::301] = cols
            crow, col, _ = parts(from_lengths(lengths, cols))
            crow, col = crow.repeat(*batch, 1), col.repeat(*batch, 1)
            if flaw:
                col.view(-1)[torch.randint(col.numel(), (40,))] = 1
            check(case, "tall", csr(crow, col, whole_numbers(col.shape, dtype), (*batch, rows, cols)), device)


@each_size
def test_entries_on_both_sides_of_each_border(device, dtype, index_dtype):
    tile = tile_size(dtype, device)
    with Cases() as case:
        for cols in (4 * tile, 4 * tile + 1, 4 * tile - 3):
            # A tile may start at a multiple of its size within the row, or within the whole result.
            marks = [torch.arange(0, 5 * tile, tile // 2) - shift * cols % tile for shift in range(3)]
            rows = [torch.cat([m - 1, m]).clamp(0, cols - 1).unique() for m in marks]
            a = from_rows([*rows, [], [cols - 1], [0], range(tile, 2 * tile), []], cols, dtype, index_dtype)
            check(case, "borders", a, device)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize("width", ["narrow", "one tile", "wide"])
def test_one_untidy_row_among_sorted_ones(device, dtype, width):
    tile = tile_size(dtype, device)
    cols, border = {"narrow": (301, 64), "one tile": (tile, tile // 2), "wide": (2 * tile + 11, tile)}[width]
    tidy = torch.arange(2, cols, 5)
    with Cases() as case:
        for i, (name, row) in enumerate(untidy_rows(cols, border)):
            rows = [tidy, []]
            rows.insert(i % 3, row)
            check(case, name, from_rows(rows, cols, dtype, (torch.int32, torch.int64)[i % 2]), device)


@pytest.mark.parametrize("lengths", [[5], [4], [0, 0, 7, 1, 0, 3], [0] * 200 + [1500]], ids=len)
def test_one_duplicate_among_short_rows(device, lengths, index_dtype):
    """The CPU takes the entries of short rows 1024 at a time, and a row may lie across that cut."""
    cols = max(lengths) + 2
    tidy = from_lengths(lengths * (3000 // sum(lengths)), cols, dtype=torch.int8, index_dtype=index_dtype)
    with Cases() as case:
        check(case, "tidy", tidy, device)
        for entry in (1, 1023, 1024, 1025, 2048, tidy._nnz() - 1):
            crow, col, values = (t.clone() for t in parts(tidy))
            col[entry] = col[entry - 1]
            check(case, f"entry {entry}", csr(crow, col, values, tidy.shape), device)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(300, 37), (40, 1024), (3, 41_003)], ids=str)
def test_views(device, dtype, shape):
    with Cases() as case:
        for order in ("sorted", "duplicates"):
            a = random_sparse(*shape, 0.1, order=order, dtype=dtype)
            for view in STRIDED_VIEWS[1:]:
                check(case, order, a, device, x_view=view)
                check(case, order, a, device, out_view=view)
            check(case, order, a, device, x_view=broadcast)
            check(case, order, a, device, misaligned, misaligned, a_view=misaligned)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32], ids=str)
def test_every_offset_from_a_vector_border(device, dtype):
    with Cases() as case:
        for shape in ((70, 501), (2, 41_001)):
            a = random_sparse(*shape, 0.2, dtype=dtype, device=device)
            dense, x = densify(a), whole_numbers(shape, dtype, device)
            for offset in range(1, 16 // dtype.itemsize):
                with case(f"{shape} at offset {offset}"):
                    buffer = torch.full((x.numel() + 32,), 9, dtype=dtype, device=device)
                    expected = buffer.cpu().clone()
                    out, window = (t[offset:][: x.numel()].view(shape) for t in (buffer, expected))
                    torch_csr.to_dense(a, out=out)
                    window.copy_(dense)
                    assert_equal(buffer, expected, "to_dense")
                    assert_equal(torch_csr.add(out, a), 2 * dense, "as x")
                    torch_csr.add(x, a, out=out)
                    window.add_(x.cpu())
                    assert_equal(buffer, expected, "add")


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
@pytest.mark.parametrize("order", ["sorted", "duplicates"])
def test_batch_and_dense_dimensions(device, layout, order):
    shapes = [
        ((), 300, 201, ()),
        ((), 3, 20_001, ()),
        ((), 20_001, 3, ()),
        ((3,), 259, 33, ()),
        ((2, 2), 3, 11_001, ()),
        ((700,), 3, 5, ()),
        ((), 300, 7, (3,)),
        ((), 3, 7001, (3,)),
        ((2,), 5, 1100, (2, 4)),
        ((), 3, 4, (8195,)),
    ]
    with Cases() as case:
        for dtype in (torch.float16, torch.float32):
            for batch, rows, cols, dense in shapes:
                a = random_sparse(rows, cols, 0.4, batch=batch, dense=dense, layout=layout, order=order, dtype=dtype)
                check(case, order, a, device)


def test_more_matrices_and_rows_than_a_grid_dimension_holds(device):
    one = random_sparse(2, 3, 0.6)
    count = 70_000
    crow, col = (t.repeat(count, 1) for t in parts(one)[:2])
    with Cases() as case:
        check(case, "batch", csr(crow, col, whole_numbers(col.shape), (count, 2, 3)), device)
        check(case, "empty rows", from_lengths([0] * count + [2] + [0] * count + [3], 3), device)
        check(case, "one hub", from_lengths([1] * 20 + [count] + [0] * 5, count), device)


@pytest.mark.parametrize("shape", [(300, 37), (3, 20_001)], ids=str)
@pytest.mark.parametrize("order", ["sorted", "duplicates"])
def test_one_matrix_added_to_a_batch(device, shape, order):
    a = random_sparse(*shape, order=order, device=device)
    x = whole_numbers((2, 3, *shape), device=device)
    expected = x.cpu() + densify(a)
    with overridden():
        assert_equal(x + a, expected)
        assert_equal(x[0, 0, 0] - a, x[0, 0, 0].cpu() - densify(a))
        assert_equal(x[0, 0, :, :1] + a, x[0, 0, :, :1].cpu() + densify(a))
        assert_equal(x.add_(a), expected)
