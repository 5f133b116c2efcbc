"""A copy that does not fit the running torch says so, and says how to mend it."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_csr import _installation, _native

KERNELS = _installation.LIBRARIES / "libaten_csr_kernels.so"
needs_cuda_build = pytest.mark.skipif(not _installation.has_cuda(), reason="needs a build with CUDA")


@pytest.fixture
def site(tmp_path):
    """A folder that holds a copy of the built package, with the running torch's binding alone."""
    others = [f"torch-{version}.*" for version in _installation.build_records() if version != str(torch.__version__)]
    shutil.copytree(_installation.PACKAGE, tmp_path / "torch_csr", ignore=shutil.ignore_patterns(*others))
    return tmp_path


def python(site, *args):
    return subprocess.run([sys.executable, *args], cwd=site, capture_output=True, text=True, timeout=300)


def refusal(site):
    process = python(site, "-c", "import torch_csr")
    assert process.returncode == 1
    assert "undefined symbol" not in process.stderr
    return process.stderr.rpartition("ImportError: ")[2]


def add_binding(site, version):
    """One that fails if it is loaded."""
    record = {**_installation.build_record(), "torch": version}
    (site / "torch_csr" / "_lib" / f"torch-{version}.json").write_text(json.dumps(record))
    (site / "torch_csr" / "_lib" / f"torch-{version}.so").touch()


def binding(site):
    return site / "torch_csr" / "_lib" / _installation.BINDING.name


def test_the_binding_of_the_running_torch_is_chosen(site):
    for version in ("2.10.0+cpu", "2.99.0+cu128"):
        add_binding(site, version)
    process = python(site, "-m", "torch_csr", "--info")
    assert process.returncode == 0, process.stderr
    assert f"built for torch: 2.10.0+cpu, {torch.__version__}, 2.99.0+cu128\n" in process.stdout


def test_another_torch_is_named_and_info_still_prints(site):
    add_binding(site, "2.12.7+cu128")
    binding(site).unlink()
    process = python(site, "-m", "torch_csr", "--info")
    assert process.returncode == 1
    assert f"built for torch 2.12.7+cu128, and this is torch {torch.__version__}." in process.stderr
    assert f"{sys.executable} -m pip install --no-build-isolation" in process.stderr
    assert process.stderr.endswith(f" {binding(site).parent}/source.tar.gz\n")
    assert process.stdout.count("built for torch: 2.12.7+cu128") == 1


@pytest.mark.parametrize("missing", [".so", ".json"])
def test_an_unbuilt_copy_says_so(site, missing):
    binding(site).with_suffix(missing).unlink()
    assert "has not been built" in refusal(site)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_unresolved_symbol_is_explained(site):
    source = "extern int of_another_torch; int* use = &of_another_torch;"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", binding(site)]
    subprocess.run(command, input=source, text=True, check=True)
    assert "linked against another build of torch" in refusal(site)


@needs_cuda_build
def test_missing_kernels_are_named(site):
    binding(site).with_name(KERNELS.name).unlink()
    assert f"does not load: {KERNELS.name}" in refusal(site)


@needs_cuda_build
@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_the_kernels_need_the_shared_cuda_runtime_and_no_torch():
    needed = re.findall(r"NEEDED.*\[(\w+)", subprocess.check_output(["readelf", "--dynamic", KERNELS], text=True))
    assert "libcudart" in needed
    assert [name for name in needed if name.startswith(("libtorch", "libc10"))] == []


def test_the_command_keeps_a_checkout_editable(tmp_path, monkeypatch):
    (tmp_path / "aten_csr").mkdir()
    monkeypatch.setattr(_installation, "PACKAGE", tmp_path / "torch_csr")
    assert _installation.rebuild_command().endswith(f"--editable {tmp_path}")


@pytest.mark.parametrize("torch_cuda", ["13.0", None])
@pytest.mark.parametrize("built_cuda", ["13.0", None])
def test_the_command_does_not_drop_the_kernels(monkeypatch, torch_cuda, built_cuda):
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(_installation, "build_records", lambda: {"a": {"cuda": None}, "b": {"cuda": built_cuda}})
    assert ("TORCH_CSR_CUDA=1 " in str(_native._refusal(""))) == bool(torch_cuda and built_cuda)


def test_the_import_leaves_setuptools_alone(site):
    program = "import sys; sys.modules['wheel'] = None; import torch_csr; assert 'setuptools' not in sys.modules"
    process = python(site, "-c", program)
    assert process.returncode == 0, process.stderr


def test_the_command_first_installs_missing_build_tools(monkeypatch):
    monkeypatch.setitem(sys.modules, "setuptools", None)
    assert _installation.rebuild_command().startswith(f"{sys.executable} -m pip install setuptools wheel ninja && ")


def test_a_build_without_cuda_says_how_to_get_kernels(monkeypatch):
    monkeypatch.setattr(_installation, "has_cuda", lambda: False)
    message = _native.missing_kernels(torch.device("cuda"))
    assert "built without CUDA" in message
    assert f"TORCH_CSR_CUDA=1 TORCH_CUDA_ARCH_LIST=native {sys.executable} -m pip install" in message


def test_the_package_is_marked_as_typed():
    assert Path(_installation.PACKAGE, "py.typed").exists()
