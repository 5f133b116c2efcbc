"""Differential evolution of small ReLU nets that fit a sum of normal densities.

The population is batched values on one sparse pattern per layer, so a layer of all nets is one `addmm`. On a GPU a
whole generation replays as one CUDA graph, and nothing syncs until the end.

    python examples/differential_evolution.py
    python examples/differential_evolution.py --widen 8 --density 0.25
"""

import argparse
import math
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

import torch_csr

MEMBERS, HIDDEN = 44, (4, 8, 4)
STEP, CROSSOVER = 0.8, 0.9
MEANS, SIGMA = (0.1, 1.0, 1.8, 2.0), 0.3


def random_pattern(rows: int, cols: int, density: float, device: str) -> torch_csr.CSRMatrix:
    """Each unit keeps at least one input and one output."""
    mask = torch.rand(rows, cols) < density
    diagonal = torch.arange(max(rows, cols))
    mask[diagonal % rows, diagonal % cols] = True
    return torch_csr.CSRMatrix(torch_csr.from_dense(mask.float().to(device)))


def propose(population: Tensor, best: Tensor, draws: Tensor) -> Tensor:
    """The trial vectors, from uniform `draws`: two for each member's partners, then one per parameter."""
    member = torch.arange(MEMBERS, device=population.device)
    to_a = 1 + (draws[:, 0] * (MEMBERS - 1)).long()
    to_b = 1 + (draws[:, 1] * (MEMBERS - 2)).long()
    a, b = population[(member + to_a) % MEMBERS], population[(member + to_b + (to_b >= to_a)) % MEMBERS]
    mutant = population + STEP * (population[best] - population) + STEP * (a - b)
    return torch.where(draws[:, 2:] < CROSSOVER, mutant, population)


def select(population: Tensor, losses: Tensor, best: Tensor, trial: Tensor, output: Tensor, target: Tensor) -> None:
    """In place: each trial replaces its parent if it is no worse."""
    trial_losses = (output - target).square().mean(1)
    wins = trial_losses <= losses
    population.copy_(torch.where(wins[:, None], trial, population))
    losses.copy_(torch.where(wins, trial_losses, losses))
    best.copy_(losses.argmin(0, keepdim=True))


class Evolution:
    def __init__(
        self, device: str, points: int = 20_000, widen: int = 1, density: float = 1.0, fuse: bool = True
    ) -> None:
        self.x = (torch.arange(points, device=device) * (5 / points) - 1)[None]
        bumps = (torch.exp(-0.5 * ((self.x[0] - mean) / SIGMA) ** 2) for mean in MEANS)
        self.target = sum(bumps) / (SIGMA * math.sqrt(2 * math.pi))

        widths = (1, *(width * widen for width in HIDDEN), 1)
        self.layers = [random_pattern(rows, cols, density, device) for cols, rows in pairwise(widths)]
        # A member is each layer's weights and biases in turn.
        self.sizes = [size for layer in self.layers for size in (layer.nnz, layer.shape[0])]
        self.population = torch.zeros(MEMBERS, sum(self.sizes), device=device)
        self.losses = torch.zeros(MEMBERS, device=device)
        self.best = torch.zeros(1, dtype=torch.int64, device=device)

        self.propose, self.select = (torch.compile(f, fullgraph=True) if fuse else f for f in (propose, select))
        self.step: Callable[[], None] = self.generation
        if torch.device(device).type == "cuda":
            self.step = captured(self.generation)

    def predict(self, members: Tensor) -> Tensor:
        """Every member's output at every point: [members, points]."""
        parameters, h = members.split(self.sizes, dim=1), self.x
        for layer, weights, biases in zip(self.layers, parameters[::2], parameters[1::2]):
            h = torch_csr.addmm(biases[..., None], layer.with_values(weights), h)
            if layer is not self.layers[-1]:
                h.relu_()
        return h[:, 0]

    def generation(self) -> None:
        draws = torch.rand(MEMBERS, 2 + self.population.shape[1], device=self.population.device)
        trial = self.propose(self.population, self.best, draws)
        self.select(self.population, self.losses, self.best, trial, self.predict(trial), self.target)

    def run(self, seed: int, generations: int) -> tuple[float, float]:
        """The best loss, and the seconds per generation."""
        torch.manual_seed(seed)
        self.losses.fill_(math.inf)
        first = torch.randn_like(self.population) * 0.5
        self.select(self.population, self.losses, self.best, first, self.predict(first), self.target)
        self.losses.min().item()  # Waits for the device before the clock starts.
        start = time.perf_counter()
        for _ in range(generations):
            self.step()
        return self.losses.min().item(), (time.perf_counter() - start) / max(generations, 1)


def captured(function: Callable[[], None]) -> Callable[[], None]:
    """`function` as one CUDA graph. It runs first on a side stream, since compiling cannot be captured."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
        function()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        function()
    return graph.replay


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--generations", type=int, default=1000)
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--points", type=int, default=20_000)
    options.add_argument("--widen", type=int, default=1, help="multiplies the hidden widths 4-8-4")
    options.add_argument("--density", type=float, default=1.0, help="the share of connections that exist")
    options.add_argument("--no-compile", action="store_true", help="leave crossover and selection unfused")
    args = options.parse_args()

    torch.manual_seed(0)
    evolution = Evolution(args.device, args.points, args.widen, args.density, fuse=not args.no_compile)
    print(f"{MEMBERS} nets of {evolution.population.shape[1]} parameters, {args.points} points, on {args.device}")
    losses = []
    for seed in range(args.seeds):
        loss, seconds = evolution.run(seed, args.generations)
        losses.append(loss)
        print(f"seed {seed}: loss {loss:.4f}, {seconds * 1e6:.0f} µs a generation", flush=True)
    print(f"best loss: {min(losses, default=math.nan):.4f}")


if __name__ == "__main__":
    main()
