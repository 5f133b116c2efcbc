"""Each explicit operation as a function of plain tensors, beside the same function written with dense operators."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import torch_csr
from torch_csr import CSRMatrix

ROWS, COLS, NNZ = 4, 5, 7
CROW = [0, 3, 3, 5, 7]
# Row 1 is empty. In the untidy pattern, rows 0 and 2 are unsorted, and rows 0 and 3 repeat a column.
COLUMNS = {"canonical": [0, 2, 4, 1, 3, 0, 2], "untidy": [4, 0, 4, 3, 1, 2, 2]}
ENTRY_ROWS = [0, 0, 0, 2, 2, 3, 3]
TAKEN = [3, 0, -1, 1, 0]


def matrix(order="untidy", device="cpu", index_dtype=torch.int64):
    crow, col = (torch.tensor(indices, dtype=index_dtype, device=device) for indices in (CROW, COLUMNS[order]))
    return CSRMatrix.from_parts(crow, col, torch.arange(1.0, NNZ + 1, device=device), (ROWS, COLS))


def _one_hot(m, dtype):
    """[entry, row, column]."""
    rows = torch.eye(ROWS, dtype=dtype, device=m.device)[ENTRY_ROWS]
    return rows[:, :, None] * torch.eye(COLS, dtype=dtype, device=m.device)[m.col_indices()][:, None, :]


def dense(m, v):
    return (v[..., None, None] * _one_hot(m, v.dtype)).sum(-3)


def sample(m, x):
    return (x[..., None, :, :] * _one_hot(m, x.dtype)).sum((-1, -2))


def reduced(m, v, b, reduce):
    if b.dim() == 1:
        return reduced(m, v, b[:, None], reduce).squeeze(-1)
    terms = v[..., None] * b[..., m.col_indices(), :]
    empty = torch.zeros_like(terms[..., 0, :])
    rows = [getattr(torch, reduce)(terms[..., lo:hi, :], -2) if hi > lo else empty for lo, hi in zip(CROW, CROW[1:])]
    return torch.stack(rows, -2)


def _add_in_place(m, v, x):
    y = x * 2
    y += m.with_values(v)
    return y


class Case(NamedTuple):
    """`ours` and `reference` take the matrix that gives the pattern, then tensors of `shapes`."""

    shapes: tuple
    ours: Callable
    reference: Callable
    takes_complex: bool = True

    def inputs(self, dtype=torch.float64, device="cpu"):
        return tuple(torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in self.shapes)


def _product(values, b):
    return Case((values, b), lambda m, v, b: m.with_values(v) @ b, lambda m, v, b: dense(m, v) @ b)


def _product_from_left(values, b):
    return Case((values, b), lambda m, v, b: b @ m.with_values(v), lambda m, v, b: b @ dense(m, v))


def _sum(values, x):
    return Case(
        (values, x),
        lambda m, v, x: torch_csr.add(x, m.with_values(v), alpha=-1.5),
        lambda m, v, x: x - 1.5 * dense(m, v),
    )


def _addmm(b, c):
    return Case(
        ((NNZ,), b, c),
        lambda m, v, b, c: torch_csr.addmm(c, m.with_values(v), b, beta=0.5, alpha=-2),
        lambda m, v, b, c: 0.5 * c - 2 * (dense(m, v) @ b),
    )


def _reduction(reduce, values, b):
    return Case(
        (values, b),
        lambda m, v, b: torch_csr.mm(m.with_values(v), b, reduce=reduce),
        lambda m, v, b: reduced(m, v, b, reduce),
        takes_complex=reduce == "mean",
    )


def _sampled(x, y):
    return Case((x, y), lambda m, x, y: torch_csr.sampled_mm(m, x, y).values(), lambda m, x, y: sample(m, x @ y))


def _some_rows(values):
    return Case(
        (values,),
        lambda m, v: torch_csr.to_dense(m.with_values(v), rows=torch.tensor(TAKEN, device=v.device)),
        lambda m, v: dense(m, v)[..., TAKEN, :],
    )


V, VV = (NNZ,), (2, NNZ)
CASES = {
    "to_dense": Case((V,), lambda m, v: m.with_values(v).to_dense(), dense),
    "to_dense-batch": Case((VV,), lambda m, v: m.with_values(v).to_dense(), dense),
    "to_dense-rows": _some_rows(V),
    "to_dense-rows-batch": _some_rows(VV),
    "add": _sum(V, (ROWS, COLS)),
    "add-batch_of_x": _sum(V, (2, 3, ROWS, COLS)),
    "add-batch_of_values": _sum(VV, (COLS,)),
    "add-scalar": _sum(V, ()),
    "sub": Case((V, (ROWS, COLS)), lambda m, v, x: m.with_values(v) - x, lambda m, v, x: dense(m, v) - x),
    "add_": Case((V, (2, ROWS, COLS)), _add_in_place, lambda m, v, x: x * 2 + dense(m, v)),
    "mm": _product(V, (COLS, 3)),
    "mm-vector": _product(V, (COLS,)),
    "mm-batch_of_b": _product(V, (2, COLS, 3)),
    "mm-batch_of_values": _product(VV, (COLS, 2)),
    "mm-batch_of_values-vector": _product(VV, (COLS,)),
    "mm-both_broadcast": _product((2, 1, NNZ), (3, COLS, 1)),
    "rmm": _product_from_left(V, (3, ROWS)),
    "rmm-vector": _product_from_left(V, (ROWS,)),
    "rmm-batch_of_b": _product_from_left(V, (2, 3, ROWS)),
    "rmm-batch_of_values-vector": _product_from_left(VV, (ROWS,)),
    "addmm": _addmm((COLS, 3), (ROWS, 3)),
    "addmm-bias": _addmm((2, COLS, 3), (3,)),
    "addmm-vector": _addmm((COLS,), (ROWS,)),
    "mean": _reduction("mean", V, (COLS, 3)),
    "mean-batch-vector": _reduction("mean", VV, (COLS,)),
    "amax": _reduction("amax", V, (COLS, 3)),
    "amax-batch_of_b": _reduction("amax", V, (2, COLS, 2)),
    "amin-batch-vector": _reduction("amin", VV, (COLS,)),
    "sampled_mm": _sampled((ROWS, 3), (3, COLS)),
    "sampled_mm-batch": _sampled((2, ROWS, 2), (2, COLS)),
    "transpose": Case(
        (VV, (ROWS, 2)), lambda m, v, b: torch_csr.transpose(m.with_values(v)) @ b, lambda m, v, b: dense(m, v).mT @ b
    ),
}


def value_and_gradients(function, inputs):
    """The result, then the gradients of a fixed weighted sum of it."""
    result = function(*inputs)
    weights = torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 1.5
    return result, *torch.autograd.grad(result, inputs, weights.to(result.dtype))
