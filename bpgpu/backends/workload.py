"""Cost model of a workload's end-to-end time on the CPU and on a GPU, for backend selection.

The constants are rounded from the benchmarks, and from default fits on an H200 and its host. GPU
pass times come from the kernel planner's estimates.
"""

import sys
from typing import NamedTuple

from bpgpu.backends.cuda import driver, kernel_cache
from bpgpu.network.architecture import Architecture
from bpgpu.network.loss import Loss

CORE_RATE, ACTIVATION_COST = 5e10, 15
"""Float32 multiply-adds per second per core, and the cost of one activation in multiply-adds."""
UPDATE_COST = 60
"""Cost of reducing and updating one weight, in multiply-adds."""
TRIAL_COUNT, NUMPY_UNIT_COST, JACOBIAN_COST = 4, 200, 15
"""Trials per Levenberg-Marquardt step, and single-threaded NumPy's cost in multiply-adds per unit
in a trial and per Jacobian element."""
MIN_THREAD_ROWS = 128
"""Minimum number of batch rows that fully utilizes a thread."""

START_SECONDS = 0.8
"""Time to import CuPy and create a CUDA context."""
MIN_RUN_SECONDS, MIN_COMPILE_SECONDS = 0.25, 2.0
"""Minimum estimated CPU time that justifies planning for a GPU, and compiling GPU kernels."""
RUN_SECONDS, EPOCH_SECONDS = 0.03, 4e-4
"""Host overhead per GPU run, and per mini-batch epoch."""
CLOCK_RATE, COPY_RATE = 1.85e9, 1e10
"""GPU clock frequency in Hz, and host-to-device bandwidth in bytes per second."""
TRIAL_SECONDS = 5e-4
"""Kernel launch overhead of one trial, or of computing JᵀJ."""


class Workload(NamedTuple):
    """Size of one process's training run, or of an inference call if `epoch_count` is None."""

    architecture: Architecture
    precision: str
    sample_count: int
    member_count: int
    epoch_count: int | None = None
    batch_size: int = 0
    second_order: bool = False
    """Whether each epoch is a Levenberg-Marquardt step. Both estimates omit the linear solve."""
    run_count: int = 1
    """Number of similar consecutive runs on the selected backend."""
    is_shape_reused: bool = True
    """False if the architecture is specific to one dataset, so kernel reuse is unlikely."""
    fast_prop: bool = False
    loss: Loss | None = None
    target_width: int = 0
    """The number of target columns. With `fast_prop` and `loss`, it selects the fused kernel."""
    seed_count: int | None = None
    """The number of rows of the Jacobian that a pass computes, if it has input derivatives."""

    @property
    def is_training(self) -> bool:
        return self.epoch_count is not None

    @property
    def rows_per_pass(self) -> int:
        """Number of samples in one pass."""
        return max(1, min(self.sample_count, self.batch_size or self.sample_count))

    @property
    def total_passes(self) -> int:
        batch_count = -(-self.sample_count // self.rows_per_pass)
        return 1 if self.epoch_count is None else self.epoch_count * batch_count

    @property
    def pass_count(self) -> int | None:
        """The number of passes that amortize compilation, or None if the architecture is reused."""
        return None if self.is_shape_reused else self.total_passes

    @property
    def jacobian_size(self) -> int:
        """Number of elements in one member's Jacobian."""
        output_count = self.architecture.sizes[-1] - self.architecture.has_softmax
        return self.sample_count * output_count * self.architecture.parameter_count

    @property
    def step_fma_count(self) -> float:
        """Multiply-add count of JᵀJ and the trials in one step of one member."""
        per_parameter = self.jacobian_size / 2 + 3 * TRIAL_COUNT * self.sample_count
        return self.architecture.parameter_count * per_parameter

    def estimate_cpu_seconds(self, thread_count: int) -> float:
        """Estimate the CPU time. Small batches of few members do not use all `thread_count`
        threads.
        """
        param_count, unit_count = self.architecture.parameter_count, sum(self.architecture.sizes)
        sample_cost = param_count * (1 + 2 * self.is_training) + ACTIVATION_COST * unit_count
        sample_cost *= 1 + (self.seed_count or 0)
        cost = self.rows_per_pass * sample_cost + self.is_training * UPDATE_COST * param_count
        max_threads = self.member_count * max(1, self.rows_per_pass // MIN_THREAD_ROWS)
        pass_cost = cost / min(thread_count, max_threads)
        rate = CORE_RATE / (1 + (self.precision == "float64"))
        if self.second_order:
            pass_cost += self.step_fma_count / thread_count + JACOBIAN_COST * self.jacobian_size
            pass_cost += TRIAL_COUNT * NUMPY_UNIT_COST * self.sample_count * unit_count
        return self.run_count * self.total_passes * self.member_count * pass_cost / rate

    def estimate_start_seconds(self) -> float:
        """Estimate the GPU initialization time.

        Inference always assumes a cold start, so that the selected backend, which its result does
        not record, does not depend on earlier calls.
        """
        return 0.0 if self.is_training and "cupy" in sys.modules else START_SECONDS

    def estimate_min_gpu_seconds(self) -> float:
        """Return a lower bound of the GPU time, without importing CuPy."""
        has_cache = self.is_training and kernel_cache.is_compiled()
        min_seconds = MIN_RUN_SECONDS if has_cache else MIN_COMPILE_SECONDS
        return self.estimate_start_seconds() + min_seconds

    def estimate_gpu_seconds(self, gpu: driver.Gpu) -> float:
        """Estimate the time on `gpu`, excluding initialization.

        For training, compilation time is included only for kernels that are not cached.
        """
        from bpgpu.backends.cuda import compilation, plans
        from bpgpu.backends.cuda.design import Task
        from bpgpu.backends.cuda.gemm import FMA_RATES, list_tiles

        variant = self.is_training, self.fast_prop, self.loss, self.target_width, self.seed_count
        task = Task(self.architecture, self.precision, *variant)
        sizes, device = self.architecture.sizes, gpu.spec
        plan = plans.choose_plan(
            task, device, self.rows_per_pass, self.member_count, self.pass_count
        )
        modules = compilation.list_modules(task, plan)
        missing = (m for m in modules if not (task.training and gpu.is_cached(m.code)))
        compile_seconds = max((m.compile_seconds for m in missing), default=0.0)
        row_width = sizes[0] + sizes[-1] * (1 if task.training else self.member_count)
        copy_seconds = self.sample_count * row_width * task.itemsize / COPY_RATE
        pass_seconds = plan.clocks / CLOCK_RATE
        if self.second_order:
            tile = list_tiles(self.precision.replace("mixed", "float32"), device)[-1]
            rate = FMA_RATES[tile.instruction] / tile.sum_parts**2
            step = self.step_fma_count / (rate * device.sm_count * CLOCK_RATE)
            pass_seconds += self.member_count * (step + (TRIAL_COUNT + 1) * TRIAL_SECONDS)
        run_seconds = RUN_SECONDS + copy_seconds + self.total_passes * pass_seconds
        run_seconds += EPOCH_SECONDS * (self.epoch_count or 0) * bool(self.batch_size)
        compile_count = self.run_count if plan.config else 1
        return compile_seconds * compile_count + self.run_count * run_seconds
