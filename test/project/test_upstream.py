"""The patch series applies to stand-ins for PyTorch's files, passes PyTorch's checks, compiles and passes its tests."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support.checks import run_python
from torch.testing._internal.check_kernel_launches import check_code_for_cuda_kernel_launches
from torch.utils.hipify.hipify_python import hipify

from benchmarks import tables
from tools import upstream, upstream_build
from tools.patches import series
from tools.patches.edits import Misfit, Replace

RESULTS = json.loads((series.PARTS / "results.json").read_text())
SOURCES = [
    path
    for patch in series.SERIES
    for path in (series.PARTS / patch.name).glob("*")
    if path.suffix in (".h", ".cuh", ".inc")
]


def git(checkout, *args):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *args], cwd=checkout, text=True)


def generate(checkout, *options):
    command = [sys.executable, upstream.__file__, checkout, checkout.parent / "series", *options]
    return subprocess.run(command, cwd=checkout.parent, capture_output=True, text=True)


def assert_refused(checkout, complaint, *options):
    process = generate(checkout, *options)
    assert process.returncode == 1 and complaint in process.stderr and "Traceback" not in process.stderr
    assert not (checkout.parent / "series").exists()


@pytest.fixture
def checkout(tmp_path):
    series.write_touched(tmp_path / "pytorch", upstream_build.stand_in())
    return tmp_path / "pytorch"


@pytest.fixture
def patched(checkout):
    git(checkout, "init", "--quiet")
    git(checkout, "add", ".")
    git(checkout, "commit", "--quiet", "--message", "Base")
    process = generate(checkout)
    assert process.returncode == 0, process.stderr
    assert git(checkout, "status", "--porcelain") == ""
    git(checkout, "am", "--whitespace=error", *process.stdout.splitlines())
    shutil.rmtree(checkout.parent / "series")
    return checkout


def test_each_patch_is_small_and_has_tests_and_figures(patched):
    for age, patch in enumerate(reversed(series.SERIES)):
        changes = [line.split() for line in git(patched, "show", "--format=", "--numstat", f"HEAD~{age}").splitlines()]
        # PyTorch's own lines that a patch removes come on top: 550 at most.
        assert sum(int(added) for added, _, _ in changes) < 1000 - (550 if patch.name == "csrmm" else 150)
        assert "+    def test_" in git(patched, "show", f"HEAD~{age}", "--", series.TESTS)
        message = " ".join(git(patched, "show", "--format=%B", "--no-patch", f"HEAD~{age}").split())
        for key in patch.figures:
            assert f"{tables.summary(RESULTS['tables'][key], 'stock')[0]:.2f}x in the geometric mean" in message
    log = git(patched, "log", "--format=%B")
    assert all(f"pytorch/pytorch#{issue}" in log for issue in (59058, 59101, 59104, 58899, 59099))


@pytest.mark.parametrize("patch", series.SERIES, ids=lambda patch: patch.name)
def test_no_patch_needs_an_anchor_from_another(patch):
    files = upstream_build.stand_in()
    for edit in patch.edits:
        edit.apply(files)
    assert files != upstream_build.stand_in()
    compile(files[series.TESTS], series.TESTS, "exec")


def test_the_added_code_passes_the_launch_checker_and_hipify(tmp_path):
    code = "".join(path.read_text() for path in SOURCES)
    assert "<<<" in code and check_code_for_cuda_kernel_launches(code) == 0
    assert not re.findall(r'#include (?:"|<cub/)|__assert_fail|__shfl|__ballot|warpSize|aten_csr|\t', code)

    source = tmp_path / series.CSR_CUDA
    source.parent.mkdir(parents=True)
    source.write_text(code)
    converted = hipify(str(tmp_path), output_directory=str(tmp_path), includes=[str(source)], show_progress=False)
    with open(converted[str(source)].hipified_path) as hip:
        assert not re.findall(r"\b(?:cuda|cusparse)[A-Z]\w*|\bCUSPARSE_\w*", hip.read())


@pytest.mark.skipif(not (torch.version.cuda and shutil.which("nvcc")), reason="needs nvcc and a CUDA build of torch")
def test_the_series_builds_and_its_tests_pass_on_the_cpu_and_any_cuda_device(tmp_path):
    options = ["-arch=native"] if torch.cuda.is_available() else ["-arch=compute_90", "--Ofast-compile=max"]
    library = upstream_build.build(tmp_path, options)
    code = f"import pytest, torch; torch.ops.load_library({str(library)!r}); exit(pytest.main(['-q', 'test']))"
    process = run_python(code, cwd=tmp_path)
    assert process.returncode == 0 and " passed" in process.stdout, process.stdout[-4000:] + process.stderr[-4000:]


def test_an_edit_takes_whole_lines_of_its_own_function():
    files = {"a.cpp": "void f() {\n  a;\n}\nvoid g() {\n  a;\n  b(\n    1);\n  c;\n}\n"}
    Replace("a.cpp", "a; b( 1", "  new;\n", function="void g(").apply(files)
    assert files == {"a.cpp": "void f() {\n  a;\n}\nvoid g() {\n  new;\n  c;\n}\n"}
    with pytest.raises(Misfit, match=r"`c;` once in `void f\(` of a.cpp"):
        Replace("a.cpp", "a;", until="c;", function="void f(").apply(files)


@pytest.mark.parametrize(
    ("path", "old", "new", "complaint"),
    [
        (series.CSR_CPU, "auto commonDtype", "auto dtype", f"`{series.ADD_CPU}` of {series.CSR_CPU}, but found it 0"),
        (series.CSR_CUDA, "#include <algorithm>\n", "#include <algorithm>\n" * 2, "but found it 2 times"),
        (series.TESTS, "test_sparse_addmm", "test_renamed", f"`def test_sparse_addmm(` once in {series.TESTS}"),
    ],
)
def test_a_misfit_is_named_and_nothing_is_written(checkout, path, old, new, complaint):
    (checkout / path).write_text((checkout / path).read_text().replace(old, new))
    assert_refused(checkout, complaint)


def test_a_missing_file_is_named(checkout):
    (checkout / series.CONVERSIONS).unlink()
    assert_refused(checkout, f"has no {series.CONVERSIONS}")


def test_a_patched_checkout_is_refused(patched):
    assert_refused(patched, "already has")


def test_a_folder_that_is_no_checkout_is_refused(tmp_path):
    assert_refused(tmp_path / "elsewhere", "is not a PyTorch checkout")


def test_the_figures_of_torch_csr_are_not_quoted_for_the_patches(checkout):
    assert_refused(checkout, "lack the table", "--results", series.PARTS.parents[1] / "docs/results/gpu.json")


def test_other_json_is_refused(checkout, tmp_path):
    (tmp_path / "list.json").write_text("[]")
    assert_refused(checkout, "lack the table", "--results", tmp_path / "list.json")


def test_the_docs_hold_the_stored_results():
    page = (series.PARTS.parents[1] / "docs/upstreaming.md").read_text()
    assert tables.render_speedups(RESULTS["tables"].values()) in page
