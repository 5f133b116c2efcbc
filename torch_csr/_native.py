"""Loads this torch's binding, which registers `torch.ops.aten_csr`, or says how to mend the installation."""

import sys

import torch

from . import _installation


def _refusal(problem: str) -> ImportError:
    # Without nvcc the build must stop, or it would replace the kernels by a library for the CPU alone.
    needs_cuda = torch.version.cuda and any(record["cuda"] for record in _installation.build_records().values())
    settings = ["TORCH_CSR_CUDA=1"] if needs_cuda else []
    message = f"{problem} To build it for this torch, run:\n    {_installation.rebuild_command(*settings)}"
    # `python -m` imports the package before __main__ runs, and a broken installation needs --info most.
    if sys.orig_argv[-3:] == ["-m", "torch_csr", "--info"]:
        print(_installation.describe(), flush=True)
        raise SystemExit(message)
    return ImportError(message, name="torch_csr")


def _load() -> None:
    built = _installation.build_records()
    if not built:
        raise _refusal(
            f"torch_csr in {_installation.PACKAGE} has not been built. "
            "If you installed another copy, start Python outside the source folder."
        )
    versions = f"torch_csr was built for torch {' and '.join(built)}, and this is torch {torch.__version__}"
    if str(torch.__version__) not in built:
        raise _refusal(f"{versions}.")
    try:
        torch.ops.load_library(str(_installation.BINDING))
    except OSError as error:
        cause = str(error.__cause__ or error)
        if "undefined symbol" in cause:
            cause = "it was linked against another build of torch or CUDA"
        raise _refusal(f"{versions}, but its library does not load: {cause}.") from None
    if _installation.has_cuda():
        torch.ops.aten_csr._set_rebuild_command(_command_for_gpus())


def _command_for_gpus() -> str:
    return _installation.rebuild_command("TORCH_CSR_CUDA=1", "TORCH_CUDA_ARCH_LIST=native")


def missing_kernels(device: torch.device) -> str:
    """Empty if our kernels run on the GPU `device`, and otherwise a message that says how to rebuild them."""
    if _installation.has_cuda():
        return torch.ops.aten_csr._missing_kernels(device)
    return f"torch_csr was built without CUDA. Put nvcc on PATH or set CUDA_HOME, and run:\n    {_command_for_gpus()}"


_load()
