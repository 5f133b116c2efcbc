"""`to_dense`, `from_dense` and `transpose`: exact bits, stock's components, and the seams of their kernels."""

import pytest
import torch
from support import reference
from support.checks import Cases, assert_equal, assert_same_bits, describe, overridden
from support.matrices import COMPLEX, FLOAT8, FLOATS, ORDERS, convert, csr, from_lengths, parts, random_sparse
from support.patterns import PRODUCT_PATTERNS, product_pattern, skewed_batch
from support.reference import densify
from support.views import STRIDED_VIEWS, broadcast

import torch_csr

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def awkward_values(dtype):
    """Both zeros, subnormals, infinities and NaNs with payloads; for a narrow dtype, every bit pattern."""
    if dtype.is_complex:
        reals = awkward_values(dtype.to_real())[:12]
        return torch.view_as_complex(torch.cartesian_prod(reals, reals))
    bits = torch.iinfo(BITS[dtype.itemsize])
    if dtype.itemsize <= 2:
        return torch.arange(bits.min, bits.max + 1).to(BITS[dtype.itemsize]).view(dtype)
    infinity = torch.tensor(torch.inf, dtype=dtype).view(BITS[dtype.itemsize]).item()
    patterns = [0, bits.min, 1, bits.min + 1, infinity, bits.min + infinity, infinity + 1, bits.max, -1, infinity - 1]
    return torch.tensor([*patterns, 1 << 16, 1 << (bits.bits - 2)], dtype=BITS[dtype.itemsize]).view(dtype)


@pytest.mark.parametrize("dtype", [*FLOAT8, *FLOATS, *COMPLEX], ids=str)
@pytest.mark.parametrize("order", ["sorted", "unsorted"])
@pytest.mark.parametrize("cols", [300, 70_001])
def test_to_dense_keeps_every_bit(device, dtype, order, cols):
    values = awkward_values(dtype)
    lengths = [len(chunk) for chunk in values.split(min(cols // 2, len(values) // 2))]
    crow, col, _ = parts(from_lengths(lengths, cols, order=order))
    a = csr(crow, col, values, (len(lengths), cols))
    expected = torch.zeros(*a.shape, dtype.itemsize, dtype=torch.uint8)
    expected[reference.positions(a)[1:]] = values.view(torch.uint8).view(len(values), -1)
    expected = expected.flatten(1).view(dtype)
    assert_same_bits(torch_csr.to_dense(convert(a, device)), expected, "CSR")
    assert_same_bits(torch_csr.to_dense(convert(a, device).t()), expected.t(), "CSC")


@pytest.mark.parametrize("dtype", [*FLOAT8, *FLOATS, *COMPLEX], ids=str)
def test_from_dense_drops_both_zeros_and_keeps_every_other_bit(device, dtype):
    values = awkward_values(dtype)
    stored = values.to(reference.wide(dtype)) != 0
    a = torch_csr.from_dense(values.to(device).view(2, -1))
    assert_equal(a.col_indices(), stored.view(2, -1).nonzero()[:, 1])
    kept = values.view(torch.uint8).view(len(values), -1)[stored].flatten().view(dtype)
    assert_same_bits(a.values(), kept)


@pytest.mark.parametrize("dtype", BITS.values(), ids=str)
def test_every_bit_of_an_integer_counts(device, dtype):
    x = torch.diag((1 << torch.arange(8 * dtype.itemsize)).to(dtype))
    a = torch_csr.from_dense(x.to(device))
    assert_equal(a, reference.compress(x))
    assert_equal(torch_csr.to_dense(a), x)


@pytest.mark.parametrize("cols", [4, 70_001])
def test_duplicates_add_up_as_their_dtype_does(device, cols):
    def total(values, dtype):
        a = csr([0, len(values)], [cols - 2] * len(values), torch.tensor(values).to(dtype), (1, cols), device=device)
        return torch_csr.to_dense(a)[0, -2].item()

    assert total([True, True, False], torch.bool) is True
    assert total([200, 100], torch.uint8) == 44
    assert total([2**62, 1], torch.int64) == 2**62 + 1
    assert total([1.0, 2.0], torch.float8_e4m3fn) == 3
    assert total([2.0**-140, 2.0**-140], torch.float32) == 2.0**-139
    assert total([1 + 2j, 3j], torch.complex64) == 1 + 5j


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("cols", [4, 70_001])
def test_half_duplicates_round_once(device, dtype, cols):
    a = csr([0, 4096], [1] * 4096, torch.ones(4096), (1, cols), dtype=dtype, device=device)
    assert torch_csr.to_dense(a)[0, 1].item() == 4096


@pytest.mark.parametrize("target", [torch.bool, torch.int32, torch.float16, torch.float64, torch.complex64], ids=str)
@pytest.mark.parametrize("order", ORDERS)
def test_to_dense_with_a_dtype_casts_the_dense_result(device, target, order):
    a = random_sparse(9, 11, 0.9, order=order, device=device)
    a.values().mul_(0.75)
    assert_equal(torch_csr.to_dense(a, dtype=target), densify(a).to(target))
    with overridden("_to_dense"):
        assert_equal(a.to_dense(target), densify(a).to(target))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128], ids=str)
def test_from_dense_around_the_words_of_its_mask(device, dtype, index_dtype):
    shapes = [(rows, cols) for cols in (1, 3, 31, 32, 33, 64, 65, 127) for rows in (1, 1031)]
    shapes += [(3, cols) for cols in (1024, 4097, 8191, 8192, 32_769)] + [(1, 300_001), (70_001, 2)]
    with Cases() as case:
        for shape in shapes:
            for density in (0.0, 0.01, 0.5, 1.0):
                with case(f"{shape} at density {density}"):
                    x = (torch.randint(1, 100, shape) * (torch.rand(shape) < density)).to(dtype)
                    actual = torch_csr.from_dense(x.to(device), index_dtype=index_dtype)
                    assert_equal(actual, reference.compress(x, index_dtype))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex128], ids=str)
