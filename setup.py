"""Builds `torch_csr/_lib`: a binding for the present torch and, with CUDA, the library of kernels that it loads.

docs/install.md describes the environment variables that steer it.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zlib
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext

try:
    import torch
except ModuleNotFoundError:
    raise SystemExit("torch_csr builds against torch. Install that first, or leave out --no-build-isolation") from None

TORCH = str(torch.__version__)
BUILD = Path("build", "native")
# Ampere, Ada and Hopper run these as they are; newer GPUs compile the PTX on first use.
ARCHITECTURES_WITHOUT_GPU = "8.0;9.0+PTX"
# The header of aten_csr/precompiled/ that the sources of each folder start from.
PRECOMPILED = {"overrides": "operators.h", "ops": "operators.h", "cpu": "backends.h", "cuda": "backends.h"}


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return shutil.which("nvcc", path=Path(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def toolkit_of(nvcc: str) -> Path:
    """Asks nvcc where its toolkit is, since the one on PATH may be a link or a wrapper script."""
    steps = subprocess.run([nvcc, "--dryrun", "-x", "cu", "-c", os.devnull], capture_output=True, text=True).stderr
    top = re.search(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)
    if top and Path(top[1], "bin", "nvcc").exists():
        return Path(top[1]).resolve()
    return Path(nvcc).parent.parent


def choose_toolkit() -> Path | None:
    """The CUDA toolkit to build with, or None for a CPU-only build."""
    choice = os.environ.get("TORCH_CSR_CUDA", "")
    if choice not in ("", "0", "1"):
        raise SystemExit(f"TORCH_CSR_CUDA must be 0, 1 or unset, not {choice!r}")
    nvcc = find_nvcc()
    if choice == "1" and torch.version.cuda is None:
        raise SystemExit(f"TORCH_CSR_CUDA=1, but torch {torch.__version__} was built without CUDA")
    if choice == "1" and nvcc is None:
        raise SystemExit("TORCH_CSR_CUDA=1, but nvcc was not found. Put it on PATH or set CUDA_HOME")
    if choice == "0" or torch.version.cuda is None or nvcc is None:
        return None
    release = re.search(r"release ((\d+)\.\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    if release and release[2] != torch.version.cuda.split(".")[0]:
        raise SystemExit(
            f"{nvcc} is CUDA {release[1]}, but torch {torch.__version__} uses CUDA {torch.version.cuda}. "
            "Set CUDA_HOME to a toolkit of the same major version, or TORCH_CSR_CUDA=0 to build for the CPU alone"
        )
    return toolkit_of(nvcc)


if torch.__version__ < (2, 11):
    raise SystemExit(f"torch_csr needs torch 2.11 or newer, and this is torch {torch.__version__}")
if {"dist_info", "bdist_wheel"} & set(sys.argv) and not any(
    map(find_spec, ["wheel", "setuptools.command.bdist_wheel"])
):
    raise SystemExit(f"This setuptools is too old to build a wheel alone. Run: {sys.executable} -m pip install wheel")

# ninja may sit in a virtual environment that is not activated; without it the build is serial and never incremental.
os.environ["PATH"] = os.environ.get("PATH", os.defpath) + os.pathsep + sysconfig.get_path("scripts")
TOOLKIT = choose_toolkit()
if TOOLKIT:
    os.environ["CUDA_HOME"] = str(TOOLKIT)
    if os.environ.get("TORCH_CUDA_ARCH_LIST", "") in ("", "native") and torch.cuda.device_count() == 0:
        os.environ["TORCH_CUDA_ARCH_LIST"] = ARCHITECTURES_WITHOUT_GPU

from torch.utils import cpp_extension  # noqa: E402  It reads CUDA_HOME on import.


def words_of(*variables: str) -> list[str]:
    return [word for name in variables for word in shlex.split(os.environ.get(name, ""))]


CXX = shlex.split(cpp_extension.get_cxx_compiler())
EXTRA_FLAGS = words_of("TORCH_CSR_CXXFLAGS")
# Linked dynamically, so that torch and the kernels share one runtime and torch sees their launch errors.
CUDA_RUNTIME = [f"-L{TOOLKIT}/lib64", f"-L{TOOLKIT}/lib", "-lcudart"]


class Step(NamedTuple):
    """Paths are relative to the project, so that a compiler cache serves every copy of it."""

    output: Path
    inputs: list[Path]
    command: list[str | Path]


def sources(folder: str) -> list[Path]:
    return [path for path in sorted(Path("aten_csr", folder).rglob("*")) if path.suffix in (".cpp", ".cu")]


def translation_units(name: str, folder: Path) -> list[Path]:
    """Outside cpu/, most of a file's time goes to torch's templates, so a dozen files are compiled as one."""
    files, size = sources(name), 12
    if name == "cpu":
        return files
    units = []
    for first in range(0, len(files), size):
        unit = folder / f"{name}-{first // size}.cpp"
        text = "".join(f'#include "{file}"\n' for file in files[first : first + size])
        if not unit.exists() or unit.read_text() != text:  # Writing would make it out of date.
            unit.write_text(text)
        units.append(unit)
    return units


def compile_step(compiler: list[str | Path], source: Path, output: Path, *after: Path) -> Step:
    return Step(output, [source, *after], [*compiler, "-I.", "-MMD", "-MF", f"{output}.d", "-c", source, "-o", output])


def link_step(output: Path, inputs: list[Path], flags: list[str]) -> Step:
    strip = [] if "-g" in EXTRA_FLAGS else ["-s"]
    flags = [*strip, *words_of("LDFLAGS"), *flags, *EXTRA_FLAGS]
    return Step(output, inputs, [*CXX, "-shared", *inputs, *flags, "-o", output])


def host_compiler(*flags: str) -> list[str | Path]:
    common = ["-O3", "-DNDEBUG", "-fwrapv", "-fPIC", "-Wall"]
    return [*CXX, *words_of("CPPFLAGS", "CFLAGS", "CXXFLAGS"), *common, *flags, *EXTRA_FLAGS]


def nvcc_flags() -> list[str]:
    extra = words_of("TORCH_CSR_NVCCFLAGS")
    flags = ["-std=c++17", "-O3", "--extended-lambda", "--expt-relaxed-constexpr", "-Xfatbin=-compress-all"]
    # torch adds no architecture if `extra` names one.
    flags += ["-Xcompiler=-fPIC", *cpp_extension._get_cuda_arch_flags(extra), *extra]
    return flags + (["-ccbin", os.environ["CC"]] if "CC" in os.environ else [])


def architectures() -> str:
    """Those that the flags name, such as "9.0, 9.0 PTX"."""
    codes = re.findall(r"code=(sm|compute)_(\d+)", " ".join(nvcc_flags()))
    found = sorted((int(number) / 10, "" if kind == "sm" else " PTX") for kind, number in codes)
    return ", ".join(f"{capability}{kind}" for capability, kind in found)


def kernel_steps() -> list[Step]:
    """The last step links the library. No step depends on torch's release, so all bindings share them."""
    flags = nvcc_flags()
    folder = BUILD / f"kernels-{zlib.crc32(shlex.join(flags).encode()):08x}"
    compilers = {
        ".cu": [*(words_of("PYTORCH_NVCC") or [f"{TOOLKIT}/bin/nvcc"]), *flags],
        ".cpp": host_compiler("-std=c++17", f"-isystem{TOOLKIT}/include"),
    }
    objects = [compile_step(compilers[source.suffix], source, folder / f"{source}.o") for source in sources("kernels")]
    name, exports = "libaten_csr_kernels.so", Path("aten_csr/kernels/exports.map")
    link = [*CUDA_RUNTIME, f"-Wl,-soname={name},--version-script={exports},--no-undefined"]
    library = link_step(folder / name, [step.output for step in objects], link)
    return [*objects, library._replace(inputs=[*library.inputs, exports])]


