"""What this copy was built for and how to build it again. Works without the compiled library."""

import contextlib
import functools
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
LIBRARIES = PACKAGE / "_lib"
BINDING = LIBRARIES / f"torch-{torch.__version__}.so"


def build_records() -> dict[str, dict[str, Any]]:
    """What setup.py wrote beside each binding, by the version of its torch."""
    records = []
    for binding in sorted(LIBRARIES.glob("torch-*.so")):
        with contextlib.suppress(OSError, ValueError):  # The build did not finish.
            records.append(json.loads(binding.with_suffix(".json").read_text()))
    return {record["torch"]: record for record in records}


@functools.cache
def build_record() -> dict[str, Any]:
    """That of the binding for the running torch."""
    return build_records()[str(torch.__version__)]


def has_cuda() -> bool:
    return bool(build_record()["cuda"])


def _can_build_wheels() -> bool:
    """Runs on every import, so it must not import setuptools, as looking for one of its submodules would."""
    tools = find_spec("setuptools")
    if tools is None or tools.origin is None:
        return False
    return bool(find_spec("wheel")) or (Path(tools.origin).parent / "command" / "bdist_wheel.py").exists()


def rebuild_command(*settings: str) -> str:
    """The one command that builds this copy for the running torch, with `settings` in its environment."""
    if (PACKAGE.parent / "aten_csr").is_dir():
        target = ["--editable", str(PACKAGE.parent)]
    else:
        target = ["--no-cache-dir", str(LIBRARIES / "source.tar.gz")]
    pip = [sys.executable, "-m", "pip", "install"]
    command = shlex.join([*settings, *pip, "--no-build-isolation", "--no-deps", "--force-reinstall", *target])
    return command if _can_build_wheels() else f"{shlex.join(pip)} setuptools wheel ninja && {command}"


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
    records = build_records()
    built = records.get(str(torch.__version__)) or next(iter(records.values()), {})
    back_ends = f"CPU, CUDA {built['cuda']} for {built['architectures']}" if built.get("cuda") else "CPU only"
    facts = {
        "torch_csr": f"{built.get('version', 'not built')} in {PACKAGE}",
        "built for torch": ", ".join(records) or "none",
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
