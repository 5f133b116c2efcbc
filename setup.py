"""Builds `torch_csr/_C`, with CUDA when torch has it and nvcc is found."""

import os
from pathlib import Path

from setuptools import setup
from torch.utils import cpp_extension

ROOT = Path(__file__).resolve().parent


def sources(*rooms: str) -> list[str]:
    found = (path for room in rooms for path in (ROOT / "aten_csr" / room).rglob("*"))
    return sorted(str(path.relative_to(ROOT)) for path in found if path.suffix in (".cpp", ".cu"))


def extension() -> object:
    options = {
        "include_dirs": [str(ROOT)],
        "extra_compile_args": {"cxx": ["-O3", "-g0", "-fopenmp"], "nvcc": ["-O3"]},
        "py_limited_api": True,
    }
    host = sources("ops", "overrides", "cpu")
    if os.environ.get("TORCH_CSR_CUDA") != "1":
        return cpp_extension.CppExtension("torch_csr._C", host, **options)
    macros = [("ATEN_CSR_WITH_CUDA", None)]
    return cpp_extension.CUDAExtension("torch_csr._C", host + sources("cuda", "kernels"), define_macros=macros, **options)


setup(
    name="torch_csr",
    packages=["torch_csr"],
    ext_modules=[extension()],
    cmdclass={"build_ext": cpp_extension.BuildExtension},
)