def test_from_dense_of_sparse_and_dense_stretches(device, dtype):
    """A GPU stashes the non-zeros of 8192 elements if they are few, and else reads them again."""
    counts = torch.arange(0, 1500, 32)[:, None] + torch.tensor([0, 1])
    counts = torch.cat([counts.flatten(), torch.tensor([8192] * 3 + [0, 2] * 2000 * (device == "cuda"))]).to(device)
    order = torch.randperm(8192, device=device)
    x = (torch.randint(1, 100, (len(counts), 8192), dtype=torch.int8, device=device) * (order < counts[:, None])).to(
        dtype
    )
    for matrix in (x, x[:96].view(-1, 3), x[:96].view(1, -1)):
        a = torch_csr.from_dense(matrix)
        stored = matrix != 0
        assert_equal(a.crow_indices()[1:], stored.sum(1).cumsum(0))
        assert_equal(a.col_indices(), stored.nonzero()[:, 1])
        assert_equal(a.values(), matrix[stored])


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_from_dense_at_every_offset_from_a_vector_border(device, dtype):
    with Cases() as case:
        for shape in ((1, 2), (3, 5), (2, 4096), (1, 8191), (3, 7, 1171)):
            x = torch.zeros(shape, dtype=dtype)
            x[..., :2], x[..., -1] = 1, 2
            expected = reference.compress(x)
            for offset in range(16 // dtype.itemsize):
                with case(f"{shape} at offset {offset}"):
                    buffer = torch.full((x.numel() + 32,), 9, dtype=dtype, device=device)
                    assert_equal(torch_csr.from_dense(buffer[offset:][: x.numel()].view(shape).copy_(x)), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32], ids=str)
def test_from_dense_of_views_and_batches(device, dtype):
    with Cases() as case:
        for batch, rows, cols in (((), 301, 67), ((), 3, 20_000), ((3,), 37, 301), ((2, 50), 3, 5)):
            x = densify(random_sparse(rows, cols, batch=batch, dtype=dtype)).to(device)
            for view in (*STRIDED_VIEWS, broadcast):
                with case(describe(view(x))):
                    assert_equal(torch_csr.from_dense(view(x)), reference.compress(view(x)))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.bfloat16, torch.float32, torch.complex64], ids=str)
def test_to_sparse_csr_gives_stocks_components(device, dtype):
    with Cases() as case:
        for batch, dense in (((), ()), ((2, 3), ()), ((), (3,)), ((2,), (2, 5)), ((), (70,))):
            for rows, cols in ((41, 37), (1, 1), (0, 4), (4, 0)):
                x = densify(random_sparse(rows, cols, batch=batch, dense=dense, dtype=dtype))
                if dense:
                    x[..., 0] = 0
                with case(f"{describe(x)} dense_dim={len(dense)}"):
                    expected = x.to_sparse_csr(len(dense))
                    with overridden("_to_sparse_csr"):
                        actual = x.to(device).to_sparse_csr(len(dense))
                    assert_equal(actual, expected)
                    assert all(part.is_contiguous() for part in parts(actual))


@pytest.mark.parametrize("order", ["sorted", "duplicates"])
def test_transpose_of_adversarial_patterns(device, order, index_dtype):
    with Cases() as case:
        for name in PRODUCT_PATTERNS:
            a = product_pattern(name, order=order, index_dtype=index_dtype)
            a.values().copy_(torch.arange(a._nnz()))
            with case(f"{name} {describe(a)}"):
                assert_equal(torch_csr.transpose(convert(a, device)), reference.transposed(a))
        with case("batch"):
            a = skewed_batch(3, order=order, index_dtype=index_dtype)
            assert_equal(torch_csr.transpose(convert(a, device)), reference.transposed(a))


def test_transpose_sorts_by_every_bit_of_a_column(device, index_dtype):
    with Cases() as case:
        for cols in (1, 2, 3, 255, 256, 257, 65_535, 65_536, 65_537, 2**20 + 1):
            col = [cols - 1, 0, cols // 2, cols - 1, (cols - 1) // 2, 0]
            a = csr([0, 3, 3, 6], col, torch.arange(6.0), (3, cols), index_dtype=index_dtype)
            with case(f"{cols} columns"):
                assert_equal(torch_csr.transpose(convert(a, device)), reference.transposed(a))
