"""Mini-batch Adam step benchmarks for `bench.gpu`."""

from dataclasses import replace
from functools import partial

import numpy as np

from bench import peers
from bench.gpu_runner import Result
from bench.gpu_training import (
    TRAINER_FACTORIES,
    check_and_time,
    count_parity_samples,
    make_small_copy,
    run_reference,
)
from bench.gpu_worker import get_torch_device, get_torch_graph_mode
from bench.problems import Problem

PARITY_BATCH_COUNT = 2


def time_steps(problem: Problem, implementation: str) -> Result:
    """Time one step, averaged over whole epochs, after a parity check on a small copy."""
    batch_size = count_parity_samples(problem.batch_size, implementation)
    small_problem = replace(problem, batch_size=batch_size)
    if implementation == "torch-graph":
        settings = {"device": get_torch_device(), "mode": get_torch_graph_mode()}
        make_trainer = partial(peers.make_torch_adam_trainer, **settings)
        # The baseline does not shuffle, so repeat one batch and train the reference on that batch.
        batch = make_small_copy(small_problem, batch_size)
        inputs, targets = (np.tile(array, (PARITY_BATCH_COUNT, 1)) for array in batch.data[:2])
        small_problem = replace(batch, sample_count=len(inputs), fixed_data=(inputs, targets, None))
        expected = run_reference(batch, 3 * PARITY_BATCH_COUNT)
    else:
        make_trainer = TRAINER_FACTORIES[implementation]
        small_problem = make_small_copy(small_problem, PARITY_BATCH_COUNT * batch_size)
        expected = run_reference(small_problem)
    return check_and_time(problem, implementation, make_trainer, small_problem, expected)
