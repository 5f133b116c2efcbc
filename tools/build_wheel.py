"""Builds one wheel that serves the torch of each given Python: one library of kernels, and a binding for each torch."""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).resolve().parents[1]
# Code for sm_X0 also runs on sm_XY. A GPU of another generation compiles the PTX on first use.
ARCHITECTURES = "7.5;8.0;9.0;10.0+PTX;12.0"


def torch_of(python: str) -> tuple[str, bool]:
    """Its release, and whether it has CUDA."""
    program = "import torch; print(torch.__version__, torch.version.cuda)"
    version, cuda = subprocess.check_output([python, "-c", program], text=True).split()[-2:]
    return version.partition("+")[0], cuda != "None"


def build_unpacked(python: str, has_cuda: bool, folder: Path) -> Path:
    """The builds share the project's build folder, so the kernels are compiled once."""
    settings = {"TORCH_CUDA_ARCH_LIST": ARCHITECTURES, "TORCH_CSR_CUDA": "1", **os.environ}
    if not has_cuda:
        settings["TORCH_CSR_CUDA"] = "0"
    command = [python, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder, ROOT]
    subprocess.run(command, env=settings, check=True)
    with ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "unpacked")
    return folder / "unpacked"


def widen_requirement(tree: Path, releases: list[str]) -> None:
    """A requirement cannot list releases. Between these, it is the import that refuses."""
    releases = sorted(releases, key=lambda release: [int(number) for number in re.findall(r"\d+", release)])
    metadata = next(tree.glob("*.dist-info/METADATA"))
    requirement = f"Requires-Dist: torch>={releases[0]},<={releases[-1]}"
    metadata.write_text(re.sub(r"^Requires-Dist: torch\b.*", requirement, metadata.read_text(), flags=re.MULTILINE))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", metavar="python", help="a Python with torch, setuptools, wheel and ninja")
    parser.add_argument("--out", type=Path, default=ROOT / "dist", help="the folder for the wheel (default: dist)")
    args = parser.parse_args()
    torches = {python: torch_of(python) for python in args.pythons}
    with tempfile.TemporaryDirectory() as scratch:
        tree, *others = (
            build_unpacked(python, has_cuda, Path(scratch, str(number)))
            for number, (python, (_, has_cuda)) in enumerate(torches.items())
        )
        for other in others:
            shutil.copytree(other / "torch_csr/_lib", tree / "torch_csr/_lib", dirs_exist_ok=True)
        widen_requirement(tree, [release for release, _ in torches.values()])
        args.out.mkdir(parents=True, exist_ok=True)
        subprocess.run([args.pythons[0], "-m", "wheel", "pack", "--dest-dir", args.out, tree], check=True)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"build_wheel.py: {error}")
