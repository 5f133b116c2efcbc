"""Attention in the fused CUDA kernels, which give the result and first derivatives."""

import math

import torch
from torch import Tensor

from .._core.plans import Transpose, reordered_in, transpose_in
from .._core.registration import Arguments, ops, register_fake
from .._core.rule import Rule
from .._core.torch_private import is_legacy_batched, is_transformed
from .composed_attention import Attention, composed_attention

_attention, _attention_backward = ops._attention.default, ops._attention_backward.default
_OPERANDS = ("q", "k", "v", "weight", "bias")
# The limits of aten_csr/backend/attention.h.
_MAX_DEPTH, _MAX_HEADS, _MAX_NODES = 256, 2**21, 2**31 - 1


def can_fuse(call: Attention) -> bool:
    return (
        call.v.is_cuda
        and call.v.dtype != torch.float64
        and call.q.shape[-1] <= _MAX_DEPTH
        and call.v.shape[-1] <= _MAX_DEPTH
        and math.prod(call.v.shape[:-2]) <= _MAX_HEADS
        and call.size[0] <= _MAX_NODES
        and call.size[1] <= _MAX_NODES
        and not is_transformed()
    )


def fused_attention(call: Attention, dropout_p: float) -> Tensor:
    batch = call.v.shape[:-2]
    dense = [call.q, call.k, call.v, call.weight, call.bias]
    if len(batch) != 1:
        dense = [x if x is None else x.reshape(math.prod(batch), *x.shape[len(batch) :]) for x in dense]
    # A seed on the device needs no sync, and is drawn anew when a CUDA graph replays.
    seed = torch.randint(2**62, (), device=call.v.device) if dropout_p > 0 else None
    plans = (*(transpose_in(call.plans) or (None, None, None)), *reordered_in(call.plans))
    result = _attention(call.crow, call.col, call.size, call.score, *dense, call.factor, dropout_p, seed, *plans)
    return result if len(batch) == 1 else result.view(*batch, *result.shape[1:])


def dropout_factors(seed: Tensor, heads: int, nnz: int, dropout_p: float) -> Tensor:
    """The kernels' factor on each weight, as [heads, nnz]. It follows `random_bits` in attention_passes.cuh."""
    shift = lambda z, bits: (z >> bits) & (2 ** (64 - bits) - 1)  # As if z had no sign.
    z = seed + torch.arange(nnz * heads, device=seed.device).view(nnz, heads).T * (0x9E3779B97F4A7C15 - 2**64)
    z = (z ^ shift(z, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    z = (z ^ shift(z, 27)) * (0x94D049BB133111EB - 2**64)
    return (shift(z, 32) >= int(dropout_p * 2**32)).float() * (1 / (1 - dropout_p) if dropout_p < 1 else 0)


class FusedAttention(Rule):
    operator = _attention
    saves = ("crow", "col", *_OPERANDS, "seed", "t_crow", "t_col", "order")

    @staticmethod
    def gradients(args: Arguments, needs: Arguments, grad: Tensor) -> dict[str, Tensor]:
        plan = () if args.order is None else (args.t_crow, args.t_col, args.order)
        wanted = [name for name in _OPERANDS if getattr(needs, name)]
        if torch.is_grad_enabled() or is_transformed() or is_legacy_batched(grad):
            return _composed_gradients(args, plan, wanted, grad)
        call = (args.crow, args.col, args.size, args.score, *(getattr(args, name) for name in _OPERANDS), args.factor)
        transpose = plan or Transpose.build(args.crow, args.col, args.size)
        found = _attention_backward(*call, args.dropout_p, args.seed, *transpose, grad, needs.bias)
        return {name: each for name, each in zip(_OPERANDS, found) if name in wanted}


def _composed_gradients(
    args: Arguments, plan: tuple[Tensor, ...], wanted: list[str], grad: Tensor
) -> dict[str, Tensor]:
    """Gradients that can be differentiated and mapped in turn."""
    create_graph = torch.is_grad_enabled()
    keep = None if args.seed is None else dropout_factors(args.seed, len(args.v), len(args.col), args.dropout_p)
    with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
        # Views tell apart the uses of a tensor that is passed twice.
        views = {name: getattr(args, name).view_as(getattr(args, name)) for name in wanted}
        dense = {name: views.get(name, getattr(args, name)) for name in _OPERANDS}
        call = Attention(args.crow, args.col, args.size, args.score, factor=args.factor, plans=plan, **dense)
        found = torch.autograd.grad(
            composed_attention(call, keep), list(views.values()), grad, create_graph=create_graph
        )
    return dict(zip(wanted, found))


def _by_node(like: Tensor, nodes: int) -> Tensor:
    return like.new_empty((nodes, like.shape[0], like.shape[2])).transpose(0, 1)


register_fake(_attention)(lambda args: _by_node(args.v, args.size[0]))


@register_fake(_attention_backward)
def _attention_backward_fake(args: Arguments) -> tuple[Tensor, ...]:
    v, weight, bias = args.v, args.weight, args.bias
    return (
        *(_by_node(x, x.shape[1]) for x in (args.q, args.k, v)),
        v.new_empty(0 if weight is None else weight.shape),
        v.new_empty(bias.shape[::-1]).T if args.wants_bias and bias is not None else v.new_empty(0),
    )