def binding_steps(kernels: list[Path]) -> list[Step]:
    """The last step links the library."""
    folder = BUILD / f"torch-{TORCH}-{'cuda' if TOOLKIT else 'cpu'}"
    # Through this link the commands are the same wherever torch is installed, as it is anew for each isolated build.
    site = folder / "site"
    folder.mkdir(parents=True, exist_ok=True)
    site.unlink(missing_ok=True)
    site.symlink_to(Path(torch.__file__).parent.parent)

    # OpenMP is compiled in but not linked, so that the runtime that torch has loaded is the only one.
    flags = ["-std=c++17" if TORCH.startswith("2.11.") else "-std=c++20", "-fopenmp", "-fvisibility=hidden"]
    # Without the macro, several of ATen's headers include all of its operators.
    flags += [f"-isystem{site}/torch/include", "-DAT_PER_OPERATOR_HEADERS"]
    flags += ["-falign-loops=32"]  # The loop over a short row takes a tenth longer where it crosses a cache line.
    libraries = [f"-L{site}/torch/lib", "-lc10", "-ltorch_cpu"]
    if TOOLKIT:
        # torch's CUDA wheels bring cuSPARSE and its headers, which a compiler-only toolkit lacks.
        flags += ["-DATEN_CSR_WITH_CUDA", f"-isystem{TOOLKIT}/include", f"-idirafter{TOOLKIT}/include/cccl"]
        flags += [f"-idirafter{path}" for path in sorted(site.glob("nvidia/*/include"))]
        cusparse = next(site.glob("nvidia/*/lib/libcusparse.so.*"), None)
        libraries += [f"-L{cusparse.parent}", f"-l:{cusparse.name}"] if cusparse else ["-lcusparse"]
        libraries += [*CUDA_RUNTIME, "-lc10_cuda", "-ltorch_cuda", "-Wl,-rpath,$ORIGIN"]

    compiler, headers = host_compiler(*flags), Path("aten_csr/precompiled")
    precompiled = {
        name: compile_step([*compiler, "-x", "c++-header"], headers / name, folder / f"{name}.gch")
        for name in PRECOMPILED.values()
    }
    # GCC finds the compiled header first. ccache sees only the header's text, and so needs no settings for it.
    compiler += [f"-iquote{folder}", f"-iquote{headers}"]
    objects = [
        compile_step([*compiler, "-include", header], source, folder / f"{source.name}.o", precompiled[header].output)
        for name, header in PRECOMPILED.items()
        if TOOLKIT or name != "cuda"
        for source in translation_units(name, folder)
    ]
    library = link_step(folder / f"torch-{TORCH}.so", [step.output for step in objects] + kernels, libraries)
    return [*precompiled.values(), *objects, library]


