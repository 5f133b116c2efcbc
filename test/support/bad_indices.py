"""Malformed matrices, and every kind of call that must refuse them.

`main` runs each CALL:FAULT of the command line on the GPU in a process of its own, since a
device-side assertion ends the CUDA context, and prints what each said as JSON.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import tempfile

import torch
from cases import ALL

import torch_csr

from .matrices import csr, from_lengths, parts
from .samples import Make, MakeAround

LENGTHS = [3, 0, 5, 2000, 4]
NNZ = sum(LENGTHS)

# The component, the position and the value; None stands for the number of columns.
FAULTS = {
    "column_at_the_end": ("col", 1500, None),
    "negative_column": ("col", 0, -1),
    "huge_column": ("col", NNZ - 1, 2**32 + 1),
    "huge_row_pointer": ("crow", 2, 2**40),
    "negative_row_pointer": ("crow", 1, -(2**40)),
    "falling_row_pointer": ("crow", 2, 1),
    "first_row_pointer": ("crow", 0, 1),
    "last_row_pointer_short": ("crow", 5, NNZ - 1),
    "last_row_pointer_long": ("crow", 5, NNZ + 1),
}


def malformed(fault, device, cols=2000):
    """A matrix with one bad index, and that index's position and value."""
    crow, col, values = (t.clone() for t in parts(from_lengths(LENGTHS, cols)))
    component, position, value = FAULTS[fault]
    value = cols if value is None else value
    {"crow": crow, "col": col}[component][position] = value
    return csr(crow, col, values, (len(LENGTHS), cols), device=device), position, value


def ones(a, *shape):
    return torch.ones(shape, device=a.device)


def mm_by(strategy):
    def call(a):
        if a.is_cuda:
            torch.ops.aten_csr._force_mm_strategy(strategy)
        return torch_csr.mm(a, ones(a, a.shape[1], 8))

    return call


def first_sample_around(case):
    def call(a):
        sample = case.first_sample(MakeAround(a))
        return case.op(*sample.args, **sample.kwargs)

    return call


SPARSE_CASES = {case.name: case for case in ALL if case.first_sample(Make("cpu")).sparse is not None}

# Each case that takes a sparse operand, then the kernels that no first sample reaches.
CALLS = {
    **{name: first_sample_around(case) for name, case in SPARSE_CASES.items()},
    "wide_to_dense": lambda a: a.to_dense(),
    "csc_to_dense": lambda a: a.t().to_dense(),
    "wide_add": lambda a: ones(a, *a.shape) + a,
    "mv": lambda a: torch_csr.mm(a, ones(a, a.shape[1])),
    "mm_by_merge": mm_by("merge"),
    "mm_by_rows": mm_by("rows"),
    "mm_by_either": mm_by("rows_or_merge"),
    "cusparse": lambda a: torch_csr.mm(a, ones(a, a.shape[1], 8), backend="cusparse" if a.is_cuda else "auto"),
    "transposed_mm": lambda a: torch_csr.mm(a.t(), ones(a, a.shape[0], 8)),
}


def coo_mm(is_coalesced):
    def call(a):
        row = torch.repeat_interleave(torch.tensor(LENGTHS)).to(a.device)
        coo = torch.sparse_coo_tensor(
            torch.stack([row, a.col_indices()]), a.values(), a.shape, is_coalesced=is_coalesced, check_invariants=False
        )
        return coo @ ones(a, a.shape[1], 8)

    return call


# For CUDA and the faults of a column only.
COO_CALLS = {"coalesced_coo": coo_mm(True), "uncoalesced_coo": coo_mm(False)}


def tall_to_dense(a):
    """With empty rows below, so that a tile takes several rows."""
    crow, col, values = parts(a)
    crow = torch.cat([crow, crow[-1].repeat(3000)])
    return csr(crow, col, values, (len(crow) - 1, a.shape[1]), device=a.device).to_dense()


def columns_for(call):
    return 50_000 if call.startswith("wide") else 2000


def _report(case):
    call, fault = case.split(":")
    torch.manual_seed(0)
    with tempfile.TemporaryFile("w+") as log:
        # The driver prints an assertion's text straight to the file descriptors.
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        a, _, _ = malformed(fault, "cuda", columns_for(call))
        try:
            with torch_csr.enabled():
                (CALLS | COO_CALLS | {"tall_to_dense": tall_to_dense})[call](a)
            torch.cuda.synchronize()
            error = "no error"
        except (RuntimeError, IndexError) as raised:
            error = str(raised)
            # A later launch may have met the assertion first, and its text is only promised after a sync.
            with contextlib.suppress(RuntimeError):
                torch.cuda.synchronize()
        return {"error": error[:300], "printed": os.pread(log.fileno(), 2000, 0).decode(errors="replace")}


def main():
    torch.set_num_threads(1)
    # Forking before CUDA starts saves importing torch for each case.
    with multiprocessing.get_context("fork").Pool(4, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(sys.argv[1:], pool.map(_report, sys.argv[1:], chunksize=1)))))
