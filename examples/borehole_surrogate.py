"""Fit a surrogate of the borehole function, with and without the derivatives of the samples.

Both runs have the same samples, initial weights and number of epochs. It needs the `report` extra.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import bpgpu

INPUT_BOUNDS = {
    "well_radius": (0.05, 0.15),
    "influence_radius": (100, 50_000),
    "upper_transmissivity": (63_070, 115_600),
    "upper_head": (990, 1110),
    "lower_transmissivity": (63.1, 116),
    "lower_head": (700, 820),
    "length": (1120, 1680),
    "conductivity": (9855, 12_045),
}


def compute_flow(inputs):
    """Return the flow in m³/year for (samples, 8) `inputs`, with INPUT_BOUNDS mapped to [-1, 1]."""
    low, high = np.array(list(INPUT_BOUNDS.values())).T
    rw, r, tu, hu, tl, hl, length, kw = (low + (high - low) * (inputs + 1) / 2).T
    resistance = np.log(r / rw) * (1 + tu / tl) + 2 * length * tu / (rw**2 * kw)
    return 2 * np.pi * tu * (hu - hl) / resistance


def compute_flow_jacobian(inputs, step=1e-20):
    """Return the (samples, 8) derivatives of `compute_flow`, by complex-step differentiation."""
    directions = np.eye(inputs.shape[1])
    return np.column_stack([compute_flow(inputs + 1j * step * d).imag / step for d in directions])


def train_surrogate(inputs, flow, jacobian, learn_rate, epoch_count, seed):
    """Return a function that predicts the flow. A `jacobian` of None fits only the values."""
    mean, scale = flow.mean(), flow.std()
    result = bpgpu.train(
        bpgpu.Network([8, 32, 32, 1], transfer="silu", seed=seed),
        inputs,
        (flow - mean) / scale,
        # The derivatives must be scaled like the targets.
        target_jacobian=None if jacobian is None else jacobian / scale,
        epochs=epoch_count,
        rule=bpgpu.Adam(weight_decay=0.01),
        schedule=bpgpu.Cosine(learn_rate),
    )
    return lambda points: mean + scale * bpgpu.recall(result.network, points)[:, 0]


def plot_errors(flow, errors, output_path):
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for label, error in errors.items():
        axes.scatter(flow, error, s=4, alpha=0.5, linewidths=0, label=label)
    axes.set(title="Borehole test error", xlabel="Flow (m³/year)", ylabel="Error (m³/year)")
    axes.legend(markerscale=3)
    figure.savefig(output_path)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="borehole_surrogate.png", help="path of the PNG")
    parser.add_argument("--samples", type=int, default=200, help="number of training samples")
    parser.add_argument("--epochs", type=int, default=5000, help="number of epochs of each run")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights and the samples")
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    inputs = rng.uniform(-1, 1, (args.samples, 8))
    test_inputs = rng.uniform(-1, 1, (5000, 8))
    flow, test_flow = compute_flow(inputs), compute_flow(test_inputs)

    # Each run has its best of 15 pairs of learning rate and weight decay, on seeds 0 and 1.
    runs = {"values only": (None, 0.1), "with derivatives": (compute_flow_jacobian(inputs), 0.03)}
    errors, rmse = {}, {}
    for label, (jacobian, learn_rate) in runs.items():
        predict_flow = train_surrogate(inputs, flow, jacobian, learn_rate, args.epochs, args.seed)
        errors[label] = predict_flow(test_inputs) - test_flow
        rmse[label] = np.sqrt(np.mean(errors[label] ** 2))
        print(f"Test RMSE, {label}: {rmse[label]:.3f}")
    print(f"Ratio: {rmse['with derivatives'] / rmse['values only']:.3f}")
    plot_errors(test_flow, errors, args.output)


if __name__ == "__main__":
    main()
