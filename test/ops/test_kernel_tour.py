"""One short visit to each kernel, on tensors with nothing around them: what `tools/sanitize.sh` runs."""

import pytest
import torch
from cases import each_case
from cases.attention import COUNTS, attend, by_entry
from support import reference
from support.checks import assert_equal, describe, each_mm_strategy, overridden
from support.explicit import value_and_gradients
from support.matrices import convert, from_lengths, parts, random_sparse, whole_numbers
from support.patterns import skewed_batch
from support.reference import densify
from support.samples import MakeAround

import torch_csr
from torch_csr._core import row_order
from torch_csr._ops import packed

ops = torch.ops.aten_csr
LENGTHS = [0, 3, 2600, 0, 0, 1] + [5] * 70 + [0] * 300 + [40]
TYPES = ((torch.float32, torch.int64), (torch.bfloat16, torch.int32))


def ends_its_buffer(x, device):
    """A misaligned copy, so that the last vector load would cross the end of the allocation."""
    return torch.cat([x.new_zeros(1), x.flatten()]).to(device)[1:].view(x.shape)


@pytest.mark.parametrize("order", ["sorted", "duplicates"])
def test_tiles(device, order):
    shapes = [
        (259, 37, {}),
        (2, 21_001, {}),
        (9001, 3, {}),
        (9, 7, {"batch": (2,), "dense": (3,)}),
        (9, 7, {"layout": torch.sparse_csc}),
    ]
    for dtype, index_dtype in (*TYPES, (torch.int8, torch.int32)):
        for rows, cols, options in shapes:
            a = random_sparse(rows, cols, 0.05, order=order, dtype=dtype, index_dtype=index_dtype, **options)
            dense, x, a = densify(a), whole_numbers(a.shape, dtype), convert(a, device)
            assert_equal(torch_csr.to_dense(a), dense, describe(a))
            for operand in (x.to(device, copy=True), ends_its_buffer(x, device)):
                assert_equal(torch_csr.add(operand, a), x + dense, describe(a))
                assert_equal(torch_csr.add(operand, a, out=operand), x + dense, describe(a))


def test_conversions(device):
    for dtype, index_dtype in (*TYPES, (torch.bool, torch.int32), (torch.complex128, torch.int64)):
        for batch, rows, cols in (((), 259, 37), ((), 2, 9001), ((2,), 5, 33)):
            a = random_sparse(rows, cols, 0.1, batch=batch, dtype=dtype, index_dtype=index_dtype)
            for x in (
                densify(a).to(device),
                ends_its_buffer(densify(a), device),
                densify(a).mT.contiguous().to(device).mT,
            ):
                assert_equal(torch_csr.from_dense(x, index_dtype=index_dtype), a, describe(x))
            assert_equal(torch_csr.transpose(convert(a, device)), reference.transposed(a), describe(a))


@pytest.mark.parametrize(("dtype", "index_dtype"), TYPES, ids=["float32", "bfloat16"])
def test_products(device, dtype, index_dtype):
    a = from_lengths(LENGTHS, 2600, dtype=dtype, index_dtype=index_dtype)
    matrix = convert(a, device)
    for n in (1, 3, 8, 47, 136):
        b, c = whole_numbers((2600, n), dtype), whole_numbers([n], dtype)
        expected = (reference.product(a, b) + c).to(dtype)
        for strategy in each_mm_strategy(device):
            assert_equal(torch_csr.addmm(c.to(device), matrix, b.to(device)), expected, f"{strategy}: N={n}")


@pytest.mark.parametrize(("dtype", "index_dtype"), TYPES, ids=["float32", "bfloat16"])
def test_products_of_even_rows(device, dtype, index_dtype):
    a = from_lengths([27] * 20_000 + [0, 900, 27], 2600, dtype=dtype, index_dtype=index_dtype)
    for n in (8, 136):
        b = whole_numbers((2600, n), dtype)
        matrix, expected = convert(a, device), (densify(a).float() @ b.float()).to(dtype)
        for strategy in each_mm_strategy(device):
            assert_equal(torch_csr.mm(matrix, b.to(device)), expected, f"{strategy}: N={n}")


def test_products_through_row_major_copies(device):
    a, x = from_lengths([1, 0] * 125_000 + [900], 2600), whole_numbers((33, 2600))
    assert_equal(torch_csr.mm(x.to(device), convert(a, device).t()), reference.product(a, x.T).T.float())


