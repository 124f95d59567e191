"""Solve -Δu = f on the unit square, with u = 0 on its boundary, with a physics-informed network.

The loss is the residual of the equation; the exact solution only measures the error.
It needs the `torch` and `report` extras.
"""

import argparse

import matplotlib.pyplot as plt
import torch

import bpgpu


def compute_exact_solution(points):
    x, y = points.unbind(-1)
    return torch.sin(torch.pi * x) * torch.sin(2 * torch.pi * y)


def compute_source_term(points):
    return 5 * torch.pi**2 * compute_exact_solution(points)


def predict_solution(module, points):
    """Return u at (..., 2) `points`. The first factor enforces the boundary condition exactly."""
    return 16 * (points * (1 - points)).prod(-1) * module(2 * points - 1).squeeze(-1)


def compute_residual(module, points):
    """Return Δu + f at (samples, 2) `points`, which must require gradients."""
    solution = predict_solution(module, points)
    (gradient,) = torch.autograd.grad(solution.sum(), points, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(gradient[:, axis].sum(), points, create_graph=True)[0][:, axis]
        for axis in range(2)
    )
    return laplacian + compute_source_term(points)


def train_module(step_count, seed):
    torch.manual_seed(seed)
    module = bpgpu.TorchModule(bpgpu.Network([2, 32, 32, 1], transfer="silu", seed=seed))
    optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        points = torch.rand(256, 2, requires_grad=True)
        loss = compute_residual(module, points).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return module


def plot_solution(solution, error, output_path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
    panels = {"Network solution": solution, "Network − exact solution": error}
    for subplot, (title, values) in zip(axes, panels.items(), strict=True):
        limit = abs(values).max()
        image = subplot.imshow(
            values, cmap="RdBu_r", vmin=-limit, vmax=limit, origin="lower", extent=(0, 1, 0, 1)
        )
        subplot.set(title=title, xlabel="x", ylabel="y")
        figure.colorbar(image)
    figure.savefig(output_path)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="poisson_pinn.png", help="path of the PNG")
    parser.add_argument("--steps", type=int, default=1000, help="number of optimizer steps")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights and the points")
    args = parser.parse_args()

    module = train_module(args.steps, args.seed)
    coordinates = torch.linspace(0, 1, 101)
    grid = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"), dim=-1)
    with torch.no_grad():
        solution = predict_solution(module, grid)
    exact_solution = compute_exact_solution(grid)
    error = solution - exact_solution
    print(f"Relative L2 error: {error.norm() / exact_solution.norm():.2e}")
    plot_solution(solution.numpy(), error.numpy(), args.output)


if __name__ == "__main__":
    main()
