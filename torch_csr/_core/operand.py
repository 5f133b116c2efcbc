"""What operations ask of a sparse operand, be it a torch CSR or CSC tensor or a CSRMatrix."""

import operator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import torch
from torch import Tensor

from .parts import Parts
from .pattern import Pattern
from .plans import Slots
from .sparse_tensor import from_torch, to_torch
from .torch_private import disable_transforms, transforms_active

if TYPE_CHECKING:
    from .._matrix import CSRMatrix

Operand: TypeAlias = Union[Tensor, "CSRMatrix"]
Kind = TypeVar("Kind", Tensor, "CSRMatrix")


def is_sparse(operand: object) -> bool:
    return operand.layout != torch.strided if isinstance(operand, Tensor) else hasattr(operand, "_as_parts")


def describe(operand: object) -> str:
    return f"a tensor of layout {operand.layout}" if isinstance(operand, Tensor) else type(operand).__name__


def require_dense(operation: str, name: str, operand: object) -> None:
    if not isinstance(operand, Tensor) or operand.layout != torch.strided:
        raise TypeError(f"{operation}: {name} must be a dense tensor, but got {describe(operand)}")


def as_size(size: Any) -> Any:
    """One size of a shape, which users often have as a tensor: `index.max() + 1`."""
    return size if isinstance(size, (int, torch.SymInt)) else operator.index(size)


def as_number(number: Any) -> Any:
    """Dense operators take NumPy scalars and constant 0-d tensors for numbers. The dispatcher refuses them."""
    if isinstance(number, (int, float, complex)):
        return number
    is_scalar = getattr(number, "shape", None) == () and not getattr(number, "requires_grad", False)
    return number.item() if is_scalar else number


def unpack(a: Operand) -> Parts:
    if not isinstance(a, Tensor):
        if hasattr(a, "_as_parts"):
            return a._as_parts()
    elif a.layout in (torch.sparse_csr, torch.sparse_csc):
        if not transforms_active():
            return from_torch(a)
        # torch.func cannot wrap a sparse tensor, so to it this one is a constant.
        with disable_transforms():
            return from_torch(a)
    raise TypeError(f"expected a sparse CSR or CSC tensor or a CSRMatrix, but got {describe(a)}")


def unpack_matrix(operation: str, a: Operand) -> Parts:
    parts = unpack(a)
    if parts.dense_dim:
        raise RuntimeError(f"{operation}: the sparse operand must have no dense dimensions, but has {parts.dense_dim}")
    return parts


def plans_of(a: Operand, along_columns: bool = True) -> Slots:
    """The plans that a CSRMatrix has for work along its rows, or `along_columns` too. A torch tensor has none."""
    return () if isinstance(a, Tensor) else a._pattern.plans(along_columns)


def has_plans(a: Operand) -> bool:
    """For work that gains from a plan, but too little to build one."""
    return not isinstance(a, Tensor) and len(a._pattern._slots) > 0


def is_known_canonical(a: Operand, parts: Parts) -> bool:
    """Whether the columns are sorted and distinct, as far as that can be told without a sync."""
    if not isinstance(a, Tensor):
        return a._pattern.is_known_canonical()
    return parts.col.is_cpu and Pattern(parts.crow, parts.col, parts.size).is_known_canonical()


def share_pattern(a: Operand, b: Operand) -> bool:
    return not isinstance(a, Tensor) and not isinstance(b, Tensor) and a._pattern is b._pattern


def with_values(a: Kind, parts: Parts, values: Tensor) -> Kind:
    """`values` on the pattern of `a`, whose parts are `parts`. A CSRMatrix shares the pattern; a tensor gets a copy."""
    return to_torch(parts.with_values(values).with_own_pattern()) if isinstance(a, Tensor) else a.with_values(values)


def with_saved_values(a: Kind, parts: Parts, values: Tensor) -> Kind:
    """For `values` that their own derivative may read. It would not notice a change to a torch tensor on them."""
    return with_values(a, parts, values.clone() if isinstance(a, Tensor) and values.requires_grad else values)


def rebuild(like: Kind, parts: Parts, *, canonical: bool = False) -> Kind:
    """`parts`, which have a new pattern, as the kind of object that `like` is. `canonical` vouches for its columns."""
    return to_torch(parts) if isinstance(like, Tensor) else like._from_result(parts, canonical)
