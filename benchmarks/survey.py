"""`a @ b` under `enable()` against cuSPARSE's best algorithm, on many shapes, with int32 indices on both sides.

Cases that cuSPARSE finishes in under 40 µs are left out, since they time the host; one table times that alone.
The kernels were tuned on seeds other than the default ones.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from benchmarks import gpu, harness, products, workloads
from benchmarks.contest import Contest
from torch_csr import CSRMatrix

WIDTHS = (1, 16, 32, 47, 128, 512)
LEAST_MICROSECONDS = 40
TITLES = {"samples": "Random matrices and widths", "named": "Generated graphs, meshes and weights", "real": "Real data"}


def compare(report: harness.Report, family: str, name: str, a: Tensor, widths: Sequence[int]) -> None:
    contest = Contest(report, widths, with_stock=False)
    for dtype in products.TOLERANCES:
        kind = str(dtype).removeprefix("torch.")
        table = report.table(f"{family}_{kind}", f"{TITLES[family]}, {kind}", peers=["cuSPARSE"])
        for suffix, cells in products.mm(contest, a, dtype, torch.int32):
            peer = cells.get("cuSPARSE")
            if not isinstance(peer, float) or peer >= LEAST_MICROSECONDS:
                table.add(name + suffix, cells)


def small_products(report: harness.Report, a: Tensor) -> None:
    table = report.table("small", "A small product, under `enable()` and on a `CSRMatrix`", peers=[])
    m = CSRMatrix(a)
    for width in (16, 128):
        b = a.values().new_empty(a.shape[1], width).normal_()
        cells = Contest(report, [width]).ours(lambda: a @ b, m @ b, products.TOLERANCES[a.dtype])
        table.add(f"cora-like N={width}", cells | {"CSRMatrix": report.time(lambda: m @ b)})


def main() -> None:
    options = harness.parser(__doc__)
    options.add_argument("--seeds", nargs=2, type=int, default=(7000, 7100), metavar=("FIRST", "END"))
    options.add_argument("--width", nargs="+", type=int, default=WIDTHS, metavar="N", help="for the named matrices")
    gpu.add_real_matrices(options)
    args = options.parse_args()
    report = harness.Report("survey", args)
    build = partial(workloads.build, device=args.device, dtype=torch.float32, index_dtype=torch.int32)
    small_products(report, build(workloads.MULTIPLY["cora-like"]))
    for name, recipe in (workloads.MULTIPLY | workloads.CLUSTERED).items():
        compare(report, "named", name, build(recipe), args.width)
    for name, load in gpu.real_matrices(args.matrices, args.device).items():
        compare(report, "real", name, load(), args.width)
    for seed in range(*args.seeds):
        recipe, width = workloads.sample(seed)
        compare(report, "samples", f"seed {seed}", build(recipe), [width])
    report.finish()


if __name__ == "__main__":
    main()