def run_steps(steps: list[Step]) -> None:
    """With ninja, in parallel and only those that are out of date."""
    lines = [f"builddir = {BUILD}", "rule step", "  command = $line", "  description = $out"]
    commands = [[str(word) for word in step.command] for step in steps]
    for step, command in zip(steps, commands):
        step.output.parent.mkdir(parents=True, exist_ok=True)
        lines += [f"build {step.output}: step {' '.join(map(str, step.inputs))}"]
        lines += [f"  line = {shlex.join(command).replace('$', '$$')}"]
        lines += [f"  depfile = {step.output}.d"] if "-MF" in command else []
    if cpp_extension.is_ninja_available():
        (BUILD / "build.ninja").write_text("\n".join(lines) + "\n")
        jobs = os.environ.get("MAX_JOBS", "")
        commands = [["ninja", "-f", str(BUILD / "build.ninja"), *(["-j", jobs] if jobs.isdigit() else [])]]
    for command in commands:
        if subprocess.call(command):
            raise SystemExit("torch_csr did not compile. The compiler's messages are above")


def pack_sources(archive: Path) -> None:
    """With these an installed copy can be built again, for another torch or GPU."""
    files = [*map(Path, ["setup.py", "pyproject.toml", "README.md", "LICENSE", "torch_csr/py.typed"])]
    files += [*Path("torch_csr").rglob("*.py"), *Path("aten_csr").rglob("*.*")]
    with tarfile.open(archive, "w:gz") as tar:
        for file in sorted(files):
            tar.add(file, f"torch_csr/{file}")


class BuildLibraries(build_ext):
    def run(self) -> None:
        kernels = kernel_steps() if TOOLKIT else []
        libraries = [step.output for step in kernels[-1:]]
        binding = binding_steps(libraries)
        run_steps(kernels + binding)

        # An earlier build's binding must go, since it may not fit these kernels.
        folder = Path("." if self.inplace else self.build_lib, "torch_csr", "_lib")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for library in [*libraries, binding[-1].output]:
            shutil.copy(library, folder)
        if not self.inplace:
            pack_sources(folder / "source.tar.gz")
        record = {
            "version": self.distribution.get_version(),
            "torch": TORCH,
            "cuda": torch.version.cuda if TOOLKIT else None,
            "architectures": architectures() if TOOLKIT else None,
            "compiler": subprocess.getoutput(shlex.join([*CXX, "--version"])).partition("\n")[0],
        }
        (folder / f"torch-{TORCH}.json").write_text(json.dumps(record, indent=2) + "\n")


class WithLibraries(Distribution):
    """The libraries use no Python symbol, so they are no extension modules. They still tie a wheel to a platform."""

    def has_ext_modules(self) -> bool:
        return True


if "bdist_wheel" in sys.argv:
    for staged in Path("build").glob("lib.*"):  # setuptools would pack what earlier builds left there.
        shutil.rmtree(staged)

setup(
    distclass=WithLibraries,
    cmdclass={"build_ext": BuildLibraries},
    # torch's C++ interface changes with every release, so a binding fits only the torch that built it.
    install_requires=[f"torch=={TORCH.split('+')[0]}", "safetensors[torch]>=0.5"],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
