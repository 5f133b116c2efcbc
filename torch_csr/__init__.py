"""Fast, repeatable CSR operations for PyTorch."""

from . import _native, nn  # noqa: F401
from ._functional import add, addmm, from_dense, mm, sampled_mm, to_dense, transpose
from ._matrix import CSRMatrix

__all__ = [
    "CSRMatrix",
    "add",
    "addmm",
    "from_dense",
    "mm",
    "nn",
    "sampled_mm",
    "to_dense",
    "transpose",
]
