"""Products and attention after `prepare(optimize=True)`, with int32 indices.

python -m benchmarks.optimize --matrices DIR
python -m benchmarks.optimize --section clustered
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torch_csr
from benchmarks import harness, workloads
from benchmarks.contest import Cells, agrees, size_of
from benchmarks.gpu import add_real_matrices, generated, real_matrices
from benchmarks.products import TOLERANCES, best_cusparse
from torch_csr import CSRMatrix
from torch_csr._cli.timing import seconds_per_call
from torch_csr._core.plans import reordered_in, schedule_in, transpose_in

WIDTHS = (32, 128, 512)
MAIN_WIDTH = 128
# Where an order is found but has least to gain.
SHORT_ROWS: dict[str, workloads.Recipe] = {
    "short rows": lambda device: workloads.communities(300_000, 4_200_000, 0.3, {40: 0.7, 4000: 0.2}, device)
}


def contest(report: harness.Report, plain: CSRMatrix, planned: CSRMatrix, call: Callable[[CSRMatrix], Tensor]) -> Cells:
    if not agrees(call(planned), call(plain), TOLERANCES[plain.dtype]):
        return {"note": "wrong result"}
    return {"no plan": report.time(lambda: call(plain)), "ours": report.time(lambda: call(planned))}


def plan(report: harness.Report, name: str, a: Tensor) -> tuple[CSRMatrix, CSRMatrix]:
    """The matrix without and with plans. The second planning is timed, since the first loads kernels."""
    plain = CSRMatrix(a)
    CSRMatrix(a, check=False).prepare(optimize=True)
    planned = CSRMatrix(a)
    seconds = seconds_per_call(lambda: planned.prepare(optimize=True), report.device, 1)
    b = plain.values().new_empty(a.shape[1], MAIN_WIDTH).normal_()
    slots = planned._pattern.plans()
    forward = schedule_in(slots), *reordered_in(slots)
    backward = schedule_in(slots, transposed=True), *transpose_in(slots)
    held = max(sum(x.nbytes for x in direction if x is not None) for direction in (forward, backward))
    report.table("planning", "Planning", peers=[]).add(
        name,
        {
            "row order": "kept" if planned._pattern.has_row_order else "none",
            "planning, ms": seconds * 1e3,
            f"20 ms + 20 products at N = {MAIN_WIDTH}, ms": 20 + 20 * (report.time(lambda: plain @ b) or 0) / 1e3,
            "plan / matrix": held / (size_of(a) - a.values().nbytes // 2),
        },
    )
    return plain, planned


def with_gradients(m: CSRMatrix, b: Tensor, grad: Tensor) -> Tensor:
    leaves = [x.detach().requires_grad_() for x in (m.values(), b)]
    return torch.autograd.grad(m.with_values(leaves[0]) @ leaves[1], leaves, grad)[1]


def clustered(report: harness.Report, name: str, build: Callable[[], Tensor]) -> None:
    both = plan(report, name, build())
    for dtype in TOLERANCES:
        plain, planned = (m.to(dtype) for m in both)
        label, rows = str(dtype).removeprefix("torch."), next(iter(reordered_in(planned._pattern.plans())), None)
        peers = {"cuSPARSE": plain} if plain.is_cuda else {}
        if rows is not None:
            peers["ordered cuSPARSE"] = plain[rows]
        table = report.table(label, f"`m @ b`, {label}", peers=["cuSPARSE", "no plan"])
        for width in WIDTHS:
            b = plain.values().new_empty(plain.shape[1], width).normal_()
            cells: Cells = {
                peer: best_cusparse(report, m.to_torch(), b, m @ b)["cuSPARSE"] for peer, m in peers.items()
            }
            table.add(f"{name} N={width}", cells | contest(report, plain, planned, lambda m: m @ b))

        x, y, z = plain.values().new_empty(3, plain.shape[0], MAIN_WIDTH).normal_()
        heads = [each.unflatten(1, (dtype.itemsize * 2, -1)).transpose(0, 1) for each in (x, y, z)]
        others: dict[str, Callable[[CSRMatrix], Tensor]] = {
            "sampled_mm": lambda m: torch_csr.sampled_mm(m, x, y.T).values(),
            "attention": lambda m: torch_csr.attention(m, *heads),
        }
        for key, call in others.items():
            table = report.table(key, f"`{key}`, forward, at a width of {MAIN_WIDTH}", peers=["no plan"])
            table.add(f"{name}, {label}", contest(report, plain, planned, call))
        table = report.table("gradients", f"`m @ b` and both gradients, at a width of {MAIN_WIDTH}", peers=["no plan"])
        table.add(f"{name}, {label}", contest(report, plain, planned, partial(with_gradients, b=x, grad=y)))


def others(report: harness.Report, name: str, build: Callable[[], Tensor]) -> None:
    both = plan(report, name, workloads.recast(build(), torch.float32, torch.int32))
    table = report.table("others", "`m @ b` on the other matrices", peers=["no plan"])
    for dtype in TOLERANCES:
        plain, planned = (m.to(dtype) for m in both)
        for width in (16, 47, MAIN_WIDTH):
            b = plain.values().new_empty(plain.shape[1], width).normal_()
            case = f"{name} N={width}, {str(dtype).removeprefix('torch.')}"
            table.add(case, contest(report, plain, planned, lambda m: m @ b))


def main() -> None:
    options = harness.parser(__doc__)
    options.add_argument("--section", nargs="+", choices=["clustered", "others"], default=["clustered", "others"])
    add_real_matrices(options)
    args = options.parse_args()
    report = harness.Report("optimize", args)
    makers = partial(generated, device=args.device, index=torch.int32)
    sections = {
        clustered: makers(workloads.CLUSTERED),
        others: makers(workloads.MULTIPLY | SHORT_ROWS) | real_matrices(args.matrices, args.device),
    }
    chosen = {section: matrices for section, matrices in sections.items() if section.__name__ in args.section}
    report.run(partial(section, report, *matrix) for section in chosen for matrix in chosen[section].items())


if __name__ == "__main__":
    main()
