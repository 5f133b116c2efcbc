"""Conversions, add and products under `enable()`, against stock PyTorch, cuSPARSE and the speed of memory.

    python -m benchmarks.gpu --matrices DIR --out results        # everything
    python -m benchmarks.gpu --section mm 'mm_bf*' --matrix stencil --width 16 128

`python -m benchmarks.publish results/gpu.json` then writes the tables and charts of docs/.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import torch_csr
from benchmarks import conversions, harness, products, workloads
from benchmarks.contest import Contest, Section
from torch_csr._cli.timing import synchronize

Job = tuple[str, Callable[[], Tensor], dict[str, Section]]  # A matrix's name, its maker, what to measure on it.
MAX_RESTARTS = 3


def add_real_matrices(options: argparse.ArgumentParser) -> None:
    folder = os.environ.get("TORCH_CSR_MATRICES")
    options.add_argument("--matrices", type=Path, default=folder, metavar="DIR", help="real matrices, as SciPy .npz")


def parse() -> argparse.Namespace:
    options = harness.parser(__doc__)
    sections = ", ".join(
        [*conversions.SECTIONS, *conversions.AWKWARD_SECTIONS, *products.SECTIONS, *products.REAL_SECTIONS]
    )
    options.add_argument("--section", nargs="+", default=["*"], metavar="GLOB", help=f"among {sections}")
    options.add_argument(
        "--matrix", nargs="+", default=["*"], metavar="GLOB", help="names of generated matrices, or of files"
    )
    options.add_argument("--width", nargs="+", type=int, default=workloads.WIDTHS, metavar="N")
    add_real_matrices(options)
    options.add_argument("--strategies", action="store_true", help="also time each product kernel, forced in turn")
    options.add_argument("--peers-from", type=Path, metavar="JSON", help="for tuning: reuse a run's peers' times")
    options.add_argument("--resume", nargs=2, type=int, default=(0, 0), help=argparse.SUPPRESS)  # job, restarts
    return options.parse_args()


def real_matrices(folder: Path | None, device: str) -> dict[str, Callable[[], Tensor]]:
    load = partial(torch_csr.load, device=device, dtype=torch.float32, index_dtype=torch.int64)
    paths = sorted(folder.glob("*.npz")) if folder else []
    return {path.stem: partial(load, path) for path in paths if "format" in np.load(path)}


def generated(recipes: dict[str, workloads.Recipe], device: str, index: torch.dtype) -> dict[str, Callable[[], Tensor]]:
    return {name: partial(workloads.build, recipe, device, torch.float32, index) for name, recipe in recipes.items()}


def list_jobs(args: argparse.Namespace) -> list[Job]:
    def chosen(names: Iterable[str], globs: list[str]) -> list[str]:
        return [name for name in names if any(fnmatch(name, glob) for glob in globs)]

    families = [
        (generated(workloads.DENSIFY, args.device, torch.int64), conversions.SECTIONS),
        (generated(conversions.AWKWARD, args.device, torch.int64), conversions.AWKWARD_SECTIONS),
        (generated(workloads.MULTIPLY, args.device, torch.int64), products.SECTIONS),
        (real_matrices(args.matrices, args.device), products.REAL_SECTIONS),
    ]
    return [
        (name, makers[name], {key: sections[key] for key in keys})
        for makers, sections in families
        if (keys := chosen(sections, args.section))
        for name in chosen(makers, args.matrix)
    ]


def run(contest: Contest, job: Job, earlier: dict[str, dict]) -> None:
    name, make, sections = job
    a = make()
    for key, section in sections.items():
        table = contest.report.table(key, section.title, peers=section.peers, uncounted=section.uncounted)
        try:
            for suffix, cells in section.rows(contest, a):
                old = earlier.get(key, {}).get("rows", {}).get(name + suffix, {})
                reused = {peer: old[peer] for peer in section.peers if peer in old and "ours" in cells}
                table.add(name + suffix, reused | cells)
        except Exception as error:
            contest.report.failed(error)
        synchronize(contest.report.device)


def restart_if_broken(report: harness.Report, next_job: int, restarts: int) -> None:
    """A fault in a kernel spoils the process's CUDA context for good, so a new process takes over."""
    try:
        synchronize(report.device)
    except RuntimeError:
        if restarts == MAX_RESTARTS:
            report.finish()
            raise SystemExit("Stopped: CUDA keeps failing") from None
        report.progress("CUDA failed; going on with the next matrix in a new process")
        report.save()
        resume = ["--resume", str(next_job), str(restarts + 1)]
        os.execv(sys.executable, [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], *resume])


def main() -> None:
    args = parse()
    jobs, (first, restarts) = list_jobs(args), args.resume
    if not jobs:
        raise SystemExit("No section and matrix match these options; see --help")
    report = harness.Report("gpu", args)
    if restarts and args.out:
        report.data = json.loads((args.out / "gpu.json").read_text())
    earlier = json.loads(args.peers_from.read_text())["tables"] if args.peers_from else {}
    if args.peers_from:
        report.data["peers_reused"] = True
    contest = Contest(report, args.width, with_peers=not args.peers_from, with_strategies=args.strategies)
    for number, job in enumerate(jobs[first:], first + 1):
        report.progress(f"matrix {number} of {len(jobs)}: {job[0]}")
        try:
            run(contest, job, earlier)
        except Exception as error:
            report.failed(error)
            restart_if_broken(report, number, restarts)
    report.finish()


if __name__ == "__main__":
    main()
