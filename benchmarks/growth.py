"""Whether time and memory grow linearly: each operation on a matrix, and on one with ten times the rows and entries.

python -m benchmarks.growth --out results
"""

from collections.abc import Callable

import torch
from torch import Tensor

import torch_csr
from benchmarks import harness, workloads

FACTOR = 10
ENTRIES_PER_ROW = 16
WIDTH = 64


def densifying(rows: int, device: str) -> dict[str, Callable[[], object]]:
    a = workloads.hubs(rows // 100, 8192, 8 * ENTRIES_PER_ROW, 2, device)
    x = torch_csr.to_dense(a)
    return {"to_dense": a.to_dense, "to_sparse_csr": x.to_sparse_csr, "add": lambda: x + a}


def multiplying(rows: int, device: str) -> dict[str, Callable[[], object]]:
    a = workloads.graph(rows, ENTRIES_PER_ROW * rows, 0.5, 0.5, device)
    b = torch.randn(rows, WIDTH, device=device)
    leaves: tuple[Tensor, ...] = (a.detach().requires_grad_(), b.detach().requires_grad_())
    return {
        "a @ b": lambda: a @ b,
        "a.t() @ b": lambda: a.t() @ b,
        "amax": lambda: torch.sparse.mm(a, b, "amax"),
        "sampled_mm": lambda: torch_csr.sampled_mm(a, b, b.T),
        "transpose": lambda: torch_csr.transpose(a),
        "sparse.mm and its gradients": lambda: torch.autograd.grad(torch.sparse.mm(*leaves), leaves, b),
    }


def main() -> None:
    options = harness.parser(__doc__)
    options.add_argument("--rows", type=int, help="nodes of the smaller graph (1,000,000 on a GPU, else 100,000)")
    args = options.parse_args()
    on_cuda = torch.device(args.device).type == "cuda"
    rows = args.rows or (1_000_000 if on_cuda else 100_000)
    report = harness.Report("growth", args)
    table = report.table("growth", f"Growth at {FACTOR} times the rows and entries", peers=())

    def costs(call: Callable[[], object]) -> dict[str, float | None]:
        time = report.time(call)
        return {"time": time, "memory": harness.peak_bytes(call, args.device) if on_cuda and time else None}

    torch.manual_seed(0)
    with torch_csr.enabled():
        for family in (densifying, multiplying):
            small, large = (
                {name: costs(call) for name, call in family(size, args.device).items()}
                for size in (rows, FACTOR * rows)
            )
            for name, before in small.items():
                after = large[name]
                factors = {
                    f"{key} factor": f"{after[key] / before[key]:.1f}" for key in before if before[key] and after[key]
                }
                table.add(name, {"small": before["time"], "large": after["time"], **factors})
    report.finish()


if __name__ == "__main__":
    main()
