"""The memory layout of the derivative kernel, and its cases in `bpgpu check`."""

import numpy as np
import pytest

from bpgpu.backends.cuda import plans
from bpgpu.backends.cuda.backend import CudaBackend
from bpgpu.backends.parity import make_random_job
from bpgpu.cli.check import _test_derivative_plans
from bpgpu.network.architecture import Architecture


def test_training_and_validation_blocks_have_separate_global_memory(machine):
    """The emulator runs blocks sequentially, so a race between them would not change a result."""
    arch = Architecture((3, 8, 2), ("softplus", "linear"))
    job, step_params, state = make_random_job(arch, 20, with_jacobian=True)
    with plans.forced("global"):
        backend = CudaBackend(job, step_params)
    backend.load_state(state)
    backend.compute_gradients()
    workspace = backend._executor._launches[0].bound_args["workspaces"].get()
    offsets = backend.plan.config.offsets
    training, validation = workspace[-2 * offsets.size :].reshape(2, -1).view(np.float32)
    # The validation block has no rows. It loads no weights, and only reduces zeros in its scratch.
    assert np.isfinite(training[0])
    assert np.isnan(validation[0])
    assert validation[offsets.scratch.start // 4] == 0


@pytest.mark.usefixtures("gpu")
def test_check_command_covers_both_derivative_plans():
    assert list(_test_derivative_plans(CudaBackend)) == [True, True]
