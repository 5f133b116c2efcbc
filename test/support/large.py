"""Matrices and references that are made on the GPU, for sizes at which the CPU's would take too long."""

import torch

from .matrices import csr, entry_rows, whole_numbers


def with_random_columns(lengths, cols, dtype, index_dtype):
    crow = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]).cuda()
    nnz = int(crow[-1])
    col, values = torch.randint(cols, (nnz,), device="cuda"), whole_numbers((nnz,), dtype, "cuda")
    return csr(crow, col, values, (len(lengths), cols), index_dtype=index_dtype, device="cuda")


def expected_product(a, b, reduce="sum"):
    wide = torch.promote_types(b.dtype, torch.float32)
    rows = entry_rows(a.crow_indices().cpu().long()).cuda()
    out = b.new_zeros(a.shape[0], b.shape[1], dtype=wide)
    for columns, part in zip(b.to(wide).split(16, 1), out.split(16, 1), strict=True):
        terms = a.values().to(wide)[:, None] * columns[a.col_indices().long()]
        if reduce == "sum":
            part.index_add_(0, rows, terms)
        else:
            part.scatter_reduce_(0, rows[:, None].expand_as(terms), terms, reduce, include_self=False)
    return out.to(b.dtype)
