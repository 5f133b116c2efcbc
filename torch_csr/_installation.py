"""What this copy was built for and how to build it again. Works without the compiled library."""

import json
import os
import platform
import shlex
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

PACKAGE = Path(__file__).resolve().parent
LIBRARY = PACKAGE / "_C.abi3.so"


def build_record() -> dict[str, Any] | None:
    """What setup.py wrote beside the library, or None if there is no complete build."""
    try:
        return json.loads((PACKAGE / "_build.json").read_text()) if LIBRARY.exists() else None
    except (OSError, ValueError):
        return None


def _installed_from() -> str | None:
    """The source that pip built this copy from, if pip kept a record of one."""
    installed = next(iter(metadata.distributions(name="torch_csr", path=[str(PACKAGE.parent)])), None)
    origin = json.loads(installed.read_text("direct_url.json") or "{}") if installed else {}
    if vcs := origin.get("vcs_info"):
        return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"
    url = origin.get("url")
    return url if url and not url.endswith(".whl") else None


def _can_build_wheels() -> bool:
    return bool(find_spec("setuptools") and (find_spec("wheel") or find_spec("setuptools.command.bdist_wheel")))


def rebuild_advice() -> str:
    """A sentence that ends in the one command that builds this copy for the running torch."""
    if (PACKAGE.parent / "aten_csr").is_dir():
        where, target = "", ["--editable", str(PACKAGE.parent)]
    elif source := _installed_from():
        where, target = "", ["--no-cache-dir", source]
    else:
        where, target = " in torch_csr's source folder", ["."]
    pip = [sys.executable, "-m", "pip", "install"]
    command = shlex.join([*pip, "--no-build-isolation", "--no-deps", "--force-reinstall", *target])
    if not _can_build_wheels():
        command = f"{shlex.join([*pip, 'setuptools>=70.1'])} && {command}"
    return f"To build it for this torch, run{where}:\n    {command}"


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _gpus() -> str:
    if not torch.cuda.is_available():
        return "none"
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return "; ".join(f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in found)


def _driver() -> str:
    try:
        return Path("/sys/module/nvidia/version").read_text().strip()
    except OSError:
        return "not found"


def describe() -> str:
    """What a bug report needs."""
    built = build_record() or {}
    back_ends = f"CPU, CUDA {built['cuda']} for {built['architectures']}" if built.get("cuda") else "CPU only"
    facts = {
        "torch_csr": f"{built.get('version', 'not built')} in {PACKAGE}",
        "built for torch": built.get("torch", "none"),
        "back ends": back_ends if built else "none",
        "compiler": built.get("compiler", "none"),
        "torch": f"{torch.__version__} in {Path(torch.__file__).parent}",
        "torch's CUDA": torch.version.cuda or "none",
        "GPUs": _gpus(),
        "NVIDIA driver": _driver(),
        "CPU": f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
        "Python": f"{platform.python_version()} at {sys.executable}",
        "platform": platform.platform(),
        "NumPy": _version("numpy"),
        "SciPy": _version("scipy"),
    }
    return "\n".join(f"{name + ':':17}{fact}" for name, fact in facts.items())
