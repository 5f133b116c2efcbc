"""The sections that run on `workloads.DENSIFY` and on `AWKWARD`: to_dense, add and to_sparse_csr.

The floor is the measured time of `out.zero_()` (to_dense) or `out.copy_(x)` (add), plus the CSR arrays at the
copy's bandwidth. For to_sparse_csr it is the input and the result at that bandwidth.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks import cusparse
from benchmarks.contest import Cells, Contest, Rows, Section, size_of
from benchmarks.harness import Report
from benchmarks.workloads import Recipe, hubs, recast, uniform

# Shapes that fit neither cache lines nor tiles.
AWKWARD: dict[str, Recipe] = {
    "odd-square": lambda d: uniform(8191, 8191, 0.05, d),
    "odd-square-20%": lambda d: uniform(8191, 8191, 0.2, d),
    "odd-5001": lambda d: uniform(10_000, 5001, 0.01, d),
    "odd-1001": lambda d: uniform(100_003, 1001, 0.02, d),
    "thin-100": lambda d: uniform(1_000_000, 100, 0.3, d),
    "thin-8": lambda d: uniform(8_000_000, 8, 0.05, d),
    "thin-3": lambda d: uniform(20_000_000, 3, 0.2, d),
    "one-row": lambda d: uniform(1, 100_000_001, 0.01, d),
    "one-full-row": lambda d: hubs(64, 1_000_003, 100, 1, d),
}


def _dense(a: Tensor) -> Tensor:
    """`a.to_dense()` without stock's slow kernel, and independent of ours."""
    rows = torch.repeat_interleave(a.crow_indices().diff().long(), output_size=a.values().numel())
    return torch.zeros(a.shape, dtype=a.dtype, device=a.device).index_put_((rows, a.col_indices().long()), a.values())


def floor(report: Report, a: Tensor, x: Tensor, *, reads_x: bool) -> Cells:
    out = torch.empty_like(x)
    copy = report.time(lambda: out.copy_(x))
    write = copy if reads_x else report.time(out.zero_)
    return {"floor": round(write + copy * size_of(a) / (2 * x.nbytes), 2) if copy and write else None}


def _cusparse(contest: Contest, a: Tensor, expected: Tensor) -> Cells:
    if not (contest.with_peers and contest.on_cuda):
        return {}
    out = torch.ones_like(expected)
    try:
        with cusparse.to_dense(a, out) as call:
            return {"cuSPARSE": contest.report.time(call) if torch.equal(out, expected) else None}
    except RuntimeError as error:
        contest.report.failed(error)
        return {"cuSPARSE": None}


def to_dense(contest: Contest, a: Tensor, dtype: torch.dtype = torch.float32, index: torch.dtype = torch.int64) -> Rows:
    a = recast(a, dtype, index)
    x = _dense(a)
    expression = lambda: a.to_dense()
    peers = contest.stock(expression) | _cusparse(contest, a, x) | floor(contest.report, a, x, reads_x=False)
    yield "", peers | contest.ours(expression, x)
    yield "", contest.workspace(expression, x.nbytes, x.nbytes)


def add(contest: Contest, a: Tensor, dtype: torch.dtype = torch.float32, index: torch.dtype = torch.int64) -> Rows:
    a = recast(a, dtype, index)
    x = torch.randn(a.shape, dtype=dtype, device=a.device)
    expression = lambda: x + a
    peers = contest.stock(expression) | floor(contest.report, a, x, reads_x=True)
    yield "", peers | contest.ours(expression, x + _dense(a))
    yield "", contest.workspace(expression, x.nbytes, x.nbytes)


def add_broadcast(contest: Contest, a: Tensor) -> Rows:
    x = torch.randn(2, 2, *a.shape, device=a.device)
    peers = contest.stock(lambda: x + a.to_dense()) | floor(contest.report, a, x, reads_x=True)
    yield "", peers | contest.ours(lambda: x + a, x + _dense(a))
    yield "", contest.workspace(lambda: x + a, x.nbytes, x.nbytes)


def add_in_place(contest: Contest, a: Tensor) -> Rows:
    x = torch.randn(a.shape, device=a.device)
    yield "", contest.stock(lambda: x.add_(a)) | contest.ours(lambda: x.add_(a), x + _dense(a))


def to_sparse_csr(contest: Contest, a: Tensor, dtype: torch.dtype = torch.float32) -> Rows:
    a = recast(a, dtype, torch.int64)
    x = _dense(a)
    copy = contest.report.time(partial(torch.empty_like(x).copy_, x))
    both_once = {"floor": round(copy * size_of(x, a) / (2 * x.nbytes), 2) if copy else None}
    yield "", contest.stock(x.to_sparse_csr) | both_once | contest.ours(x.to_sparse_csr, a)


# `small` takes the time of a launch, which the floor says nothing about.
_to_dense = partial(Section, peers=("stock", "cuSPARSE", "floor"), uncounted={"floor": "small"})
_with_floor = partial(Section, peers=("stock", "floor"), uncounted={"floor": "small"})

SECTIONS = {
    "to_dense": _to_dense("`a.to_dense()`, float32", to_dense),
    "to_dense_bfloat16": _to_dense("`a.to_dense()`, bfloat16", partial(to_dense, dtype=torch.bfloat16)),
    "to_dense_int32": _to_dense("`a.to_dense()`, int32 indices", partial(to_dense, index=torch.int32)),
    "add": _with_floor("`x + a`, float32", add),
    "add_bfloat16": _with_floor("`x + a`, bfloat16", partial(add, dtype=torch.bfloat16)),
    "add_int32": _with_floor("`x + a`, int32 indices", partial(add, index=torch.int32)),
    "add_broadcast": _with_floor("`x[2, 2, :, :] + a`; stock needs `a.to_dense()`", add_broadcast),
    "add_in_place": Section("`x += a`", add_in_place),
    "to_sparse_csr": _with_floor("`x.to_sparse_csr()`, float32", to_sparse_csr),
    "to_sparse_csr_bfloat16": _with_floor(
        "`x.to_sparse_csr()`, bfloat16", partial(to_sparse_csr, dtype=torch.bfloat16)
    ),
}
AWKWARD_SECTIONS = {
    f"{key}_awkward": replace(SECTIONS[key], title=f"{SECTIONS[key].title}, awkward shapes", uncounted={})
    for key in ("to_dense", "to_dense_bfloat16", "to_sparse_csr", "to_sparse_csr_bfloat16")
}
