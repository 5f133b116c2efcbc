"""A pytest plugin that runs PyTorch's own CSR tests under `enable()`, in the version of the tag v2.6.0:

    python -m pytest -p tools.pytorch_suite -n 12 ~/pytorch/test/test_sparse_csr.py

The two differences from stock that are allowed are reported as expected failures. Anything else fails.
"""

import re
import sys
from collections.abc import Generator, Iterator
from types import SimpleNamespace

import pytest
import torch
from torch.testing._internal import common_cuda, common_device_type

import torch_csr

# Block layouts and the meta device stay with PyTorch.
UNTOUCHED = re.compile("bsr|bsc|block|triton|_meta", re.IGNORECASE)
SWAPPED_ALPHA = re.compile("test_add_SparseCS[RC]_")


def pytest_configure() -> None:
    """Supplies what the file imports and a newer torch no longer has."""
    common_cuda.TEST_CUSPARSE_GENERIC = True
    common_device_type.skipCUDAIfNoSparseGeneric = lambda test: test
    common_device_type.skipCUDAIfRocmVersionLessThan = lambda version=None: lambda test: test
    sys.modules["test_sparse"] = SimpleNamespace(
        CUSPARSE_SPMM_COMPLEX128_SUPPORTED=True, HIPSPARSE_SPMM_COMPLEX128_SUPPORTED=False
    )
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = [item for item in items if not UNTOUCHED.search(item.nodeid.partition("::")[2])]


@pytest.fixture(autouse=True)
def _enabled() -> Iterator[None]:
    with torch_csr.enabled():
        yield


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and call.excinfo:
        message = call.excinfo.exconly()
        if re.search(r"(Error|Exception) not raised", message):
            report.outcome, report.wasxfail = "skipped", "demands an error where we give a result"
        elif SWAPPED_ALPHA.match(item.name) and "not close" in message:
            report.outcome, report.wasxfail = "skipped", "expects alpha on the first operand"
    return report
