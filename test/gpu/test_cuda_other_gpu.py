"""On a GPU that the build has no kernels for, `enable()` leaves programs to PyTorch and the explicit API explains."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support.checks import run_python

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")]

ROOT = Path(__file__).parents[2]
START = """
import ctypes, sys, warnings
import pytest, torch
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
import torch_csr

warnings.simplefilter("ignore")
warnings.filterwarnings("always", ".*torch_csr")
ADVICE = r"(?s)built for other GPUs than the .*sm_\\d+.*TORCH_CUDA_ARCH_LIST=native .* -m pip install"
"""

DROP_IN = """
def program(device):
    x = torch.arange(20.0, device=device).remainder(3).reshape(4, 5)
    a, b = x.to_sparse_csr().requires_grad_(), x.t().clone().requires_grad_()
    product = torch.sparse.mm(a, b)
    (product.sum() + a.to_dense().sum()).backward()
    c = a.detach()
    results = [product, a.grad, b.grad, x + c, c + c, c * c, c.sin(), c[1], c.to_sparse_csc(), c @ x[0]]
    results += [x[None] @ c.t(), a * a]
    return [result.detach().to_dense().cpu() for result in results]

torch_csr.enable()
assert not torch.cuda.is_initialized()
with pytest.warns(UserWarning, match=ADVICE) as caught:
    results = program("cuda")
    program("cuda")
assert sum("torch_csr" in str(warning.message) for warning in caught) == 1
assert torch_csr._dropin.total_hits() == 0
torch.testing.assert_close(results, program("cpu"))
assert torch_csr._dropin.total_hits() > 0
"""

EXPLICIT = """
x = torch.eye(3, device="cuda")
layer = torch_csr.nn.SparseLinear(torch_csr.from_dense(x.cpu()))
for call in (lambda: torch_csr.from_dense(x), lambda: torch_csr.mm(x.to_sparse_csr(), x), lambda: layer.cuda()(x)):
    with pytest.raises(RuntimeError, match=ADVICE):
        call()
assert (x @ x).sum().item() == 3
"""

PYG = """
from torch_geometric.nn import GAT
model, x, edges = GAT(4, 8, 1).cuda(), torch.rand(3, 4).cuda(), torch.tensor([[0, 1, 2], [1, 2, 0]]).cuda()
expected = model(x, edges)
with pytest.warns(UserWarning, match=ADVICE):
    torch.testing.assert_close(torch_csr.pyg.accelerate(model)(x, edges), expected)
"""

DEMO = """
from torch_csr import __main__
assert __main__._default_device() == "cpu"
"""


@pytest.fixture(scope="module")
def foreign_probe(tmp_path_factory):
    """The probe, compiled for another GPU. Loaded first, it answers in place of the library's."""
    library = tmp_path_factory.mktemp("probe") / "probe.so"
    sm = 80 if torch.cuda.get_device_capability()[0] == 7 else 75
    flags = ["-shared", "-Xcompiler=-fPIC", "-cudart=shared", f"-gencode=arch=compute_{sm},code=sm_{sm}"]
    subprocess.run(["nvcc", *flags, "-I.", "aten_csr/kernels/probe.cu", "-o", library], cwd=ROOT, check=True)
    return str(library)


@pytest.mark.parametrize("program", [DROP_IN, EXPLICIT, PYG, DEMO], ids=["drop-in", "explicit", "pyg", "demo"])
def test_another_gpu(foreign_probe, program):
    if program is PYG:
        pytest.importorskip("torch_geometric")
    process = run_python(START + program, foreign_probe)
    assert process.returncode == 0, process.stderr
