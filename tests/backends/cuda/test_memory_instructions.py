"""The emulator's `cp_async` and its synchronization checks, `atomic_max`, and 3-D grids."""

import numpy as np
import pytest

from bpgpu.backends.cuda import driver
from tests.emulator.gpu import KernelFault

THREAD_COUNT, TILE_COUNT, VALID_COUNT = 128, 5, 600
IN_FLIGHT = "race .* an access to a cp_async target before cp_async_wait_group"
PIPELINE_MUTATIONS = {
    "NO_WAIT": IN_FLIGHT,
    "NO_COMMIT": IN_FLIGHT,
    "NO_EMPTY_GROUPS": IN_FLIGHT,
    "EXCESS_PENDING_GROUP": IN_FLIGHT,
    "TARGET_STORE": IN_FLIGHT,
    "DUPLICATE_COPY": IN_FLIGHT,
    "NO_BARRIER": "a race in shared memory",
    "BARRIER_BEFORE_WAIT": "a race in shared memory",
    "COPY_BEFORE_BARRIER": "a race in shared memory",
    "EARLY_EXIT": "exits with a cp_async in flight",
    "MISALIGNED_SOURCE": "misaligned",
    "MISALIGNED_TARGET": "misaligned",
    "NO_PREDICATE": "global memory is out of bounds",
    "SHARED_SOURCE": "global memory is out of bounds",
    "TARGET_OVERRUN": "shared memory is out of bounds",
}
WGMMA_MUTATIONS = {
    "NO_OPERAND_WAIT": IN_FLIGHT,
    "NO_PROXY_FENCE": "no fence_proxy_async between a store and wgmma's read",
    "PROXY_FENCE_BEFORE_WAIT": "no fence_proxy_async between a store and wgmma's read",
    "COPY_TO_OPERAND": "a store to a wgmma operand",
}
MUTATIONS = ["NONE", *PIPELINE_MUTATIONS, *WGMMA_MUTATIONS]

KERNELS = (
    f"""
enum Mutation {{ {", ".join(MUTATIONS)} }};
constexpr int THREAD_COUNT = {THREAD_COUNT}, TILE_COUNT = {TILE_COUNT}, VALID_COUNT = {VALID_COUNT};
"""
    + """
struct alignas(16) Vector {
  unsigned words[4];
};

Vector* get_stage(int tile) {
  return reinterpret_cast<Vector*>(get_shared_memory()) + tile % 3 * THREAD_COUNT;
}

void start_tile_copy(const Vector* inputs, int tile, int mutation) {
  const int index = tile * THREAD_COUNT + threadIdx.x;
  unsigned* target = get_stage(tile)[threadIdx.x].words;
  const unsigned* source = mutation == SHARED_SOURCE ? target : inputs[index].words;
  if (mutation == MISALIGNED_SOURCE) source += 2;
  if (mutation == MISALIGNED_TARGET) target += 2;
  if (mutation == TARGET_OVERRUN) target += 4;
  const bool is_valid = index < VALID_COUNT || mutation == NO_PREDICATE;
  if (tile < TILE_COUNT) cp_async(target, source, is_valid);
  if (mutation == DUPLICATE_COPY) cp_async(target, source, true);
  if (mutation == TARGET_STORE) target[3] = 0;
  if (mutation != NO_COMMIT && (mutation != NO_EMPTY_GROUPS || tile < TILE_COUNT)) {
    cp_async_commit_group();
  }
}

// Reverses each tile of `inputs`, padded with zeros, through a pipeline of three stages.
KERNEL reverse_tiles(const Vector* inputs, Vector* outputs, long long mutation) {
  for (int tile = 0; tile < 2; ++tile) start_tile_copy(inputs, tile, mutation);
  if (mutation == EARLY_EXIT) return;
  for (int tile = 0; tile < TILE_COUNT; ++tile) {
    if (mutation == BARRIER_BEFORE_WAIT) __syncthreads();
    if (mutation != NO_WAIT) {
      mutation == EXCESS_PENDING_GROUP ? cp_async_wait_group<2>() : cp_async_wait_group<1>();
    }
    if (mutation == COPY_BEFORE_BARRIER) start_tile_copy(inputs, tile + 2, mutation);
    if (mutation != NO_BARRIER && mutation != BARRIER_BEFORE_WAIT) __syncthreads();
    if (mutation != COPY_BEFORE_BARRIER) start_tile_copy(inputs, tile + 2, mutation);
    outputs[tile * THREAD_COUNT + threadIdx.x] = get_stage(tile)[THREAD_COUNT - 1 - threadIdx.x];
  }
}

// Multiplies ones by a 16 x 64 matrix that cp_async loads.
KERNEL multiply_copied(const Vector* inputs, float* outputs, long long mutation) {
  const unsigned ONES = 0x3C003C00, a[4] = {ONES, ONES, ONES, ONES};
  start_tile_copy(inputs, 0, NONE);
  if (mutation == PROXY_FENCE_BEFORE_WAIT) fence_proxy_async();
  if (mutation != NO_OPERAND_WAIT) cp_async_wait_group<0>();
  if (mutation != NO_PROXY_FENCE && mutation != PROXY_FENCE_BEFORE_WAIT) fence_proxy_async();
  __syncthreads();
  const unsigned long long b = get_shared_address(get_stage(0)) >> 4 | 8 << 16 | 16ull << 32;
  float d[32];
  wgmma_fence();
  wgmma_m64k16<64, false, false>(d, a, b);
  wgmma_commit();
  wgmma_wait();
  if (mutation == COPY_TO_OPERAND) start_tile_copy(inputs, 0, NONE);
  outputs[threadIdx.x] = d[31];
}

KERNEL reduce_layers(const unsigned* values, unsigned* maxima) {
  const unsigned block_index = (blockIdx.x * gridDim.y + blockIdx.y) * gridDim.z + blockIdx.z;
  atomic_max(maxima + blockIdx.z, values[block_index * THREAD_COUNT + threadIdx.x]);
}

KERNEL get_alignments(const float* values, long long* remainders) {
  remainders[threadIdx.x] = reinterpret_cast<long long>(values + threadIdx.x) % 16;
}
"""
)


