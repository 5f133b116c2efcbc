"""Loads the compiled library, which registers `torch.ops.aten_csr`."""

from pathlib import Path

import torch

torch.ops.load_library(str(next(Path(__file__).parent.glob("_C*.so"))))
