"""The tiles of `to_dense` and `add` on GPUs that are not here, from the host function that chooses them."""

import itertools
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.patterns import tile_size

ROOT = Path(__file__).parents[2]
FIELDS = ["pieces", "tiles", "tile_rows", "tile_width", "cell_bytes", "shared_bytes", "scratch_bytes"]
PROGRAM = f"""
#include <iostream>
#include "aten_csr/kernels/densify_launch.cpp"
using namespace aten_csr::kernels;
int main() {{
  Multiprocessors device;
  std::cin >> device.count >> device.threads >> device.shared_bytes >> device.reserved_bytes_per_block;
  Densify job;
  for (int bytes; std::cin >> bytes >> job.a.batch >> job.out_rows >> job.a.cols;) {{
    for (Dtype dtype : {{Dtype::Int8, Dtype::Half, Dtype::Float, Dtype::Double, Dtype::ComplexDouble}})
      if (element_bytes(dtype) == bytes) job.dtype = dtype;
    const Tiling tiling = choose_tiling(job, device);
    std::cout {" ".join(f"<< tiling.{field} << ' '" for field in FIELDS)} << std::endl;
  }}
}}
"""
# Multiprocessors, the threads and shared bytes of each, the bytes reserved for a block, and the blocks that must fit.
DEVICES = {
    "T4": (40, 1024, 64 << 10, 0, 4),
    "A100": (108, 2048, 164 << 10, 1024, 5),
    "RTX 4090": (128, 1536, 100 << 10, 1024, 5),
    "H100": (132, 2048, 228 << 10, 1024, 5),
}
DECLARED_BYTES = 96  # The kernel's own __shared__ variables.

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA headers")


@pytest.fixture(scope="module")
def choose(tmp_path_factory):
    program = tmp_path_factory.mktemp("tiles") / "choose"
    program.with_suffix(".cpp").write_text(PROGRAM)
    subprocess.run(["nvcc", "-std=c++17", "-cudart=none", f"-I{ROOT}", f"{program}.cpp", "-o", program], check=True)

    def choose(device, jobs):
        numbers = " ".join(map(str, itertools.chain(DEVICES[device][:4], *jobs)))
        lines = subprocess.check_output([program], input=numbers, text=True).splitlines()
        return [SimpleNamespace(**dict(zip(FIELDS, map(int, line.split()), strict=True))) for line in lines]

    return choose


@pytest.mark.parametrize("device", DEVICES)
def test_tiles_cover_the_result_and_keep_a_multiprocessor_full(choose, device):
    _, _, shared, reserved, blocks = DEVICES[device]
    widths = [1, 3, 32, 1001, 30_011, 2**31 - 1, *(edge + step for edge in range(64, 42_000, 64) for step in (0, 1))]
    jobs = list(itertools.product([1, 2, 4, 8, 16], [1, 3], [1, 5_000_000], widths))
    for job, tiling in zip(jobs, choose(device, jobs), strict=True):
        size, batch, rows, cols = job
        assert tiling.tiles == -(-batch * rows // tiling.tile_rows) * tiling.pieces, job
        assert (tiling.pieces - 1) * tiling.tile_width < cols <= tiling.pieces * tiling.tile_width, job
        assert tiling.tile_rows * tiling.tile_width * size + 128 <= tiling.cell_bytes < 2**16 - 512, job
        assert tiling.cell_bytes + tiling.tile_rows * (2 if batch == 1 else 11) <= tiling.shared_bytes, job
        assert 8192 <= tiling.scratch_bytes <= tiling.shared_bytes <= (48 << 10) - DECLARED_BYTES, job
        # Shared memory is handed out in units of at most 256 bytes.
        assert blocks * -(-(tiling.shared_bytes + DECLARED_BYTES + reserved) // 256) * 256 <= shared, job


@pytest.mark.parametrize(("device", "kib"), [("T4", 15), ("A100", 31), ("RTX 4090", 18), ("H100", 39)])
def test_tiles_are_as_large_as_the_device_allows(choose, device, kib):
    long_row, thin = choose(device, [(4, 1, 1, 10**8), (4, 1, 10**7, 32)])
    assert long_row.tile_width * 4 // 1024 == kib
    assert thin.tile_rows * 32 * 4 > 0.95 * kib * 1024


def test_the_other_tests_know_where_an_h100_cuts_a_row(choose):
    width = tile_size(torch.float32, "cuda")
    assert [tiling.pieces for tiling in choose("H100", [(4, 1, 3, width), (4, 1, 3, width + 1)])] == [1, 2]
