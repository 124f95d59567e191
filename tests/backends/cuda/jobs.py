"""Architectures, plans and jobs common to the test files, so that compiled kernels are reused."""

from dataclasses import replace
from itertools import product

import numpy as np

from bpgpu.backends.cuda import driver, plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.cuda.design import Task
from bpgpu.backends.parity import TOLERANCES, make_random_job
from bpgpu.backends.protocol import Split
from bpgpu.backends.reference import ReferenceBackend
from bpgpu.network.architecture import Architecture

ODD = Architecture((13, 37, 21, 3), ("sech", "symmetric_tanh", "sigmoid"))
SMALL = Architecture((4, 8, 2), ("sigmoid", "linear"))

FUSED = "threads=64 tile=32 registers=255 on-chip"
OFFLOADED = "threads=32 tile=64 registers=168 streamed offloaded spilled"
WGMMA, MMA = (f"tensor {name} threads=128 registers=255" for name in ("wgmma", "mma"))
TENSOR_PLANS = (WGMMA, MMA)
PATHS = (FUSED, "layerwise")
"""The plans that support every precision. The tensor-core plans do not support float64."""
PLANS_AND_PRECISIONS = [*product(PATHS, TOLERANCES), *product(TENSOR_PLANS, ("float32", "mixed"))]


def make_architecture(*sizes, activation="sigmoid"):
    return Architecture(sizes, (activation,) * (len(sizes) - 1))


def create_backend(job, step_params, state, plan=FUSED):
    with plans.forced(plan):
        backend = CudaBackend(job, step_params)
    backend.load_state(state)
    return backend


def create_backend_with_plan(job, step_params, state, plan, **changes):
    """Create a backend with the fields `changes` of its plan replaced, skipping the self-test."""
    task, spec = Task.from_job(job), driver.Gpu().spec
    with plans.forced(plan):
        chosen = plans.choose_plan(task, spec, len(job.dataset.inputs), job.member_count)
    backend = CudaBackend(job, step_params, chosen._replace(**changes))
    backend.load_state(state)
    return backend


def create_backend_pair(job, step_params, state, plan=FUSED):
    reference = ReferenceBackend(job, step_params)
    reference.load_state(state)
    return create_backend(job, step_params, state, plan), reference


def make_split_job(precision="float64", batch_size=0, **settings):
    """Build a job of five members, on index arrays, ranges, an MPI shard and an empty shard."""
    job, step_params, state = make_random_job(
        SMALL, 150, precision, members=5, weighted=True, **settings
    )
    order = np.random.default_rng(0).permutation(150)
    splits = (
        Split(order[:101], order[101:]),
        Split(range(40, 150), range(7, 40)),
        Split(range(5, 64), before=20, after=31),
        Split(range(0), range(3), before=9),
    )
    split_indices = np.array([0, 1, 2, 3, 0])
    job = replace(job, splits=splits, split_indices=split_indices, batch_size=batch_size)
    return job, step_params, state


def assert_close(actual, expected, tolerance=1e-12):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)
