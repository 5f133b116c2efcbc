"""CSRMatrix: a CSR matrix made of plain tensors, which torch.compile, torch.func and optimizers can handle."""

import copy
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ._core.entries import coordinates, reorder
from ._core.operand import Operand, as_size, is_sparse, require_dense, unpack
from ._core.parts import Parts
from ._core.pattern import Pattern, may_cache
from ._core.registration import ops
from ._core.sparse_tensor import to_torch
from ._core.torch_private import (
    TorchFunction,
    is_tracing,
    loads_without_data,
    pytree,
    transforms_active,
    without_wrapper,
)
from ._methods import TensorMethods
from ._ops.convert import to_dense
from ._ops.elementwise import would_be_dense
from ._ops.mm import mm
from ._ops.slicing import getitem
from ._ops.transpose import recompress
from ._ops.validate import validate
from ._torch_functions import FUNCTIONS, add, sub

FORMAT_VERSION = 1

_csr_mm = without_wrapper(ops._csr_mm.default)


class CSRMatrix(TensorMethods):
    """An immutable CSR pattern with dense `values`: [nnz], or [..., nnz] for a batch on one pattern.

    It is spelled like a tensor, in which an absent entry is a zero.

    Args:
        a: a torch CSR tensor `[M, N]`, whose arrays it shares; a CSC tensor, which it converts; or a CSRMatrix.
        check: validates the indices, which waits for the device once.

    Example:
        >>> m = torch_csr.CSRMatrix(torch.eye(2).to_sparse_csr())
        >>> m.with_values(torch.tensor([2.0, 3.0])) @ torch.ones(2)
        tensor([2., 3.])
    """

    __module__ = "torch_csr"  # Pickles hold the public name.
    __iter__ = None
    __array_ufunc__ = None

    _pattern: Pattern
    _values: Tensor

    def __init__(self, a: Operand, *, check: bool = True) -> None:
        if isinstance(a, CSRMatrix):
            self._pattern, self._values = a._pattern, a._values
        else:
            parts = unpack(a)
            if a.dim() != 2:
                raise ValueError(
                    f"CSRMatrix: expected one matrix without batch or dense dimensions, but got {tuple(a.shape)}. "
                    "For a batch on one pattern, give with_values a tensor of shape [..., nnz]"
                )
            if parts.csc:
                if check:
                    _validate(a)
                parts, check = recompress(parts), False
            # torch.compile refuses views of a sparse tensor.
            self._pattern, self._values = Pattern(parts.crow.detach(), parts.col.detach(), parts.size), parts.values
        if check:
            _validate(self)

    @staticmethod
    def from_parts(
        crow: Tensor, col: Tensor, values: Tensor, shape: Sequence[int], *, check: bool = True
    ) -> "CSRMatrix":
        """The matrix with these arrays. `shape` is (rows, columns), with or without the batch sizes of `values`."""
        pattern = _pattern_from(crow, col, shape)
        matrix = on_pattern(pattern, _checked_values(pattern, values))
        if len(shape) > 2 and tuple(shape[:-2]) != tuple(values.shape[:-1]):
            raise ValueError(f"CSRMatrix: values of shape {tuple(values.shape)} do not fit the shape {tuple(shape)}")
        if check:
            _validate(matrix)
        return matrix

    def values(self) -> Tensor:
        """The entries, `[..., nnz]`."""
        return self._values

    def crow_indices(self) -> Tensor:
        """Where each row's entries start, `[M + 1]`."""
        return self._pattern.crow

    def col_indices(self) -> Tensor:
        """Each entry's column, `[nnz]`."""
        return self._pattern.col

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._values.shape[:-1], *self._pattern.size))

    @property
    def dtype(self) -> torch.dtype:
        return self._values.dtype

    @property
    def device(self) -> torch.device:
        return self._values.device

    @property
    def nnz(self) -> int:
        """The number of entries in the pattern."""
        return self._pattern.col.shape[0]

    @property
    def T(self) -> "CSRMatrix":
        """The transpose of each matrix. Its pattern is computed once; its values are a reordered copy."""
        pattern, order = self._pattern.transposed()
        return on_pattern(pattern, reorder(self._values, order))

    mT = T

    @property
    def ndim(self) -> int:
        return self._values.dim() + 1

    @property
    def is_cuda(self) -> bool:
        return self._values.is_cuda

    @property
    def is_meta(self) -> bool:
        return self._values.is_meta

    @property
    def requires_grad(self) -> bool:
        return self._values.requires_grad

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        """The number of elements of the dense form."""
        return self.shape.numel()

    def is_floating_point(self) -> bool:
        return self._values.is_floating_point()

    def is_complex(self) -> bool:
        return self._values.is_complex()

    def t(self) -> "CSRMatrix":
        return self.T

    def transpose(self, dim0: int, dim1: int) -> "CSRMatrix":
        """Swaps the rows with the columns, or two batch dimensions."""
        ndim = self.ndim
        if not (-ndim <= dim0 < ndim and -ndim <= dim1 < ndim):
            raise IndexError(f"transpose: dimensions {dim0} and {dim1} are out of range for {ndim} dimensions")
        low, high = sorted((dim0 % ndim, dim1 % ndim))
        if low == high or low >= ndim - 2:
            return self if low == high else self.T
        if high >= ndim - 2:
            raise RuntimeError("transpose: a batch dimension cannot become rows or columns. Call to_dense() first")
        return on_pattern(self._pattern, self._values.transpose(low, high))

    def clone(self) -> "CSRMatrix":
        """A copy of the values, on the same pattern."""
        return on_pattern(self._pattern, self._values.clone())

    def detach(self) -> "CSRMatrix":
        return on_pattern(self._pattern, self._values.detach())

    def requires_grad_(self, requires_grad: bool = True) -> "CSRMatrix":
        self._values.requires_grad_(requires_grad)
        return self

    def copy_(self, other: Operand) -> "CSRMatrix":
        """Becomes a copy of `other`, in its own dtype and on its own device. `Module.load_state_dict` calls this."""
        source = CSRMatrix(other, check=False).to(self.device)
        if source.shape != self.shape:
            raise RuntimeError(f"copy_: a matrix of shape {tuple(source.shape)} does not fit {tuple(self.shape)}")
        indices = ((source.crow_indices(), self.crow_indices()), (source.col_indices(), self.col_indices()))
        if source._pattern is self._pattern or all(torch.equal(*pair) for pair in indices):
            self._values.copy_(source._values)
        else:  # Other matrices may share the old pattern and values.
            source = source.to(self.dtype, copy=True)
            self._pattern, self._values = source._pattern, source._values
        return self

    def cpu(self) -> "CSRMatrix":
        return self.to("cpu")

    def cuda(self, device: torch.device | int | str | None = None, non_blocking: bool = False) -> "CSRMatrix":
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)

    def with_values(self, v: Tensor) -> "CSRMatrix":
        """The same pattern, and its plans, with the values `v` [..., nnz]."""
        return on_pattern(self._pattern, _checked_values(self._pattern, v))

    def prepare(self, *, optimize: bool = False) -> "CSRMatrix":
        """Builds the plans now, for compiled code and CUDA graphs, which cannot keep them. Returns `self`.

        Args:
            optimize: also looks for an order of the rows in which neighbours share columns, and keeps it if it finds
                one. That waits for the device, and speeds up repeated products and attention on large graphs.
                Rows and columns keep their numbers.
        """
        if not torch.compiler.is_compiling():
            with torch.inference_mode(False):
                if optimize and may_cache(self.col_indices()):
                    validate(self)
                self._pattern.optimize() if optimize else self._pattern.plans()
        return self

    def to(self, *args: Any, **kwargs: Any) -> "CSRMatrix":
        """As `Tensor.to`. A dtype applies to the values alone."""
        values, pattern = self._values.to(*args, **kwargs), self._pattern
        if values.device != pattern.col.device or kwargs.get("copy"):
            options = {"device": values.device, "non_blocking": kwargs.get("non_blocking", False), "copy": True}
            pattern = Pattern(pattern.crow.to(**options), pattern.col.to(**options), pattern.size)
            if self._pattern.is_known_canonical():
                pattern.mark_canonical()
        return on_pattern(pattern, values)

    def to_dense(self) -> Tensor:
        """The dense form, `[..., M, N]`."""
        return to_dense(self)

    def to_torch(self) -> Tensor:
        """A torch CSR tensor with a copy of the indices. It shares the values, which gradients reach through it."""
        return to_torch(self._as_parts().with_own_pattern())

    to_sparse_csr = to_torch

    def to_sparse_csc(self) -> Tensor:
        return to_torch(recompress(self._as_parts()))

    def to_sparse_coo(self) -> Tensor:
        """An uncoalesced COO tensor of the stored entries."""
        row, col = coordinates(self.crow_indices(), self.col_indices(), csc=False)
        ranges = (torch.arange(size, device=self.device) for size in self._values.shape)
        *items, entry = (each.flatten() for each in torch.meshgrid(*ranges, indexing="ij"))
        indices = torch.stack([*items, row[entry], col[entry]])
        return torch.sparse_coo_tensor(indices, self._values.flatten(), self.shape, check_invariants=False)

    to_sparse = to_sparse_coo

    def __matmul__(self, other: Operand) -> Any:
        pattern = self._pattern
        # A small product spends more time in Python than in its kernel, so one that needs no plan goes straight there.
        if (
            type(other) is Tensor
            and not (torch.compiler.is_compiling() or is_tracing() or transforms_active())
            and not (other.requires_grad or pattern.has_row_order)
            and other.layout is torch.strided
            and 0 < other.ndim < 3
            and other.shape[0] == pattern.size[1]
        ):
            return _csr_mm(pattern.crow, pattern.col, self._values, other)
        return mm(self, other)

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return mm(other, self)

    def add(self, other: Operand, *, alpha: complex = 1) -> Any:
        """`self + alpha * other`: sparse if `other` is, and else dense."""
        return add(self, other, alpha=alpha)

    def sub(self, other: Operand, *, alpha: complex = 1) -> Any:
        return sub(self, other, alpha=alpha)

    def __add__(self, other: Operand) -> Any:
        return add(self, other)

    def __radd__(self, other: Operand) -> Any:
        return add(*_as_matrices((other, self)))

    def __sub__(self, other: Operand) -> Any:
        return sub(self, other)

    def __rsub__(self, other: Operand) -> Any:
        return sub(*_as_matrices((other, self)))

    def __rtruediv__(self, other: Any) -> Any:
        raise RuntimeError(would_be_dense("Dividing by a sparse matrix"))

    def __eq__(self, other: Any) -> Any:
        """With a number or a tensor it compares the elements. Two matrices are equal only if they are one object."""
        return self.eq(other) if isinstance(other, (Number, Tensor)) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return self.ne(other) if isinstance(other, (Number, Tensor)) else NotImplemented

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        """One index selects rows of each matrix, and keeps the row dimension. A tuple works as if dense."""
        return getitem(self, rows)

    @TorchFunction  # type: ignore[arg-type]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, options = f"{func.__name__}", dict(kwargs or {})  # Formatting makes the name a constant for Dynamo.
        if options.pop("out", None) is not None:
            raise TypeError(f"{name} of a CSRMatrix takes no out=. Use the result, or torch_csr.mm or torch_csr.add")
        if "input" in options:
            args = (options.pop("input"), *args)
        if name in FUNCTIONS:
            return FUNCTIONS[name](*_as_matrices(args), **options)
        if args and is_sparse(args[0]) and not name.startswith("_") and hasattr(CSRMatrix, name):
            return getattr(CSRMatrix, name)(*_as_matrices(args), **options)
        raise TypeError(
            f"{name} has no sparse form, so it does not take a CSRMatrix. Call to_dense() first, "
            "or change the stored entries alone with m.with_values(f(m.values()))"
        )

    def __repr__(self) -> str:
        values, col = self._values, self._pattern.col
        if not isinstance(values, Tensor) or not isinstance(col, Tensor):  # A pytree may hold any leaves.
            return f"CSRMatrix(shape={self._pattern.size}, values={values!r})"
        density = self.nnz / max(self._pattern.size[0] * self._pattern.size[1], 1)
        return (
            f"CSRMatrix(shape={tuple(self.shape)}, nnz={self.nnz}, density={float(density) * 100:.3g}%, "
            f"dtype={self.dtype}, index_dtype={col.dtype}, device='{self.device}'"
            f"{', requires_grad=True' if values.requires_grad else ''})"
        )

    def __copy__(self) -> "CSRMatrix":
        return on_pattern(self._pattern, self._values)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CSRMatrix":
        return on_pattern(copy.deepcopy(self._pattern, memo), copy.deepcopy(self._values, memo))

    def __getstate__(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "crow_indices": self._pattern.crow,
            "col_indices": self._pattern.col,
            "values": self._values,
            "shape": self._pattern.size,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != FORMAT_VERSION:
            raise ValueError(
                f"this CSRMatrix was saved in format {state.get('format_version')}, "
                f"but this release of torch_csr reads format {FORMAT_VERSION}"
            )
        if missing := {"crow_indices", "col_indices", "values", "shape"} - state.keys():
            raise ValueError(f"this stored CSRMatrix lacks {', '.join(sorted(missing))}")
        self._pattern = _pattern_from(state["crow_indices"], state["col_indices"], state["shape"])
        self._values = _checked_values(self._pattern, state["values"])
        if not loads_without_data():
            _validate(self)

    # The names by which pytree paths reach the indices.
    _crow = property(crow_indices)
    _col = property(col_indices)

    def _as_parts(self) -> Parts:
        pattern = self._pattern
        return Parts(pattern.crow, pattern.col, self._values, pattern.size)

    def _from_result(self, parts: Parts, canonical: bool = False) -> "CSRMatrix":
        pattern = Pattern(parts.crow, parts.col, parts.size)
        if canonical:
            pattern.mark_canonical()
        return on_pattern(pattern, parts.values)


def on_pattern(pattern: Pattern, values: Tensor) -> CSRMatrix:
    matrix = object.__new__(CSRMatrix)
    matrix._pattern, matrix._values = pattern, values
    return matrix


def _validate(a: Operand) -> None:
    # While tracing there is nothing to look at; the kernels check each index that they use.
    if not torch.compiler.is_compiling() and a.device.type != "meta":
        validate(a)
        if isinstance(a, CSRMatrix) and a.device.type == "cuda":  # Later calls may not sync to find out.
            a._pattern.is_known_canonical(may_sync=True)


def _pattern_from(crow: Tensor, col: Tensor, shape: Sequence[int]) -> Pattern:
    for name, indices in (("crow", crow), ("col", col)):
        require_dense("CSRMatrix", name, indices)
        if indices.dim() != 1:
            raise ValueError(f"CSRMatrix: {name} must have one dimension, but has shape {tuple(indices.shape)}")
    if crow.dtype not in (torch.int32, torch.int64) or col.dtype != crow.dtype:
        raise TypeError(f"CSRMatrix: crow and col must both be int32 or int64, but are {crow.dtype} and {col.dtype}")
    _require_one_device(crow, col)
    if len(shape) < 2 or shape[-2] < 0 or shape[-1] < 0:
        raise ValueError(f"CSRMatrix: shape must end in two sizes that are not negative, but is {tuple(shape)}")
    rows, cols = as_size(shape[-2]), as_size(shape[-1])
    if crow.shape[0] != rows + 1:
        raise ValueError(f"CSRMatrix: crow must have {rows + 1} elements for {rows} rows, but has {crow.shape[0]}")
    return Pattern(crow, col, (rows, cols))


def _checked_values(pattern: Pattern, values: Tensor) -> Tensor:
    require_dense("CSRMatrix", "values", values)
    nnz = pattern.col.shape[0]
    if values.dim() == 0 or values.shape[-1] != nnz:
        raise ValueError(f"CSRMatrix: values must have shape [..., {nnz}], but have shape {tuple(values.shape)}")
    _require_one_device(pattern.col, values)
    return values


def _require_one_device(first: Tensor, second: Tensor) -> None:
    if first.device != second.device:
        raise RuntimeError(
            f"CSRMatrix: Expected all tensors to be on the same device, but found {first.device} and {second.device}"
        )


def _as_matrices(operands: Sequence[Any]) -> Sequence[Any]:
    """Beside a CSRMatrix, a torch sparse tensor counts as one too, so that the result is one."""
    return [CSRMatrix(x, check=False) if isinstance(x, Tensor) and is_sparse(x) else x for x in operands]


def _flatten(m: CSRMatrix) -> tuple[list[Any], tuple[int, int]]:
    return [m._pattern.crow, m._pattern.col, m._values], m._pattern.size


def _flatten_with_keys(m: CSRMatrix) -> tuple[list[tuple[Any, Any]], tuple[int, int]]:
    leaves, size = _flatten(m)
    return list(zip(map(pytree.GetAttrKey, ("_crow", "_col", "_values")), leaves)), size


def _unflatten(leaves: Any, size: tuple[int, int]) -> CSRMatrix:
    crow, col, values = leaves
    return on_pattern(Pattern(crow, col, size), values)


pytree.register_pytree_node(
    CSRMatrix,
    _flatten,
    _unflatten,
    serialized_type_name="torch_csr.CSRMatrix",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([CSRMatrix])
