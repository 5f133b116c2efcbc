"""The layout helpers' rows of the table of operations."""

import functools
import operator
import unittest

import torch
from torch.testing._internal.opinfo.core import DecorateInfo, SampleInput

import torch_csr

from . import reference
from .matrices import FLOAT8, FLOATS, INTEGERS, csr, parts
from .opinfos import ADDABLE, EVERY_DTYPE, NUMBERS, dropin, explicit, refuse
from .reference import densify, wide

CSR, CSC = torch.sparse_csr, torch.sparse_csc
INDEXABLE = (torch.bool, *NUMBERS)


def assemble(matrix, row, col, values, like, size, tidy=False, reduce="sum"):
    """The tensor with these entries, and the layout and other sizes of `like`. Unless `tidy`, rows keep their order."""
    crow = parts(like)[0]
    batch, dense = crow.shape[:-1], values.shape[1:]
    (major, minor), (height, width) = ((row, col), size) if like.layout == CSR else ((col, row), size[::-1])
    line, dtype, values = matrix * height + major, values.dtype, values.to(wide(values.dtype))
    if tidy:
        keys, slot = (line * width + minor).unique(return_inverse=True)
        line, minor = keys // max(width, 1), keys % max(width, 1)
        out = values.new_zeros(len(keys), *dense)
        if reduce == "sum":
            values = out.index_add_(0, slot, values)
        else:
            slots = slot.view(-1, *[1] * len(dense)).expand_as(values)
            values = out.scatter_reduce_(0, slots, values, reduce, include_self=False)
    order, count = line.argsort(stable=True), batch.numel()
    lengths = torch.bincount(line, minlength=count * height).view(count, height)
    offsets = torch.nn.functional.pad(lengths.cumsum(1), (1, 0)).view(*batch, height + 1)
    minor, values = (t[order].view(*batch, len(order) // count, *t.shape[1:]) for t in (minor, values))
    return csr(offsets, minor, values.to(dtype), (*batch, *size, *dense), layout=like.layout, index_dtype=crow.dtype)


def entries(a):
    """The matrix, row, column and value of each entry, and the matrices' size."""
    batch_dim = parts(a)[0].dim() - 1
    return *reference.positions(a), a.values().detach().cpu().flatten(0, batch_dim), a.shape[batch_dim : batch_dim + 2]


def canonicalize(a):
    *found, size = entries(a)
    return assemble(*found, a, size, tidy=True)


def from_edges(row, col, values, *, shape, reduce="sum"):
    like = csr([0], [], [], (0, 0), index_dtype=row.dtype)
    row, col = row.cpu().long(), col.cpu().long()
    return assemble(row * 0, row, col, values.cpu(), like, shape[:2], tidy=True, reduce=reduce)


def select_rows(a, rows):
    matrix, row, col, values, (height, width) = entries(a)
    new_row, entry = (rows.cpu()[:, None] % max(height, 1) == row).nonzero().unbind(1)
    return assemble(matrix[entry], new_row, col[entry], values[entry], a, (len(rows), width))


def join(operands, row_step, col_step):
    """Each operand starts below the one before if `row_step`, and to its right if `col_step`."""
    found, height, width = [], 0, 0
    for a in operands:
        matrix, row, col, values, size = entries(a)
        found.append((matrix, row + height * row_step, col + width * col_step, values))
        height, width = height * row_step + size[0], width * col_step + size[1]
    return assemble(*map(torch.cat, zip(*found)), operands[0], (height, width))


def cat(*operands, dim):
    along_rows = dim % operands[0].dim() == parts(operands[0])[0].dim() - 1
    return join(operands, along_rows, not along_rows)


def sparse_sum(a, b, *, alpha=1, sign=1):
    pattern = canonicalize(join([a, b], False, False))
    total = densify(a).to(wide(a.dtype)) + sign * alpha * densify(b).to(wide(b.dtype))
    return csr(*parts(pattern)[:2], reference.sample(pattern, total).to(a.dtype), a.shape, layout=a.layout)


def edges_to_dense(index, values, *, shape):
    out = torch.zeros(shape, dtype=wide(values.dtype))
    return out.index_put_(index.cpu().long().unbind(1), values.cpu().to(out.dtype), accumulate=True).to(values.dtype)


def padded(sequences, length, padding_value):
    out = torch.full((len(sequences), length, *sequences[0].shape[1:]), padding_value, dtype=wide(sequences[0].dtype))
    for row, sequence in zip(out, sequences):
        row[: len(sequence)] = sequence.cpu().to(out.dtype)
    return out.to(sequences[0].dtype)


def pad(*sequences, padding_value=0, round_to=1):
    return padded(sequences, -(-max(map(len, sequences)) // round_to) * round_to, padding_value)


def pad_rows(values, *, offsets, length, padding_value=0):
    return padded(values.split(offsets.diff().tolist()), length, padding_value)


def unpad_rows(x, *, offsets, total):
    return x.cpu().to(wide(x.dtype))[torch.arange(x.shape[1]) < offsets.cpu().diff()[:, None]].to(x.dtype)


def indices(make, values):
    return torch.as_tensor(values, dtype=torch.int64).to(make.device, make.index_dtype)


def edge_lists(make, shape):
    """Shuffled with duplicates, sorted, shuffled without duplicates, and empty."""
    distinct = (torch.rand(shape) < 0.4).nonzero()
    if make.dtype not in FLOAT8:
        yield torch.stack([torch.randint(size, (60,)) for size in shape], 1)
    yield from (distinct, distinct[torch.randperm(len(distinct))], distinct[:0])


def canonicalize_samples(make):
    return map(SampleInput, make.tensors())


def from_edges_samples(make):
    for shape in ((5, 7), (1, 1), (4, 3, 2)):
        for edges in edge_lists(make, shape[:2]):
            yield SampleInput(*indices(make, edges).unbind(1), make.dense(len(edges), *shape[2:]), shape=shape)


def row_samples(make, negative=True):
    for a in (*make.matrices(), make.sparse(4, 6, dense=(3,)), make.sparse(4, 6, dense=(2,), layout=CSC)):
        height = a.shape[0]
        yield SampleInput(a, indices(make, torch.randint(-height * negative, height, (9,)) if height else []))
    yield SampleInput(make.sparse(4, 6), indices(make, []))


def select_rows_samples(make):
    yield from row_samples(make)
    yield SampleInput(make.sparse(4, 6, 1.0, batch=(2, 3)), indices(make, [3, 0, -1]))


def cat_samples(make):
    for options in ({}, {"layout": CSC}, {"order": "duplicates"}, {"dense": (2,)}, {"batch": (2,)}):
        first = len(options.get("batch", ()))
        yield SampleInput(*(make.sparse(n, 5, **options) for n in (4, 0, 7, 1)), dim=first)
        yield SampleInput(*(make.sparse(5, n, **options) for n in (0, 4, 7, 1)), dim=first + 1)
    yield SampleInput(make.sparse(3, 4), dim=-1)
    yield SampleInput(make.sparse(0, 4), make.sparse(0, 2), dim=1)
    yield SampleInput(make.sparse(3, 4), make.sparse(2, 4, layout=CSC), dim=-2)


def block_diag_samples(make):
    for options in ({}, {"layout": CSC}, {"order": "duplicates"}, {"dense": (2,)}, {"batch": (2,)}):
        yield SampleInput(*(make.sparse(*size, **options) for size in ((4, 5), (0, 2), (3, 0), (1, 1), (6, 3))))
    yield SampleInput(*[make.sparse(2, 3, 0.5), make.sparse(1, 2, 1.0), make.sparse(0, 1)] * 40)


def sum_samples(make):
    for a in (*make.matrices(), make.sparse(4, 6, dense=(3,))):
        for options in ({"layout": a.layout}, {"layout": CSC, "order": "unsorted"}):
            yield SampleInput(a, make.sparse(*a.shape[:2], dense=a.shape[2:], **options))
        yield SampleInput(a, a.clone(), alpha=make.scalars()[0])
    batch = make.sparse(4, 6, batch=(2, 3))
    yield SampleInput(batch, batch.clone())


def edges_to_dense_samples(make):
    for shape in ((3, 4, 4), (9,), (5, 2), (2, 1, 3, 2)):
        for edges in edge_lists(make, shape):
            yield SampleInput(indices(make, edges), make.dense(len(edges)), shape=shape)
    yield SampleInput(indices(make, []).view(0, 3), make.dense(0), shape=(2, 0, 3))


LENGTHS = [
    ((3, 0, 5, 1), (4,)),
    ((2, 7), ()),
    ((0, 0), (3,)),
    ((2, 1), (0,)),
    ((1, 700, 3), (2, 3)),
    ((1, 0, 2) * 90, ()),
]


def pad_samples(make):
    for lengths, step in LENGTHS:
        yield SampleInput(*(make.dense(length, *step) for length in lengths))
    yield SampleInput(make.dense(3, 16), make.dense(9, 16), padding_value=make.scalars()[0], round_to=8)


def ragged(make):
    for lengths, step in LENGTHS:
        for spare in (0, 3):
            yield indices(make, torch.tensor([0, *lengths]).cumsum(0)), sum(lengths), max(lengths) + spare, step


def pad_rows_samples(make):
    for offsets, total, length, step in ragged(make):
        yield SampleInput(make.dense(total, *step), offsets=offsets, length=length, padding_value=make.scalars()[0])


def unpad_rows_samples(make):
    for offsets, total, length, step in ragged(make):
        yield SampleInput(make.dense(len(offsets) - 1, length, *step), offsets=offsets, total=total)


def from_edges_errors(make):
    row, values = indices(make, [0, 1, 2]), make.dense(3)
    yield refuse(r"row\[2\] = 2 ", row, row, values, shape=(2, 3))
    yield refuse(r"col\[0\] = -1 ", row, row - 1, values, shape=(3, 3))
    yield refuse("col has 2", row, row[:2], values, shape=(3, 3))
    yield refuse("values must be", row, row, values[:2], shape=(3, 3))
    yield refuse("int32 or int64", row.float(), row, values, shape=(3, 3))
    yield refuse("non-negative", row, row, values, shape=(3, -3))
    yield refuse("median", row, row, values, shape=(3, 3), reduce="median")
    yield refuse("not defined for Long", row, row, values.long(), shape=(3, 3), reduce="mean")
    yield refuse("not defined for Complex", row, row, values * 1j, shape=(3, 3), reduce="amax")
    yield refuse("int32 indices cannot", row, row, values, shape=(3, 2**31 + 1), index_dtype=torch.int32)


def row_errors(make):
    a = make.sparse(3, 4)
    yield refuse(r"rows\[1\] = 3 ", a, indices(make, [0, 3]))
    yield refuse("-4 is out of range", a, indices(make, [-4]))
    yield refuse("int", a, make.dense(2))


def select_rows_errors(make):
    yield from row_errors(make)
    yield refuse("1-D", make.sparse(3, 4), indices(make, [[0]]))
    yield refuse("mask", make.sparse(3, 4), make.dense(2).bool())
    uneven = csr([[0, 1, 1], [0, 0, 1]], [[0], [0]], [[1.0], [1.0]], (2, 2, 1), device=make.device)
    yield refuse("equally many", uneven, indices(make, [0]))


def cat_errors(make):
    a = make.sparse(3, 4)
    yield refuse("part 1 is", a, make.sparse(3, 5), dim=0)
    yield refuse("part 1 is", a, make.sparse(3, 4, dense=(2,)), dim=0)
    yield refuse("out of range", a, a, dim=2)
    yield refuse("CSR", a, make.dense(3, 4), dim=0)


def sum_errors(make):
    a = make.sparse(3, 4)
    yield refuse("same shape", a, make.sparse(4, 3))
    yield refuse("alpha", a, a, alpha=1j)


def edges_to_dense_errors(make):
    index, values = indices(make, [[0, 1], [1, 2]]), make.dense(2)
    yield refuse(r"index\[1, 1\] = 2 ", index.cpu(), values, shape=(2, 2))
    yield refuse(r"index\[0, 0\] = -1 ", index.cpu() - 1, values, shape=(2, 2))
    yield refuse(r"\[E, 3\]", index, values, shape=(2, 3, 3))
    yield refuse("2 edges", index, make.dense(3), shape=(2, 3))
    yield refuse("int32 or int64", index.float(), values, shape=(2, 3))
    yield refuse("no possible shape", index, values, shape=(2**40, 2**40))
    yield refuse("can't be cast", index, values, shape=(2, 3), out=make.dense(2, 3).long())
    yield refuse("single memory location", index, values, shape=(2, 3), out=make.dense(3).expand(2, 3))


def pad_errors(make):
    x = make.dense(3, 2)
    yield refuse("sequence 1 is", x, make.dense(3, 3))
    yield refuse("sequence 1 is", x, make.dense())
    yield refuse("one dtype", x, x.double())
    yield refuse("at least one dimension", make.dense())
    yield refuse("round_to", x, round_to=0)
    yield refuse("overflow", x.byte(), padding_value=300)


def pad_rows_errors(make):
    yield refuse("offsets", make.dense(3), offsets=make.dense(2), length=3)
    yield refuse("offsets", make.dense(3), offsets=indices(make, []), length=3)
    yield refuse("negative", make.dense(3), offsets=indices(make, [0, 3]), length=-1)


def unpad_rows_errors(make):
    yield refuse("need padded", make.dense(2, 3), offsets=indices(make, [0, 3]), total=3)
    yield refuse("does not fit", make.dense(1, 3), offsets=indices(make, [0, 4]), total=4)


def on_list(function):
    return lambda *operands, **options: function(operands, **options)


def reducing_edges(reduce, dtypes):
    op, ref = (functools.partial(f, reduce=reduce) for f in (torch_csr.from_edges, from_edges))
    return explicit(f"from_edges_{reduce}", op, ref, from_edges_samples, dtypes, syncs=True)


SYNCS = {"syncs": True}
HOST_INPUT = {"skips": [DecorateInfo(unittest.skip("takes host input"), "TestOps", "test_mixed_devices_are_refused")]}
difference = functools.partial(sparse_sum, sign=-1)

# fmt: off
LAYOUT_OPS = [
    explicit("from_edges", torch_csr.from_edges, from_edges, from_edges_samples, EVERY_DTYPE,
             errors=from_edges_errors, **SYNCS),
    reducing_edges("mean", FLOATS),
    reducing_edges("amax", (torch.bool, *INTEGERS, *FLOATS)),
    reducing_edges("amin", (torch.bool, *INTEGERS, *FLOATS)),
    explicit("canonicalize", torch_csr.canonicalize, canonicalize, canonicalize_samples, EVERY_DTYPE, **SYNCS),
    explicit("select_rows", torch_csr.select_rows, select_rows, select_rows_samples, EVERY_DTYPE,
             errors=select_rows_errors, **SYNCS, **HOST_INPUT),
    explicit("to_dense_rows", lambda a, rows, **out: torch_csr.to_dense(a, rows=rows, **out),
             lambda a, rows: densify(select_rows(a, rows)), select_rows_samples, EVERY_DTYPE, supports_out=True),
    explicit("cat", on_list(torch_csr.cat), cat, cat_samples, EVERY_DTYPE, errors=cat_errors),
    explicit("block_diag", on_list(torch_csr.block_diag), lambda *operands: join(operands, True, True),
             block_diag_samples, EVERY_DTYPE),
    explicit("edges_to_dense", torch_csr.edges_to_dense, edges_to_dense, edges_to_dense_samples, EVERY_DTYPE,
             errors=edges_to_dense_errors, supports_out=True, **HOST_INPUT),
    explicit("pad", on_list(torch_csr.pad), pad, pad_samples, EVERY_DTYPE, errors=pad_errors),
    explicit("pad_rows", torch_csr.pad_rows, pad_rows, pad_rows_samples, EVERY_DTYPE, errors=pad_rows_errors),
    explicit("unpad_rows", torch_csr.unpad_rows, unpad_rows, unpad_rows_samples, EVERY_DTYPE,
             errors=unpad_rows_errors),
    dropin("index", "index.Tensor", operator.getitem, select_rows, row_samples, INDEXABLE, errors=row_errors,
           **SYNCS, **HOST_INPUT),
    dropin("index_select", "index_select", lambda a, rows: a.index_select(0, rows), select_rows,
           functools.partial(row_samples, negative=False), INDEXABLE, errors=row_errors, **SYNCS),
    dropin("add_two_sparse", "add.Tensor", torch.add, sparse_sum, sum_samples, ADDABLE, errors=sum_errors, **SYNCS),
    dropin("sub_two_sparse", "sub.Tensor", torch.sub, difference, sum_samples, NUMBERS, errors=sum_errors, **SYNCS),
]
# fmt: on
