"""Runs the round trip to CSR, an add and a product on a matrix, checks them, and times them against stock PyTorch."""

import argparse
import sys
import warnings

import torch

from . import _installation, _native
from ._cli import demo
from ._io.load import load_on_cpu

# Every row costs the demo memory, so without a limit a file of two lines could exhaust it.
MAX_EMPTY_ROWS = 10_000_000


def _default_device() -> str:
    if not torch.cuda.is_available():
        return "cpu"
    if message := _native.missing_kernels(torch.device("cuda")):
        print(f"The demo runs on the CPU, because {message}")
        return "cpu"
    return "cuda"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_csr", description=__doc__)
    matrix_help = f"a Matrix Market or SciPy .npz file with at most {MAX_EMPTY_ROWS:,} more rows than entries"
    parser.add_argument("matrix", nargs="?", help=f"{matrix_help} (default: a generated matrix)")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU if there is one")
    parser.add_argument("--info", action="store_true", help="print what a bug report needs, and stop")
    args = parser.parse_args()
    if args.info:
        print(_installation.describe())
        return 0
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no GPU")

    warnings.filterwarnings("ignore", "Sparse (.* tensor support is in beta|invariant checks are implicitly)")
    device = args.device or _default_device()
    torch.manual_seed(0)
    try:
        a = demo.generate(device) if args.matrix is None else load_on_cpu(args.matrix, max_empty_rows=MAX_EMPTY_ROWS)
        return 0 if demo.run(a.to(device), args.matrix or "generated matrix") else 1
    except (OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
