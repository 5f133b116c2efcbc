"""The product of two dense matrices, at the stored positions of a sparse one."""

from typing import Any

import torch
from torch import Tensor

from .._core.operand import Kind, plans_of, require_dense, unpack_matrix, with_values
from .._core.plans import schedule_in
from .._core.registration import Arguments, ops, register_autocast, register_fake, register_vmap
from .._core.rule import Rule, sum_and_cast_to, sum_present
from .._core.torch_private import check
from .product import define_prepared, multiply, run_sampled_mm

_sampled_mm = ops.sampled_mm.default


def sampled_mm(a: Kind, x: Tensor, y: Tensor) -> Kind:
    """`x @ y` at the stored positions of `a`.

    Args:
        a: sparse `[..., M, N]`. Its values are not read.
        x: dense `[..., M, K]`.
        y: dense `[..., K, N]`.

    Returns:
        Sparse `[..., M, N]`, of the kind of `a` and on its pattern.

    Example:
        >>> x = torch.tensor([[1.0], [2.0]])
        >>> torch_csr.sampled_mm(torch.eye(2).to_sparse_csr(), x, x.T).values()
        tensor([1., 4.])
    """
    require_dense("sampled_mm", "x", x)
    require_dense("sampled_mm", "y", y)
    parts = unpack_matrix("sampled_mm", a)
    plans = plans_of(a, y.requires_grad and torch.is_grad_enabled())
    values = call_sampled_mm((parts.crow, parts.col, parts.size, parts.csc, x, y), plans)
    if parts.values.dim() > parts.col.dim():
        values = values.expand(torch.broadcast_shapes(values.shape, parts.values.shape))
    return with_values(a, parts, values)


class SampledMm(Rule):
    operator = _sampled_mm
    saves = ("crow", "col", "x", "y")

    @classmethod
    def compute(cls, *args: Any) -> Tensor:
        return run_sampled_mm(*args[:-1], schedule_in(args[-1]))

    @staticmethod
    def gradients(args: Arguments, needs: Arguments, grad: Tensor) -> dict[str, Tensor]:
        grads = {}
        if needs.x:
            grads["x"] = sum_and_cast_to(multiply(args, grad, args.y.mH, False), args.x)
        if needs.y:
            of_y = multiply(args, grad, args.x.conj(), False, transposed=True)
            grads["y"] = sum_and_cast_to(of_y.transpose(-1, -2), args.y)
        return grads

    @staticmethod
    def tangent(args: Arguments, tangents: Arguments) -> Tensor:
        pattern = (args.crow, args.col, args.size, args.csc)
        return sum_present(
            None if tangents.x is None else _sampled_mm(*pattern, tangents.x, args.y),
            None if tangents.y is None else _sampled_mm(*pattern, args.x, tangents.y),
        )


_prepared, call_sampled_mm = define_prepared(
    SampledMm,
    "_sampled_mm_prepared(Tensor crow, Tensor col, SymInt[2] size, bool csc, Tensor x, Tensor y, Tensor?[] plans) "
    "-> Tensor",
)
register_vmap(_sampled_mm, _prepared, ops._sampled_mm_scheduled.default)(
    lambda call: (call.as_batch(crow=1, col=1, x=2, y=2), 0)
)
register_autocast(_sampled_mm, _prepared, ops._sampled_mm_scheduled.default)


@register_fake(_sampled_mm)
def _sampled_mm_fake(args: Arguments) -> Tensor:
    x, y, size = args.x, args.y, args.size
    mismatch = lambda: f"sampled_mm: {tuple(x.shape)} @ {tuple(y.shape)} does not give the sparse shape {tuple(size)}"
    check(min(x.dim(), y.dim()) >= 2, mismatch)
    for found, expected in ((x.shape[-2], size[0]), (x.shape[-1], y.shape[-2]), (y.shape[-1], size[1])):
        check(found == expected, mismatch)
    return x.new_empty((*torch.broadcast_shapes(args.col.shape[:-1], x.shape[:-2], y.shape[:-2]), args.col.shape[-1]))
