"""What the results should be, from dense operators on the CPU. No sparse kernel, ours or PyTorch's, takes part."""

import math

import torch

from .matrices import entry_rows, parts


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


def transposed_parts(a):
    """The components of one CSR matrix's transpose; duplicates keep their order."""
    crow, col, values = (t.cpu() for t in parts(a))
    sorted_col, order = col.long().sort(stable=True)
    new_crow = torch.searchsorted(sorted_col, torch.arange(a.shape[1] + 1))
    return new_crow.to(crow.dtype), entry_rows(crow)[order].to(col.dtype), values[order]
