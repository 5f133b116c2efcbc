"""`x @ (base + sparse).T + bias`, the function behind the layers, by sparse or dense kernels as the sizes suggest."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._core.pattern import Pattern
from .._core.registration import cast_for_autocast, ops
from .._core.torch_private import hidden_from_checkpointing, inside_ddp_forward, is_exporting, is_transformed
from .._ops.mm import call_addmm, call_mm

_to_dense, _add, _gather = ops.to_dense.default, ops.add.default, ops._gather.default

# A cost model chooses the path. Its unit is the time that a sparse kernel spends on one entry for one token.
# The constants are integers, because torch.compile with dynamic shapes would trace twice for a float.

# The sparse path transposes the input and the output. This is the cost for each feature and token.
FEATURE_COST = {"cuda": 20, "cpu": 0}
# Writing the dense weight or its gradient costs this much for each element, and for each entry on top.
DENSIFY_COST, SCATTER_COST = 5, 12
# The dense path launches more kernels, at this fixed cost.
LAUNCH_COST = {"cuda": 80_000_000, "cpu": 1_000_000}
# Computing the weight gradient in two halves needs more launches, and costs this multiple of `LAUNCH_COST`.
HALVES_LAUNCHES = 20
# A dense product costs this much for a thousand elements and one token. On many tokens it wins above that density in ‰.
DENSE_COST = {"cuda half": 10, "cuda": 80, "cpu": 150}


def linear(x: Tensor, pattern: Pattern, values: Tensor, base: Tensor | None, bias: Tensor | None) -> Tensor:
    rows, cols = pattern.size
    crow, col = pattern.crow, pattern.col
    tracing = torch.jit.is_tracing()  # Its sizes are tensors, and one path must serve any number of tokens.
    if not tracing and (x.dim() == 0 or x.shape[-1] != cols):
        raise RuntimeError(f"expected an input of shape [..., {cols}], but got {tuple(x.shape)}")
    if torch.is_grad_enabled() and not torch.compiler.is_compiling() and inside_ddp_forward():
        # DDP rewrites all buffers before each forward pass, so autograd would refuse those that an earlier one saved.
        with hidden_from_checkpointing():
            crow, col = crow.clone(), col.clone()
    # With a base, the dense product is paid for on either path.
    if (
        not tracing
        and _dense_is_faster(x, col.shape[0], pattern.size, with_product=base is None)
        and not is_transformed()
    ):
        tensors: Any = (x, values, base, bias)
        if torch.is_autocast_enabled(x.device.type):
            tensors = [cast_for_autocast(tensor, x.device.type) for tensor in tensors]
        if is_exporting():  # An exported program would lose the backward of a Function.
            x, values, base, bias = tensors
            return F.linear(x, _dense_weight(values, base, crow, col, pattern.size), bias)
        return _Densified.apply(*tensors, crow, col, pattern.size)

    addend = bias if base is None else F.linear(x, base, bias)
    plans = pattern.plans() if x.requires_grad and torch.is_grad_enabled() else ()
    product = (crow, col, values, (cols, rows), True, x, True)
    if addend is None:
        return call_mm((*product, "auto"), plans)
    return call_addmm((addend, *product, 1, 1, "auto"), plans)


def _dense_is_faster(x: Tensor, nnz: int, size: tuple[int, int], launches: int = 1, *, with_product: bool) -> bool:
    # An exported program must take one path for any number of tokens.
    if nnz == 0 or (is_exporting() and _is_symbolic(x.numel())):
        return False
    device, elements, tokens = "cuda" if x.is_cuda else "cpu", size[0] * size[1], x.numel() // size[1]
    sparse = tokens * (nnz + (size[0] + size[1]) * FEATURE_COST[device])
    saving = sparse - elements * DENSIFY_COST - nnz * SCATTER_COST - launches * LAUNCH_COST[device]
    return saving > 0 and (not with_product or 1000 * saving > tokens * elements * DENSE_COST[_precision(x, device)])


def _is_symbolic(number: int) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def _precision(x: Tensor, device: str) -> str:
    if device == "cpu" or x.dtype == torch.float64:
        return device
    if x.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled("cuda"):
        return "cuda half"
    return "cuda"


def _dense_weight(values: Tensor, base: Tensor | None, crow: Tensor, col: Tensor, size: tuple[int, int]) -> Tensor:
    return _to_dense(crow, col, values, size) if base is None else _add(base, crow, col, values, size)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


class _Densified(torch.autograd.Function):
    """The dense weight lives only during a product: the backward pass makes it again instead of keeping it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, base: Any, bias: Any, crow: Tensor, col: Tensor, size: Any
    ) -> Tensor:
        # As in a dense layer, the input and the weight are each kept only for the other's gradient.
        needs = ctx.needs_input_grad
        weight = (values, base) if needs[0] else (None, None)
        ctx.save_for_backward(x if needs[1] or needs[2] else None, *weight, crow, col)
        ctx.size = size
        y = F.linear(x, _dense_weight(values, base, crow, col, size), bias)
        # Autograd would forbid changing a view in place, as ReLU(inplace=True) does.
        return y if x.dim() == 2 else y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, values, base, crow, col = ctx.saved_tensors
        needs, size = ctx.needs_input_grad, ctx.size
        grad = grad.to_dense() if grad.is_sparse else grad.contiguous()
        tokens: Any = None if x is None else _as_rows(x).conj()
        grads = _as_rows(grad)
        # The input's gradient takes a whole dense matrix, so beside it halves would save no memory.
        of_values = _gradient_of_values(grads, tokens, crow, col, size, in_halves=not needs[0]) if needs[1] else None
        of_x = grad @ _dense_weight(values, base, crow, col, size).conj() if needs[0] else None
        of_base = grads.t() @ tokens if needs[2] else None
        of_bias = grads.sum(0) if needs[3] else None
        return of_x, of_values, of_base, of_bias, None, None, None


def _gradient_of_values(
    grads: Tensor, tokens: Tensor, crow: Tensor, col: Tensor, size: tuple[int, int], in_halves: bool
) -> Tensor:
    """`grads.T @ tokens` at the stored positions. With `in_halves`, that product is never held whole."""
    (rows, cols), nnz, outputs = size, col.shape[0], grads.t()
    if not _dense_is_faster(tokens, nnz, size, HALVES_LAUNCHES if in_halves else 1, with_product=True):
        return ops.sampled_mm.default(crow, col, size, False, outputs, tokens)
    # cuBLAS is fastest on aligned operands.
    cut = rows // 2 if rows < 256 else rows // 256 * 128
    if not in_halves or cut == 0:
        return _gather(crow, col, size, False, 0, outputs @ tokens)
    # Only the device knows where the lower half's entries begin. So each gather reads all entries, with those of the
    # other half counted into its row at the cut, and `where` keeps the right ones.
    upper = _gather(torch.cat([crow[:cut], crow[-1:]]), col, (cut, cols), False, 0, outputs[:cut] @ tokens)
    lower = _gather(torch.cat([crow[:1], crow[cut + 1 :]]), col, (rows - cut, cols), False, 0, outputs[cut:] @ tokens)
    return torch.where(torch.arange(nnz, device=col.device) < crow[cut], upper, lower)
