"""A malformed index is an error that names it on the CPU, and a device-side assertion on CUDA."""

import itertools
import json
import re

import pytest
import torch
from support.bad_indices import CALLS, COO_CALLS, FAULTS, SPARSE_CASES, columns_for, malformed, ones
from support.checks import Cases, assert_equal, overridden, run_python
from support.matrices import csr, parts

import torch_csr

INDEX_ERRORS = (RuntimeError, IndexError)


@pytest.mark.parametrize("call", CALLS)
def test_the_error_names_position_and_value(call):
    with Cases() as case, torch_csr.enabled():
        for fault in FAULTS:
            a, position, value = malformed(fault, "cpu", columns_for(call))
            with case(fault):
                with pytest.raises(INDEX_ERRORS) as error:
                    CALLS[call](a)
                assert {position, value} <= set(map(int, re.findall(r"-?\d+", str(error.value)))), str(error.value)


@pytest.mark.parametrize("length", [1, 9], ids=["short rows", "long rows"])
@pytest.mark.parametrize("first, column", [(True, -1), (False, 12), (False, 2**31 - 1)])
def test_a_column_that_would_land_in_another_row(length, first, column, index_dtype):
    crow = torch.arange(4, dtype=index_dtype) * length
    col = torch.arange(1, length + 1, dtype=index_dtype).repeat(3)
    entry = length if first else 2 * length - 1
    col[entry] = column
    with pytest.raises(INDEX_ERRORS, match=rf"col_indices\[{entry}\] = {column}, in row 1"):
        torch_csr.to_dense(csr(crow, col, torch.ones(3 * length), (3, 12)))


@pytest.mark.parametrize("fault", FAULTS)
def test_targets_stay_untouched(fault):
    a, _, _ = malformed(fault, "cpu")
    b, bt = ones(a, a.shape[1], 8), ones(a, a.shape[0], 8)
    calls = {
        "to_dense": (a.shape, lambda out: torch_csr.to_dense(a, out=out)),
        "add": (a.shape, lambda out: torch_csr.add(ones(a, *a.shape), a, out=out)),
        "add_": (a.shape, lambda out: out.add_(a)),
        "sub_": (a.shape, lambda out: out.sub_(a)),
        "a + 2 * x": (a.shape, lambda out: torch.add(a, out, alpha=2, out=out)),
        "mm": (bt.shape, lambda out: torch.mm(a, b, out=out)),
        "amax": (bt.shape, lambda out: torch_csr.mm(a, b, reduce="amax", out=out)),
        "addmm_": (bt.shape, lambda out: out.addmm_(a, b, beta=2)),
        "transposed addmm_": (b.shape, lambda out: out.addmm_(a.t(), bt, beta=2)),
        "addmv_": (a.shape[:1], lambda out: out.addmv_(a, b[:, 0], beta=2)),
    }
    with Cases() as case, torch_csr.enabled():
        for name, (shape, call) in calls.items():
            with case(name):
                out = torch.full(shape, 9.0)
                with pytest.raises(INDEX_ERRORS):
                    call(out)
                assert_equal(out, torch.full(shape, 9.0))


@pytest.mark.parametrize(
    "components",
    [
        ([0, 1], [0], [1.0], (2, 3)),
        ([0, 1, 1, 1], [0], [1.0], (2, 3)),
        ([0, 1, 2], [0, 1], [1.0], (2, 3)),
        ([0, 1, 1], [0], [1.0, 2.0], (2, 3)),
        ([[0, 1, 1]] * 2, [[0]] * 3, [[1.0]] * 2, (2, 2, 3)),
    ],
    ids=["crow short", "crow long", "values short", "values long", "batches differ"],
)
def test_sizes_are_checked_on_the_host(device, components):
    crow, col, values = (torch.tensor(part, device=device) for part in components[:3])
    size, operators = components[3][-2:], torch.ops.aten_csr
    x = torch.ones(components[3], device=device)
    for call in (
        lambda: operators.to_dense(crow, col, values, size),
        lambda: operators.add(x, crow, col, values, size),
        lambda: operators.mm(crow, col, values, size, False, x.mT),
    ):
        with pytest.raises(RuntimeError):
            call()


@pytest.mark.parametrize(
    "dtypes", [(torch.int32, torch.int64), (torch.int16, torch.int16), (torch.float32,) * 2], ids=str
)
def test_index_dtypes_are_checked_on_the_host(device, dtypes):
    crow, col = (torch.tensor(part, dtype=dtype, device=device) for part, dtype in zip(([0, 1], [0]), dtypes))
    with pytest.raises(RuntimeError, match="int32"):
        torch.ops.aten_csr.to_dense(crow, col, torch.ones(1, device=device), (1, 1))


def test_a_tensor_whose_shape_disagrees_with_its_components(device):
    a = csr([0, 1], [0], [1.0], (2, 3), device=device)
    with torch_csr.enabled():
        for call in (a.to_dense, lambda: ones(a, 2, 3) + a, lambda: a @ ones(a, 3, 2)):
            with pytest.raises(RuntimeError):
                call()


@pytest.mark.parametrize("call", CALLS)
def test_row_pointers_are_checked_without_entries_too(call, index_dtype):
    a = csr([0, 4, 4], [], [], (2, 3), index_dtype=index_dtype)
    with torch_csr.enabled(), pytest.raises(RuntimeError, match=r"crow_indices\[1\] = 4"):
        CALLS[call](a)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc], ids=str)
def test_an_uninitialised_tensor_is_zero(device, layout):
    a = torch.empty(2, 3, layout=layout, device=device)
    parts(a)[0].fill_(-12345)
    zeros = torch.zeros(2, 3)
    with overridden():
        assert_equal(a.to_dense(), zeros)
        assert_equal(a.t().to_dense(), zeros.t())
        assert_equal(ones(a, 2, 3) + a, zeros + 1)
        assert_equal(a @ ones(a, 3, 3), zeros)
    batch = torch.empty(2, 2, 3, layout=layout, device=device)
    parts(batch)[0].fill_(-12345)
    item = batch[1]
    with overridden():
        assert_equal(item.to_dense(), zeros)


def assert_device_assertions(pairs):
    cases = [f"{call}:{fault}" for call, fault in pairs]
    process = run_python("from support.bad_indices import main; main()", *cases)
    assert process.returncode == 0, process.stderr
    with Cases() as case:
        for name, report in json.loads(process.stdout.splitlines()[-1]).items():
            with case(name):
                call = name.partition(":")[0]
                if call in SPARSE_CASES and SPARSE_CASES[call].syncs and "_indices[" in report["error"]:
                    continue  # An operation that waits for the device anyway may raise an ordinary error.
                # On a shared GPU an assertion is now and then printed, but reported as a launch failure.
                assert re.search("device-side assert|unspecified launch failure", report["error"]), report["error"]
                assert "torch_csr.validate" in report["printed"], report["printed"]


@pytest.mark.cuda
@pytest.mark.parametrize("quarter", range(4))
def test_cuda_asserts_in_each_call(quarter):
    """One fault for each call, since each case needs a new CUDA context."""
    pairs = [*zip(CALLS, itertools.cycle(FAULTS)), *((call, "huge_column") for call in COO_CALLS)]
    assert_device_assertions(pairs[quarter::4])


@pytest.mark.cuda
def test_cuda_asserts_in_tiles_of_several_rows():
    assert_device_assertions(("tall_to_dense", fault) for fault in FAULTS)


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("call", [call for call in CALLS if not call.startswith("enabled_")])
def test_cuda_asserts_on_every_fault(call):
    assert_device_assertions((call, fault) for fault in FAULTS)