def run_kernel(machine, name, inputs, outputs, *scalars, grid=(1, 1)):
    arrays = machine.create_array(inputs), machine.create_array(outputs)
    launch = driver.Gpu().compile_kernel(KERNELS, name, 0)
    launch(grid, THREAD_COUNT, 3 * 16 * THREAD_COUNT, (*arrays, *scalars))
    return arrays[1].get()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mutation", PIPELINE_MUTATIONS)
def test_cp_async_pipeline_faults_only_on_protocol_violation(machine, mutation, reverse):
    machine.reverse = reverse
    inputs = np.arange(4 * VALID_COUNT, dtype=np.uint32)
    outputs = np.ones((TILE_COUNT, THREAD_COUNT, 4), np.uint32)
    with pytest.raises(KernelFault, match=PIPELINE_MUTATIONS[mutation]):
        run_kernel(machine, "reverse_tiles", inputs, outputs, MUTATIONS.index(mutation))
    expected = np.pad(inputs, (0, outputs.size - inputs.size)).reshape(outputs.shape)[:, ::-1]
    assert np.array_equal(run_kernel(machine, "reverse_tiles", inputs, outputs, 0), expected)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mutation", WGMMA_MUTATIONS)
def test_copied_wgmma_operand_faults_only_if_unsynchronized(machine, mutation, reverse):
    machine.reverse = reverse
    arrays = np.ones((64, 16), np.float16), np.zeros(THREAD_COUNT, np.float32)
    with pytest.raises(KernelFault, match=WGMMA_MUTATIONS[mutation]):
        run_kernel(machine, "multiply_copied", *arrays, MUTATIONS.index(mutation))
    assert (run_kernel(machine, "multiply_copied", *arrays, 0) == 16).all()


def test_atomic_max_reduces_each_layer_of_3d_grid(machine):
    grid = 2, 3, 4
    values = np.random.default_rng(0).integers(0, 2**32, (*grid, THREAD_COUNT), np.uint32)
    initial = np.array([0, 2**31, 2**32 - 1, 1], np.uint32)
    maxima = run_kernel(machine, "reduce_layers", values, initial, grid=grid)
    assert np.array_equal(maxima, np.maximum(initial, values.max(axis=(0, 1, 3))))
    with pytest.raises(KernelFault, match=r"out of bounds, in thread 0 of block \(0, 0, 3\)"):
        run_kernel(machine, "reduce_layers", values, initial[:3], grid=grid)


def test_pointer_cast_to_integer_preserves_alignment(machine):
    arrays = np.zeros(THREAD_COUNT, np.float32), np.zeros(THREAD_COUNT, np.int64)
    expected = 4 * np.arange(THREAD_COUNT) % 16
    assert np.array_equal(run_kernel(machine, "get_alignments", *arrays), expected)
