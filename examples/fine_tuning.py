"""Adapts a trained model to a changed task by training a few of its weights, those with the largest gradients.

python examples/fine_tuning.py --density 0.05
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import torch_csr
from torch_csr.nn import SparseDelta

FEATURES, HIDDEN, OUTPUTS = 16, 128, 8


def train(model: nn.Module, loss: Callable[[], Tensor], steps: int) -> None:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def largest(scores: Tensor, density: float) -> Tensor:
    """The pattern of the given share of `scores` that is largest in magnitude."""
    threshold = scores.abs().flatten().topk(max(round(density * scores.numel()), 1)).values[-1]
    return torch_csr.from_dense(scores.abs() >= threshold)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    options.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options.add_argument("--density", type=float, default=0.05)
    options.add_argument("--steps", type=int, default=400)
    args = options.parse_args()
    torch.manual_seed(0)
    sizes = [(FEATURES, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, OUTPUTS)]
    model = nn.Sequential(*[m for size in sizes for m in (nn.Linear(*size), nn.GELU())][:-1]).to(args.device)
    old_task = torch.randn(FEATURES, OUTPUTS, device=args.device) / 4
    new_task = old_task + torch.randn_like(old_task) / 8
    held_out = torch.randn(2048, FEATURES, device=args.device)

    def loss(task: Tensor, x: Tensor | None = None) -> Tensor:
        x = torch.randn(256, FEATURES, device=args.device) if x is None else x
        return F.mse_loss(model(x), (x @ task).tanh())

    train(model, lambda: loss(old_task), args.steps)
    print(f"loss before: {loss(new_task, held_out).item():.4f}")

    linears = model[::2]
    original = [linear.weight.detach().clone() for linear in linears]
    gradients = torch.autograd.grad(loss(new_task), [linear.weight for linear in linears])
    deltas = [SparseDelta(linear, largest(gradient, args.density)) for linear, gradient in zip(linears, gradients)]
    model[0], model[2], model[4] = deltas
    print(f"training {sum(len(delta.values) for delta in deltas)} of {sum(map(torch.numel, original))} weights")
    train(model, lambda: loss(new_task), args.steps)
    print(f"loss after: {loss(new_task, held_out).item():.4f}")

    for delta in deltas:
        delta.merge()
    print(f"loss merged: {loss(new_task, held_out).item():.4f}")
    restored = all(torch.equal(delta.unmerge().linear.weight, weight) for delta, weight in zip(deltas, original))
    print(f"unmerge restores the weights: {restored}")


if __name__ == "__main__":
    main()
