"""The sections that run on `workloads.MULTIPLY` and on real matrices: products, their gradient, transpose.

cuSPARSE gets int32 indices, row-major operands, its preprocessing done beforehand, and the best of its CSR
algorithms for each case.
"""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from benchmarks import cusparse
from benchmarks.contest import Cells, Contest, Expression, Rows, Section, agrees, size_of
from benchmarks.harness import Report
from benchmarks.workloads import recast
from torch_csr._cli.timing import measure, seconds_per_call

TRAINING_WIDTH = 128
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 2e-2}


def best_cusparse(report: Report, a: Tensor, b: Tensor, expected: Tensor) -> Cells:
    a = recast(a, a.dtype, torch.int32)
    out = torch.empty_like(expected, dtype=a.dtype)
    calls: dict[str, cusparse.Call] = {}
    with ExitStack() as cleanup:
        for algorithm in cusparse.algorithms(b.shape[1]):
            try:
                call = cleanup.enter_context(cusparse.product(a, b, out.zero_(), algorithm))
                # Its bfloat16 sums are rounded many times over, so only float32 can be checked.
                if a.dtype == torch.float32 and not agrees(out, expected, TOLERANCES[a.dtype]):
                    raise RuntimeError(f"cuSPARSE's {algorithm} gave a wrong result")
                calls[algorithm] = call
            except RuntimeError as error:
                report.failed(error)
        # One algorithm can take a hundred times as long as another, so only those with a chance are timed in full.
        once = {name: seconds_per_call(call, report.device, 1) * 1e6 for name, call in calls.items()}
        hopeful = [name for name in calls if once[name] <= 1.5 * min(once.values()) + 100]
        times = {name: measure(calls[name], report.device, report.budget) for name in hopeful}
    best = min(times, key=times.__getitem__, default=None)
    return {"cuSPARSE": times[best] if best else None, "algorithm": best}


def mm(contest: Contest, a: Tensor, dtype: torch.dtype = torch.float32, index: torch.dtype = torch.int64) -> Rows:
    a = recast(a, dtype, index)
    widened = recast(a, torch.float32, index)
    for width in contest.widths:
        b = torch.randn(a.shape[1], width, dtype=dtype, device=a.device)
        expression, expected, case = lambda: a @ b, widened @ b.float(), f" N={width}"
        peers = contest.stock(expression)
        if contest.with_peers and contest.on_cuda:
            peers |= best_cusparse(contest.report, a, b, expected)
        ours = contest.ours(expression, expected, TOLERANCES[dtype])
        if ours["ours"]:
            ours |= contest.workspace(expression, expected.numel() * dtype.itemsize, size_of(a, b))
        yield case, peers | ours | contest.strategies(expression, expected, TOLERANCES[dtype])


def _against_stock(contest: Contest, expression: Expression) -> Rows:
    yield "", contest.stock(expression) | contest.ours(expression, expression(), TOLERANCES[torch.float32])


def _features(a: Tensor, dim: int) -> Tensor:
    return torch.randn(a.shape[dim], TRAINING_WIDTH, device=a.device)


def backward(contest: Contest, a: Tensor) -> Rows:
    b, gradient = _features(a, 1).requires_grad_(), _features(a, 0)
    return _against_stock(contest, lambda: torch.autograd.grad(a @ b, b, gradient)[0])


def linear(contest: Contest, a: Tensor) -> Rows:
    x = _features(a, 1).T.contiguous()
    return _against_stock(contest, lambda: torch.nn.functional.linear(x, a))


def sampled_mm(contest: Contest, a: Tensor, row_major: bool = False) -> Rows:
    x, y = _features(a, 0), _features(a, 1).T
    y = y.contiguous() if row_major else y
    return _against_stock(contest, lambda: torch.sparse.sampled_addmm(a, x, y, beta=0))


def transpose(contest: Contest, a: Tensor) -> Rows:
    return _against_stock(contest, lambda: a.t().to_sparse_csr())


_mm = partial(Section, peers=("stock", "cuSPARSE"))

SECTIONS = {
    "mm": _mm("`a @ b`, float32", mm),
    "mm_bfloat16": _mm("`a @ b`, bfloat16", partial(mm, dtype=torch.bfloat16)),
    "backward": Section(f"`a @ b` and the gradient of `b`, N = {TRAINING_WIDTH}", backward),
    "linear": Section(f"`F.linear(x, a)`, {TRAINING_WIDTH} tokens", linear),
    "sampled_mm": Section(f"`sampled_addmm(a, x, y.T)`, N = {TRAINING_WIDTH}", sampled_mm),
    "sampled_mm_row_major": Section(
        f"`sampled_addmm(a, x, y)`, N = {TRAINING_WIDTH}", partial(sampled_mm, row_major=True)
    ),
    "transpose": Section("`a.t().to_sparse_csr()`", transpose),
}
REAL_SECTIONS = {"mm_real": _mm("`a @ b` on real matrices, float32", mm)}
