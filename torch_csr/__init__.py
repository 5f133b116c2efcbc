"""Fast, repeatable CSR operations for PyTorch."""

from . import _native, nn  # noqa: F401
from ._dropin import disable, enable, enabled, is_enabled
from ._functional import add, addmm, from_dense, mm, sampled_mm, to_dense, transpose
from ._matrix import CSRMatrix

__all__ = [
    "CSRMatrix",
    "add",
    "addmm",
    "disable",
    "enable",
    "enabled",
    "from_dense",
    "is_enabled",
    "mm",
    "nn",
    "sampled_mm",
    "to_dense",
    "transpose",
]
