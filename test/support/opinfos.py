"""The table of operations: each with its inputs, its dense reference and, under `enable()`, the overrides it uses."""

import contextlib
import functools
import itertools
import operator

import torch
import torch.nn.functional as F
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.opinfo.core import ErrorInput, OpInfo, SampleInput

import torch_csr

from . import reference, samples
from .checks import assert_equal, describe, overridden
from .matrices import COMPLEX, FLOAT8, FLOATS, INTEGERS, csr, parts, with_values
from .reference import densify, wide
from .views import VIEWS, any_view, broadcast

NUMBERS = (*INTEGERS, *FLOATS, *COMPLEX)
ADDABLE = (torch.bool, *NUMBERS, torch.complex32)
EVERY_DTYPE = (*ADDABLE, *FLOAT8, torch.uint16, torch.uint32, torch.uint64)


def map_tensors(function, sample):
    arguments = [function(x) if torch.is_tensor(x) else x for x in (sample.input, *sample.args)]
    return SampleInput(*arguments, **sample.kwargs)


def label(sample):
    return f"{describe((sample.input, *sample.args))} {describe(sample.kwargs)}"


def _sample_inputs(op, device, dtype, requires_grad, index_dtype=torch.int64, **_):
    return op.samples(samples.Make(device, dtype, index_dtype))


def _reference_inputs(op, device, dtype, requires_grad, **options):
    """Samples in every memory layout."""
    inputs = list(_sample_inputs(op, device, dtype, requires_grad, **options))
    for view in (*VIEWS, broadcast):
        for sample in (inputs[0], *(inputs[i] for i in torch.randperm(len(inputs))[:3])):
            yield map_tensors(functools.partial(any_view, view=view), sample)


def _error_inputs(op, device, **_):
    return op.errors(samples.Make(device, torch.float32, torch.int64))


class CsrOpInfo(OpInfo):
    """`overrides` is None for the explicit API. `syncs` says that the result's size depends on the data."""

    def __init__(self, name, op, ref, samples, dtypes, *, errors=None, overrides=None, syncs=False, **options):
        self.samples, self.errors, self.overrides, self.syncs = samples, errors, overrides, syncs
        defaults = {"supports_out": False, "method_variant": None, "inplace_variant": None}
        super().__init__(
            name,
            op=op,
            ref=ref,
            dtypes=_dispatch_dtypes(dtypes),
            sample_inputs_func=_sample_inputs,
            reference_inputs_func=_reference_inputs,
            error_inputs_func=errors and _error_inputs,
            **(defaults | options),
        )

    @property
    def in_place(self):
        return self.name.endswith("_")

    def context(self):
        return contextlib.nullcontext() if self.overrides is None else overridden(*self.overrides)

    def run(self, sample, **extra):
        with self.context():
            return self.op(sample.input, *sample.args, **sample.kwargs, **extra)

    def check(self, actual, expected):
        # A mean may multiply by the reciprocal of its count.
        assert_equal(actual, expected, rtol=torch.finfo(expected.dtype).eps if "mean" in self.name else 0)

    def expect(self, sample):
        return self.ref(sample.input, *sample.args, **sample.kwargs)


def dense(function):
    """`function` on the densified operands in the wide dtype, rounded once."""

    def ref(*operands, **options):
        dtype = operands[0].dtype
        working = dtype if dtype == torch.bool else wide(dtype)
        return function(*(densify(x).to(working) for x in operands), **options).to(dtype)

    return ref


def swapped(function):
    return lambda x, a, **options: function(a, x, **options)


def addmm(c, a, b, *, beta=1, alpha=1):
    return beta * c + alpha * (a @ b)


def sampled_addmm(a, x, y, *, beta=0, alpha=1):
    products = reference.sample(a, x.cpu().to(wide(x.dtype)) @ y.cpu().to(wide(y.dtype)))
    values = alpha * products + beta * a.values().detach().cpu().to(wide(a.dtype))
    return with_values(a.cpu(), values.to(a.dtype))


def to_csc(a):
    return csr(*parts(reference.transposed(a)), a.shape, layout=torch.sparse_csc)


def refuse(regex, *args, **kwargs):
    return ErrorInput(SampleInput(*args, **kwargs), error_regex=regex, error_type=Exception)


