"""Simulates a population of continuous-time recurrent nets, each with a topology of its own.

The weights arrive on the host as an edge list (net, to, from). They reach the device in three ways: as a dense
tensor, through `edges_to_dense`, and as one block-diagonal CSR matrix.

    python examples/recurrent_nets.py --nets 10000 --neurons 35 --density 0.08
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

import torch_csr

TIME_STEP = 0.05
Result = TypeVar("Result")


def simulate(synapses: Callable[[Tensor], Tensor], tau: Tensor, bias: Tensor, steps: int) -> Tensor:
    """Euler steps of tau y' = -y + W sigmoid(y + bias), from rest. Returns [steps, nets, neurons]."""
    states = [torch.zeros_like(bias)]
    for _ in range(steps):
        y = states[-1]
        states.append(y + TIME_STEP / tau * (synapses(torch.sigmoid(y + bias)) - y))
    return torch.stack(states[1:])


def timed(function: Callable[[], Result], device: str) -> tuple[Result, float]:
    """The result and the milliseconds of a second call; the first warms up."""
    for _ in range(2):
        start = time.perf_counter()
        result = function()
        if torch.device(device).type == "cuda":
            torch.cuda.synchronize(device)
    return result, (time.perf_counter() - start) * 1e3


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--nets", type=int, default=10_000)
    options.add_argument("--neurons", type=int, default=35)
    options.add_argument("--density", type=float, default=0.08)
    options.add_argument("--steps", type=int, default=100)
    args = options.parse_args()
    device, shape = args.device, (args.nets, args.neurons, args.neurons)

    torch.manual_seed(0)
    dense = torch.where(torch.rand(shape) < args.density, torch.randn(shape), 0)
    edges, weights = dense.nonzero().int(), dense[dense != 0]
    tau, bias = (torch.rand(shape[:2]) + 0.5).to(device), torch.randn(shape[:2]).to(device)

    def scatter() -> Tensor:
        return torch_csr.edges_to_dense(edges, weights, shape, device=device)

    def block_diagonal() -> torch_csr.CSRMatrix:
        net, row, col = edges.to(device).unbind(1)
        first, size = net * args.neurons, args.nets * args.neurons
        return torch_csr.CSRMatrix(torch_csr.from_edges(first + row, first + col, weights.to(device), (size, size)))

    def batched(w: Tensor, rates: Tensor) -> Tensor:
        return torch.bmm(w, rates[..., None])[..., 0]

    def sparse(w: torch_csr.CSRMatrix, rates: Tensor) -> Tensor:
        return (w @ rates.flatten()).view_as(rates)

    # edges_to_dense packs an edge's three indices into one offset before the upload.
    packed_bytes = len(edges) * (4 if dense.numel() < 2**31 else 8) + weights.nbytes
    ways = {
        "dense upload": (dense.nbytes, lambda: dense.to(device, copy=True), batched),
        "edges_to_dense": (
            packed_bytes,
            scatter,
            batched,
        ),
        "block-diagonal CSR": (edges.nbytes + weights.nbytes, block_diagonal, sparse),
    }
    print(f"{args.nets} nets of {args.neurons} neurons, {len(edges)} edges, {args.steps} steps, on {device}")
    print(f"{'':20}{'bytes uploaded':>16}{'set-up ms':>12}{'simulation ms':>16}")
    trajectories = []
    for name, (uploaded, upload, apply) in ways.items():
        w, upload_time = timed(upload, device)
        states, run_time = timed(partial(simulate, partial(apply, w), tau, bias, args.steps), device)
        trajectories.append(states)
        print(f"{name:20}{uploaded:>16,}{upload_time:>12.2f}{run_time:>16.2f}")

    reference, scattered, compressed = trajectories
    identical = torch.equal(scattered.view(torch.int32), reference.view(torch.int32))
    print(f"edges_to_dense is bit-identical to the dense upload: {identical}")
    print(f"block-diagonal CSR differs by at most {(compressed - reference).abs().max().item():.1e}")
    if not identical or not torch.allclose(compressed, reference, atol=1e-3):
        raise SystemExit("the trajectories disagree")


if __name__ == "__main__":
    main()
