"""Attention over the stored entries of a pattern: the public functions, which check and broadcast their operands."""

import math

import torch
from torch import Tensor

from .._core.entries import reorder
from .._core.operand import Operand, as_number, plans_of, require_dense, unpack_matrix
from .._core.plans import Transpose
from .._core.registration import cast_for_autocast
from .attention_fused import can_fuse, fused_attention
from .broadcast import FLOATS
from .composed_attention import Attention, composed_attention


def attention(
    a: Operand,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`scaled_dot_product_attention` in which row `i` attends to the columns that row `i` of `a` stores.

    Args:
        a: sparse `[M, N]`. Its values are not read, and each duplicate counts alone.
        q: dense `[..., M, D]`.
        k: dense `[..., N, D]`.
        v: dense `[..., N, E]`.
        scale: multiplies the dot products. By default it is `1 / sqrt(D)`.
        bias: dense `[..., nnz]`, in the order of the values of `a`. It is added to the scores, and -inf masks an entry.
        dropout_p: the share of the weights to drop. Pass 0 to evaluate.

    Returns:
        Dense `[..., M, E]`. A row without entries, or with all of them masked, is zero.

    Example:
        >>> a, x = torch.ones(2, 2).tril().to_sparse_csr(), torch.ones(2, 4)
        >>> torch_csr.attention(a, x, x, torch.tensor([[1.0], [3.0]]))
        tensor([[1.],
                [2.]])
    """
    shapes = {"q": (q, "MD"), "k": (k, "ND"), "v": (v, "NE")}
    return _checked_call("attention", a, shapes, bias, scale, dropout_p)


def additive_attention(
    a: Operand,
    target: Tensor,
    source: Tensor,
    v: Tensor,
    *,
    weight: Tensor | None = None,
    negative_slope: float = 0.2,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`attention` with the scores of GAT, or with `weight` those of GATv2.

    Entry `(i, j)` scores `leaky_relu(target[..., i] + source[..., j])`, or with `weight`
    `(weight * leaky_relu(target[..., i, :] + source[..., j, :])).sum(-1)`.

    Args:
        a, v, bias, dropout_p: as for `attention`.
        target: dense `[..., M]`, or with `weight` `[..., M, D]`.
        source: dense `[..., N]`, or with `weight` `[..., N, D]`.
        weight: dense `[..., D]`.
        negative_slope: that of `leaky_relu`.

    Returns:
        Dense `[..., M, E]`. A row without entries, or with all of them masked, is zero.

    Example:
        >>> a, x = torch.ones(2, 2).tril().to_sparse_csr(), torch.ones(2)
        >>> torch_csr.additive_attention(a, x, x, torch.tensor([[1.0], [3.0]]))
        tensor([[1.],
                [2.]])
    """
    if weight is None:
        shapes = {"target": (target, "M"), "source": (source, "N"), "v": (v, "NE")}
    else:
        shapes = {"target": (target, "MD"), "source": (source, "ND"), "v": (v, "NE"), "weight": (weight, "D")}
    return _checked_call("additive_attention", a, shapes, bias, negative_slope, dropout_p)


def _attend(call: Attention, dropout_p: float) -> Tensor:
    """Chooses how to compute a checked call. Autocast is off."""
    if can_fuse(call):
        return fused_attention(call, dropout_p)
    keep = None
    if dropout_p > 0:
        dtype = torch.promote_types(call.v.dtype, torch.float32)
        ones = call.v.new_ones(*call.v.shape[:-2], call.col.shape[0], dtype=dtype)
        keep = torch.nn.functional.dropout(ones, dropout_p)
    return composed_attention(call, keep)


def _checked_call(
    name: str, a: Operand, shapes: dict[str, tuple[Tensor, str]], bias: Tensor | None, factor: float | None, p: float
) -> Tensor:
    """`shapes` has the dense operands by name, each with a letter for each of its last dimensions. Z is nnz."""
    crow, col, _, size, csc, _ = unpack_matrix(name, a)
    if col.dim() != 1:
        raise RuntimeError(
            f"{name}: a must be one matrix, but has shape {tuple(a.shape)}. Join a batch of patterns with block_diag"
        )
    if not 0 <= (p := as_number(p)) <= 1:
        raise ValueError(f"{name}: dropout_p must lie between 0 and 1, but is {p}")
    if bias is not None:
        shapes["bias"] = (bias, "Z")
    device_type = "cuda" if col.is_cuda else "cpu"
    autocast = torch.is_autocast_enabled(device_type)
    if autocast:
        shapes = {key: (cast_for_autocast(x, device_type), dims) for key, (x, dims) in shapes.items()}
    _check_types(name, col.device, {key: x for key, (x, _) in shapes.items()})
    dense = _broadcast(name, {"M": size[0], "N": size[1], "Z": col.shape[0]}, shapes)

    q, k, v = list(dense.values())[:3]
    bias, weight = dense.get("bias"), dense.get("weight")
    score = "dot" if "q" in dense else "gat" if weight is None else "gatv2"
    if score == "gat":
        q, k = q.unsqueeze(-1), k.unsqueeze(-1)
    factor = 1 / math.sqrt(max(q.shape[-1], 1)) if factor is None and score == "dot" else as_number(factor)
    if csc:
        crow, col, order = Transpose.build(crow, col, (size[1], size[0]))
        bias = None if bias is None else reorder(bias, order)
    # Only the gradients run along the columns.
    plans = plans_of(a, torch.is_grad_enabled() and any(x.requires_grad for x in dense.values()))
    call = Attention(crow, col, size, score, q, k, v, weight, bias, factor, plans)
    if not autocast:
        return _attend(call, p)
    with torch.autocast(device_type, enabled=False):
        return _attend(call, p)


def _check_types(name: str, device: torch.device, dense: dict[str, Tensor]) -> None:
    for key, x in dense.items():
        require_dense(name, key, x)
        if x.device != device:
            raise RuntimeError(
                f"{name}: Expected all tensors to be on the same device, but a is on {device} and {key} on {x.device}"
            )
    dtype = dense["v"].dtype
    if dtype not in FLOATS or any(x.dtype != dtype for x in dense.values()):
        found = ", ".join(f"{key} is {x.dtype}" for key, x in dense.items())
        raise RuntimeError(f"{name}: expected one dtype of half, bfloat16, float and double, but {found}")


def _broadcast(name: str, sizes: dict[str, int], shapes: dict[str, tuple[Tensor, str]]) -> dict[str, Tensor]:
    """The operands with equal batch dimensions, if their last dimensions agree with `sizes` and with each other."""
    batch: list[int] = []
    for x, dims in shapes.values():
        own = x.shape[: -len(dims)]
        fits = x.dim() >= len(dims)
        for letter, size in zip(dims, x.shape[-len(dims) :]):
            fits = fits and sizes.setdefault(letter, size) == size
        batch = [1] * (len(own) - len(batch)) + batch
        for i, size in enumerate(own, len(batch) - len(own)):
            if size != 1:
                fits, batch[i] = fits and (batch[i] == 1 or batch[i] == size), size
        if not fits:
            wanted = ", ".join(
                f"{key} [..., {', '.join(dims).replace('Z', 'nnz')}]" for key, (_, dims) in shapes.items()
            )
            found = ", ".join(f"{key} {list(x.shape)}" for key, (x, _) in shapes.items())
            raise RuntimeError(
                f"{name}: expected {wanted} with batch dimensions that broadcast, where a has M = {sizes['M']} rows, "
                f"N = {sizes['N']} columns and nnz = {sizes['Z']} entries, but got {found}"
            )
    return {
        key: x if list(x.shape[: -len(dims)]) == batch else x.expand(*batch, *x.shape[-len(dims) :])
        for key, (x, dims) in shapes.items()
    }
