"""What the results should be, from dense operators on the CPU. No sparse kernel, ours or PyTorch's, takes part."""

import math

import torch

from .matrices import csr, parts


def wide(dtype):
    """The dtype in which references are computed."""
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64


def positions(a):
    """The matrix, row and column of each entry of a CSR or CSC tensor, with the batch dimensions flattened."""
    crow, col, _ = (t.detach().cpu() for t in parts(a))
    count = math.prod(crow.shape[:-1])
    lengths = crow.reshape(count, crow.shape[-1]).diff().long()
    matrix = torch.arange(count).repeat_interleave(col.shape[-1])
    major = torch.arange(lengths.shape[1]).repeat(count).repeat_interleave(lengths.flatten())
    minor = col.flatten().long()
    return (matrix, major, minor) if a.layout == torch.sparse_csr else (matrix, minor, major)


def densify(a):
    """The dense form of a CSR or CSC tensor, or a dense tensor itself, on the CPU. Duplicates add up."""
    if a.layout == torch.strided:
        return a.detach().cpu()
    batch_dim = parts(a)[0].dim() - 1
    rows, cols, *dense = a.shape[batch_dim:]
    matrix, row, col = positions(a)
    stored, slot = ((matrix * rows + row) * cols + col).unique(return_inverse=True)
    values = a.values().detach().cpu().to(wide(a.dtype)).reshape(len(slot), *dense)
    sums = values.new_zeros(len(stored), *dense).index_add_(0, slot, values)
    out = values.new_zeros(math.prod(a.shape[: batch_dim + 2]), *dense)
    out[stored] = sums
    return out.reshape(a.shape).to(a.dtype)


def product(a, b, reduce="sum"):
    """`a @ b` for one CSR or CSC matrix and a 2-D `b`, entry by entry in the wide dtype. An empty row gives 0."""
    _, row, col = positions(a)
    terms = a.values().detach().cpu().to(wide(a.dtype))[:, None] * b.detach().cpu().to(wide(b.dtype))[col]
    out = terms.new_zeros(a.shape[0], b.shape[1])
    if reduce == "sum":
        return out.index_add_(0, row, terms)
    return out.scatter_reduce_(0, row[:, None].expand_as(terms), terms, reduce, include_self=False)


def sample(a, x):
    """The values of dense `x`, of `a`'s shape, at `a`'s stored positions."""
    batch_dim = parts(a)[0].dim() - 1
    matrices = x.cpu().reshape(math.prod(a.shape[:batch_dim]), *a.shape[batch_dim:])
    return matrices[positions(a)].reshape(a.values().shape)


def transposed(a):
    """The transpose of a CSR or CSC tensor without dense dimensions, in its layout. Duplicates keep their order."""
    crow, col, values = (t.detach().cpu() for t in parts(a))
    _, row, column = positions(a)
    major, minors = (row, a.shape[-1]) if a.layout == torch.sparse_csr else (column, a.shape[-2])
    sorted_col, order = col.long().sort(stable=True)
    new_crow = torch.searchsorted(sorted_col, torch.arange(minors + 1).repeat(*col.shape[:-1], 1))
    new_col = major.reshape(col.shape).gather(-1, order)
    new_values = values.to(wide(a.dtype)).gather(-1, order).to(a.dtype)
    return csr(new_crow, new_col, new_values, a.mT.shape, layout=a.layout, index_dtype=crow.dtype)


def compress(x, index_dtype=torch.int64):
    """The CSR form of a dense matrix, or of a batch of matrices with equal entry counts."""
    x = x.detach().cpu().resolve_conj().resolve_neg()
    stored = x.to(wide(x.dtype)) != 0
    crow = torch.nn.functional.pad(stored.sum(-1).cumsum(-1), (1, 0))
    shape = (*x.shape[:-2], int(crow.max()) if crow.numel() else 0)
    values = x.to(wide(x.dtype))[stored].to(x.dtype)
    return csr(crow, stored.nonzero()[:, -1].reshape(shape), values.reshape(shape), x.shape, index_dtype=index_dtype)