def to_dense_errors(make):
    yield refuse("CSR", make.dense(3, 4))
    yield refuse("CSR", make.dense(3, 4).to_sparse())
    yield refuse("single memory location", make.sparse(3, 4), out=make.dense(1, 4).expand(3, 4))


def from_dense_errors(make):
    yield refuse("dimension", make.dense(3))
    yield refuse("int32", make.dense(3, 4), index_dtype=torch.int16)
    yield refuse("same number", torch.stack([make.dense(3, 4), make.dense(3, 4) * 0]))


def add_errors(make):
    a, buffer = make.sparse(3, 4), make.dense(13)
    yield refuse("must match the size", make.dense(3, 5), a)
    yield refuse("can't be cast", make.dense(3, 4), a, out=make.dense(3, 4).long())
    yield refuse("single memory location", make.dense(3, 4), a, out=make.dense(1, 4).expand(3, 4))
    yield refuse("single memory location", buffer[1:].view(3, 4), a, out=buffer[:-1].view(3, 4))
    yield refuse("alpha", make.dense(3, 4), a, alpha=1j)
    yield refuse("alpha", make.dense(3, 4).long(), a.to(torch.int64), alpha=0.5)


def mm_errors(make):
    a = make.sparse(3, 4)
    yield refuse("cannot be multiplied", a, make.dense(5, 2))
    yield refuse("cannot be multiplied", make.dense(2, 4), a)
    yield refuse("dtype", a, make.dense(4, 2).double())
    yield refuse("dtype", a, make.dense(4, 2), out=make.dense(3, 2).double())
    yield refuse("single memory location", a, make.dense(4, 2), out=make.dense(1, 2).expand(3, 2))


def explicit_mm_errors(make):
    yield from mm_errors(make)
    a, b = make.sparse(3, 4), make.dense(4, 2)
    yield refuse("reduce", a, b, reduce="median")
    yield refuse("backend", a, b, backend="fastest")
    yield refuse("dense dimension", make.sparse(3, 4, dense=(2,)), b)
    yield refuse("size", make.sparse(3, 4, batch=(2,)), make.dense(3, 4, 2))


def addmm_errors(make):
    a, b = make.sparse(3, 4), make.dense(4, 2)
    yield refuse("size|shape", make.dense(3, 3), a, b)
    yield refuse("dtype", make.dense(3, 2).double(), a, b)
    yield refuse("cannot be multiplied", make.dense(3, 2), a, make.dense(5, 2))


def sampled_mm_errors(make):
    a = make.sparse(3, 4)
    yield refuse("cannot be multiplied", a, make.dense(3, 2), make.dense(5, 4))
    yield refuse("product is 4x4", a, make.dense(4, 2), make.dense(2, 4))
    yield refuse("dtype", a, make.dense(3, 2), make.dense(2, 4).double())


def explicit(name, *args, **options):
    return CsrOpInfo(name, *args, **options)


def dropin(name, overrides, *args, **options):
    return CsrOpInfo(f"enabled_{name}", *args, overrides=overrides.split(), **options)


def reductions():
    for reduce, enabled in itertools.product(("sum", "mean", "amax", "amin"), (False, True)):

        def ref(a, b, reduce=reduce):
            return reference.product(a, b, reduce).to(a.dtype)

        if enabled:
            op = functools.partial(torch.sparse.mm, reduce=reduce)
            yield dropin(f"sparse_mm_{reduce}", "_sparse_mm_reduce_impl", op, ref, samples.mm_reduce, FLOATS)
        elif reduce != "sum":
            op = functools.partial(torch_csr.mm, reduce=reduce)
            yield explicit(f"mm_{reduce}", op, ref, samples.mm, FLOATS, supports_out=True)


OUT = {"supports_out": True}
PRODUCTS = "mm mm.out addmm addmm.out _sparse_mm _sparse_addmm"
s, T = samples, torch.Tensor

