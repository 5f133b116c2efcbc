"""Times the drop-in on the CPU beside stock PyTorch and SciPy, on smaller forms of the workloads.

Run it as `python -m benchmarks.cpu`. SciPy uses one thread and its own int32 indices.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import scipy.sparse
import torch
from torch import Tensor

from benchmarks import harness, workloads
from benchmarks.contest import Contest, Expression
from benchmarks.workloads import Recipe, graph, hubs, stencil, uniform

DENSIFY: dict[str, Recipe] = {
    "tiny": partial(uniform, 64, 64, 0.05),
    "small": partial(uniform, 1024, 1024, 0.01),
    "minibatch": partial(uniform, 256, 30011, 0.05),
    "square-0.1%": partial(uniform, 4096, 4096, 0.001),
    "square-10%": partial(uniform, 4096, 4096, 0.1),
    "square-50%": partial(uniform, 2048, 2048, 0.5),
    "hubs": partial(hubs, 256, 65536, 16, 2),
    "wide": partial(uniform, 8, 2_000_000, 0.02),
    "tall": partial(uniform, 500_000, 32, 0.05),
}
MULTIPLY: dict[str, Recipe] = {
    "cora-like": workloads.MULTIPLY["cora-like"],
    "arxiv-like": partial(graph, 50_000, 700_000, 0.62, 0.5),
    "reddit-like": partial(graph, 8000, 1_500_000, 0.35, 0.7),
    "stencil": partial(stencil, 32),
    "circuit": partial(hubs, 50_000, 50_000, 5, 4),
    "pruned-90%": partial(uniform, 2048, 4096, 0.1),
    "pruned-99%": partial(uniform, 4096, 4096, 0.01),
}
TOLERANCE = 1e-3  # Sums of thousands of float32 terms, in different orders.


@dataclass
class Case:
    table: str
    expression: Expression
    in_scipy: Callable[[], object] | None = None
    suffix: str = ""
    expected: Expression | None = None  # For an expression that changes its operand.


def _to_scipy(a: Tensor) -> Any:
    return scipy.sparse.csr_matrix((a.values().numpy(), a.col_indices().numpy(), a.crow_indices().numpy()), a.shape)


def conversions(a: Tensor) -> Iterator[Case]:
    s = _to_scipy(a)
    dense, x = torch.from_numpy(s.toarray()).clone(), torch.randn(a.shape)
    yield Case("a.to_dense()", a.to_dense, s.toarray)
    yield Case("x.to_sparse_csr()", dense.to_sparse_csr)
    yield Case("x + a", lambda: x + a)
    yield Case("x += a", lambda: x.add_(a), expected=lambda: x + dense)


def products(a: Tensor, widths: Sequence[int]) -> Iterator[Case]:
    s, (rows, cols) = _to_scipy(a), a.shape
    v = torch.randn(cols)
    yield Case("a @ vector", lambda: a @ v, lambda: s @ v.numpy())
    yield Case("a.t().to_sparse_csr()", lambda: a.t().to_sparse_csr(), s.tocsc)
    for n in widths:
        b, g, tokens, suffix = torch.randn(cols, n), torch.randn(rows, n), torch.randn(n, cols), f", N={n}"
        yield Case("a @ b", partial(torch.mm, a, b), suffix=suffix)
        if n in (widths[0], widths[-1]):
            yield Case("a.t() @ b", partial(torch.mm, a.t(), g), suffix=suffix)
            yield Case("F.linear(x, a)", partial(torch.nn.functional.linear, tokens, a), suffix=suffix)
    yield Case("sampled_addmm(a, x, y)", lambda: torch.sparse.sampled_addmm(a, g, b.t()), suffix=suffix)
    for reduce in ("mean", "amax"):
        yield Case("sparse.mm(a, b, reduce)", partial(torch.sparse.mm, a, b, reduce), suffix=f"{suffix}, {reduce}")


def run(contest: Contest, name: str, case: Case) -> None:
    report = contest.report
    # Made first, so that all contestants meet the same heap: a recycled block spares its page faults.
    result = case.expression()
    cells = contest.stock(case.expression)
    if case.in_scipy:
        cells["SciPy"] = report.time(case.in_scipy)
    if cells["stock"] is not None:
        cells |= contest.ours(case.expression, case.expected() if case.expected else result, TOLERANCE)
    report.table(case.table, f"`{case.table}`", peers=("stock", "SciPy")).add(name + case.suffix, cells)


def main() -> None:
    options = harness.parser(__doc__)
    options.set_defaults(device="cpu")
    options.add_argument("--matrices", nargs="+", choices=[*DENSIFY, *MULTIPLY], default=[*DENSIFY, *MULTIPLY])
    options.add_argument("--widths", nargs="+", type=int, default=[1, 16, 47, 128])
    options.add_argument("--index", choices=["int64", "int32"], default="int64")
    options.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = options.parse_args()
    if args.device != "cpu":
        options.error("this benchmark runs on the CPU only")
    torch.set_num_threads(args.threads)
    contest = Contest(harness.Report("cpu" if args.index == "int64" else "cpu_int32", args), args.widths)
    for name in args.matrices:
        a = workloads.build((DENSIFY | MULTIPLY)[name], "cpu", torch.float32, getattr(torch, args.index))
        for case in conversions(a) if name in DENSIFY else products(a, args.widths):
            run(contest, name, case)
    contest.report.finish()


if __name__ == "__main__":
    main()
