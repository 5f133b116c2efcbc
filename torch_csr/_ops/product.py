"""What the products share: their shape, their derivatives, and the use of plans."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.entries import flatten_dims, reorder
from .._core.parts import parts_in
from .._core.plans import Slots, schedule_in, transpose_in
from .._core.registration import Arguments, MappedCall, library, ops
from .._core.rule import Rule, apply_one_level, sum_and_cast_to
from .._core.torch_private import OpOverload, any_autocast_enabled, any_requires_grad, check, transforms_active


def define_scheduled(operator: OpOverload, variant: OpOverload) -> Callable[..., Tensor]:
    """Makes `variant`, which also takes a schedule, differentiate and trace as `operator` does.

    Returns a function that takes the variant's arguments, and calls `operator` if the schedule is None.
    """
    without_schedule = lambda *args: operator(*args[:-1])
    library.impl(variant, without_schedule, "Autograd")
    torch.library.register_fake(variant, without_schedule, lib=library)
    return lambda *args: operator(*args[:-1]) if args[-1] is None else variant(*args)


run_mm = define_scheduled(ops.mm.default, ops._mm_scheduled.default)
run_addmm = define_scheduled(ops.addmm.default, ops._addmm_scheduled.default)
run_sampled_mm = define_scheduled(ops.sampled_mm.default, ops._sampled_mm_scheduled.default)


def define_prepared(rule: type[Rule], schema: str) -> tuple[OpOverload, Callable[[Sequence[Any], Slots], Any]]:
    """Defines the variant of a rule's operator that also takes `plans`. Returns it, and a function to call either.

    Tracing looks through the variant, so no compiled graph calls it.
    """
    name = library.define(schema)
    library.impl(name, lambda *args: apply_one_level(rule, *args), "CompositeImplicitAutograd")
    operator, prepared, compute = rule.operator, getattr(ops, name).default, rule.compute

    def call(args: Sequence[Any], plans: Slots) -> Any:
        if not plans:
            return operator(*args)
        intercepted = torch.compiler.is_compiling() or transforms_active() or any_autocast_enabled()
        if intercepted or (torch.is_grad_enabled() and any_requires_grad(*args)):
            return prepared(*args, plans)
        return compute(*args, plans)

    return prepared, call


def oriented(
    crow: Tensor, col: Tensor, values: Tensor, size: Sequence[int], csc: bool, dense_first: bool, plans: Slots
) -> tuple[tuple[Any, ...], Tensor | None]:
    """The sparse factor's arguments, in the layout that spares the kernel a transpose, and their schedule."""
    transpose = transpose_in(plans) if csc != dense_first else ()
    if not transpose:
        return (crow, col, values, size, csc), schedule_in(plans)
    crow, col, order = transpose
    return (crow, col, reorder(values, order), size, not csc), schedule_in(plans, transposed=True)


def multiply(args: Arguments, values: Tensor, b: Tensor, dense_first: bool, *, transposed: bool = False) -> Tensor:
    """The product of `b` with `values` on the pattern in `args`, or with the transpose of that matrix."""
    size, csc = ((args.size[1], args.size[0]), not args.csc) if transposed else (args.size, args.csc)
    a, schedule = oriented(args.crow, args.col, values, size, csc, dense_first, args.plans)
    return run_mm(*a, b, dense_first, "auto", schedule)


def save_factors(args: Arguments, needs: Arguments) -> dict[str, Tensor]:
    """Each factor serves only the other's gradient."""
    saved = {"crow": args.crow, "col": args.col}
    if needs.b:
        saved["values"] = args.values
    if needs.values:
        saved["b"] = args.b
    return saved


def factor_gradients(args: Arguments, needs: Arguments, grad: Tensor) -> dict[str, Tensor]:
    is_vector, vector_dim = len(args.b.shape) == 1, -2 if args.dense_first else -1
    grad = grad.unsqueeze(vector_dim) if is_vector else grad
    grads = {}
    if needs.b:
        of_b = multiply(args, args.values.conj(), grad, args.dense_first, transposed=True)
        grads["b"] = sum_and_cast_to(flatten_dims(of_b, -2) if is_vector else of_b, args.b)
    if needs.values:
        b = args.b.unsqueeze(vector_dim) if is_vector else args.b
        x, y = (b.mH, grad) if args.dense_first else (grad, b.mH)
        if grad.dim() > 2 and len(args.values.shape) == args.col.dim() == 1:
            # One matrix met a batch. Folded into the inner dimension, the batch needs no [batch, nnz] temporary.
            x, y = flatten_dims(x.transpose(-1, -2), 0, -2).t(), flatten_dims(y, 0, -2)
        of_values = run_sampled_mm(args.crow, args.col, args.size, args.csc, x, y, schedule_in(args.plans))
        grads["values"] = sum_and_cast_to(of_values, args.values)
    return grads


def factor_tangents(args: Arguments, tangents: Arguments) -> list[Tensor]:
    """The terms of the product rule that are present."""
    terms = ((tangents.values, args.b), (args.values, tangents.b))
    return [multiply(args, values, b, args.dense_first) for values, b in terms if values is not None and b is not None]


def fake_product(args: Arguments) -> Tensor:
    a, b, dense_first = parts_in(args), args.b, getattr(args, "dense_first", False)
    check(b.dim() > 0, lambda: "mm: the dense operand must have at least one dimension")
    check(a.values.dtype == b.dtype, lambda: f"mm: expected one dtype, but got {a.values.dtype} and {b.dtype}")
    inner, outer = a.size if dense_first else a.size[::-1]
    check(
        inner == b.shape[-1 if dense_first or b.dim() == 1 else -2],
        lambda: f"mm: the sparse shape {a.shape} and the dense shape {tuple(b.shape)} cannot be multiplied",
    )
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if b.dim() == 1:
        return b.new_empty((*batch, outer))
    return b.new_empty((*batch, b.shape[-2], outer) if dense_first else (*batch, outer, b.shape[-1]))


def map_product(call: MappedCall, **trailing_dims: int) -> Any:
    """A vector `b` becomes a matrix for the call, since a batch of vectors would be read as one matrix."""
    if call.dim("b") != 1:
        return call.as_batch(crow=1, col=1, values=1, b=2, **trailing_dims)
    dim = -2 if call.args.get("dense_first") else -1
    for name in ("b", *trailing_dims):
        if call.dim(name) > 0:
            call.args[name] = call.args[name].unsqueeze(dim)
    result = map_product(call, **trailing_dims)
    if isinstance(result, Tensor):
        return result.squeeze(dim)
    return tuple(each.squeeze(dim) if each.dim() > 1 else each for each in result)
