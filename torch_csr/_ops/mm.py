"""The product of a sparse and a dense matrix.

Eager calls on one matrix are recorded by aten_csr/ops/product_node.cpp, and never reach the rules here.
"""

from typing import Any

import torch
from torch import Tensor

from .._core.operand import Operand, as_number, describe, is_sparse, plans_of, require_dense, unpack_matrix
from .._core.parts import Parts
from .._core.plans import Slots
from .._core.registration import Arguments, MappedCall, ops, register_autocast, register_fake, register_vmap
from .._core.rule import Rule, scale, scale_by_conjugate, sum_and_cast_to, sum_present
from .mm_reduce import mm_reduce
from .product import (
    define_prepared,
    factor_gradients,
    factor_tangents,
    fake_product,
    map_product,
    oriented,
    run_addmm,
    run_mm,
    save_factors,
)
from .sparse_mm import sparse_mm

_mm, _addmm, _addmm_out = ops.mm.default, ops.addmm.default, ops._addmm_out.default


def mm(a: Operand, b: Operand, /, *, reduce: str = "sum", out: Tensor | None = None, backend: str = "auto") -> Any:
    """`a @ b`, where one operand or both are sparse, under the rules of `torch.matmul`.

    Args:
        a: `[..., M, K]`, or a dense vector `[K]`.
        b: `[..., K, N]`, or a dense vector `[K]`.
        reduce: "sum", "mean", "amax" or "amin" of the stored entries' products. Without entries the result is 0.
        out: any view to write into.
        backend: "auto", "native" or "cusparse".

    Returns:
        Dense `[..., M, N]`, without the dimension that a vector lacks. If both operands are sparse, so is the result:
        canonical, and of the kind of `a`. That product takes no `reduce`, `out` or `backend`.

    Example:
        >>> a = torch.tensor([[1.0, 2.0], [0.0, 3.0]]).to_sparse_csr()
        >>> torch_csr.mm(a, torch.ones(2)), torch_csr.mm(a, torch.ones(2), reduce="amax")
        (tensor([3., 3.]), tensor([2., 3.]))
    """
    if is_sparse(b) and is_sparse(a):
        if reduce != "sum" or out is not None or backend not in ("auto", "native"):
            raise RuntimeError("mm: a product of two sparse matrices takes no reduce, out or backend")
        return sparse_mm(a, b)  # type: ignore[type-var]
    sparse, parts, dense, dense_first = _factors("mm", a, b)
    if reduce != "sum":
        if backend not in ("auto", "native"):
            raise RuntimeError(f'mm: reduce={reduce!r} needs backend "auto" or "native", but got {backend!r}')
        result = mm_reduce(sparse, parts, dense, dense_first, reduce)
        return result if out is None else _copy_to_out(result, out)
    crow, col, values, size, csc, _ = parts
    plans = _useful_plans(sparse, dense, dense_first)
    if out is None:
        return call_mm((crow, col, values, size, csc, dense, dense_first, backend), plans)
    require_dense("mm", "out", out)
    factor, schedule = oriented(crow, col, values, size, csc, dense_first, plans)
    _addmm_out(None, *factor, dense, dense_first, 0, 1, backend, out, schedule)
    return out


