"""Loads the compiled library, which registers `torch.ops.aten_csr`, or says how to mend the installation."""

import sys

import torch

from . import _installation


def _refusal(problem: str) -> ImportError:
    message = f"{problem} {_installation.rebuild_advice()}"
    # `python -m` imports the package before __main__ runs, and a broken installation needs --info most.
    if sys.orig_argv[-3:] == ["-m", "torch_csr", "--info"]:
        print(_installation.describe(), flush=True)
        raise SystemExit(message)
    return ImportError(message, name="torch_csr")


def _load() -> None:
    built = _installation.build_record()
    if built is None:
        raise _refusal(
            f"torch_csr in {_installation.PACKAGE} has not been built. "
            "If you installed another copy, start Python outside the source folder."
        )
    versions = f"torch_csr was built for torch {built['torch']}, and this is torch {torch.__version__}"
    if built["torch"] != str(torch.__version__):
        raise _refusal(f"{versions}.")
    try:
        torch.ops.load_library(str(_installation.LIBRARY))
    except OSError as error:
        cause = str(error.__cause__ or error)
        if "undefined symbol" in cause:
            cause = "it was linked against another build of torch or CUDA"
        raise _refusal(f"{versions}, but its library does not load: {cause}.") from None


_load()