# fmt: off
OPS = [
    explicit("to_dense", torch_csr.to_dense, densify, s.to_dense, EVERY_DTYPE, errors=to_dense_errors, **OUT),
    explicit("from_dense", torch_csr.from_dense, reference.compress, s.from_dense, EVERY_DTYPE,
             errors=from_dense_errors, syncs=True),
    explicit("add", torch_csr.add, dense(torch.add), s.add, ADDABLE, errors=add_errors, **OUT),
    explicit("mm", torch_csr.mm, dense(torch.matmul), s.matmul, NUMBERS, errors=explicit_mm_errors, **OUT),
    explicit("addmm", torch_csr.addmm, dense(addmm), s.with_addend(s.matmul), NUMBERS, errors=addmm_errors, **OUT),
    explicit("sampled_mm", torch_csr.sampled_mm, sampled_addmm, s.sampled_mm, NUMBERS, errors=sampled_mm_errors),
    explicit("transpose", torch_csr.transpose, reference.transposed, s.transpose, EVERY_DTYPE),
    *reductions(),
    dropin("to_dense", "_to_dense", T.to_dense, densify, s.to_dense, EVERY_DTYPE),
    dropin("to_sparse_csr", "_to_sparse_csr", T.to_sparse_csr, reference.compress, s.from_dense, EVERY_DTYPE,
           syncs=True),
    dropin("to_sparse_csc", "_to_sparse_csc", T.to_sparse_csc, to_csc, s.change_layout, NUMBERS),
    dropin("transposed_to_sparse_csr", "_to_sparse_csr", lambda a: a.mT.to_sparse_csr(), reference.transposed,
           s.change_layout, NUMBERS),
    dropin("add", "add.out add.Tensor", torch.add, dense(torch.add), s.add, ADDABLE, errors=add_errors, **OUT),
    dropin("add_sparse_first", "add.out add.Tensor", swapped(torch.add), dense(swapped(torch.add)), s.add, ADDABLE,
           **OUT),
    dropin("add_", "add.out add_.Tensor", T.add_, dense(torch.add), s.add_in_place, ADDABLE),
    dropin("sub", "sub.out sub.Tensor", torch.sub, dense(torch.sub), s.add, NUMBERS, **OUT),
    dropin("sub_sparse_first", "sub.out sub.Tensor", swapped(torch.sub), dense(swapped(torch.sub)), s.add, NUMBERS,
           **OUT),
    dropin("sub_", "sub_.Tensor", T.sub_, dense(torch.sub), s.add_in_place, NUMBERS),
    dropin("matmul", PRODUCTS, operator.matmul, dense(torch.matmul), s.mm_either_side, NUMBERS),
    dropin("mm", PRODUCTS, torch.mm, dense(torch.matmul), s.mm_either_side, NUMBERS, errors=mm_errors, **OUT),
    dropin("t_matmul", PRODUCTS, lambda a, b: a.t() @ b, dense(lambda a, b: a.T @ b), s.transposed_mm, FLOATS),
    dropin("T_matmul", "permute", lambda a, b: a.T @ b, dense(lambda a, b: a.T @ b), s.transposed_mm, FLOATS),
    dropin("addmm", PRODUCTS, torch.addmm, dense(addmm), s.with_addend(s.mm_either_side), NUMBERS,
           errors=addmm_errors, **OUT),
    dropin("addmm_", PRODUCTS + " addmm_", T.addmm_, dense(addmm), s.with_addend(s.mm_either_side, False), NUMBERS),
    dropin("mv", "mv mv.out", torch.mv, dense(torch.matmul), s.mv, NUMBERS, **OUT),
    dropin("addmv", "addmv.out addmv", torch.addmv, dense(addmm), s.with_addend(s.mv), NUMBERS, **OUT),
    dropin("bmm", "bmm bmm.out", torch.bmm, dense(torch.matmul), s.bmm, NUMBERS, **OUT),
    dropin("baddbmm", "baddbmm baddbmm.out", torch.baddbmm, dense(addmm), s.with_addend(s.bmm), NUMBERS, **OUT),
    dropin("linear", PRODUCTS, F.linear, dense(F.linear), s.linear, FLOATS),
    dropin("sparse_mm", PRODUCTS, torch.sparse.mm, dense(torch.matmul), s.mm, NUMBERS),
    dropin("sparse_addmm", PRODUCTS, torch.sparse.addmm, dense(addmm), s.with_addend(s.mm, False), FLOATS),
    dropin("sampled_addmm", "sparse_sampled_addmm", torch.sparse.sampled_addmm,
           functools.partial(sampled_addmm, beta=1), s.sampled_addmm, (*FLOATS, *COMPLEX)),
]
# fmt: on