def addmm(
    c: Tensor,
    a: Operand,
    b: Operand,
    /,
    *,
    beta: complex = 1,
    alpha: complex = 1,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`beta * c + alpha * mm(a, b)` in one kernel.

    Args:
        c: dense, and broadcasts to `[..., M, N]`. With `beta=0` it is not read.
        a, b, out, backend: as for `mm`. `out` may be `c`.
        beta, alpha: numbers.

    Returns:
        Dense `[..., M, N]`.

    Example:
        >>> torch_csr.addmm(torch.ones(2), torch.eye(2).to_sparse_csr(), torch.tensor([1.0, 2.0]), alpha=10)
        tensor([11., 21.])
    """
    require_dense("addmm", "c", c)
    sparse, (crow, col, values, size, csc, _), dense, dense_first = _factors("addmm", a, b)
    plans = _useful_plans(sparse, dense, dense_first)
    rest = (dense, dense_first, as_number(beta), as_number(alpha), backend)
    if out is None:
        return call_addmm((c, crow, col, values, size, csc, *rest), plans)
    require_dense("addmm", "out", out)
    factor, schedule = oriented(crow, col, values, size, csc, dense_first, plans)
    _addmm_out(c, *factor, *rest, out, schedule)
    return out


def _factors(operation: str, a: Operand, b: Operand) -> tuple[Operand, Parts, Tensor, bool]:
    """The sparse factor, its parts, the dense factor, and whether that comes first."""
    dense_first = not is_sparse(a)
    sparse, dense = (b, a) if dense_first else (a, b)
    if not isinstance(dense, Tensor) or dense.layout != torch.strided or (dense_first and not is_sparse(b)):
        raise TypeError(
            f"{operation}: expected one sparse and one dense operand, but got {describe(a)} and {describe(b)}"
        )
    return sparse, unpack_matrix(operation, sparse), dense, dense_first


def _useful_plans(sparse: Operand, dense: Tensor, dense_first: bool) -> Slots:
    """The transpose helps only if the product or its gradient runs along the columns."""
    return plans_of(sparse, dense_first or (dense.requires_grad and torch.is_grad_enabled()))


def _copy_to_out(result: Tensor, out: Tensor) -> Tensor:
    require_dense("mm", "out", out)
    if out.device != result.device:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {result.device} and {out.device}")
    if out.dtype != result.dtype:
        raise RuntimeError(f"Expected out tensor to have dtype {result.dtype}, but got {out.dtype} instead")
    # A one-tensor cat is a copy that resizes `out` and refuses gradients as every out= does.
    return torch.cat([result], out=out)


class Mm(Rule):
    operator = _mm
    gradients = staticmethod(factor_gradients)

    @classmethod
    def compute(cls, *args: Any) -> Tensor:
        crow, col, values, size, csc, b, dense_first, backend, plans = args
        a, schedule = oriented(crow, col, values, size, csc, dense_first, plans)
        return run_mm(*a, b, dense_first, backend, schedule)

    @classmethod
    def save(cls, args: Arguments, needs: Arguments, result: Any) -> dict[str, Tensor]:
        return save_factors(args, needs)

    @staticmethod
    def tangent(args: Arguments, tangents: Arguments) -> Tensor:
        return sum_present(*factor_tangents(args, tangents))


_mm_prepared, call_mm = define_prepared(
    Mm,
    "_mm_prepared(Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, bool dense_first, "
    "str backend, Tensor?[] plans) -> Tensor",
)
register_fake(_mm, out=_addmm_out)(fake_product)
register_vmap(_mm, _mm_prepared, ops._mm_scheduled.default)(lambda call: (map_product(call), 0))
register_autocast(_mm, _mm_prepared, ops._mm_scheduled.default)


class Addmm(Rule):
    operator = _addmm

    @classmethod
    def compute(cls, *args: Any) -> Tensor:
        c, crow, col, values, size, csc, b, dense_first, beta, alpha, backend, plans = args
        a, schedule = oriented(crow, col, values, size, csc, dense_first, plans)
        return run_addmm(c, *a, b, dense_first, beta, alpha, backend, schedule)

    @classmethod
    def save(cls, args: Arguments, needs: Arguments, result: Any) -> dict[str, Tensor]:
        args.result_shape = result.shape
        return save_factors(args, needs)

    @staticmethod
    def gradients(args: Arguments, needs: Arguments, grad: Tensor) -> dict[str, Tensor]:
        grads = factor_gradients(args, needs, scale_by_conjugate(grad, args.alpha))
        if needs.c:
            grads["c"] = scale_by_conjugate(sum_and_cast_to(grad, args.c), args.beta)
        return grads

    @staticmethod
    def tangent(args: Arguments, tangents: Arguments) -> Tensor:
        of_c = None if tangents.c is None else (tangents.c * args.beta).expand(args.result_shape).contiguous()
        return sum_present(of_c, *(scale(term, args.alpha) for term in factor_tangents(args, tangents)))


_addmm_prepared, call_addmm = define_prepared(
    Addmm,
    "_addmm_prepared(Tensor c, Tensor crow, Tensor col, Tensor values, SymInt[2] size, bool csc, Tensor b, "
    "bool dense_first, Scalar beta, Scalar alpha, str backend, Tensor?[] plans) -> Tensor",
)
register_fake(_addmm)(lambda args: args.b.new_empty(args.c.expand_as(fake_product(args)).shape))
register_autocast(_addmm, _addmm_prepared, ops._addmm_scheduled.default)


@register_vmap(_addmm, _addmm_prepared, ops._addmm_scheduled.default)
def _addmm_vmap(call: MappedCall) -> tuple[Tensor, int]:
    if call.mapped == {"c"}:
        call.map("b")
    return map_product(call, c=2), 0
