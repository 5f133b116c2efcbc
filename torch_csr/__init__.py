"""Fast, repeatable CSR operations for PyTorch."""

from . import _native  # noqa: F401