def test_other_products(device):
    a, batch = from_lengths(LENGTHS, 2600), skewed_batch(2)
    matrix = convert(a, device)
    for n in (1, 7, 16):
        b, x = whole_numbers((2600, n)), whole_numbers((a.shape[0], n))
        for strategy in each_mm_strategy(device):
            name = f"{strategy}: N={n}"
            amax, _ = torch.ops.aten_csr._mm_reduce(*parts(matrix), a.shape, b.to(device), "amax", True)
            assert_equal(amax, reference.product(a, b, "amax").float(), name)
            assert_equal(torch_csr.mm(convert(batch, device), b.to(device)), densify(batch) @ b, name)
        assert_equal(torch_csr.mm(matrix.t(), x.to(device)), densify(a).T @ x)
        assert_equal(torch_csr.sampled_mm(matrix, x.to(device), b.to(device).T).values(), reference.sample(a, x @ b.T))
    tiny, many = random_sparse(3, 4, 0.6), whole_numbers((4400, 4, 2))
    even = from_lengths([20] * 100, 2600)
    for strategy in each_mm_strategy(device):
        assert_equal(torch_csr.mm(convert(even, device), b.to(device)), densify(even) @ b, strategy)
        assert_equal(torch_csr.mm(convert(tiny, device), many.to(device)), densify(tiny) @ many, strategy)
    gathered = torch.ops.aten_csr._gather(*parts(matrix)[:2], a.shape, False, 0, densify(a).to(device))
    assert_equal(gathered, a.values())
    if device == "cuda":
        coo = torch.sparse_coo_tensor(torch.stack(reference.positions(a)[1:]).flip(1), a.values().flip(0), a.shape)
        with overridden():
            assert_equal(coo.to(device) @ b.to(device), densify(a) @ b)


@pytest.mark.parametrize(("dtype", "index_dtype"), TYPES, ids=["float32", "bfloat16"])
def test_rows_and_columns(device, dtype, index_dtype):
    a = from_lengths([*LENGTHS, 9000, *[0] * 4000, 2], 9000, dtype=dtype, index_dtype=index_dtype)
    m, (_, *places) = torch_csr.CSRMatrix(convert(a, device)), reference.positions(a)
    for dim, line in zip((1, 0), places):
        total = lambda terms: torch.zeros(a.shape[1 - dim]).index_add_(0, line, terms.float())
        x, powers = whole_numbers([a.shape[1 - dim]], dtype), a.values().float().exp()
        assert_equal(m.sum(dim), total(a.values()).to(dtype))
        assert_equal((m * x.to(device).unsqueeze(dim)).values(), a.values() * x[line])
        expected = (powers / total(powers)[line]).to(dtype)
        torch.testing.assert_close(m.softmax(dim).values().cpu(), expected)


def test_sparse_products(device, index_dtype):
    """Rows of several tasks, and of several windows of columns."""
    a = from_lengths(LENGTHS, 2600, index_dtype=index_dtype)
    b = from_lengths([20] * 2599 + [9000], 80_000, index_dtype=index_dtype)
    x = whole_numbers((80_000, 2))
    result = torch_csr.mm(convert(a, device), convert(b, device))
    assert_equal(torch_csr.mm(result, x.to(device)), densify(a) @ torch_csr.mm(b, x))


@pytest.mark.parametrize(("dtype", "index_dtype"), TYPES, ids=["float32", "bfloat16"])
def test_schedules(device, dtype, index_dtype):
    a = from_lengths([2600] * 6 + LENGTHS, 2600, dtype=dtype, index_dtype=index_dtype)
    (crow, col, values), (rows, cols) = parts(convert(a, device)), a.shape
    schedule = row_order.schedule(crow, torch.randperm(rows).to(device))
    for width in (27, 47, 260):
        x, b = whole_numbers((rows, width), dtype), whole_numbers((cols, width), dtype)
        found = ops._mm_scheduled(crow, col, values, a.shape, False, b.to(device), False, "auto", schedule)
        assert_equal(found, torch_csr.mm(a, b))
        found = ops._sampled_mm_scheduled(crow, col, a.shape, False, x.to(device), b.to(device).T, schedule)
        assert_equal(found, torch_csr.sampled_mm(a, x, b.T).values())


def test_packed(device):
    for rows, cols, density in ((300, 200, 0.4), (33, 64, 1.0), (2100, 4096, 0.1)):
        weight = (whole_numbers((rows, cols)) * (torch.rand(rows, cols) < density)).to(device)
        tiles, bias = packed.pack(weight.half()), whole_numbers([rows], torch.half, device)
        for tokens in (1, 13, 70, 300) if device == "cuda" else (1,):
            x = whole_numbers((tokens, cols), torch.half, device)
            expected = (x.float() @ weight.T + bias).half()
            assert_equal(packed.packed_linear(x, *tiles, (rows, cols), bias), expected, describe(x))


@pytest.mark.parametrize("score", COUNTS)
def test_gradients_of_attention(device, score):
    a, last = from_lengths(LENGTHS, 2600, device=device), () if score == "gat" else (12,)
    shapes = [(a.shape[0], *last), (2600, *last), (2600, 5), *[last] * (score == "gatv2"), (a._nnz(),)]
    dense = [torch.randn(3, *shape).to(device).requires_grad_() for shape in shapes]
    found = value_and_gradients(lambda *x: attend(score, a, *x), dense)
    expected = value_and_gradients(lambda *x: by_entry(score, a, *x).float(), dense)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)


@each_case(lambda case: torch.float32 in case.dtypes)
def test_cases(case, device, index_dtype):
    a = from_lengths(LENGTHS, 2600, order="duplicates", index_dtype=index_dtype, device=device)
    sample = case.first_sample(MakeAround(a))
    expected = case.expect(sample)
    case.check(case.run(sample), expected)
